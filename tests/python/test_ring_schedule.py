"""The plan of a ring is right for groups larger than the other tests can start."""

import itertools
import random

import numpy as np
import pytest

from anyattn.torch._parallel.partition import partition, tokens_of
from anyattn.torch._parallel.schedule import Geometry, schedule


def packed(ranks, order, offsets, left=None, right=0):
    sizes, shard = tuple(np.diff(offsets).tolist()), offsets[-1] // ranks
    zeros = (0,) * len(sizes)
    return Geometry(ranks, order, shard, shard, tuple(offsets), sizes, zeros, sizes, zeros, left, right, False)


def uneven_documents(total, count, seed=0):
    return [0, *sorted(random.Random(seed).sample(range(1, total), count - 1)), total]


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize("window", [(None, None), (None, 0), (9, 0), (3, 50)])
def test_every_send_meets_a_receive_of_its_size_in_the_same_step(order, window):
    """NCCL would hang on any other."""
    for ranks in (2, 5, 16):
        geometry = packed(ranks, order, uneven_documents(160, 7), *window)
        plans = [schedule(geometry, rank).steps for rank in range(ranks)]
        assert any(step.sent for plan in plans for step in plan[1:])
        for rank, index in itertools.product(range(ranks), repeat=2):
            step = plans[rank][index]
            theirs = plans[step.target][index]
            assert (theirs.source, theirs.received) == (rank, step.sent)


def test_a_window_leaves_only_the_steps_of_the_neighbours():
    def busy_steps(order):
        steps = schedule(packed(16, order, [0, 16 * 64], left=20), 5).steps
        return [index for index, step in enumerate(steps) if step.blocks or step.sent]

    assert busy_steps("contiguous") == [0, 1]
    assert busy_steps("zigzag") == [0, 1, 15]


def test_a_causal_zigzag_step_is_one_call_and_only_the_first_is_masked():
    steps = schedule(packed(8, "zigzag", uneven_documents(8192, 9)), 3).steps
    assert [[block.is_masked for block in step.blocks] for step in steps] == [[True]] + [[False]] * 7


@pytest.mark.parametrize("seed", range(3))
def test_zigzag_balances_the_causal_work_of_any_documents(seed):
    ranks, offsets = 8, uneven_documents(65536, 12, seed)
    keys_seen = np.concatenate([np.arange(1, size + 1) for size in np.diff(offsets)])

    def imbalance(order):
        work = [keys_seen[tokens_of(chunks, offsets)].sum() for chunks in partition(8192, ranks, order, offsets)]
        return max(work) / np.mean(work)

    assert imbalance("zigzag") < 1.005
    assert imbalance("contiguous") > 1.3
