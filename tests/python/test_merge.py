import pytest
import torch

import anyattn
from reference import DTYPES, assert_gradients, assert_near, exact, leaves, operands

# Each form's out, from bhsd and back again.
FORMS = {
    "bhsd": (lambda out: out, lambda out: out),
    "bshd": (lambda out: out.transpose(1, 2), lambda out: out.transpose(1, 2)),
    "packed": (lambda out: out[0].transpose(0, 1), lambda out: out.transpose(0, 1)[None]),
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
    if form == "packed":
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
