"""Tests that programs run on anyattn under patch(), and behave as they do without it."""

import importlib.util
import io
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa  # It is imported before any patch.
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import anyattn
from anyattn.torch import _coverage
from anyattn.torch._imitation import AttentionCall
from reference import assert_gradients, assert_near, exact, leaves, operands

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit)")
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def qkv(device="cpu", dtype=torch.float32, **sizes):
    return operands(device, dtype, **{"heads": (2, 2), "lengths": (5, 8), "dims": (8, 8)} | sizes)


def both(program, calls=1, declined=None):
    """Returns what the program gives with the patch and without it."""
    with anyattn.patch() as handle:
        patched = program()
    assert (handle.calls, set(handle.declined)) == (calls, set() if declined is None else {declined})
    return patched, program()


def layout(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize("mode", MODES)
def test_a_function_that_was_imported_earlier_runs_on_anyattn(device, mode):
    inputs = leaves(*qkv(device, heads=(4, 2)))
    with anyattn.patch() as handle, mode():
        out = sdpa(*inputs, is_causal=True, scale=0.3, enable_gqa=True)
    assert (handle.calls, handle.declined) == (1, {})
    assert torch.equal(out, anyattn.attention(*inputs, causal=True, q_offset=0, scale=0.3))
    if mode is torch.enable_grad:
        assert_gradients([out], [exact(*inputs, causal=True, q_offset=0, scale=0.3).out], inputs)


def test_patches_nest_reach_other_threads_and_leave_nothing_behind():
    def state():
        names = ("aten::scaled_dot_product_attention", "aten::_native_multi_head_attention")
        return [*map(torch._C._dispatch_dump, names), torch.compiler.config.cache_key_tag]

    before, inputs = state(), qkv()
    first, second = anyattn.patch(), anyattn.patch()
    sdpa(*inputs)
    first.undo()
    first.undo()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sdpa, *inputs).result()
    second.undo()
    with anyattn.patch() as third:
        pass
    sdpa(*inputs)
    assert (first.calls, second.calls, third.calls) == (1, 2, 0)
    assert state() == before


