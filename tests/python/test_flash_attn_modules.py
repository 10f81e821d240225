"""Checks the functions that only the stand-in for flash-attn offers."""

import inspect
import itertools
from importlib import import_module

import pytest
import torch

from reference import assert_gradients, assert_near, assert_out, leaves, wide
from test_flash_attn import SLOPES, exact_bshd, offsets, stored

pytest_plugins = ["flash_fixtures"]


def module_fixture(name):
    return pytest.fixture(lambda stand_in: import_module(name))  # noqa: ARG005


second = module_fixture("flash_attn.flash_attn_interface")
third = module_fixture("flash_attn_interface")
padding = module_fixture("flash_attn.bert_padding")
rotary = module_fixture("flash_attn.layers.rotary")


def randn(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_unpadding_and_padding(padding, device):
    (x,) = leaves(*randn(device, (3, 4, 2, 5)))
    mask = int32([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]], device)
    rows, indices, cu_seqlens, longest, used = padding.unpad_input(x, mask)
    assert torch.equal(rows, x[mask.bool()])
    assert (indices.tolist(), cu_seqlens.tolist(), used.tolist()) == ([1, 2, 3, 8, 10], [0, 3, 3, 5], [3, 0, 2])
    assert (longest, type(longest), cu_seqlens.dtype, used.dtype) == (3, int, torch.int32, torch.int32)
    padded, expected = padding.pad_input(rows, indices, 3, 4), x * mask[..., None, None]
    assert torch.equal(padded, expected)
    assert_gradients([padded], [expected], [x])

    unused = int32([[0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 1]], device)
    _, _, cu_seqlens, longest, used = padding.unpad_input(x, mask, unused)
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 3, 4, 8], 4, [3, 0, 2])
    with pytest.raises(ValueError, match=r"attention_mask has shape \(3, 3\)"):
        padding.unpad_input(x, mask[:, 1:])


def test_unpadding_concatenated_sequences(padding, device):
    x, lengths = torch.arange(8.0, device=device).view(2, 4, 1), int32([[1, 2, 0, 0], [4, 0, 0, 0]], device)
    rows, indices, cu_seqlens, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert rows[:, 0].tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (cu_seqlens.tolist(), longest) == ([0, 1, 3, 7], 4)


def by_matrices(x, angles, interleaved=False, factors=1):
    """Multiplies each token of (..., L, H, D) by its rotation matrix, for angles of (..., L, pairs)."""
    pairs = torch.arange(angles.size(-1))
    a, b = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    cos, sin = wide(angles).cos() * factors, wide(angles).sin() * factors
    matrices = torch.eye(x.size(-1), dtype=torch.float64).repeat(*angles.shape[:-1], 1, 1)
    matrices[..., a, a], matrices[..., a, b], matrices[..., b, a], matrices[..., b, b] = cos, sin, -sin, cos
    return wide(x) @ matrices


