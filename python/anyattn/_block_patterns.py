"""Turns booleans into the entries and the shared patterns of a block mask, a bounded piece at a time.

The booleans are NumPy's or PyTorch's, and are sorted where they lie. Only the partial blocks come to the host.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

BLOCK = 64
HIDDEN, VISIBLE = -1, -2

# A piece has at most so many blocks. A GPU needs few and large launches, and a CPU pieces that stay in its caches.
HOST_PIECE, GPU_PIECE = 2**8, 2**13

Entries: TypeAlias = NDArray[np.int32]


def block_count(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK


def on_host(array: Any) -> NDArray[Any]:
    return array.numpy(force=True) if is_tensor(array) else np.asarray(array)


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def without_repeats(array: Any) -> Any:
    """Gives each broadcast axis a size of 1."""
    strides = array.strides if isinstance(array, np.ndarray) else array.stride()
    return array[(*(slice(None if stride else 1) for stride in strides), ...)]


class Patterns:
    """Numbers the distinct patterns in the order in which they are met."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def entries(self, blocks: Any) -> Entries:
        """Takes booleans whose last two axes are a block's, and returns an entry for each block."""
        flat = blocks.reshape(-1, BLOCK * BLOCK)
        is_full = flat.all(1)
        is_partial = flat.any(1) & ~is_full
        bits = np.packbits(on_host(flat[is_partial]), axis=1, bitorder="little")
        entries = np.where(on_host(is_full), np.int32(VISIBLE), np.int32(HIDDEN))
        entries[on_host(is_partial)] = [self._numbers.setdefault(each.tobytes(), len(self._numbers)) for each in bits]
        return entries.reshape(blocks.shape[:-2])

    def words(self) -> Entries | None:
        """Returns the operand block_patterns, or None if no block is partial."""
        words = np.frombuffer(b"".join(self._numbers), "<i4").astype(np.int32)
        return words.reshape(-1, BLOCK, 2) if self._numbers else None


def _pieces(grid: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Cuts a grid into boxes of at most so many cells."""
    cuts: list[list[slice]] = []
    for extent in reversed(grid):
        step = max(min(extent, most), 1)
        most //= step
        cuts.insert(0, [slice(begin, min(begin + step, extent)) for begin in range(0, extent, step)])
    return product(*cuts)


def _as_blocks(piece: Any) -> Any:
    """The last row and key repeat to fill their blocks. So a block at the edge can be full, and one row broadcasts."""
    batch, heads, rows, keys = piece.shape
    if rows % BLOCK:
        piece = piece[:, :, np.arange(block_count(rows) * BLOCK).clip(max=rows - 1)]
    if keys % BLOCK:
        piece = piece[:, :, :, np.arange(block_count(keys) * BLOCK).clip(max=keys - 1)]
    return piece.reshape(batch, heads, -1, BLOCK, block_count(keys), BLOCK).swapaxes(3, 4)


def encoded(
    shape: Sequence[int], piece_of: Callable[[tuple[slice, ...]], Any], is_on_host: bool
) -> tuple[Entries, Entries | None]:
    """Returns the entries and the patterns of a (B, H, Lq, Lk) mask, of which `piece_of` gives any four slices."""
    patterns, entries = Patterns(), np.empty((*shape[:2], *map(block_count, shape[2:])), np.int32)
    for box in _pieces(entries.shape, HOST_PIECE if is_on_host else GPU_PIECE):
        rows, keys = (slice(box[axis].start * BLOCK, min(box[axis].stop * BLOCK, shape[axis])) for axis in (2, 3))
        entries[box] = patterns.entries(_as_blocks(piece_of((*box[:2], rows, keys))))
    return entries, patterns.words()


def pattern_table(patterns: Any) -> NDArray[np.bool_]:
    """Returns each pattern's booleans on the host, and then those that VISIBLE and HIDDEN index."""
    words = np.empty((0, BLOCK, 2)) if patterns is None else on_host(patterns)
    words = np.concatenate([words, np.full((1, BLOCK, 2), -1), np.zeros((1, BLOCK, 2))]).astype("<i4", order="C")
    return np.unpackbits(words.view(np.uint8), axis=2, bitorder="little").view(np.bool_)
