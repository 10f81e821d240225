"""Checks that every kernel but Hopper's own has the code that the library believes it has."""

import re
import struct

import pytest

from built import BUILD

OBJECTS = sorted(
    path
    for path in (BUILD / "src/cuda/CMakeFiles").rglob("*.cu.o")
    if not re.search("sm90|mla|fp8|tile_kernels", str(path.relative_to(BUILD)))
)
# A fat binary starts with its magic number, version and header size.
FAT_BINARY = struct.pack("<IHH", 0xBA55ED50, 1, 16)
PTX, BINARY = 1, 2


def images_in(data):
    """Yields the kind and the architecture of each image in an object's fat binary."""
    start = data.index(FAT_BINARY) + 16
    end = start + struct.unpack_from("<Q", data, start - 8)[0]
    while start < end:
        kind, header_bytes, image_bytes, architecture = struct.unpack_from("<H2xIQ12xI", data, start)
        yield kind, architecture
        start += header_bytes + image_bytes


@pytest.mark.parametrize("path", OBJECTS, ids=lambda path: str(path.relative_to(BUILD)))
def test_the_kernels_have_code_for_each_architecture(path):
    listed = re.search("-DANYATTN_BINARIES=([0-9,]*) -DANYATTN_PTX=([0-9,]*)", (BUILD / "build.ninja").read_text())
    expected = {(BINARY, int(each)) for each in re.findall(r"\d+", listed[1])}
    expected |= {(PTX, int(each)) for each in re.findall(r"\d+", listed[2])}
    if re.search("_(F32|BF16)|_decode_", str(path.relative_to(BUILD))):
        expected -= {(BINARY, 75), (PTX, 75)}
    assert set(images_in(path.read_bytes())) >= expected
