"""Defines Ulysses attention, in which the ranks trade their tokens of all heads for all tokens of some heads."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn._attention import attention, attention_varlen
from anyattn._block_mask import BlockMask
from anyattn._options import Keywords
from anyattn.torch._parallel.call import Call, agreed, as_varlen, from_varlen
from anyattn.torch._parallel.peers import Peers

if TYPE_CHECKING:
    from typing_extensions import Unpack

_HEAD_AXIS = {"sinks": -1, "alibi_slopes": -1, "mask": 1, "bias": 1, "key_ranges": 1, "relative_bias": 0}


class _GatherTokens(torch.autograd.Function):
    """Turns each (B, H, L, D) into (B, H / W, W * L, D). The results are views of what arrives."""

    @staticmethod
    def forward(ctx: Any, peers: Peers, *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.peers = peers
        by_rank = [each.unflatten(1, (peers.size, each.size(1) // peers.size)) for each in shards]
        received = peers.all_to_all([each.permute(1, 3, 0, 2, 4) for each in by_rank])
        return tuple(each.flatten(0, 1).permute(1, 2, 0, 3) for each in received)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, *map(_heads_joined, _ScatterTokens.apply(ctx.peers, *gradients))


class _ScatterTokens(torch.autograd.Function):
    """Turns each (B, H / W, W * L, D) into (W, L, B, H / W, D), which has this rank's tokens of each rank's heads."""

    @staticmethod
    def forward(ctx: Any, peers: Peers, *wholes: Tensor) -> tuple[Tensor, ...]:
        ctx.peers = peers
        by_rank = [each.unflatten(2, (peers.size, each.size(2) // peers.size)) for each in wholes]
        return tuple(peers.all_to_all([each.permute(2, 3, 0, 1, 4) for each in by_rank]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, *_GatherTokens.apply(ctx.peers, *map(_heads_joined, gradients))


def _heads_joined(by_rank: Tensor, tokens_first: bool = True) -> Tensor:
    """Copies a result of `_ScatterTokens` to (B, H, L, D), whose memory is bshd or else bhsd."""
    if tokens_first:
        return by_rank.permute(2, 1, 0, 3, 4).contiguous().flatten(2, 3).transpose(1, 2)
    return by_rank.permute(2, 0, 3, 1, 4).contiguous().flatten(1, 2)


def _attend_own_heads(call: Call, rank: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    keywords, heads = call.keywords(), q.size(1)
    for name, axis in _HEAD_AXIS.items():
        if name in keywords and keywords[name].size(axis) > 1:
            keywords[name] = keywords[name].narrow(axis, rank * heads, heads)
    if (mask := call.block_mask) is not None:
        blocks = mask.blocks[:, rank * heads : (rank + 1) * heads] if mask.blocks.shape[1] > 1 else mask.blocks
        keywords["block_mask"] = BlockMask(blocks, mask.patterns, (mask.extents[0], None, *mask.extents[2:]))
    if call.cu_seqlens is None:
        return attention(q, k, v, return_lse=True, **keywords)
    if "key_ranges" in keywords:
        keywords["key_ranges"] = keywords["key_ranges"][0]
    offsets = call.cu_seqlens
    if offsets.is_cpu and offsets.numel() > 1:
        keywords["max_seqlen_q"] = keywords["max_seqlen_k"] = int(offsets.diff().max()) or None
        if q.is_cuda:  # They have been checked, and the host does not wait for a copy from pinned memory.
            offsets = offsets.contiguous().pin_memory().to(q.device, non_blocking=True)
    q, k, v = map(as_varlen, (q, k, v))
    out, lse = attention_varlen(q, k, v, offsets, offsets, return_lse=True, **keywords)
    return from_varlen(out), lse[None]


@overload
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    cu_seqlens: Any = None,
    return_lse: Literal[False] = False,
    **options: Unpack[Keywords],
) -> Tensor: ...
@overload
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    cu_seqlens: Any = None,
    return_lse: Literal[True],
    **options: Unpack[Keywords],
) -> tuple[Tensor, Tensor]: ...
def ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, *, group: dist.ProcessGroup | None = None, **options: Any
) -> Any:
    """Computes what `ring_attention` does on contiguous shards, by an all-to-all over the heads before and after.

    Args:
        q: Rank r of W holds chunk r of the queries, (B, H, L, D) or packed (L, H, D). W must divide H.
        k: Its chunk of the keys has Hkv heads, which are repeated if W does not divide Hkv.
        v: Its chunk of the values has Hkv heads of Dv.
        group: By default every process takes part.
        options: They are those of `ring_attention`, with `cu_seqlens`, `block_mask` and `batch_invariant` but
            without `order`.

    Returns:
        The result is this rank's rows of out, or with `return_lse` of out and lse.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(ulysses_attention)(q, k, v, group=group, **options)
    peers = Peers(group)

    def prepare() -> tuple[Call, dict[str, str]]:
        call = Call("ulysses_attention", peers.size, {"q": q, "k": k, "v": v}, options)
        if call.q.size(1) % peers.size:
            raise ValueError(
                f"q has {call.q.size(1)} heads, which {peers.size} ranks cannot share equally; use ring_attention"
            )
        return call, call.statement()

    call = agreed(peers, q, prepare)
    if peers.size == 1:
        return call.results(*_attend_own_heads(call, 0, call.q, call.k, call.v))
    copies = peers.size // math.gcd(call.k.size(1), peers.size)
    k, v = (each[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for each in (call.k, call.v))
    out, lse = _attend_own_heads(call, peers.rank, *_GatherTokens.apply(peers, call.q, k, v))
    out, *others = _ScatterTokens.apply(peers, out, *([lse[..., None]] if call.return_lse else []))
    own_lse = _heads_joined(others[0], tokens_first=False).squeeze(3) if others else None
    return call.results(_heads_joined(out, tokens_first=call.q.stride(2) > call.q.stride(1)), own_lse)
