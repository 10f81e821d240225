"""Computes the tangents of both passes on one block, in f32, with operations that PyTorch can differentiate again.

A name that begins with `t_` is a tangent, and one that begins with `d_` is a gradient. The comments write the tangent
of P as P', and dropout's factor as Z. Every tensor is bhsd. A block has all the keys that its rows see, so it computes
its own softmax and needs neither out nor lse from the kernel. Nothing is written in place, since torch.func.linearize
would lose the write.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from anyattn._operands import Operands
from anyattn._options import Options
from anyattn.torch import _dropout, _products
from anyattn.torch._block_masks import visible_pairs
from anyattn.torch._blocks import Block

# With any of these, a row within the band may see no key.
_MAY_HIDE_ROWS = ("mask", "key_ranges", "block_mask", "bias", "relative_bias")


def _packed(rows: Tensor, kv_heads: int) -> Tensor:
    """Joins the rows of each GQA group, so that k and v are never repeated."""
    batch, heads, length, width = rows.shape
    return rows.reshape(batch, kv_heads, heads // kv_heads * length, width)


def _per_row(rows: Tensor, matrix: Tensor) -> Tensor:
    """Multiplies each head's rows by its KV head's matrix."""
    return (_packed(rows, matrix.size(1)) @ matrix).view(*rows.shape[:3], matrix.size(3))


def _scores(block: Block, rows: Tensor, keys: Tensor) -> Tensor:
    """Multiplies each head's rows by the transpose of its KV head's k, v or their tangents."""
    if not block.key_terms:
        return _per_row(rows, keys.mT)
    return _products.scores(_packed(rows, keys.size(1)), keys, block.key_terms).view(*rows.shape[:3], keys.size(2))


def _per_key(scores: Tensor, rows: Tensor, kv_heads: int) -> Tensor:
    """Multiplies the transposed scores by the rows, and sums over each GQA group."""
    return _packed(scores, kv_heads).mT @ _packed(rows, kv_heads)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _positions_and_keys(block: Block, device: torch.device) -> tuple[Tensor, Tensor]:
    first = block.rows.start + block.band.q_offset
    positions = torch.arange(first, first + len(block.rows), device=device).unsqueeze(1)
    return positions, torch.arange(block.keys.start, block.keys.stop, device=device)


def _visible(block: Block, inputs: Operands, positions: Tensor, keys: Tensor) -> Tensor | None:
    """Returns None if the masks, causality and the window hide nothing in the block."""
    band, masks = block.band, [inputs["mask"]] if "mask" in inputs else []
    if "key_ranges" in inputs:
        bounds = inputs["key_ranges"].split(1, -1)
        ranges = ((keys >= lo) & (keys < hi) for lo, hi in zip(bounds[::2], bounds[1::2], strict=True))
        masks.append(reduce(torch.logical_or, ranges))
    if "block_mask" in inputs:
        rows, columns = ((span.start, span.stop) for span in (block.rows, block.keys))
        masks.append(visible_pairs(inputs["block_mask"], inputs.get("block_patterns"), rows, columns))
    if band.keys_of(block.rows[-1:]).start > block.keys.start:
        masks.append(keys >= positions - band.left)
    if band.keys_of(block.rows[:1]).stop < block.keys.stop:
        masks.append(keys <= positions + band.right)
    return reduce(torch.logical_and, masks) if masks else None


def _relative_columns(block: Block, table: Tensor) -> Tensor:
    """Returns the column of the relative bias that each score takes, with rows and keys along one axis."""
    positions, keys = _positions_and_keys(block, table.device)
    radius = table.size(3) // 2
    return ((keys - positions).clamp(-radius, radius) + radius).flatten()


def _spread(block: Block, table: Tensor) -> Tensor:
    """Gives each score its value of the relative bias, or of its tangent."""
    values = table.index_select(3, _relative_columns(block, table))
    return values.view(1, table.size(1), len(block.rows), len(block.keys))


def _by_distance(block: Block, scores: Tensor, table: Tensor) -> Tensor:
    """Is the transpose of `_spread`."""
    terms = scores.sum(0).reshape(1, table.size(1), 1, len(block.rows) * len(block.keys))
    return terms.new_zeros(table.shape).index_add(3, _relative_columns(block, table), terms)


def _softmax(scores: Tensor, block: Block, inputs: Operands) -> tuple[Tensor, Tensor | None]:
    """Takes the capped scores, and returns the probabilities of the keys and of the sink."""
    positions, columns = _positions_and_keys(block, scores.device)
    if "bias" in inputs:
        scores = scores + inputs["bias"]
    if "relative_bias" in inputs:
        scores = scores + _spread(block, inputs["relative_bias"])
    if "alibi_slopes" in inputs:
        scores = scores.addcmul(inputs["alibi_slopes"], (columns - positions).abs().float(), value=-1)
    if (visible := _visible(block, inputs, positions, columns)) is not None:
        scores = scores.where(visible, -torch.inf)
    if "sinks" in inputs:
        scores = torch.cat([scores, inputs["sinks"].expand(*scores.shape[:3], 1)], -1)
    if any(name in inputs for name in _MAY_HIDE_ROWS) or not block.keys:
        is_empty = scores.detach().amax(-1, keepdim=True).isneginf()
        p = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    else:
        p = scores.softmax(-1)
    return (p[..., :-1], p[..., -1:]) if "sinks" in inputs else (p, None)


class _Softmax(NamedTuple):
    """Holds a block's probabilities and their tangents, and what else both passes need of its scores."""

    p: Tensor
    t_p: Tensor
    t_lse: Tensor
    sink: tuple[Tensor, Tensor] | None  # These are the sink's probability and its tangent.
    cap: tuple[Tensor, Tensor] | None  # These are the softcap's slope and its tangent.
    z: Tensor | None

    def dropped(self, scores: Tensor) -> Tensor:
        return scores if self.z is None else scores * self.z


