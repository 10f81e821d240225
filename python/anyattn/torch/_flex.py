"""Converts FlexAttention's BlockMask, whose blocks may have any size, and remembers the result while it holds."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from anyattn import _block_patterns
from anyattn._block_mask import BlockMask
from anyattn._block_patterns import BLOCK, HIDDEN, VISIBLE, Patterns
from anyattn.torch._block_masks import is_tracing, moved, unshared
from anyattn.torch._mask_mods import Recording, UnreadableError
from anyattn.torch._tensors import unexpanded

_EMPTY, _PARTIAL, _FULL = range(3)

_remembered: WeakKeyDictionary[Any, tuple[Recording, BlockMask]] = WeakKeyDictionary()


def _evaluated(mask_mod: Callable[..., Tensor], shape: tuple[int, ...], device: torch.device) -> Tensor:
    """FlexAttention's module is slow to import, and a program that has one of its masks has done so."""
    return sys.modules["torch.nn.attention.flex_attention"].create_mask(mask_mod, *shape, device=device).bool()  # type: ignore[no-any-return]


def _states(flex: Any) -> Tensor:
    """Returns the state of each of its blocks, with four axes."""
    rows, keys = (-(-length // size) for length, size in zip(flex.seq_lengths, flex.BLOCK_SIZE, strict=True))
    if flex.kv_indices.ndim > 4 or flex.kv_indices.size(-2) < rows:
        raise ValueError(
            f"block_mask has kv_indices of shape {tuple(flex.kv_indices.shape)}, but needs (B, H, {rows}, any)"
        )
    states = flex.kv_indices.new_zeros((*flex.kv_indices.shape[:-1], keys + 1), dtype=torch.int8)
    lists = ((flex.kv_num_blocks, flex.kv_indices, _PARTIAL), (flex.full_kv_num_blocks, flex.full_kv_indices, _FULL))
    for counts, indices, state in lists:
        if counts is not None:
            is_listed = torch.arange(indices.size(-1), device=indices.device) < counts.unsqueeze(-1)
            states = states.scatter(-1, indices.long().where(is_listed & (indices >= 0), keys).clamp(max=keys), state)
    return states[(None,) * (4 - states.ndim)][:, :, :rows, :keys]  # type: ignore[no-any-return]


def _reduced(states: NDArray[Any], flex: Any, reduce: np.ufunc) -> NDArray[Any]:
    """Reduces the states of the blocks that each of ours overlaps."""
    for axis, length, size in zip((2, 3), flex.seq_lengths, flex.BLOCK_SIZE, strict=True):
        begins = np.arange(0, length, BLOCK)
        first, last = begins // size, (np.minimum(begins + BLOCK, length) - 1) // size
        result = states.take(first, axis)
        for step in range(1, (last - first).max(initial=0) + 1):
            result = reduce(result, states.take(np.minimum(first + step, last), axis))
        states = result
    return states


def _booleans(flex: Any, states: Tensor, places: Tensor) -> Tensor:
    """Returns (N, 64, 64) for the N blocks with these four indices. The last row and key repeat to fill theirs."""
    batch, head, down, across = places
    within = torch.arange(BLOCK, device=places.device)
    rows = (down[:, None] * BLOCK + within).clamp(max=flex.seq_lengths[0] - 1)
    keys = (across[:, None] * BLOCK + within).clamp(max=flex.seq_lengths[1] - 1)

    def of_block(block: Tensor, _head: Tensor, row: Tensor, key: Tensor) -> Any:
        return flex.mask_mod(batch[block], head[block], rows[block, row], keys[block, key])

    visible = _evaluated(of_block, (len(batch), 1, BLOCK, BLOCK), places.device)[:, 0]
    height, width = flex.BLOCK_SIZE
    if height % BLOCK == 0 and width % BLOCK == 0:
        return visible
    of_pairs = states[batch[:, None, None], head[:, None, None], rows[:, :, None] // height, keys[:, None] // width]
    return torch.where(of_pairs == _PARTIAL, visible, of_pairs == _FULL)


def _recording(flex: Any) -> Recording:
    lists = (flex.kv_num_blocks, flex.kv_indices, flex.full_kv_num_blocks, flex.full_kv_indices)
    return Recording(flex.mask_mod, flex.kv_indices.device, (*lists, flex.seq_lengths, flex.BLOCK_SIZE))


def _converted(flex: Any, recording: Recording) -> BlockMask:
    states, patterns = _states(flex), Patterns()
    least, most = (_reduced(states.numpy(force=True), flex, reduce) for reduce in (np.minimum, np.maximum))
    entries = np.where(least == _FULL, np.int32(VISIBLE), np.int32(HIDDEN))
    places = np.argwhere((least != _FULL) & (most != _EMPTY)).T
    step = _block_patterns.HOST_PIECE if states.is_cpu else _block_patterns.GPU_PIECE
    for begin in range(0, places.shape[1], step):
        some = places[:, begin : begin + step]
        entries[tuple(some)] = patterns.entries(_booleans(flex, states, torch.tensor(some, device=states.device)))
    # FlexAttention would call mask_mod for each sequence and head, so one that tells them apart cannot broadcast.
    batch, heads = (size if size != 1 or recording.reads(axis) else None for axis, size in enumerate(states.shape[:2]))
    return moved(BlockMask(entries, patterns.words(), (batch, heads, *flex.seq_lengths)), states.device)


def _in_graph(flex: Any, shape: tuple[int, ...] | None) -> BlockMask:
    """A graph can neither remember a result nor choose blocks by its data, so it evaluates every pair."""
    states, device = _states(flex), flex.kv_indices.device
    batch, heads = (size if size != 1 or shape is None else shape[axis] for axis, size in enumerate(states.shape[:2]))
    for axis, length, size in zip((2, 3), flex.seq_lengths, flex.BLOCK_SIZE, strict=True):
        states = states.index_select(axis, torch.arange(length, device=device) // size)
    visible = unexpanded(_evaluated(flex.mask_mod, (batch, heads, *flex.seq_lengths), device))
    extents = (None if batch == 1 else batch, None if heads == 1 else heads, *flex.seq_lengths)
    return unshared(torch.where(states == _PARTIAL, visible, states == _FULL), extents)


def converted(flex: Any) -> BlockMask:
    if not is_tracing():
        with suppress(UnreadableError), temporarily_clear_interpreter_stack():
            return _converted(flex, _recording(flex))
    return _in_graph(flex, None)


def _up_to_date(flex: Any) -> BlockMask:
    """Converts it again only if its lists, its mask_mod or anything that that reads has changed."""
    recording, known = _recording(flex), _remembered.get(flex)
    if known is None or known[0].steps != recording.steps:
        with torch.inference_mode(False):  # A later call may have to save the result for backward.
            known = _remembered[flex] = recording, _converted(flex, recording)
    return known[1]


def for_call(flex: Any, shape: tuple[int, ...] | None) -> BlockMask:
    if not is_tracing():
        # Selective checkpointing counts operations, and needs the same ones in a call that finds the mask converted.
        with suppress(UnreadableError), temporarily_clear_interpreter_stack(), _disable_current_modes():
            return _up_to_date(flex)
    return _in_graph(flex, shape)
