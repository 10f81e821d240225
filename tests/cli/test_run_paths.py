"""Any path that the system allows will do, and no spelling of one lets an input be replaced."""

import os

import numpy as np
import pytest
from safetensors.numpy import load_file

from built import IS_WINDOWS, absolute
from numpy_attention import assert_same, attention

# No code page of Windows holds all of these letters.
FOLDER = "mes données 注意 ключ 🙂"


@pytest.fixture
def folder(cli):
    (cli.folder / FOLDER).mkdir()
    return cli.folder / FOLDER


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_a_file_is_replaced_among_spaces_and_accents(cli, qkv, folder, suffix):
    for name, tensor in qkv.items():
        np.save(folder / f"entrée 一 {name}.npy", tensor)
    inputs = sorted(path.name for path in folder.iterdir())
    output = folder / f"résultat 二{suffix}"
    output.write_text("an earlier file")
    done = cli("run", *(f"{FOLDER}/{name}" for name in inputs), "-o", absolute(output))
    assert f"wrote {absolute(output)}" in done.stdout
    assert sorted(path.name for path in folder.iterdir()) == [*inputs, output.name]
    results = load_file(output) if suffix == ".safetensors" else np.load(output)
    assert_same({"out": results if suffix == ".npy" else results["out"]}, {"out": attention(qkv)["out"]})


def test_a_tensor_is_named_after_an_absolute_path(cli, qkv, folder):
    np.savez_compressed(folder / "été.npz", **{f"à:{name}": tensor for name, tensor in qkv.items()})
    (cli.folder / "Z").touch()  # It must not be taken for the drive.
    assert_same(cli.results(*(f"{name}={absolute(folder / 'été.npz')}:à:{name}" for name in qkv)), attention(qkv))


def test_no_other_name_of_an_input_replaces_it(cli, qkv, folder):
    path = cli.save(qkv, "été.safetensors")
    os.link(cli.folder / path, cli.folder / "lié.safetensors")
    names = [absolute(cli.folder / path), f"{folder.name}/../{path}", "lié.safetensors"]
    for name in [*names, "ÉTÉ.SAFETENSORS"] if IS_WINDOWS else names:
        assert f"would replace the input {path}" in cli.refusal("run", path, "-o", name)


def test_a_folder_is_not_replaced(cli, qkv):
    (cli.folder / "été.npy").mkdir()
    assert "is not a regular file" in cli.refusal("run", cli.save(qkv), "-o", "été.npy")


@pytest.mark.skipif(not IS_WINDOWS, reason="only Windows forbids such a name")
def test_a_forbidden_name_is_refused(cli, qkv):
    assert cli.refusal("run", cli.save(qkv), "-o", "a|b.npy").startswith("anyattn: error: a|b.npy: ")
