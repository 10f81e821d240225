"""Runs PyTorch's scaled_dot_product_attention on anyattn's kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from anyattn._arguments import type_name
from anyattn._options import Options
from anyattn.torch._dispatch import TORCH, autocast
from anyattn.torch._tensors import broadcasts


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Has the signature and meaning of torch.nn.functional.scaled_dot_product_attention."""
    q_offset: int | None = 0
    if type(attn_mask).__name__ == "CausalBias":  # This class of torch.nn.attention.bias has no elements.
        q_offset = None if attn_mask.variant.name == "LOWER_RIGHT" else 0  # type: ignore[union-attr]
        attn_mask, is_causal = None, True
    _require_tensors(query=query, key=key, value=value)
    if attn_mask is not None:
        _require_tensors(attn_mask=attn_mask)
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, q_offset)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    q_offset: int | None = 0,
) -> Tensor:
    is_usual = has_usual_shapes(query, key, value, enable_gqa)
    if is_usual and not dropout_p:
        result = TORCH.shortcut(query, key, value, keywords_of(attn_mask, is_causal, scale, q_offset))
        if result is not None:
            return result  # type: ignore[no-any-return]
    options = Options(causal=is_causal, q_offset=q_offset, scale=scale, dropout=0.0 if dropout_p == 1 else dropout_p)
    if is_usual:
        out = _attend(query, key, value, attn_mask, options)
    else:
        out = _attend_any_rank(*_broadcast(query, key, value, enable_gqa), attn_mask, options)
    return out * 0 if dropout_p == 1 else out


def has_usual_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Tells whether they have four axes, of which none must be broadcast."""
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    return (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (q_shape[1] == k_shape[1] or (enable_gqa and q_shape[1] > k_shape[1]))
    )


def keywords_of(mask: Tensor | None, is_causal: bool, scale: float | None, q_offset: int | None = 0) -> dict[str, Any]:
    """Returns the keywords of anyattn.attention that mean the same."""
    keywords: dict[str, Any] = {"causal": is_causal, "q_offset": q_offset, "scale": scale}
    if mask is not None:
        keywords[_operand_name(mask)] = mask
    return keywords


def _operand_name(mask: Tensor) -> str:
    return "mask" if mask.dtype == torch.bool else "bias"


def _require_tensors(**arguments: object) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, Tensor):
            raise TypeError(f"{name} is a {type_name(argument)}, but must be a torch.Tensor")
        if argument.is_nested:
            raise TypeError(f"{name} is a nested tensor; give its values and offsets to anyattn.attention_varlen")


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    inputs = {"q": q, "k": k, "v": v}
    if mask is not None:
        inputs[_operand_name(mask)] = mask
    autocast(inputs)  # PyTorch's function casts whatever it is given, even a cache.
    return TORCH.forward(inputs, options, False, None)[0]  # type: ignore[no-any-return]


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives them the same batch axes, and k and v a number of heads that divides q's."""

    def refusal(reason: str) -> ValueError:
        return ValueError(f"query, key and value have shapes {[tuple(each.shape) for each in (q, k, v)]}, {reason}")

    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise refusal("but each needs a length and a head dim")
    if max(q.ndim, k.ndim, v.ndim) == 2:
        return q, k, v
    q_heads, k_heads, v_heads = (each.size(-3) if each.ndim > 2 else 1 for each in (q, k, v))
    kv_heads = v_heads if k_heads == 1 else k_heads
    if enable_gqa and not broadcasts(v_heads, kv_heads):
        kv_heads = math.lcm(k_heads, v_heads)
        k, v = k.repeat_interleave(kv_heads // k_heads, -3), v.repeat_interleave(kv_heads // v_heads, -3)
    elif not broadcasts(v_heads, kv_heads):
        raise refusal("whose heads do not broadcast")
    if q_heads == 1:
        q_heads = kv_heads
    if not enable_gqa and not broadcasts(kv_heads, q_heads):
        raise refusal("whose heads do not broadcast; GQA needs enable_gqa")
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    except RuntimeError:
        raise refusal("whose batch axes do not broadcast") from None
    return q.expand(*batch, q_heads, -1, -1), k.expand(*batch, kv_heads, -1, -1), v.expand(*batch, kv_heads, -1, -1)


def _attend_any_rank(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    if q.ndim < 4:
        return _attend_any_rank(q[None], k[None], v[None], mask, options)[0]
    if q.ndim == 4:
        return _attend(q, k, v, mask, options)
    if mask is not None and mask.ndim > 3:
        if mask.ndim < q.ndim:
            mask = mask[(None,) * (q.ndim - mask.ndim)]
        if q.numel() == 0:
            mask = mask.expand(*q.shape[:2], *mask.shape[2:])
        elif not _first_axes_merge(mask, q):
            # Merging these axes would write the mask out for every batch index.
            slices = zip(q, k, v, mask.expand(q.size(0), *mask.shape[1:]), strict=True)
            return torch.stack([_attend_any_rank(*each, options) for each in slices])
        mask = mask.flatten(0, 1)
    merged = _attend_any_rank(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), mask, options)
    return merged.unflatten(0, q.shape[:2])  # type: ignore[no-any-return]


def _first_axes_merge(mask: Tensor, q: Tensor) -> bool:
    """Tells whether the mask's first two axes flatten, without a copy, to one that broadcasts to q's flattened two."""
    if mask.shape[:2] == (1, 1):
        return True
    return mask.shape[:2] == q.shape[:2] and mask.stride(0) == mask.stride(1) * mask.size(1)
