"""Implements FlashAttention-3's flash_attn_interface, whose arguments and results differ from flash-attn 2's."""

# Its hints for the scheduler change no result, so they are accepted and left unused.
# ruff: noqa: ARG001

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._attention import attention, attention_varlen
from anyattn._parts import merge
from anyattn.flash_attn import _cache
from anyattn.flash_attn._calls import attend, with_contiguous_out
from anyattn.flash_attn._functions import common_options, length_hints
from anyattn.flash_attn._indices import without_zero_tail
from anyattn.flash_attn._passes import require_shape
from anyattn.flash_attn._stacked import split_qkv


def refuse(where: str = "", **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given, but anyattn's stand-in for FlashAttention-3 does not support it{where}")


def _scales(operands: Sequence[Tensor], descales: Sequence[Tensor | None]) -> dict[str, Any]:
    """Takes q, k and v with their descales, and returns those as anyattn's options."""
    scales = {}
    for name, operand, descale in zip("qkv", operands, descales, strict=True):
        if descale is None:
            continue
        if getattr(operand, "dtype", None) != torch.float8_e4m3fn:
            raise ValueError(f"{name}_descale is given, but only a float8_e4m3fn {name} has one")
        scales[f"{name}_scale"] = descale
    return scales


def written(name: str, target: Tensor, result: Tensor) -> Tensor:
    require_shape(name, target, result)
    return target.copy_(result)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attends on bshd tensors. It gives out alone, or (out, lse) with `return_attn_probs`."""
    refuse(qv=qv, attention_chunk=attention_chunk or None)
    options = common_options(softmax_scale, causal, window_size, softcap, None)
    options |= _scales((q, k, v), (q_descale, k_descale, v_descale))
    options |= {"deterministic": deterministic, "return_lse": return_attn_probs}
    return with_contiguous_out(attend(attention, q, k, v, **options))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Runs `flash_attn_func` on (B, L, 3, H, D), or on (B, L, H + 2 Hkv, D) with H as `num_heads_q`."""
    q, k, v = split_qkv(qkv, num_heads_q)
    rest = (softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap)
    return flash_attn_func(q, k, v, *rest, deterministic=deterministic, return_attn_probs=return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Runs `flash_attn_func` on a varlen batch. `seqused_q` and `seqused_k` count the rows that each sequence uses."""
    refuse(qv=qv, attention_chunk=attention_chunk or None)
    options = common_options(softmax_scale, causal, window_size, softcap, None)
    options |= _scales((q, k, v), (q_descale, k_descale, v_descale))
    options |= {"q_lengths": seqused_q, "kv_lengths": seqused_k, "deterministic": deterministic}
    options["return_lse"] = return_attn_probs
    if cu_seqlens_q is None and cu_seqlens_k is None:  # The batch is padded.
        return with_contiguous_out(attend(attention, q, k, v, **options))
    options |= length_hints(max_seqlen_q, max_seqlen_k)
    cu_seqlens_k = without_zero_tail(cu_seqlens_k, cu_seqlens_q, q)
    return with_contiguous_out(attend(attention_varlen, q, k, v, cu_seqlens_q, cu_seqlens_k, **options))


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Runs flash-attn 2's decoding step, or reads a cache with varlen queries. lse comes with two empty tensors."""
    refuse(qv=qv, attention_chunk=attention_chunk or None)
    # Servers give cu_seqlens_k_new without new keys, and then it means nothing.
    refuse(rotary_seqlens=rotary_seqlens, cu_seqlens_k_new=None if k is None else cu_seqlens_k_new)
    options = common_options(softmax_scale, causal, window_size, softcap, None) | {"batch_invariant": num_splits == 1}
    options |= _scales((q, k_cache, v_cache), (q_descale, k_descale, v_descale))
    if cu_seqlens_q is None:
        operands = (k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
        result = _cache.decoding_step(q, k_cache, v_cache, *operands, rotary_interleaved, return_softmax_lse, options)
    else:
        refuse(" with cu_seqlens_q", k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
        batch = cu_seqlens_q.size(0) - 1
        table = _cache.page_table_of(q, batch, k_cache.size(0), page_table, cache_batch_idx)
        if table is None:  # The cache's batch may be larger than q's.
            k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        options |= length_hints(max_seqlen_q, None)
        if cache_seqlens is not None:
            options["kv_lengths"] = _cache.lengths_of(cache_seqlens, q, batch, 0, _cache.capacity_of(k_cache, table))
        options |= {"kv_starts": cache_leftpad, "page_table": table}
        result = attend(attention_varlen, q, k_cache, v_cache, cu_seqlens_q, return_lse=return_softmax_lse, **options)
    result = with_contiguous_out(result)
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges parts of (N, B, L, H, D) and (N, B, L, H) along their first axis."""
    merged, lse = merge(out_partial, lse_partial.mT, layout="bshd")
    return merged.to(dtype=out_dtype) if out is None else written("out", out, merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: object,
    **named_hints: object,
) -> Tensor:
    """Gives an empty tensor, since anyattn's kernels schedule themselves."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
