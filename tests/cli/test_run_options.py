import ml_dtypes
import numpy as np
import pytest

from numpy_attention import assert_same, attention

RNG = np.random.default_rng(1)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.fixture
def training(qkv):
    return {**qkv, "d_out": normal(*qkv["q"].shape)}


# Each row has the flags, what they mean to the NumPy computation, and further tensors.
OPTIONS = {
    "causal": ("--causal", {"causal": True}, {}),
    "window-left": ("--window-left 2", {"window": (2, np.inf)}, {}),
    "window-right": ("--window-right 0", {"window": (np.inf, 0)}, {}),
    "scale": ("--scale -0.7", {"scale": -0.7}, {}),
    "zero scale": ("--scale 0", {"scale": 0}, {}),
    "softcap": ("--softcap 1.5", {"softcap": 1.5}, {}),
    "q-offset": ("--causal --q-offset -2", {"causal": True, "q_offset": -2}, {}),
    "one q_offset": ("--causal", {"causal": True}, {"q_offset": np.array(1)}),
    "q_offset": ("--causal", {"causal": True}, {"q_offset": np.array([-1, 3], np.int8)}),
    "q_lengths": ("", {}, {"q_lengths": np.array([9, 4], np.int32)}),
    "kv_lengths": ("", {}, {"kv_lengths": np.array([0, 7])}),
    "kv_starts": ("--causal", {"causal": True}, {"kv_starts": np.array([13, 7])}),
    "mask": ("", {}, {"mask": normal(2, 1, 9, 13) > 0}),
    "integer mask": ("", {}, {"mask": (normal(13) > 0).astype(np.int64)}),
    "bias": ("--bias-grad", {}, {"bias": normal(4, 1, 13)}),
    "f16 bias": ("--bias-grad", {}, {"bias": normal(9, 13).astype(np.float16)}),
    "key_ranges": ("", {}, {"key_ranges": RNG.integers(-2, 16, (2, 1, 9, 4))}),
    "shared key_ranges": ("", {}, {"key_ranges": np.array([3, 8], np.int32)}),
    "relative_bias": ("--q-offset 1", {"q_offset": 1}, {"relative_bias": normal(4, 7)}),
    "alibi_slopes": ("", {}, {"alibi_slopes": np.array([0.5, 0.25, 0.125, 0.0625])}),
    "sinks": ("", {}, {"sinks": normal(4)}),
    "d_lse": ("", {}, {"d_lse": normal(2, 4, 9)}),
}


def test_plain(cli, training):
    assert_same(cli.results(cli.save(training), "--deterministic"), attention(training))


@pytest.mark.parametrize(("flags", "meaning", "more"), OPTIONS.values(), ids=OPTIONS)
def test_option_changes_the_result_as_it_should(cli, training, flags, meaning, more):
    results = cli.results(cli.save(training | more), *flags.split())
    assert_same(results, attention(training | more, **meaning))
    assert np.abs(results["dq"] - attention(training)["dq"]).max() > 0.05


@pytest.mark.parametrize("word", [np.int32, np.uint32])
def test_block_mask_is_its_dense_mask(cli, word):
    tensors = {name: normal(2, 100, 8) for name in ("q", "k", "v", "d_out")}
    bits = normal(2, 64, 64) > 0
    blocks = {
        "block_mask": np.array([[1, -1], [-2, 0]]),
        "block_patterns": np.packbits(bits, -1, bitorder="little").view(word),
    }
    mask = np.block([[bits[1], np.zeros((64, 64))], [np.ones((64, 64)), bits[0]]])[:100, :100]
    expected = attention({name: tensor[:, None] for name, tensor in tensors.items()} | {"mask": mask})
    assert_same(cli.results(cli.save(tensors | blocks)), {name: result[:, 0] for name, result in expected.items()})


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"key_ranges": np.zeros((9, 3), int)}, "key_ranges has shape"),
        ({"block_mask": np.zeros((1, 1), int)}, "block_mask holds 0 for block (0, 0)"),
        ({"block_mask": np.ones((1, 1), bool)}, "must be an integer"),
        ({"relative_bias": normal(4, 6)}, "relative_bias has shape"),
        ({"doc_ranges": np.zeros((9, 2), int)}, "its meaning is unclear"),
    ],
)
def test_a_wrong_mask_or_relative_bias_is_refused(cli, qkv, more, cause):
    assert cause in cli.refusal("run", cli.save(qkv | more), "-o", "out.safetensors")


