"""Tests scores and caches at the ends of their ranges, on every back end, against unfused attention in f32."""

import pytest
import torch

import anyattn
from reference import assert_gradients, assert_near, assert_out, exact, leaves, operands

# A software GPU takes minutes to compile these kernels, and the conformance cases cover the same faults.
SHADERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("vulkan", "webgpu", "metal")]
pytestmark = pytest.mark.parametrize("backend", ["cpu", "cuda", *SHADERS], indirect=True)

LOW_BIASES = {
    "1e9": (torch.float32, -1e9),
    "lowest_f32": (torch.float32, torch.finfo(torch.float32).min),
    "lowest_bf16": (torch.bfloat16, torch.finfo(torch.bfloat16).min),
}


def unfused(q, k, v, bias):
    """Computes in f32, where a huge bias absorbs the scores as it does in a model."""
    return (q.float() @ k.float().mT * q.size(-1) ** -0.5 + bias.float()).softmax(-1) @ v.float()


@pytest.mark.parametrize("name", LOW_BIASES)
def test_a_row_that_a_finite_bias_wholly_masks_shares_its_gradient(backend, name):
    dtype, low = LOW_BIASES[name]
    q, k, v = (torch.full((1, 1, rows, 8), value, dtype=dtype) for rows, value in ((1, 0), (4, 0), (4, 1)))
    anyattn.attention(
        q, k, v.requires_grad_(), bias=torch.full((4,), low, dtype=dtype), device=backend
    ).sum().backward()
    assert_near(v.grad, torch.full_like(v, 0.25), dtype)


@pytest.mark.parametrize("name", LOW_BIASES)
def test_masked_rows_among_ordinary_ones(backend, name):
    dtype, low = LOW_BIASES[name]
    bias = torch.randn(2, 1, 37, 70).to(dtype)
    bias[0, :, :, :24], bias[0, :, :5] = low, low  # Left padding makes such a bias.
    *inputs, bias = leaves(*operands(dtype=dtype, heads=(2, 2)), bias)
    out, expected = anyattn.attention(*inputs, bias=bias, device=backend), unfused(*inputs, bias)
    assert_near(out, expected, dtype)
    assert_gradients([out], [expected], [*inputs, bias], dtype)


@pytest.mark.parametrize("bias", [0.0, -300.0])
def test_a_backward_over_one_shard_takes_the_global_lse_as_it_is(backend, bias):
    q, k, v = operands(heads=(2, 2))
    options = {"bias": torch.tensor([bias]), "device": backend}
    out, lse = anyattn.attention(q, k, v, return_lse=True, **options)
    shard = anyattn.attention_backward(q, q, k[:, :, :30], v[:, :, :30], out, lse, **options)
    (dv,) = torch.autograd.grad(exact(q, k, v.requires_grad_()).out, v, q.double())
    assert_near(shard.dv, dv[:, :, :30], terms=abs(bias) / 16)  # A score near the bias is rounded at that size.


@pytest.mark.parametrize("queries", [1, 40])
def test_freed_pages_left_of_a_window_have_no_influence(backend, queries):
    q, k, v = operands(dtype=torch.bfloat16, batch=1, lengths=(queries, 640), dims=(64, 64))
    options = {"kv_lengths": [637], "causal": True, "window": (511, None)}
    freed = (637 - queries - 511) // 16
    table = torch.arange(40).masked_fill(torch.arange(40) < freed, 40)[None]
    pools = [each[0].unflatten(1, (40, 16)).transpose(0, 1) for each in (k, v)]
    pools = [torch.cat([pool, torch.full_like(pool[:1], torch.nan)]) for pool in pools]
    assert_out(anyattn.attention(q, *pools, page_table=table, device=backend, **options), exact(q, k, v, **options))


@pytest.mark.parametrize(("scale", "softcap"), [(None, 3e38), (8, 1.2e-38)])
def test_extreme_softcaps(backend, scale, softcap):
    q, k, v = leaves(*operands())
    out = anyattn.attention(q, k, v, scale=scale, softcap=softcap, device=backend)
    expected = exact(q, k, v, scale=scale, softcap=softcap)
    assert_out(out, expected)
    assert_gradients([out], [expected.out], (q, k, v), terms=1)


def test_an_f32_query_over_16_bit_keys_has_one_set_of_probabilities(backend):
    q, k, v = leaves(torch.full((1, 1, 1, 1), 100.2), *(torch.full((1, 1, 2, 1), each).bfloat16() for each in (100, 1)))
    anyattn.attention(q, k, v, device=backend).sum().backward()
    assert v.grad.flatten().tolist() == [0.5, 0.5]


def test_a_huge_batch_without_rows_ends_with_zero_gradients(backend):
    empty = torch.zeros(2**29, 2**10, 0, 8)
    options = {"sinks": torch.ones(2**10), "bias": torch.ones(1, 1, 1, 1), "bias_grad": True, "device": backend}
    gradients = anyattn.attention_backward(*[empty] * 5, empty[..., 0], **options)
    assert gradients.dsinks.tolist() == [0] * 2**10
    assert gradients.dbias.item() == 0
