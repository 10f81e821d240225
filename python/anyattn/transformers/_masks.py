"""Makes the mask that a model shares among its layers, in place of a tensor of every query and key."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, create_causal_mask

from anyattn._block_mask import BlockMask
from anyattn.torch._block_masks import visible_pairs
from anyattn.transformers._bounds import (
    Bounds,
    hides_keys,
    in_chunks,
    in_static_cache,
    with_documents,
    with_padding,
)
from anyattn.transformers._documents import Documents, PackedPadding
from anyattn.transformers._overlays import evaluated
from anyattn.transformers._patterns import Pattern, recognised
from anyattn.transformers._stand_in import StandIn
from anyattn.transformers._version import RELEASE

# This says, by a config's class, whether its model supports "sdpa", and so understands boolean masks and `is_causal`.
HAS_SDPA: dict[type, bool] = {}

# In older releases only a static cache forbids skipping a causal mask, and does so for its prompt too.
_MODELS_FORBID_SKIPPING = "allow_is_causal_skip" in inspect.signature(create_causal_mask).parameters

# These add their compressed keys to a mask only if it is a Tensor.
_NEED_TENSORS = ("deepseek_v4",) if RELEASE < (5, 26) else ()


class Mask(StandIn):
    """Stands for the (B, 1, Lq, Lk) tensor that "sdpa" would get, or in a float dtype that of eager attention."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, bounds: Bounds, padding: Tensor | None
    ) -> None:
        super().__init__(shape, dtype, device)
        self.bounds = bounds
        self.padding = padding  # This is the whole of the model's two-axis attention_mask.

    def booleans(self) -> Tensor:
        (left, right), q_offset, visible, starts, lengths, documents, _, ranges, blocks = self.bounds
        keys = torch.arange(self.shape[3], device=self.device)
        positions = torch.arange(self.shape[2], device=self.device)[:, None] + _on(q_offset, self.device)
        result = keys >= 0 if left is None else keys >= positions - left
        if right is not None:
            result = result & (keys <= positions + right)
        if visible is not None:
            result = result & visible.to(self.device)
        if starts is not None:
            result = result & (keys >= starts.to(self.device)[:, None, None, None])
        if lengths is not None:
            result = result & (keys < lengths.to(self.device)[:, None, None, None])
        if (ranges := ranges if documents is None else documents.ranges(self.shape[3])) is not None:
            begins, ends = ranges.to(self.device).split(1, -1)
            result = result & (keys >= begins) & (keys < ends)
        if blocks is not None:
            result = result & self._rows_of(blocks, 0, self.shape[2]).to(self.device)
        return result.expand(self.shape)

    def _rows_of(self, blocks: BlockMask, begin: int, end: int) -> Tensor:
        return visible_pairs(blocks.blocks, blocks.patterns, (begin, max(begin, end)), (0, self.shape[3]))

    def build(self) -> Tensor:
        if self.dtype == torch.bool:
            return self.booleans()
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return torch.where(self.booleans(), zero, torch.finfo(self.dtype).min)

    def for_layer(self, q_length: int, kv_length: int) -> Bounds | Tensor:
        """Returns the bounds or the mask for a layer with these lengths."""
        if self.edited is not None:
            return self.edited
        bounds, missed = self.bounds, kv_length - self.shape[3]
        if (q_length, kv_length) == (self.shape[2], self.shape[3]):
            return bounds
        has_rows = bounds.documents is not None or bounds.ranges is not None or bounds.blocks is not None
        one_row = not has_rows and (bounds.visible is None or bounds.visible.size(2) == 1)
        if one_row and bounds.window == (None, None) and (not hides_keys(bounds) or missed == 0):
            return bounds
        # transformers sizes the mask by one layer's cache. Where that layer keeps no keys, as MiniMax's linear ones do,
        # the mask of a decode step covers only the new key.
        covered = not hides_keys(bounds) if self.padding is None else self.padding.size(1) == kv_length
        if one_row and covered and q_length == self.shape[2] == self.shape[3] == 1:
            return with_padding(Bounds(bounds.window, bounds.q_offset + missed), self.padding, kv_length, 0)
        return self.booleans()

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """Moving between devices, as a model that is spread over several does, builds nothing."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if target.dtype != self.dtype or self.edited is not None:
            return self.tensor().to(*arguments, **keywords)
        return Mask(tuple(self.shape), self.dtype, target.device, self.bounds, self.padding)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
        """This builds nothing either, since `generate` asks it of a static cache's masks in some releases."""
        if self.edited is not None or memory_format != torch.contiguous_format:
            return self.tensor().contiguous(memory_format=memory_format)
        return self.to(self.device)

    def __getitem__(self, index: Any) -> Any:
        """Taking a run of the queries, as layers that share another's keys do, builds at most those rows."""
        if self.edited is not None or not _takes_rows(index):
            return self.tensor()[index]
        rows = self.shape[2]
        begin, end = _end_of_slice(index[2].start, 0, rows), _end_of_slice(index[2].stop, rows, rows)
        bounds = self.bounds
        if end - begin != rows:
            window, q_offset, visible, starts, lengths, documents, _, ranges, blocks = bounds
            if visible is not None and visible.size(2) > 1:
                visible = visible[index]
            if blocks is not None:
                own = self._rows_of(blocks, begin, end)
                visible = own if visible is None else own & visible
            ranges = ranges if documents is None else documents.ranges(self.shape[3])
            ranges = None if ranges is None else ranges[index]
            bounds = Bounds(window, q_offset + begin, visible, starts, lengths, ranges=ranges)
        shape = (self.shape[0], 1, max(end - begin, 0), self.shape[3])
        return Mask(shape, self.dtype, self.device, bounds, self.padding)


