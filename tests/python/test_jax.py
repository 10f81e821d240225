"""Tests anyattn's own functions on JAX's arrays. They must give what they give on NumPy's."""

import importlib
from functools import partial
from operator import itemgetter

import numpy as np
import pytest

import anyattn
from anyattn import _jax_version, _tuning
from anyattn._operands import GRADIENT_OF
from anyattn._options import Keywords
from jax_fixtures import assert_near, jax, normal, on_device, platform, with_gradients  # noqa: F401

jnp = jax.numpy
importlib.import_module("anyattn.jax")  # This makes BlockMask a pytree.

SHAPES = (2, 4, 37, 32), (2, 2, 70, 32), (2, 2, 70, 32)
Q, K, V, BIAS, SINKS, D_OUT, D_LSE = normal(*SHAPES, (4, 37, 70), (4,), SHAPES[0], SHAPES[0][:3])
QKV = {"q": Q, "k": K, "v": V}

TRAINING = {
    "band": {"causal": True, "window": (20, None), "q_offset": 5, "scale": 0.3, "deterministic": True},
    "lengths": {
        "q_lengths": np.int32([37, 9]),
        "kv_lengths": np.int32([50, 70]),
        "kv_starts": np.int32([3, 0]),
        "q_offset": np.array(11, np.int32),
        "causal": True,
    },
    "scores": {"mask": BIAS[0] > -1, "bias": BIAS, "alibi_slopes": abs(SINKS) / 8, "softcap": 5.0, "sinks": SINKS},
    "ranges": {"key_ranges": np.int32([[[[0, 9, 30, 60]]], [[[5, 66, 0, 0]]]]), "relative_bias": BIAS[:, 0, :9]},
    "block mask": {"block_mask": anyattn.BlockMask.from_dense(BIAS[:2, None] > -1)},
    "dropout": {"dropout": 0.3, "seed": 2**63 + 5},
    "traced seed": {"dropout": 0.3, "seed": np.int32([-7])},
}


def blocks(rows, size):
    """Returns rows of one block of ggml's, with d = 1/64."""
    data = np.random.default_rng(size).integers(256, size=(*rows.shape[:-1], size), dtype=np.uint8)
    data[..., :2] = np.float16([1 / 64]).view(np.uint8)
    return data


INFERENCE = {
    "pages": {"page_table": np.int32([[1, 0], [0, 1]]), "kv_lengths": np.int32([100, 30]), "batch_invariant": True},
    "top-k": {"key_indices": np.broadcast_to(np.arange(37, dtype=np.int32)[:, None] + np.int32([0, 9]), (2, 1, 37, 2))},
    "fp8": {name: array.astype(jnp.float8_e4m3fn) for name, array in QKV.items()}
    | {"q_scale": 0.5, "k_scale": np.float32([0.5, 1]), "v_scale": np.array(2, np.float32)},
    "blocks": {"k": blocks(K, 34), "v": blocks(V, 18), "k_format": "q8_0", "v_format": "q4_0"},
    "bshd": {name: array.swapaxes(1, 2).astype("float16") for name, array in QKV.items()} | {"layout": "bshd"},
    "no keys": {"k": K[:, :, :0], "v": V[:, :, :0]},
}


def split(keywords):
    """Returns the arrays, which the tests trace, and a function of them."""
    traced = np.ndarray, anyattn.BlockMask
    arrays = {name: value for name, value in (QKV | keywords).items() if isinstance(value, traced)}
    return arrays, lambda given: anyattn.attention(**(keywords | given), return_lse=True)


def test_the_cases_have_every_option():
    tested = {name for case in (TRAINING | INFERENCE).values() for name in case}
    assert set(Keywords.__annotations__) - tested == {"device"}


@pytest.mark.parametrize("case", TRAINING)
def test_training(case):
    options = TRAINING[case]
    arrays, attend = split(options)
    learned = {name: arrays.pop(name) for name in GRADIENT_OF if name in arrays}

    @jax.jit
    def step(learned, fixed):
        results, pull_back = jax.vjp(lambda given: attend(given | fixed), learned)
        return results, pull_back((D_OUT, D_LSE))[0]

    results = attend(learned | arrays)
    gradients = anyattn.attention_backward(
        D_OUT, Q, K, V, *results, d_lse=D_LSE, bias_grad="bias" in options, **options
    )
    assert_near(step(learned, arrays), (results, {name: getattr(gradients, GRADIENT_OF[name]) for name in learned}))


