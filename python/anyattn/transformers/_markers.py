"""Reads from a model's inputs where its documents start."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from anyattn.torch._tensors import broadcasts
from anyattn.transformers._caches import given_cache
from anyattn.transformers._documents import Documents, Offsets, document_numbers, require

# These mark documents for other attention implementations. Once they have been read, they are left out.
MARKERS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


def has_masks(inputs: dict[str, Any]) -> bool:
    """Tells whether the caller has made the masks, or a model around this one has found the documents."""
    padding = inputs.get("attention_mask")
    return padding is not None and not (isinstance(padding, Tensor) and padding.ndim == 2)


def marked_documents(inputs: dict[str, Any]) -> Documents | None:
    """Returns the documents that the inputs mark, or None if they cannot mark any."""
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or tokens.size(1) < 2 or has_masks(inputs):
        return None
    batch, length = tokens.shape[:2]
    offsets, numbers, positions, padding = (
        inputs.get(name) for name in ("cu_seq_lens_q", "seq_idx", "position_ids", "attention_mask")
    )
    has_positions = isinstance(positions, Tensor) and _has_one_for_each_token(positions, batch, length)
    if offsets is None and numbers is None and not has_positions:
        return None
    cache = given_cache(inputs)
    cached = cache.get_seq_length() if cache is not None and hasattr(cache, "get_seq_length") else 0
    unknown = isinstance(cached, Tensor) and is_tracing(cached)  # A static cache keeps its length in a tensor.
    if (not unknown and cached > 0) or (padding is not None and (padding.size(0) != batch or padding.size(1) < length)):
        return None

    if offsets is not None:
        documents = _from_offsets(offsets, inputs.get("cu_seq_lens_k"), batch, length)
    elif has_positions and positions is not None:
        used = None if padding is None else padding[:, :length].to(positions.device, torch.bool)
        documents = Documents.from_positions(positions.expand(batch, -1), used)
    else:
        documents = Documents(torch.zeros(batch, length, dtype=torch.bool))
    if numbers is not None:
        documents = Documents(documents.starts.to(numbers.device) | Documents.from_numbers(numbers).starts)
    return Documents(documents.starts & (cached == 0)) if unknown else documents


def _has_one_for_each_token(positions: Tensor, batch: int, length: int) -> bool:
    if positions.ndim not in (1, 2) or positions.size(-1) != length:
        return False
    return positions.ndim == 1 or broadcasts(positions.size(0), batch)


def text_row_documents(inputs: dict[str, Any]) -> Documents | None:
    """Returns the documents that the caller may have meant by (4, B, L) ids, whose first row has text positions."""
    positions = inputs.get("position_ids")
    if not isinstance(positions, Tensor) or positions.ndim != 3 or positions.size(0) != 4:
        return None
    return marked_documents(inputs | {"position_ids": positions[0]})


def _from_offsets(q_offsets: Offsets, k_offsets: Offsets | None, batch: int, length: int) -> Documents:
    numbers = document_numbers(q_offsets, batch, length, "cu_seq_lens_q")
    if k_offsets is not None:
        of_keys = document_numbers(k_offsets, batch, length, "cu_seq_lens_k").to(numbers.device)
        require((of_keys == numbers).all(), "cu_seq_lens_k must equal cu_seq_lens_q while the cache is empty")
    return Documents.from_numbers(numbers)
