import itertools

import pytest
import torch

from anyattn import flash_attn
from reference import DTYPES, assert_gradients, assert_near, assert_out, exact, leaves, wide

SLOPES = [0.5, 0.2, 0.1, 0.0]
# Each case has the arguments that follow the tensors in flash-attn's order, and the same as anyattn's options.
ARGUMENTS = {
    "defaults": ((), {}),
    "causal": ((0.0, 0.3, True), {"scale": 0.3, "causal": True}),
    "local": (
        (0, None, False, (6, -1), 2.0, SLOPES, True),
        {"window": (6, None), "softcap": 2, "alibi_slopes": SLOPES},
    ),
}


def exact_bshd(q, k, v, **options):
    expected = exact(*(each.transpose(1, 2) for each in (q, k, v)), **options)
    return expected._replace(out=expected.out.transpose(1, 2), out_allowance=expected.out_allowance.transpose(1, 2))


def offsets(length, device):
    return torch.tensor([0, length, 2 * length], dtype=torch.int32, device=device)


def dense(q, kv, *more):
    return flash_attn.flash_attn_func(q, *kv.unbind(2), *more)


def varlen(function, q, *keys, more):
    bounds = (offsets(q.size(1), q.device), offsets(keys[0].size(1), q.device), q.size(1), keys[0].size(1))
    return function(*(each.flatten(0, 1) for each in (q, *keys)), *bounds, *more).view_as(q)


FORMS = {
    "func": dense,
    "kvpacked": flash_attn.flash_attn_kvpacked_func,
    "varlen": lambda q, kv, *more: varlen(flash_attn.flash_attn_varlen_func, q, *kv.unbind(2), more=more),
    "varlen_kvpacked": lambda q, kv, *more: varlen(flash_attn.flash_attn_varlen_kvpacked_func, q, kv, more=more),
}


@pytest.mark.parametrize("arguments", ARGUMENTS)
@pytest.mark.parametrize("form", FORMS)
def test_both_passes(device, form, arguments):
    q, kv = leaves(*(torch.randn(shape).to(device, torch.float16) for shape in ((2, 9, 4, 32), (2, 20, 2, 2, 32))))
    positional, options = ARGUMENTS[arguments]
    out, expected = FORMS[form](q, kv, *positional), exact_bshd(q, *kv.unbind(2), **options)
    assert_out(out, expected)
    assert_gradients([out], [expected.out], (q, kv), torch.float16)


def test_qkv_packed_forms_and_lse(device):
    (qkv,) = leaves(torch.randn(2, 9, 3, 4, 32, device=device))
    expected, named = exact_bshd(*qkv.unbind(2), causal=True), {"causal": True, "return_attn_probs": True}
    out, lse, probabilities = flash_attn.flash_attn_qkvpacked_func(qkv, **named)
    rows, rows_lse, _ = flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets(9, device), 9, **named)
    assert probabilities.numel() == 0
    assert_out(out, expected)
    assert_near(lse, expected.lse)
    assert_near(rows_lse, expected.lse.transpose(0, 1).flatten(1))
    assert_gradients([out, rows.view_as(out)], [expected.out] * 2, [qkv])


def test_dropout_drops(device):
    x = torch.ones(1, 50, 4, 32, device=device)
    out = flash_attn.flash_attn_func(x, x, x, 0.5)
    assert 0.9 < out.mean() < 1.1
    assert out.std() > 0.1