def under_the_math_kernel(*inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(*inputs)


def tangent(q, k, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(sdpa(forward_ad.make_dual(q[0], q[1]), k[0], v[0, ..., :3])).tangent


class Marked(torch.Tensor):
    pass


DECLINED = {
    "dtype torch.float64": lambda *inputs: sdpa(*(each.double() for each in inputs)),
    "device meta": lambda *inputs: torch.tensor(sdpa(*(each.to("meta") for each in inputs)).shape),
    "nested tensors": lambda *inputs: sdpa(*(torch.nested.as_nested_tensor(list(each)) for each in inputs))[1],
    "empty tensors": lambda q, k, v: sdpa(q, k[:, :, :0], v[:, :, :0]),
    "a head dim over 576, or over 512 for value": lambda q, k, v: sdpa(q, k, v.repeat(1, 1, 1, 65)),
    "sdpa_kernel allows only the math kernel": under_the_math_kernel,
    "forward-mode differentiation": tangent,
    "a torch.func transform": torch.func.grad(lambda *inputs: sdpa(*inputs).square().sum()),
    "the tensor subclass Marked": lambda q, k, v: sdpa(q.as_subclass(Marked), k, v),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_other_calls_go_to_pytorch_with_their_reason(reason):
    assert torch.equal(*both(partial(DECLINED[reason], *qkv()), 0, reason))


def test_inference_mode_has_a_way_back_to_pytorch_too():
    with torch.inference_mode():
        assert torch.equal(*both(partial(sdpa, *qkv(dtype=torch.float64)), 0, "dtype torch.float64"))


def test_jagged_tensors_stay_with_pytorch():
    rows = torch.nested.nested_tensor([torch.randn(n, 2, 8) for n in (3, 5)], layout=torch.jagged).transpose(1, 2)
    with anyattn.patch():
        patched = sdpa(rows, rows, rows)
    assert_near(patched.values(), sdpa(rows, rows, rows).values())


WRONG = {
    "heads": lambda q, k, v: sdpa(q.repeat(1, 2, 1, 1), k, v),
    "groups": lambda q, k, v: sdpa(q[:, :1].repeat(1, 3, 1, 1), k, v, enable_gqa=True),
    "dims": lambda q, k, v: sdpa(q[..., :4], k, v),
    "dtypes": lambda q, k, v: sdpa(q, k.half(), v.half()),
    "mask_dtype": lambda q, k, v: sdpa(q, k, v, torch.ones(5, 8, dtype=torch.int64)),
    "mask_shape": lambda q, k, v: sdpa(q, k, v, torch.ones(5, 7)),
    "dropout": lambda q, k, v: sdpa(q, k, v, dropout_p=1.5),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_call_raises_pytorchs_own_error(name):
    with pytest.raises(RuntimeError) as expected:
        WRONG[name](*qkv())
    with anyattn.patch() as handle, pytest.raises(RuntimeError) as raised:
        WRONG[name](*qkv())
    assert (str(raised.value), handle.calls, handle.declined.total()) == (str(expected.value), 0, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)], ids=str)
def test_results_lie_in_memory_as_pytorchs_do(device, dtype, order):
    back = [order.index(axis) for axis in range(4)]
    q, k, v = (each.permute(order).contiguous().permute(back) for each in qkv(device, dtype, lengths=(6, 16)))
    mask = torch.rand(6, 16, device=device) > 0.2
    calls = [
        partial(sdpa, q, k, v),
        partial(sdpa, q, k, v, mask),
        partial(sdpa, q, k, v, dropout_p=0.5),
        partial(sdpa, q, k, torch.cat([v, v], -1)),
        partial(sdpa, q, k[:, :1], v[:, :1], enable_gqa=True),
        partial(sdpa, q, k[:1], v[:1]),
        partial(sdpa, q[:, :, :1], k, v),
        partial(sdpa, q[0], k[0], v[0]),
        partial(sdpa, q[None], k[None], v[None]),
    ]
    patched, expected = both(lambda: [layout(call()) for call in calls], len(calls))
    assert patched == expected


@pytest.mark.parametrize("mode", MODES)
def test_a_call_like_an_earlier_one_is_not_examined_again(device, mode, monkeypatch):
    def program(inputs):
        return [sdpa(*inputs, **options) for options in ({}, {"is_causal": True, "scale": 0.3}, {"attn_mask": mask})]

    first, second = (leaves(*qkv(device, torch.bfloat16, lengths=(16, 16))) for _ in range(2))
    mask = torch.rand(16, 16, device=device) > 0.2
    program(first)  # PyTorch's first call on a GPU may change the priorities of its kernels.
    with anyattn.patch() as handle, mode():
        program(first)
        monkeypatch.delattr(AttentionCall, "objection")
        outs = program(second)
    assert (handle.calls, handle.declined) == (6, {})
    for out, wanted in zip(outs, program(second), strict=True):
        assert_near(out, wanted, torch.bfloat16)


@pytest.mark.parametrize("mode", MODES)
def test_a_call_that_differs_from_an_earlier_one_is_examined(device, mode):
    q, k, v = leaves(*(each.transpose(1, 2).contiguous().transpose(1, 2) for each in qkv(device, lengths=(16, 16))))
    bias = torch.randn(16, 16, device=device)
    calls = [
        partial(sdpa, q, k, v),
        partial(sdpa, q.contiguous(), k, v),
        partial(sdpa, q, k, v, scale=0.1),
        partial(sdpa, q, k, v, scale=0.2),
        partial(sdpa, q, k, v, is_causal=True),
        partial(sdpa, q, k, v, bias),
        partial(sdpa, q, k, v, bias > 0),
        partial(sdpa, q, k, v, nn.Parameter(bias)),
        partial(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])(sdpa), q, k, v),
        partial(under_the_math_kernel, q, k, v),
    ]
    with mode():
        results = both(lambda: [call() for call in 2 * calls], 18, "sdpa_kernel allows only the math kernel")
    for out, wanted in zip(*results, strict=True):
        assert_near(out, wanted)
        assert (layout(out), out.requires_grad) == (layout(wanted), wanted.requires_grad)


@pytest.mark.parametrize("masking", ["none", "bool", "float"])
def test_training_with_dropout_takes_the_shortcut_and_drops_the_same_elements(device, masking, monkeypatch):
    def step(attend):
        torch.manual_seed(1)
        outs = [attend(*inputs, mask, dropout_p=0.3) for _ in range(2)]
        return *outs, *torch.autograd.grad(outs, inputs, [out.detach() for out in outs])

    inputs, bias = leaves(*qkv(device, lengths=(16, 16))), torch.randn(16, 16, device=device)
    mask = {"none": None, "bool": bias > -1, "float": bias}[masking]
    if device == "cpu":  # There PyTorch has no fused kernel with dropout.
        monkeypatch.setattr(AttentionCall, "_choice", lambda *_: SDPBackend.FLASH_ATTENTION.value)
    monkeypatch.delattr(AttentionCall, "run")
    with anyattn.patch():
        results = step(sdpa)
    assert not torch.equal(*results[:2])
    for result, wanted in zip(results, step(anyattn.torch.scaled_dot_product_attention), strict=True):
        assert_near(result, wanted)


