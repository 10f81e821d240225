import io
import json
import random
import subprocess
import zipfile

import numpy as np
import pytest
import safetensors.numpy


def npy(header, data=b"", version=1):
    return b"\x93NUMPY" + bytes([version, 0]) + len(header).to_bytes(2 if version == 1 else 4, "little") + header + data


def npy_of(descr="'<f4'", shape="(2,)", data=bytes(8)):
    return npy(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}".encode(), data)


def with_length(header):
    return len(header).to_bytes(8, "little") + header


def safetensors_of(data=bytes(8), others=None, **changes):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    return with_length(json.dumps({"q": entry | changes} | (others or {})).encode()) + data


def written(save, *tensors, **named):
    file = io.BytesIO()
    save(file, *tensors, **named)
    return file.getvalue()


NPZ = written(np.savez, q=np.full(4, 1, np.float32))

BROKEN = {
    "it is empty": b"",
    "it is not a .npy, .npz or .safetensors file": b"version 1 of some text\n",
    "it is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 8\n",
    ".npy version 4": npy(b"{}", version=4),
    "the header claims 4294967295 bytes": b"\x93NUMPY\2\0\xff\xff\xff\xff",
    "not the Python dict": npy(b"{'descr': "),
    "needs 8 bytes, but has 7; is the file truncated?": npy_of(data=bytes(7)),
    "needs 8 bytes, but has 9": npy_of(data=bytes(9)),
    "needs 4000000000000 bytes": npy_of(shape="(1000000, 1000000)"),
    "is impossibly large": npy_of(shape=f"({2**62}, 4)"),
    "shape holds -2": npy_of(shape="(-2,)"),
    "dtype <c8 is not": npy_of(descr="'<c8'"),
    "dtype |O is not": written(np.save, np.array([None])),
    "pass --dtype bf16": npy_of(descr="'<V2'", data=bytes(4)),
    f"the header claims {2**62} bytes": (2**62).to_bytes(8, "little") + b"{}",
    "the header needs 99 bytes": (99).to_bytes(8, "little") + b"{}",
    "JSON is malformed": with_length(b'{"q": }'),
    "nested more than 32 deep": with_length(b'{"q":' + b"[" * 100_000 + b"]" * 100_000 + b"}"),
    "more than 1000000 values": with_length(b'{"q":[' + b"0," * 1_000_000 + b"0]}"),
    "tensor q: its data needs 8 bytes": safetensors_of(data=bytes(4)),
    "tensor q: float32 of shape (3) needs 12 bytes": safetensors_of(shape=[3]),
    'tensor q: dtype "F8_E5M2" is not': safetensors_of(dtype="F8_E5M2"),
    "data_offsets (8, 0) is not a range": safetensors_of(data_offsets=[8, 0]),
    "tensors overlap": safetensors_of(others={"k": {"data_offsets": [4, 8]}}),
    "1 bytes follow the last tensor": safetensors_of(data=bytes(9)),
    "has no directory; is the file truncated?": NPZ[:-30],
    "tensor q: its data is damaged": NPZ.replace(b"\x80\x3f", b"\x80\x40"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_names_the_file_and_the_cause(cli, cause):
    (cli.folder / "broken").write_bytes(BROKEN[cause])
    message = cli.refusal("run", "broken", "-o", "out.npy")
    assert message.startswith("anyattn: error: broken: ")
    assert cause in message


def test_a_compressed_tensor_is_refused_by_its_header_before_the_rest_is_inflated(cli):
    with zipfile.ZipFile(cli.folder / "in.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("q.npy", npy_of(data=bytes(10**7)))
    damaged = bytearray((cli.folder / "in.npz").read_bytes())
    damaged[5000:5100] = b"\xff" * 100  # This is halfway. Whatever inflates that far reports this instead.
    (cli.folder / "in.npz").write_bytes(damaged)
    assert "needs 8 bytes, but has 10000000" in cli.refusal("run", "in.npz", "-o", "out.npy")


@pytest.mark.parametrize("mutations", [40, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["npy", "npz", "safetensors"])
def test_damaged_files_run_or_are_refused(cli, form, mutations):
    tensors = {name: np.ones((1, 1, 2, 2), np.float32) for name in "qkv"}
    whole = {
        "npy": written(np.save, tensors["q"]),
        "npz": written(np.savez_compressed, **tensors),
        "safetensors": safetensors.numpy.save(tensors),
    }[form]
    command = [cli.binary, "run", *["in"] * (3 if form == "npy" else 1), "-o", "out.npy", "--device", "cpu"]
    rng = random.Random(0)
    statuses = set()
    for number in range(mutations):
        damaged = bytearray(whole[: rng.randrange(len(whole))] if number % 5 == 1 else whole)
        for _ in range(number % 3 if damaged else 0):
            damaged[rng.randrange(len(damaged))] = rng.choice(b"\0\xff019-,[({\"'")
        (cli.folder / "in").write_bytes(damaged)
        statuses.add(subprocess.run(command, cwd=cli.folder, capture_output=True, check=False).returncode)
    assert statuses == {0, 2}
