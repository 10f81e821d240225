"""Counts the bytes that context parallelism sends, and derives the shard length at which a link keeps up with a kernel.

    torchrun --standalone --nproc-per-node 4 benchmarks/transfers.py

It runs on the CPU over gloo, since the messages are the same on every back end. Nothing is timed.
"""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn.torch import ring_attention, ulysses_attention
from harness.race import BACKWARD_FLOPS

LINKS = {"NVLink": 450e9, "400 Gb/s": 50e9}  # These are bytes a second in each direction.


@contextlib.contextmanager
def recorded() -> Iterator[list[int]]:
    """Lists the bytes that leave this rank in each transfer."""
    sizes: list[int] = []
    start_batch, start_all_to_all = dist.batch_isend_irecv, dist.all_to_all_single

    def batch(transfers: list[dist.P2POp]) -> Any:
        sizes.append(sum(each.tensor.nbytes for each in transfers if each.op is dist.isend))
        return start_batch(transfers)

    def all_to_all(received: Tensor, sent: Tensor, **keywords: Any) -> Any:
        sizes.append(sent.nbytes - sent[dist.get_rank()].nbytes)
        return start_all_to_all(received, sent, **keywords)

    with mock.patch.multiple(dist, batch_isend_irecv=batch, all_to_all_single=all_to_all):
        yield sizes


def measured(attend: Callable[..., Tensor], shards: list[Tensor]) -> tuple[list[int], list[int]]:
    """Returns the most that any rank sends in each pass: in all, and in one transfer."""
    with recorded() as forward:
        out = attend(*shards)
    with recorded() as backward:
        out.sum().backward()
    most = torch.tensor([[sum(each), max(each, default=0)] for each in (forward, backward)])
    dist.all_reduce(most, dist.ReduceOp.MAX)
    totals, largest = most.T.tolist()
    return totals, largest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=256, help="the tokens of a shard (default: %(default)s)")
    parser.add_argument("--heads", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--kv-heads", type=int, nargs="+", default=[32, 8], help="default: %(default)s")
    parser.add_argument("--dim", type=int, default=128, help="default: %(default)s")
    parser.add_argument("--window", type=int, default=64, help="the windows' left distance (default: %(default)s)")
    parser.add_argument(
        "--tflops",
        type=float,
        nargs=2,
        default=[743, 674],
        help="the kernel's rate in each pass (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")
    dist.init_process_group("gloo")
    length, ranks, window = arguments.length, dist.get_world_size(), (arguments.window, 0)
    # Each call has the blocks of length * length pairs that one of its steps computes, or None if they do not grow.
    calls: dict[str, tuple[Callable[..., Tensor], float | None]] = {
        "ring": (ring_attention, 1),
        "ring, causal, zigzag": (partial(ring_attention, causal=True, order="zigzag"), 0.5),
        "ring, window, contiguous": (partial(ring_attention, window=window), None),
        "ring, window, zigzag": (partial(ring_attention, window=window, order="zigzag"), None),
        "ulysses": (ulysses_attention, ranks),
        "ulysses, causal": (partial(ulysses_attention, causal=True), ranks / 2),
    }
    rows = [["Call", "Hkv", "KiB in a pass", "KiB in a step", *(f"Length on {link}" for link in LINKS)]]
    for kv_heads in arguments.kv_heads:
        shapes = [(1, heads, length, arguments.dim) for heads in (arguments.heads, kv_heads, kv_heads)]
        shards = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        for name, (attend, blocks) in calls.items():
            totals, largest = measured(attend, shards)
            # A ring's backward step has two transfers. Ulysses attention has only one step.
            steps = [largest[0], 2 * largest[1]] if name.startswith("ring") else totals
            cells: list[list[float]] = [[size / 1024 for size in sizes] for sizes in (totals, steps)]
            if blocks is not None:
                operations = 4 * arguments.dim * arguments.heads * length**2 * blocks
                seconds = (
                    operations / arguments.tflops[0] / 1e12,
                    BACKWARD_FLOPS * operations / arguments.tflops[1] / 1e12,
                )
                # The transfer grows with the length, and the kernel's time with its square.
                cells += [
                    [length * size / rate / kernel for size, kernel in zip(steps, seconds, strict=True)]
                    for rate in LINKS.values()
                ]
            rows.append([name, str(kv_heads), *(f"{forward:.0f} / {backward:.0f}" for forward, backward in cells)])
    if dist.get_rank() == 0:
        print("\n".join(" | ".join(row) for row in rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