def stored(storage, k, v):
    """Returns caches of two sequences of 48 rows, the keywords that find them, and a function that reads one back."""
    if storage == "contiguous":
        return k.clone(), v.clone(), {}, lambda cache: cache
    name, shape = ("cache_batch_idx", (2,)) if storage == "indexed" else ("block_table", (2, 3))
    table = torch.randperm(8)[: 2 if storage == "indexed" else 6].view(shape).to(k.device, torch.int32)
    caches = [each.new_full((8, 96 // table.numel(), *each.shape[2:]), torch.nan) for each in (k, v)]
    for cache, each in zip(caches, (k, v), strict=True):
        cache[table.flatten()] = each.reshape(table.numel(), *cache.shape[1:])
    return *caches, {name: table}, lambda cache: cache[table.flatten()].view_as(k)


def rotated(x, angles, interleaved):
    """Rotates by complex multiplication, for angles of (B, L, pairs)."""
    pairs, result = angles.size(-1), x.to("cpu", torch.float32, copy=True)
    real, imaginary = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not interleaved:
        real, imaginary = slice(pairs), slice(pairs, 2 * pairs)
    turned = torch.complex(result[..., real], result[..., imaginary]) * (1j * angles.unsqueeze(2)).exp()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(x)


@pytest.mark.parametrize(("rotary", "causal"), [(None, True), ("interleaved", True), ("halves", False)])
@pytest.mark.parametrize(
    ("storage", "dtype"), list(itertools.product(("contiguous", "indexed", "paged"), ("f32", "f16")))
)
def test_a_decoding_step(device, storage, dtype, rotary, causal):
    shapes = [(2, 3, 4, 32)] + [(2, 48, 2, 32)] * 2 + [(2, 3, 2, 32)] * 2
    q, k, v, new_k, new_v = (torch.randn(shape).to(device, DTYPES[dtype]) for shape in shapes)
    k_cache, v_cache, named, read = stored(storage, k, v)
    past, angles = torch.tensor([15, 40], dtype=torch.int32), 6 * torch.rand(48, 8)
    named |= {"cache_seqlens": past.to(device), "causal": causal, "return_softmax_lse": True}
    if rotary:
        named |= {"rotary_cos": angles.cos().to(device), "rotary_sin": angles.sin().to(device)}
        named |= {"rotary_interleaved": rotary == "interleaved"}
    out, lse = flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, new_k, new_v, **named)

    positions = past[:, None] + torch.arange(3)
    if rotary:
        q = rotated(q, angles[positions if causal else positions[:, :1]], rotary == "interleaved")
        new_k = rotated(new_k, angles[positions], rotary == "interleaved")
    k[[[0], [1]], positions], v[[[0], [1]], positions] = new_k, new_v
    assert_near(read(k_cache), k, k.dtype)
    assert torch.equal(read(v_cache), v)
    expected = exact_bshd(q, k, v, kv_lengths=past + 3, causal=causal)
    assert_near(out, expected.out, q.dtype)
    assert_near(lse, expected.lse, q.dtype)


def test_the_pages_of_left_padding_may_be_freed(device):
    q, k, v = (torch.randn(shape, device=device) for shape in ((1, 1, 4, 32), (2, 16, 2, 32), (2, 16, 2, 32)))
    named = {"block_table": torch.tensor([[-1, 1]]), "cache_seqlens": 30}
    out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_leftpad=torch.tensor([16]), **named)
    assert_out(out, exact_bshd(q, k[1:, :14], v[1:, :14]))
    with pytest.raises(ValueError, match=r"block_table\[0\]\[0\] is -1"):
        flash_attn.flash_attn_with_kvcache(q, k, v, cache_leftpad=torch.tensor([15]), **named)


def test_reading_a_cache(device):
    q, k, v = (torch.randn(shape, device=device) for shape in ((2, 1, 4, 32), (3, 48, 2, 32), (3, 48, 2, 32)))
    assert_out(flash_attn.flash_attn_with_kvcache(q, k, v), exact_bshd(q, k[:2], v[:2]))
    starts = torch.tensor([0, 7], dtype=torch.int32, device=device)
    padded = [cache.clone() for cache in (k, v)]
    for cache in padded:
        cache[1, :7] = torch.nan
    out = flash_attn.flash_attn_with_kvcache(q, *padded, cache_seqlens=30, cache_leftpad=starts, num_splits=1)
    assert_out(out[:1], exact_bshd(q[:1], k[:1, :30], v[:1, :30]))
    assert_out(out[1:], exact_bshd(q[1:], k[1:2, 7:30], v[1:2, 7:30]))

    k_cache, v_cache, table, _ = stored("paged", k[:2], v[:2])
    bounds = (offsets(1, device), offsets(20, device), 1, 20)
    out = flash_attn.flash_attn_varlen_func(q[:, 0], k_cache, v_cache, *bounds, **table)
    assert_out(out[:, None], exact_bshd(q, k[:2, :20], v[:2, :20]))


@pytest.mark.parametrize("num_splits", [-1, 2, 4, 128])
def test_num_splits_is_a_hint(device, num_splits):
    q, k, v = (torch.randn(shape, device=device) for shape in ((2, 1, 4, 32), (2, 48, 2, 32), (2, 48, 2, 32)))
    assert_out(flash_attn.flash_attn_with_kvcache(q, k, v, num_splits=num_splits), exact_bshd(q, k, v))


def test_sequences_that_fill_up_a_batch_give_zeros(device):
    new, caches = torch.randn(2, 1, 2, 32, device=device), torch.zeros(2, 2, 4, 2, 32, device=device)
    named = {"cache_seqlens": torch.tensor([0, -1], device=device), "causal": True}
    table = torch.tensor([[1], [-1]], device=device)
    out = flash_attn.flash_attn_with_kvcache(new, *caches, new, new, block_table=table, **named)
    assert_near(out[0], new[0])
    assert not out[1].any()
    assert caches.flatten(3).any(-1).tolist() == [[[False] * 4, [True, False, False, False]]] * 2
    named["cache_seqlens"] = torch.tensor([0, -1])
    with pytest.raises(ValueError, match=r"cache_seqlens\[1\] is -1"):  # A sequence that has a page is no filler.
        flash_attn.flash_attn_with_kvcache(new, *caches, new, new, block_table=torch.tensor([[1], [0]]), **named)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_caches_may_be_one_pool_a_page_apart(device, mode):
    with mode():
        pool, (q, k, v) = torch.zeros(4, 8, 2, 32, device=device), torch.randn(3, 2, 8, 2, 32, device=device)
        table = torch.tensor([[0], [2]], device=device)
        out = flash_attn.flash_attn_with_kvcache(q, pool[:-1], pool[1:], k, v, cache_seqlens=0, block_table=table)
    assert torch.equal(pool, torch.stack([k, v], 1).flatten(0, 1))
    assert_out(out, exact_bshd(q, k, v))


def flash_lse(q, k, slopes, column_only):
    """Takes causal (L, H, D) operands, and adds ALiBi in the form that flash-attn's kernel does."""
    keys, positions = torch.arange(len(k)), torch.arange(len(k) - len(q), len(k))[:, None]
    scores = torch.einsum("ihd,jhd->hij", wide(q), wide(k)) * q.size(-1) ** -0.5
    scores += wide(slopes)[:, None, None] * (keys if column_only else keys - positions)
    return scores.masked_fill(keys > positions, -torch.inf).logsumexp(-1)


@pytest.mark.parametrize(
    ("causal", "window", "column_only"),
    [(True, (-1, -1), True), (False, (-1, 0), True), (True, (20, -1), True), (True, (19, -1), False)],
)
def test_lse_with_causal_alibi_is_flash_attns(device, causal, window, column_only):
    q, k, slopes = (torch.rand(shape, device=device) for shape in ((2, 3, 4, 8), (2, 20, 4, 8), (2, 4)))
    named = {"causal": causal, "window_size": window, "alibi_slopes": slopes}

    def expected(sequence, rows=slice(None), keys=slice(None)):
        return flash_lse(q[sequence, rows], k[sequence, keys], slopes[sequence], column_only)

    lse = flash_attn.flash_attn_func(q, k, k, return_attn_probs=True, **named)[1]
    assert_near(lse, torch.stack([expected(0), expected(1)]))

    bounds = torch.tensor([[0, 3, 5], [0, 20, 27]], dtype=torch.int32, device=device)
    rows, keys = q.flatten(0, 1)[:5], k.flatten(0, 1)[:27]
    lse = flash_attn.flash_attn_varlen_func(rows, keys, keys, *bounds, 3, 20, return_attn_probs=True, **named)[1]
    assert_near(lse, torch.cat([expected(0), expected(1, slice(2), slice(7))], 1))

    named |= {"cache_seqlens": torch.tensor([20, 9]), "cache_leftpad": torch.tensor([0, 2])}
    lse = flash_attn.flash_attn_with_kvcache(q, k, k, return_softmax_lse=True, **named)[1]
    assert_near(lse, torch.stack([expected(0), expected(1, keys=slice(2, 9))]))


@pytest.mark.parametrize(("max_seqlen_k", "column_only"), [(7, True), (12, False)])
def test_max_seqlen_k_decides_which_lse_a_window_gives_as_in_flash_attn(device, max_seqlen_k, column_only):
    x, slopes = torch.rand(12, 4, 8, device=device), torch.tensor(SLOPES, device=device)
    bounds = torch.tensor([0, 5, 12], dtype=torch.int32, device=device)
    named = {"causal": True, "window_size": (8, 0), "alibi_slopes": slopes, "return_attn_probs": True}
    lse = flash_attn.flash_attn_varlen_func(x, x, x, bounds, bounds, 7, max_seqlen_k, **named)[1]
    assert_near(lse, torch.cat([flash_lse(rows, rows, slopes, column_only) for rows in x.split([5, 7])], 1))


def test_compiled(device):
    def both(qkv, k_cache, v_cache, lengths, angles):
        q, k, v = qkv.unbind(2)
        step = flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, angles.cos(), angles.sin(), lengths)
        return step + flash_attn.flash_attn_qkvpacked_func(qkv, causal=True, window_size=(1, -1))

    qkv, caches = torch.randn(2, 3, 3, 4, 32, device=device), torch.randn(4, 2, 9, 4, 32, device=device)
    caches[2:], rest = caches[:2], (torch.tensor([2, 5], device=device), torch.rand(9, 4, device=device))
    caches = [cache.clone() for cache in caches]
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert_near(compiled(qkv, *caches[:2], *rest), both(qkv, *caches[2:], *rest))
    assert_near(caches[0], caches[2])


