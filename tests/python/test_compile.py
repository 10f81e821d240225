"""Tests the operators under torch.compile, export and tracing."""

import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._options import Options
from anyattn.torch import _operators, scaled_dot_product_attention
from reference import assert_gradients, assert_near, leaves, operands

# Inductor spends most of a minute in a C++ compiler.
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def every_function(q, k, v, bias, sinks):
    options = {"causal": True, "window": (50, None), "softcap": 20.0, "dropout": 0.25, "seed": 5, "kv_starts": [0, 9]}
    first = anyattn.attention(q, k, v, bias=bias, sinks=sinks, kv_lengths=[60, 66], return_lse=True, **options)
    second = anyattn.attention(q, v, k, mask=bias > 0, q_offset=k.size(2) // 2, causal=True, return_lse=True)
    merged, lse = anyattn.merge([first[0], second[0]], [first[1], second[1]])
    rows = q.transpose(1, 2).flatten(0, 1)
    offsets = torch.arange(3, device=q.device) * q.size(2)
    varlen = anyattn.attention_varlen(rows, rows, rows, offsets, offsets, max_seqlen_q=q.size(2), scale=0.05)
    dropped_in = scaled_dot_product_attention(q[None], k, v, bias, is_causal=True, enable_gqa=True)
    return merged, lse, varlen, dropped_in


def arguments(device, lengths=(37, 70)):
    return leaves(
        *operands(device, lengths=lengths), torch.randn(lengths, device=device), torch.randn(4, device=device)
    )


def check(compiled, function, inputs):
    results, expected = compiled(*inputs), function(*inputs)
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, result.dtype)
        assert result.dtype == wanted.dtype
    assert_gradients(results, expected, inputs, results[0].dtype)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_graph_serves_every_length(device, backend):
    compiled = torch.compile(every_function, fullgraph=True, dynamic=True, backend=backend)
    check(compiled, every_function, arguments(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, every_function, arguments(device, (50, 91)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_autocast(device, backend):
    def function(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return every_function(*inputs)

    check(torch.compile(function, fullgraph=True, backend=backend), function, arguments(device))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_dropout_draws_anew_and_checkpointing_repeats_it(device, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def attend(*inputs):
        return checkpoint(scaled_dot_product_attention, *inputs, None, 0.5, use_reentrant=False)

    q, k, v = leaves(*operands(device, heads=(2, 2)))
    out = attend(q, k, v)
    (dv,) = torch.autograd.grad(out, v, out)
    torch.testing.assert_close((dv * v).sum(), out.square().sum(), rtol=1e-4, atol=0)  # out is linear in v.
    assert not torch.equal(out, attend(q, k, v))


@pytest.mark.slow
def test_the_compilers_cuda_graphs(cuda):
    def function(*inputs):
        return (scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True),)

    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):  # It warms up, records and replays.
        check(compiled, function, leaves(*operands(cuda)))


@pytest.mark.slow
def test_the_first_call_of_a_process_may_be_compiled():
    source = """if True:
        import anyattn, torch
        x = torch.ones(1, 1, 4, 8)
        for function in (lambda: anyattn.{}(x, x, x),) * 2:
            assert torch.compile(function, fullgraph=True, backend="eager")().sum() == 32
    """
    for name in ("attention", "torch.scaled_dot_product_attention"):
        subprocess.run([sys.executable, "-c", source.format(name)], check=True)


def test_compiled_out_and_explicit_backward(device):
    def function(q, k, v, out):
        lse = anyattn.attention(q, k, v, out=out, return_lse=True)[1]
        return anyattn.attention_backward(q, q, k, v, out, lse).dk

    q, k, v = operands(device)
    outs = torch.zeros(2, *q.shape, device=device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_near(compiled(q, k, v, outs[0]), function(q, k, v, outs[1]))
    assert torch.equal(*outs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_f32_queries_over_narrower_16_bit_values(device, backend):
    def function(q, k, v):
        return anyattn.attention(q.transpose(1, 2), k, v)

    q, k, v = operands(device, torch.bfloat16, dims=(48, 32))
    inputs = leaves(torch.randn_like(q.transpose(1, 2), dtype=torch.float32).contiguous(), k, v)
    out, expected = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)(*inputs), function(*inputs)
    assert (out.dtype, out.stride()) == (torch.float32, expected.stride())
    assert torch.equal(out, expected)
    assert_gradients([out], [expected], inputs, torch.bfloat16)


class Attend(torch.nn.Module):
    def forward(self, q, k, v):
        return anyattn.attention(q, k, v, causal=True)


TRACERS = {
    "export": lambda inputs: torch.export.export(Attend(), inputs).module(),
    "make_fx": lambda inputs: make_fx(Attend())(*inputs),
    "jit": lambda inputs: torch.jit.trace(Attend(), inputs),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_record_the_operator(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    traced, inputs = TRACERS[tracer](tuple(operands())), operands()
    assert torch.equal(traced(*inputs), Attend()(*inputs))


def test_opcheck(device):
    q, k, v, bias, sinks = arguments(device, (5, 9))
    v = v[..., :24]
    inputs = {"q": q.transpose(1, 2).contiguous().transpose(1, 2), "k": k, "v": v, "bias": bias, "sinks": sinks}
    inputs = dict(zip(inputs, leaves(*inputs.values()), strict=True))
    options = Options(causal=True, dropout=0.5, seed_value=3, deterministic=True)
    forward = tuple(_operators.flattened(_operators.FORWARD_ARGUMENTS, inputs, options))
    torch.library.opcheck(_operators.FORWARD, forward)

    out, lse = (each.detach() for each in _operators.FORWARD(*forward))
    inputs = {name: each.detach() for name, each in inputs.items()} | {"out": out, "lse": lse, "d_out": out * 2}
    torch.library.opcheck(
        _operators.BACKWARD, (True, *_operators.flattened(_operators.BACKWARD_ARGUMENTS, inputs, options))
    )
    torch.library.opcheck(_operators.MERGE, (leaves(out, -out), leaves(lse, -lse), "bhsd"))
