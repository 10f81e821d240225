"""Runs the tests that the onnx package holds for its Attention node, and judges the attention output."""

import importlib

import numpy as np
import onnx
import onnx.backend.test.case.node
import pytest
import torch

import anyattn
from reference import assert_out, exact

# Importing an operator's module builds its cases. collect_testcases would build every operator's.
importlib.import_module("onnx.backend.test.case.node.attention")
CASES = [case for case in onnx.backend.test.case.node._NodeTestCases if "_expanded" not in case.name]


def translated(node, values):
    """Returns the node's inputs and attributes as bhsd operands and anyattn's options."""
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    given = iter(values)
    inputs = [next(given) if name else None for name in node.input]
    q, k, v, mask, past_k, past_v, lengths = inputs + [None] * (7 - len(inputs))
    if q.ndim == 3:
        counts = attributes["q_num_heads"], attributes["kv_num_heads"], attributes["kv_num_heads"]
        q, k, v = (
            x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x, heads in zip((q, k, v), counts, strict=True)
        )
    window = [attributes.get(f"{side}_window_size", -1) for side in ("left", "right")]
    options = {
        "causal": bool(attributes.get("is_causal")),
        "window": [None if distance < 0 else distance for distance in window],
        "scale": attributes.get("scale"),
        "softcap": attributes.get("softcap"),
        "kv_lengths": lengths,
        "q_offset": 0 if lengths is None else lengths - q.shape[2],
    }
    if past_k is not None:
        k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
        options["q_offset"] = past_k.shape[2]
    if mask is not None:
        options["mask" if mask.dtype == bool else "bias"] = mask
        k, v = k[:, :, : mask.shape[-1]], v[:, :, : mask.shape[-1]]  # Keys past a short mask are hidden.
    return (q, k, v), options


def as_tensor(value):
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.name == "bfloat16":
        return torch.tensor(value.astype(np.float32)).bfloat16()
    return torch.tensor(value)


def test_there_are_cases():
    assert len(CASES) >= 93


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_attention_"))
def test_node(case, device):
    ((values, (published, *_)),) = case.data_sets
    inputs, options = translated(case.model.graph.node[0], values)
    out = anyattn.attention(*inputs, device=device, **options)
    if published.ndim == 3:
        published = published.reshape(*published.shape[:2], out.shape[1], -1).swapaxes(1, 2)
    assert out.dtype == published.dtype
    if out.dtype == np.float32:
        np.testing.assert_allclose(out, published, rtol=case.rtol, atol=case.atol)
        return
    # ONNX rounds every intermediate to 16 bits, so its values vouch for the translation, and f64 judges ours.
    expected = exact(*map(as_tensor, inputs), **{name: as_tensor(value) for name, value in options.items()})
    assert_out(as_tensor(published), expected._replace(out_allowance=2 * expected.out_allowance))
    assert_out(as_tensor(out), expected)
