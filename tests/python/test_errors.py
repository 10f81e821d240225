import numpy as np
import pytest
import torch

import anyattn
from anyattn._tuning import Tuning, forced
from anyattn.flash_attn import flash_attn_with_kvcache
from anyattn.torch import scaled_dot_product_attention
from reference import leaves, operands

LIBRARIES = {"torch": lambda tensor: tensor, "numpy": torch.Tensor.numpy}

# Each row has what replaces or joins the default operands, the exception, and how its message begins.
REFUSALS = [
    ({"q": torch.ones(2, 4, 37, 32).double()}, TypeError, "q is float64, .* convert it"),
    ({"v": torch.ones(2, 2, 70, 32, dtype=torch.int8)}, TypeError, "v has dtype .*int8"),
    ({"q": [[1.0]]}, TypeError, "q is a list"),
    ({"k": None}, TypeError, "k is a NoneType"),
    ({"out": [1.0]}, TypeError, "out is a list"),
    ({"q": torch.ones(())}, ValueError, r"q has shape \(\), but needs 4 axes"),
    ({"q": torch.ones(4, 37, 32)}, ValueError, r"q has shape \(4, 37, 32\), but needs 4 axes"),
    ({"q": torch.ones(1, 2, 4, 37, 32)}, ValueError, "q has 5 axes"),
    ({"q": torch.ones(2, 3, 37, 32)}, ValueError, "k has 2 heads, which does not divide q's 3"),
    ({"v": torch.ones(2, 2, 71, 32)}, ValueError, "k has length 70, which differs from v's 71"),
    ({"v": torch.ones(2, 2, 70, 32).int()}, ValueError, "v is i32, but must be f32"),
    ({"out": torch.ones(2, 4, 37, 31)}, ValueError, "out has shape"),
    ({"layout": "sbhd"}, ValueError, "layout is 'sbhd'"),
    ({"layout": None}, ValueError, "layout is None"),
    ({"window": 5}, TypeError, "window is 5, but must be a pair"),
    ({"window": (1.5, None)}, TypeError, "window left is 1.5"),
    ({"window": (None, -1)}, ValueError, "window right is -1"),
    ({"q_offset": 2**31}, ValueError, "q_offset is 2147483648"),
    ({"q_offset": 0.5}, TypeError, "q_offset is 0.5"),
    ({"scale": "big"}, TypeError, "scale is 'big'"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"softcap": -1}, ValueError, "softcap is -1"),
    ({"dropout": 1, "seed": 0}, ValueError, "dropout is 1"),
    ({"dropout": 0.5, "seed": 2**64}, ValueError, "seed is 18446744073709551616"),
    ({"dropout": 0.5, "seed": 0.5}, TypeError, "seed is 0.5"),
    ({"kv_lengths": [1.5, 2]}, TypeError, "kv_lengths has dtype float64, but must hold integers"),
    ({"kv_lengths": torch.ones(2)}, TypeError, "kv_lengths has dtype .*float32"),
    ({"kv_lengths": [1, 2, 3]}, ValueError, r"kv_lengths has shape \(3\), but must be \(2\)"),
    ({"mask": torch.ones(37, 70)}, ValueError, "mask is f32, but must be bool"),
    ({"bias": torch.ones(36, 70)}, ValueError, r"bias has shape \(36, 70\), which does not broadcast"),
    ({"device": "abacus"}, RuntimeError, 'there is no device "abacus"'),
    ({"device": "cuda:99"}, RuntimeError, '.*device "cuda:99"'),
]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("changes", "kind", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_a_refusal_names_its_cause(library, changes, kind, message):
    arguments = dict(zip("qkv", operands(), strict=True)) | changes
    given = {name: LIBRARIES[library](each) if torch.is_tensor(each) else each for name, each in arguments.items()}
    with pytest.raises(kind, match=f"^{message}"):
        anyattn.attention(**given)


@pytest.mark.parametrize("name", ["scale", "softcap"])
def test_a_learned_number_is_not_quietly_frozen(name):
    with pytest.raises(ValueError, match=f"^{name} requires a gradient, but gets none"):
        anyattn.attention(*operands(), **{name: torch.nn.Parameter(torch.tensor(0.5))})


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", ["scale", "softcap"])
def test_no_transform_quietly_freezes_a_number(name):
    (q, k, v), number, forward_ad = operands(), torch.tensor(0.5), torch.autograd.forward_ad

    def loss(number, q=q):
        return anyattn.attention(q, k, v, **{name: number}).sum()

    def along(function, x):
        return torch.func.jvp(function, (x,), (x,))[1]

    for function in (loss, lambda number: along(lambda q: loss(number, q), q)):
        with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
            torch.func.grad(function)(number)
        with pytest.raises(ValueError, match=f"^{name} has a tangent"):
            along(function, number)
    with pytest.raises(ValueError, match=f"^{name} has a tangent"), forward_ad.dual_level():
        loss(forward_ad.make_dual(number, number))
    assert along(lambda q: loss(number, q), q) == along(lambda q: loss(0.5, q), q)


def test_a_refusal_leaves_out_untouched(device):
    q, k, v = operands(device)
    out = torch.zeros_like(q)
    with pytest.raises(ValueError, match="softcap"):
        anyattn.attention(q, k, v, softcap=-1, out=out)
    assert not out.any()


def test_numpy_refusals():
    q, k, v = (each.numpy() for each in operands())
    with pytest.raises(TypeError, match=r"k is a torch.Tensor, but must be a numpy.ndarray, as q is"):
        anyattn.attention(q, torch.from_numpy(k), v)
    with pytest.raises(TypeError, match=r"v, a .*ndarray of dtype object, cannot be read"):
        anyattn.attention(q, k, v.astype(object))
    with pytest.raises(ValueError, match=r"dropout is 0.5, but there is no seed"):
        anyattn.attention(q, k, v, dropout=0.5)
    with pytest.raises(ValueError, match="out is read-only"):
        anyattn.attention(q, k, v, out=np.broadcast_to(q.copy(), q.shape))
    with pytest.raises(ValueError, match="out is unaligned or byte-swapped"):
        anyattn.attention(q, k, v, out=q.astype(">f4"))
    with pytest.raises(ValueError, match="out and q are the same memory"):
        anyattn.attention(q, k, v, out=q)


def test_pytorch_refusals():
    q, k, v = operands()
    with pytest.raises(TypeError, match=r"k, with layout torch.sparse_coo on cpu, cannot be read"):
        anyattn.attention(q, k.to_sparse(), v)
    with pytest.raises(ValueError, match="autograd cannot record"):
        anyattn.attention(*leaves(q), k, v, out=torch.empty_like(q))
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        anyattn.attention(q, k, v, alibi_slopes=torch.ones(4, requires_grad=True))


def test_backward_refusals():
    q, k, v = operands()
    operands_and_results = (q, q, k, v, q, q[..., 0])
    with pytest.raises(ValueError, match="backward needs the one forward had"):
        anyattn.attention_backward(*operands_and_results, dropout=0.5)
    with pytest.raises(ValueError, match="bias_grad is set, but there is no bias"):
        anyattn.attention_backward(*operands_and_results, bias_grad=True)
    with pytest.raises(ValueError, match="convert q before forward"):
        anyattn.attention_backward(q, q, k.bfloat16(), v.bfloat16(), q, q[..., 0])
    with pytest.raises(TypeError, match="casual is not an option"):
        anyattn.attention_backward(*operands_and_results, casual=True)


def test_varlen_and_merge_refusals():
    x, lse = torch.ones(5, 2, 8), torch.ones(2, 5)
    with pytest.raises(ValueError, match=r"mask cannot be used with a \w+ batch"):
        anyattn.attention_varlen(x, x, x, [0, 5], [0, 5], mask=torch.ones(5, 5, dtype=torch.bool))
    with pytest.raises(ValueError, match="outs has 2 parts and lses 1"):
        anyattn.merge([x, x], [lse])
    with pytest.raises(ValueError, match=r"lses\[1\] has shape \(5, 2\)"):
        anyattn.merge([x, x], [lse, lse.T])
    with pytest.raises(TypeError, match=r"lses\[0\] is a numpy.ndarray"):
        anyattn.merge([x], [lse.numpy()])


def test_operands_on_other_devices(cuda):
    q, k, v = operands(cuda)
    with pytest.raises(ValueError, match="v is on cpu, but q is on cuda:0"):
        anyattn.attention(q, k, v.cpu())
    with pytest.raises(ValueError, match="device is 'cpu', but q is on cuda:0"):
        anyattn.attention(q, k, v, device="cpu")


@pytest.mark.parametrize("name", ["k", "v", "mask", "bias", "sinks", "kv_lengths", "q_offset", "out"])
def test_a_meta_tensor_among_real_ones(device, name):
    arguments = dict(zip("qkv", operands(device), strict=True))
    arguments |= {"mask": torch.ones(70, device=device) > 0, "bias": torch.ones(70, device=device)}
    arguments |= {"sinks": torch.ones(4), "kv_lengths": torch.tensor([5, 6]), "q_offset": torch.tensor(1)}
    arguments["out"] = torch.empty_like(arguments["q"])
    with pytest.raises(ValueError, match=f"^{name}s? is on meta, but q is on {device}"):
        anyattn.attention(**arguments | {name: arguments[name].to("meta")})


def test_meta_tensors_among_real_ones_in_the_other_functions():
    q, k, v = operands(heads=(2, 2))
    meta, slots = k.to("meta"), torch.zeros(2, 70, dtype=torch.int32)
    with pytest.raises(ValueError, match="k is on meta, but q is on cpu"):
        scaled_dot_product_attention(q, meta, meta)
    with pytest.raises(ValueError, match="k is on cpu, but q is on meta"):
        scaled_dot_product_attention(q.to("meta"), k, v)
    with pytest.raises(ValueError, match="lse is on meta, but q is on cpu"):
        anyattn.attention_backward(q, q, k, v, q, q[..., 0].to("meta"))
    with pytest.raises(ValueError, match=r"outs\[1\] is on meta, but outs\[0\] is on cpu"):
        anyattn.merge([k, meta], [k[..., 0]] * 2)
    with pytest.raises(ValueError, match="k is on meta, but k_cache is on cpu"):
        anyattn.append_kv(k, None, meta, None, slots)
    with pytest.raises(ValueError, match="k is on cpu, but k_cache is on meta"):
        anyattn.append_kv(meta, None, k, None, slots)
    with pytest.raises(ValueError, match="slots is on meta, but k_cache is on cpu"):
        anyattn.append_kv(k, None, v, None, slots.to("meta"))
    with pytest.raises(ValueError, match="cache_seqlens is on meta, but q is on cpu"):
        flash_attn_with_kvcache(q, q, q, cache_seqlens=slots[:, 0].to("meta"))


def test_a_traced_call_does_not_broadcast_or_convert_into_out():
    q, k, v = operands("meta")
    for out in (q.new_empty(3, *q.shape), q.int()):
        with pytest.raises(ValueError, match=r"^out is .*, but must be"):
            anyattn.attention(q, k, v, out=out)


def test_an_output_may_not_overlap_an_input(device):
    q, k, v = operands(device, heads=(2, 2))
    before = k.clone()
    with pytest.raises(ValueError, match="out overlaps k"):
        anyattn.attention(q, k, v, out=k.flatten()[64 : 64 + q.numel()].view_as(q))
    with pytest.raises(ValueError, match="k_cache overlaps k"):
        anyattn.append_kv(k, None, k[:, :, 1:3], None, [[2, 3], [72, 73]])
    assert torch.equal(k, before)


def test_tuning_reaches_the_library():
    with forced(Tuning(kernel="abacus")), pytest.raises(ValueError, match="abacus"):
        anyattn.attention(*operands())
    with forced(Tuning(block_q=-1)), pytest.raises(ValueError, match="block_q is -1"):
        anyattn.attention(*operands())
