import itertools

import pytest
import torch

import anyattn
from reference import DTYPES, Exact, assert_gradients, assert_near, assert_out, exact, leaves

Q_OFFSETS, K_OFFSETS = [0, 5, 5, 75, 78], [0, 9, 12, 82, 83]


def varlen_operands(device, dtype=torch.float32):
    return leaves(*(torch.randn(total, heads, 32).to(device, dtype) for total, heads in ((78, 4), (83, 2), (83, 2))))


def split(varlen, offsets):
    return [varlen[begin:end] for begin, end in itertools.pairwise(offsets)]


def each_alone(q, keys, values, **options):
    sequences = zip(split(q, Q_OFFSETS), keys, values, strict=True)
    parts = [exact(*(each.transpose(0, 1)[None] for each in sequence), **options) for sequence in sequences]
    out, lse, allowance = (torch.cat(results, 2)[0] for results in zip(*parts, strict=True))
    return Exact(out.transpose(0, 1), lse, allowance.transpose(0, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hints", [{}, {"max_seqlen_q": 70, "max_seqlen_k": 100}], ids=["unbounded", "bounded"])
def test_each_sequence_is_as_if_alone(device, dtype, hints):
    q, k, v = varlen_operands(device, DTYPES[dtype])
    options = {"causal": True, "window": (20, None), "alibi_slopes": [0.5, 0.2, 0.1, 0]}
    offsets = (torch.tensor(each, device=device) for each in (Q_OFFSETS, K_OFFSETS))
    out, lse = anyattn.attention_varlen(q, k, v, *offsets, return_lse=True, **hints, **options)
    expected = each_alone(q, split(k, K_OFFSETS), split(v, K_OFFSETS), **options)
    assert_out(out, expected)
    assert_near(lse, expected.lse, q.dtype)
    assert_gradients((out, lse), expected[:2], (q, k, v), q.dtype)


@pytest.mark.parametrize("layout", [{}, {"layout": "bhsd"}], ids=["bshd", "bhsd"])
def test_varlen_queries_over_a_cache(device, layout):
    q, lengths = varlen_operands(device)[0], [9, 3, 80, 40]
    caches = leaves(*torch.randn(2, 4, 96, 2, 32, device=device))
    given = [cache.transpose(1, 2) if layout else cache for cache in caches]
    out = anyattn.attention_varlen(q, *given, Q_OFFSETS, kv_lengths=lengths, causal=True, **layout)
    used = ([rows[:length] for rows, length in zip(cache, lengths, strict=True)] for cache in caches)
    expected = each_alone(q, *used, causal=True)
    assert_out(out, expected)
    assert_gradients([out], [expected.out], (q, *caches))


def test_one_offset_serves_every_sequence(device):
    q, k, v = varlen_operands(device)
    out = anyattn.attention_varlen(q, k, v, Q_OFFSETS, K_OFFSETS, causal=True, q_offset=torch.tensor(1))
    assert_out(out, each_alone(q, split(k, K_OFFSETS), split(v, K_OFFSETS), causal=True, q_offset=1))


def test_explicit_backward_on_numpy_equals_autograd(device):
    inputs = varlen_operands("cpu")
    options = {"causal": True, "deterministic": True, "device": device}
    out, lse = anyattn.attention_varlen(*inputs, Q_OFFSETS, K_OFFSETS, return_lse=True, **options)
    cotangents = torch.randn_like(out), torch.randn_like(lse)
    *arrays, d_lse = (each.detach().numpy() for each in (cotangents[0], *inputs, out, lse, cotangents[1]))
    given = anyattn.attention_varlen_backward(*arrays, Q_OFFSETS, K_OFFSETS, d_lse=d_lse, **options)
    expected = torch.autograd.grad((out, lse), inputs, cotangents)
    assert all(map(torch.equal, map(torch.from_numpy, (given.dq, given.dk, given.dv)), expected))
