"""The host compiler must name each kernel as nvcc does, or the kernel is never registered and cannot load."""

import re

import pytest

from built import BUILD

OBJECTS = sorted(path for path in (BUILD / "src/cuda/CMakeFiles").rglob("*.cu.o"))


@pytest.mark.parametrize("path", OBJECTS, ids=lambda path: str(path.relative_to(BUILD)))
def test_each_kernel_has_one_name(path):
    data = path.read_bytes()
    on_host = set(re.findall(rb"\0_ZN7anyattn4cudaL?6kernelI\w+DpKT0_", data))
    registered = set(re.findall(rb"\0_ZZL\d+__device_stub__\w+__handle", data))
    assert len(on_host) == len(registered)