@pytest.mark.parametrize("case", INFERENCE)
def test_inference(case, platform):  # noqa: F811
    arrays, attend = split(INFERENCE[case])
    (out, lse), expected = jax.jit(attend)(arrays), attend(arrays)
    if platform == "cpu":
        assert_near((out, lse), expected)
    else:  # The GPU may compute in 16 bits, or multiply in FP8, so the same kernel is the measure.
        assert_near((out, lse), attend(arrays | {"device": "cuda"}))


@pytest.mark.parametrize("case", [*TRAINING, "pages", "top-k", "fp8"])
def test_vmap_over_each_operand(case):
    arrays, attend = split((TRAINING | INFERENCE)[case])
    samples = jax.tree.map(lambda array: np.stack([array, np.flip(array)], -1), arrays)
    groups = [["q"], list(arrays), *([name] for name in arrays if name not in QKV)]

    @jax.jit
    def every_group(arrays, samples):
        function = jax.vmap(lambda given: attend(arrays | given), -1)
        return [function({name: samples[name] for name in group}) for group in groups]

    one_sample = jax.jit(attend)
    for group, given in zip(groups, every_group(arrays, samples), strict=True):
        mapped = {name: samples[name] for name in group}
        each = [one_sample(arrays | jax.tree.map(itemgetter((..., index)), mapped)) for index in range(2)]
        assert_near(
            given, jax.tree.map(lambda *parts: np.stack(parts), *each), "bfloat16" if case == "fp8" else "float32"
        )


