"""Moves tensors between the ranks of a process group, and sees that a fault on one rank raises on all."""

import contextlib
import datetime
import json
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_STATEMENT_BYTES = 2048  # This holds every option, since an array is stated by a checksum.
_UNSENT_TAG = 0x616E79

Wait = Callable[[], list[Tensor]]

_connected: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Peers:
    """Every rank must start its transfers in the same order, since NCCL matches them by nothing else."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        if hasattr(group, "get_group"):
            raise TypeError("group is a DeviceMesh, but must be a ProcessGroup, such as its get_group() gives")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not include this process")
        self._backends = dict(each.split(":") for each in dist.get_backend_config(group).split(","))

    def connect(self, device: torch.device) -> None:
        """A group's first NCCL operation needs all of its ranks, and a batch of transfers may leave some out."""
        group = self.group or dist.group.WORLD
        if self.size > 1 and device.type != "cpu" and group is not None and group not in _connected:
            dist.all_reduce(torch.zeros(1, device=device), group=group)
            _connected.add(group)

    def swap(self, sent: Sequence[Tensor], target: int, received: list[Tensor], source: int) -> Wait:
        """Starts both transfers. The result waits for them and returns `received`; on NCCL only the stream waits.

        They are one batch, because NCCL would deadlock if every rank's send stood in line before its receive.
        """
        transfers = [dist.P2POp(dist.isend, each.contiguous(), group=self.group, group_peer=target) for each in sent]
        transfers += [dist.P2POp(dist.irecv, each, group=self.group, group_peer=source) for each in received]
        requests = dist.batch_isend_irecv(transfers) if transfers else []

        def wait() -> list[Tensor]:
            while requests:
                requests.pop().wait()
            transfers.clear()  # They kept the sent tensors alive.
            return received

        return wait

    def all_to_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Sends index r of each tensor's first axis to rank r, and returns what arrives, by rank."""
        sent, received = [], []
        requests: list[Any] = []
        with self.failing_together():
            for tensor in tensors:
                sent.append(tensor.contiguous())
                received.append(torch.empty_like(sent[-1]))
                requests.append(dist.all_to_all_single(received[-1], sent[-1], group=self.group, async_op=True))
            for request in requests:
                request.wait()
        return received

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """A rank that leaves this block by an error hangs up, or those that expect its messages would go on waiting."""
        try:
            yield
        except BaseException:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        """gloo has no call for this, but closes all of a rank's connections when one of its receives times out."""
        if self._backends.get("cpu") != "gloo":
            return
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                request = dist.irecv(torch.empty(1, device="cpu"), group=self.group, tag=_UNSENT_TAG, group_src=peer)
                if request is not None:
                    request.wait(datetime.timedelta(milliseconds=1))

    def _gathered(self, statement: Mapping[str, str], device: torch.device | None) -> list[dict[str, str]]:
        text = bytearray(json.dumps(statement).encode().ljust(_STATEMENT_BYTES))
        own = torch.frombuffer(text, dtype=torch.uint8)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.failing_together())
            if "cpu" not in self._backends:
                if device is None or device.type != "cuda":
                    device = torch.device("cuda", torch.cuda.current_device())
                # On a stream of its own, the host does not wait for the kernels that the caller has queued.
                stack.enter_context(torch.cuda.stream(_side_stream(device)))
                own = own.to(device)
            gathered = own.new_empty(self.size, _STATEMENT_BYTES)
            dist.all_gather(list(gathered), own, group=self.group, async_op=True).wait()
            return [json.loads(row.tobytes()) for row in gathered.cpu().numpy()]

    def refuse(self, error: Exception, device: torch.device | None) -> None:
        """Takes the place of `require_agreement` on a rank whose own arguments are wrong, so that the others raise."""
        if self.size > 1:
            reason = str(error).encode("ascii", "replace").decode()
            self._gathered({"refusal": " ".join(reason.split())[: _STATEMENT_BYTES // 8]}, device)

    def require_agreement(self, statement: Mapping[str, str], device: torch.device | None) -> None:
        """Ranks that disagreed would hang or misread one another's messages, so all of them raise."""
        if self.size == 1:
            return
        statements = self._gathered(statement, device)
        for rank, other in enumerate(statements):
            if "refusal" in other:
                raise ValueError(f"rank {rank} refused the call: {other['refusal']}")
        for rank, other in enumerate(statements):
            for name in statements[0] | other:
                given, first = (each.get(name, "unset") for each in (other, statements[0]))
                if given != first:
                    raise ValueError(
                        f"rank {rank} has {name} {given}, and rank 0 has {first}, "
                        "but all ranks must have the same shapes, dtype and options"
                    )
