"""Tests quantised caches: how they are filled, read and refused."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from anyattn.flash_attn import _version3
from anyattn.torch import _operators, _tensors
from anyattn.torch._dispatch import TORCH
from quantised import BLOCKS, E4M3, QUANTISED, bits, stored
from reference import DTYPES, assert_near, assert_out, exact, leaves, operands

SCALES = {
    "number": 0.03,
    "no_axes": torch.tensor(0.03),
    "heads": torch.tensor([0.02, -0.5]),
    "sequences": torch.tensor([[0.02, 0.5], [3.0, 0.01]]),
}
PAIRS = [(name, name) for name in QUANTISED] + [("q8_0", "q4_0"), ("f16", "q8_0"), ("e4m3", "bf16"), ("f32", "f16")]


class Call:
    """Holds random operands in the named formats. `sizes` are those of reference.operands."""

    def __init__(self, device="cpu", q="f16", k="q8_0", v="q4_0", scale=0.03, **sizes):
        triples = zip("qkv", operands(**sizes), (q, k, v), strict=True)
        self.parts = [stored(side, values, name, scale, device) for side, values, name in triples]
        self.tensors = [part.data for part in self.parts]
        self.options = {name: value for part in self.parts for name, value in part.options.items()}
        self.bound = {"f32": torch.float16, "e4m3": torch.bfloat16}.get(q) or DTYPES[q]
        if k == "bf16":
            self.bound = torch.bfloat16

    def run(self, **options):
        return anyattn.attention(*self.tensors, **self.options | options)

    def exact(self, **options):
        return exact(*(part.meant for part in self.parts), dtype=self.bound, **options)

    def assert_fp8_out(self, out, device):
        """CUDA's FP8 products round the probabilities to 4 bits less than bf16. The kit has their exact bound."""
        expected, coarsening = self.exact(), 2**4 if device == "cuda" else 1
        assert out.dtype == torch.bfloat16
        assert_out(out, expected._replace(out_allowance=expected.out_allowance * coarsening))


def as_numpy(value):
    if not torch.is_tensor(value):
        return value
    twin = {E4M3: ml_dtypes.float8_e4m3fn, torch.bfloat16: ml_dtypes.bfloat16}.get(value.dtype)
    return value.numpy() if twin is None else bits(value).numpy().view(twin)


def awkward_rows(dtype):
    """Has blocks of every magnitude, of zeros, with two extremes, and with products that lie on or beside ties."""
    rows = torch.randn(2, 2, 150, 64) * 2.0 ** torch.randint(-20, 12, (2, 2, 150, 1))
    rows[0, 0, 0] = 0
    rows[0, 0, 1:3] = torch.tensor([[3.0, -3.0], [-3.0, 3.0]]).repeat(1, 32)
    for head, extreme in enumerate((127, 8)):
        halves = torch.randint(-extreme, extreme, (150, 64)) + 0.5
        halves[:, ::32] = extreme
        rows[1, head] = halves * torch.cat([torch.ones(10, 1), torch.rand(140, 1)])
    return rows.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("formats", [("q8_0", "q4_0"), ("q4_0", "e4m3"), ("e4m3", "q8_0")], ids="-".join)
def test_append_matches_gguf_and_pytorch_bit_for_bit(device, formats, dtype):
    rows = awkward_rows(DTYPES[dtype])
    k, v = (stored(side, rows, name, SCALES["sequences"], device) for side, name in zip("kv", formats, strict=True))
    caches = [torch.empty_like(each.data) for each in (k, v)]
    anyattn.append_kv(
        *caches, rows.to(device), rows.to(device), torch.arange(300).view(2, 150), **k.options | v.options
    )
    assert torch.equal(bits(caches[0]), bits(k.data))
    assert torch.equal(bits(caches[1]), bits(v.data))


@pytest.mark.parametrize("scale", SCALES)
def test_numpy_appends_to_float8_and_leaves_other_slots_alone(scale):
    rows = torch.randn(2, 2, 1, 40) * 10
    wanted, cache = stored("k", rows, "e4m3", SCALES[scale]), np.ones((3, 4, 2, 40), ml_dtypes.float8_e4m3fn)
    expected = cache.copy()
    expected[2, 1], expected[0, 0] = as_numpy(wanted.data)[:, :, 0]
    fresh = rows.transpose(1, 2).numpy()
    anyattn.append_kv(cache, None, fresh, None, [[9], [0]], layout="bshd", k_scale=as_numpy(SCALES[scale]))
    assert cache.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", BLOCKS)