def test_gqa_is_not_assumed_because_an_earlier_call_allowed_it():
    inputs = qkv(heads=(4, 2))
    with anyattn.patch():
        sdpa(*inputs, enable_gqa=True)
        with pytest.raises(RuntimeError):
            sdpa(*inputs)


def test_autocast(device):
    inputs = qkv(device)
    with torch.autocast(device, torch.bfloat16):
        patched, expected = both(partial(sdpa, *inputs, torch.randn(5, 8, device=device)))
    assert patched.dtype == expected.dtype == torch.bfloat16
    assert_near(patched, expected, torch.bfloat16)


def test_a_program_may_overwrite_a_boolean_mask_before_backward(device):
    inputs = leaves(*qkv(device))

    def program():
        mask = torch.ones(5, 8, dtype=torch.bool, device=device).tril()
        out = sdpa(*inputs, mask)
        mask.zero_()
        return out

    patched, expected = both(program)
    assert_gradients([patched], [expected], inputs)


def test_a_program_may_overwrite_what_pytorch_would_not_have_kept():
    inputs = leaves(*qkv(dims=(8, 4)))

    def program():
        q, mask = inputs[0] * 2, torch.ones(5, 8, dtype=torch.bool).tril()
        out = sdpa(q, *inputs[1:], mask)
        for tensor in (q, mask):
            tensor.zero_()
        return out.mul_(3)

    patched, expected = both(program)
    assert_gradients([patched], [expected], inputs)


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("index", [(0, 0), (0,), (), (None,)], ids=str)
def test_a_result_without_gradients_is_no_view(device, index, length):
    inputs = [each[index] for each in qkv(device, lengths=(length, 8))]
    shift = torch.ones(8, device=device, requires_grad=True)
    with anyattn.patch() as handle, torch.no_grad():
        out = sdpa(*inputs)
    out += shift
    assert handle.calls == 1
    assert_near(out, sdpa(*inputs) + shift)


def test_an_expanded_mask_is_not_written_out_for_backward(device):
    inputs, row = leaves(*qkv(device)), torch.arange(8, device=device) < 6
    patched, expected = both(partial(sdpa, *inputs, row.expand(2, 2, 5, 8)))
    assert_gradients([patched], [expected], inputs)
    saved = []
    with anyattn.patch(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        sdpa(*inputs, row.expand(2, 2, 5, 8))
    assert [each.untyped_storage().nbytes() for each in saved if each.dtype == torch.bool] == [8]


def test_training_may_use_a_mask_that_inference_mode_made(device):
    inputs = leaves(*qkv(device))
    with torch.inference_mode():
        mask = torch.ones(5, 8, dtype=torch.bool, device=device).tril()
    patched, expected = both(partial(sdpa, *inputs, mask))
    assert_gradients([patched], [expected], inputs)


def penalty_gradients(out, inputs):
    first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
    return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), inputs)


@pytest.mark.parametrize("masking", ["causal", "bool", "float"])
def test_double_backward(device, masking):
    q, k, bias = leaves(*qkv(device, heads=(4, 2))[:2], torch.randn(5, 8, device=device))
    mask = (bias > 0).index_fill(0, torch.tensor(1, device=device), False)  # One row sees no key.
    options = {"causal": {"is_causal": True}, "bool": {"attn_mask": mask}, "float": {"attn_mask": bias}}[masking]
    inputs = (q, k, bias) if masking == "float" else (q, k)
    with anyattn.patch() as handle:
        patched = penalty_gradients(sdpa(q, k, k, enable_gqa=True, **options), inputs)
    assert handle.calls == 1
    with sdpa_kernel(SDPBackend.MATH):
        expected = penalty_gradients(sdpa(q, k, k, enable_gqa=True, **options), inputs)
    for gradient, wanted in zip(patched, expected, strict=True):
        assert_near(gradient, wanted)


def test_double_backward_drops_what_forward_dropped(device):
    inputs = leaves(*qkv(device, lengths=(5, 600)))
    with anyattn.patch():
        out = sdpa(*inputs, dropout_p=0.5)
    fused = torch.autograd.grad(out.square().sum(), inputs, retain_graph=True)
    for gradient, wanted in zip(penalty_gradients(out, inputs), fused, strict=False):
        assert_near(gradient, wanted)


