"""Implements FlashAttention-3's separate passes, from which ring attention and context parallelism build their own."""

# Its hints for the scheduler change no result, so they are accepted and left unused.
# ruff: noqa: ARG001

from typing import Any

import torch
from torch import Tensor

from anyattn._attention import attention_backward, attention_varlen_backward
from anyattn.flash_attn import _version3
from anyattn.flash_attn._calls import without_autocast
from anyattn.flash_attn._functions import common_options, length_hints
from anyattn.flash_attn._passes import delivered


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives out, lse and two empty tensors."""
    _version3.refuse(seqlens_rotary=seqlens_rotary)
    named: dict[str, Any] = {"qv": qv, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    named |= {"softmax_scale": softmax_scale, "causal": causal, "window_size": (window_size_left, window_size_right)}
    named |= {"attention_chunk": attention_chunk, "softcap": softcap}
    named |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q}
    cache: dict[str, Any] = {"k": k_new, "v": v_new, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
    cache |= {"page_table": page_table, "cache_batch_idx": kv_batch_idx, "cache_leftpad": leftpad_k}
    with without_autocast(q):
        if all(value is None for value in cache.values()):
            named |= {"cu_seqlens_k": cu_seqlens_k, "max_seqlen_k": max_seqlen_k}
            named |= {"seqused_q": seqused_q, "seqused_k": seqused_k}
            out, lse = _version3.flash_attn_varlen_func(q, k, v, return_attn_probs=True, **named)
        else:
            _version3.refuse(" with a cache", cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q)
            named |= cache | {"cache_seqlens": seqused_k, "cu_seqlens_k_new": cu_seqlens_k_new}
            named |= {"rotary_interleaved": rotary_interleaved}
            out, lse, *_ = _version3.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **named)
    return out if out_ is None else _version3.written("out_", out_, out), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # FlashAttention-3 spells these two so.
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes dq, dk and dv. k and v may be one shard of the keys that gave out and lse."""
    options = common_options(softmax_scale, is_causal, (window_size_left, window_size_right), softcap, None)
    options |= {"q_lengths": sequed_q, "kv_lengths": sequed_k, "deterministic": deterministic}
    with torch.no_grad():
        if cu_seqlens_q is None and cu_seqlens_k is None:
            gradients = attention_backward(dout, q, k, v, out, softmax_lse, **options)
        else:
            options |= length_hints(max_seqlen_q, max_seqlen_k)
            gradients = attention_varlen_backward(
                dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, **options
            )
    return delivered(gradients, dout, out, dq=dq, dk=dk, dv=dv)
