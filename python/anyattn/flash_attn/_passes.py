"""Implements flash-attn 2's separate passes, from which ring attention and context parallelism build their own."""

# Those callers read the arguments' names with inspect.getfullargspec, from which a decorator would hide them.

from typing import Any

import torch
from torch import Tensor

from anyattn._attention import attention, attention_backward, attention_varlen, attention_varlen_backward
from anyattn._library import Gradients
from anyattn.flash_attn._calls import attend, without_autocast
from anyattn.flash_attn._functions import (
    common_options,
    has_shifted_lse,
    length_hints,
    shifted_lse,
    shifted_varlen_lse,
    varlen_keys,
)


def _drawn_state(q: Tensor, dropout_p: float) -> Tensor:
    """Returns flash-attn's rng_state of two numbers. The first is anyattn's seed."""
    if dropout_p == 0:
        return q.new_zeros(2, dtype=torch.int64)
    return torch.randint(2**63 - 1, (2,), dtype=torch.int64, device=q.device)


def _dropout(dropout_p: float, rng_state: Tensor | None) -> dict[str, Any]:
    if dropout_p == 0:
        return {}
    if rng_state is None:
        raise ValueError(f"dropout_p is {dropout_p}, but there is no rng_state; backward needs the one forward gave")
    return {"dropout": dropout_p, "seed": rng_state[0]}


def require_shape(name: str, target: Tensor, result: Tensor) -> None:
    if target.shape != result.shape:
        raise ValueError(f"{name} has shape {tuple(target.shape)}, but must have {tuple(result.shape)}")


@torch.no_grad()
def delivered(gradients: Gradients[Tensor], dout: Tensor, out: Tensor, **targets: Tensor | None) -> Tensor:
    """Copies the gradients to their targets. Returns flash-attn's softmax_d, in the shape of lse."""
    pairs = [(name, target, getattr(gradients, name)) for name, target in targets.items() if target is not None]
    for name, target, gradient in pairs:
        require_shape(name, target, gradient)
    for _, target, gradient in pairs:
        target.copy_(gradient)
    return (dout.float() * out).sum(-1).mT


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,  # noqa: ARG001 (Callers set it with dropout, and use only out and lse.)
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives out, lse, an empty tensor, and the rng_state for backward."""
    options = common_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    rng_state = _drawn_state(q, dropout_p)
    with without_autocast(q):  # Backward gets the operands as they are, so forward must not convert them.
        out, lse = attend(attention, q, k, v, return_lse=True, **options, **_dropout(dropout_p, rng_state))
    if has_shifted_lse(options, k.size(1)):
        lse = shifted_lse(lse, options, k.size(1))
    return out, lse, out.new_empty(0), rng_state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv. k and v may be one shard of the keys that gave out and lse."""
    options = common_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options |= _dropout(dropout_p, rng_state) | {"deterministic": deterministic}
    if has_shifted_lse(options, k.size(1)):
        softmax_lse = softmax_lse - shifted_lse(torch.zeros_like(softmax_lse), options, k.size(1))
    with torch.no_grad():
        gradients = attention_backward(dout, q, k, v, out, softmax_lse, **options)
    return delivered(gradients, dout, out, dq=dq, dk=dk, dv=dv)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,  # noqa: ARG001
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,  # noqa: ARG001
    num_splits: int = 0,  # noqa: ARG001
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Runs `_flash_attn_forward` on a varlen batch, whose sequences use their keys from `leftpad_k` to `seqused_k`."""
    options = common_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    rng_state = _drawn_state(q, dropout_p)
    options |= varlen_keys(cu_seqlens_k, block_table) | length_hints(max_seqlen_q, max_seqlen_k)
    if seqused_k is not None:
        options["kv_lengths"] = seqused_k
    options |= _dropout(dropout_p, rng_state) | {"kv_starts": leftpad_k}
    with without_autocast(q):
        out, lse = attend(attention_varlen, q, k, v, cu_seqlens_q, return_lse=True, **options)
    if has_shifted_lse(options, max_seqlen_k):
        keys = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        lse = shifted_varlen_lse(lse, options, cu_seqlens_q, keys if leftpad_k is None else keys - leftpad_k)
    return out, lse, out.new_empty(0), rng_state


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,  # noqa: ARG001
) -> Tensor:
    """Runs `_flash_attn_backward` on a varlen batch."""
    options = common_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options |= _dropout(dropout_p, rng_state) | length_hints(max_seqlen_q, max_seqlen_k)
    if has_shifted_lse(options, max_seqlen_k):
        shift = shifted_varlen_lse(torch.zeros_like(softmax_lse), options, cu_seqlens_q, cu_seqlens_k.diff())
        softmax_lse = softmax_lse - shift
    options["deterministic"] = deterministic
    with torch.no_grad():
        gradients = attention_varlen_backward(dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, **options)
    return delivered(gradients, dout, out, dq=dq, dk=dk, dv=dv)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