def test_a_nan_that_is_appended_is_not_lost(name):
    q, k, v = operands(batch=1, heads=(1, 1), lengths=(1, 4))
    cache = stored("k", k, name)
    k[0, 0, 2, 7] = torch.nan
    anyattn.append_kv(cache.data, None, k, None, [range(4)], **cache.options)
    assert anyattn.attention(q, cache.data, v, **cache.options).isnan().all()


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("formats", PAIRS, ids="-".join)
def test_the_result_is_attention_on_the_decoded_values(device, formats, dtype, queries):
    call = Call(device, dtype, *formats, lengths=(queries, 70), dims=(64, 96))
    for options in ({}, {"causal": True, "kv_lengths": [70, 41], "bias": torch.randn(70).to(device, torch.float16)}):
        (out, lse), expected = call.run(return_lse=True, **options), call.exact(**options)
        assert out.dtype == DTYPES[dtype]
        assert_out(out, expected)
        assert_near(lse, expected.lse, call.bound)


@pytest.mark.parametrize("scale", SCALES)
def test_scales_are_numbers_or_arrays(device, scale):
    call = Call(device, "f16", "e4m3", "e4m3", SCALES[scale])
    assert_out(call.run(softcap=2.0), call.exact(softcap=2.0))
    call = Call(device, "e4m3", "e4m3", "e4m3", SCALES[scale])
    call.assert_fp8_out(call.run(), device)


@pytest.mark.parametrize("formats", [("f16", "q8_0", "q4_0"), ("f32", "e4m3", "q8_0"), ("e4m3",) * 3], ids="-".join)
def test_numpy_gives_what_pytorch_does_on_every_device(backend, formats):
    call = Call("cpu", *formats, scale=SCALES["heads"], dims=(64, 32))
    options = {name: as_numpy(value) for name, value in call.options.items()}
    out, expected = anyattn.attention(*map(as_numpy, call.tensors), device=backend, **options), call.run(device=backend)
    assert (out.dtype, out.tobytes()) == (as_numpy(expected).dtype, as_numpy(expected).tobytes())
    if formats[0] == "e4m3":
        call.assert_fp8_out(expected, backend)
    else:
        assert_out(expected, call.exact())


def test_float8_needs_no_exchange_api(monkeypatch):
    call = Call(q="e4m3", k="e4m3", v="e4m3")
    expected = call.run()
    monkeypatch.setattr(_tensors, "EXCHANGE", _tensors._capsule)
    assert torch.equal(call.run(), expected)


@pytest.mark.parametrize("name", QUANTISED)
def test_a_mixed_batch_reads_the_pages_that_append_wrote(device, name):
    q, k, v = operands(dtype=torch.bfloat16)
    k_part, v_part = stored("k", k, name, 0.03), stored("v", v, name, 0.02)
    options, table = k_part.options | v_part.options, torch.randperm(12)[:10].view(2, 5)
    caches = torch.full((2, 12, 2, 16, k_part.data.size(3)), 255, dtype=torch.uint8, device=device)  # These are NaN.
    caches = caches.view(k_part.data.dtype)
    slots = table.repeat_interleave(16, 1)[:, :70] * 16 + torch.arange(70) % 16
    anyattn.append_kv(*caches, k.to(device), v.to(device), slots, **options)
    rows = torch.cat([q[0], q[1, :, :1]], 1).transpose(0, 1).to(device)
    options |= {"page_table": table, "kv_lengths": [70, 23], "causal": True, "layout": "bhsd"}
    out = anyattn.attention_varlen(rows, *caches, [0, 37, 38], **options)
    padded = torch.nn.functional.pad(out.transpose(0, 1), (0, 0, 0, 36)).unflatten(1, (2, 37)).transpose(0, 1)
    seen = {"q_lengths": [37, 1], "kv_lengths": [70, 23], "causal": True}
    assert_out(padded, exact(q, k_part.meant, v_part.meant, dtype=torch.bfloat16, **seen))


@pytest.mark.parametrize("formats", PAIRS[:-1], ids="-".join)
def test_the_shortcut_serves_a_quantised_cache_and_no_other_width(device, formats):
    call = Call(device, "bf16" if "bf16" in formats else "f16", *formats, scale=SCALES["heads"])
    assert torch.equal(TORCH.shortcut(*call.tensors, call.options), call.run(return_lse=True)[0])
    for other in (Call(device, "f16", *formats, dims=(32, 64)), Call(device, "e4m3", "e4m3", "e4m3")):
        assert TORCH.shortcut(*other.tensors, other.options) is None


