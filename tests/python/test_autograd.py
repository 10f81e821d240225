import pytest
import torch

import anyattn
from reference import assert_gradients, assert_near, assert_out, exact, leaves, operands


def test_a_loss_on_lse_alone(device):
    q, k, v = leaves(*operands(device))
    lse = anyattn.attention(q, k, v, return_lse=True)[1]
    assert not torch.autograd.grad(lse.mean(), v, retain_graph=True)[0].any()
    assert_gradients([lse], [exact(q, k, v).lse], (q, k))


def test_a_sum_whose_cotangent_has_no_strides(device):
    q, k, v = operands(device)
    k.requires_grad_()
    anyattn.attention(q, k, v).sum().backward()
    assert_near(k.grad, torch.autograd.grad(exact(q, k, v).out.sum(), k)[0])


def test_one_tensor_as_every_operand(device):
    (x,) = leaves(operands(device)[0])
    assert_gradients([anyattn.attention(x, x, x, scale=0.05)], [exact(x, x, x, scale=0.05).out], [x])


def test_nothing_is_recorded_where_pytorch_records_nothing(device):
    inputs = leaves(*operands(device))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not anyattn.attention(*inputs, out=torch.empty_like(inputs[0])).requires_grad


def test_autograd_notices_what_out_overwrote():
    q, k, v = operands()
    factor = torch.ones_like(q)
    loss = (leaves(q)[0] * factor).sum()
    anyattn.attention(q, k, v, out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_lazily_negated_view_is_read_as_its_values():
    q, k, v = operands()
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert_out(anyattn.attention(q, k, negated), exact(q, k, -v))


def test_autocast(device):
    inputs = leaves(*operands(device))
    bias = torch.randn(70, device=device).half()
    with torch.autocast(device, torch.bfloat16):
        out = anyattn.attention(*inputs, bias=bias)
    expected = exact(*(each.bfloat16() for each in inputs), bias=bias.bfloat16())
    assert out.dtype == torch.bfloat16
    assert_out(out, expected)
    assert_gradients([out], [expected.out], inputs, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_backward_has_forwards_probabilities_with_f32_queries_over_16_bit_keys(device, dtype):
    _, k, v = operands(device, dtype)
    q, k, v = leaves(torch.randn(2, 4, 37, 32, device=device) * 30, k, v)
    out = anyattn.attention(q, k, v)
    expected = exact(q.to(dtype), k, v)
    assert out.dtype == torch.float32
    assert_out(out, expected)
    assert_gradients([out], [expected.out], [v], dtype)


def test_autocast_leaves_a_bias_finite(device):
    q, k, v = operands(device)
    with torch.autocast(device, torch.float16):
        out = anyattn.attention(q, k, v, bias=torch.full((70,), -1e30, dtype=torch.bfloat16, device=device))
    assert_out(out, exact(q * 0, k.half(), v.half()))


def test_autocast_unites_keys_and_values_that_cannot_be_a_cache(device):
    q, k, v = leaves(*operands(device))
    with torch.autocast(device, torch.bfloat16):
        out = anyattn.attention(q, k, v.bfloat16(), kv_lengths=[9, 70])
    expected = exact(q.bfloat16(), k.bfloat16(), v.bfloat16(), kv_lengths=[9, 70])
    assert_out(out, expected)
    assert_gradients([out], [expected.out], (q, k, v), torch.bfloat16)


def test_meta_tensors_give_shapes():
    out, lse = anyattn.attention(*operands("meta", dims=(32, 8)), return_lse=True)
    assert (out.device.type, out.shape, lse.shape) == ("meta", (2, 4, 37, 8), (2, 4, 37))