def test_dropout_follows_its_seed_in_both_passes(cli, training):
    flags = ("--dropout", 0.25, "--seed", 2**63 + 5)
    probe = cli.save(
        training | {"v": np.tile(np.eye(13, dtype=np.float32), (2, 2, 1, 1)), "d_out": normal(2, 4, 9, 13)}
    )
    kept = cli.results(probe, *flags)["out"] != 0
    assert kept.mean() == pytest.approx(0.75, abs=0.06)
    assert (kept != (cli.results(probe, "--dropout", 0.25, "--seed", 5)["out"] != 0)).any()
    assert_same(cli.results(cli.save(training), *flags), attention(training, keep=kept / 0.75))


def test_bshd_layout(cli, training):
    swapped = {name: np.ascontiguousarray(tensor.swapaxes(1, 2)) for name, tensor in training.items()}
    expected = {name: t if name == "lse" else t.swapaxes(1, 2) for name, t in attention(training).items()}
    assert_same(cli.results(cli.save(swapped), "--layout", "bshd"), expected)


def test_varlen_sequences_behave_as_if_alone(cli):
    rows, keys = [0, 3, 3, 10], [0, 5, 5, 16]
    varlen = {"q": normal(10, 4, 8), "d_out": normal(10, 4, 6), "k": normal(16, 2, 8), "v": normal(16, 2, 6)}
    offsets = {"cu_seqlens_q": np.array(rows), "cu_seqlens_k": np.array(keys)}
    results = cli.results(cli.save(varlen | offsets), "--causal")

    def sequence(tensors, number):
        parts = {}
        for name, tensor in tensors.items():
            part = slice(*(keys if name[-1] in "kv" else rows)[number : number + 2])
            parts[name] = (tensor[:, part] if name == "lse" else tensor[part].swapaxes(0, 1))[None]
        return parts

    for number in (0, 2):
        assert_same(sequence(results, number), attention(sequence(varlen, number), causal=True))


@pytest.mark.parametrize("order", "CF")
def test_pages_give_the_bits_of_a_dense_cache_when_invariant(cli, order):
    table = np.array([[4, 0, 2], [1, 3, -1]], order=order)
    np.save(cli.folder / "table.npy", table)
    common = {"q": normal(2, 4, 3, 8), "kv_lengths": np.array([11, 8])}
    pages = {"k": normal(5, 2, 4, 8), "v": normal(5, 2, 4, 8)}
    dense = {name: pool[table].swapaxes(1, 2).reshape(2, 2, 12, 8) for name, pool in pages.items()}
    results = cli.results(cli.save(common | pages), "page_table=table.npy", "--causal", "--batch-invariant")
    assert_same(results, attention(common | dense, causal=True))
    assert (results["out"] == cli.results(cli.save(common | dense), "--causal", "--batch-invariant")["out"]).all()


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_narrow_dtypes_stored_or_asked_for(cli, training, name, dtype):
    rounded = {key: tensor.astype(dtype) for key, tensor in training.items()}
    tolerance = 4 * float(ml_dtypes.finfo(dtype).eps)
    for results in cli.results(cli.save(rounded)), cli.results(cli.save(training), "--dtype", name):
        assert (results["out"].dtype, results["dk"].dtype, results["lse"].dtype) == (dtype, dtype, np.float32)
        assert_same(results, attention(rounded), tolerance)


@pytest.mark.parametrize(("narrow", "flags"), [("kv", []), ("qkv", ["--out-dtype", "f32"])])
def test_f32_out_over_f16_keys(cli, qkv, narrow, flags):
    mixed = qkv | {name: qkv[name].astype(np.float16) for name in narrow}
    results = cli.results(cli.save(mixed), *flags)
    assert results["out"].dtype == np.float32
    assert_same(results, attention(mixed), 4e-3)


def test_lowest_float64_bias_hides_nothing(cli, qkv):
    results = cli.results(cli.save(qkv | {"bias": np.full(13, np.finfo(np.float64).min)}))
    np.testing.assert_allclose(results["out"][:, 0, 0], qkv["v"][:, 0].mean(1), atol=1e-5)


