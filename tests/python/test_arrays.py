"""Tests NumPy and other libraries, and the copies that take host arrays to a device."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import anyattn
from anyattn._tuning import Tuning, forced
from devices import require_device
from reference import assert_near, assert_out, exact, operands


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    records = np.zeros(array.shape, [("pad", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def with_gaps(array):
    return np.repeat(np.repeat(array, 2, axis=1), 3, axis=3)[:, ::2, :, ::3]


def inside_wider_rows(array):
    return np.pad(array, [(0, 0)] * 3 + [(3, 5)])[..., 3:-5]


WRITABLE_VIEWS = {
    "contiguous": lambda array: array,
    "fortran": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "gaps": with_gaps,
    "reversed_gaps": lambda array: np.flip(with_gaps(np.flip(array))),
    "wider_rows": inside_wider_rows,
}
VIEWS = WRITABLE_VIEWS | {
    "read_only": read_only,
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "broadcast_gaps": lambda array: np.broadcast_to(with_gaps(array)[:1], array.shape),
    "sliding": lambda array: np.lib.stride_tricks.sliding_window_view(array[..., 0].repeat(2, -1), 32, -1)[:, :, 5:],
    "unaligned": unaligned,
    "byte_swapped": lambda array: array.astype(">f4"),
}


@pytest.fixture(params=["in_place", "copied", "cuda"])
def named_device(request):
    """`copied` takes the CPU through the code that serves every other device."""
    if request.param == "cuda":
        require_device("cuda")
    with forced(Tuning(always_stage=request.param == "copied")):
        yield "cuda" if request.param == "cuda" else None


def arrays():
    return [each.numpy() for each in operands()]


def as_tensor(array):
    return torch.from_numpy(np.array(array, np.float32, order="C"))


@pytest.mark.parametrize("view", VIEWS)
def test_inputs_with_any_strides(named_device, view):
    inputs = [VIEWS[view](each) for each in arrays()]
    out = anyattn.attention(*inputs, causal=True, device=named_device)
    assert (type(out), out.dtype, out.flags.c_contiguous) == (np.ndarray, np.float32, True)
    assert_out(out, exact(*map(as_tensor, inputs), causal=True))


@pytest.mark.parametrize("view", WRITABLE_VIEWS)
def test_out_with_any_strides(named_device, view):
    inputs = arrays()
    out = WRITABLE_VIEWS[view](np.zeros_like(inputs[0]))
    assert anyattn.attention(*inputs, out=out, device=named_device) is out
    assert_out(as_tensor(out), exact(*map(as_tensor, inputs)))
    assert np.count_nonzero(out if out.base is None else out.base) == out.size


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3)], ids=["bshd", "sbhd"])
def test_results_lie_in_memory_as_their_inputs_do(named_device, order):
    def results(q, k, v):
        out, lse = anyattn.attention(q, k, v, return_lse=True, device=named_device)
        gradients = anyattn.attention_backward(out, q, k, v, out, lse, device=named_device)
        return out, gradients.dq, gradients.dk, gradients.dv, anyattn.merge([out], [lse])[0]

    inputs = [each.numpy() for each in operands(dims=(48, 32))]
    reordered = [each.transpose(order).copy().transpose(np.argsort(order)) for each in inputs]
    for result, expected in zip(results(*reordered), results(*inputs), strict=True):
        assert result.transpose(order).flags.c_contiguous
        assert_near(as_tensor(result), as_tensor(expected))


def test_small_operands_as_lists_scalars_and_other_widths(named_device):
    inputs = arrays()
    options = {"q_offset": np.array(3), "kv_lengths": np.array([9, 60], np.uint8), "sinks": [0, 1, 2, 3]}
    options |= {"causal": np.True_, "window": [np.int64(30), None], "scale": np.float32(0.25)}
    assert_out(anyattn.attention(*inputs, device=named_device, **options), exact(*map(as_tensor, inputs), **options))


def test_empty_arrays(named_device):
    q, k, v = arrays()
    assert anyattn.attention(q[:, :, :0], k, v, device=named_device).shape == (2, 4, 0, 32)
    assert not anyattn.attention(q, k[:, :, :0], v[:, :, :0], device=named_device).any()


@pytest.mark.parametrize(("dtype", "twin"), [(np.float16, torch.float16), (ml_dtypes.bfloat16, torch.bfloat16)])
def test_16_bit_arrays_in_both_passes(named_device, dtype, twin):
    inputs = [each.astype(dtype) for each in arrays()]
    twins = [as_tensor(each).to(twin).requires_grad_() for each in inputs]
    out, lse = anyattn.attention(*inputs, return_lse=True, device=named_device)
    gradients = anyattn.attention_backward(inputs[0], *inputs, out, lse, device=named_device)
    expected = exact(*twins)
    assert (out.dtype, lse.dtype, gradients.dk.dtype, gradients.dsinks) == (dtype, np.float32, dtype, None)
    assert_out(as_tensor(out), expected)
    wanted = torch.autograd.grad(expected.out, twins, twins[0].double())
    for gradient, twin_gradient in zip((gradients.dq, gradients.dk, gradients.dv), wanted, strict=True):
        assert_near(as_tensor(gradient), twin_gradient, twin)


def test_inputs_are_not_copied():
    q = np.ones((1, 1, 1, 64), np.float32)
    k = read_only(np.ones((1, 1, 2**14, 64), np.float32))[:, :, ::-1]
    tracemalloc.start()
    anyattn.attention(q, k, k)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < k.nbytes / 10


def check_library(xp):
    tensors = operands()
    inputs = [xp.asarray(each.numpy()) for each in tensors]
    out, lse = anyattn.attention(*inputs, kv_lengths=xp.asarray([50, 70]), sinks=[0, 1, 2, 3], return_lse=True)
    gradients = anyattn.attention_backward(out, *inputs, out, lse, kv_lengths=[50, 70], sinks=xp.asarray([0, 1, 2, 3]))
    merged = anyattn.merge([out], [lse])[0]
    assert {type(each) for each in (out, lse, gradients.dq, gradients.dsinks, merged)} == {type(inputs[0])}
    expected = exact(tensors[0].requires_grad_(), *tensors[1:], kv_lengths=[50, 70], sinks=[0, 1, 2, 3])
    assert_out(torch.from_dlpack(merged), expected)
    assert_near(torch.from_dlpack(gradients.dq), torch.autograd.grad(expected.out, tensors[0], expected.out)[0])


def test_a_library_that_has_only_the_array_api():
    check_library(pytest.importorskip("array_api_strict"))


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("module", ["cupy", pytest.param("jax.numpy", marks=pytest.mark.slow)])
def test_gpu_libraries(module, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    check_library(pytest.importorskip(module))