@pytest.mark.parametrize("starts", [3, [0, 6]], ids=str)
@pytest.mark.parametrize(("interleaved", "inplace", "pairs"), [(False, False, 8), (True, True, 8), (False, True, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rotary(rotary, device, dtype, interleaved, inplace, pairs, starts):
    (x,), (angles,) = leaves(*randn(device, (2, 5, 3, 16), dtype=dtype)), randn(device, (11, pairs))
    before, positions = x.detach().clone(), torch.tensor(starts).view(-1, 1) + torch.arange(5)
    expected = by_matrices(x, angles[positions], interleaved)
    starts = starts if isinstance(starts, int) else int32(starts, device)
    out = rotary.apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved, inplace, starts)
    assert out.dtype == dtype
    assert_near(out, expected, dtype)
    assert torch.equal(x, out if inplace else before)
    assert_gradients([out], [expected], [x], dtype)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_in_plain_pytorch(rotary, interleaved):
    x, angles = randn("cpu", (2, 5, 3, 16), (2, 5, 6))
    out = rotary.apply_rotary_emb_torch(x, angles.cos(), angles.sin(), interleaved)
    assert_near(out, by_matrices(x, angles, interleaved))
    assert_near(rotary.rotate_half(x, interleaved), by_matrices(x, torch.full((5, 8), torch.pi / 2), interleaved))


@pytest.mark.usefixtures("stand_in")
def test_varlen_rotary_and_its_conjugate(device):
    apply_rotary = import_module("flash_attn.ops.triton.rotary").apply_rotary
    x, angles = randn(device, (8, 3, 16), (9, 8))
    named = {"cu_seqlens": int32([0, 2, 2, 7], device), "max_seqlen": 5, "seqlen_offsets": int32([7, 0, 1], device)}
    out = apply_rotary(x, angles.cos(), angles.sin(), **named)
    assert_near(out[:7], by_matrices(x[:7], angles[[7, 8, 1, 2, 3, 4, 5]]))
    assert torch.equal(out[7], x[7])
    assert apply_rotary(out, angles.cos(), angles.sin(), inplace=True, conjugate=True, **named) is out
    assert_near(out, x)


ROTARY_REFUSALS = {
    "at position 6, but cos and sin have rows for 0 to 5": {"seqlen_offsets": 2},
    "at position -1": {"seqlen_offsets": -1},
    "at position 6": {"seqlen_offsets": torch.tensor([0, 2])},
    "must be 2 integers": {"seqlen_offsets": torch.tensor([0])},
    "x has shape": {"cu_seqlens": torch.tensor([0, 5])},
    "1 to 4 columns": dict.fromkeys(("cos", "sin"), torch.ones(6, 8)),
}


@pytest.mark.parametrize("message", ROTARY_REFUSALS)
def test_rotary_refusals(rotary, message):
    x, named = torch.ones(2, 5, 1, 8), dict.fromkeys(("cos", "sin"), torch.ones(6, 4)) | ROTARY_REFUSALS[message]
    with pytest.raises(ValueError, match=message):
        rotary.apply_rotary_emb(x, inplace=True, **named)
    assert (x == 1).all()


def test_on_a_gpu_a_position_without_a_row_gives_nan(rotary, cuda):
    x, table = torch.ones(2, 2, 1, 8, device=cuda), torch.ones(3, 4, device=cuda)
    out = rotary.apply_rotary_emb(x, table, table, seqlen_offsets=int32([0, 2], cuda))
    assert out.isnan().flatten(2).all(2).tolist() == [[False, False], [False, True]]


@pytest.mark.parametrize("scale_base", [None, 4])
@pytest.mark.parametrize("form", ["qkv", "heads", "kv"])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_the_rotary_layer(rotary, device, with_gradients, form, scale_base):
    layer = rotary.RotaryEmbedding(8, base=100, scale_base=scale_base).to(device)
    (source,) = leaves(*randn(device, (2, 5, 3, 2, 16)))
    with torch.inference_mode():  # Autograd cannot use the tables that this makes.
        layer(source.clone(), seqlen_offset=2)
    positions, fractions = torch.arange(2, 7).unsqueeze(1), torch.arange(0, 8, 2) / 8
    angles = positions * 100**-fractions
    factors = 1 if scale_base is None else ((fractions + 0.4) / 1.4) ** ((positions - 3) / scale_base)
    q, k, v = source.unbind(2)
    expected = [by_matrices(q, angles, factors=factors), by_matrices(k, angles, factors=1 / factors), wide(v)]
    with torch.set_grad_enabled(with_gradients):
        qkv = source.clone()
        if form == "kv":
            q, kv = layer(qkv[:, :, 0], qkv[:, :, 1:], seqlen_offset=2)
            out = torch.cat([q.unsqueeze(2), kv], 2)
        elif form == "heads":
            out = layer(qkv.flatten(2, 3), None, int32([2, 2], device), max_seqlen=7, num_heads_q=2).view_as(qkv)
        else:
            out = layer(qkv, seqlen_offset=2)
    assert_near(out, torch.stack(expected, 2))
    assert torch.equal(qkv, out)
    assert not layer.state_dict()
    if with_gradients:
        assert_gradients([out], [torch.stack(expected, 2)], [source])


def test_a_16_bit_rotary_layer_keeps_its_angles_exact(rotary):
    (qkv,) = randn("cpu", (1, 1, 3, 1, 16), dtype=torch.bfloat16)
    expected = by_matrices(qkv[:, :, 0], 5000 * 10000 ** -(torch.arange(0, 16, 2).view(1, 8) / 16))
    layer = rotary.RotaryEmbedding(16, pos_idx_in_fp32=True).bfloat16()
    assert_near(layer(qkv, seqlen_offset=5000)[:, :, 0], expected, torch.bfloat16)
    with pytest.raises(ValueError, match="pos_idx_in_fp32 is False"):
        rotary.RotaryEmbedding(16, pos_idx_in_fp32=False)
    with pytest.raises(ValueError, match="max_seqlen must say"):
        rotary.RotaryEmbedding(16)(qkv, seqlen_offset=torch.tensor([1]))


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_compiled_layer(rotary, second, device, with_gradients):
    layer = rotary.RotaryEmbedding(16).to(device)

    def attend(x, bounds):
        qkv = layer(2 * x).flatten(0, 1)
        return second.flash_attn_varlen_qkvpacked_func(qkv, bounds, bounds.diff().max(), causal=True)

    (x,), bounds = leaves(*randn(device, (2, 5, 3, 2, 32))), offsets(5, device)
    with torch.set_grad_enabled(with_gradients):
        out, expected = torch.compile(attend, fullgraph=True, backend="aot_eager")(x, bounds), attend(x, bounds)
    assert_near(out, expected)
    if with_gradients:
        assert_gradients([out], [expected], [x])


def passes(second, form, q, k, v, *settings):
    """Runs forward. Returns its results in the dense form, and a function that runs backward."""
    if form == "dense":
        forward, backward, bounds = second._wrapped_flash_attn_forward, second._wrapped_flash_attn_backward, ()
    else:
        forward, backward = second._flash_attn_varlen_forward, second._flash_attn_varlen_backward
        bounds = (offsets(q.size(1), q.device), offsets(k.size(1), q.device), q.size(1), k.size(1))

    def packed(*tensors):
        return [each.detach() if form == "dense" else each.detach().flatten(0, 1) for each in tensors]

    def dense_rows(rows):
        return rows if form == "dense" else rows.unflatten(1, (2, -1)).transpose(0, 1)

    out, lse, probabilities, rng_state = forward(*packed(q, k, v), *bounds, *settings, True)
    assert probabilities.numel() == 0

    def gradients(d_out):
        results = [torch.full_like(each, torch.nan) for each in (q, k, v)]
        sums = backward(*packed(d_out, q, k, v), out, lse, *packed(*results), *bounds, *settings, False, rng_state)
        assert_near(dense_rows(sums), torch.einsum("blhd,blhd->bhl", wide(d_out), wide(out.view_as(q))))
        return results

    return out.view_as(q), dense_rows(lse), gradients


@pytest.mark.parametrize("form", ["dense", "varlen"])
@pytest.mark.parametrize(("causal", "left", "slopes"), [(False, 6, None), (True, -1, SLOPES)])
def test_the_separate_passes(second, device, form, causal, left, slopes):
    q, k, v, d_out = leaves(*randn(device, (2, 9, 4, 32), *[(2, 20, 2, 32)] * 2, (2, 9, 4, 32), dtype=torch.float16))
    slopes = slopes and torch.tensor(slopes, device=device)
    with torch.autocast(device, torch.bfloat16):
        out, lse, gradients = passes(second, form, q, k, v, 0.0, 0.3, causal, left, -1, 0.0, slopes)
    expected = exact_bshd(
        q, k, v, scale=0.3, causal=causal, window=(None if causal else left, None), alibi_slopes=slopes
    )
    assert out.dtype == torch.float16
    assert_out(out, expected)
    shift = 0 if slopes is None else wide(slopes).unsqueeze(1) * torch.arange(11, 20)
    assert_near(lse, expected.lse + shift, torch.float16)
    for given, wanted in zip(gradients(d_out), torch.autograd.grad(expected.out, (q, k, v), wide(d_out)), strict=True):
        assert_near(given, wanted, torch.float16)


@pytest.mark.parametrize("form", ["dense", "varlen"])
def test_rng_state_carries_the_dropout_to_backward(second, device, form):
    q, k, d_out = randn(device, *[(2, 32, 1, 32)] * 3)
    v = torch.eye(32, device=device).view(1, 32, 1, 32).repeat(2, 1, 1, 1)  # With these, out is the weights.
    weights, _, gradients = passes(second, form, q, k, v, 0.5, 0.1, False, -1, -1, 0.0, None)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert_near(gradients(d_out)[2], torch.einsum("bihj,bihd->bjhd", wide(weights), wide(d_out)))
    assert not torch.equal(weights, passes(second, form, q, k, v, 0.5, 0.1, False, -1, -1, 0.0, None)[0])


def test_the_separate_passes_refuse(second):
    x, lse, rest = torch.ones(1, 2, 1, 8), torch.ones(1, 1, 2), (1.0, False, -1, -1, 0.0, None)
    with pytest.raises(ValueError, match="there is no rng_state"):
        second._flash_attn_backward(x, x, x, x, x, lse, None, None, None, 0.5, *rest, False)
    with pytest.raises(ValueError, match="dk has shape"):
        second._flash_attn_backward(x, x, x, x, x, lse, None, torch.ones(2, 2, 1, 8), None, 0.0, *rest, False)


def test_ring_attention_can_read_the_names_of_the_passes_arguments(second, third):
    passes = [each for module in (second, third) for name, each in vars(module).items() if name.endswith("ward")]
    assert len(passes) == 10
    for function in passes:
        assert {"q", "softcap", "window_size_left"} <= set(inspect.getfullargspec(function).args)


def test_the_classes_behind_the_attention_functions(second):
    (qkv,), bounds = leaves(*randn("cpu", (2, 5, 3, 2, 16))), offsets(5, "cpu")
    rows, settings = qkv.flatten(0, 1), (0.0, 0.3, True, (2, -1), 0.0, None, False, False)
    calls = {
        "": (*qkv.unbind(2), *settings),
        "KVPacked": (qkv[:, :, 0], qkv[:, :, 1:], *settings),
        "QKVPacked": (qkv, *settings),
        "Varlen": (*rows.unbind(1), bounds, bounds, 5, 5, *settings, None),
        "VarlenKVPacked": (rows[:, 0], rows[:, 1:], bounds, bounds, 5, 5, *settings),
        "VarlenQKVPacked": (rows, bounds, 5, *settings),
    }
    expected = exact_bshd(*qkv.unbind(2), scale=0.3, causal=True, window=(2, None))
    for (form, arguments), with_gradients in itertools.product(calls.items(), (False, True)):
        out = getattr(second, f"FlashAttn{form}Func").apply(*arguments, with_gradients)
        assert_out(out.view(2, 5, 2, 16), expected)
        assert out.requires_grad == with_gradients
    with pytest.raises(TypeError, match="takes 12 arguments, but is given 11"):
        second.FlashAttnFunc.apply(*calls[""])


def test_the_classes_behind_padding_and_rotary(padding, rotary):
    (qkv, angles), indices = randn("cpu", (2, 5, 3, 2, 16), (5, 8)), torch.tensor([1])
    assert torch.equal(padding.IndexFirstAxis.apply(qkv, indices), qkv[1:])
    assert all(map(torch.equal, padding.IndexFirstAxisResidual.apply(qkv, indices), (qkv[1:], qkv)))
    assert padding.IndexPutFirstAxis.apply(torch.ones(1, 1), indices, 3).tolist() == [[0], [1], [0]]
    (q, k, v), tables = qkv.unbind(2), (angles.cos(), angles.sin())
    expected = torch.stack([by_matrices(q, angles, True), by_matrices(k, angles, True), wide(v)], 2)
    assert_near(rotary.ApplyRotaryEmb.apply(q, *tables, True), expected[:, :, 0])
    assert_near(rotary.ApplyRotaryEmbKV_.apply(qkv[:, :, 1:].clone(), *tables, True), expected[:, :, 1:])
    assert_near(rotary.ApplyRotaryEmbQKV_.apply(qkv, *tables, None, None, True), expected)


def test_the_varlen_pass_uses_keys_from_leftpad_to_seqused(second, device):
    q, k, v = randn(device, (2, 3, 4, 32), *[(2, 20, 2, 32)] * 2)
    operands = *(each.flatten(0, 1) for each in (q, k, v)), offsets(3, device), offsets(20, device), 3, 20
    used = {"leftpad_k": int32([0, 4], device), "seqused_k": int32([9, 15], device)}
    slopes = torch.tensor(SLOPES, device=device)
    out, lse, *_ = second._flash_attn_varlen_forward(*operands, 0.0, None, True, alibi_slopes=slopes, **used)
    expected = exact_bshd(q, k, v, causal=True, kv_starts=[0, 4], kv_lengths=[9, 15], alibi_slopes=slopes)
    assert_out(out.view_as(q), expected)
    positions = torch.tensor([6, 7, 8, 8, 9, 10])
    assert_near(lse, expected.lse.transpose(0, 1).flatten(1) + wide(slopes).unsqueeze(1) * positions)


def test_version_3_gives_out_alone(third, device):
    q, k, v = leaves(*randn(device, (2, 9, 4, 32), *[(2, 9, 2, 32)] * 2, dtype=torch.bfloat16))
    expected = exact_bshd(q, k, v, scale=0.3, causal=True, window=(4, None), softcap=2)
    named = {"window_size": (4, -1), "softcap": 2.0, "sm_margin": 8}
    out = third.flash_attn_func(q, k, v, 0.3, True, num_splits=4, pack_gqa=True, **named)
    assert_out(out, expected)
    assert_gradients([out], [expected.out], (q, k, v), torch.bfloat16)
    qkv = torch.cat([q, k, v], 2)
    out, lse = third.flash_attn_qkvpacked_func(qkv, 0.3, True, num_heads_q=4, return_attn_probs=True, **named)
    assert_out(out, expected)
    assert_near(lse, expected.lse, torch.bfloat16)
    with pytest.raises(ValueError, match="num_heads_q is 3"):
        third.flash_attn_qkvpacked_func(qkv, num_heads_q=3)


@pytest.mark.parametrize("is_packed", [True, False])
def test_version_3_uses_part_of_each_sequence(third, device, is_packed):
    q, k, v = leaves(*randn(device, (2, 9, 4, 32), *[(2, 20, 2, 32)] * 2))
    operands = q, k, v, None, None
    if is_packed:
        operands = *(each.flatten(0, 1) for each in (q, k, v)), offsets(9, device), offsets(20, device)
    out = third.flash_attn_varlen_func(*operands, 9, 20, int32([9, 4], device), int32([12, 20], device), causal=True)
    expected = exact_bshd(q, k, v, q_lengths=[9, 4], kv_lengths=[12, 20], causal=True)
    assert_out(out.view_as(q), expected)
    assert_gradients([out.view_as(q)], [expected.out], (q, k, v))


@pytest.mark.parametrize("storage", ["contiguous", "indexed", "paged"])
def test_version_3_appends_to_a_cache_and_reads_it_with_varlen_queries(third, device, storage):
    q, k, v = randn(device, (2, 3, 4, 32), *[(2, 48, 2, 32)] * 2)
    old = [each.index_fill(1, torch.arange(27, 30, device=device), 0) for each in (k, v)]
    k_cache, v_cache, named, _ = stored(storage, *old)
    named = {name.replace("block", "page"): table for name, table in named.items()} | {"causal": True, "num_splits": 4}
    past, new = int32([27, 27], device), (k[:, 27:30], v[:, 27:30])
    named["scheduler_metadata"] = third.get_scheduler_metadata(2, 3, 48, 4, 2, 32, past, causal=True)
    expected = exact_bshd(q, k[:, :30], v[:, :30], causal=True)
    assert_out(third.flash_attn_with_kvcache(q, k_cache, v_cache, *new, cache_seqlens=past, **named), expected)

    named |= {"cu_seqlens_q": int32([0, 1, 4], device), "max_seqlen_q": 3, "return_softmax_lse": True}
    for lengths in (30, past + 3):
        out, lse, *_ = third.flash_attn_with_kvcache(
            q.flatten(0, 1)[2:], k_cache, v_cache, cache_seqlens=lengths, **named
        )
        assert_near(out, expected.out.flatten(0, 1)[2:])
        assert_near(lse, expected.lse.transpose(0, 1).flatten(1)[:, 2:])


@pytest.mark.parametrize("is_packed", [True, False])
def test_the_separate_passes_of_version_3(third, device, is_packed):
    q, k, v, d_out = leaves(*randn(device, (2, 9, 4, 32), *[(2, 20, 2, 32)] * 2, (2, 9, 4, 32), dtype=torch.float16))
    results = [torch.full_like(each, torch.nan) for each in (q, q, k, v)]
    tensors = [each.flatten(0, 1) if is_packed else each for each in (d_out, q, k, v, *results)]
    bounds = (offsets(9, device), offsets(20, device)) if is_packed else (None, None)
    sizes, settings = (int32([9, 4], device), int32([12, 20], device), 9, 20), (0.3, True, 6, -1)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        out, lse, _, _ = third._flash_attn_forward(
            *tensors[1:4], *[None] * 3, tensors[4], *bounds, None, *sizes, *[None] * 9, *settings, 0, 2.0, num_splits=4
        )
    third._flash_attn_backward(*tensors[:4], out, lse, *bounds, *sizes, *tensors[5:], *settings, 2.0)
    named = {"q_lengths": [9, 4], "kv_lengths": [12, 20], "scale": 0.3, "causal": True, "window": (6, None)}
    expected = exact_bshd(q, k, v, softcap=2, **named)
    assert out is tensors[4]
    assert_out(results[0], expected)
    for given, wanted in zip(results[1:], torch.autograd.grad(expected.out, (q, k, v), wide(d_out)), strict=True):
        assert_near(given, wanted, torch.float16)


@pytest.mark.parametrize("storage", ["contiguous", "indexed", "paged"])
def test_the_forward_pass_of_version_3_appends_to_a_cache(third, device, storage):
    q, k, v = randn(device, (2, 3, 4, 32), *[(2, 48, 2, 32)] * 2)
    old = [each.index_fill(1, torch.arange(27, 30, device=device), 0) for each in (k, v)]
    k_cache, v_cache, where, _ = stored(storage, *old)
    named = {"page_table": where.get("block_table"), "kv_batch_idx": where.get("cache_batch_idx"), "causal": True}
    named |= {"seqused_k": int32([27, 27], device), "leftpad_k": int32([0, 5], device)}
    out, lse, _, _ = third._flash_attn_forward(q, k_cache, v_cache, k[:, 27:30], v[:, 27:30], **named)
    expected = exact_bshd(q, k[:, :30], v[:, :30], causal=True, kv_starts=[0, 5])
    assert_out(out, expected)
    assert_near(lse, expected.lse)
    with pytest.raises(ValueError, match=r"seqused_q is given.* with a cache"):
        third._flash_attn_forward(q, k_cache, v_cache, seqused_q=int32([1, 1], device), **named)


def test_key_offsets_that_end_in_zeros_fill_up_a_batch(second, third, device):
    q, k, v = randn(device, (4, 4, 32), *[(20, 2, 32)] * 2)
    bounds = int32([0, 1, 2, 4, 4], device), int32([0, 7, 14, 0, 0], device)
    expected = exact_bshd(q[:2, None], k[:14].view(2, 7, 2, 32), v[:14].view(2, 7, 2, 32)).out
    for module in (second, third):
        out = module.flash_attn_varlen_func(q, k, v, *bounds, 2, 7, causal=True)
        assert_near(out[:2], expected[:, 0])
        assert not out[2:].any()
    with pytest.raises(ValueError, match="cu_seqlens_k"):
        second.flash_attn_varlen_func(q, k, v, bounds[0].cpu(), int32([0, 7, 0, 14, 14], "cpu"), 2, 7)


def forward_calls(module, q, k, v):
    """Gives out from each of the module's functions, with the shape of dense q."""
    rows, bounds = [each[0] for each in (q, k, v)], int32([0, q.size(1)], q.device)
    yield module.flash_attn_func(q, k, v)
    yield module.flash_attn_func(q, k, v, return_attn_probs=True)[0]
    yield module.flash_attn_varlen_func(*rows, bounds, bounds, q.size(1), q.size(1)).unsqueeze(0)
    yield module.flash_attn_with_kvcache(q, k, v)


@pytest.mark.parametrize("order", ["bhsd", "bhds"])
def test_out_lies_in_memory_as_flash_attns_does(second, third, device, order):
    (x,) = randn(device, (1, 4, 32, 32))
    q = torch.einsum(f"{order}->bshd", x)
    for module in (second, third):
        for out in forward_calls(module, q, q, q):
            assert_out(out, exact_bshd(q, q, q))
            assert (out.transpose(1, 2) if module is second and order == "bhsd" else out).is_contiguous()


def test_autocast_converts_only_what_flash_attn_would_refuse(second, third, device):
    q, k, v = randn(device, *[(1, 9, 4, 32)] * 3, dtype=torch.bfloat16)
    v = v * 2**20  # float16 cannot hold these.
    expected = exact_bshd(q, k, k).out
    for module in (second, third):
        with torch.autocast(device, torch.float16):
            outs, converted = list(forward_calls(module, q, k, v)), module.flash_attn_func(q.float(), k, k)
        for out in outs:
            assert out.dtype == torch.bfloat16
            assert_out(out, exact_bshd(q, k, v))
        assert converted.dtype == torch.float16
        assert_near(converted, expected, torch.float16)


def test_version_3_combines_parts(third, device):
    q, k, v = randn(device, (2, 9, 4, 32), *[(2, 20, 2, 32)] * 2)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    outs, lses = zip(*(third.flash_attn_func(q, *half, return_attn_probs=True) for half in halves), strict=True)
    parts, expected = (torch.stack(outs), torch.stack(lses).mT), exact_bshd(q, k, v)
    out, lse = third.flash_attn_combine(*parts)
    assert_near(out, expected.out)
    assert_near(lse, expected.lse.mT)
    half = torch.empty_like(out, dtype=torch.float16)
    assert third.flash_attn_combine(*parts, half)[0] is half
    assert torch.equal(half, third.flash_attn_combine(*parts, out_dtype=torch.float16)[0])


def test_version_3_refuses_what_would_change_the_result(third):
    x, bounds = torch.ones(1, 2, 1, 8), offsets(1, "cpu")
    calls = [(third.flash_attn_func, x, x, x), (third.flash_attn_with_kvcache, x, x, x)]
    calls.append((third.flash_attn_varlen_func, x[0], x[0], x[0], bounds, bounds, 1, 1))
    names = ["qv", "q_descale", "k_descale", "v_descale", "attention_chunk"]
    for (function, *operands), name in itertools.product(calls, names):
        with pytest.raises(ValueError, match=f"^{name} is given"):
            function(*operands, **{name: 1 if name == "attention_chunk" else x})
    for name, blamed in {"rotary_seqlens": None, "cu_seqlens_k_new": None, "cu_seqlens_q": "k"}.items():
        with pytest.raises(ValueError, match=f"^{blamed or name} is given"):
            third.flash_attn_with_kvcache(x, x, x, x, x, cache_seqlens=0, **{name: bounds})
