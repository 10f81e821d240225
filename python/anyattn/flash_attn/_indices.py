"""Checks and converts the lengths, offsets and indices that flash-attn's functions take."""

import torch
from torch import Tensor

from anyattn._library import require_convertible
from anyattn.torch._operators import needs_dispatcher
from anyattn.torch._tensors import different_devices, saturated


def narrowed(name: str, values: Tensor, q: Tensor) -> Tensor:
    """Returns them as i32, in which a value that is out of range stays so."""
    if values.is_meta and not q.is_meta:
        raise different_devices(name, values, "q", q)
    require_convertible(name, values.dtype, "int32")
    return values if values.dtype == torch.int32 else saturated(values).int()


def per_sequence(name: str, values: Tensor, q: Tensor, batch: int) -> Tensor:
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


def owners(cu_seqlens: Tensor, tokens: Tensor) -> Tensor:
    """Returns the sequence of each token. One that lies outside them all gets the nearest."""
    return torch.searchsorted(cu_seqlens[1:].long().contiguous(), tokens, right=True).clamp(max=cu_seqlens.size(0) - 2)
