"""When a rank dies or raises in the middle of a call, the others raise, although they all stay alive."""

import os
from functools import partial

import pytest
import torch.distributed as dist

from anyattn import _native
from anyattn.torch import ring_attention, ulysses_attention
from ranks import Ranks
from reference import leaves, operands

METHODS = {"ring": partial(ring_attention, order="zigzag", causal=True), "ulysses": ulysses_attention}


def train(group, device, method, fault, kernel_calls):
    """Rank 2 meets its fault in place of its kernel call of that number, or with None before the first step."""
    shards, attend, calls = leaves(*operands(device, lengths=(8, 8))), _native.attend, []

    def faulty(*arguments):
        calls.append(arguments)
        if len(calls) == kernel_calls:
            if fault == "raises":
                raise MemoryError("the kernel found no memory")
            os._exit(1)
        return attend(*arguments)

    dist.barrier(group)  # Every rank has finished connecting.
    if dist.get_rank(group) == 2:
        if kernel_calls is None:
            os._exit(1)
        _native.attend = faulty
    try:
        for _ in range(2):  # A rank that needs nothing more from rank 2 finishes its step, and fails in the next.
            METHODS[method](*shards, group=group).sum().backward()
    except (RuntimeError, MemoryError) as error:
        return "MemoryError" if isinstance(error, MemoryError) else "RuntimeError"
    return "finished"


# The first kernel call checks the options. A ring of four then makes four in each pass, and Ulysses attention one.
@pytest.mark.parametrize(
    ("method", "fault", "kernel_calls"),
    [
        ("ring", "dies", None),
        ("ring", "dies", 3),
        ("ring", "dies", 7),
        ("ring", "raises", 2),
        ("ring", "raises", 8),
        ("ulysses", "dies", None),
        ("ulysses", "dies", 2),
        ("ulysses", "dies", 3),
    ],
)
def test_the_other_ranks_raise(tmp_path, method, fault, kernel_calls):
    ranks = Ranks(4, "cpu", lambda: tmp_path)
    try:
        outcomes = ranks.run(4, train, method, fault, kernel_calls)
    finally:
        ranks.stop()
    assert outcomes.pop(2) == ("died" if fault == "dies" else "MemoryError")
    assert outcomes == ["RuntimeError"] * 3
