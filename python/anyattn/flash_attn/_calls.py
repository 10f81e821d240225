"""Calls anyattn so that out has the dtype and the strides that flash-attn would give it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn.torch._tensors import autocast_device


def without_autocast(q: Tensor) -> torch.autocast:
    return torch.autocast(autocast_device(q), enabled=False)


def attend(function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *offsets: Any, **options: Any) -> Any:
    """Runs `attention` or `attention_varlen` as flash-attn 2 would, whose out lies in memory as q does."""
    if not all(isinstance(each, Tensor) and each.ndim for each in (q, k, v)):
        return function(q, k, v, *offsets, **options)  # It names what is wrong.
    if q.stride(-1) != 1:
        q = q.contiguous()
    # flash-attn ignores autocast, and programs choose bfloat16 for it where float16 would overflow.
    is_settled = q.dtype != torch.float32 and k.dtype == v.dtype and k.dtype in (q.dtype, torch.float8_e4m3fn)
    if is_settled and torch.is_autocast_enabled(autocast_device(q)):
        with without_autocast(q):
            return function(q, k, v, *offsets, **options)
    return function(q, k, v, *offsets, **options)


def with_contiguous_out(result: Any) -> Any:
    """Takes out or (out, lse). FlashAttention-3's out is contiguous, so programs view it in other shapes."""
    return (result[0].contiguous(), result[1]) if isinstance(result, tuple) else result.contiguous()
