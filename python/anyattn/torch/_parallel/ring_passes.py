"""Runs the steps of a ring in both passes, each step's transfer beside the kernels of the one before."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyattn._attention import attention, attention_backward, attention_varlen, attention_varlen_backward
from anyattn._library import Gradients
from anyattn._operands import gradient_names
from anyattn._parts import merge
from anyattn.torch._parallel.call import as_varlen, from_varlen, window_of
from anyattn.torch._parallel.partition import Integers
from anyattn.torch._parallel.peers import Peers, Wait
from anyattn.torch._parallel.schedule import Block, Schedule, Step
from anyattn.torch._tensors import TENSORS, unexpanded


def _uploaded(arrays: dict[str, Integers], device: torch.device) -> dict[str, Tensor]:
    """They go in one copy from pinned memory, for which the host does not wait."""
    if not arrays:
        return {}
    joined = torch.from_numpy(np.concatenate(list(arrays.values()), dtype=np.int32))
    if device.type != "cpu":
        joined = joined.pin_memory().to(device, non_blocking=True)
    return dict(zip(arrays, joined.split([len(each) for each in arrays.values()]), strict=True))


def _length(span: slice) -> int:
    return int(span.stop - span.start)


def _within(span: slice, outer: slice | None) -> slice:
    assert outer is not None  # A step with a block has keys.
    return slice(span.start - outer.start, span.stop - outer.start)


def _pairs_of(block: Block, per_pair: Tensor) -> Tensor:
    row, key = block.corner
    return window_of(per_pair, slice(row, row + _length(block.rows)), slice(key, key + _length(block.keys)))


def _ranges_of(block: Block, ranges: Tensor) -> Tensor:
    """Returns the ranges of the block's rows, counted from its first key."""
    row, key = block.corner
    own = unexpanded(window_of(ranges, slice(row, row + _length(block.rows)), slice(None)))
    return (own.clamp(key, key + _length(block.keys)) - key).expand(-1, -1, -1, ranges.size(3))


def _buffers(keys: slice | None, *models: Tensor) -> list[Tensor]:
    return [] if keys is None else [each.new_empty(*each.shape[:2], _length(keys), each.size(3)) for each in models]


def _sink_gradient(sinks: Tensor, d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor) -> Tensor:
    """A sink is a key whose value is 0, so its score has the gradient P * (d_lse - delta)."""
    delta = (d_out.float() * out).masked_fill_(out == 0, 0).sum(-1)  # In the padding, d_out may hold anything.
    p = (sinks[:, None] - lse).exp().masked_fill_(lse.isneginf(), 0)
    return (p * (-delta if d_lse is None else d_lse - delta)).sum((0, 2))


