"""Cuts a call into blocks of rows, each with all the keys that the band lets its rows see, and no others."""

from collections.abc import Iterator
from itertools import groupby, pairwise, product
from typing import NamedTuple

from torch import Tensor

from anyattn._operands import Operands
from anyattn._options import Options


class Budget(NamedTuple):
    head_scores: int  # A block has at most so many scores of one head,
    scores: int  # and so many in all.
    banded_rows: int  # Under causality or a window it has at most so many rows, since it also computes hidden corners.


# A GPU needs few and large launches, and a CPU needs blocks that stay in its caches.
GPU_BUDGET = Budget(head_scores=2**23, scores=2**27, banded_rows=1024)
CPU_BUDGET = Budget(head_scores=2**19, scores=2**19, banded_rows=128)

# Fewer rows would not repay reading their keys, so this overrides the budget.
FEWEST_ROWS = 64

# An operand that broadcasts gets axes at these places to align with the scores. A block then cuts so many of the four.
_BROADCAST = {
    **dict.fromkeys(("mask", "bias"), ((), 4)),
    **dict.fromkeys(("alibi_slopes", "sinks"), ((-1, -1), 2)),
    "key_ranges": ((), 3),
    "block_mask": ((), 2),
    "relative_bias": ((-2,), 2),
}


class Band(NamedTuple):
    """Describes one sequence, as src/rules/sequence.h does for the kernels."""

    first_row: int  # This and the next say where it begins in a varlen tensor.
    first_key: int
    owned_rows: int
    rows: int  # It uses so many of those that it owns.
    keys: range
    q_offset: int
    left: int  # Without a window, this and the next reach past every key.
    right: int

    def seeing_rows(self) -> range:
        begin = min(max(self.keys.start - self.right - self.q_offset, 0), self.rows)
        end = min(self.keys.stop + self.left - self.q_offset, self.rows) if self.keys else begin
        return range(begin, max(begin, end))

    def keys_of(self, rows: range) -> range:
        begin = max(rows.start + self.q_offset - self.left, self.keys.start)
        return range(begin, min(rows.stop + self.q_offset + self.right, self.keys.stop))


class Block(NamedTuple):
    """Its sequences have the same band. Rows and keys count from a sequence's start."""

    band: Band
    layout: str
    sequences: range
    heads: range
    kv_heads: range
    rows: range
    keys: range
    key_terms: int = 0  # Unless it is 0, _products.py may multiply by k, v and their tangents.

    def part(self, name: str, tensor: Tensor) -> Tensor:
        """Returns a bhsd view of the block's part of a tensor that is shaped as the operand with this name."""
        if name in _BROADCAST:
            added, cut = _BROADCAST[name]
            view = tensor
            for axis in added:
                view = view.unsqueeze(axis)
            while view.ndim < 4:
                view = view.unsqueeze(0)
            for axis, span in enumerate((self.sequences, self.heads, self.rows, self.keys)[:cut]):
                if view.size(axis) != 1:
                    view = _narrowed(view, axis, span, self.band.first_row if axis == 2 else 0)
            return view
        if name == "lse":
            view = tensor.unsqueeze(-1)
        else:
            view = tensor.transpose(-3, -2) if tensor.ndim == 3 or self.layout == "bshd" else tensor
        view = view.unsqueeze(0) if view.ndim == 3 else _narrowed(view, 0, self.sequences)
        if name in ("k", "v"):
            return _narrowed(_narrowed(view, 1, self.kv_heads), 2, self.keys, self.band.first_key)
        return _narrowed(_narrowed(view, 1, self.heads), 2, self.rows, self.band.first_row)


def _narrowed(tensor: Tensor, axis: int, span: range, origin: int = 0) -> Tensor:
    return tensor.narrow(axis, origin + span.start, len(span))


def _heads_and_length(tensor: Tensor, layout: str) -> tuple[int, int]:
    axes = (-2, -3) if tensor.ndim == 3 or layout == "bshd" else (-3, -2)
    return int(tensor.size(axes[0])), int(tensor.size(axes[1]))


def _spans(inputs: Operands, name: str, batch: int, length: int) -> list[range]:
    """Returns the rows that each sequence owns. Forward has refused bad offsets only if they were on the host."""
    if name not in inputs:
        return [range(length)] * batch
    offsets = inputs[name].tolist()
    if any(begin > end for begin, end in pairwise([0, *offsets, length])):
        raise ValueError(f"{name} must rise from 0 or more to at most {length}")
    return [range(begin, end) for begin, end in pairwise(offsets)]


