"""Times anyattn's Vulkan forward in f16 beside ggml's, on the first Vulkan device.

micromamba create -p /tmp/ggml -c conda-forge "llama.cpp=9222=cpu_mkl*"
python benchmarks/vulkan.py --ggml /tmp/ggml/lib small d128-4k d128-4k-causal decode models steps
python benchmarks/vulkan.py --ggml /tmp/ggml/lib --format q8_0 decode-1x8k decode-16x8k
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from harness import ggml
from harness.race import Entry
from harness.report import Report
from harness.session import positive
from harness.workloads import Workload, select

SAMPLE_SECONDS = 0.01
WAKING_SECONDS = 1  # As in `anyattn bench`, a GPU is kept busy for as long as it has idled, but no longer than this.
GGML_ERROR = 2e-2  # This tolerance is enough to show that ggml solves the same problem.
SCALAR_QUERIES = 64  # ggml's path without matrix units races up to this many queries.
CONTENDING = 1.15  # After the first round, a way of ggml's goes on only within this factor of the fastest.


@dataclass
class Row:
    workload: Workload
    ours: Entry
    workers: dict[str, "Worker"] = field(default_factory=dict)  # Each of ggml's paths has one.
    ways: dict[tuple[str, str], Entry] = field(default_factory=dict)  # A key is a path and the type of its sums.

    def fastest(self) -> Entry:
        """Returns ggml's fastest way, preferring those that give the right answer."""
        return min(self.ways.values(), key=lambda way: (not way.agrees, way.median))


class Worker:
    """Holds a `ggml.Session` in a process of its own, which keeps the shaders that it has compiled."""

    _session: ggml.Session

    def __init__(self, folder: Path, path: str, storage: str) -> None:
        self.path = path
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), self._start, (folder, path, storage))

    @classmethod
    def _start(cls, folder: Path, path: str, storage: str) -> None:
        cls._session = ggml.Session(folder, path, storage)

    @classmethod
    def _call(cls, method: str, *arguments: object) -> Any:
        return getattr(cls._session, method)(*arguments)

    def __call__(self, method: str, *arguments: object) -> Future[Any]:
        return self._pool.submit(self._call, method, *arguments)


def entry(name: str, workload: Workload, storage: str) -> Entry:
    return Entry(name, name == "anyattn", workload.flops(), ggml.cache_bytes(workload, storage) * workload.is_decode)


def is_spelled(workload: Workload) -> bool:
    return "," in workload.name


def bench(command: Path, rows: Sequence[Row], storage: str, *flags: str) -> tuple[str, list[tuple[Row, Any]]]:
    """Runs `anyattn bench`, and returns the device's description and each row with its result."""
    flags += ("--device", "vulkan", "--dtype", "f16", "--pass", "forward", "--json", "--no-transfers")
    flags += () if storage == "f16" else ("--k-format", storage, "--v-format", storage)
    named = {row.workload.name: row for row in rows if not is_spelled(row.workload)}
    runs = [(list(named), named)] if named else []
    for row in rows:
        if is_spelled(shape := row.workload):
            sizes = f"--shape {shape.batch},{shape.heads},{shape.q_len},{shape.head_dim} --kv-heads {shape.kv_heads}"
            sizes += f" --kv-len {shape.kv_len} --value-dim {shape.value_dim}" + " --causal --q-offset 0" * shape.causal
            runs.append((sizes.split(), {"custom": row}))
    device, results = "", []
    for words, by_name in runs:
        finished = subprocess.run([command, "bench", *words, *flags], check=False, stdout=subprocess.PIPE)
        printed = json.loads(finished.stdout or "{}")
        if "results" not in printed:
            raise SystemExit(f"anyattn bench {' '.join(words)} ended with {finished.returncode}: {printed}")
        device = printed["description"]
        results += [(by_name[result["workload"]], result) for result in printed["results"]]
        for skipped in printed["skipped"]:
            by_name[skipped["workload"]].ours.failure = skipped["reason"]
    return device, results


def compile_ggml(rows: Sequence[Row], folder: Path, path: str, storage: str) -> tuple[Worker, list[Row]]:
    """Returns a worker that has compiled the path's shaders, and the rows that it can run."""
    worker, supported = Worker(folder, path, storage), []
    for row in rows:
        try:
            if (path != "scalar" or row.workload.q_len <= SCALAR_QUERIES) and worker("compile", row.workload).result():
                supported.append(row)
        except BrokenExecutor:
            print(f"ggml's {path} path crashed on {row.workload.name}")
            worker = Worker(folder, path, storage)
    return worker, supported


def shared_out(rows: Sequence[Row], count: int) -> list[list[Row]]:
    """Deals the rows into at most `count` shares that take about as long to compile. Like rows stay together."""
    kinds = defaultdict(list)
    for row in rows:
        each = row.workload
        is_masked = each.causal or each.padding or each.bias
        kinds[each.head_dim + each.value_dim, is_masked, each.kv_len % 64 == 0, each.q_len < 16].append(row)
    shares: list[list[Row]] = [[] for _ in range(min(count, len(kinds)))]
    costs = [0] * len(shares)
    for (dims, *_), alike in sorted(kinds.items(), reverse=True):
        least = costs.index(min(costs))
        shares[least] += alike
        costs[least] += 256 + dims  # Wider heads unroll into more code.
    return shares


