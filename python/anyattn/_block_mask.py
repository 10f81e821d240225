"""Defines BlockMask, which states any mask at the size of its distinct partial blocks."""

import math
import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import anyattn
from anyattn._block_patterns import BLOCK, HIDDEN, VISIBLE, encoded, is_tensor, on_host, pattern_table, without_repeats

Extents: TypeAlias = tuple[int | None, ...]

_AXES = ("sequences", "heads", "queries", "keys")
_PICTURE_CELLS = 16  # A picture has at most so many cells along each side.


@dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """Says of each block of 64 queries and 64 keys that it is hidden, is visible, or has a pattern of bits.

    Make one with `from_dense` or `from_flex`, and give it to attention as `block_mask`.

    Attributes:
        blocks: These int32 have four axes, and hold -1 for hidden, -2 for visible, or the number of a pattern.
        patterns: These int32 are (P, 64, 2), or None. Bit j % 32 of [n, i, j // 32] shows key j to row i.
        extents: A call must have these B, H, Lq and Lk. None stands for an axis along which the mask broadcasts.
    """

    blocks: Any
    patterns: Any
    extents: Extents

    @staticmethod
    def from_dense(mask: Any) -> "BlockMask":
        """Takes NumPy's or PyTorch's booleans that broadcast to (B, H, Lq, Lk). The result lies where they do."""
        if not (isinstance(mask, np.ndarray) or is_tensor(mask)):
            raise TypeError(f"mask is a {type(mask).__name__}, but must be an array of NumPy or PyTorch")
        if "bool" not in str(mask.dtype):
            raise TypeError(f"mask has dtype {mask.dtype}, but must hold booleans")
        if mask.ndim > 4:
            raise ValueError(f"mask has shape {tuple(mask.shape)}, but must broadcast to (B, H, Lq, Lk)")
        mask = mask[(None,) * (4 - mask.ndim) + (...,)]
        extents = tuple(None if size == 1 else size for size in mask.shape)
        mask = without_repeats(mask)
        if is_tensor(mask):
            return anyattn.torch._block_masks.from_tensor(mask, extents)
        return BlockMask(*encoded(mask.shape, mask.__getitem__, True), extents)

    @staticmethod
    def from_flex(block_mask: Any) -> "BlockMask":
        """Takes FlexAttention's BlockMask, and runs its mask_mod on the partial blocks only."""
        if not is_flex(block_mask):
            raise TypeError(f"block_mask is a {type(block_mask).__name__}, but must be FlexAttention's BlockMask")
        return anyattn.torch._flex.converted(block_mask)

    @property
    def shape(self) -> tuple[int, ...]:
        """Gives the extents, with 1 where the mask broadcasts."""
        return tuple(1 if extent is None else extent for extent in self.extents)

    @property
    def device(self) -> Any:
        return getattr(self.blocks, "device", "cpu")

    @property
    def nbytes(self) -> int:
        return int(self.blocks.nbytes + (0 if self.patterns is None else self.patterns.nbytes))

    @property
    def density(self) -> float:
        """Gives the fraction of the pairs that are visible."""
        entries, table = on_host(self.blocks), pattern_table(self.patterns)
        rows, keys = (min(self.shape[axis], entries.shape[axis] * BLOCK) for axis in (2, 3))
        visible = sum(
            int(table[:, :height, :width].sum((1, 2))[entries[:, :, down, across]].sum())
            for down, height in _whole_and_last(rows)
            for across, width in _whole_and_last(keys)
        )
        return visible / max(math.prod(entries.shape[:2]) * rows * keys, 1)

    def to(self, device: Any) -> "BlockMask":
        """Returns the mask as PyTorch's tensors on that device."""
        return anyattn.torch._block_masks.moved(self, device)

    def to_dense(self) -> Any:
        """Returns the booleans, of `shape`."""
        if is_tensor(self.blocks):
            rows, keys = self.shape[2:]
            dense = anyattn.torch._block_masks.visible_pairs(self.blocks, self.patterns, (0, rows), (0, keys))
            return dense.expand(self.shape)
        batch, heads, down, across = self.blocks.shape
        blocks = pattern_table(self.patterns)[self.blocks].swapaxes(3, 4)
        dense = blocks.reshape(batch, heads, down * BLOCK, across * BLOCK)[:, :, : self.shape[2], : self.shape[3]]
        sizes = zip(self.blocks.shape[2:], self.shape[2:], strict=True)
        down, across = (slice(1 if count * BLOCK < length else None) for count, length in sizes)
        return np.broadcast_to(dense[:, :, down, across], self.shape)

    def __repr__(self) -> str:
        count = 0 if self.patterns is None else len(self.patterns)
        return f"BlockMask(shape={self.shape}, patterns={count}, device={self.device})"

    def __str__(self) -> str:
        """Draws all sequences and heads over each other, with # for visible, + for partly visible and . for hidden."""
        return "\n".join([f"{self!r}, {self.density:.1%} visible", *_picture(on_host(self.blocks))])


def _whole_and_last(length: int) -> tuple[tuple[slice, int], ...]:
    """Returns the whole blocks along an axis and then any last one, each with the length that a block has."""
    whole, rest = divmod(length, BLOCK)
    return (slice(whole), BLOCK), (slice(whole, None), rest)


def _picture(entries: NDArray[np.int32]) -> list[str]:
    def sign(cell: NDArray[np.int32]) -> str:
        if (cell == HIDDEN).all():
            return "."
        return "#" if (cell == VISIBLE).all() else "+"

    def cut(part: NDArray[np.int32], axis: int) -> list[NDArray[np.int32]]:
        return np.array_split(part, min(part.shape[axis], _PICTURE_CELLS), axis)

    return [" ".join(map(sign, cut(line, 3))) for line in cut(entries, 2)] if entries.size else []


def is_flex(value: object) -> bool:
    module = sys.modules.get("torch.nn.attention.flex_attention")
    return module is not None and isinstance(value, module.BlockMask)


def for_call(given: object, shape: tuple[int, ...] | None) -> BlockMask:
    """Takes the keyword block_mask, and the call's B, H, Lq and Lk. Without those, the library will refuse the call."""
    if isinstance(given, BlockMask):
        mask = given
    elif is_flex(given):
        mask = anyattn.torch._flex.for_call(given, shape)
    else:
        raise TypeError(
            f"block_mask is a {type(given).__name__}, but must be anyattn's or FlexAttention's BlockMask; "
            "BlockMask.from_dense makes one from booleans"
        )
    for what, extent, size in zip(_AXES, mask.extents, shape or (), strict=False):
        if extent is not None and extent != size:
            is_read = extent == 1 and what in _AXES[:2]
            cause = "; it cannot broadcast, since its mask_mod reads that index" if is_read else ""
            raise ValueError(f"block_mask is made for {extent} {what}, but the call has {size}{cause}")
    return mask