def test_vectorized_jacobians_and_hessians():
    q, k, v = qkv(batch=1, lengths=(2, 3), dims=(4, 2))
    functional = torch.autograd.functional
    assert_near(*both(lambda: functional.jacobian(lambda q: sdpa(q, k, v), q, vectorize=True)))
    assert_near(*both(lambda: functional.hessian(lambda q: sdpa(q, k, v).square().sum(), q, vectorize=True)))


def test_checkpointing(device):
    inputs = leaves(*qkv(device))
    selective = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)
    for options in ({}, {"context_fn": selective}):

        def gradient(options=options):
            return torch.autograd.grad(checkpoint(sdpa, *inputs, use_reentrant=False, **options).sum(), inputs[0])[0]

        assert_near(*both(gradient, 2))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", MODES)
def test_compiled_code_follows_the_patch(device, mode, backend):
    inputs, mask = leaves(*qkv(device)), torch.ones(5, 8, dtype=torch.bool, device=device).tril()
    compiled = torch.compile(lambda *inputs: sdpa(*inputs, mask), fullgraph=True, dynamic=True, backend=backend)
    with mode():
        expected = compiled(*inputs)
        with anyattn.patch() as handle:
            outs = [compiled(*inputs) for _ in range(3)]
        assert (handle.calls, handle.declined) == (3, {})
        passes = anyattn._native.forward_passes()
        assert torch.equal(compiled(*inputs), expected)
        assert anyattn._native.forward_passes() == passes
    assert_near(outs[2], expected)
    if mode is torch.enable_grad:
        assert_gradients(outs[2:], [expected], inputs)


@pytest.mark.slow
def test_attention_that_inductor_finds_in_a_program_runs_on_anyattn():
    inputs = leaves(*qkv())
    compiled = torch.compile(lambda q, k, v: (q @ k.transpose(-2, -1)).div(8**0.5).softmax(-1) @ v)
    with anyattn.patch() as handle:
        out = compiled(*inputs)
    assert handle.calls == 1
    assert_gradients([out], [exact(*inputs).out], inputs)


def test_compiled_autograd():
    inputs = leaves(*qkv())

    @torch._dynamo.config.patch(compiled_autograd=True)
    def program():
        inputs[0].grad = None
        torch.compile(lambda out: out.sin().sum().backward(), backend="aot_eager")(sdpa(*inputs))
        return inputs[0].grad

    assert_near(*both(program))


def test_compiled_code_in_another_thread_and_beside_a_graph_break():
    inputs = qkv()
    uncompiled = torch.compiler.disable(lambda: sdpa(*inputs), recursive=False)
    compiled = torch.compile(lambda: uncompiled() + sdpa(*inputs), backend="aot_eager")
    with ThreadPoolExecutor(1) as pool:
        assert_near(*both(lambda: pool.submit(compiled).result(), 2))


@pytest.mark.parametrize("mode", MODES[1:])
def test_compiled_calls_are_declined_too(mode):
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    with mode():
        assert torch.equal(*both(partial(compiled, *qkv(dtype=torch.float64)), 0, "dtype torch.float64"))


def test_turing_leaves_all_but_f16_to_pytorch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(_coverage._native, "open", lambda _: None)
    objection = _coverage._objection_to_gpu.__wrapped__
    assert objection(0, torch.float16) is None
    assert objection(0, torch.bfloat16) == "dtype torch.bfloat16 on a GPU before Ampere"


@pytest.mark.parametrize("mode", MODES[:2])
def test_compiled_sizes_that_depend_on_data(mode):
    inputs = leaves(*qkv())

    @torch._dynamo.config.patch(capture_scalar_outputs=True)
    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(count, q, k, v):
        length = count.item()
        torch._check(length >= 2)
        torch._check(length <= 8)
        return sdpa(q, k.narrow(2, 0, length), v.narrow(2, 0, length))

    with mode():
        expected = attend(torch.tensor(6), *inputs)
        with anyattn.patch():
            assert_near(attend(torch.tensor(6), *inputs), expected)


class Attend(nn.Module):
    def forward(self, q, k, v):
        return sdpa(q, k, v, is_causal=True)


