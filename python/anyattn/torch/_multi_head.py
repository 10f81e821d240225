"""Stands in for the fused operator by which nn.MultiheadAttention and nn.TransformerEncoderLayer run in inference.

Turning that fast path off instead would change what programs see: only it takes nested tensors, gives contiguous
results, and leaves zeros in nn.TransformerEncoder's padding.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from anyattn._attention import attention, attention_varlen
from anyattn.torch import _coverage
from anyattn.torch._tensors import unexpanded

_KEY_PADDING, _PER_HEAD = 1, 2  # These are the values of mask_type that the modules give.


class MultiHeadCall(NamedTuple):
    """Has the arguments of aten::_native_multi_head_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    embed_dim: int
    heads: int
    qkv_weight: Tensor
    qkv_bias: Tensor
    proj_weight: Tensor
    proj_bias: Tensor
    mask: Tensor | None = None
    need_weights: bool = True
    average_attn_weights: bool = True
    mask_type: int | None = None

    def objection(self) -> str | None:
        x, mask, dim = self.query, self.mask, self.embed_dim // max(self.heads, 1)
        if self.need_weights:
            return "need_weights"
        is_shared = self._is_one_input()
        if not is_shared and any(each.is_nested for each in self[:3]):
            return "nested tensors"
        if not (is_shared or x.shape == self.key.shape == self.value.shape):
            return "shapes that do not agree"
        if x.ndim != 3 or x.size(-1) != dim * self.heads:
            return "shapes that do not agree"
        if mask is not None and (x.is_nested or not self._mask_fits(mask)):
            return "a mask that does not broadcast to the query"
        return (
            _coverage.objection_to_mode()
            or _coverage.objection_to_tensors([x.values() if x.is_nested else x, self.qkv_weight])
            or _coverage.objection_to_head_dims(dim, dim)
        )

    def _is_one_input(self) -> bool:
        """The modules give one tensor thrice, but autocast makes three of it."""
        return self.query is self.key is self.value

    def _mask_fits(self, mask: Tensor) -> bool:
        batch, length, _ = self.query.shape
        shapes = {_KEY_PADDING: (batch, length), _PER_HEAD: (batch, self.heads, length, length)}
        return mask.shape == shapes.get(self.mask_type or 0)

    def _projected(self, rows: Tensor) -> tuple[Tensor, ...]:
        return torch.unflatten(linear(rows, self.qkv_weight, self.qkv_bias), -1, (3, self.heads, -1)).unbind(-3)

    def _projected_apart(self) -> tuple[Tensor, ...]:
        parts = zip(self[:3], self.qkv_weight.chunk(3), self.qkv_bias.chunk(3), strict=True)
        return tuple(torch.unflatten(linear(*each), -1, (self.heads, -1)) for each in parts)

    def _visible(self) -> Tensor | None:
        """The operator hides a key wherever the mask is not zero, whatever its dtype."""
        if self.mask is None:
            return None
        return unexpanded(self.mask[:, None, None] if self.mask_type == _KEY_PADDING else self.mask) == 0

    def run(self) -> tuple[Tensor, None]:
        if not self.query.is_nested:
            q, k, v = self._projected(self.query) if self._is_one_input() else self._projected_apart()
            out = attention(q, k, v, layout="bshd", mask=self._visible())
            return linear(out.flatten(-2), self.proj_weight, self.proj_bias), None
        sequences = self.query.unbind()
        lengths = [len(sequence) for sequence in sequences]
        offsets, longest = [0, *accumulate(lengths)], max(lengths)
        q, k, v = self._projected(torch.cat(sequences))
        out = attention_varlen(q, k, v, offsets, offsets, max_seqlen_q=longest, max_seqlen_k=longest)
        rows = linear(out.flatten(-2), self.proj_weight, self.proj_bias)
        return torch.nested.as_nested_tensor(list(rows.split(lengths))), None
