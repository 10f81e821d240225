"""Prints the table of one run, and writes its JSON."""

import dataclasses
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from harness.race import Entry


class Report:
    def __init__(self, setting: dict[str, str], json_file: Path | None, *, on_gpu: bool) -> None:
        self.setting, self.json_file, self.on_gpu = setting, json_file, on_gpu
        self.rows: list[tuple[str, str, str, list[Entry]]] = []
        print(", ".join(f"{name} {value}" for name, value in setting.items()))
        print("Each cell: median time, rate, half the rounds' range; then how many times faster the first is.")

    def record(self, case: str, dtype: str, which: str, entries: list[Entry]) -> None:
        self.rows.append((case, dtype, which, entries))
        cells = " | ".join(self._cell(entry, entries[0]) for entry in entries)
        print(f"{case:16} {dtype:4} {which:8} {cells}", flush=True)
        for entry in entries:
            if entry.failure:
                print(f"    {entry.name}: {entry.failure}", flush=True)
        if self.json_file:
            self.json_file.write_text(json.dumps(self._document(), indent=1) + "\n")

    def finish(self, *, means: bool) -> None:
        """Exits with 1 if anyattn failed, or disagreed with a peer."""
        for (dtype, which, peer), ratios in self._ratios().items() if means else ():
            mean = statistics.geometric_mean(ratios)
            print(f"geometric mean of {len(ratios)}, {dtype} {which}, against {peer}: {mean:.2f}x")
        entries = [entry for *_, row in self.rows for entry in row]
        differences = [entry.difference for entry in entries if entry.difference is not None]
        if differences:
            print(f"{len(differences)} results compared; the largest relative difference is {max(differences):.1e}")
        sys.exit(int(any(not entry.agrees or (entry.ours and entry.failure) for entry in entries)))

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

    def _document(self) -> dict[str, Any]:
        results = [
            {"case": case, "dtype": dtype, "pass": which, "contenders": [dataclasses.asdict(each) for each in entries]}
            for case, dtype, which, entries in self.rows
        ]
        means = [
            {"dtype": dtype, "pass": which, "against": peer, "ratio": statistics.geometric_mean(ratios)}
            for (dtype, which, peer), ratios in self._ratios().items()
        ]
        return {**self.setting, "results": results, "geometric_means": means}


def _ratio(first: Entry, other: Entry) -> float:
    """Returns how many times faster `first` is. It compares rates where FLOPs are known, since the work may differ."""
    if first.flops:
        return first.rate / other.rate
    return statistics.median(theirs / ours for ours, theirs in zip(first.seconds, other.seconds, strict=True))
