"""Implements those of flash-attn's functions that have a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._attention import attention, attention_varlen
from anyattn.flash_attn._calls import attend
from anyattn.flash_attn._indices import owners, without_zero_tail


def common_options(
    softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    """Returns the arguments that all of flash-attn's functions have, as anyattn's options."""
    return {
        "layout": "bshd",
        "scale": softmax_scale,
        "causal": causal,
        "window": [None if distance < 0 else distance for distance in window_size],
        "softcap": None if softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def has_shifted_lse(options: dict[str, Any], keys: int) -> bool:
    """Tells whether flash-attn's lse exceeds anyattn's by the ALiBi slope times the query's position.

    Its causal kernel adds slope * j to a score where the definition has -slope * (position - j). It runs that kernel if
    no later key is visible, unless the left window is shorter than the longest sequence's `keys`.
    """
    left, right = options["window"]
    return options["alibi_slopes"] is not None and (options["causal"] or right == 0) and (left is None or left >= keys)


def _slopes(options: dict[str, Any], lse: Tensor) -> Tensor:
    return torch.as_tensor(options["alibi_slopes"], dtype=torch.float32, device=lse.device)


def shifted_lse(lse: Tensor, options: dict[str, Any], keys: int | Tensor) -> Tensor:
    """Makes flash-attn's lse from anyattn's (B, H, Lq). `keys` counts those in use, as a number or as (B, 1, 1)."""
    positions = torch.arange(-lse.size(2), 0, device=lse.device) + keys
    return lse + _slopes(options, lse).unsqueeze(-1) * positions


def shifted_varlen_lse(lse: Tensor, options: dict[str, Any], cu_seqlens_q: Tensor, keys: Tensor) -> Tensor:
    """Makes flash-attn's lse from anyattn's (H, total_q). `keys` counts those that each sequence uses."""
    offsets = torch.as_tensor(cu_seqlens_q, device=lse.device)
    if offsets.size(0) < 2:
        return lse
    tokens = torch.arange(lse.size(1), device=lse.device)
    sequences = owners(offsets, tokens)
    positions = tokens + (keys.to(lse.device) - offsets[1:])[sequences]
    return lse + _slopes(options, lse).expand(keys.size(0), -1)[sequences].T * positions


def length_hints(max_seqlen_q: int | Tensor | None, max_seqlen_k: int | Tensor | None) -> dict[str, Any]:
    """Reads those that are tensors, as transformers' are. A compiled graph cannot, and does without them."""
    hints = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    for name, hint in hints.items():
        if isinstance(hint, Tensor):
            hints[name] = None if torch.compiler.is_compiling() else int(hint)
    return hints


def varlen_keys(cu_seqlens_k: Tensor, block_table: Tensor | None) -> dict[str, Any]:
    """Returns the options that say where each sequence's keys lie."""
    if block_table is None:
        return {"cu_seqlens_k": cu_seqlens_k}
    # A negative offset gives its sequence a bad length.
    return {"page_table": block_table, "kv_lengths": cu_seqlens_k.diff().masked_fill(cu_seqlens_k[:-1] < 0, -1)}


def _training(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    if return_attn_probs and dropout_p != 0:  # Only then does flash-attn fill its third result.
        raise ValueError("return_attn_probs is set with dropout, but anyattn never holds the probabilities")
    return {"dropout": dropout_p, "deterministic": deterministic, "return_lse": return_attn_probs}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attends on bshd tensors. `return_attn_probs` gives (out, lse, an empty tensor), and only without dropout."""
    options = common_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = attend(attention, q, k, v, **options, **_training(dropout_p, deterministic, return_attn_probs))
    if not return_attn_probs:
        return result
    out, lse = result
    if has_shifted_lse(options, k.size(1)):
        lse = shifted_lse(lse, options, k.size(1))
    return out, lse, out.new_empty(0)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    block_table: Tensor | None = None,
) -> Any:
    """Runs `flash_attn_func` on a varlen batch. With `block_table`, k and v hold pages and there is no backward."""
    options = common_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training(dropout_p, deterministic, return_attn_probs)
    cu_seqlens_k = without_zero_tail(cu_seqlens_k, cu_seqlens_q, q)
    options |= varlen_keys(cu_seqlens_k, block_table) | length_hints(max_seqlen_q, max_seqlen_k)
    result = attend(attention_varlen, q, k, v, cu_seqlens_q, **options)
    if not return_attn_probs:
        return result
    out, lse = result
    if has_shifted_lse(options, max_seqlen_k):
        lse = shifted_varlen_lse(lse, options, cu_seqlens_q, torch.as_tensor(cu_seqlens_k).diff())
    return out, lse, out.new_empty(0)
