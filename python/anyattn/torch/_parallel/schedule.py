"""Plans a ring: the kernel calls of each step, and the keys that must travel for them. It needs no tensors."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn.torch._parallel.partition import Chunk, Integers, Order, partition


class Geometry(NamedTuple):
    """Holds all that decides which pairs are visible. The tuples have an element for each sequence or document."""

    ranks: int
    order: Order
    q_length: int  # This and the next are a shard's.
    kv_length: int
    cu_seqlens: tuple[int, ...] | None
    q_lengths: tuple[int, ...]
    kv_starts: tuple[int, ...]
    kv_lengths: tuple[int, ...]
    q_offsets: tuple[int, ...]
    left: int | None
    right: int | None  # Causality is a right window of 0.
    reads_positions: bool  # ALiBi, the masks and the biases do.


class Block(NamedTuple):
    """A block is one kernel call, on some rows of this rank's shard and some keys of another's."""

    rows: slice
    keys: slice
    numbers: dict[str, int]  # This and the next are keywords of the call.
    arrays: dict[str, Integers]
    corner: tuple[int, int] = (0, 0)  # Masks and a bias are read from this row and key of the whole sequence.
    documents: Integers | None = None  # A varlen call has only these.
    is_masked: bool = True  # Causality or the window hides some of its pairs.


class Step(NamedTuple):
    """In step t, rank r works on the keys of rank r - t, and rank r + t on those of rank r."""

    source: int
    target: int
    blocks: list[Block]
    received: slice | None  # The blocks use these keys of the source.
    sent: slice | None  # The target uses these keys of this rank.


class Schedule(NamedTuple):
    steps: list[Step]  # There is one for each rank, and the first works on this rank's own keys.
    rows: slice  # These rows of the shard lie in a sequence or a document.


def _shards(geometry: Geometry, length: int) -> list[list[Chunk]]:
    """Returns each rank's chunks. Without documents, every sequence of the batch is cut alike."""
    offsets = (0, length * geometry.ranks) if geometry.cu_seqlens is None else geometry.cu_seqlens
    shape = len(geometry.q_lengths)
    return [
        [Chunk(*(np.broadcast_to(field[1:-1], shape) for field in chunk)) for chunk in chunks]
        for chunks in partition(length, geometry.ranks, geometry.order, offsets)
    ]


def _joined(chunks: list[Chunk], begin: Integers, end: Integers) -> Chunk:
    """Clips a zigzag shard's two chunks, and makes them one by moving the late one up to the early one."""
    early, late = chunks
    first, last = (
        early.position + (bound - early.position).clip(0, early.size) + (bound - late.position).clip(0, late.size)
        for bound in (begin, end)
    )
    return early._replace(size=early.size + late.size).clipped(first, last)


def _span(chunk: Chunk) -> slice:
    return slice(int(chunk.row.min()), int((chunk.row + chunk.size).max()))


class _Planner:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.queries, self.keys = _shards(geometry, geometry.q_length), _shards(geometry, geometry.kv_length)
        self.q_lengths, self.kv_starts, self.kv_lengths, self.q_offsets = (
            np.array(each, np.int64)
            for each in (geometry.q_lengths, geometry.kv_starts, geometry.kv_lengths, geometry.q_offsets)
        )
        unlimited = 2**40  # No distance between 32-bit positions is as large.
        self.left, self.right = (
            unlimited if each is None else min(each, unlimited) for each in (geometry.left, geometry.right)
        )
        is_diagonal = geometry.right == 0 and geometry.q_length == geometry.kv_length and not self.q_offsets.any()
        # Where only the order of the tokens matters, and not their distance, a zigzag step needs just one call.
        self.joins = (
            geometry.order == "zigzag"
            and not geometry.reads_positions
            and geometry.left is None
            and (geometry.right is None or is_diagonal)
        )

    def _pairs(self, rank: int, source: int) -> Iterator[tuple[Chunk, Chunk]]:
        row_range, key_range = (np.zeros_like(self.q_lengths), self.q_lengths), (self.kv_starts, self.kv_lengths)
        rows = [chunk.clipped(*row_range) for chunk in self.queries[rank]]
        keys = [chunk.clipped(*key_range) for chunk in self.keys[source]]
        if self.joins:
            # A lower rank's early chunk precedes both of ours, and its late one follows both.
            # A higher rank's chunks lie between ours.
            is_causal = self.geometry.right is not None
            rows = rows[1:] if is_causal and source > rank else [_joined(self.queries[rank], *row_range)]
            keys = keys[:1] if is_causal and source < rank else [_joined(self.keys[source], *key_range)]
        return ((row_chunk, key_chunk) for row_chunk in rows for key_chunk in keys)

    def blocks(self, rank: int, source: int) -> list[Block]:
        """Returns calls that hold each visible pair of `rank`'s queries and `source`'s keys once."""
        found, offsets = [], self.q_offsets
        for all_rows, all_keys in self._pairs(rank, source):
            keys = all_keys.clipped(all_rows.position + offsets - self.left, all_rows.end + offsets + self.right)
            rows = all_rows.clipped(keys.position - offsets - self.right, keys.end - offsets + self.left)
            if (is_used := (rows.size > 0) & (keys.size > 0)).any():
                found.append(self._block(rows, keys, is_used))
        return found

    def _block(self, all_rows: Chunk, all_keys: Chunk, is_used: NDArray[np.bool_]) -> Block:
        rows, keys = (Chunk(*(field[is_used] for field in chunk)) for chunk in (all_rows, all_keys))
        offsets = rows.position + self.q_offsets[is_used] - keys.position
        is_masked = bool(((offsets + rows.size - 1 > self.left) | (keys.size - 1 - offsets > self.right)).any())
        if self.geometry.cu_seqlens is not None:
            return _varlen_block(rows, keys, offsets, np.flatnonzero(is_used))._replace(is_masked=is_masked)
        # Only the window hides the keys from a sequence's rows that lie before its chunk.
        is_masked |= bool(np.ptp(rows.row))
        return _dense_block(rows, keys, offsets, is_used)._replace(is_masked=is_masked)


