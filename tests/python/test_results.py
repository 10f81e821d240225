"""Each option reaches the kernels, in both passes."""

import pytest
import torch

import anyattn
from reference import DTYPES, assert_gradients, assert_near, assert_out, blocked, exact, leaves, operands

# These fit the default operands, which have a batch of 2, 4 heads, 37 queries and 70 keys.
OPTIONS = {
    "causal": lambda: {"causal": True},
    "window": lambda: {"window": (9, 4)},
    "window_left": lambda: {"window": (0, None)},
    "q_offset": lambda: {"causal": True, "q_offset": -3},
    "q_offsets": lambda: {"causal": True, "q_offset": torch.tensor([0, 20])},
    "q_offset_array": lambda: {"causal": True, "q_offset": torch.tensor(5)},
    "scale": lambda: {"scale": -0.3},
    "scale_zero": lambda: {"scale": 0},
    "q_lengths": lambda: {"q_lengths": torch.tensor([30, 0], dtype=torch.int32)},
    "kv_lengths": lambda: {"kv_lengths": [1, 65]},
    "kv_starts": lambda: {"kv_starts": torch.tensor([0, 40])},
    "mask": lambda: {"mask": torch.rand(2, 1, 37, 70) > 0.5},
    "key_ranges": lambda: {"key_ranges": torch.randint(-9, 80, (2, 1, 37, 12))},
    "block_mask": lambda: {"block_mask": blocked(torch.rand(4, 37, 70) > 0.3)},
    "relative_bias": lambda: {"relative_bias": torch.randn(4, 19)},
    "bias": lambda: {"bias": torch.randn(4, 1, 70)},
    "alibi_slopes": lambda: {"alibi_slopes": torch.rand(2, 4, dtype=torch.float64)},
    "softcap": lambda: {"softcap": 1.5},
    "sinks": lambda: {"sinks": torch.randn(4) + 4},
}


def chosen(names, device):
    options = {key: value for name in names for key, value in OPTIONS[name]().items()}
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in options.items()}


def check_both_passes(q, k, v, **options):
    inputs = [q, k, v, *(options[name] for name in ("bias", "sinks", "relative_bias") if name in options)]
    for tensor in inputs:
        tensor.requires_grad_()
    out, lse = anyattn.attention(q, k, v, return_lse=True, **options)
    expected = exact(q, k, v, **options)
    assert (out.dtype, lse.dtype, out.device, lse.device) == (q.dtype, torch.float32, q.device, q.device)
    assert_out(out, expected)
    assert_near(lse, expected.lse, k.dtype)
    assert_gradients((out, lse), expected[:2], inputs, k.dtype)
    return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dims", [(64, 64), (7, 7), (192, 128), (576, 512)], ids=str)
def test_plain(device, dtype, dims):
    check_both_passes(*operands(device, DTYPES[dtype], dims=dims))


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_is_right_and_changes_the_result(device, dtype, name):
    q, k, v = operands(device, DTYPES[dtype])
    out = check_both_passes(q, k, v, **chosen([name], device))
    assert (out - anyattn.attention(q, k, v, causal=name.startswith("q_offset"))).abs().max() > 0.1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_compact_forms", [False, True])
def test_all_options_at_once(device, dtype, has_compact_forms):
    names = ["q_offsets", "window", "q_lengths", "kv_lengths", "kv_starts"]
    names += ["mask", "bias", "alibi_slopes", "softcap", "sinks"]
    if has_compact_forms:
        names += ["key_ranges", "block_mask", "relative_bias"]
    check_both_passes(*operands(device, DTYPES[dtype]), **chosen(names, device))
    names.remove("q_lengths")  # They leave no queries to the sequence that has left padding.
    check_both_passes(*operands(device, DTYPES[dtype]), **chosen(names, device))


def test_biases_and_sinks_in_16_bits(device):
    bias, sinks, table = (torch.randn(shape).to(device, torch.bfloat16) for shape in ((37, 70), (4,), (4, 9)))
    check_both_passes(*operands(device, torch.bfloat16), bias=bias, sinks=sinks)
    check_both_passes(*operands(device, torch.bfloat16), relative_bias=table)


