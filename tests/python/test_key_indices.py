"""Tests top-k sparse attention, against the mask that the lists of keys stand for."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from quantised import stored
from reference import DTYPES, assert_near, assert_out, exact, leaves, operands


def lists(heads=2, queries=37, count=20):
    """Gives int64 indices, as torch.topk does, and their mask. A quarter are skipped, and so is one whole row."""
    indices = torch.rand(2, heads, queries, 70).topk(count).indices
    indices = indices.masked_fill(torch.rand(indices.shape) < 0.25, -1)
    indices[0, 0, 0] = -7
    return indices, (indices[..., None] == torch.arange(70)).any(-2).repeat_interleave(4 // heads, 1)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("heads", [1, 2])
def test_a_row_sees_what_it_lists_and_the_other_options_leave(device, dtype, heads):
    inputs, (indices, listed) = operands(device, DTYPES[dtype]), lists(heads)
    options = {"causal": True, "kv_starts": [0, 5], "alibi_slopes": torch.rand(4), "bias": torch.randn(70).to(device)}
    mask = torch.rand(37, 70) > 0.2
    out, lse = anyattn.attention(
        *inputs, key_indices=indices.to(device), mask=mask.to(device), return_lse=True, **options
    )
    expected = exact(*inputs, mask=mask & listed, **options)
    assert_out(out, expected)
    assert_near(lse, expected.lse, DTYPES[dtype])


def test_dropout_goes_by_the_listed_key(device):
    inputs, (indices, listed) = operands(device), lists()
    out = anyattn.attention(*inputs, key_indices=indices, dropout=0.3, seed=5)
    assert_near(out, anyattn.attention(*inputs, mask=listed.to(device), dropout=0.3, seed=5))


def test_a_varlen_batch_over_quantised_pages_from_numpy(backend):
    (q, k, v), (indices, listed) = operands(dtype=torch.float16), lists()
    k, v = stored("k", k, "q8_0"), stored("v", v, "q4_0")
    pages = [each.data.transpose(1, 2).reshape(14, 10, 2, -1).numpy() for each in (k, v)]
    options = {"page_table": np.arange(14).reshape(2, 7), "key_indices": indices.transpose(0, 1).flatten(1, 2).numpy()}
    rows = q.transpose(1, 2).flatten(0, 1).numpy()
    out = anyattn.attention_varlen(rows, *pages, [0, 37, 74], device=backend, **options | k.options | v.options)
    expected = exact(q, k.meant, v.meant, mask=listed, dtype=torch.float16)
    assert_out(torch.from_numpy(out).unflatten(0, (2, 37)).transpose(1, 2), expected)


def test_keys_that_are_not_listed_may_hold_nan(device):
    (q, k, v), (indices, listed) = operands(device, lengths=(1, 70)), lists(queries=1)
    spoiled = [each.masked_fill(~listed[:, ::2].mT.to(device), torch.nan) for each in (k, v)]
    assert_out(anyattn.attention(q, *spoiled, key_indices=indices.to(device).int()), exact(q, k, v, mask=listed))


def test_compile_vmap_and_the_flop_counter(device):
    (q, k, v), (indices, listed) = operands(device), lists()

    def sparse(q, indices):
        return anyattn.attention(q, k, v, key_indices=indices)

    indices, expected = indices.to(device), exact(q, k, v, mask=listed)
    torch.compiler.reset()
    assert_out(torch.compile(sparse, fullgraph=True, backend="aot_eager")(q, indices), expected)
    assert_out(torch.vmap(sparse)(torch.stack([-q, q]), torch.stack([indices.flip(0), indices]))[1], expected)
    with FlopCounterMode(display=False) as counter:
        sparse(q, indices)
    assert counter.get_total_flops() == 2 * 2 * 4 * 37 * 20 * (32 + 32)


def test_refusals(device):
    inputs, (indices, _) = operands(device), lists()
    with pytest.raises(ValueError, match=r"^key_indices is given, but it serves forward only"):
        anyattn.attention(*leaves(*inputs), key_indices=indices.to(device).int()).sum().backward()
    with pytest.raises(TypeError, match=r"^key_indices has dtype torch\.float32"):
        anyattn.attention(*inputs, key_indices=indices.float())
    with pytest.raises(ValueError, match=r"^key_indices has shape"):
        anyattn.attention(*inputs, key_indices=indices[:, :, 1:])
    for bad in (70, 2**32 + 1):
        indices[1, 0, 3, 0] = bad
        with pytest.raises(ValueError, match=r"^key_indices holds \d+ for query 3 of sequence 1"):
            anyattn.attention(*inputs, key_indices=indices)