class Ring:
    """All tensors are bhsd. `operands` has any of the sinks, ALiBi's slopes, the masks and the biases."""

    def __init__(self, peers: Peers, schedule: Schedule, numbers: dict[str, Any], band: dict[str, Any]) -> None:
        self.peers, self.numbers, self.band = peers, numbers, band
        self.steps, self.rows = schedule

    def _circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[Step, list[Tensor]]]:
        """Yields each step with its keys and values. The next ones travel while the caller works on these.

        They come straight from their owner, so a rank neither receives nor passes on keys that it cannot see.
        """
        own = self.steps[0].received
        current = [] if own is None else [k[:, :, own], v[:, :, own]]
        for step, following in zip(self.steps, self.steps[1:], strict=False):
            sent = [] if following.sent is None else [k[:, :, following.sent], v[:, :, following.sent]]
            arrival = self.peers.swap(sent, following.target, _buffers(following.received, k, v), following.source)
            yield step, current
            current.clear()  # The caller's name for the list would keep these beside the next two pairs.
            current = arrival()
        yield self.steps[-1], current

    def _keywords(self, block: Block, operands: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
        keywords = self.numbers | block.numbers | (self.band if block.is_masked else {})
        keywords |= {name: _pairs_of(block, operands[name]) for name in ("mask", "bias") if name in operands}
        if "key_ranges" in operands:
            keywords["key_ranges"] = _ranges_of(block, operands["key_ranges"])
        if "relative_bias" in operands:
            keywords["relative_bias"] = operands["relative_bias"]
        if (slopes := operands.get("alibi_slopes")) is not None:
            if slopes.ndim == 2 and slopes.size(0) > 1 and block.documents is not None:
                slopes = slopes[_uploaded({"documents": block.documents}, device)["documents"]]
            keywords["alibi_slopes"] = slopes
        return keywords | _uploaded(block.arrays, device)

    def _attend(self, block: Block, shards: list[Tensor], operands: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        keywords = self._keywords(block, operands, shards[0].device)
        if block.documents is None:
            q, k, v = shards
            return attention(q, k, v, return_lse=True, **keywords)
        out, lse = attention_varlen(*map(as_varlen, shards), return_lse=True, **keywords)
        return from_varlen(out), lse[None]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, operands: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        with self.peers.failing_together():
            self.peers.connect(q.device)
            # The running result is f32, so that the number of ranks adds no rounding. It begins with the sinks alone.
            total = torch.zeros_like(TENSORS.empty_out(q, v.size(3)), dtype=torch.float32)
            lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
            if "sinks" in operands:
                lse[:, :, self.rows] = operands["sinks"][:, None]
            for step, received in self._circulate(k, v):
                for block in step.blocks:
                    keys = _within(block.keys, step.received)
                    part, part_lse = self._attend(
                        block, [q[:, :, block.rows], *(each[:, :, keys] for each in received)], operands
                    )
                    rows, rows_lse = total[:, :, block.rows], lse[:, :, block.rows]
                    rows[:], rows_lse[:] = merge([rows, part.float()], [rows_lse, part_lse])
        return total.to(q.dtype), lse

    def _differentiate(
        self, block: Block, tensors: list[Tensor], lse: Tensor, d_lse: Tensor | None, keywords: dict[str, Any]
    ) -> Gradients[Tensor]:
        """`tensors` are the block's d_out, q, k, v and out."""
        lse, d_lse = lse[:, :, block.rows], None if d_lse is None else d_lse[:, :, block.rows]
        if block.documents is None:
            d_out, q, k, v, out = tensors
            return attention_backward(d_out, q, k, v, out, lse, d_lse=d_lse, **keywords)
        d_out, q, k, v, out = map(as_varlen, tensors)
        part = attention_varlen_backward(
            d_out, q, k, v, out, lse[0], d_lse=None if d_lse is None else d_lse[0], **keywords
        )
        return replace(part, dq=from_varlen(part.dq), dk=from_varlen(part.dk), dv=from_varlen(part.dv))

    def backward(
        self, cotangents: tuple[Tensor, Tensor | None], saved: dict[str, Tensor], bias_grad: bool
    ) -> dict[str, Tensor]:
        """Returns the gradients by their inputs' names. `saved` has the shards, out, lse and the operands.

        Each step's dk and dv go back to their owner during the next step, and the owner sums them in f32.
        """
        (d_out, d_lse), (q, k, v, out, lse) = cotangents, (saved[name] for name in ("q", "k", "v", "out", "lse"))
        extra: dict[str, Any] = {"bias_grad": True} if bias_grad else {}
        if torch.are_deterministic_algorithms_enabled():
            extra["deterministic"] = True
        with self.peers.failing_together():
            names = [name for name, _ in gradient_names(saved, bias_grad) if name != "sinks"]
            sums = {name: torch.zeros_like(saved[name], dtype=torch.float32) for name in names}
            returning: tuple[slice | None, Wait] = (None, list)
            for step, received in self._circulate(k, v):
                parts = []
                for block in step.blocks:
                    rows, keys = block.rows, _within(block.keys, step.received)
                    part = self._differentiate(
                        block,
                        [d_out[:, :, rows], q[:, :, rows], *(each[:, :, keys] for each in received), out[:, :, rows]],
                        lse,
                        d_lse,
                        self._keywords(block, saved, q.device) | extra,
                    )
                    sums["q"][:, :, rows].add_(part.dq)
                    if part.dbias is not None:
                        _pairs_of(block, sums["bias"]).add_(part.dbias)
                    if part.d_relative_bias is not None:
                        sums["relative_bias"].add_(part.d_relative_bias)
                    parts.append((keys, part.dk, part.dv))
                earlier, returning = returning, (step.sent, self._send_back(step, _summed(parts, received), k, v))
                _add_returned(sums, *earlier)
            _add_returned(sums, *returning)
        gradients = {name: total.to(saved[name].dtype) for name, total in sums.items()}
        if "sinks" in saved:
            gradients["sinks"] = _sink_gradient(saved["sinks"], d_out, d_lse, out, lse)
        return gradients

    def _send_back(self, step: Step, gradients: list[Tensor], k: Tensor, v: Tensor) -> Wait:
        if step.source == self.peers.rank:
            return lambda: gradients
        sent = [each.to(k.dtype) for each in gradients]
        return self.peers.swap(sent, step.source, _buffers(step.sent, k, v), step.target)


def _summed(parts: list[tuple[slice, Tensor, Tensor]], received: list[Tensor]) -> list[Tensor]:
    """Returns a step's dk and dv, from those of its blocks."""
    if len(parts) == 1:
        return list(parts[0][1:])
    sums = [each.new_zeros(each.shape, dtype=torch.float32) for each in received]
    for keys, *gradients in parts:
        for total, gradient in zip(sums, gradients, strict=True):
            total[:, :, keys].add_(gradient)
    return sums


def _add_returned(sums: dict[str, Tensor], keys: slice | None, arrival: Wait) -> None:
    returned = arrival()  # A rank that receives nothing still waits for what it has sent.
    if keys is not None:
        for name, gradient in zip("kv", returned, strict=True):
            sums[name][:, :, keys].add_(gradient)
