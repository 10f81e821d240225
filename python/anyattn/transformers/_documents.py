"""Describes the documents that are packed into the rows of a batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from anyattn.transformers._stand_in import StandIn

Offsets = Tensor | list[int]


def require(condition: Tensor, message: str) -> None:
    """Raises ValueError. A traced graph cannot branch on its data, so it asserts the condition when it runs."""
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


class Documents:
    def __init__(self, starts: Tensor) -> None:
        """`starts` is (B, L), and true at each token that begins a document other than its row's first."""
        self.starts = starts

    @staticmethod
    def from_positions(positions: Tensor, used: Tensor | None) -> "Documents":
        """A document starts where the positions of the `used` tokens fall back to their row's first, or below it.

        A run of equal positions that opens the row has not left the first value, so it starts none.
        """
        if used is None:
            used = torch.ones_like(positions, dtype=torch.bool)
        indices = torch.arange(positions.size(1), device=positions.device)
        previous = pad(torch.where(used, indices, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
        first = positions.gather(1, used.int().argmax(1, keepdim=True))
        falls = (positions <= first) & (positions <= positions.gather(1, previous.clamp(min=0)))
        has_left = ((positions != first) & used).cumsum(1) > 0
        return Documents(falls & used & has_left)

    @staticmethod
    def from_numbers(numbers: Tensor) -> "Documents":
        """The tokens of a document share a number."""
        return Documents(numbers.diff(prepend=numbers[:, :1]) != 0)

    def are_absent(self) -> bool:
        """Tells whether every row is known to be a single document. A traced graph cannot know."""
        return not is_tracing(self.starts) and not self.starts.any()

    def refuse(self, reason: str) -> None:
        """Raises unless every row is a single document."""
        message = f"this batch has packed documents, which the model cannot keep apart: {reason}"
        require(~self.starts.any(), f"{message}. Give each document a row of its own")

    def in_chunks(self, size: int, used: Tensor | None) -> "Documents":
        """Cuts each document into chunks, counted from its first token."""
        indices = torch.arange(self.starts.size(1), device=self.starts.device)
        starts = self.starts if used is None else self.starts | (indices == used.int().argmax(1, keepdim=True))
        within = indices - torch.where(starts, indices, 0).cummax(1).values
        return Documents((within % size == 0) & (indices > 0))

    def ranges(self, kv_length: int) -> Tensor:
        """Returns the key range of each token's document. A static cache has more keys than there are tokens."""
        numbers = self.starts.cumsum(1)
        return same_number(numbers, pad(self.starts, (0, kv_length - numbers.size(1))).cumsum(1))

    def offsets(self) -> Tensor:
        """Returns the cu_seqlens of the B * L tokens."""
        numbers = pad(self.starts[:, 1:], (1, 0), value=True).flatten().cumsum(0)
        # A graph's shapes cannot depend on the data, so it allows for a document to each token, and the rest are empty.
        count = numbers.numel() if is_tracing(numbers) else int(numbers[-1])
        return torch.searchsorted(numbers, torch.arange(1, count + 2, device=numbers.device), out_int32=True)


def same_number(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """Returns (B, 1, Lq, 2), the range of the keys that have each query's number. Numbers never decrease in a row."""
    ends = [torch.searchsorted(of_keys, of_queries, right=right, out_int32=True) for right in (False, True)]
    return torch.stack(ends, -1)[:, None]


def document_numbers(offsets: Offsets, batch: int, length: int, name: str) -> Tensor:
    """Returns each token's document, as (B, L), from offsets into the B * L tokens."""
    offsets = torch.as_tensor(offsets)
    if offsets.ndim != 1 or offsets.size(0) < 2:
        raise ValueError(f"{name} must have one axis and at least two offsets, but its shape is {tuple(offsets.shape)}")
    in_order = (offsets.diff() >= 0).all() & (offsets[0] == 0) & (offsets[-1] <= batch * length)
    require(in_order, f"{name} must start at 0, never decrease, and stay within the batch's tokens")
    tokens = torch.arange(batch * length, device=offsets.device)
    return torch.searchsorted(offsets.long(), tokens, right=True).view(batch, length)


class PackedPadding(StandIn):
    """Stands for a model's two-axis `attention_mask`, and carries the documents to where the model makes its masks."""

    def __init__(self, documents: Documents, padding: Tensor | None) -> None:
        like = documents.starts if padding is None else padding
        super().__init__(tuple(like.shape), torch.long if padding is None else padding.dtype, like.device)
        self.documents, self.padding = documents, padding
        self.arrived = False  # It is set once a mask has been made from this object or from a cast of it.
        self.source: PackedPadding | None = None  # This object is a cast of that one.

    def arrive(self) -> None:
        self.arrived = True
        if self.source is not None:
            self.source.arrive()

    def build(self) -> Tensor:
        return torch.ones(self.shape, dtype=self.dtype, device=self.device) if self.padding is None else self.padding

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """transformers casts the padding to booleans on its way to `make_mask`, and the documents must survive that."""
        moved = self.tensor().to(*arguments, **keywords)
        if moved.dtype == self.dtype:
            return self
        if moved.dtype != torch.bool:
            return moved
        cast = PackedPadding(self.documents, None if self.padding is None and self.edited is None else moved)
        cast.dtype, cast.source = torch.bool, self
        return cast

    def view(self, *shape: Any) -> Any:
        viewed = self.tensor().view(*shape)
        return self if viewed.shape == self.shape and viewed.dtype == self.dtype else viewed