def lowered(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text()


@pytest.mark.parametrize(
    ("batch", "learned", "folds"),
    [
        (1, {"bias": BIAS}, True),
        (2, {}, True),
        (2, {"bias": BIAS}, False),
        (2, {"sinks": SINKS, "relative_bias": BIAS[:, 0, :9]}, False),
    ],
)
def test_gradients_for_each_sample(batch, learned, folds):
    def gradients(q):
        primals = [{"q": q, "k": K[:batch], "v": V[:batch]} | learned]
        return with_gradients(lambda given: anyattn.attention(**given, causal=True), primals)

    queries = np.stack([Q[:batch], -Q[:batch], 2 * Q[:batch]])
    expected = jax.tree.map(lambda *parts: np.stack(parts), *map(jax.jit(gradients), queries))
    assert_near(jax.jit(jax.vmap(gradients))(queries), expected)
    assert ("while" not in lowered(jax.vmap(gradients), queries)) == folds


def test_masks_that_the_samples_share_do_not_make_vmap_loop():
    options = on_device(TRAINING["ranges"] | TRAINING["block mask"] | {"k": K, "v": V, "mask": BIAS[:2, None, :1] > 0})
    assert "while" not in lowered(jax.vmap(partial(anyattn.attention, **options)), Q[None])


def test_a_block_mask_as_a_constant_and_on_the_device():
    mask = TRAINING["block mask"]["block_mask"]
    expected, moved = anyattn.attention(Q, K, V, block_mask=mask), jax.device_put(mask)
    assert_near(jax.jit(partial(anyattn.attention, block_mask=mask))(Q, K, V), expected)
    assert_near(anyattn.attention(*on_device((Q, K, V)), block_mask=moved), expected)
    assert (moved.density, moved.to_dense().tolist()) == (mask.density, mask.to_dense().tolist())


def loss(q, k, v, **options):
    return (anyattn.attention(q, k, v, causal=True, **options) * D_OUT).sum()


def expected_gradients(**options):
    results = anyattn.attention(Q, K, V, causal=True, return_lse=True, **options)
    return anyattn.attention_backward(D_OUT, Q, K, V, *results, causal=True, bias_grad="bias" in options, **options)


def test_only_the_differentiated_operands_get_gradients():
    def operands(argument):
        text = lowered(jax.grad(lambda q, bias: loss(q, jnp.asarray(K), jnp.asarray(V), bias=bias), argument), Q, BIAS)
        return {word.strip('",') for word in text.split()}

    assert "dbias" in operands(1) - operands(0)
    assert "d_lse" not in operands(1)


def test_a_gradient_of_k_alone_beside_a_concrete_q():
    q, k, v = on_device((Q, K, V))
    assert_near(jax.grad(lambda k: loss(q, k, v, kv_lengths=[50, 70]))(k), expected_gradients(kv_lengths=[50, 70]).dk)


@pytest.mark.parametrize(
    ("policy", "calls"), [(None, 3), (jax.checkpoint_policies.save_only_these_names("anyattn"), 2)]
)
def test_remat(policy, calls):
    step = jax.jit(jax.value_and_grad(jax.checkpoint(partial(loss, dropout=0.2, seed=3), policy=policy)))
    assert_near(step(Q, K, V)[1], expected_gradients(dropout=0.2, seed=3).dq)
    assert str(step.trace(Q, K, V).jaxpr).count("anyattn[") == calls


def test_layers_in_a_scan():
    """On a GPU, XLA captures a loop's body in a graph, and replays it with other buffers."""

    def layers(q, k, v, unroll):
        def layer(x, _):
            return x + anyattn.attention(x, k, v, causal=True), None

        return (jax.lax.scan(layer, q, length=3, unroll=unroll)[0] * D_OUT).sum()

    step = jax.jit(jax.grad(layers, (0, 1, 2)), static_argnums=3)
    for q in (Q, -Q, Q / 2):
        assert_near(step(q, K, V, False), step(q, K, V, True))


def test_shard_map(platform):  # noqa: F811
    devices = np.array(jax.devices(platform)[:4])
    mesh = jax.sharding.Mesh(devices.reshape((2, 2) if len(devices) == 4 else (1, 1)), ("batch", "heads"))
    both, heads = jax.P("batch", "heads"), jax.P("heads")

    @partial(jax.shard_map, mesh=mesh, in_specs=(both, both, both, jax.P(), heads), out_specs=(both, both))
    def sharded(q, k, v, bias, sinks):
        return anyattn.attention(q, k, v, bias=bias, sinks=sinks, causal=True, return_lse=True)

    primals = [Q, K, V, BIAS[0], SINKS]
    step = jax.jit(partial(with_gradients, sharded))
    assert_near(step(primals), jax.jit(partial(with_gradients, sharded.__wrapped__))(primals))


def test_varlen():
    q, k, v, d_out = normal((50, 4, 32), (60, 2, 32), (60, 2, 32), (50, 4, 32))
    offsets = np.int32([0, 20, 50]), np.int32([0, 35, 60])

    attend = partial(anyattn.attention_varlen, causal=True, max_seqlen_q=30)

    def explicitly(q, k, v, d_out, *offsets):
        out, lse = attend(q, k, v, *offsets, return_lse=True)
        return out, lse, anyattn.attention_varlen_backward(d_out, q, k, v, out, lse, *offsets, causal=True).dk

    expected = explicitly(q, k, v, d_out, *offsets)
    assert_near(jax.jit(explicitly)(q, k, v, d_out, *offsets), expected)
    assert_near(jax.jit(jax.grad(lambda *arrays: (attend(*arrays, *offsets) * d_out).sum(), 1))(q, k, v), expected[2])


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_merge(layout):
    """Causality hides the second part from the first rows, and both parts from the very first."""

    def attend(q, k, v, keys):
        arrays = (q, k[:, :, keys], v[:, :, keys])
        arrays = [each.swapaxes(1, 2) for each in arrays] if layout == "bshd" else arrays
        return anyattn.attention(*arrays, causal=True, q_offset=-2 - keys.start, layout=layout, return_lse=True)

    def merged(*arrays):
        return anyattn.merge(
            *zip(attend(*arrays, slice(0, 20)), attend(*arrays, slice(20, 70)), strict=True), layout=layout
        )

    whole = partial(attend, keys=slice(0, 70))
    assert_near(*(jax.jit(partial(with_gradients, each))([Q, K, V]) for each in (merged, whole)))


def test_a_float32_q_beside_16_bit_keys():
    k, v = K.astype("bfloat16"), V.astype("bfloat16")

    def rounded(q, k, v):
        return anyattn.attention(q.astype("bfloat16"), k, v).astype("float32")

    given, expected = (jax.jit(partial(with_gradients, each))([Q, k, v]) for each in (anyattn.attention, rounded))
    assert_near(given, expected, "bfloat16")


def test_seeds():
    attend = jax.jit(lambda seed: anyattn.attention(*on_device((Q, K, V)), dropout=0.5, seed=seed))
    first = attend(jax.random.key(1))
    assert np.array_equal(first, attend(jax.random.PRNGKey(1)))
    assert not np.array_equal(first, attend(jax.random.key(2)))
    with jax.enable_x64():
        assert_near(attend(np.int64(-(2**40) - 3)), anyattn.attention(Q, K, V, dropout=0.5, seed=-(2**40) - 3))


def test_concrete_arrays():
    q, k, v = on_device((Q, K, V))
    options = {"kv_lengths": [50, 70], "sinks": [0, 1, 2, 3], "dropout": 0.1, "seed": [2**40]}
    expected = anyattn.attention(Q, K, V, **options)
    with jax.disable_jit():
        out = anyattn.attention(q, k, v, **options)
    assert out.devices() == q.devices()
    assert_near(out, expected)
    assert_near(anyattn.attention(q, k, v, device="best", causal=True), anyattn.attention(Q, K, V, causal=True))


def test_numpy_constants():
    options = {"k": K, "v": V, "mask": BIAS[0] > -1, "bias": BIAS}
    assert_near(jax.jit(partial(anyattn.attention, **options))(Q), anyattn.attention(Q, **options))


def test_strict_promotion():
    def attend(x, scale):
        parts = [anyattn.attention(x, x, x, return_lse=True)] * 2
        return anyattn.jax.dot_product_attention(anyattn.merge(*zip(*parts, strict=True))[0], x, x, scale=scale)

    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(attend, Q.astype("bfloat16"), 0.5).dtype == "bfloat16"


def test_the_program_is_one_call_on_its_own_buffers():
    text = jax.jit(anyattn.attention).lower(Q, K, V).compile().as_text()
    assert text.count("custom_call_target=") == text.count('custom_call_target="anyattn"') == 1
    assert " copy(" not in text
    assert "fusion(" not in text


@pytest.mark.parametrize("platform", ["cpu"], indirect=True)
def test_more_threads_than_the_program_was_compiled_for():
    (x,) = normal((1, 8, 256, 32))
    try:
        anyattn.set_num_threads(1)
        attend = jax.jit(lambda x: anyattn.attention(x, x, x)).lower(x).compile()
        anyattn.set_num_threads(3)
        assert_near(attend(x), anyattn.attention(x, x, x))
    finally:
        anyattn.set_num_threads(0)


def test_a_forced_kernel_reaches_the_plan():
    with _tuning.forced(_tuning.Tuning("nonesuch")), pytest.raises(ValueError, match="nonesuch"):
        anyattn.attention(*on_device((Q, K, V)))


def test_a_bad_length_that_is_traced(platform):  # noqa: F811
    attend = jax.jit(lambda *arrays: anyattn.attention(*arrays[:3], kv_lengths=[arrays[3], 70]))
    if platform == "cpu":
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"kv_lengths\[0\] is 71"):
            attend(Q, K, V, 71).block_until_ready()
    else:
        assert np.isnan(attend(Q, K, V, 71)).all(axis=(1, 2, 3)).tolist() == [True, False]