@pytest.mark.parametrize("formats", [("f32", "q8_0", "f32"), ("f32", "f16", "e4m3"), ("e4m3",) * 3], ids="-".join)
def test_autocast_leaves_a_quantised_cache_alone(device, formats):
    call = Call(device, *formats)
    with torch.autocast(device, torch.bfloat16):
        out = call.run()
    if formats[0] != "e4m3":
        call.tensors[0] = call.tensors[0].bfloat16()
    assert torch.equal(out, call.run())


@pytest.mark.parametrize(
    ("queries", "options"),
    [(1, {"kv_lengths": [64]}), (64, {"kv_lengths": [64]}), (1, {"window": (31, 0)})],
    ids=["decode", "prefill", "window"],
)
def test_autocast_leaves_a_cache_of_two_float_dtypes_alone(device, queries, options):
    q, k, v = Call(device, "f32", "f32", "f16", batch=1, lengths=(queries, 64)).tensors
    with torch.autocast(device, torch.bfloat16):
        out = anyattn.attention(q, k, v, **options)
    assert torch.equal(out, anyattn.attention(q.bfloat16(), k, v, **options))


class Step(torch.nn.Module):
    def forward(self, q, k_cache, v_cache, k, v, scales):
        options = {"k_scale": scales, "v_format": "q4_0"}
        anyattn.append_kv(k_cache, v_cache, k, v, [[3], [75]], **options)
        first = anyattn.attention(q, k_cache, v_cache, **options)
        return first, anyattn.attention(q.to(E4M3), k_cache, k_cache, q_scale=0.5, k_scale=scales, v_scale=0.25)