def _takes_rows(index: Any) -> bool:
    """Tells whether the index has the form [:, :, begin:end, :]."""
    if not isinstance(index, tuple) or len(index) not in (3, 4):
        return False
    if not all(isinstance(each, slice) and each.step is None for each in index):
        return False
    return all(each.start is None and each.stop is None for each in (*index[:2], *index[3:]))


def _end_of_slice(given: int | None, default: int, size: int) -> int:
    """Does the work of `slice.indices`, which the compiler of PyTorch 2.8 cannot trace."""
    if given is None:
        return default
    return max(given + size, 0) if given < 0 else min(given, size)


def _on(offset: int | Tensor, device: torch.device) -> int | Tensor:
    return offset.to(device) if isinstance(offset, Tensor) else offset


def make_mask(
    *,
    batch_size: int,
    kv_length: int,
    q_length: int = 0,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    cache_position: Tensor | None = None,
    **_others: Any,
) -> Mask | Tensor:
    """Takes the arguments of transformers' `sdpa_mask`, which evaluates the patterns that have no bounds."""
    if isinstance(attention_mask, Mask):  # generate() has made it already.
        return attention_mask
    queries: dict[str, Any] = {"q_length": q_length, "q_offset": q_offset, "device": device}
    if cache_position is not None:  # Releases before 5.4 give this in place of those three.
        queries, q_length, device = {"cache_position": cache_position}, cache_position.size(0), cache_position.device
        q_offset = kv_offset if q_length == kv_length else cache_position[0]
    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)
    padding, documents = _padding_and_documents(attention_mask, shape, device)
    dtype = torch.bool if HAS_SDPA.get(type(config), False) else dtype
    pattern = recognised(mask_function)
    if pattern is not None and pattern.documents is not None:
        documents = Documents.from_numbers(pattern.documents)
    may_skip = allow_is_causal_skip or allow_is_bidirectional_skip
    is_static = _is_static(pattern, may_skip, q_length, q_offset, kv_offset + kv_length)
    # An overlay forbids skipping the mask. Without one, that is a sign that the model goes on to compute with it.
    is_computed_with = pattern is not None and documents is None and not (may_skip or is_static or use_vmap)
    pattern = None if is_computed_with else pattern
    pattern, documents = _chunks_as_documents(pattern, documents, padding, q_length == kv_length)

    if pattern is not None:
        # The subtraction also copies a static cache's offset, which the layers go on to advance in place.
        bounds = Bounds((pattern.left, pattern.right), q_offset - kv_offset)
        bounds = with_padding(bounds, padding, kv_length, kv_offset)
        if is_static and documents is None:
            bounds = in_static_cache(bounds, shape, device)
        if pattern.chunks is not None:
            positions = torch.arange(q_length, device=device) + q_offset
            bounds = in_chunks(bounds, pattern.chunks, positions, kv_length, kv_offset)
    else:
        if documents is not None and local_size and local_size == getattr(config, "attention_chunk_size", None):
            documents.refuse("its chunks of attention would not restart with each document")
        sizes: dict[str, Any] = queries | {
            "batch_size": batch_size,
            "kv_length": kv_length,
            "kv_offset": kv_offset,
            "use_vmap": use_vmap,
        }
        bounds = evaluated(mask_function, padding, sizes, shape, device, is_computed_with)

    if documents is not None:
        bounds = with_documents(bounds, documents, kv_length)
    mask = Mask(shape, dtype, device, bounds, padding)
    if pattern is None and dtype == torch.bool and bounds.blocks is None and bounds.visible is not None:
        return bounds.visible if documents is None else mask.build()
    return mask.build() if getattr(config, "model_type", None) in _NEED_TENSORS else mask


def _is_static(pattern: Pattern | None, may_skip: bool, q_length: int, q_offset: int | Tensor, kv_end: int) -> bool:
    """A static cache keeps its length in a tensor or has room left, and its decode step forbids skipping the mask."""
    if pattern is None or pattern.right != 0:
        return False
    if not may_skip and (q_length == 1 or not _MODELS_FORBID_SKIPPING):
        return True
    return isinstance(q_offset, Tensor) or q_offset + q_length < kv_end


def _chunks_as_documents(
    pattern: Pattern | None, documents: Documents | None, padding: Tensor | None, is_square: bool
) -> tuple[Pattern | None, Documents | None]:
    """Each packed document counts its own chunks, which then are documents too."""
    if pattern is None or pattern.chunks is None or documents is None:
        return pattern, documents
    if not is_square:
        return None, documents
    return Pattern(pattern.left, pattern.right), documents.in_chunks(pattern.chunks.size, padding)


def _padding_and_documents(
    given: Any, shape: tuple[int, ...], device: torch.device
) -> tuple[Tensor | None, Documents | None]:
    """Returns the padding and the documents in a two-axis attention_mask."""
    if not isinstance(given, PackedPadding):
        return given, None
    given.arrive()
    padding = given.padding if given.edited is None else given.edited
    padding = None if padding is None else padding.to(device, torch.bool)
    if given.documents.are_absent():
        return padding, None
    if tuple(given.documents.starts.shape) != (shape[0], shape[2]) or shape[3] < shape[2]:
        given.documents.refuse("it attends over other tokens than those it is given")
        return padding, None
    return padding, Documents(given.documents.starts.to(device))
