"""Recognises the functions from which transformers composes its masks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

# The compiler of PyTorch 2.11 cannot read a closure's cells, and the releases between have not been tried.
COMPILER_READS_CLOSURES = torch.__version__ >= "2.16"


class Chunks(NamedTuple):
    size: int
    origins: Tensor  # Each of the B rows counts its chunks from here, where its left padding ends.


class Pattern(NamedTuple):
    """A query sees the keys of its own document and chunk that lie within a window around its position."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # These (B, L) numbers never decrease along a row.
    renumbered: bool = False  # If it is set, the window compares position ids, not indices.
    chunks: Chunks | None = None


def recognised(function: Callable[..., Any]) -> Pattern | None:
    """Returns the function's pattern, or None if only evaluating the function can tell what it hides."""
    pattern = _read(function)
    # Position ids count up within a document, so only there do they differ as indices do.
    return None if pattern is None or (pattern.renumbered and pattern.documents is None) else pattern


def _read(function: Any) -> Pattern | None:
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return None
    if len(function.__code__.co_freevars) == 0:
        reader, cells = _READERS.get(function.__name__), []
    elif torch.compiler.is_compiling() and not COMPILER_READS_CLOSURES:
        return None
    else:
        reader = _READERS.get(function.__qualname__.partition(".")[0])
        cells = [cell.cell_contents for cell in function.__closure__]
    return None if reader is None else reader(*cells)


def _intersection(functions: tuple[Callable[..., Any], ...]) -> Pattern | None:
    result = Pattern()
    for function in functions:
        part = _read(function)
        if part is None or (part.documents is not None and result.documents is not None):
            return None
        if part.chunks is not None and result.chunks is not None:
            return None
        documents = result.documents if part.documents is None else part.documents
        left, right = _nearer(result.left, part.left), _nearer(result.right, part.right)
        chunks = result.chunks if part.chunks is None else part.chunks
        result = Pattern(left, right, documents, result.renumbered or part.renumbered, chunks)
    return result


def _nearer(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


def _renumbered(function: Callable[..., Any], _position_ids: Tensor) -> Pattern | None:
    inner = _read(function)
    if inner is None or inner.documents is not None or inner.chunks is not None:
        return None
    return Pattern(inner.left, inner.right, renumbered=True)


# The key is the name of the function, or of the one that made it. A reader is given what the function has captured.
_READERS: dict[str, Callable[..., Pattern | None]] = {
    "causal_mask_function": lambda: Pattern(right=0),
    "bidirectional_mask_function": Pattern,
    "sliding_window_overlay": lambda size: Pattern(left=size - 1) if size > 0 else None,  # It counts the query.
    "sliding_window_bidirectional_overlay": lambda reach: Pattern(reach, reach) if reach >= 0 else None,
    "chunked_overlay": lambda size, left_padding: Pattern(chunks=Chunks(size, left_padding)),
    "packed_sequence_mask_function": lambda documents: Pattern(documents=documents),
    "remap_positions_for_packed_sequence": _renumbered,
    "and_masks": _intersection,
}