NEW = {"k": torch.ones(2, 1, 4, 8), "v": torch.ones(2, 1, 4, 8), "cache_seqlens": 3}
ANGLES = dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(6, 4))
REFUSALS = {
    "only one of k and v": NEW | {"v": None},
    "only one of rotary_cos and rotary_sin": NEW | ANGLES | {"rotary_sin": None},
    "rotary_cos is given without k": ANGLES,
    "a row for each of the cache's 6": NEW | dict.fromkeys(ANGLES, torch.ones(5, 4)),
    "k is given without cache_seqlens": NEW | {"cache_seqlens": None},
    "cache_seqlens is 6 and 1 keys are new": NEW | {"cache_seqlens": 6},
    "must be 2 integers": NEW | {"cache_seqlens": torch.ones(2)},
    "cache_batch_idx is given with block_table": dict.fromkeys(("cache_batch_idx", "block_table"), torch.arange(2)),
    "block_table has shape": NEW | {"block_table": torch.arange(2)},
    "alibi_slopes": NEW | {"alibi_slopes": torch.ones(3)},
    "q is f16": NEW | {"q": NEW["k"].half()},
    "heads": NEW | {"q": torch.ones(2, 1, 6, 8)},
}
WRONG_TYPES = {
    "cache_seqlens is a float": NEW | {"cache_seqlens": 2.7},
    "cache_leftpad is a list": NEW | {"cache_leftpad": [1, 0]},
}


