"""Tests what eager calls keep between them: plans, and what their keywords come to."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anyattn
from anyattn import _native
from anyattn.torch._dispatch import TORCH
from reference import assert_gradients, assert_near, assert_out, exact, leaves, operands

MANY = 300  # This is more runs than make a plan a CUDA graph, and more plans than are kept.


def plans_made_by(work):
    before = _native.plans_made()
    work()
    return _native.plans_made() - before


def test_a_plan_serves_new_tensors_in_both_passes(device):
    def step():
        inputs = leaves(*operands(device))
        assert_gradients([anyattn.attention(*inputs, scale=0.123)], [exact(*inputs, scale=0.123).out], inputs)

    step()
    assert plans_made_by(step) == 0


def test_a_call_that_differs_in_anything_has_a_plan_of_its_own(device):
    q, k, v = operands(device, torch.float16, lengths=(9, 11))
    unaligned = torch.cat([k.new_zeros(1), k.flatten()])[1:].view_as(k)
    calls = [
        ((q, k, v), {}),
        ((q, k, v), {"causal": True}),
        ((q, k, v), {"window": (2, None)}),
        ((q, k, v), {"window": (3, None)}),
        ((q, k, v), {"kv_lengths": torch.tensor([3, 5], dtype=torch.int32, device=device)}),
        ((q, k, v), {"kv_starts": torch.tensor([3, 5], dtype=torch.int32, device=device)}),
        ((q, unaligned, v), {}),
        ((q, k.transpose(1, 2).contiguous().transpose(1, 2), v), {}),
        ((q, k[:, :, :7], v[:, :, :7]), {}),
        ([each.bfloat16() for each in (q, k, v)], {}),
    ]

    def run_all():
        for inputs, options in calls:
            assert_out(anyattn.attention(*inputs, scale=0.321, **options), exact(*inputs, scale=0.321, **options))

    assert plans_made_by(run_all) >= len(calls)
    run_all()


def test_old_plans_are_forgotten(device):
    q, k, v = operands(device, lengths=(1, MANY))

    def decode():
        for length in range(1, MANY + 1):
            out = anyattn.attention(q, k[:, :, :length], v[:, :, :length])
        assert_out(out, exact(q, k, v))

    decode()
    assert plans_made_by(decode) > 0


def test_a_value_is_checked_though_an_equal_one_has_passed():
    inputs = operands()
    anyattn.attention(*inputs, q_offset=1, window=(1, 1))
    for options in ({"q_offset": 1.0, "window": (1, 1)}, {"q_offset": 1, "window": (1.0, 1)}):
        with pytest.raises(TypeError, match="must be a 64-bit integer"):
            anyattn.attention(*inputs, **options)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_the_shortcut_gives_what_the_general_way_gives(device, layout):
    inputs = leaves(*(each.transpose(1, 2) if layout == "bshd" else each for each in operands(device)))
    lengths = torch.tensor([50, 70], dtype=torch.int32, device=device)
    options = {"layout": layout, "kv_lengths": lengths, "causal": True, "q_offset": lengths - 40, "deterministic": True}
    options |= {"mask": torch.rand(37, 70, device=device) > 0.2, "bias": torch.randn(70, device=device), "scale": None}
    for extra in ({}, {"sinks": torch.randn(4, device=device)}):
        short = TORCH.shortcut(*inputs, options | extra)
        general = anyattn.attention(*inputs, return_lse=True, **options | extra)[0]
        results = [(out, *torch.autograd.grad(out, inputs, general.detach())) for out in (short, general)]
        for result, wanted in zip(*results, strict=True):
            assert torch.equal(result, wanted)
            assert result.stride() == wanted.stride()


def test_threads_share_a_plan_on_streams_of_their_own(device):
    def work(inputs):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream):
            for _ in range(MANY):
                out = anyattn.attention(*inputs, causal=True)
                gradients = torch.autograd.grad(out, inputs, out.detach())
            return [each.detach().cpu() for each in (out, *gradients)]

    problems = [leaves(*operands(device, batch=1, lengths=(9, 11))) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, problems))
    for inputs, (out, *gradients) in zip(problems, results, strict=True):
        expected = exact(*inputs, causal=True)
        assert_out(out, expected)
        for gradient, wanted in zip(gradients, torch.autograd.grad(expected.out, inputs, expected.out), strict=True):
            assert_near(gradient, wanted)


def test_plans_may_be_made_improved_and_forgotten_during_a_capture(cuda):
    q, k, v = operands(cuda, torch.bfloat16, lengths=(1, 8192))  # Splitting these keys takes two kernels.
    lengths = range(8192 - MANY, 8192)
    for length in lengths:  # This loads the kernels, which a capture may not do.
        anyattn.attention(q, k[:, :, :length], v[:, :, :length])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [anyattn.attention(q, k, v) for _ in range(MANY)]
        shorter = [anyattn.attention(q, k[:, :, :length], v[:, :, :length]) for length in lengths]
    q.normal_()
    graph.replay()
    for out in (outs[0], outs[-1]):
        assert_out(out, exact(q, k, v))
    assert_out(shorter[-1], exact(q, k[:, :, :-1], v[:, :, :-1]))