def _varlen_block(rows: Chunk, keys: Chunk, offsets: Integers, documents: Integers) -> Block:
    """The lengths step over the tokens that lie between the chunks, so nothing is gathered."""
    row_span, key_span = _span(rows), _span(keys)
    row_bounds, key_bounds = np.append(rows.row, row_span.stop), np.append(keys.row, key_span.stop)
    arrays = {"cu_seqlens_q": row_bounds - row_span.start, "cu_seqlens_k": key_bounds - key_span.start}
    for name, values, default in (
        ("q_lengths", rows.size, np.diff(row_bounds)),
        ("kv_lengths", keys.size, np.diff(key_bounds)),
        ("q_offset", offsets, keys.size - rows.size),
    ):
        if (values != default).any():
            arrays[name] = values
    numbers = {"max_seqlen_q": int(rows.size.max()), "max_seqlen_k": int(keys.size.max())}
    return Block(row_span, key_span, numbers, arrays, documents=documents)


def _dense_block(rows: Chunk, keys: Chunk, offsets: Integers, is_used: NDArray[np.bool_]) -> Block:
    """All sequences begin at the block's first row and key, and the kernel hides what lies before their chunks."""
    row_span, key_span = _span(rows), _span(keys)
    row_starts, key_starts = rows.row - row_span.start, keys.row - key_span.start
    offsets = offsets - row_starts + key_starts
    arrays = {}
    for name, values, default, unused in (
        ("q_lengths", row_starts + rows.size, row_span.stop - row_span.start, 0),
        ("kv_lengths", key_starts + keys.size, key_span.stop - key_span.start, 0),
        ("kv_starts", key_starts, 0, 0),
        ("q_offset", offsets, offsets[0], offsets[0]),
    ):
        of_batch = np.full(is_used.shape, unused, np.int64)
        of_batch[is_used] = values
        if (of_batch != default).any():
            arrays[name] = of_batch
    numbers = {} if "q_offset" in arrays else {"q_offset": int(offsets[0])}
    corner = int(rows.position[0] - row_starts[0]), int(keys.position[0] - key_starts[0])
    return Block(row_span, key_span, numbers, arrays, corner=corner)


def _keys_of(blocks: list[Block]) -> slice | None:
    return slice(min(each.keys.start for each in blocks), max(each.keys.stop for each in blocks)) if blocks else None


@lru_cache(maxsize=32)  # A model's layers repeat a few geometries.
def schedule(geometry: Geometry, rank: int) -> Schedule:
    planner, steps = _Planner(geometry), []
    for distance in range(geometry.ranks):
        source, target = (rank - distance) % geometry.ranks, (rank + distance) % geometry.ranks
        blocks = planner.blocks(rank, source)
        steps.append(Step(source, target, blocks, _keys_of(blocks), _keys_of(planner.blocks(target, rank))))
    first, last = planner.queries[rank][0], planner.queries[rank][-1]
    return Schedule(steps, slice(int(first.row[0]), int(last.row[-1] + last.size[-1])) if first.row.size else slice(0))
