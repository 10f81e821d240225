"""Implements flash-attn's decoding step, which applies the rotary embedding, appends to the KV cache and attends."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyattn._attention import attention
from anyattn._parts import append_kv
from anyattn.flash_attn._calls import attend
from anyattn.flash_attn._functions import common_options, has_shifted_lse, shifted_lse
from anyattn.flash_attn._indices import first_outside, host_can_read, narrowed, per_sequence
from anyattn.flash_attn._rotary import turned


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

    def turn(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turns pairs of the first features of bshd `x` by the angles of its (B, L) positions."""
        rows = positions.clamp(0, self.cos.size(0) - 1)
        return turned(x, self.cos[rows], self.sin[rows], self.interleaved)


def _require_together(**pair: Tensor | None) -> None:
    (first_name, first), (second_name, second) = pair.items()
    if (first is None) != (second is None):
        raise ValueError(f"only one of {first_name} and {second_name} is given, but each needs the other")


def page_table_of(
    q: Tensor, batch: int, pages: int, block_table: Tensor | None, cache_batch_idx: Tensor | None
) -> Tensor | None:
    """Treats a contiguous cache with cache_batch_idx as a paged one, which has one page for each batch index."""
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx is given with block_table, which already says where each sequence lies")
        if block_table.ndim != 2 or block_table.size(0) != batch:
            raise ValueError(f"block_table has shape {tuple(block_table.shape)}, but must be ({batch}, max_pages)")
        return narrowed("block_table", block_table, q)
    if cache_batch_idx is None:
        return None
    chosen = per_sequence("cache_batch_idx", cache_batch_idx, q, batch)
    if fault := first_outside("cache_batch_idx", cache_batch_idx, pages - 1):
        raise ValueError(f"{fault}, but the cache's batch size is {pages}")
    return chosen.unsqueeze(1)


def capacity_of(cache: Tensor, table: Tensor | None) -> int:
    return cache.size(1) * (1 if table is None else table.size(1))


def _require_listed_pages(q: Tensor, cache: Tensor, table: Tensor, lengths: Any, options: dict[str, Any]) -> None:
    """Refuses a bad page before anything is appended. A call without heads checks its indices and computes nothing."""
    no_keys, options = cache[:, :, :0], options | {"page_table": table, "kv_lengths": lengths}
    options |= dict.fromkeys(("alibi_slopes", "q_scale", "k_scale", "v_scale"))
    try:
        attention(q[:, :, :0], no_keys, no_keys[..., :1], **options)
    except ValueError as refusal:
        raise ValueError(str(refusal).replace("page_table", "block_table")) from None


def _require_padding_among_keys(leftpad: Tensor, cache_seqlens: int | Tensor, appended: int, capacity: int) -> None:
    """Refuses as much as the host can tell: where it cannot read the lengths, the capacity stands in for them."""
    if not host_can_read(leftpad):
        return
    if not isinstance(cache_seqlens, Tensor):
        counts = [cache_seqlens + appended] * len(leftpad)
    elif host_can_read(cache_seqlens):
        counts = [length + appended for length in cache_seqlens.tolist()]
    else:
        counts = [capacity] * len(leftpad)
    for index, (start, keys) in enumerate(zip(leftpad.tolist(), counts, strict=True)):
        if not 0 <= start <= keys:
            raise ValueError(f"cache_leftpad[{index}] is {start}, but must be from 0 to the sequence's {keys} keys")


def _slots(positions: Tensor, table: Tensor | None, page_size: int) -> Tensor:
    """Returns where (B, L) positions lie in the cache. Those that a bad page holds lie outside it."""
    if table is None:
        table = torch.arange(positions.size(0), device=positions.device).unsqueeze(1)
    columns = (positions // page_size).clamp(0, table.size(1) - 1)
    return table.gather(1, columns).long() * page_size + positions % page_size


def _share_pages(k_cache: Tensor, v_cache: Tensor) -> bool:
    """Tells whether they are views of one pool, some pages apart, as in transformers' continuous batching."""
    if torch.compiler.is_compiling() or k_cache.untyped_storage() is not v_cache.untyped_storage():
        return False
    shift, page = abs(int(v_cache.storage_offset() - k_cache.storage_offset())), k_cache.stride(0)
    return k_cache.shape == v_cache.shape and 0 < shift < page * k_cache.size(0) and shift % page == 0


def _append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, slots: Tensor, options: dict[str, Any]) -> None:
    """New rows that are float8 have been divided by their scales already."""
    k_scale = None if k.dtype == k_cache.dtype else options.get("k_scale")
    v_scale = None if v.dtype == v_cache.dtype else options.get("v_scale")
    if _share_pages(k_cache, v_cache) and (k.shape, k.dtype) == (v.shape, v.dtype):
        # One call would refuse caches that overlap.
        append_kv(k_cache, None, k, None, slots, layout="bshd", k_scale=k_scale)
        append_kv(v_cache, None, v, None, slots, layout="bshd", k_scale=v_scale)
    else:
        append_kv(k_cache, v_cache, k, v, slots, layout="bshd", k_scale=k_scale, v_scale=v_scale)


