"""Implements the qkvpacked and kvpacked forms, whose operands are stacked in one tensor."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from anyattn.flash_attn._functions import flash_attn_func, flash_attn_varlen_func


def unstacked(name: str, stacked: Tensor, rank: int) -> tuple[Tensor, ...]:
    if stacked.ndim != rank or stacked.size(-3) != len(name):
        raise ValueError(
            f"{name} has shape {tuple(stacked.shape)}, but needs {rank} axes, {len(name)} before the heads"
        )
    return stacked.unbind(-3)


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """Takes (B, L, 3, H, D), or (B, L, H + 2 Hkv, D) with H as `num_heads_q`."""
    if qkv.ndim != 4:
        return unstacked("qkv", qkv, 5)
    heads = qkv.size(2)
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ValueError(f"num_heads_q is {num_heads_q}, but must leave k and v equal shares of qkv's {heads} heads")
    return qkv.tensor_split([num_heads_q, (heads + num_heads_q) // 2], 2)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Runs `flash_attn_func` on (B, L, 3, H, D)."""
    q, k, v = unstacked("qkv", qkv, 5)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Runs `flash_attn_func` on q and (B, Lk, 2, Hkv, D)."""
    k, v = unstacked("kv", kv, 5)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Runs `flash_attn_varlen_func` on (total, 3, H, D)."""
    q, k, v = unstacked("qkv", qkv, 4)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Runs `flash_attn_varlen_func` on q and (total_k, 2, Hkv, D)."""
    k, v = unstacked("kv", kv, 4)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)
