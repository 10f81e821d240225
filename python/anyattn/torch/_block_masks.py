"""Converts between booleans and block masks that are made of tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from anyattn._block_mask import BlockMask, Extents
from anyattn._block_patterns import BLOCK, HIDDEN, VISIBLE, block_count, encoded
from anyattn.torch._operators import PLAIN_TYPES, is_transforming

_WORD = 32
_TRACERS = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)

torch.export.register_dataclass(BlockMask, serialized_type_name="anyattn.BlockMask")
torch.serialization.add_safe_globals([BlockMask])


def is_tracing() -> bool:
    """Tells whether a graph is being made, which would keep as a constant whatever the host read."""
    return torch.compiler.is_compiling() or any(torch._C._get_dispatch_mode(key) is not None for key in _TRACERS)


def is_readable(tensor: Tensor) -> bool:
    """Tells whether it holds values of its own, unlike a meta tensor, a fake one, or one that torch.func has made."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) in PLAIN_TYPES and not tensor.is_meta and not is_wrapped


def moved(mask: BlockMask, device: torch.device | str) -> BlockMask:
    patterns = None if mask.patterns is None else torch.as_tensor(mask.patterns, device=device)
    return BlockMask(torch.as_tensor(mask.blocks, device=device), patterns, mask.extents)


def from_pieces(
    shape: Sequence[int], piece_of: Callable[[tuple[slice, ...]], Tensor], device: torch.device, extents: Extents
) -> BlockMask:
    """Takes a function that gives any four slices of a mask of this shape. It waits for the device."""
    entries, patterns = encoded(shape, piece_of, device.type == "cpu")
    return moved(BlockMask(entries, patterns, extents), device)


def from_tensor(mask: Tensor, extents: Extents) -> BlockMask:
    if is_tracing() or is_transforming() or not is_readable(mask):
        return unshared(mask, extents)
    return from_pieces(mask.shape, mask.__getitem__, mask.device, extents)


def unshared(mask: Tensor, extents: Extents) -> BlockMask:
    """Gives each block a pattern of its own, since the shapes in a graph cannot depend on its data."""
    batch, heads, rows, keys = mask.shape
    down, across = block_count(rows), block_count(keys)
    mask = mask.expand(batch, heads, BLOCK if rows == 1 else rows, BLOCK if keys == 1 else keys)
    padded = pad(mask, (0, across * BLOCK - mask.size(3), 0, down * BLOCK - mask.size(2)))
    bits = padded.reshape(batch, heads, down, BLOCK, across, 2, _WORD).transpose(3, 4).int()
    words = (bits << torch.arange(_WORD, dtype=torch.int32, device=mask.device)).sum(-1, dtype=torch.int32)
    flat = words.reshape(-1, 2 * BLOCK)
    entries = torch.arange(flat.size(0), dtype=torch.int32, device=mask.device)
    entries = entries.masked_fill((flat == 0).all(1), HIDDEN).masked_fill((flat == -1).all(1), VISIBLE)
    return BlockMask(entries.view(batch, heads, down, across), flat.view(-1, BLOCK, 2), extents)


def visible_pairs(blocks: Tensor, patterns: Tensor | None, rows: tuple[int, int], keys: tuple[int, int]) -> Tensor:
    """Returns the booleans of the rows and the keys within these ends. `blocks` has four axes."""
    for axis, (begin, end) in ((2, rows), (3, keys)):
        places = torch.arange(begin // BLOCK, block_count(end), device=blocks.device)
        blocks = blocks.index_select(axis, places.clamp(max=blocks.size(axis) - 1))
    batch, heads, down, across = blocks.shape
    entries = blocks[..., None, None]
    words = -(entries == VISIBLE).int().expand(-1, -1, -1, -1, BLOCK, 2)
    if patterns is not None:
        words = words.where(entries < 0, patterns[blocks.clamp(0, patterns.size(0) - 1)])
    shifts = torch.arange(8, dtype=torch.uint8, device=blocks.device)
    octets = (words.transpose(3, 4).unsqueeze(-1) >> shifts[:4] * 8).to(torch.uint8)
    bits = ((octets.unsqueeze(-1) >> shifts) & 1).bool().reshape(batch, heads, down * BLOCK, across * BLOCK)
    return bits.narrow(2, rows[0] % BLOCK, rows[1] - rows[0]).narrow(3, keys[0] % BLOCK, keys[1] - keys[0])
