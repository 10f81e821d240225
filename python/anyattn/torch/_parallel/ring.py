"""Defines ring attention, in which the queries stay on their rank and the keys and values travel."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from anyattn._library import INT32_MAX
from anyattn._options import Keywords
from anyattn.torch._parallel.call import PER_SEQUENCE, Call, agreed
from anyattn.torch._parallel.partition import Integers, Order, partition, require_offsets, require_order, tokens_of
from anyattn.torch._parallel.peers import Peers
from anyattn.torch._parallel.ring_passes import Ring
from anyattn.torch._parallel.schedule import Geometry, schedule
from anyattn.torch._saving import keep_discrete, saved_tensors
from anyattn.torch._tensors import TENSORS

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, names: tuple[str, ...], *tensors: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = tensors[:3]
        out, lse = ring.forward(q, k, v, dict(zip(names, tensors, strict=True)))
        ctx.ring, ctx.names = ring, names
        ctx.save_for_backward(*tensors, out, lse)
        ctx.set_materialize_grads(False)
        keep_discrete(ctx, (*tensors, out, lse))
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        saved = saved_tensors(ctx)
        bias_grad = "bias" in ctx.names and ctx.needs_input_grad[2 + ctx.names.index("bias")]
        d_out = torch.zeros_like(saved[-2]) if d_out is None else d_out
        return None, None, *_RingGradients.apply(ctx.ring, ctx.names, bias_grad, d_out, d_lse, *saved)


class _RingGradients(torch.autograd.Function):
    """Backward is a function of its own, so that a second derivative raises where it would silently be missing."""

    @staticmethod
    def forward(
        _ctx: Any,
        ring: Ring,
        names: tuple[str, ...],
        bias_grad: bool,
        d_out: Tensor,
        d_lse: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor | None, ...]:
        saved = dict(zip((*names, "out", "lse"), tensors, strict=True))
        return tuple(map(ring.backward((d_out, d_lse), saved, bias_grad).get, names))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> NoReturn:  # noqa: ARG004 (Function names them so.)
        raise RuntimeError("ring_attention has no double backward: its gradients cannot be differentiated again")


def _counts(call: Call, name: str, default: Integers, most: Integers) -> Integers:
    if name not in call.operands:
        return default
    counts = call.operands[name].numpy().astype(np.int64)
    if (is_bad := (counts < 0) | (counts > most)).any():
        index = is_bad.argmax()
        raise ValueError(f"{name}[{index}] is {counts[index]}, but must be from 0 to {most[index]}")
    return counts


def _geometry(call: Call, order: Order) -> Geometry:
    options, lengths = call.options, (call.q.size(2), call.k.size(2))
    offsets = None if call.cu_seqlens is None else tuple(call.cu_seqlens.tolist())
    rows, keys = (
        np.full(call.sequences, call.ranks * length, np.int64) if offsets is None else np.diff(offsets)
        for length in lengths
    )
    rows, keys = _counts(call, "q_lengths", rows, rows), _counts(call, "kv_lengths", keys, keys)
    starts = _counts(call, "kv_starts", np.zeros_like(keys), keys)
    if "q_offsets" in call.operands:
        q_offsets = call.operands["q_offsets"].numpy().astype(np.int64)
    else:
        q_offsets = keys - rows if options.q_offset is None else np.full_like(keys, options.q_offset)
    # A block adds the positions of its first row and key, and its offset must still fit in 32 bits.
    most = INT32_MAX - call.ranks * max(lengths)
    if q_offsets.size and not -most <= q_offsets.min() <= q_offsets.max() <= most:
        raise ValueError(f"q_offset is {q_offsets}, but a ring of this length needs it within {most} of 0")
    left, right = (
        None if each is None else operator.index(each)
        for each in (options.window_left, 0 if options.causal else options.window_right)
    )
    return Geometry(
        call.ranks,
        order,
        *lengths,
        offsets,
        tuple(rows.tolist()),
        tuple(starts.tolist()),
        tuple(keys.tolist()),
        tuple(q_offsets.tolist()),
        left,
        right,
        reads_positions=not {"alibi_slopes", "mask", "bias", "key_ranges", "relative_bias"}.isdisjoint(call.operands),
    )


@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    order: Order = "contiguous",
    cu_seqlens: Any = None,
    return_lse: Literal[False] = False,
    **options: Unpack[Keywords],
) -> Tensor: ...
@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    order: Order = "contiguous",
    cu_seqlens: Any = None,
    return_lse: Literal[True],
    **options: Unpack[Keywords],
) -> tuple[Tensor, Tensor]: ...
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    order: Order = "contiguous",
    cu_seqlens: Any = None,
    **options: Any,
) -> Any:
    """Computes this rank's rows of attention over the keys of all ranks, each of which calls it, and later backward.

    Args:
        q: This rank's shard of the queries is (B, H, L, D), or packed (L, H, D). Every rank's has the same shape.
        k: Its shard of the keys has Hkv heads.
        v: Its shard of the values has Hkv heads of Dv.
        group: By default every process takes part.
        order: Rank r of W holds chunk r of W. With "zigzag" it holds chunks r and 2W - 1 - r of 2W, of the sequence or
            of each document, which gives every rank the same causal work. `shard_indices` lists the tokens.
        cu_seqlens: These offsets say where each document of the whole packed sequence begins, and where the last ends.
        options: They are those of `anyattn.attention` over the whole sequence, and the same on every rank. Dropout,
            `batch_invariant`, `block_mask`, `out` and the options of caches and of `key_indices` are refused. The
            gradients of sinks and of either bias are this rank's part of a sum over all ranks.

    Returns:
        The result is this rank's rows of out, or with `return_lse` of out and lse.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(ring_attention)(
            q, k, v, group=group, order=order, cu_seqlens=cu_seqlens, **options
        )
    peers = Peers(group)

    def prepare() -> tuple[tuple[Call, Geometry], dict[str, str]]:
        require_order(order)
        call = Call("ring_attention", peers.size, {"q": q, "k": k, "v": v}, options | {"cu_seqlens": cu_seqlens})
        if call.options.batch_invariant:
            raise ValueError("ring_attention takes no batch_invariant, because a row's bits depend on the shards")
        if call.block_mask is not None:
            raise ValueError("ring_attention takes no block_mask, whose blocks its steps would cut; give key_ranges")
        if cu_seqlens is not None and "key_ranges" in call.operands:
            raise ValueError("ring_attention takes no key_ranges with cu_seqlens; state the documents as ranges too")
        if order == "zigzag" and cu_seqlens is None and call.q.size(2) % 2:
            raise ValueError(f"q has length {call.q.size(2)}, but a zigzag shard is two equal chunks")
        call.read_indices()
        return (call, _geometry(call, order)), call.statement() | {"order": order}

    call, geometry = agreed(peers, q, prepare)
    tensors = {"q": call.q, "k": call.k, "v": call.v}
    tensors |= {name: tensor for name, tensor in call.operands.items() if name not in PER_SEQUENCE}
    if "key_ranges" in tensors:  # Each step would otherwise upload its own.
        tensors["key_ranges"] = tensors["key_ranges"].to(q.device)
    ring = Ring(peers, schedule(geometry, peers.rank), call.numbers, call.band)
    return call.results(*_RingAttention.apply(ring, tuple(tensors), *tensors.values()))


def shard_indices(
    length: int, *, group: dist.ProcessGroup | None = None, order: Order = "contiguous", cu_seqlens: Any = None
) -> Tensor:
    """Lists the tokens of a sequence of `length` that this rank holds, in the order of its shard, as a CPU tensor.

    The other arguments are those of `ring_attention`, and the default order is also that of `ulysses_attention`.
    """
    require_order(order)
    peers, length = Peers(group), operator.index(length)
    chunks = 2 * peers.size if order == "zigzag" and cu_seqlens is None else peers.size
    if length < 0 or length % chunks:
        raise ValueError(f"length is {length}, but must be a multiple of {chunks}, so that the shards are equal")
    offsets = [0, length]
    if cu_seqlens is not None:
        given = TENSORS.converted("cu_seqlens_q", cu_seqlens, "int32", torch.empty(0, device="cpu")).numpy()
        require_offsets(given.astype(np.int64), length)
        offsets = given.tolist()
    return torch.from_numpy(tokens_of(partition(length // peers.size, peers.size, order, offsets)[peers.rank], offsets))
