"""Computes attention over a sequence that is sharded across the ranks of a process group."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn._attention import attention, attention_backward
from anyattn._parts import merge
from anyattn.torch._autograd import refuse_second_derivative
from anyattn.torch._dispatch import autocast
from anyattn.torch._tensors import QUANTISED

_ALL = slice(None)


class _Block(NamedTuple):
    """A block is the part of this rank's queries and of one rank's keys that holds every visible pair of them."""

    rows: slice = _ALL
    keys: slice = _ALL
    causal: bool = False


class _Ring:
    def __init__(self, group: "dist.ProcessGroup | None", causal: bool, order: str) -> None:
        self.group, self.causal, self.order = group, causal, order
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def pass_on(self, *tensors: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        """Starts sending to the next rank. The result waits for what the previous rank sent, and returns it."""
        if self.size == 1:
            return lambda: tensors
        received = tuple(map(torch.empty_like, tensors))
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        transfers = [dist.P2POp(dist.isend, each, group=self.group, group_peer=after) for each in tensors]
        transfers += [dist.P2POp(dist.irecv, each, group=self.group, group_peer=before) for each in received]
        requests = dist.batch_isend_irecv(transfers)

        def wait() -> tuple[Tensor, ...]:
            for request in requests:
                request.wait()
            transfers.clear()  # They kept the sent tensors alive.
            return received

        return wait

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[_Block | None, Tensor, Tensor]]:
        """Yields each rank's k and v, this one's first. The next pair travels while the caller works on this one."""
        k, v = k.contiguous(), v.contiguous()
        for step in range(self.size):
            arrival = self.pass_on(k, v) if step + 1 < self.size else None
            yield self._block((self.rank - step) % self.size, k.size(2)), k, v
            if arrival is not None:
                k, v = arrival()

    def _block(self, source: int, length: int) -> _Block | None:
        if not self.causal or source == self.rank:
            return _Block(causal=self.causal)
        if self.order == "contiguous":
            return _Block() if source < self.rank else None
        # A lower rank's first chunk precedes both of ours, and its second follows both. A higher rank's lie between.
        return _Block(keys=slice(length // 2)) if source < self.rank else _Block(rows=slice(length // 2, None))

    def require_agreement(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Ranks that disagreed would hang or misread one another's messages, so all of them raise."""
        dtype = zlib.crc32(str(k.dtype).encode())
        own = [*q.shape, *k.shape, *v.shape, dtype, self.causal, self.order == "zigzag"]
        gathered = torch.empty(self.size, len(own), dtype=torch.int64, device=q.device)
        dist.all_gather(list(gathered), torch.tensor(own, device=q.device), group=self.group)
        first, *others = gathered.tolist()
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(
                    f"rank {rank} has q {other[:4]} and k {other[4:8]}, and rank 0 has {first[:4]} and {first[4:8]}, "
                    "but all ranks must have the same shapes, dtype, causal and order"
                )


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: _Ring) -> Tensor:
        total = None  # It is kept in f32, so that the number of ranks adds no rounding.
        for block, keys, values in ring.circulate(k, v):
            if block is None:
                continue
            seen = (keys[:, :, block.keys], values[:, :, block.keys])
            part, part_lse = attention(q[:, :, block.rows], *seen, causal=block.causal, return_lse=True)
            if total is None:
                total, lse = part.float(), part_lse
            else:
                rows, rows_lse = total[:, :, block.rows], lse[:, :, block.rows]
                rows[:], rows_lse[:] = merge([rows, part.float()], [rows_lse, part_lse])
        assert total is not None  # Every rank sees its own keys.
        out = total.to(q.dtype)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        return *_RingGradients.apply(d_out, *ctx.saved_tensors, ctx.ring), None  # type: ignore[return-value]


class _RingGradients(torch.autograd.Function):
    """The sums of dk and dv follow k and v around the ring, one step behind, and end with their owner."""

    @staticmethod
    def forward(
        _ctx: Any, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, ring: _Ring
    ) -> tuple[Tensor, ...]:
        dq, dk, dv = (each.new_zeros(each.shape, dtype=torch.float32) for each in (q, k, v))
        arrival = None
        for block, keys, values in ring.circulate(k, v):
            if block is not None:
                d_out_rows, q_rows, out_rows, lse_rows = (each[:, :, block.rows] for each in (d_out, q, out, lse))
                seen = (keys[:, :, block.keys], values[:, :, block.keys])
                part = attention_backward(d_out_rows, q_rows, *seen, out_rows, lse_rows, causal=block.causal)
            if arrival is not None:
                dk, dv = arrival()
            if block is not None:
                dq[:, :, block.rows] += part.dq
                dk[:, :, block.keys] += part.dk
                dv[:, :, block.keys] += part.dv
            arrival = ring.pass_on(dk, dv)
        assert arrival is not None
        return tuple(each.to(q.dtype) for each in (dq, *arrival()))

    backward = staticmethod(refuse_second_derivative)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    causal: bool = False,
    order: Literal["contiguous", "zigzag"] = "contiguous",
) -> Tensor:
    """Computes this rank's rows of attention over the keys of all ranks, each of which calls it, and later backward.

    Args:
        q: This rank's shard of the queries is (B, H, L, D). Every rank's has the same shape.
        k: Its shard of the keys is (B, Hkv, L, D).
        v: Its shard of the values is (B, Hkv, L, Dv).
        group: By default every process takes part.
        causal: A query sees no later key of the whole sequence.
        order: Rank r of W holds chunk r of W; or with "zigzag" chunks r and 2W - 1 - r of 2W, one after the other,
            which gives every rank the same causal work.
    """
    if order not in ("contiguous", "zigzag"):
        raise ValueError(f"order is {order!r}, but must be 'contiguous' or 'zigzag'")
    inputs = {"q": q, "k": k, "v": v}
    for name, tensor in inputs.items():
        if tensor.ndim != 4:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but needs 4 axes: batch, heads, length, head dim"
            )
    autocast(inputs)
    q, k, v = inputs.values()
    ring = _Ring(group, causal, order)
    if ring.rank < 0:
        raise ValueError("group does not include this process")
    ring.require_agreement(q, k, v)
    if k.dtype in QUANTISED:
        raise ValueError(f"k is {k.dtype}, but ring attention takes no quantised operands")
    for name, tensor in {"q": q, "v": v}.items():
        if tensor.dtype != k.dtype:
            raise ValueError(f"{name} is {tensor.dtype}, but must be {k.dtype}, as k is")
    if causal and q.size(2) != k.size(2):
        raise ValueError(f"q has length {q.size(2)} and k {k.size(2)}, but a causal ring needs them equal")
    if order == "zigzag" and q.size(2) % 2:
        raise ValueError(f"q has length {q.size(2)}, but a zigzag shard is two equal chunks")
    return _RingAttention.apply(q, k, v, ring)  # type: ignore[no-any-return]
