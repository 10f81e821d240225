"""The example and the benchmark of context parallelism run under torchrun."""

import re

import pytest

from ranks import torchrun


@pytest.mark.parametrize(
    ("method", "processes"),
    [("ring", 2), pytest.param("ring", 3, marks=pytest.mark.slow), pytest.param("ulysses", 4, marks=pytest.mark.slow)],
)
def test_sharded_training_follows_the_loss_of_one_process(method, processes):
    printed = torchrun(processes, "examples/train_sharded.py", "--method", method, "--steps", 10, "--check")
    losses = [
        tuple(map(float, pair)) for pair in re.findall(rf"loss (\S+) on {processes} ranks, (\S+) on one", printed)
    ]
    assert len(losses) == 2
    assert all(sharded == pytest.approx(alone, abs=2e-3) for sharded, alone in losses)
    assert losses[-1][0] < 0.7 * losses[0][0]


@pytest.mark.slow
def test_the_benchmark_counts_the_bytes_of_a_shard():
    shape = ["--length", 64, "--heads", 4, "--kv-heads", 2, "--dim", 32, "--window", 8]
    printed = torchrun(2, "benchmarks/transfers.py", *shape, "--tflops", 900, 900).splitlines()
    # A shard's k and v are 2 * 2 * 64 * 32 elements of two bytes. The length is Hkv / H times the ratio of the rates.
    assert "ring | 2 | 16 / 32 | 16 / 32 | 1000 / 800 | 9000 / 7200" in printed
    assert "ring, window, contiguous | 2 | 2 / 2 | 2 / 4" in printed
