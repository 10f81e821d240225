"""Files are read in the formats and types that people write."""

import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from built import IS_WINDOWS
from numpy_attention import assert_same, attention


def save_npy(cli, tensors, version=None):
    for name, tensor in tensors.items():
        with (cli.folder / f"{name}.npy").open("wb") as file:
            np.lib.format.write_array(file, tensor, version)
    return [f"{name}.npy" for name in tensors]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_in_and_out(cli, qkv, version):
    cli("run", *save_npy(cli, qkv, version), "-o", "out.npy")
    assert_same({"out": np.load(cli.folder / "out.npy")}, {"out": attention(qkv)["out"]})


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4", "<f8", ">f8"])
def test_npy_orders_and_widths(cli, qkv, dtype, order):
    stored = {name: tensor.astype(dtype, order) for name, tensor in qkv.items()}
    assert_same(cli.results(*save_npy(cli, stored)), attention(stored), 4e-3 if "f2" in dtype else 2e-5)


def test_float64_is_converted_with_a_notice(cli, qkv):
    done = cli("run", *save_npy(cli, qkv | {"k": qkv["k"].astype(np.float64)}), "-o", "out.npy")
    assert "converting float64: k to f32" in done.stderr


def test_named_npy_files_beside_an_archive(cli, qkv):
    more = {"mask": np.asfortranarray(np.tri(9, 13, dtype=bool)), "kv_lengths": np.array([3, 11], ">i2")}
    named = [f"{name}={path}" for name, path in zip(more, save_npy(cli, more), strict=True)]
    assert_same(cli.results(*named, cli.save(qkv)), attention(qkv | more))


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 4L, 9L, 8L), }",  # Python 2 wrote this.
        '{"shape":(2,4,9,8,),\r\n\t"descr":"f4",\n"fortran_order":False,\n}',
    ],
)
def test_headers_that_other_writers_make(cli, qkv, header):
    paths = save_npy(cli, qkv)
    start = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little")
    (cli.folder / "q.npy").write_bytes(start + header.encode() + qkv["q"].tobytes())
    assert_same(cli.results(*paths), attention(qkv))


@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(cli, qkv, save, zip64, monkeypatch):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    tensors = qkv | {name: np.tile(qkv[name], (1, 1, 100, 1)) for name in "kv"}  # These inflate in several chunks.
    save(cli.folder / "in.npz", notes=np.array(["text"]), **tensors)
    assert_same(cli.results("in.npz"), attention(tensors))


def test_safetensors_with_metadata_and_unrelated_tensors(cli, qkv):
    others = {"weights": np.zeros(3, np.complex64), "empty": np.zeros((0, 2)), "\x1b[31m": np.zeros(1, np.uint8)}
    save_file(qkv | others, cli.folder / "in.safetensors", metadata={"q": "café", 'a"': "[" * 99, "b": "\\"})
    assert_same(cli.results("in.safetensors"), attention(qkv))
    assert r"ignoring the tensors named \x1b[31m, empty, weights" in cli("run", "in.safetensors", "-o", "o.npy").stderr


@pytest.mark.parametrize("name", ["my données, v2.safetensors", "q=1.safetensors", "[q,k].bin"])
def test_unusual_paths(cli, qkv, name):
    output = "résultat '1'.NPY" if IS_WINDOWS else 'résultat "1".NPY'  # Windows forbids double quotes in a name.
    assert cli.json("run", cli.save(qkv, name), "-o", output)["output"] == output
    assert np.load(cli.folder / output).shape == qkv["q"].shape


def test_bf16_goes_to_npy_as_f32(cli, qkv):
    path = cli.save({name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in qkv.items()})
    assert "writing out as f32" in cli("run", path, "-o", "out.npy").stderr
    np.testing.assert_array_equal(np.load(cli.folder / "out.npy"), cli.results(path)["out"].astype(np.float32))


@pytest.mark.parametrize("in_archive", [False, True])
def test_bf16_as_numpy_saves_it(cli, qkv, in_archive):
    rounded = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in qkv.items()}
    rounded["bias"] = np.linspace(-2, 2, 13).astype(ml_dtypes.bfloat16)
    np.savez(cli.folder / "in.npz", **rounded)
    paths = ["in.npz"] if in_archive else save_npy(cli, rounded)
    for flags in [], ["--dtype", "f16"]:
        assert "if it is bfloat16, pass --dtype bf16" in cli.refusal("run", *paths, "-o", "out.npy", *flags)
    assert_same(cli.results(*paths, "--dtype", "bfloat16"), cli.results(cli.save(rounded)), 0)


@pytest.mark.parametrize("dtype", ["<i8", ">u2", "<f8", ">f4"])
def test_lengths_and_masks_of_any_type(cli, qkv, dtype):
    more = {"kv_lengths": np.array([3, 11], dtype), "mask": np.tri(9, 13, dtype=dtype)}
    assert_same(cli.results(*save_npy(cli, qkv | more)), attention(qkv | more))


def test_a_zipped_folder_of_npy_files(cli, qkv):
    with zipfile.ZipFile(cli.folder / "dump.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("dump/", "")
        for path in save_npy(cli, qkv):
            archive.write(cli.folder / path, f"dump/{path}")
            archive.writestr(f"__MACOSX/dump/._{path}", "attributes")
    assert_same(cli.results("dump.zip"), attention(qkv))


def test_no_keys(cli, qkv):
    results = cli.results(cli.save(qkv | {name: qkv[name][:, :, :0] for name in "kv"}))
    assert_same(results, {"out": np.zeros((2, 4, 9, 8)), "lse": np.full((2, 4, 9), -np.inf)})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("k.npy k.npy q.npy -o o.npy", "disagree on which is q, k and v"),
        ("v.npy q.npy -o o.npy", "no tensor is named k"),
        ("q.npy k.npy -o o.npy", "no tensor is named v"),
        ("q.npy k.npy v.npy q.npy -o o.npy", "needs a name, as in mask=q.npy"),
        ("in.safetensors v=q.npy -o o.npy", "q.npy: v is given twice"),
        ("in.safetensors masks=q.npy -o o.npy", "no tensor is named masks"),
        ("absent.npy -o o.npy", "absent.npy: No such file"),
        (". -o o.npy", "it is a folder"),
        ("in.safetensors", "-o OUT"),
        ("in.safetensors -o o.txt", "must end in .npz, .safetensors or .npy"),
        ("in.safetensors -o absent/o.npy", "absent/o.npy: cannot write in its folder"),
        ("in.safetensors d_out=q.npy -o o.npy", "no room for gradients"),
        ("in.safetensors -o ./in.safetensors", "would replace the input"),
        ("q.npy k.npy v.npy -o link.npy", "would replace the input v.npy"),
    ],
)
def test_refuses(cli, qkv, arguments, cause):
    cli.save(qkv)
    save_npy(cli, qkv)
    (cli.folder / "link.npy").symlink_to("v.npy")
    assert cause in cli.refusal("run", *arguments.split())
