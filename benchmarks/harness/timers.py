"""A timer wraps a step that has run once already; each call of it gives one sample of the seconds per step."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

Step = Callable[[], Sequence[torch.Tensor]]  # A step returns (out,), or (dq, dk, dv) and perhaps dbias.
Timer = Callable[[], float]

_GRAPH_SECONDS = 2e-3
_MOST_STEPS_IN_GRAPH = 32


def host_timer(step: Step, sample_seconds: float) -> Timer:
    def sample() -> float:
        _wait_until_idle()
        times: list[float] = []
        end = time.perf_counter() + sample_seconds
        while not times or time.perf_counter() < end:
            begin = time.perf_counter()
            step()
            times.append(time.perf_counter() - begin)
        # The lower median leaves out the first of several steps, which also wakes the threads.
        return sorted(times)[(len(times) - 1) // 2]

    return sample


def _wait_until_idle() -> None:
    """Waits for thread pools to stop spinning after their work, since they would slow the next contender."""
    nap = 0.005
    for _ in range(100):
        busy = time.process_time()
        time.sleep(nap)
        if time.process_time() - busy < nap / 10:
            return


@contextmanager
def captured() -> Iterator[torch.cuda.CUDAGraph]:
    """Captures the current stream's work in a graph. Unlike torch.cuda.graph, it stays on that stream."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        yield graph
    finally:
        graph.capture_end()


def graph_timer(step: Step, sample_seconds: float) -> Timer:
    """Replays a CUDA graph, so that host time does not count. The current stream must not be the default one."""
    estimate = _device_seconds(step, 1)
    steps = 1
    while steps < _MOST_STEPS_IN_GRAPH and steps * estimate < _GRAPH_SECONDS:
        steps *= 2
    with captured() as graph:
        for _ in range(steps):
            step()
    replays = math.ceil(sample_seconds / _device_seconds(graph.replay, 1))
    return lambda: _device_seconds(graph.replay, replays) / (replays * steps)


def _device_seconds(work: Callable[[], object], repeats: int) -> float:
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    begin.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return max(float(begin.elapsed_time(end)) / 1e3, 1e-6)
