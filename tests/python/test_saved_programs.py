"""Programs that torch.export saved with an earlier release must go on loading, and giving the right values."""

from pathlib import Path

import pytest
import torch

from anyattn.torch import _operators
from reference import assert_near, assert_out, exact, leaves
from saved_programs import OPTIONS, Dense, Mixed, Paged, Varlen

V1 = Path(__file__).parent / "saved/v1"

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="PyTorch 2.16 saved them, and older ones may not read them"
)


def loaded(name):
    return torch.export.load(V1 / f"{name}.pt2").module()


def test_both_passes_and_a_merge():
    q, k, v, d_out, d_lse, named = Dense.inputs()
    (out, lse), gradients, merged = loaded("dense")(q, k, v, d_out, d_lse, named)
    q, k, v, bias, sinks = inputs = leaves(q, k, v, named["bias"], named["sinks"])
    expected = exact(q, k, v, **OPTIONS, **named | {"bias": bias, "sinks": sinks})
    assert_out(out, expected)
    assert_near(lse, expected.lse)
    wanted = torch.autograd.grad(expected[:2], inputs, (d_out.double(), d_lse.double()))
    for given, right in zip((*gradients, *merged), (*wanted, *exact(q, k, v)[:2]), strict=True):
        assert_near(given, right)


def test_a_packed_batch_with_dropout():
    inputs = Varlen.inputs()
    outs = loaded("varlen")(*inputs)
    assert all(map(torch.equal, outs, Varlen()(*inputs)))
    assert not torch.equal(*outs)


def test_a_decoding_step():
    q, k_cache, v_cache, k, v, table = Paged.inputs()
    keys, values = (torch.cat([cache[3:], cache[1:2, :1], new], 1) for cache, new in ((k_cache, k), (v_cache, v)))
    out = loaded("paged")(q, k_cache, v_cache, k, v, table)
    assert_out(out.transpose(1, 2), exact(*(each.transpose(1, 2) for each in (q, keys, values))))
    assert torch.equal(v_cache[1, 1], v[0, 0])


def test_a_program_traced_without_gradients_can_be_trained():
    q, k, v = leaves(*Mixed.inputs())
    loaded("mixed")(q, k, v).sum().backward()
    assert v.grad.flatten().tolist() == [0.5, 0.5]


def test_the_programs_use_every_operator():
    used = {str(node.target) for path in V1.iterdir() for node in torch.export.load(path).graph.nodes}
    operators = (_operators.FORWARD, _operators.BACKWARD, _operators.MERGE, _operators.APPEND)
    assert set(map(str, operators)) <= used