@pytest.mark.parametrize("way", ["aot_eager", "export", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_traced_step(device, way):
    call = Call(device, "f16", "e4m3", "q4_0", SCALES["heads"], lengths=(1, 70), dims=(32, 64))
    inputs = (*call.tensors, *operands(device, lengths=(1, 1), dims=(32, 64))[1:], call.options["k_scale"])
    copies = tuple(each.clone() for each in inputs)
    if way != "export":
        torch.compiler.reset()
        traced = torch.compile(Step(), fullgraph=True, dynamic=True, backend=way)
    else:
        traced = torch.export.export(Step(), inputs).module()
    torch.testing.assert_close(traced(*inputs), Step()(*copies), rtol=0, atol=0)
    assert all(torch.equal(bits(given), bits(wanted)) for given, wanted in zip(inputs, copies, strict=True))


@pytest.mark.parametrize("formats", [("f16", "q8_0", "q4_0"), ("e4m3",) * 3], ids="-".join)
def test_fake_results_and_flops_follow_the_head_dim(formats):
    call = Call("cpu", *formats, dims=(32, 64))
    real, fake = call.run(), anyattn.attention(*(each.to("meta") for each in call.tensors), **call.options)
    assert (fake.shape, fake.dtype, fake.stride()) == (real.shape, real.dtype, real.stride())
    with FlopCounterMode(display=False) as counter:
        call.run()
    assert counter.get_flop_counts()["Global"] == {_operators.FORWARD.overloadpacket: 2 * 2 * 4 * 37 * 70 * (32 + 64)}


@pytest.mark.parametrize("scale", SCALES)
def test_vmap_keeps_the_scales(scale):
    call = Call(k="e4m3", v="q8_0", scale=SCALES[scale])
    q, k, v = call.tensors
    outs = torch.vmap(lambda sample: anyattn.attention(sample, k, v, **call.options))(torch.stack([-q, q]))
    assert_out(outs[1], call.exact())


def test_flash_attention_3_takes_float8_with_its_descales(device):
    call = Call(device, "e4m3", "e4m3", "e4m3", SCALES["sequences"], lengths=(1, 70))
    q, k, v = (each.transpose(1, 2) for each in call.tensors)
    named = {name.replace("scale", "descale"): value for name, value in call.options.items()}
    offsets = torch.arange(3, dtype=torch.int32, device=device)
    rows = [each.flatten(0, 1) for each in (q, k, v)]
    k_cache, v_cache, table = k.clone(), v.clone(), torch.tensor([[0], [1]], dtype=torch.int32)
    for cache in (k_cache, v_cache):
        cache.view(torch.uint8)[:, 69] = 255
    new_v = call.parts[2].meant[:, :, 69:].transpose(1, 2).to(device, torch.float32)  # This one is not yet divided.
    outs = [
        _version3.flash_attn_func(q, k, v, **named),
        _version3.flash_attn_varlen_func(*rows, offsets, offsets * 70, 1, 70, **named)[:, None],
        _version3.flash_attn_with_kvcache(rows[0], k, v, cu_seqlens_q=offsets, **named)[:, None],
        _version3.flash_attn_with_kvcache(
            q, k_cache, v_cache, k[:, 69:], new_v, cache_seqlens=69, page_table=table, **named
        ),
    ]
    for out in outs:
        call.assert_fp8_out(out.transpose(1, 2), device)
    assert torch.equal(bits(v_cache), bits(v))


# Each row has the formats of q, k and v, what replaces their options, the exception, and how its message begins.
REFUSALS = [
    ("f16 q8_0 q4_0", {"k_format": None}, ValueError, "k is u8, but k_format does not say"),
    ("f16 q8_0 q4_0", {"v_format": "q8_0"}, ValueError, "v has rows of 18 bytes"),
    ("f16 q8_0 q4_0", {"v_format": "q5_1"}, ValueError, "v_format is 'q5_1'"),
    ("f16 q8_0 q4_0", {"v_format": ["q4_0"]}, ValueError, r"v_format is \['q4_0'\]"),
    ("f16 q8_0 q4_0", {"k_scale": 2.0}, ValueError, "k_scale is given, but k is u8"),
    ("f16 f16 f16", {"k_format": "q8_0"}, ValueError, "k is f16, but must be u8"),
    ("f16 f16 f16", {"v_scale": [1.0, 2.0]}, ValueError, "v_scales is given, but v is f16"),
    ("f16 e4m3 e4m3", {"q_scale": 2.0}, ValueError, "q_scale is given, but q is f16"),
    ("f16 e4m3 e4m3", {"k_scale": 0}, ValueError, "k_scale is 0, but must be a positive"),
    ("f16 e4m3 e4m3", {"v_scale": -0.0}, ValueError, "v_scale is 0, but must be a positive"),
    ("e4m3 e4m3 e4m3", {"q_scale": 0.0}, ValueError, "q_scale is 0, but must be a positive"),
    ("f16 e4m3 e4m3", {"k_scale": -1.0}, ValueError, "k_scale is -1"),
    ("f16 e4m3 e4m3", {"k_scale": [1.0] * 3}, ValueError, r"k_scales has shape \(3\)"),
    ("f16 e4m3 e4m3", {"k_scale": "big"}, TypeError, "k_scales has dtype str"),
    ("e4m3 f16 f16", {}, ValueError, "k is f16, but must be e4m3"),
]


@pytest.mark.parametrize(("formats", "changes", "kind", "message"), REFUSALS, ids=[row[3] for row in REFUSALS])
def test_a_refusal_names_its_cause(formats, changes, kind, message):
    call = Call("cpu", *formats.split())
    with pytest.raises(kind, match=f"^{message}"):
        call.run(**changes)
    if "q_scale" not in changes | call.options:
        with pytest.raises(kind, match=r"^[kv]_(cache|scale|format)"):
            anyattn.append_kv(*call.tensors[1:], *operands(lengths=(1, 1))[1:], [[0], [70]], **call.options | changes)


@pytest.mark.parametrize("formats", [("f16", "q8_0", "f16"), ("f32", "f16", "e4m3"), ("e4m3",) * 3], ids="-".join)
def test_backward_over_a_quantised_operand_is_refused(device, formats):
    call = Call(device, *formats)
    plain, call.tensors[0] = call.run(), call.tensors[0].requires_grad_()
    out, lse = call.run(return_lse=True)
    assert torch.equal(out, plain)
    with pytest.raises(ValueError, match=r"^[kv] is (q8_0|e4m3), but a quantised operand serves forward only"):
        call.run().sum().backward()
    with pytest.raises(ValueError, match=r"^[kv] is (q8_0|e4m3), but a quantised operand serves forward only"):
        anyattn.attention_backward(out, *call.tensors, out, lse, **call.options)


def test_a_learned_scale_is_not_quietly_frozen():
    with pytest.raises(ValueError, match=r"^k_scales requires a gradient, but gets none"):
        Call(k="e4m3").run(k_scale=torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("name", ["v", "bias"])
def test_what_only_forward_mixes_is_refused_at_once_under_autograd(device, name, dtype):
    arguments = dict(zip(("q", "k", "v"), leaves(*operands(device, DTYPES[dtype])), strict=True))
    arguments[name] = torch.randn(arguments["v"].shape if name == "v" else 70).to(device, torch.float16)
    with pytest.raises(ValueError, match=f"^{name} is torch.float16 and k is .*, which only forward allows"):
        anyattn.attention(**arguments)
    with torch.no_grad():
        assert_out(anyattn.attention(**arguments), exact(**arguments))
