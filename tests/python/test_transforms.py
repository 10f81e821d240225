"""Tests torch.func, batched gradients and FlopCounterMode."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from anyattn.torch import scaled_dot_product_attention
from reference import assert_near, exact, leaves, operands

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")
SAMPLES = 3


def small(device="cpu", **sizes):
    return operands(device, **{"lengths": (3, 5), "dims": (8, 4)} | sizes)


def assert_all_near(given, expected):
    for each, wanted in zip(given, expected, strict=True):
        assert each.shape == wanted.shape
        assert_near(each, wanted)


def loss(attend, q, k, v, bias, sinks):
    out, lse = attend(q, k, v, bias=bias, sinks=sinks, causal=True)[:2]
    return out.sin().sum() + lse.square().sum()


def test_grad_vjp_and_jacrev(device):
    inputs = (*small(device), torch.randn(3, 5, device=device), torch.randn(4, device=device))
    ours, every = partial(loss, partial(anyattn.attention, return_lse=True)), tuple(range(5))
    tracked = leaves(*inputs)
    expected = torch.autograd.grad(loss(exact, *tracked), tracked)
    assert_all_near(grad(ours, every)(*inputs), expected)
    assert_all_near(vjp(ours, *inputs)[1](torch.ones((), device=device)), expected)
    jacobians = torch.autograd.functional.jacobian(lambda *x: exact(*x[:3], bias=x[3]).out, inputs[:4])
    assert_all_near(jacrev(lambda *x: anyattn.attention(*x[:3], bias=x[3]), every[:4])(*inputs[:4]), jacobians)


def extras(device):
    """Makes one sample of each operand that a case may have."""
    return {
        "mask": torch.rand(2, 1, 3, 5, device=device) > 0.3,
        "bias": torch.randn(4, 1, 5, device=device),
        "kv_lengths": torch.randint(3, 6, (2,), device=device),
        "q_offset": torch.randint(3, (), device=device),
        "alibi_slopes": torch.rand(4, device=device),
        "sinks": torch.randn(4, device=device),
        "key_ranges": torch.randint(2, (3, 4), device=device) + torch.tensor([0, 2, 3, 5], device=device),
        "relative_bias": torch.randn(4, 3, device=device),
    }


# Each case has the operands that differ between samples, those that do not, and the calls that forward then takes.
CASES = {
    "all": ("q k v", "", 1),
    "queries": ("q", "k v mask bias q_offset alibi_slopes", 1),
    "modifiers": ("mask bias q_offset alibi_slopes", "q k v", 1),
    "lengths": ("k v kv_lengths", "q", 1),
    "shared_sinks": ("q", "k v sinks", 1),
    "own_sinks": ("sinks", "q k v bias", SAMPLES),
    "own_ranges": ("key_ranges", "q k v relative_bias", 1),
    "shared_ranges": ("q", "k v key_ranges", 1),
    "own_relative_bias": ("relative_bias", "q k v", SAMPLES),
    "shared_cache": ("q", "k v kv_lengths", SAMPLES),
}


@pytest.mark.parametrize("case", CASES)
def test_vmap_and_per_sample_gradients(device, case):
    own, shared, calls = CASES[case]
    samples = [dict(zip("qkv", small(device), strict=True)) | extras(device) for _ in range(SAMPLES)]
    stacked = {name: torch.stack([each[name] for each in samples], -1) for name in own.split()}
    common = {name: samples[0][name] for name in shared.split()}
    learned = [name for name in (*stacked, *common) if name in ("q", "k", "v", "bias", "sinks", "relative_bias")]

    def attend(sample):
        return anyattn.attention(**common | sample, causal=True, return_lse=True)

    def gradients(sample):
        def total(tensors):
            return attend(sample | tensors)[0].sin().sum()

        return tuple(grad(total)({name: (common | sample)[name] for name in learned}).values())

    passes = anyattn._native.forward_passes()
    results = vmap(attend, -1)(stacked)
    assert anyattn._native.forward_passes() - passes == calls
    mapped = vmap(gradients, -1)(stacked)
    for index, sample in enumerate(samples):
        given = common | {name: sample[name] for name in stacked}
        tracked = dict(zip(learned, leaves(*map(given.get, learned)), strict=True))
        expected = exact(**given | tracked, causal=True)
        assert_all_near([each[index] for each in results], expected[:2])
        wanted = torch.autograd.grad(expected.out.sin().sum(), list(tracked.values()))
        assert_all_near([each[index] for each in mapped], wanted)


def test_gradients_of_a_vmap_and_nested_vmaps(device):
    q, k, v = small(device)
    queries = torch.randn(2, SAMPLES, *q.shape, device=device)

    def total(k):
        return vmap(vmap(lambda q: anyattn.attention(q, k, v)))(queries).sin().sum()

    (tracked,) = leaves(k)
    expected = sum(exact(q, tracked, v).out.sin().sum() for q in queries.flatten(0, 1))
    (wanted,) = torch.autograd.grad(expected, tracked)
    assert_all_near([grad(total)(k), *torch.autograd.grad(total(tracked), tracked)], [wanted, wanted])


def test_vmap_over_varlen_paged_and_merged_calls(device):
    rows, pages = torch.randn(SAMPLES, 7, 2, 8, device=device), torch.randn(4, 2, 3, 8, device=device)

    def attend(x):
        parts = [anyattn.attention_varlen(x, y, y, [0, 3, 7], [0, 2, 7], return_lse=True) for y in (x, x.cos())]
        return anyattn.merge(*zip(*parts, strict=True))

    def merged(x):
        parts = [anyattn.attention(x[None], y[None], y[None], layout="bshd", return_lse=True) for y in (x, x.cos())]
        return anyattn.merge(*zip(*parts, strict=True), layout="bshd")

    def paged(x):
        return (anyattn.attention(x.transpose(0, 1)[None], pages, pages, page_table=[[3, 1]], kv_lengths=[5]),)

    def gradient(x):
        return (grad(lambda x: merged(x)[0].sin().sum())(x),)

    for function in (attend, merged, paged, gradient):
        assert_all_near(vmap(function)(rows), map(torch.stack, zip(*map(function, rows), strict=True)))
    (tracked,) = leaves(rows[0])
    assert_all_near(gradient(rows[0]), torch.autograd.grad(merged(tracked)[0].sin().sum(), tracked))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_vmaps_randomness_in_both_passes(device, randomness):
    q, k, v = small(device, heads=(2, 2))

    def passes(v):
        out, backward = vjp(lambda v: scaled_dot_product_attention(q, k, v, dropout_p=0.5), v)
        return out, backward(out)[0]

    outs, dvs = vmap(passes, randomness=randomness)(v.expand(2, *v.shape))
    assert torch.equal(*outs) == (randomness == "same")
    assert_near((dvs * v).flatten(1).sum(1), outs.square().flatten(1).sum(1))  # out is linear in v.


@pytest.mark.parametrize("create_graph", [False, True])
def test_batched_gradients(device, create_graph):
    inputs = leaves(*small(device), torch.randn(3, 5, device=device))
    out, expected = anyattn.attention(*inputs[:3], bias=inputs[3]), exact(*inputs[:3], bias=inputs[3]).out
    d_outs = torch.randn(SAMPLES, *out.shape, device=device)
    wanted = torch.autograd.grad(expected, inputs, d_outs.cpu().double(), is_grads_batched=True)
    backward = partial(torch.autograd.grad, out, inputs, retain_graph=True, create_graph=create_graph)
    assert_all_near(backward(d_outs, is_grads_batched=True), wanted)
    assert_all_near(vmap(backward)(d_outs), wanted)


def test_compiled_per_sample_gradients():
    q, k, v = small()
    per_sample = vmap(grad(lambda q: anyattn.attention(q, k, v).sin().sum()))
    queries = torch.stack([q, -q])
    assert_near(torch.compile(per_sample, fullgraph=True, backend="aot_eager")(queries), per_sample(queries))


def test_a_gradient_that_does_not_exist_is_refused():
    q, k, v = small()
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        grad(lambda slopes: anyattn.attention(q, k, v, alibi_slopes=slopes).sum())(torch.ones(4))


def flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_flops_are_counted_as_for_pytorchs_attention(device):
    q, k, v = leaves(*small(device, heads=(4, 4)))
    with sdpa_kernel(SDPBackend.MATH):
        forward = flops(lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v))
    assert flops(lambda: anyattn.attention(q, k[:, :2], v[:, :2], causal=True)) == forward == 2 * 120 * (8 + 4)
    assert flops(lambda: anyattn.attention(*(each.transpose(1, 2) for each in (q, k, v)), layout="bshd")) == forward
    # Backward has two products for each of forward's, and makes the scores again.
    assert flops(lambda: anyattn.attention(q, k, v).sum().backward()) == 3 * forward + 2 * 120 * 8
    rows = torch.ones(7, 2, 8, device=device)
    assert flops(lambda: anyattn.attention_varlen(rows, rows, rows, [0, 3, 7], [0, 2, 7])) == 2 * 2 * (6 + 20) * 16
    pages = [each.detach() for each in (q, k, v)]
    assert flops(lambda: anyattn.attention(*pages, page_table=[[0, 1], [1, 0]])) == 2 * forward


@pytest.mark.slow
def test_the_first_call_of_a_process_may_be_counted():
    source = """if True:
        import anyattn, torch
        from torch.utils.flop_counter import FlopCounterMode
        x = torch.ones(1, 1, 4, 8)
        with FlopCounterMode(display=False) as counter:
            anyattn.attention(x, x, x)
        assert counter.get_total_flops() == 512
    """
    subprocess.run([sys.executable, "-c", source], check=True)
