"""Says which tokens of the whole sequence each rank holds."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Order: TypeAlias = Literal["contiguous", "zigzag"]
Integers: TypeAlias = NDArray[np.int64]


class Chunk(NamedTuple):
    """A chunk is a run of consecutive tokens. Each field has an element for each sequence or document."""

    position: Integers  # The first token has this position in its sequence.
    row: Integers  # It lies in this row of the shard.
    size: Integers

    @property
    def end(self) -> Integers:
        return self.position + self.size

    def clipped(self, begin: Integers, end: Integers) -> "Chunk":
        """Keeps the positions from `begin` up to `end`."""
        first = begin.clip(self.position, self.end)
        return Chunk(first, self.row + first - self.position, end.clip(first, self.end) - first)


def require_order(order: object) -> None:
    if order not in ("contiguous", "zigzag"):
        raise ValueError(f"order is {order!r}, but must be 'contiguous' or 'zigzag'")


def require_offsets(offsets: Integers, total: int) -> None:
    """Applies the rules of a varlen batch's offsets."""
    if offsets.ndim != 1 or not offsets.size:
        raise ValueError(f"cu_seqlens has shape {offsets.shape}, but must be a list of at least one offset")
    if offsets[0] < 0 or (np.diff(offsets) < 0).any() or offsets[-1] > total:
        raise ValueError(f"cu_seqlens is {offsets}, but must not decrease, or leave the {total} tokens of all ranks")
    if offsets[0] > 0 and offsets.size > 1 and offsets.sum() == total:
        raise ValueError(
            f"cu_seqlens is {offsets}, which are lengths, but it must hold offsets, as in [0, ..., {total}]"
        )


def partition(length: int, ranks: int, order: Order, offsets: Sequence[int]) -> list[list[Chunk]]:
    """Returns the chunks of each rank, which holds `length` tokens of the documents that begin at `offsets`.

    The tokens before the first document and after the last are dealt out as two more, which come first and last.
    """
    bounds = np.array([0, *offsets, length * ranks], np.int64)
    begin, end, rank = bounds[:-1], bounds[1:], np.arange(ranks, dtype=np.int64)[:, None]
    if order == "contiguous":
        first, last = begin.clip(rank * length, (rank + 1) * length), end.clip(rank * length, (rank + 1) * length)
        fields = [(first - begin, first - rank * length, last - first)]
    else:
        # A rank gets as many of a document's tokens as dealing out the whole sequence one by one would give it.
        # So all shards are equally long, whatever the documents' lengths are.
        dealt = (bounds - rank + ranks - 1) // ranks
        row, count = dealt[:, :-1], np.diff(dealt)
        early, late = count // 2, count - count // 2
        fields = [(early.cumsum(0) - early, row, early), (end - begin - late.cumsum(0), row + early, late)]
    return [[Chunk(*(field[each] for field in chunk)) for chunk in fields] for each in range(ranks)]


def tokens_of(chunks: Sequence[Chunk], offsets: Sequence[int]) -> Integers:
    """Returns where each token of a rank's shard lies in the whole sequence."""
    starts = np.array([0, *offsets], np.int64)
    shifts = np.stack([starts + chunk.position - chunk.row for chunk in chunks], 1).ravel()
    sizes = np.stack([chunk.size for chunk in chunks], 1).ravel()
    tokens: Integers = np.arange(sizes.sum(), dtype=np.int64) + shifts.repeat(sizes)
    return tokens
