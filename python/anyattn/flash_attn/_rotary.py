"""Implements flash-attn's rotary embedding functions as PyTorch operations."""

import torch
from torch import Tensor

from anyattn.flash_attn._indices import host_can_read, owners, per_sequence
from anyattn.flash_attn._stacked import split_qkv, unstacked


def _pairing(interleaved: bool) -> tuple[int, tuple[int, int]]:
    """Returns the axis along which a pair lies, and the sizes that unflatten the features into pairs."""
    return (-1, (-1, 2)) if interleaved else (-2, (2, -1))


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of features by a right angle."""
    axis, pairs = _pairing(interleaved)
    first, second = x.unflatten(-1, pairs).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns the first features of (..., L, H, D) by the angles of (..., L, pairs), in their promoted dtype."""
    axis, pairs = _pairing(interleaved)
    width, cos, sin = 2 * cos.size(-1), cos.unsqueeze(-2), sin.unsqueeze(-2)
    first, second = x[..., :width].unflatten(-1, pairs).unbind(axis)
    front = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2)
    return front if width == x.size(-1) else torch.cat([front, x[..., width:].to(front.dtype)], -1)


def turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Does the same in float32, and rounds once to x's dtype."""
    return apply_rotary_emb_torch(x, cos.float(), sin.float(), interleaved).to(x.dtype)


def _require_shapes(x: Tensor, cos: Tensor, sin: Tensor, is_varlen: bool) -> None:
    if x.ndim != (3 if is_varlen else 4):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but must be (batch, length, heads, head dim), "
            "or (tokens, heads, head dim) with cu_seqlens"
        )
    if cos.ndim != 2 or sin.shape != cos.shape or not 0 < 2 * cos.size(1) <= x.size(-1):
        raise ValueError(
            f"cos and sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}, but need one shape, with a row for "
            f"each position and 1 to {x.size(-1) // 2} columns"
        )


def _no_row(position: int, cos: Tensor) -> ValueError:
    return ValueError(f"a token is at position {position}, but cos and sin have rows for 0 to {cos.size(0) - 1}")


def _looked_up(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Refuses a position that has no row, or gives it NaN where the host cannot read it."""
    rows = positions.clamp(0, cos.size(0) - 1)
    is_bad = rows != positions
    if host_can_read(is_bad) and is_bad.any():
        raise _no_row(int(positions[is_bad][0]), cos)
    return cos[rows].masked_fill(is_bad.unsqueeze(-1), torch.nan), sin[rows]


def _batch_angles(x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(offsets, Tensor):
        starts = per_sequence("seqlen_offsets", offsets, x, x.size(0)).to(x.device)
        return _looked_up(cos, sin, starts.unsqueeze(1) + torch.arange(x.size(1), device=x.device))
    end = offsets + x.size(1)
    if offsets < 0 or end > cos.size(0):
        raise _no_row(offsets if offsets < 0 else end - 1, cos)
    return cos[offsets:end], sin[offsets:end]


def _varlen_angles(
    x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, cu_seqlens: Tensor
) -> tuple[Tensor, Tensor]:
    """A token outside every sequence is not turned."""
    cu_seqlens, tokens = cu_seqlens.to(x.device), torch.arange(x.size(0), device=x.device)
    sequences, is_outside = owners(cu_seqlens, tokens), (tokens < cu_seqlens[0]) | (tokens >= cu_seqlens[-1])
    if isinstance(offsets, Tensor):
        offsets = per_sequence("seqlen_offsets", offsets, x, cu_seqlens.size(0) - 1).to(x.device)[sequences]
    cos, sin = _looked_up(cos, sin, (tokens - cu_seqlens[sequences] + offsets).masked_fill(is_outside, 0))
    return cos.masked_fill(is_outside.unsqueeze(1), 1), sin.masked_fill(is_outside.unsqueeze(1), 0)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,  # noqa: ARG001
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turns each token of bshd or varlen `x` by the row of cos and sin at its position, or back with `conjugate`."""
    _require_shapes(x, cos, sin, cu_seqlens is not None)
    cos, sin = cos.detach(), sin.detach()
    if cu_seqlens is None:
        cos, sin = _batch_angles(x, cos, sin, seqlen_offsets)
    else:
        cos, sin = _varlen_angles(x, cos, sin, seqlen_offsets, cu_seqlens)
    result = turned(x, cos, -sin if conjugate else sin, interleaved)
    if not inplace:
        return result
    # Autograd does not see flash-attn's write either, so callers give leaves, and the views that unbind makes.
    x.data.copy_(result.detach())
    return result if result.requires_grad else x


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Runs `apply_rotary`, whose arguments are in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place, in (B, L, 3, H, D), or in (B, L, H + 2 Hkv, D) with H as `num_heads_q`."""
    q, k, v = split_qkv(qkv, num_heads_q)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, True, seqlen_offsets)
    if not (torch.is_grad_enabled() and qkv.requires_grad):
        return qkv
    return torch.cat([q, k, v], 2).view(qkv.shape)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in place, in (B, L, 2, Hkv, D)."""
    k, v = unstacked("kv", kv, 5)
    k = apply_rotary_emb(k, cos, sin, interleaved, True, seqlen_offsets)
    return torch.stack([k, v], 2) if torch.is_grad_enabled() and kv.requires_grad else kv
