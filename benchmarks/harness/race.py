"""Times contenders in interleaved rounds, and checks that their results agree."""

import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.contenders import Contender
from harness.timers import Step, Timer

BACKWARD_FLOPS = 2.5  # The backward pass counts this many times the forward pass's FLOPs.

# These tolerances are relative to a result's largest element. They show only that two contenders solve the same
# problem, since the peer has errors too; `anyattn check` judges accuracy.
_AGREEMENT = {torch.float32: 2e-4, torch.float16: 2.0**-7, torch.bfloat16: 2.0**-4}
_VANISHING = 1e-3  # A gradient this much smaller than the largest is measured against the largest.


@dataclass
class Entry:
    """Records how one contender did in one pass."""

    name: str
    ours: bool
    flops: float
    bytes_read: int = 0  # This is set only for a memory-bound pass.
    seconds: list[float] = field(default_factory=list)  # Each round adds one sample.
    difference: float | None = None  # This is the relative difference from the first contender's results.
    agrees: bool = True
    failure: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Returns half the range of the rounds' times, relative to their median."""
        return (max(self.seconds) - min(self.seconds)) / 2 / self.median

    @property
    def rate(self) -> float:
        return self.flops / self.median


def race(contenders: Sequence[Contender], backward: bool, rounds: int, timer: Callable[[Step], Timer]) -> list[Entry]:
    entries: list[Entry] = []
    # The steps are kept because a CUDA graph needs the tensors that its step holds.
    running: list[tuple[Contender, Entry, Timer, Step]] = []
    expected: Sequence[Tensor] = ()
    for contender in contenders:
        if contender.last_resort and any(not each.ours for each, *_ in running):
            continue
        entry = Entry(contender.name, contender.ours, contender.flops * (BACKWARD_FLOPS if backward else 1))
        entries.append(entry)
        with warnings.catch_warnings(record=True) as warned:  # PyTorch says only in warnings why it has no kernel.
            try:
                with contender.context():
                    step = contender.prepare(backward)
                    results = step()
                if entry is entries[0]:
                    expected = results
                elif expected and contender.comparable:
                    entry.difference = _difference(expected, results)
                    entry.agrees = entry.difference <= _AGREEMENT[expected[0].dtype]
                running.append((contender, entry, timer(step), step))
            except Exception as error:
                entry.failure = _reason(error, [str(warning.message) for warning in warned])
    for number in range(rounds):
        first = number % max(len(running), 1)  # The order rotates, since clock speeds drift within a round.
        for contender, entry, sample, _ in running[first:] + running[:first]:
            with contender.context():
                entry.seconds.append(sample())
    return entries


def _difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    errors, sizes = [], []
    for our, their in zip(ours, theirs, strict=True):
        summed = their.float()
        if their.shape != our.shape:  # A peer without GQA has dk and dv for each query head, so sum each group.
            summed = summed.reshape(our.size(0), our.size(1), -1, *our.shape[2:]).sum(2)
        errors.append((our - summed).abs().max())
        sizes.append(summed.abs().max())
    size = torch.stack(sizes)
    # Where each query sees one key, every gradient but dv is zero, and what a kernel gives for it is rounding error.
    size = torch.where(size < _VANISHING * size.max(), size.max(), size)
    return float((torch.stack(errors) / size.clamp_min(1e-3)).max())


def _reason(error: Exception, warned: list[str]) -> str:
    causes = [text.partition(" (Triggered")[0] for text in warned if "because:" not in text and "disabled" not in text]
    return " ".join(" ".join([f"{type(error).__name__}: {error}", *causes]).split())[:300]