@pytest.mark.parametrize("message", REFUSALS | WRONG_TYPES)
def test_a_refused_step_leaves_the_caches_alone(message):
    caches = torch.zeros(2, 2, 6, 4, 8)
    arguments = {"q": NEW["k"], "k_cache": caches[0], "v_cache": caches[1]} | (REFUSALS | WRONG_TYPES)[message]
    with pytest.raises(TypeError if message in WRONG_TYPES else ValueError, match=message):
        flash_attn.flash_attn_with_kvcache(**arguments)
    assert not caches.any()


def test_other_refusals():
    x = torch.ones(2, 5, 2, 4, 8)
    with pytest.raises(ValueError, match="never holds the probabilities"):
        flash_attn.flash_attn_kvpacked_func(x[:, :, 0], x, 0.1, return_attn_probs=True)
    pages, table = x[:, :, 0].repeat(1, 4, 1, 1)[:, :16], torch.tensor([[0], [1]])
    with pytest.raises(ValueError, match=r"lengths\[0\] is -1"):
        flash_attn.flash_attn_varlen_func(
            x[:, 0, 0], pages, pages, torch.arange(3), torch.tensor([-5, 0, 7]), 1, 7, block_table=table
        )
    with pytest.raises(ValueError, match="qkv has shape"):
        flash_attn.flash_attn_qkvpacked_func(x)
