import pytest
import torch

import anyattn
from reference import DTYPES, assert_gradients, assert_near, exact, leaves, operands

# Each pair converts a form's out from bhsd, and back again.
FORMS = {
    "bhsd": (lambda out: out, lambda out: out),
    "bshd": (lambda out: out.transpose(1, 2), lambda out: out.transpose(1, 2)),
    "varlen": (lambda out: out[0].transpose(0, 1), lambda out: out.transpose(0, 1)[None]),
}


def parts(q, k, v):
    """With an offset of -4, the first rows see nothing, the next ones only the first part, and none the last."""
    spans = ((0, 10), (10, 40), (40, 70))
    results = [
        anyattn.attention(q, k[:, :, begin:end], v[:, :, begin:end], causal=True, q_offset=-4 - begin, return_lse=True)
        for begin, end in spans
    ]
    return zip(*results, strict=True)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("form", FORMS)
def test_merged_parts_are_the_whole_in_both_passes(device, dtype, form):
    inputs = leaves(*operands(device, DTYPES[dtype], batch=1))
    (there, back), (outs, lses) = FORMS[form], parts(*inputs)
    if form == "varlen":
        out, lse = anyattn.merge(map(there, outs), [each[0] for each in lses])
    else:
        out, lse = anyattn.merge(map(there, outs), lses, layout=form)
    results = back(out), lse.view_as(lses[0])
    expected = exact(*inputs, causal=True, q_offset=-4)[:2]
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, out.dtype)
    assert_gradients(results, expected, inputs, out.dtype)


def test_numpy_parts():
    inputs = operands()
    out, lse = anyattn.merge(*parts(*(each.numpy() for each in inputs)))
    expected = exact(*inputs, causal=True, q_offset=-4)
    assert_near(torch.from_numpy(out), expected.out)
    assert_near(torch.from_numpy(lse), expected.lse)


@pytest.mark.parametrize("level", [0, -1e9, torch.finfo(torch.float32).min])
def test_the_parts_gradients_sum_to_the_wholes_at_any_lse(device, level):
    outs = leaves(*(torch.full((1, 1, 1, 8), value, device=device) for value in (1.0, 3.0, torch.nan)))
    lses = leaves(*(torch.full((1, 1, 1), float(value), device=device) for value in (level, level, -torch.inf)))
    out, lse = anyattn.merge(outs, lses)
    (out.sum() + lse.sum()).backward()
    assert (out == 2).all()
    assert [each.grad.mean().item() for each in outs] == [0.5, 0.5, 0]
    assert [each.grad.item() for each in lses] == [0.5 - 4, 0.5 + 4, 0]