def _scale(inputs: Operands, options: Options) -> float:
    return inputs["q"].size(-1) ** -0.5 if options.scale is None else float(options.scale)


def _softmax_with_tangent(block: Block, options: Options, inputs: Operands, tangents: Operands) -> _Softmax:
    q, t_q = inputs["q"] * _scale(inputs, options), tangents["q"] * _scale(inputs, options)
    s, cap = _scores(block, q, inputs["k"]), None
    if options.softcap:
        tanh = (s / options.softcap).tanh()
        s = tanh * options.softcap
    p, p_sink = _softmax(s, block, inputs)
    del s
    # S' = Q' Kᵀ + Q K'ᵀ is one product, which spares a pass over the scores.
    t_s = _scores(block, torch.cat([t_q, q], -1), torch.cat([inputs["k"], tangents["k"]], -1))
    if options.softcap:
        slope = 1 - tanh.square()
        t_s = t_s * slope
        cap = slope, tanh * t_s * (-2 / options.softcap)
    if "bias" in tangents:
        t_s = t_s + tangents["bias"]
    if "relative_bias" in tangents:
        t_s = t_s + _spread(block, tangents["relative_bias"])
    # lse' = Σ P ∘ S', and P' = P ∘ (S' - lse').
    t_s = p * t_s
    t_lse, sink = t_s.sum(-1, keepdim=True), None
    if p_sink is not None:
        t_sink = tangents.get("sinks", 0)
        t_lse = t_lse + p_sink * t_sink
        sink = p_sink, p_sink * (t_sink - t_lse)
    z = None
    if options.dropout:
        z = _dropout.kept(block, inputs["seed"], options.dropout) * p.new_full((), 1 / (1 - options.dropout))
    return _Softmax(p, t_s.addcmul(p, t_lse, value=-1), t_lse, sink, cap, z)


def _with_zeros(inputs: Operands, tangents: Operands) -> Operands:
    return tangents | {name: torch.zeros_like(inputs[name]) for name in ("q", "k", "v") if name not in tangents}


def of_forward(block: Block, options: Options, inputs: Operands, tangents: Operands) -> Operands:
    """Returns the tangents of out and lse. An operand's tangent is left out where it is zero."""
    tangents = _with_zeros(inputs, tangents)
    softmax = _softmax_with_tangent(block, options, inputs, tangents)
    # O' = (P' ∘ Z) V + (P ∘ Z) V'
    t_out = _per_row(softmax.dropped(softmax.t_p), inputs["v"]) + _per_row(softmax.dropped(softmax.p), tangents["v"])
    return {"out": t_out, "lse": softmax.t_lse}


def of_backward(block: Block, options: Options, inputs: Operands, tangents: Operands) -> Operands:
    """Returns the tangent of each operand's gradient under the operand's name, and the tangents of out and lse."""
    tangents = _with_zeros(inputs, tangents)
    softmax = _softmax_with_tangent(block, options, inputs, tangents)
    p, t_p, dropped = softmax.p, softmax.t_p, softmax.dropped
    v, t_v, d_out, kv_heads = inputs["v"], tangents["v"], inputs["d_out"], len(block.kv_heads)
    out, t_out = _per_row(dropped(p), torch.cat([v, t_v], -1)).chunk(2, -1)
    t_out = t_out + _per_row(dropped(t_p), v)

    # delta = dO · O - dlse, dP = (dO Vᵀ) ∘ Z, and dV = (P ∘ Z)ᵀ dO.
    delta = _dot(d_out, out) - inputs.get("d_lse", 0)
    t_delta = _dot(d_out, t_out) - tangents.get("d_lse", 0)
    t_dv = _per_key(dropped(t_p), d_out, kv_heads)
    if "d_out" in tangents:
        t_delta = t_delta + _dot(tangents["d_out"], out)
        t_dv = t_dv + _per_key(dropped(p), tangents["d_out"], kv_heads)
        t_ds = _scores(block, torch.cat([tangents["d_out"], d_out], -1), torch.cat([v, t_v], -1))
    else:
        t_ds = _scores(block, d_out, t_v)
    results = {"out": t_out, "lse": softmax.t_lse, "v": t_dv}

    # dS = P ∘ (dP - delta), so dS' = P ∘ (dP' - delta') + P' ∘ (dP - delta). Each step frees the one before it.
    t_ds = dropped(t_ds) - t_delta
    t_ds = p * t_ds
    ds = dropped(_scores(block, d_out, v)) - delta
    t_ds = t_ds.addcmul(t_p, ds)
    ds = p * ds
    if "bias" in inputs:
        results["bias"] = t_ds
    if "relative_bias" in inputs:
        results["relative_bias"] = _by_distance(block, t_ds, inputs["relative_bias"])
    if softmax.sink is not None:
        results["sinks"] = -(softmax.sink[1] * delta + softmax.sink[0] * t_delta)
    if softmax.cap is not None:
        slope, t_slope = softmax.cap
        ds, t_ds = ds * slope, (t_ds * slope).addcmul(ds, t_slope)
    del softmax, p, t_p, dropped

    # dQ = scale dS K, and dK = scale dSᵀ Q.
    scale = _scale(inputs, options)
    results["q"] = (_per_row(t_ds, inputs["k"]) + _per_row(ds, tangents["k"])) * scale
    results["k"] = _per_key(t_ds, inputs["q"] * scale, kv_heads) + _per_key(ds, tangents["q"] * scale, kv_heads)
    return results
