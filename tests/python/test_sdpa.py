"""Compares anyattn.torch.scaled_dot_product_attention with PyTorch's own, in f64."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorchs

import anyattn
from anyattn.torch import scaled_dot_product_attention as ours
from reference import assert_gradients, assert_near, leaves, operands, wide

# Each case has the axes of query, key, value and attn_mask before their last two, and then enable_gqa.
SHAPES = {
    "no_batch": ((), (), (), (), False),
    "one_axis": ((3,), (3,), (3,), (3,), False),
    "usual": ((2, 4), (2, 4), (2, 4), (2, 1), False),
    "one_kv_head": ((2, 4), (2, 1), (2, 1), (), False),
    "one_query_head": ((2, 1), (2, 4), (2, 4), (4,), False),
    "mixed_ranks": ((4,), (2, 1), (), (1,), False),
    "shared_keys": ((2, 4), (1, 4), (2, 4), (1, 1), False),
    "gqa": ((2, 6), (2, 2), (2, 2), (6,), True),
    "gqa_apart": ((2, 12), (2, 2), (2, 3), (), True),
    "five_axes_shared_mask": ((2, 3, 4), (2, 3, 2), (2, 3, 2), (1, 4), True),
    "five_axes_full_mask": ((2, 3, 4), (2, 1, 4), (3, 4), (2, 3, 1), False),
    "five_axes_outer_mask": ((2, 3, 4), (2, 3, 4), (2, 3, 4), (2, 1, 4), False),
    "six_axes_inner_mask": ((2, 2, 3, 1), (2, 2, 3, 1), (2, 2, 3, 1), (3, 1), False),
}


def check(*arguments, terms=0, **options):
    def widened(value):
        if not torch.is_tensor(value):
            return value
        return wide(value) if value.is_floating_point() else value.cpu()

    out = ours(*arguments, **options)
    expected = pytorchs(*map(widened, arguments), **{name: widened(value) for name, value in options.items()})
    assert_near(out, expected, out.dtype)
    inputs = [each for each in (*arguments, *options.values()) if getattr(each, "requires_grad", False)]
    assert_gradients([out], [expected], inputs, out.dtype, terms)


@pytest.mark.parametrize("masking", ["causal", "bool", "float"])
@pytest.mark.parametrize("name", SHAPES)
def test_ranks_broadcasting_and_masks(device, name, masking):
    *leading, enable_gqa = SHAPES[name]
    last = ((5, 8), (7, 8), (7, 6), (5, 7))
    *inputs, bias = leaves(*(torch.randn(*a, *b, device=device) for a, b in zip(leading, last, strict=True)))
    options = {"causal": {"is_causal": True}, "bool": {"attn_mask": bias > 0}, "float": {"attn_mask": bias}}[masking]
    check(*inputs, scale=0.3, enable_gqa=enable_gqa, **options)


def test_an_empty_batch_among_several_axes():
    x = torch.ones(0, 3, 2, 5, 8)
    assert ours(x, x, x, torch.ones(3, 1, 5, 5)).shape == x.shape


def test_pytorchs_causal_bias_objects(device):
    q, k, v = operands(device, heads=(2, 2))
    assert torch.equal(ours(q, k, v, causal_lower_right(37, 70)), anyattn.attention(q, k, v, causal=True))
    assert torch.equal(ours(q, k, v, causal_upper_left(37, 70)), ours(q, k, v, is_causal=True))


def test_dropout_follows_pytorchs_generator_and_may_drop_everything(device):
    q, k, v = operands(device, heads=(2, 2))
    outs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(ours(q, k, v, None, 0.5))
    assert torch.equal(outs[0], outs[1])
    assert not torch.equal(outs[0], outs[2])
    assert not ours(q, k, v, dropout_p=1.0).any()


def test_autocast_gives_pytorchs_dtype(device):
    q, k, v = operands(device, heads=(2, 2))
    with torch.autocast(device):
        assert ours(q, k, v).dtype == pytorchs(q, k, v).dtype != torch.float32


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_refusals():
    q, k, v = operands()
    with pytest.raises(ValueError, match="GQA needs enable_gqa"):
        ours(q, k, v)
    with pytest.raises(ValueError, match="batch axes do not broadcast"):
        ours(q.repeat(2, 1, 1, 1), k, v, enable_gqa=True)
    with pytest.raises(ValueError, match="each needs a length and a head dim"):
        ours(q, k[0, 0, 0], v)
    with pytest.raises(TypeError, match=r"key is a numpy.ndarray"):
        ours(q, k.numpy(), v)
    with pytest.raises(TypeError, match="query is a nested tensor"):
        ours(torch.nested.nested_tensor(list(q)), k, v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_pytorchs_own_samples(device, dtype):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db  # noqa: PLC0415 (takes seconds)

    (info,) = (info for info in op_db if info.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs(device, dtype, requires_grad=True))
    assert len(samples) > 20
    for sample in samples:
        arguments = (sample.input, *sample.args)
        assert ours(*arguments, **sample.kwargs).isfinite().all()
        # The samples saturate the softmax, so dq and dk are what is left when terms of the size of k * v cancel.
        terms = float((arguments[1].abs().max() * arguments[2].abs().max()).detach())
        check(*arguments, terms=terms, **sample.kwargs | {"dropout_p": 0.0})  # No two implementations drop alike.
