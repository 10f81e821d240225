"""Sets JAX up for its tests, which need no PyTorch, and makes their operands."""

import os

import numpy as np
import pytest

from devices import require_device

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch's tests share the GPU.
jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)

ROUNDING = {"float32": 2.0**-16, "float16": 2.0**-10, "bfloat16": 2.0**-7}


@pytest.fixture(autouse=True, params=["cpu", "cuda"])
def platform(request):
    """Runs each test on both. JAX's own products would otherwise be TF32 on a GPU."""
    if request.param == "cuda":
        require_device("cuda")
        if jax.default_backend() == "cpu":
            pytest.skip("JAX has no CUDA device")
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield request.param


def normal(*shapes, dtype="float32"):
    """Returns NumPy arrays, which cost no compilation."""
    generator = np.random.default_rng(len(shapes))
    return [generator.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def on_device(tree):
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def assert_near(given, expected, dtype="float32"):
    """Compares two trees of arrays, and allows a few roundings of each one's largest element."""
    assert jax.tree.structure(given) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(given), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        wanted = np.asarray(theirs, np.float64)
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(np.asarray(ours, np.float64), wanted, 0, 2 * ROUNDING[dtype] * size, False)


def with_gradients(function, primals):
    """Returns the results, and the gradients of `primals` for fixed random cotangents."""
    results, pull_back = jax.vjp(function, *primals)
    return results, pull_back(jax.tree.map(lambda each: normal(each.shape, dtype=each.dtype)[0], results))