def test_f32_queries_over_16_bit_keys(device):
    q, k, v = operands(device, torch.float16)
    check_both_passes(q.float(), k, v)


def test_bshd_is_the_same_with_axes_swapped(device):
    q, k, v = leaves(*(each.transpose(1, 2).contiguous() for each in operands(device)))
    out, lse = anyattn.attention(q, k, v, layout="bshd", causal=True, return_lse=True)
    expected = exact(*(each.transpose(1, 2) for each in (q, k, v)), causal=True)
    assert_out(out.transpose(1, 2), expected)
    assert_gradients((out.transpose(1, 2), lse), expected[:2], (q, k, v))


def test_slices_of_one_projection(device):
    (qkv,) = leaves(torch.randn(2, 37, 3, 4, 32, device=device))
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    out = anyattn.attention(q, k, v)
    assert out.transpose(1, 2).is_contiguous()  # The next projection wants it so.
    assert_gradients([out], [exact(q, k, v).out], [qkv])


def test_explicit_backward_equals_autograd(device):
    q, k, v = leaves(*operands(device))
    options = chosen(["causal", "bias", "sinks"], device) | {"dropout": 0.25, "seed": 7, "deterministic": True}
    inputs = [q, k, v, options["bias"].requires_grad_(), options["sinks"].requires_grad_()]
    out, lse = anyattn.attention(q, k, v, return_lse=True, **options)
    d_out, d_lse = torch.randn_like(out), torch.randn_like(lse)
    with torch.no_grad():
        given = anyattn.attention_backward(d_out, q, k, v, out, lse, d_lse=d_lse, bias_grad=True, **options)
        assert anyattn.attention_backward(d_out, q, k, v, out, lse, **options).dbias is None
    expected = torch.autograd.grad((out, lse), inputs, (d_out, d_lse))
    assert all(map(torch.equal, (given.dq, given.dk, given.dv, given.dbias, given.dsinks), expected))


def test_deterministic_backward_repeats_its_bits(device):
    inputs = leaves(*operands(device, torch.bfloat16, lengths=(600, 600), dims=(64, 64)))
    out = anyattn.attention(*inputs, deterministic=True)
    d_out = torch.randn_like(out)
    first, *others = (torch.autograd.grad(out, inputs, d_out, retain_graph=True) for _ in range(5))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(("batch", "lengths"), [(0, (3, 3)), (2, (0, 3)), (2, (3, 0))], ids=str)
def test_empty_operands(device, batch, lengths):
    inputs = leaves(*operands(device, batch=batch, lengths=lengths))
    out, lse = anyattn.attention(*inputs, return_lse=True)
    assert out.shape == inputs[0].shape
    assert lse.isneginf().all()
    assert not any(each.any() for each in (out, *torch.autograd.grad(out.sum(), inputs)))


def test_out_takes_the_result_and_nothing_beside_it(device):
    q, k, v = operands(device)
    room = torch.full((2, 4, 37, 40), 9.0, device=device)
    out = room[..., 4:36]
    assert anyattn.attention(q, k, v, out=out) is out
    assert_out(out, exact(q, k, v))
    assert (room == 9).sum() == room.numel() - out.numel()


def test_host_tensors_on_a_named_device(device):
    q, k, v = leaves(*operands())
    out = anyattn.attention(q, k, v, kv_lengths=[50, 70], device=device)
    expected = exact(q, k, v, kv_lengths=[50, 70])
    assert out.device == q.device
    assert_out(out, expected)
    assert_gradients([out], [expected.out], (q, k, v))


def test_windows_beyond_32_bits_do_not_wrap(device):
    q, k, v = operands(device)
    assert_out(anyattn.attention(q, k, v, window=(2**32, 2**63 - 1)), exact(q, k, v))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)], ids=["bhsd", "bshd", "sbhd"])
@pytest.mark.parametrize("dims", [(48, 32), (32, 32), (32, 48)], ids=str)
def test_out_lies_in_memory_as_q_does(device, order, dims):
    q, k, v = operands(device, dims=dims)
    q = torch.empty_permuted(q.shape, (*order, 3), device=device).copy_(q)
    out = anyattn.attention(q, k, v)
    assert out.permute(*order, 3).is_contiguous()
    assert_out(out, exact(q, k, v))