def _counts(inputs: Operands, name: str, defaults: list[int], limits: list[int]) -> list[int]:
    counts: list[int] = inputs[name].expand(len(defaults)).tolist() if name in inputs else defaults
    for index, (count, limit) in enumerate(zip(counts, limits, strict=True)):
        if not 0 <= count <= limit:
            raise ValueError(f"{name}[{index}] is {count}, but must be from 0 to {limit}")
    return counts


def _bands(inputs: Operands, options: Options) -> Iterator[Band]:
    """Reads the lengths and offsets on the host, and so waits for a GPU that holds them."""
    batch = inputs["cu_seqlens_q"].numel() - 1 if "cu_seqlens_q" in inputs else inputs["q"].size(0)
    q_spans = _spans(inputs, "cu_seqlens_q", batch, _heads_and_length(inputs["q"], options.layout)[1])
    k_spans = _spans(inputs, "cu_seqlens_k", batch, _heads_and_length(inputs["k"], options.layout)[1])
    q_room, k_room = [len(span) for span in q_spans], [len(span) for span in k_spans]
    q_lengths, kv_lengths = _counts(inputs, "q_lengths", q_room, q_room), _counts(inputs, "kv_lengths", k_room, k_room)
    kv_starts = _counts(inputs, "kv_starts", [0] * batch, kv_lengths)
    q_offsets = inputs["q_offsets"].expand(batch).tolist() if "q_offsets" in inputs else [options.q_offset] * batch
    unlimited = 2**33
    left = unlimited if options.window_left is None else int(options.window_left)
    right = 0 if options.causal else unlimited if options.window_right is None else int(options.window_right)
    for owned, keys, m, n, start, given in zip(
        q_spans, k_spans, q_lengths, kv_lengths, kv_starts, q_offsets, strict=True
    ):
        q_offset = n - m if given is None else int(given)
        yield Band(owned.start, keys.start, len(owned), m, range(start, n), q_offset, left, right)


def _pieces(span: range, most: int) -> list[range]:
    return [span[begin : begin + most] for begin in range(0, len(span), most)]


def _row_blocks(band: Band, budget: Budget, group: int, has_sinks: bool) -> Iterator[tuple[range, range]]:
    """Gives each block's rows and keys. Rows that see no key matter only with sinks, which are then their lse."""
    seeing = band.seeing_rows()
    if seeing:
        most_rows, keys = len(seeing), len(band.keys_of(seeing))
        if min(len(band.keys_of(seeing[:1])), len(band.keys_of(seeing[-1:]))) < keys:
            most_rows = min(most_rows, budget.banded_rows)
            keys = min(keys, most_rows + band.left + band.right)
        affordable = max(min(budget.head_scores, budget.scores // group) // keys, FEWEST_ROWS // group, 1)
        # The last rows come first. Under causality they have the most keys, so later blocks fit the memory they free.
        for rows in reversed(_pieces(seeing, min(most_rows, affordable))):
            yield rows, band.keys_of(rows)
    if has_sinks:
        yield from ((rows, range(0)) for rows in (range(seeing.start), range(seeing.stop, band.owned_rows)) if rows)


def blocks(inputs: Operands, options: Options) -> Iterator[Block]:
    heads, kv_heads = (_heads_and_length(inputs[name], options.layout)[0] for name in ("q", "k"))
    if not heads:
        return
    group, budget = heads // kv_heads, CPU_BUDGET if inputs["q"].is_cpu else GPU_BUDGET
    sequences = range(0)
    for band, alike in groupby(_bands(inputs, options)):
        sequences = range(sequences.stop, sequences.stop + len(list(alike)))
        for rows, keys in _row_blocks(band, budget, group, "sinks" in inputs):
            # Over few keys, the rows of q are larger than their scores.
            groups = max(budget.scores // (group * len(rows) * max(len(keys), int(inputs["q"].size(-1)))), 1)
            for batch, some in product(
                _pieces(sequences, max(groups // kv_heads, 1)), _pieces(range(kv_heads), groups)
            ):
                yield Block(band, options.layout, batch, range(some.start * group, some.stop * group), some, rows, keys)