def test_reports_what_it_did(cli, training):
    kernel = cli.json("devices")["devices"][0]["kernels"][-1]
    report = cli.json("run", cli.save(training), "-o", "o.safetensors", "--device", "cpu", "--kernel", kernel)
    assert (report["device"], report["forward"]["kernel"], report["backward"]["kernel"]) == ("cpu", kernel, kernel)
    assert report["tensors"]["dk"] == {"dtype": "f32", "shape": [2, 2, 13, 8]}


@pytest.mark.parametrize(
    ("more", "flags", "cause"),
    [
        ({"v": normal(2, 2, 12, 8)}, "", "k has length 13, which differs from v's 12"),
        ({"v": np.empty((2, 2, 0, 2**40), np.float32)}, "", "k has length 13"),
        ({"q": np.ones((2, 4, 9, 8), np.int32)}, "", "in.safetensors: tensor q: it is int32, but must be a float"),
        ({"q": normal(1, 2, 4, 9, 8)}, "", "tensor q: shape (1, 2, 4, 9, 8) has more than 4 axes"),
        ({"k": np.full((2, 2, 13, 8), 1e6)}, "--dtype f16", "tensor k: it holds 1e+06, which is too large for f16"),
        ({"k": np.full((2, 2, 13, 8), 1e60)}, "", "too large for f32"),
        ({"mask": normal(9, 13)}, "", "is named bias"),
        ({"mask": np.arange(13)}, "", "tensor mask: it holds 2"),
        ({"kv_lengths": np.array([1.5, 2])}, "", "tensor kv_lengths: it holds 1.5, which is not a whole number"),
        ({"q_lengths": np.array([2**32 + 1, 1])}, "", "does not fit 32 bits"),
        ({"page_table": np.array([0, 1])}, "", "needs 2 axes: batch, pages"),
        ({"q_offset": np.array([1, 2])}, "--q-offset 1", "--q-offset is given too"),
        ({"d_lse": normal(2, 4, 9)}, "", "d_lse needs a tensor named d_out"),
        ({}, "--bias-grad", "needs a tensor named bias"),
        ({}, "--dropout 1", "dropout is 1"),
        ({}, "--kernel none", 'kernel is "none"'),
    ],
)
def test_refuses(cli, qkv, more, flags, cause):
    assert cause in cli.refusal("run", cli.save(qkv | more), "-o", "out.safetensors", *flags.split())


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"kv_lengths": np.array([13, 14])}, "kv_lengths[1] is 14"),
        ({"q_lengths": np.array([-1, 9])}, "q_lengths[0] is -1"),
        ({"q": normal(9, 4, 8), "cu_seqlens_q": np.array([0, 5, 4])}, "cu_seqlens_q[2] is 4"),
        ({"q": normal(9, 4, 8), "cu_seqlens_q": np.array([0, 5, 10])}, "cu_seqlens_q[2] is 10"),
        ({"q": normal(9, 4, 8), "cu_seqlens_q": np.array([1, 3, 5])}, "it holds lengths"),
        ({"q": normal(9, 4, 8), "cu_seqlens_q": np.array([1, 2, 3])}, "must be 0 and then the running sum"),
        ({"page_table": np.array([[0, 1], [1, 2]])}, "page_table[1][1] is 2"),
        ({"page_table": np.array([[0, -1], [1, 0]], order="F")}, "page_table[0][1] is -1"),
        ({"page_table": np.array([[0, 1], [1, 0]]), "kv_lengths": np.array([26, 27])}, "kv_lengths[1] is 27"),
    ],
)
def test_bad_indices_are_refused_before_any_device_is_opened(cli, qkv, more, cause):
    np.savez(cli.folder / "in.npz", **qkv | more)
    assert cause in cli.refusal("run", "in.npz", "-o", "out.npy", "--device", "none")


def test_pages_left_of_the_window_may_be_freed(cli):
    common = {"q": normal(1, 2, 1, 8), "k": normal(3, 2, 4, 8), "v": normal(3, 2, 4, 8)}
    listed, freed = (
        cli.results(cli.save(common | {"page_table": np.array([[first, 2, 1]])}), "--window-left", 5)
        for first in (0, -1)
    )
    assert_same(freed, listed, 0)
