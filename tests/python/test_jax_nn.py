"""Compares anyattn.jax.dot_product_attention with jax.nn's."""

import inspect
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import anyattn
from jax_fixtures import assert_near, jax, normal, platform, with_gradients  # noqa: F401

ours, theirs = anyattn.jax.dot_product_attention, jax.nn.dot_product_attention

SHAPES = (2, 37, 4, 32), (2, 70, 2, 32), (2, 70, 2, 32)
MASK = normal((2, 1, 37, 70))[0] > -1
CASES = {
    "causal": {"is_causal": True, "scale": 0.3, "implementation": "xla"},
    "window": {"local_window_size": (5, 2), "mask": MASK[0, 0] | np.eye(37, 70, dtype=bool)},
    "symmetric window": {"local_window_size": 3, "is_causal": True},
    "negative window": {"local_window_size": (-1, 3)},
    "lengths": {"query_seq_lengths": np.int32([20, 99]), "key_value_seq_lengths": np.int32([99, 9]), "is_causal": True},
    "residual": {"return_residual": True, "mask": MASK},
}


def both(primals, **options):
    return [jax.jit(partial(with_gradients, partial(each, **options)))(primals) for each in (ours, theirs)]


def test_signature():
    def described(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert described(ours) == described(theirs)


@pytest.mark.parametrize("case", CASES)
def test_options(case):
    assert_near(*both(normal(*SHAPES), **CASES[case]))


def test_bias_of_another_dtype():
    results = both([*normal(*SHAPES), *normal((4, 1, 70), dtype="float16")])
    assert_near(*results, "float16")


def test_bfloat16_without_a_batch():
    primals = normal(*(shape[1:] for shape in SHAPES), dtype="bfloat16")
    given = with_gradients(partial(ours, implementation="cudnn", return_residual=True), primals)

    def widened(*arrays):
        results = theirs(*(each.astype("float32") for each in arrays), return_residual=True)
        return tuple(each.astype("bfloat16") for each in results)

    assert_near(given, jax.jit(partial(with_gradients, widened))(primals), "bfloat16")


def test_a_learned_scale():
    def results(attend):
        return jax.jit(partial(with_gradients, lambda q, k, v, scale: attend(q, k, v, scale=scale)))

    primals = [*normal(*SHAPES), np.float32(0.2)]
    assert_near(results(ours)(primals), results(theirs)(primals))


def test_a_window_for_each_layer_of_a_scan():
    def layers(attend, q, k, v):
        sizes = np.int32([[3, 0], [2**31 - 99, 1]])
        return jax.lax.scan(lambda x, size: (attend(x, k, v, local_window_size=tuple(size)), None), q, sizes)[0]

    assert_near(*(jax.jit(partial(with_gradients, partial(layers, each)))(normal(*SHAPES)) for each in (ours, theirs)))


def test_a_row_that_sees_no_key():
    out, residual = ours(*normal(*SHAPES), key_value_seq_lengths=[-3, 70], return_residual=True)
    assert not np.asarray(out)[0].any()
    assert np.isneginf(residual).all(axis=(1, 2)).tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"implementation": "triton"}, ValueError, "implementation is 'triton'"),
        ({"mask": np.ones((37, 70), np.float32)}, ValueError, "mask is f32, but must be bool"),
        ({"bias": np.ones((3, 37, 70), np.float32)}, ValueError, "bias has shape .* does not broadcast"),
        ({"query_seq_lengths": np.float32([1, 2])}, TypeError, "query_seq_lengths has dtype float32"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size has 3 numbers"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(partial(ours, **options), *normal(*SHAPES))


@pytest.mark.parametrize("platform", ["cpu"], indirect=True)
def test_jax_stays_optional():
    program = "import sys, numpy, anyattn; anyattn.attention(*numpy.ones((3, 1, 1, 1, 1), 'f')); print(*sys.modules)"
    assert "jax" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()
