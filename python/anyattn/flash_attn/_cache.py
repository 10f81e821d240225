"""flash-attn's decoding step: rotate, append and attend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._attention import attention
from anyattn._parts import append_kv
from anyattn.flash_attn._functions import translated


class _Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool

    def require_fit(self, head_dim: int, capacity: int) -> None:
        shape = tuple(self.cos.shape)
        if len(shape) != 2 or self.sin.shape != shape or shape[0] < capacity or 2 * shape[1] > head_dim:
            raise ValueError(
                f"rotary_cos and rotary_sin have shapes {shape} and {tuple(self.sin.shape)}, but need one shape, with "
                f"a row for each of the cache's {capacity} positions and at most {head_dim // 2} columns"
            )

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turns pairs of the first features of bshd `x` by the angles of its (B, L) positions."""
        rows, half = positions.clamp(0, self.cos.size(0) - 1), self.cos.size(1)
        cos, sin = self.cos[rows].float().unsqueeze(2), self.sin[rows].float().unsqueeze(2)
        axis, pairs = (-1, (half, 2)) if self.interleaved else (-2, (2, half))
        first, second = x[..., : 2 * half].unflatten(-1, pairs).unbind(axis)
        turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2)
        return torch.cat([turned.to(x.dtype), x[..., 2 * half :]], -1)


def _require_together(**pair: Tensor | None) -> None:
    (first_name, first), (second_name, second) = pair.items()
    if (first is None) != (second is None):
        raise ValueError(f"only one of {first_name} and {second_name} is given, but each needs the other")


def _per_entry(name: str, values: Tensor, q: Tensor) -> Tensor:
    if values.shape != q.shape[:1] or values.is_floating_point():
        raise ValueError(f"{name} is {values.dtype} of shape {tuple(values.shape)}, but must be {q.size(0)} integers")
    return values.to(q.device)


def _page_table(q: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor | None:
    """To choose among a contiguous cache's entries is to page it, with one page for each."""
    if cache_batch_idx is None:
        if block_table is not None and (block_table.ndim != 2 or block_table.size(0) != q.size(0)):
            raise ValueError(f"block_table has shape {tuple(block_table.shape)}, but must be ({q.size(0)}, max_pages)")
        return block_table
    if block_table is not None:
        raise ValueError("cache_batch_idx is given with block_table, which already says where each entry lies")
    return _per_entry("cache_batch_idx", cache_batch_idx, q).unsqueeze(1)


def _slots(positions: Tensor, table: Tensor | None, page_size: int) -> Tensor:
    """Where (B, L) positions lie in the cache; -1 outside an entry's room."""
    if table is None:
        table = torch.arange(positions.size(0), device=positions.device).unsqueeze(1)
    columns = positions // page_size
    inside = columns.clamp(0, table.size(1) - 1)
    return (table.gather(1, inside).long() * page_size + positions % page_size).where(columns == inside, -1)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the bshd caches at `cache_seqlens`, and attends over them. It has no backward pass."""
    _require_consistent(q, k_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, num_splits)
    options = translated(softmax_scale, causal, window_size, softcap, alibi_slopes)
    table = _page_table(q, block_table, cache_batch_idx)
    if table is None:  # spare entries are allowed
        k_cache, v_cache = k_cache[: q.size(0)], v_cache[: q.size(0)]
    capacity = k_cache.size(1) * (1 if table is None else table.size(1))
    lengths = _lengths(cache_seqlens, q, 0 if k is None else k.size(1), capacity)
    if cache_leftpad is not None:
        starts = _per_entry("cache_leftpad", cache_leftpad, q)
        options["mask"] = torch.arange(capacity, device=q.device) >= starts[:, None, None, None]
    if k is not None and lengths is not None:
        positions = lengths.unsqueeze(1) + torch.arange(k.size(1), device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            rotary = _Rotary(rotary_cos, rotary_sin, rotary_interleaved)
            rotary.require_fit(q.size(3), capacity)
            # Queries that all see the same keys all stand at the first new position.
            steps = q.size(1) if causal or max(window_size) >= 0 else 1
            q, k = rotary(q, lengths.unsqueeze(1) + torch.arange(steps, device=q.device)), rotary(k, positions)
        append_kv(k_cache, v_cache, k, v, _slots(positions, table, k_cache.size(1)), layout="bshd")
        lengths = lengths + k.size(1)
    options |= {"kv_lengths": lengths, "page_table": table, "batch_invariant": num_splits == 1}
    return attention(q, k_cache, v_cache, return_lse=return_softmax_lse, **options)


def _require_consistent(
    q: Tensor,
    k_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: object,
    num_splits: int,
) -> None:
    _require_together(k=k, v=v)
    _require_together(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    for name, tensor in {"q": q, "k_cache": k_cache, "k": k}.items():
        if tensor is not None and tensor.ndim != 4:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but needs 4 axes: batch, length, heads, head dim"
            )
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos is given without k and v, but it applies only when appending")
    if k is not None and cache_seqlens is None:
        raise ValueError("k is given without cache_seqlens, which says where it goes")
    if num_splits not in (0, 1):
        raise ValueError(
            f"num_splits is {num_splits}, but must be 0, or 1 for batch invariance; anyattn picks its splits"
        )


def _lengths(cache_seqlens: int | Tensor | None, q: Tensor, appended: int, capacity: int) -> Tensor | None:
    if cache_seqlens is None:
        return None
    if isinstance(cache_seqlens, Tensor):
        return _per_entry("cache_seqlens", cache_seqlens, q)
    if not 0 <= cache_seqlens <= capacity - appended:
        raise ValueError(
            f"cache_seqlens is {cache_seqlens} and {appended} keys are new, but the cache holds {capacity}"
        )
    return torch.full(q.shape[:1], cache_seqlens, dtype=torch.int32, device=q.device)
