"""Tests key ranges, block masks and the relative bias in each form of call. test_results.py has the usual one."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import anyattn
from anyattn import BlockMask, _native
from reference import assert_gradients, assert_near, assert_out, blocked, exact, leaves, operands

LENGTHS = (100, 200)


def some_mask(*batch):
    """It has hidden, visible and partial blocks."""
    mask = torch.rand(*batch, *LENGTHS) > 0.3
    mask[..., :64, 64:128], mask[..., 64:, :64] = False, True
    return mask


def some_ranges(*shape):
    return torch.randint(-20, LENGTHS[1] + 20, (*shape, 6))


def test_both_passes_from_numpy(backend):
    *inputs, table = tracked = leaves(*operands(lengths=LENGTHS), torch.randn(4, 81))
    ranges, mask, d_out = some_ranges(2, 1, 100), some_mask(4), torch.randn(2, 4, 100, 32)
    expected = exact(*inputs, key_ranges=ranges, mask=mask, relative_bias=table)
    options = {"key_ranges": ranges.numpy(), "block_mask": BlockMask.from_dense(mask.numpy()), "device": backend}
    *arrays, options["relative_bias"] = (each.detach().numpy() for each in tracked)
    out, lse = anyattn.attention(*arrays, return_lse=True, **options)
    assert_out(torch.from_numpy(out), expected)
    given = anyattn.attention_backward(d_out.numpy(), *arrays, out, lse, **options)
    wanted = torch.autograd.grad(expected.out, tracked, d_out.double())
    for gradient, each in zip((given.dq, given.dk, given.dv, given.d_relative_bias), wanted, strict=True):
        assert_near(gradient, each)


def test_a_varlen_batch_counts_keys_from_each_sequences_start(device):
    q_offsets, k_offsets = [0, 70, 70, 100], [0, 90, 95, 200]
    shapes = ((100, 4, 32), (200, 2, 32), (200, 2, 32), (4, 21))
    q, k, v, table = inputs = leaves(*(torch.randn(shape, device=device) for shape in shapes))
    ranges = some_ranges(4, 100) // 2
    out = anyattn.attention_varlen(q, k, v, q_offsets, k_offsets, key_ranges=ranges, relative_bias=table)
    parts = []
    for (begin, end), (first, last) in zip(pairwise(q_offsets), pairwise(k_offsets), strict=True):
        alone = (each.transpose(0, 1)[None] for each in (q[begin:end], k[first:last], v[first:last]))
        parts.append(exact(*alone, key_ranges=ranges[:, begin:end], relative_bias=table).out[0].transpose(0, 1))
    assert_near(out, torch.cat(parts))
    assert_gradients([out], [torch.cat(parts)], inputs)


def test_a_paged_cache_in_bshd(device):
    q, k, v = operands(device, torch.float16, lengths=LENGTHS)
    pages = [each.transpose(1, 2).reshape(20, 20, 2, 32).flip(0) for each in (k, v)]
    options = {"key_ranges": some_ranges(100), "block_mask": blocked(some_mask(2, 1)), "kv_lengths": [200, 131]}
    options["relative_bias"] = torch.randn(4, 33)
    table = torch.arange(20).flip(0).view(2, 10)
    out = anyattn.attention(q.transpose(1, 2), *pages, layout="bshd", page_table=table, **options)
    assert_out(out.transpose(1, 2), exact(q, k, v, **options))


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_wide_ranges_do_not_wrap_around(device, convert):
    inputs = operands(device)
    out = anyattn.attention(*inputs, key_ranges=convert([-(2**32) + 9, 4, 50, 2**32 + 1, 2**32 + 10, 2**32 + 20]))
    assert_out(out, exact(*inputs, key_ranges=[0, 4, 50, 70]))


def test_converting_ranges_leaves_them_broadcast(monkeypatch):
    seen, attend = [], _native.attend
    monkeypatch.setattr(_native, "attend", lambda *given: seen.append(given[3]["key_ranges"]) or attend(*given))
    inputs, ranges = operands(), some_ranges(37).expand(2, 4, -1, -1)
    assert_out(anyattn.attention(*inputs, key_ranges=ranges), exact(*inputs, key_ranges=ranges))
    out = anyattn.attention(*(each.numpy() for each in inputs), key_ranges=ranges.numpy())
    assert_out(torch.from_numpy(out), exact(*inputs, key_ranges=ranges))
    assert seen[0].stride()[:2] == seen[1].strides[:2] == (0, 0)


def test_a_frozen_relative_bias_and_ready_ranges(device):
    inputs = leaves(*operands(device))
    options = {"key_ranges": some_ranges(37).to(device, torch.int32), "relative_bias": torch.randn(4, 9, device=device)}
    assert_gradients([anyattn.attention(*inputs, **options)], [exact(*inputs, **options).out], inputs)


def test_autocast_leaves_the_relative_bias_in_f32(device):
    *inputs, table = leaves(*operands(device), 300 + torch.randn(4, 9, device=device))
    with torch.autocast(device, torch.bfloat16):
        out = anyattn.attention(*inputs, relative_bias=table)
    expected = exact(*(each.bfloat16() for each in inputs), relative_bias=table)
    assert out.dtype == torch.bfloat16
    assert_out(out, expected)
    assert_gradients([out], [expected.out], [table], torch.bfloat16)


class Masked(torch.nn.Module):
    def forward(self, q, k, v, table, ranges, mask):
        return anyattn.attention(q, k, v, relative_bias=table, key_ranges=ranges, block_mask=mask)


def check_traced(traced, device, lengths=LENGTHS):
    q, k, v, table = inputs = leaves(*operands(device, lengths=lengths), torch.randn(4, 9, device=device))
    ranges, mask = some_ranges(lengths[0]).to(device), blocked(torch.rand(lengths, device=device) > 0.3)
    out = traced(q, k, v, table, ranges, mask.to(device))
    expected = exact(q, k, v, relative_bias=table, key_ranges=ranges, block_mask=mask)
    assert_out(out, expected)
    assert_gradients([out], [expected.out], inputs)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_mask(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(Masked(), fullgraph=True, dynamic=True, backend=backend)
    check_traced(compiled, device, (150, 290))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_traced(compiled, device, (330, 390))


def test_an_exported_program_is_saved_and_loaded(tmp_path):
    inputs = (*operands(lengths=LENGTHS), torch.randn(4, 9), some_ranges(100))
    program = torch.export.export(Masked(), (*inputs, BlockMask.from_dense(torch.rand(LENGTHS) > 0.5)))
    program.example_inputs = None
    torch.export.save(program, tmp_path / "masked.pt2")
    check_traced(torch.export.load(tmp_path / "masked.pt2").module(), "cpu")


@pytest.mark.parametrize("batch", [(), (2, 1)], ids=str)
def test_vmap_shares_a_block_mask(device, batch):
    (q, k, v), mask = operands(device, lengths=LENGTHS), blocked(some_mask(*batch).to(device))
    before = _native.forward_passes()
    out = torch.vmap(lambda q: anyattn.attention(q, k, v, block_mask=mask))(torch.stack([-q, q]))
    assert _native.forward_passes() == before + 1
    assert_out(out[1], exact(q, k, v, block_mask=mask))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_ranges": [0, 1, 2]}, ValueError, r"key_ranges has shape \(3,?\)"),
        ({"key_ranges": [0, 1] * 17}, ValueError, "key_ranges has shape .* 1 to 16 ranges"),
        ({"key_ranges": [[0, 1]] * 36}, ValueError, "key_ranges has shape .* does not broadcast"),
        ({"key_ranges": 5}, ValueError, "key_ranges has shape"),
        ({"key_ranges": [0.0, 1.0]}, TypeError, "key_ranges has dtype float64"),
        ({"relative_bias": np.ones((4, 8))}, ValueError, "relative_bias has shape .* odd number"),
        ({"relative_bias": np.ones((2, 9))}, ValueError, "relative_bias has shape"),
        ({"relative_bias": np.ones(9)}, ValueError, "relative_bias has shape"),
        ({"block_mask": torch.zeros(1, 2, dtype=torch.int32) - 2}, TypeError, "block_mask is a Tensor"),
        ({"block_mask": BlockMask.from_dense(np.ones((38, 70), bool))}, ValueError, "block_mask .* 38 queries, .* 37"),
        ({"block_mask": BlockMask.from_dense(np.ones(69, bool))}, ValueError, "block_mask .* 69 keys, .* 70"),
        ({"block_mask": BlockMask.from_dense(np.ones((2, 1, 1), bool))}, ValueError, "block_mask .* 2 heads, .* 4"),
        ({"block_mask": BlockMask(np.zeros((1, 1, 1, 2), int), None, (None,) * 4)}, ValueError, "block_mask holds 0"),
        ({"block_patterns": np.zeros((1, 64, 2), int)}, TypeError, "block_patterns is not an option"),
    ],
)
def test_refusals(device, options, error, message):
    with pytest.raises(error, match=f"^{message}"):
        anyattn.attention(*operands(device), **options)


def test_a_varlen_batch_refuses_a_block_mask():
    x = torch.ones(12, 4, 8)
    with pytest.raises(ValueError, match=r"^block_mask cannot be used with a varlen batch"):
        anyattn.attention_varlen(x, x, x, [0, 12], [0, 12], block_mask=blocked(torch.ones(12, 12, dtype=torch.bool)))
