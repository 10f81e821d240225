"""Jetson Orin and GPUs newer than Hopper run none of our binaries, so every kernel but Hopper's own needs PTX."""

import re
import struct

import pytest

from built import BUILD

OBJECTS = sorted(
    path
    for path in (BUILD / "src/cuda/CMakeFiles").rglob("*.cu.o")
    if not re.search("sm90|mla|fp8", str(path.relative_to(BUILD)))
)
# A fat binary starts with its magic number, version and header size.
FAT_BINARY = struct.pack("<IHH", 0xBA55ED50, 1, 16)
PTX = 1


def images_in(data):
    """Yields the kind and the architecture of each image in an object's fat binary."""
    start = data.index(FAT_BINARY) + 16
    end = start + struct.unpack_from("<Q", data, start - 8)[0]
    while start < end:
        kind, header_bytes, image_bytes, architecture = struct.unpack_from("<H2xIQ12xI", data, start)
        yield kind, architecture
        start += header_bytes + image_bytes


@pytest.mark.parametrize("path", OBJECTS, ids=lambda path: str(path.relative_to(BUILD)))
def test_the_kernels_have_ptx_for_compute_80(path):
    assert (PTX, 80) in images_in(path.read_bytes())
