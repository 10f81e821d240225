"""The functions that have a backward pass."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from anyattn._attention import attention, attention_varlen


def translated(
    softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    """The arguments that all of flash-attn's functions have, as anyattn's options."""
    return {
        "layout": "bshd",
        "scale": softmax_scale,
        "causal": causal,
        "window": [None if distance < 0 else distance for distance in window_size],
        "softcap": None if softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def _training(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    if return_attn_probs and dropout_p != 0:  # only then does flash-attn fill its third result
        raise ValueError("return_attn_probs is set with dropout, but anyattn never holds the probabilities")
    return {"dropout": dropout_p, "deterministic": deterministic, "return_lse": return_attn_probs}


def _returned(result: Any) -> Any:
    return (*result, result[0].new_empty(0)) if isinstance(result, tuple) else result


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
    """Attention on bshd tensors. `return_attn_probs` gives (out, lse, an empty tensor), and only without dropout."""
    options = translated(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _returned(attention(q, k, v, **options, **_training(dropout_p, deterministic, return_attn_probs)))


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
    """`flash_attn_func` for a packed batch. With `block_table`, k and v hold pages and there is no backward."""
    options = translated(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training(dropout_p, deterministic, return_attn_probs)
    if block_table is None:
        options["cu_seqlens_k"] = cu_seqlens_k
    else:
        options |= {"page_table": block_table, "kv_lengths": cu_seqlens_k.diff()}
    options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    return _returned(attention_varlen(q, k, v, cu_seqlens_q, **options))