REFUSALS = {
    "k has 3 heads": (ValueError, lambda q, *_: anyattn.attention(q, q[:, :3], q[:, :3])),
    "q has 5 axes": (ValueError, lambda q, k, v: anyattn.attention(q[None], k, v)),
    "q has dtype int8": (TypeError, lambda q, k, v: anyattn.attention(q.astype("int8"), k, v)),
    "mask is a list, but must be an array of JAX or NumPy": (TypeError, partial(anyattn.attention, mask=[True])),
    r"kv_lengths\[1\] is 71": (ValueError, partial(anyattn.attention, kv_lengths=[5, 71])),
    "window is traced": (TypeError, lambda q, k, v: anyattn.attention(q, k, v, window=(q.argmax(), 0))),
    "causal is traced": (TypeError, lambda q, k, v: anyattn.attention(q, k, v, causal=q.any())),
    "scale is traced": (TypeError, lambda q, k, v: anyattn.attention(q, k, v, scale=q.sum())),
    "there is no seed": (ValueError, partial(anyattn.attention, dropout=0.1)),
    "seed has dtype float32": (TypeError, lambda q, k, v: anyattn.attention(q, k, v, dropout=0.1, seed=q.sum())),
    "device is given": (ValueError, partial(anyattn.attention, device="cpu")),
    "out is given": (ValueError, lambda q, k, v: anyattn.attention(q, k, v, out=q)),
    "append_kv writes in place": (TypeError, lambda _, k, v: anyattn.append_kv(k, v, k, v, [[0], [1]])),
    "lses have shape": (ValueError, lambda q, *_: anyattn.merge([q], [q])),
    "alibi_slopes is differentiated": (ValueError, jax.grad(lambda q, k, v: loss(q, k, v, alibi_slopes=q[0, :, 0, 0]))),
    "serves forward only": (ValueError, jax.grad(partial(loss, page_table=[[0], [1]]))),
    "cannot be differentiated again": (NotImplementedError, jax.grad(lambda *arrays: jax.grad(loss)(*arrays).sum())),
}


@pytest.mark.parametrize("platform", ["cpu"], indirect=True)
@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_come_while_tracing(message):
    error, function = REFUSALS[message]
    with pytest.raises(error, match=message):
        jax.eval_shape(function, Q, K, V)


def test_a_jax_that_is_too_old(monkeypatch):
    assert "needs JAX 0.8.2 or later, but found 0.8.1.dev7" in _jax_version.obstacle("0.8.1.dev7")
    monkeypatch.setattr(jax, "__version__", "0.6.2")
    assert not _jax_version.takes(on_device(Q))
