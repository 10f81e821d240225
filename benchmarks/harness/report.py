"""Prints the table of one run, and writes its JSON."""

import dataclasses
import json
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from harness.race import Entry

_SECONDS_BETWEEN_WRITES = 5  # A run that is cut short leaves most of its rows, and a long one spends little on writing.


class Standing(NamedTuple):
    """Says how many times faster anyattn is on one row than that row's fastest peer."""

    ratio: float
    peer: str
    case: str
    dtype: str
    which: str


class Report:
    def __init__(self, setting: dict[str, str], json_file: Path | None, *, on_gpu: bool) -> None:
        self.setting, self.json_file, self.on_gpu = setting, json_file, on_gpu
        self.rows: list[tuple[str, str, str, list[Entry]]] = []
        self.standings: list[Standing] = []
        self.explains_peers = True  # If it is false, only the JSON says why a peer failed.
        self._next_write = 0.0
        print(", ".join(f"{name} {value}" for name, value in setting.items()))
        print("Each cell: median time, rate, half the rounds' range; then how many times faster the first is.")

    def record(self, case: str, dtype: str, which: str, entries: list[Entry]) -> None:
        self.rows.append((case, dtype, which, entries))
        cells = [self._cell(entry, entries[0]) for entry in entries]
        peers = [entry for entry in entries if not entry.ours]
        if entries[0].seconds and (rivals := [peer for peer in peers if peer.seconds and peer.agrees]):
            ratio, fastest = min((_ratio(entries[0], rival), rival.name) for rival in rivals)
            self.standings.append(Standing(ratio, fastest, case, dtype, which))
            if len(peers) > 1:
                cells.append(f"against the fastest {ratio:.2f}x")
        print(f"{case:16} {dtype:4} {which:8} {' | '.join(cells)}", flush=True)
        for entry in entries:
            if entry.failure and (entry.ours or self.explains_peers):
                print(f"    {entry.name}: {entry.failure}", flush=True)
        if time.monotonic() >= self._next_write:
            self._write()

    def finish(self, *, means: bool, lowest: int = 1) -> None:
        """Exits with 1 if anyattn failed, or disagreed with a peer."""
        self.summarize(means=means, lowest=lowest)
        sys.exit(int(any(_fault(row) for *_, row in self.rows)))

    def summarize(self, *, means: bool, lowest: int) -> None:
        """With the means come the `lowest` rows, against their fastest peers."""
        self._write()
        for (dtype, which, peer), ratios in self._ratios().items() if means else ():
            mean = statistics.geometric_mean(ratios)
            print(f"geometric mean of {len(ratios)}, {dtype} {which}, against {peer}: {mean:.2f}x")
        if means and self.standings:
            self._print_standings(lowest)
        differences = [entry.difference for *_, row in self.rows for entry in row if entry.difference is not None]
        if differences:
            print(f"{len(differences)} results compared; the largest relative difference is {max(differences):.1e}")
        for case, dtype, which, row in self.rows:
            if fault := _fault(row):
                print(f"{case} {dtype} {which}: {fault}")

    def _print_standings(self, lowest: int) -> None:
        ratios = [standing.ratio for standing in self.standings]
        mean, behind = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
        print(f"geometric mean of {len(ratios)}, against each row's fastest peer: {mean:.2f}x; behind on {behind}")
        if left_out := len(self.rows) - len(ratios):
            print(f"left out, since anyattn failed or no peer both ran and agreed: {left_out}")
        for each in sorted(self.standings)[:lowest]:
            print(f"lowest: {each.ratio:.2f}x {each.peer:9} {each.dtype:4} {each.which:8} {each.case}")

    def _cell(self, entry: Entry, first: Entry) -> str:
        if not entry.seconds:
            return f"{entry.name} failed"
        rate = f"{entry.rate / 1e12:5.1f} TF/s" if self.on_gpu else f"{entry.rate / 1e9:5.0f} GF/s"
        if entry.bytes_read:
            rate = f"{entry.bytes_read / entry.median / 1e9:6.1f} GB/s"
        cell = f"{entry.name} {entry.median * 1e6:8.1f} us {rate if entry.flops else ''} ±{entry.spread:<3.0%}"
        if entry is not first and first.seconds:
            cell += f" {_ratio(first, entry):.2f}x"
        return cell if entry.agrees else f"{cell} DIFFERS by {entry.difference:.1e}"

    def _ratios(self) -> dict[tuple[str, str, str], list[float]]:
        ratios = defaultdict(list)
        for _, dtype, which, (first, *others) in self.rows:
            for entry in others:
                if first.seconds and entry.seconds and entry.agrees:
                    ratios[dtype, which, entry.name].append(_ratio(first, entry))
        return ratios

    def _write(self) -> None:
        if self.json_file:
            self.json_file.write_text(json.dumps(self._document(), indent=1) + "\n")
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES

    def _document(self) -> dict[str, Any]:
        results = [
            {"case": case, "dtype": dtype, "pass": which, "contenders": [dataclasses.asdict(each) for each in entries]}
            for case, dtype, which, entries in self.rows
        ]
        means = [
            {"dtype": dtype, "pass": which, "against": peer, "ratio": statistics.geometric_mean(ratios)}
            for (dtype, which, peer), ratios in self._ratios().items()
        ]
        document: dict[str, Any] = {**self.setting, "results": results, "geometric_means": means}
        if self.standings:
            document["against_fastest"] = {
                "geometric_mean": statistics.geometric_mean(each.ratio for each in self.standings),
                "rows": [
                    {"case": case, "dtype": dtype, "pass": which, "against": peer, "ratio": ratio}
                    for ratio, peer, case, dtype, which in sorted(self.standings)
                ],
            }
        return document


def _ratio(first: Entry, other: Entry) -> float:
    """Returns how many times faster `first` is. It compares rates where FLOPs are known, since the work may differ."""
    if first.flops:
        return first.rate / other.rate
    return statistics.median(theirs / ours for ours, theirs in zip(first.seconds, other.seconds, strict=True))


def _fault(entries: list[Entry]) -> str:
    """Returns what went wrong in a row, or an empty string. A peer that fails is no fault."""
    failed = [f"{entry.name} failed with {entry.failure}" for entry in entries if entry.ours and entry.failure]
    differing = [f"{entry.name} differs by {entry.difference:.1e}" for entry in entries if not entry.agrees]
    return "; ".join(failed + differing)
