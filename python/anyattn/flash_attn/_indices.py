"""Checks and converts the lengths, offsets and indices that flash-attn's functions take."""

import torch
from torch import Tensor

from anyattn._arguments import type_name
from anyattn._library import require_convertible
from anyattn.torch._operators import needs_dispatcher
from anyattn.torch._tensors import different_devices, saturated


def narrowed(name: str, values: Tensor, q: Tensor) -> Tensor:
    """Returns them as i32, in which a value that is out of range stays so."""
    if values.is_meta and not q.is_meta:
        raise different_devices(name, values, "q", q)
    require_convertible(name, values.dtype, "int32")
    return values if values.dtype == torch.int32 else saturated(values).int()


def per_sequence(name: str, values: object, q: Tensor, batch: int) -> Tensor:
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} is a {type_name(values)}, but must be a tensor of {batch} integers")
    if values.shape != (batch,) or values.is_floating_point():
        raise ValueError(f"{name} is {values.dtype} of shape {tuple(values.shape)}, but must be {batch} integers")
    return narrowed(name, values, q)


def host_can_read(values: Tensor) -> bool:
    return values.is_cpu and not needs_dispatcher([values])


def first_outside(name: str, values: Tensor, highest: int) -> str | None:
    """Describes the first of the values that is negative or too high, if the host can read them."""
    for index, value in enumerate(values.tolist() if host_can_read(values) else ()):
        if not 0 <= value <= highest:
            return f"{name}[{index}] is {value}"
    return None


def without_zero_tail(cu_seqlens_k: Tensor, cu_seqlens_q: Tensor, q: Tensor) -> Tensor:
    """Makes empty sequences of the offsets of 0 at the end.

    transformers 5.0 pads a batch for a CUDA graph that way, to as many sequences as queries. Other calls are spared
    these operations.
    """
    if cu_seqlens_k is cu_seqlens_q or not (isinstance(cu_seqlens_k, Tensor) and isinstance(q, Tensor)):
        return cu_seqlens_k
    if q.ndim != 3 or cu_seqlens_k.shape != (q.size(0) + 1,):
        return cu_seqlens_k
    return torch.where((cu_seqlens_k == 0) & (cu_seqlens_k[-1] == 0), cu_seqlens_k.cummax(0).values, cu_seqlens_k)


def owners(cu_seqlens: Tensor, tokens: Tensor) -> Tensor:
    """Returns the sequence of each token. One that lies outside them all gets the nearest."""
    return torch.searchsorted(cu_seqlens[1:].long().contiguous(), tokens, right=True).clamp(max=cu_seqlens.size(0) - 2)