TRACERS = {
    "export": lambda inputs: torch.export.export(Attend(), inputs).graph,
    "strict_export": lambda inputs: torch.export.export(Attend(), inputs, strict=True).graph,
    "kept_whole": lambda inputs: torch.export.export(Attend(), inputs).run_decompositions({}).graph,
    "decomposed": lambda inputs: torch.export.export(Attend(), inputs).run_decompositions().graph,
    "make_fx": lambda inputs: make_fx(Attend())(*inputs).graph,
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_graphs_that_leave_the_process_are_pytorchs_own(tracer):
    inputs = tuple(qkv())
    with anyattn.patch():
        patched = str(TRACERS[tracer](inputs))
    assert patched == str(TRACERS[tracer](inputs))


@pytest.mark.slow
def test_a_package_from_aotinductor_does_not_need_anyattn(tmp_path):
    inputs = tuple(qkv())
    with anyattn.patch() as handle:
        program = torch.export.export(Attend(), inputs)
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "attend.pt2"))
        out = torch._inductor.aoti_load_package(path)(*inputs)
    assert handle.calls == 0
    assert_near(out, Attend()(*inputs))


def test_torchscript():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    inputs, saved = tuple(qkv()), io.BytesIO()
    with anyattn.patch():
        traced = torch.jit.trace(Attend(), inputs)
        torch.jit.save(traced, saved)
    assert "anyattn" not in str(traced.graph.copy()).replace(__file__, "").replace(sys.prefix, "")
    assert_near(*both(partial(traced, *inputs)))


def masks(device, kind):
    padding = torch.arange(6, device=device) >= torch.tensor([[6], [4], [1]], device=device)
    future = torch.ones(6, 6, dtype=torch.bool, device=device).triu(1)
    return (future if kind in ("causal", "both") else None), (padding if kind in ("padded", "both") else None)


@pytest.mark.parametrize("kind", ["plain", "causal", "padded", "both"])
@pytest.mark.parametrize("mode", MODES)
def test_multihead_attention(device, mode, kind):
    module, x = nn.MultiheadAttention(16, 2, batch_first=True, device=device).eval(), torch.randn(3, 6, 16).to(device)
    mask, padding = masks(device, kind)
    with mode():
        patched, expected = both(lambda: module(x, x, x, padding, False, mask))
    assert patched[1] is None
    assert_near(patched[0], expected[0])
    assert layout(patched[0]) == layout(expected[0])


@pytest.mark.parametrize("kind", ["plain", "both"])
def test_multihead_attention_under_autocast(device, kind):
    module, x = nn.MultiheadAttention(16, 2, batch_first=True, device=device).eval(), torch.randn(3, 6, 16).to(device)
    nn.init.normal_(module.in_proj_bias)
    mask, padding = masks(device, kind)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        patched, expected = both(lambda: module(x, x, x, padding, False, mask)[0])
    assert patched.dtype == expected.dtype
    assert_near(patched, expected, torch.bfloat16)


def test_weights_come_from_pytorch():
    module, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(3, 6, 16)
    with torch.no_grad():
        patched, expected = both(lambda: module(x, x, x), 0, "need_weights")
    assert all(map(torch.equal, patched, expected))


@pytest.mark.parametrize("kind", ["plain", "causal", "padded", "both"])
@pytest.mark.parametrize("mode", MODES)
def test_transformer(device, mode, kind):
    model = nn.Transformer(16, 2, 2, 1, 32, 0, batch_first=True, device=device).train(mode is torch.enable_grad)
    x, (mask, padding) = torch.randn(3, 6, 16, device=device), masks(device, kind)

    def program():
        memory = model.encoder(x, mask, padding)  # In inference, padding alone makes it use nested tensors.
        return memory, model.decoder(x, memory, mask, memory_key_padding_mask=padding)

    with mode():
        patched, expected = both(program, 4)
    for result, wanted in zip(patched, expected, strict=True):
        assert_near(result, wanted)
    if mode is torch.enable_grad:
        assert_gradients(patched, expected, [model.encoder.layers[0].self_attn.in_proj_weight])


def test_a_compiled_encoder_layer():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(3, 6, 16)
    compiled = torch.compile(layer, backend="aot_eager")
    with torch.no_grad():
        with anyattn.patch() as handle:
            compiled(x)  # Compiling may run the layer on zeros, to learn its result's shape.
            calls, out = handle.calls, compiled(x)
        assert (handle.calls - calls, handle.declined) == (1, {})
        assert_near(out, layer(x))


def launch(folder, source, *arguments):
    (folder / "script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "anyattn.launch", folder / "script.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)


