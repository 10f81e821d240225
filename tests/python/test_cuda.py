"""Tests streams, graphs and memory on CUDA."""

from functools import partial

import pytest
import torch

import anyattn
from anyattn._tuning import Tuning, forced
from anyattn.flash_attn import flash_attn_with_kvcache
from reference import assert_near, assert_out, exact, leaves, operands

DELAY_CYCLES = 200_000_000  # This takes about a tenth of a second.


@pytest.fixture
def side_stream(cuda):
    with torch.cuda.stream(torch.cuda.Stream(cuda)):
        yield torch.cuda.current_stream()
    torch.cuda.synchronize()


def captured(stream, work):
    work()  # This loads the kernels, which a capture may not do.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = work()
    return graph, results


def both_passes(q, k, v, **options):
    out = anyattn.attention(q, k, v, **options)
    return out, *torch.autograd.grad(out, (q, k, v), out.detach())


def check_both_passes(results, inputs, **options):
    expected = exact(*inputs, **options)
    assert_out(results[0], expected)
    for gradient, wanted in zip(results[1:], torch.autograd.grad(expected.out, inputs, expected.out), strict=True):
        assert_near(gradient, wanted, gradient.dtype)


def test_work_follows_the_current_stream_and_the_host_does_not_wait(side_stream):
    inputs, new_q = leaves(*operands("cuda")), operands("cuda")[0]
    lengths = torch.tensor([50, 70], device="cuda")
    both_passes(*inputs, kv_lengths=lengths)  # Loading a kernel may wait for the device.
    torch.cuda._sleep(DELAY_CYCLES)
    inputs[0].detach().copy_(new_q)
    results = both_passes(*inputs, kv_lengths=lengths)
    assert not side_stream.query()
    check_both_passes(results, inputs, kv_lengths=lengths)


def test_a_graph_replays_both_passes_on_new_values_and_lengths(side_stream):
    inputs, lengths = leaves(*operands("cuda")), torch.tensor([50, 70], dtype=torch.int32, device="cuda")
    graph, results = captured(side_stream, lambda: both_passes(*inputs, kv_lengths=lengths, causal=True))
    for new_lengths in ([70, 41], [38, 66]):
        inputs[0].detach().normal_()
        lengths.copy_(torch.tensor(new_lengths))
        graph.replay()
        check_both_passes(results, inputs, kv_lengths=lengths, causal=True)


