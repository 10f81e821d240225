"""Tests paged KV caches, appending and batch invariance."""

import numpy as np
import pytest
import torch

import anyattn
from anyattn.flash_attn import flash_attn_with_kvcache
from anyattn.torch import _operators, scaled_dot_product_attention
from reference import DTYPES, assert_out, exact, leaves, operands

LENGTHS = [70, 23]


def paged(k, v, page_size):
    """Returns caches that append_kv has filled with the first LENGTHS of k and v, among NaN, and their table."""
    columns = -(-70 // page_size)
    table = torch.randperm(2 * columns + 3)[: 2 * columns].view(2, columns)
    positions = torch.arange(70)
    slots = table[:, positions // page_size] * page_size + positions % page_size
    caches = [each.new_full((2 * columns + 3, 2, page_size, 32), torch.nan) for each in (k, v)]
    anyattn.append_kv(*caches, k, v, slots.where(positions < torch.tensor(LENGTHS)[:, None], -1).to(k.device))
    assert all(cache.isfinite().sum() == sum(LENGTHS) * 2 * 32 for cache in caches)
    return *caches, table.to(k.device)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("page_size", [1, 16, 100])
@pytest.mark.parametrize("queries", [1, 37])
def test_a_paged_cache_is_as_the_contiguous_one(device, dtype, page_size, queries):
    q, k, v = operands(device, DTYPES[dtype], lengths=(queries, 70))
    *caches, table = paged(k, v, page_size)
    out = anyattn.attention(q, *caches, page_table=table, kv_lengths=LENGTHS, causal=True)
    assert_out(out, exact(q, k, v, kv_lengths=LENGTHS, causal=True))


def test_prefill_and_decode_share_a_call(device):
    q, k, v = operands(device, torch.float16)
    k_cache, v_cache, table = paged(k, v, 16)
    rows = torch.cat([q[0], q[1, :, :1]], 1).transpose(0, 1)
    options = {"page_table": table, "kv_lengths": LENGTHS, "causal": True, "out": torch.empty_like(rows)}
    out = anyattn.attention_varlen(rows, k_cache.transpose(1, 2), v_cache.transpose(1, 2), [0, 37, 38], **options)
    expected = exact(q, k, v, q_lengths=[37, 1], kv_lengths=LENGTHS, causal=True)
    assert_out(
        torch.nn.functional.pad(out.transpose(0, 1), (0, 0, 0, 36)).unflatten(1, (2, 37)).transpose(0, 1), expected
    )


def test_numpy_appends_varlen_f32_rows_and_keys_alone():
    cache, rows = np.zeros((3, 4, 2, 8), np.float16), np.random.default_rng(0).standard_normal((3, 2, 8), np.float32)
    anyattn.append_kv(cache, None, rows, None, [9, -1, 4], layout="bshd")
    expected = np.zeros_like(cache)
    expected[2, 1], expected[1, 0] = rows[0], rows[2]
    np.testing.assert_array_equal(cache, expected)
    out = anyattn.attention(rows[None, :1], cache, cache[..., :4], layout="bshd", page_table=[[1, 0]], kv_lengths=[1])
    np.testing.assert_array_equal(out[0, 0], cache[1, 0, :, :4])


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_batch_invariant_rows_have_the_same_bits_in_prefill_and_decode(device, dtype):
    q, k, v = operands(device, DTYPES[dtype], lengths=(200, 3000), dims=(64, 64))
    options = {"causal": True, "batch_invariant": True}
    prefill = anyattn.attention(q, k, v, **options)
    for row in (0, 131, 199):
        decode = anyattn.attention(q[1:, :, row : row + 1], k[1:], v[1:], kv_lengths=[2801 + row], **options)
        assert torch.equal(decode, prefill[1:, :, row : row + 1])


def test_a_compiled_step_appends_in_place_and_passes_opcheck(device):
    def step(q, k_cache, v_cache, table, k, v):
        anyattn.append_kv(k_cache, v_cache, k, v, table[:, :1] * 16 + 3)
        return anyattn.attention(q, k_cache, v_cache, page_table=table, kv_lengths=LENGTHS)

    (q, k, v), (_, *new) = operands(device, lengths=(1, 70)), operands(device, lengths=(1, 1))
    k_cache, v_cache, table = paged(k, v, 16)
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(q, k_cache, v_cache, table, *new)
    k[:, :, 3:4], v[:, :, 3:4] = new
    assert_out(out, exact(q, k, v, kv_lengths=LENGTHS))
    assert torch.equal(k_cache[table[:, 0], :, 3:4], new[0])
    torch.library.opcheck(_operators.APPEND, (k_cache.nan_to_num(), v_cache.nan_to_num(), *new, table[:, :1], "bhsd"))


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("storage", ["paged", "contiguous"])
def test_autocast_never_converts_a_cache(device, storage, dtype):
    q, k, v = operands(device, DTYPES[dtype], batch=1, lengths=(1, 64))
    if storage == "paged":  # This cache is far too large to copy.
        caches, options = [each.expand(2**29, -1, -1, -1) for each in (k, v)], {"page_table": [[4000]]}
    else:
        caches, options = (k, v), {"kv_lengths": [64]}
    with torch.autocast(device, torch.bfloat16):
        out = anyattn.attention(q.bfloat16(), *caches, bias=torch.zeros(64, device=device).bfloat16(), **options)
    assert out.dtype == k.dtype
    assert_out(out, exact(q.bfloat16(), k, v))


# Each leaves one query 64 of the keys.
BOUNDS = {
    "q_offset": {"causal": True, "q_offset": 63},
    "q_offsets": {"window": (None, 0), "q_offset": [63]},
    "first_position": {"window": (None, 63), "q_offset": 0},
    "window": {"window": (63, 0)},
}


@pytest.mark.parametrize("bound", BOUNDS)
def test_autocast_knows_a_cache_by_its_bounds(device, bound):
    q, k, v = operands(device, torch.float16, batch=1, lengths=(1, 500))
    with torch.autocast(device, torch.bfloat16):
        out = anyattn.attention(q.bfloat16(), k, v, **BOUNDS[bound])
    assert out.dtype == k.dtype
    assert_out(out, exact(q.bfloat16(), k, v, **BOUNDS[bound]))


def test_autocast_knows_flash_attns_cache_and_a_varlen_one(device):
    q, k, v = (each.transpose(1, 2) for each in operands(device, torch.float16, batch=1, lengths=(1, 500)))

    def results():
        steps = [flash_attn_with_kvcache(q, k, v, window_size=window) for window in ((63, 0), (-1, -1))]
        return [*steps, anyattn.attention_varlen(q[0], k[0], v[0], [0, 1], [0, 64])]

    expected = results()
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_autocast_casts_what_is_no_cache(device):
    q, k, v = operands(device, heads=(2, 2), lengths=(1, 500))
    with torch.autocast(device, torch.bfloat16):
        outs = [
            anyattn.attention(k, k, v, window=(63, 0)),
            anyattn.attention(q, k, v, q_offset=63),
            anyattn.attention(*leaves(q, k, v), window=(63, 0)),
            scaled_dot_product_attention(q, k, v, is_causal=True),
        ]
    assert [out.dtype for out in outs] == [torch.bfloat16] * 4


class CountedReads(np.ndarray):
    elements = 0

    def __getitem__(self, index):
        part = np.asarray(self)[index]
        CountedReads.elements += part.size
        return part


@pytest.mark.parametrize(
    "options",
    [
        {"page_table": [[2, -1]], "kv_lengths": [16]},
        {"kv_lengths": [5, 3, 0]},
        {"kv_starts": [11, 16, 13]},
        {"window": (4, 0)},
        {"window": (2, None), "kv_lengths": [9, 8, 10]},
        {"causal": True, "q_offset": 4},
        {"window": (1, 1), "q_offset": [7, 9, 8]},
    ],
    ids=str,
)
def test_of_a_byte_swapped_cache_only_what_is_used_is_copied(options):
    q, k, v = (each.numpy() for each in operands(batch=3, lengths=(1, 16)))
    q, CountedReads.elements = q[:1] if "page_table" in options else q, 0
    out = anyattn.attention(q, k.astype(">f4").view(CountedReads), v, **options)
    np.testing.assert_array_equal(out, anyattn.attention(q, k, v, **options))
    assert 0 < CountedReads.elements <= k.size / 3


def test_refusals():
    q, k, v = operands()
    k_cache, v_cache, table = paged(k, v, 16)
    slots = torch.zeros(2, 70, dtype=torch.int32)
    with pytest.raises(ValueError, match="a paged cache serves forward only"):
        anyattn.attention(*leaves(q), k_cache, v_cache, page_table=table).sum().backward()
    with pytest.raises(ValueError, match="autograd cannot record append_kv"):
        anyattn.append_kv(k_cache, v_cache, *leaves(k, v), slots)
    with pytest.raises(ValueError, match="v is missing"):
        anyattn.append_kv(k_cache, v_cache, k, None, slots)
    with pytest.raises(TypeError, match=r"slots has dtype torch.float32"):
        anyattn.append_kv(k_cache, v_cache, k, v, slots.float())
    with pytest.raises(TypeError, match=r"k is a numpy.ndarray"):
        anyattn.append_kv(k_cache, v_cache, k.numpy(), v, slots)
    with pytest.raises(ValueError, match="k_cache is read-only"):
        anyattn.append_kv(np.broadcast_to(k_cache.numpy(), k_cache.shape), None, k.numpy(), None, slots.numpy())
