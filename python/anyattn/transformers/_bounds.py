"""Describes the keys that each query sees in the terms of the kernels, and puts padding and static caches in them."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask
from transformers.utils.import_utils import is_tracing

from anyattn.transformers._documents import Documents


class Bounds(NamedTuple):
    """All of the fields apply."""

    window: tuple[int | None, int | None] = (None, None)
    q_offset: int | Tensor = 0
    visible: Tensor | None = None  # These booleans are (B, 1, 1 or Lq, Lk).
    kv_starts: Tensor | None = None
    kv_lengths: Tensor | None = None
    documents: Documents | None = None
    offsets: Tensor | None = None  # These are the cu_seqlens of the documents.


def hides_keys(bounds: Bounds) -> bool:
    """Tells whether anything but the window and the documents hides a key."""
    return bounds.visible is not None or bounds.kv_starts is not None or bounds.kv_lengths is not None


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


def with_documents(bounds: Bounds, documents: Documents, kv_length: int) -> Bounds:
    if not hides_keys(bounds) and documents.starts.size(1) == kv_length:
        return Bounds(bounds.window, documents=documents, offsets=documents.offsets())
    same = documents.mask(kv_length)  # A varlen call takes no mask.
    visible = same if bounds.visible is None else same & bounds.visible
    return Bounds(bounds.window, bounds.q_offset, visible, bounds.kv_starts, bounds.kv_lengths)