def check_waits_for_writer(stream, operand, attend):
    expected = attend()
    # The sum of these is the operand, and takes long to find.
    terms = operand.new_zeros(2**24 // operand.numel(), *operand.shape)
    terms[0] = operand

    def work():
        torch.sum(terms, 0, dtype=operand.dtype, out=operand)
        return attend()

    graph, out = captured(stream, work)
    for _ in range(3):
        operand.zero_()
        graph.replay()
        assert torch.equal(out, expected)


def small_call(queries):
    """Returns operands for a call with so few blocks that it begins beside the kernel before it."""
    numbers = partial(torch.tensor, dtype=torch.int32, device="cuda")
    random = partial(torch.randn, device="cuda")
    given = {name: random(2, 2, queries if name == "q" else 48, 64).half() for name in "qkv"}
    given |= {"bias": random(2, 2, queries, 48).half(), "mask": random(2, 2, queries, 48) > -1, "sinks": random(2)}
    given |= {"alibi_slopes": random(2).abs(), "seed": torch.tensor(7, device="cuda")}
    return given | {"kv_lengths": numbers([40, 30]), "page_table": numbers([[1], [0]])}


SEQUENCE_OPERANDS = ("q", "k", "v", "sinks", "kv_lengths", "page_table")
SCORE_OPERANDS = ("bias", "mask", "alibi_slopes", "seed")
SMALL_CALLS = [
    *(("cache", 1, name) for name in SEQUENCE_OPERANDS),
    *(
        (kernel, queries, name)
        for kernel, queries in (("sm80", 40), ("sm90", 40), ("decode", 1), ("gather", 1))
        for name in SEQUENCE_OPERANDS + SCORE_OPERANDS
    ),
]


@pytest.mark.parametrize(("kernel", "queries", "name"), SMALL_CALLS)
def test_a_captured_call_waits_for_the_kernel_that_writes_its_operand(side_stream, kernel, queries, name):
    if kernel == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("sm90 needs Hopper")
    given = small_call(queries)
    wanted = {"q", "k", "v", name} | ({"kv_lengths"} if name == "page_table" else set())
    options = {each: given[each] for each in wanted} | ({"dropout": 0.5} if name == "seed" else {})
    with forced(Tuning(kernel)):
        check_waits_for_writer(side_stream, options[name], lambda: anyattn.attention(**options))


@pytest.mark.parametrize("name", ["d_out", "out", "lse"])
def test_a_captured_backward_waits_for_the_kernel_that_writes_its_operand(side_stream, name):
    q, k, v = (small_call(40)[each] for each in "qkv")
    out, lse = anyattn.attention(q, k, v, return_lse=True)
    given = {"d_out": torch.randn_like(out), "q": q, "k": k, "v": v, "out": out, "lse": lse}
    check_waits_for_writer(side_stream, given[name], lambda: anyattn.attention_backward(*given.values()).dk)


@pytest.mark.parametrize("dim", [64, 576])
@pytest.mark.parametrize("name", ["kv_lengths", "key_indices"])
def test_a_captured_decode_of_a_long_cache_waits_for_its_indices(side_stream, name, dim):
    q, k = torch.randn(2, 8, 1, dim, device="cuda").half(), torch.randn(2, 1, 2000, dim, device="cuda").half()
    indices = torch.randperm(2000)[:200].view(2, 1, 1, 100) if name == "key_indices" else torch.tensor([1900, 700])
    options = {name: indices.int().cuda()}
    check_waits_for_writer(side_stream, options[name], lambda: anyattn.attention(q, k, k[..., :512], **options))


def test_a_captured_call_may_follow_a_copy(side_stream):
    q, k, v = (small_call(40)[each] for each in "qkv")
    copy = torch.empty_like(q)
    graph, out = captured(side_stream, lambda: anyattn.attention(copy.copy_(q), k, v))
    q.normal_()
    graph.replay()
    assert_out(out, exact(q, k, v))


def test_a_captured_fp8_call_waits_for_its_scales(side_stream):
    q, k, v = (small_call(40)[each].to(torch.float8_e4m3fn) for each in "qkv")
    scales = torch.tensor([0.5, 2.0], device="cuda")
    check_waits_for_writer(side_stream, scales, lambda: anyattn.attention(q, k, v, k_scale=scales))


def test_a_captured_call_waits_for_the_kernel_that_reads_its_out(side_stream):
    q, k, v = (small_call(40)[each] for each in "qkv")
    rows = q.new_empty(2**24 // q.numel(), *q.shape)

    def work():
        sums = rows.fill_(0).sum(0)
        anyattn.attention(q, k, v, out=rows[-1])
        return sums

    graph, sums = captured(side_stream, work)
    graph.replay()
    assert not sums.any()
    assert_out(rows[-1], exact(q, k, v))


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize(("keys", "dim"), [(197, 64), (866, 32), (1301, 127)])
def test_a_ragged_bias_that_a_large_batch_shares(cuda, keys, dim, expanded):
    inputs = leaves(*operands(cuda, torch.float16, batch=24, heads=(4, 2), lengths=(300, keys), dims=(dim, dim)))
    bias = torch.randn(1, 4, 300, keys, device=cuda).half()
    bias[..., 100:, keys // 2 :] = -torch.inf
    bias = bias.expand(24, -1, -1, -1) if expanded else bias
    check_both_passes(both_passes(*inputs, bias=bias), inputs, bias=bias)


def test_a_graph_replays_varlen_batches_and_merges(side_stream):
    q, k, v = operands("cuda", batch=1)
    varlen = [each[0].transpose(0, 1) for each in (q, k, v)]
    q_offsets, k_offsets = torch.tensor([[0, 37], [0, 35]], dtype=torch.int32, device="cuda")

    def work():
        halves = ((varlen[0], varlen[1][begin:], varlen[2][begin:]) for begin in (0, 35))
        parts = [anyattn.attention_varlen(*half, q_offsets, k_offsets, return_lse=True) for half in halves]
        return anyattn.merge(*zip(*parts, strict=True))[0]

    graph, out = captured(side_stream, work)
    q.normal_()
    graph.replay()
    assert_near(out.transpose(0, 1)[None], exact(q, k, v).out)


def test_one_graph_appends_to_and_reads_a_paged_cache_as_it_grows(side_stream):
    q, k, v = operands("cuda", torch.bfloat16, lengths=(1, 40))
    caches, new = k.new_zeros(2, 6, 16, 2, 32), k.new_zeros(2, 2, 1, 2, 32)
    past = torch.zeros(2, dtype=torch.int32, device="cuda")
    table = torch.tensor([[4, 0, 2], [1, 5, 3]], dtype=torch.int32, device="cuda")
    step = partial(flash_attn_with_kvcache, q.transpose(1, 2), *caches, *new, cache_seqlens=past, block_table=table)
    graph, out = captured(side_stream, step)
    for position in range(40):
        new[0, :, 0], new[1, :, 0] = k[:, :, position], v[:, :, position]
        graph.replay()
        assert_out(out.transpose(1, 2), exact(q, k, v, kv_lengths=past.add_(1)))


def test_each_replay_draws_a_new_dropout_pattern_for_both_passes(side_stream):
    q, k, v = leaves(*operands("cuda"))
    graph, (out, _, _, dv) = captured(side_stream, lambda: both_passes(q, k, v, dropout=0.5))
    previous = None
    for _ in range(2):
        graph.replay()
        assert previous is None or not torch.equal(out, previous)
        torch.testing.assert_close((dv * v).sum(), out.square().sum(), rtol=1e-4, atol=0)  # out is linear in v.
        previous = out.clone()


@pytest.mark.parametrize("options", [{}, {"dropout": 0.1, "softcap": 30, "deterministic": True}], ids=["plain", "all"])
def test_extra_memory_is_linear(cuda, options):
    inputs = leaves(*operands(cuda, batch=1, heads=(1, 1), lengths=(65536, 65536), dims=(64, 64)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = both_passes(*inputs, **options)
    assert all(each.isfinite().all() for each in results)
    planes = 1.5 * sum(each.nbytes for each in results)  # Hopper splits q, k, v and d_out into three bf16 planes.
    assert torch.cuda.max_memory_allocated() - before - sum(each.nbytes for each in results) < planes + 2e6


def test_tensors_on_another_device_than_the_current(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one CUDA device")
    inputs = leaves(*operands(f"{cuda}:1"))
    check_both_passes(both_passes(*inputs), inputs)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_deterministic_dq_repeats_its_bits_on_a_busy_gpu(cuda, dtype):
    """So many heads sum dq in order, where two terms that swap places change about one element in a billion."""
    q, d_out = torch.randn(2, 4, 36, 1100, 128, device=cuda, dtype=dtype)
    k, v = torch.randn(2, 4, 18, 1100, 128, device=cuda, dtype=dtype)
    out, lse = anyattn.attention(q, k, v, return_lse=True)
    backward = partial(anyattn.attention_backward, d_out, q, k, v, out, lse, deterministic=True)
    first = backward().dq
    assert sum(not torch.equal(backward().dq, first) for _ in range(500)) == 0