def prepare(rows: Sequence[Row], command: Path, folder: Path, storage: str) -> str:
    """Compiles both sides' shaders on all cores, checks anyattn's results, and returns the device's description."""
    begin = time.perf_counter()
    shares = shared_out(rows, max((os.cpu_count() or 1) // 2, 1))
    with ThreadPoolExecutor(len(shares) * len(ggml.PATHS)) as threads:
        compiling = [
            threads.submit(compile_ggml, share, folder, path, storage) for path in ggml.PATHS for share in shares
        ]
        device, results = bench(command, rows, storage, "--seconds", "0")
        print(f"anyattn is compiled and checked after {time.perf_counter() - begin:.0f} s", file=sys.stderr)
    print(f"ggml is compiled after {time.perf_counter() - begin:.0f} s", file=sys.stderr)
    for row, result in results:
        row.ours.failure = "a wrong result" if result["error"]["wrong"] else None
    for each in compiling:
        worker, supported = each.result()
        for row in supported:
            row.workers[worker.path] = worker
            row.ways |= {(worker.path, sums): entry("ggml", row.workload, storage) for sums in ggml.SUMS}
    return device


def time_ggml(row: Row, *, is_first_round: bool, idle_since: float) -> None:
    ways = row.ways
    if not is_first_round:
        ways = {key: way for key, way in ways.items() if way.median <= CONTENDING * row.fastest().median}
    workers = {path: row.workers[path] for path, _ in ways}
    for loading in [worker("load", row.workload) for worker in workers.values()]:
        loading.result()
    waking = min(time.perf_counter() - idle_since, WAKING_SECONDS)
    for (path, sums), way in ways.items():
        seconds, way.difference = workers[path]("measure", sums, SAMPLE_SECONDS, waking).result()
        way.seconds.append(seconds)
        way.agrees = way.agrees and way.difference <= GGML_ERROR
        waking = 0
    for unloading in [worker("unload") for worker in workers.values()]:
        unloading.result()


def record(report: Report, row: Row, storage: str) -> None:
    report.record(row.workload.name, storage, "forward", [row.ours, row.fastest()])
    ways = [
        f"{path} in {sums} {way.median * 1e6:.1f}{'' if way.agrees else ' (wrong)'}"
        for (path, sums), way in row.ways.items()
    ]
    print("   ", ", ".join(ways))


def race(workloads: Sequence[Workload], command: Path, arguments: argparse.Namespace) -> None:
    storage = arguments.format
    rows = [Row(workload, entry("anyattn", workload, storage)) for workload in workloads]
    device = prepare(rows, command, arguments.ggml, storage)
    for row in rows:
        if not row.ways:
            print(f"{row.workload.name} is skipped, since ggml cannot run it")
    if not (rows := [row for row in rows if row.ways]):
        raise SystemExit("there is nothing to time")
    ours = subprocess.run([command, "--version"], check=True, capture_output=True, text=True).stdout.strip()
    theirs = next(iter(rows[0].workers.values()))("version").result()
    report = Report({"anyattn": ours, "ggml": theirs, "device": device}, arguments.json, on_gpu=True)
    for number in range(arguments.rounds):
        for row, result in bench(command, rows, storage, "--seconds", str(5 * SAMPLE_SECONDS), "--no-error")[1]:
            row.ours.seconds.append(result["seconds"])
        idle_since = time.perf_counter() - WAKING_SECONDS
        for row in rows:
            time_ggml(row, is_first_round=number == 0, idle_since=idle_since)
            idle_since = time.perf_counter()
            if number == arguments.rounds - 1:
                record(report, row, storage)
    report.finish(means=True, lowest=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["small"], help="suites, workloads or shapes")
    parser.add_argument("--ggml", type=Path, required=True, metavar="FOLDER", help=f"that has {ggml.FILE}")
    parser.add_argument("--command", type=Path, help="the anyattn command; default: the Python package's")
    parser.add_argument("--format", choices=ggml.FORMATS, default="f16", help="of k and v; default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    arguments = parser.parse_args()
    if not (arguments.ggml / ggml.FILE).is_file():
        parser.error(f"{arguments.ggml} has no {ggml.FILE}")
    workloads = []
    for workload in dict.fromkeys(select(parser, arguments.workloads, with_options=True)):
        if workload.dtype or (is_spelled(workload) and (workload.padding or workload.bias)):
            parser.error(f"{workload.name} has padding, a bias or a dtype, which a shape cannot have here")
        if workload.dropout:
            print(f"{workload.name} is skipped, since ggml has no dropout")
        elif arguments.format != "f16" and (workload.head_dim % 32 or workload.value_dim % 32):
            print(f"{workload.name} is skipped, since its rows are not whole blocks of {arguments.format}")
        else:
            workloads.append(workload)
    if not workloads:
        raise SystemExit("there is nothing to time")
    try:
        race(workloads, arguments.command or Path(str(files("anyattn") / "bin/anyattn")), arguments)
    finally:
        for child in multiprocessing.active_children():  # ggml can hang as it exits.
            child.kill()


if __name__ == "__main__":
    main()
