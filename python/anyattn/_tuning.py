"""Benchmarks and tests override choices here, for the whole process, since autograd runs on threads of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Tuning(NamedTuple):
    kernel: str = ""
    block_q: int = 0
    block_kv: int = 0
    always_stage: bool = False  # Host arrays are copied to the device even when it is the CPU.


current: Tuning | None = None


@contextmanager
def forced(tuning: Tuning | None) -> Iterator[None]:
    global current  # noqa: PLW0603
    previous, current = current, tuning
    try:
        yield
    finally:
        current = previous
