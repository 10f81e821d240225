"""Describes the keys that each query sees in the terms of the kernels, and puts padding and static caches in them."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask
from transformers.utils.import_utils import is_tracing

from anyattn._block_mask import BlockMask
from anyattn.transformers._documents import Documents
from anyattn.transformers._patterns import Chunks


class Bounds(NamedTuple):
    """All of the fields apply."""

    window: tuple[int | None, int | None] = (None, None)
    q_offset: int | Tensor = 0
    visible: Tensor | None = None  # These booleans are (B, 1, 1 or Lq, Lk).
    kv_starts: Tensor | None = None
    kv_lengths: Tensor | None = None
    documents: Documents | None = None
    offsets: Tensor | None = None  # These are the cu_seqlens of the documents.
    ranges: Tensor | None = None  # Each query has one range of keys, as (B, 1, Lq, 2).
    blocks: BlockMask | None = None


def hides_keys(bounds: Bounds) -> bool:
    """Tells whether anything but the window and the documents hides a key."""
    hiding = (bounds.visible, bounds.kv_starts, bounds.kv_lengths, bounds.ranges, bounds.blocks)
    return any(each is not None for each in hiding)


def with_masks(bounds: Bounds, ranges: Tensor | None = None, blocks: BlockMask | None = None) -> Bounds:
    window, q_offset, visible, starts, lengths, *_ = bounds
    return Bounds(window, q_offset, visible, starts, lengths, ranges=ranges, blocks=blocks)


def with_padding(bounds: Bounds, padding: Tensor | None, kv_length: int, kv_offset: int) -> Bounds:
    """Hides the padding of a two-axis attention_mask. It waits for the device once, to learn what can be left out."""
    if padding is None:
        return Bounds(bounds.window, bounds.q_offset)
    used = padding.bool()
    ends = (used.flip(1).cumsum(1) > 0).sum(1)
    starts = (used.cumsum(1) == 0).sum(1).minimum(ends)
    holes = ends - starts != used.sum(1)
    starts, ends = ((each - kv_offset).clamp(0, kv_length).int() for each in (starts, ends))
    if is_tracing(used):  # A graph cannot branch on its data.
        has_holes = has_starts = has_ends = True
    else:
        has_holes, has_starts, has_ends = torch.stack([holes, starts > 0, ends < kv_length]).any(1).tolist()
    keys = prepare_padding_mask(used, kv_length, kv_offset) if has_holes else None
    visible = None if keys is None else keys[:, None, None, kv_offset : kv_offset + kv_length]
    return Bounds(bounds.window, bounds.q_offset, visible, starts if has_starts else None, ends if has_ends else None)


def in_static_cache(bounds: Bounds, shape: tuple[int, ...], device: torch.device) -> Bounds:
    """Ends the keys at the last query of a causal mask.

    The bounds of a decode step are then two tensors and no number, so one compiled graph serves every step.
    """
    batch, _, q_length, kv_length = shape
    zeros = torch.zeros(batch, dtype=torch.int32, device=device)
    lengths = (zeros + (bounds.q_offset + q_length)).clamp(0, kv_length)
    if bounds.kv_lengths is not None:
        lengths = lengths.minimum(bounds.kv_lengths)
    starts = zeros if bounds.kv_starts is None else bounds.kv_starts
    if q_length != 1:
        return Bounds(bounds.window, bounds.q_offset, bounds.visible, starts.minimum(lengths), lengths)
    if (left := bounds.window[0]) is not None:
        starts = starts.maximum(zeros + (bounds.q_offset - left))
    return Bounds((None, None), 0, bounds.visible, starts.minimum(lengths), lengths)


def in_chunks(bounds: Bounds, chunks: Chunks, positions: Tensor, kv_length: int, kv_offset: int) -> Bounds:
    """Takes the queries' positions. A decode step's chunk only moves its start, so that no other keys are read."""
    origins = chunks.origins[:, None]
    begins = (positions - origins) // chunks.size * chunks.size + (origins - kv_offset)
    ranges = torch.stack([begins, begins + chunks.size], -1).clamp(0, kv_length).int()
    if positions.size(0) != 1:
        return with_masks(bounds, ranges[:, None])
    starts, lengths = ranges[:, 0].unbind(1)
    starts = starts if bounds.kv_starts is None else starts.maximum(bounds.kv_starts)
    lengths = lengths if bounds.kv_lengths is None else lengths.minimum(bounds.kv_lengths)
    return Bounds(bounds.window, bounds.q_offset, bounds.visible, starts.minimum(lengths), lengths)


def with_documents(bounds: Bounds, documents: Documents, kv_length: int) -> Bounds:
    if not hides_keys(bounds) and documents.starts.size(1) == kv_length:
        return Bounds(bounds.window, documents=documents, offsets=documents.offsets())
    return with_masks(bounds, documents.ranges(kv_length), bounds.blocks)
