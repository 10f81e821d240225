"""Runs a patched call so that a program finds in it whatever it found in the kernel that PyTorch would have chosen.

A program may view the result in the order that this kernel lays it out. Where PyTorch would run unfused, it may also
write to the operands or the result before backward.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.nn.attention import SDPBackend

from anyattn.torch import _autograd, _coverage, _sdpa, _shortcut
from anyattn.torch._dispatch import random_seed
from anyattn.torch._tensors import unexpanded

_CHOOSE = torch.ops.aten._fused_sdp_choice.default
_KEYS = {"cpu": DispatchKey.CPU, "cuda": DispatchKey.CUDA, "mps": DispatchKey.MPS}
_UNFUSED, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value


def _no_view(out: Tensor) -> Tensor:
    """Autograd forbids some writes to a view, such as adding a parameter to one that was made without gradients."""
    return out if out._base is None else out.detach()


def _record_with_extras(form: _shortcut.Form, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Tensor:
    """Copies a boolean mask, which PyTorch's backward would not have kept, and draws dropout's seed."""
    if "mask" in form.names:
        others = (unexpanded(others[0]).clone(),)
    if "seed" in form.names:
        others += (random_seed(q),)
    return _shortcut.record(form, q, k, v, *others)  # type: ignore[no-any-return]


def _allocator(query: Tensor, choice: int) -> Callable[[Tensor], Tensor]:
    """Returns what allocates out for such a query, with the strides that PyTorch's choice of kernel would give it."""
    if choice == _UNFUSED and not query.is_contiguous():
        return partial(torch.empty_like, memory_format=torch.contiguous_format)
    if choice == _EFFICIENT and not query.transpose(1, 2).is_contiguous():
        _, heads, length, dim = shape = query.shape
        return partial(Tensor.new_empty_strided, size=shape, stride=(length * heads * dim, dim, heads * dim, 1))
    return torch.empty_like


class AttentionCall(NamedTuple):
    """Has the arguments of aten::scaled_dot_product_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def _tensors(self) -> tuple[Tensor, ...]:
        return self[: 3 if self.attn_mask is None else 4]  # type: ignore[return-value]

    def _choice(self, records: bool) -> int:
        """Returns the kernel that PyTorch would choose, or another that a program could not tell from it."""
        # In decoding with such a query, every kernel has the same layout.
        if not records and self.query.size(-2) == 1 and self.query.is_contiguous():
            return _UNFUSED
        # The device's own kernel answers for traced tensors too, as it does inside PyTorch's function.
        key = _KEYS[self.query.device.type]
        if key == DispatchKey.MPS and not _CHOOSE.has_kernel_for_dispatch_key(key):
            return _UNFUSED  # PyTorch 2.8 has no choice there.
        return _CHOOSE.redispatch(DispatchKeySet(key), *self[:6], scale=self.scale, enable_gqa=self.enable_gqa)  # type: ignore[no-any-return]

    def objection(self) -> str | None:
        query, key, value, mask, dropout_p, is_causal, scale, _ = self
        return (
            _coverage.objection_to_mode()
            or _coverage.objection_to_tensors(self._tensors())
            or _coverage.objection_to_operands(query, key, value, dropout_p, scale)
            or (None if mask is None else _coverage.objection_to_mask(mask, query, key, is_causal))
        )

    def run(self) -> Tensor:
        query, key, value, mask = self[:4]
        records = _autograd.records_gradients(self._tensors())
        choice = self._choice(records)
        is_unfused = choice == _UNFUSED
        # Backward keeps copies of whatever PyTorch's backward would not have kept itself.
        if records and is_unfused:
            query, key, value = query.clone(), key.clone(), value.clone()
        if records and mask is not None and (is_unfused or mask.dtype == torch.bool):
            mask = (mask if mask.requires_grad else unexpanded(mask)).clone()
        out = _sdpa.attend(query, key, value, mask, *self[4:])
        if is_unfused:
            out = out.clone(memory_format=torch.contiguous_format) if records else out.contiguous()
        elif choice == _EFFICIENT:
            out = out.transpose(-3, -2).contiguous().transpose(-3, -2)
        return out if records else _no_view(out)

    def route(self) -> tuple[_shortcut.Form, Callable[..., Tensor]] | None:
        """Tells the native shortcut how to do what `run` does, for every call like this one, or None if it cannot.

        A route has the call's Form, and the function that records it for autograd. Neither may hold a tensor.
        """
        query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = self
        if dropout_p == 1 or not _sdpa.has_usual_shapes(query, key, value, enable_gqa) or self.objection():
            return None
        records = _autograd.records_gradients(self._tensors())
        choice = self._choice(records)
        form = _shortcut.make_form(query, _sdpa.keywords_of(mask, is_causal, scale))
        if form is None or (records and choice == _UNFUSED) or (dropout_p and not records):
            return None
        if dropout_p:
            form = _shortcut.Form((*form.names, "seed"), form.options._replace(dropout=dropout_p))
        record = _record_with_extras if dropout_p or "mask" in form.names else _shortcut.record
        return form._replace(empty_out=_allocator(query, choice)), record