def test_a_launched_script_sees_what_python_would_show_it(tmp_path):
    (tmp_path / "beside.py").write_text("")
    source = """
        import atexit, pickle, sys
        import beside
        class Own: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))) is Own))
        print(__name__, sys.argv[0] == __file__, *sys.argv[1:], "torch" in sys.modules)
        sys.exit(3)
    """
    done = launch(tmp_path, source, "--", "--flash-attn", "-h")
    assert (done.returncode, done.stdout) == (3, "__main__ True -- --flash-attn -h False\nTrue\n"), done.stderr


def test_a_launched_script_is_patched_once_it_imports_pytorch(tmp_path):
    source = """
        import importlib.util, os
        importlib.util.find_spec("torch")
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        from torch.nn.functional import scaled_dot_product_attention
        import anyattn, torch
        x = torch.ones(1, 1, 4, 8)
        out = scaled_dot_product_attention(x, x, x)
        print(out.sum().item(), anyattn._native.forward_passes(), torch.get_num_threads())
    """
    done = launch(tmp_path, source)
    assert done.stdout == "32.0 1 1\n", done.stderr


@pytest.mark.slow
def test_the_processes_that_a_launched_script_spawns_are_patched(tmp_path):
    source = """
        import anyattn.torch, multiprocessing, torch
        def work():
            torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 4, 8))
            return anyattn._native.forward_passes()
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(work))
    """
    done = launch(tmp_path, source)
    assert done.stdout == "1\n", done.stderr


@pytest.mark.slow
def test_torchrun_launches_each_rank(tmp_path):
    (tmp_path / "script.py").write_text(
        "import anyattn, torch\n"
        "torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 4, 8))\n"
        "print(anyattn._native.forward_passes(), end='')"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", "-m", "anyattn.launch", tmp_path / "script.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)
    assert done.stdout == "11", done.stderr


def test_an_old_pytorch_is_refused_by_name():
    source = """
        import anyattn, torch
        torch.__version__, x = "2.7.1+cu126", torch.ones(1, 1, 4, 8)
        for use in (anyattn.patch, lambda: anyattn.attention(x, x, x), lambda: anyattn.flash_attn):
            try:
                use()
            except ImportError as error:
                print(error)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, check=False)
    assert done.stdout == 3 * "anyattn needs PyTorch 2.8 or later, but 2.7.1+cu126 is installed\n", done.stderr


def test_flash_attn_is_there_while_a_patch_that_asked_for_it_is():
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("flash-attn is installed")
    with anyattn.patch():
        with anyattn.patch(flash_attn=True) as handle:
            importlib.import_module("flash_attn").flash_attn_func(*qkv(lengths=(5, 5)))
        assert (handle.calls, importlib.util.find_spec("flash_attn")) == (1, None)


def test_launching_a_missing_script(tmp_path):
    command = [sys.executable, "-m", "anyattn.launch", tmp_path / "none.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "cannot read" in done.stderr) == (2, True)


@pytest.mark.parametrize("dims", [(8, 8), (8, 16)], ids=["shortcut", "general"])
@pytest.mark.parametrize("restores_dtype", [True, False])
def test_compressing_the_activations_keeps_dropout_and_the_mask(device, dims, restores_dtype):
    q, k, v = leaves(*qkv(device, dims=dims))
    mask = torch.ones(5, 8, dtype=torch.bool, device=device).tril()
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.dtype if restores_dtype else torch.float32, tensor.detach().float()),
        lambda packed: packed[1].to(packed[0]),
    )
    with anyattn.patch() as handle, hooks:
        total = sdpa(q, k, v, mask, dropout_p=0.5).sum()
    total.backward()
    assert handle.calls == 1
    torch.testing.assert_close((v.grad * v).sum(), total, rtol=1e-4, atol=1e-4)  # out is linear in v.


@pytest.mark.parametrize("dims", [(8, 8), (8, 16)], ids=["shortcut", "general"])
def test_inference_mode_records_nothing_even_with_gradients_enabled(device, dims):
    inputs = leaves(*qkv(device, dims=dims))
    with torch.inference_mode(), torch.enable_grad():
        ours, theirs = both(lambda: sdpa(*inputs))
    assert not ours.requires_grad
    torch.testing.assert_close(ours, theirs)


def test_one_query_whose_heads_lie_outermost_keeps_pytorchs_layout(device):
    q, k, v = qkv(device, lengths=(1, 8))
    ours, theirs = both(lambda: sdpa(q.transpose(0, 1).contiguous().transpose(0, 1), k, v))
    assert layout(ours) == layout(theirs)
