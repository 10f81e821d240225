"""Tests `anyattn run` on quantised tensors and key_indices. ml_dtypes and gguf make and decode the inputs."""

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType
from gguf.quants import dequantize, quantize

from numpy_attention import assert_same, attention

E4M3 = ml_dtypes.float8_e4m3fn
BLOCKS = {"q8_0": GGMLQuantizationType.Q8_0, "q4_0": GGMLQuantizationType.Q4_0}
IN_F16 = 3e-3  # Over a quantised k, a kernel may round an f32 q and the weights to f16.


@pytest.fixture
def floats():
    rng = np.random.default_rng(2)
    shapes = {"q": (2, 4, 9, 64), "k": (2, 2, 13, 64), "v": (2, 2, 13, 32)}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.fixture
def cache(floats):
    return floats | {name: floats[name].astype(E4M3) for name in "kv"}


def scaled(tensors, **scales):
    return tensors | {name: tensors[name].astype(np.float64) * scale for name, scale in scales.items()}


@pytest.mark.parametrize(("k_format", "v_format"), [("q8_0", "q4_0"), ("q4_0", "q8_0")])
def test_blocks(cli, floats, k_format, v_format):
    formats = {"k": BLOCKS[k_format], "v": BLOCKS[v_format]}
    stored = {name: quantize(floats[name], kind) for name, kind in formats.items()}
    decoded = {name: dequantize(stored[name], kind) for name, kind in formats.items()}
    results = cli.results(cli.save(floats | stored), "--k-format", k_format, "--v-format", v_format.upper())
    assert_same(results, attention(floats | decoded), IN_F16)


def test_scales_come_from_flags(cli, cache):
    results = cli.results(cli.save(cache), "--k-scale", 0.7, "--v-scale", 1.5, "--dtype", "f32")
    assert_same(results, attention(scaled(cache, k=0.7, v=1.5)), IN_F16)


@pytest.mark.parametrize("name", ["{}_scale", "{}_scales", "{}_descale"])
def test_scales_come_from_tensors(cli, cache, name):
    of_k, of_v = np.array([[0.5, -1], [0, 0.7]], np.float32), np.array(1.5, np.float32)
    results = cli.results(cli.save(cache | {name.format("k"): of_k, name.format("v"): of_v}))
    assert_same(results, attention(scaled(cache, k=of_k[..., None, None], v=of_v)), IN_F16)


@pytest.mark.parametrize("saved_as", [E4M3, np.uint8])
def test_a_flag_says_that_the_bytes_of_an_npy_file_are_e4m3(cli, cache, saved_as):
    np.save(cli.folder / "q.npy", cache["q"])
    for name in "kv":
        np.save(cli.folder / f"{name}.npy", cache[name].view(saved_as))
    files = ("q.npy", "k.npy", "v.npy")
    assert "unless --k-format says what its bytes mean" in cli.refusal("run", *files, "-o", "out.npy")
    assert_same(cli.results(*files, "--k-format", "e4m3", "--v-format", "e4m3"), attention(cache), IN_F16)


def test_an_e4m3_q_gives_bf16(cli, cache):
    tensors = cache | {"q": cache["q"].astype(E4M3)}
    results = cli.results(cli.save(tensors), "--q-scale", 0.5)
    assert results["out"].dtype == ml_dtypes.bfloat16
    assert_same(results, attention(scaled(tensors, q=0.5)), 0.06)


@pytest.mark.parametrize("batch", [slice(None), 0], ids=["four axes", "three axes"])
def test_key_indices(cli, floats, batch):
    indices = np.random.default_rng(3).random((2, 2, 9, 13)).argsort()[..., :5]
    indices[..., 1] = -1
    mask = (indices[..., None] == np.arange(13)).any(3).repeat(2, 1)
    tensors = {name: tensor[batch].copy() for name, tensor in (floats | {"key_indices": indices}).items()}
    expected = {name: result[batch] for name, result in attention(floats | {"mask": mask}).items()}
    assert_same(cli.results(cli.save(tensors)), expected)


@pytest.mark.parametrize(
    ("more", "flags", "cause"),
    [
        ({}, "--k-format q8_0", "it is float32, but --k-format q8_0 describes bytes"),
        ({"v": np.zeros((2, 2, 13, 35), np.uint8)}, "--v-format q8_0", "v has rows of 35 bytes"),
        ({}, "--v-scale 2", "v_scale is given, but v is f32"),
        ({"k_scale": np.ones(1, np.float32)}, "", "k_scales is given, but k is f32"),
        ({"key_indices": np.full((2, 1, 9, 1), 13)}, "", "key_indices holds 13 for query 0 of sequence 0"),
        ({"kv_lengths": np.ones(2, E4M3)}, "", "it is float8_e4m3fn, but must be an integer"),
        (
            {"k": np.ones((2, 2, 13, 64), E4M3), "d_out": np.ones((2, 4, 9, 32), np.float32)},
            "",
            "k is e4m3, but a quantised operand serves forward only",
        ),
        ({}, "--q-format q8_0", '"q8_0" is not one of e4m3'),
        ({}, "--k-scale 0", '"0" is not positive'),
    ],
)
def test_what_does_not_fit_is_refused(cli, floats, more, flags, cause):
    assert cause in cli.refusal("run", cli.save(floats | more), "-o", "out.safetensors", *flags.split())