def _without_fillers(lengths: int | Tensor, table: Tensor | None, appended: int) -> tuple[int | Tensor, int | Tensor]:
    """Returns the lengths, and how many keys each sequence gains.

    transformers fills up a batch with sequences that have no page, and whose length is -1 before their one new key.
    They hold nothing and gain nothing.
    """
    if appended != 1 or table is None or not isinstance(lengths, Tensor):
        return lengths, appended
    if lengths.shape != table.shape[:1] or lengths.device != table.device or not table.size(1):
        return lengths, appended
    is_filler = (lengths == -1) & (table[:, 0] == -1)
    return lengths.masked_fill(is_filler, 0), (~is_filler).int()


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
    options = common_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["batch_invariant"] = num_splits == 1
    operands = (k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    return decoding_step(q, k_cache, v_cache, *operands, rotary_interleaved, return_softmax_lse, options)


def decoding_step(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    rotary_interleaved: bool,
    return_softmax_lse: bool,
    options: dict[str, Any],
) -> Any:
    """Is that function for flash-attn 2 and 3 alike. `options` are anyattn's."""
    _require_consistent(q, k_cache, k, v, rotary_cos, rotary_sin, cache_seqlens)
    table = page_table_of(q, q.size(0), k_cache.size(0), block_table, cache_batch_idx)
    if table is None:  # The cache's batch may be larger than q's.
        k_cache, v_cache = k_cache[: q.size(0)], v_cache[: q.size(0)]
    capacity, appended = capacity_of(k_cache, table), 0 if k is None else k.size(1)
    cache_seqlens, added = _without_fillers(capacity if cache_seqlens is None else cache_seqlens, block_table, appended)
    lengths = lengths_of(cache_seqlens, q, q.size(0), appended, capacity)
    starts = None
    if cache_leftpad is not None:
        starts = per_sequence("cache_leftpad", cache_leftpad, q, q.size(0))
        _require_padding_among_keys(cache_leftpad, cache_seqlens, appended, capacity)
    if block_table is not None and host_can_read(block_table):
        past = lengths if isinstance(cache_seqlens, Tensor) else torch.full(q.shape[:1], cache_seqlens, device="cpu")
        _require_listed_pages(q, k_cache, block_table, past + added, options | {"kv_starts": starts})
    table, lengths = None if table is None else table.to(q.device), lengths.to(q.device)
    starts = None if starts is None else starts.to(q.device)
    if k is not None and v is not None:
        positions = lengths.unsqueeze(1) + torch.arange(appended, device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            rotary = _Rotary(rotary_cos, rotary_sin, rotary_interleaved)
            rotary.require_fit(q.size(3), capacity)
            # Queries that all see the same keys all stand at the first new position.
            steps = q.size(1) if options["causal"] or any(side is not None for side in options["window"]) else 1
            q = rotary.turn(q, lengths.unsqueeze(1) + torch.arange(steps, device=q.device))
            k = rotary.turn(k, positions)
        # A sequence with bad padding or too little room appends nothing, and gets a bad length, and so NaN on a GPU.
        is_bad = (lengths < 0) | (lengths > capacity - appended)
        if starts is not None:
            is_bad = is_bad | (starts < 0) | (starts > lengths + appended)
        slots = _slots(positions, table, k_cache.size(1)).masked_fill(is_bad.unsqueeze(1), -1)
        # A call without queries computes nothing, but refuses bad shapes and types while the caches are still whole.
        attend(attention, q[:, :0], k_cache, v_cache, kv_lengths=torch.zeros_like(lengths), page_table=table, **options)
        _append(k_cache, v_cache, k, v, slots, options)
        lengths = (lengths + (added.to(q.device) if isinstance(added, Tensor) else added)).masked_fill(is_bad, -1)
    options = options | {"kv_lengths": lengths, "kv_starts": starts, "page_table": table}
    if not return_softmax_lse:
        return attend(attention, q, k_cache, v_cache, **options)
    out, lse = attend(attention, q, k_cache, v_cache, return_lse=True, **options)
    if has_shifted_lse(options, capacity):
        lse = shifted_lse(lse, options, (lengths if starts is None else lengths - starts)[:, None, None])
    return out, lse


def _require_consistent(
    q: Tensor,
    k_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: object,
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


def lengths_of(cache_seqlens: int | Tensor, q: Tensor, batch: int, appended: int, capacity: int) -> Tensor:
    if not isinstance(cache_seqlens, (int, torch.SymInt, np.integer)):
        lengths = per_sequence("cache_seqlens", cache_seqlens, q, batch)
        fault = first_outside("cache_seqlens", cache_seqlens, capacity - appended)
        if fault is None:
            return lengths
    elif 0 <= cache_seqlens <= capacity - appended:
        return torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    else:
        fault = f"cache_seqlens is {cache_seqlens}"
    raise ValueError(f"{fault} and {appended} keys are new, but the cache holds {capacity}")
