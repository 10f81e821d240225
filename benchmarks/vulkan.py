"""Times anyattn's Vulkan forward in f16 beside ggml's, on the first Vulkan device.

micromamba create -p /tmp/ggml -c conda-forge "llama.cpp=9222=cpu_mkl*"
python benchmarks/vulkan.py --ggml /tmp/ggml/lib small d128-4k d128-4k-causal
python benchmarks/vulkan.py --ggml /tmp/ggml/lib --format q8_0 decode-1x8k decode-16x8k
"""

import argparse
import json
import multiprocessing
import subprocess
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyattn
from harness import ggml
from harness.race import Entry
from harness.report import Report
from harness.session import positive
from harness.workloads import Workload, select

SAMPLE_SECONDS = 0.01
BYTES_OF_32 = {"f16": 64, "q8_0": 34, "q4_0": 18}
GGML_ERROR = 2e-2  # This tolerance is enough to show that ggml solves the same problem.


def time_ours(command: Path, workloads: Sequence[Workload], storage: str, *, check: bool) -> list[float]:
    """Returns each workload's time from `anyattn bench`. With `check`, the command fails on a wrong result."""
    flags = ["--device", "vulkan", "--dtype", "f16", "--pass", "forward", "--seconds", str(5 * SAMPLE_SECONDS)]
    flags += ["--json", "--no-transfers", *([] if check else ["--no-error"])]
    flags += [] if storage == "f16" else ["--k-format", storage, "--v-format", storage]
    names = [workload.name for workload in workloads]
    printed = subprocess.run([command, "bench", *names, *flags], check=True, stdout=subprocess.PIPE).stdout
    return [row["seconds"] for row in json.loads(printed)["results"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["small"], help="suites or workloads")
    parser.add_argument("--ggml", type=Path, required=True, metavar="FOLDER", help="that has libggml-vulkan.so.0")
    parser.add_argument("--format", choices=ggml.FORMATS, default="f16", help="of k and v; default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    arguments = parser.parse_args()
    workloads, storage = select(parser, arguments.workloads), arguments.format
    devices = [device for device in anyattn.devices() if device.name == "vulkan:0"]
    if not devices:
        parser.error("anyattn has no Vulkan device; `anyattn devices` says why")

    spawn = multiprocessing.get_context("spawn")
    workers = {path: ProcessPoolExecutor(1, spawn) for path in ggml.PATHS}
    versions = [worker.submit(ggml.version, arguments.ggml, path) for path, worker in workers.items()]
    setting = {"anyattn": anyattn.__version__, "ggml": versions[0].result(), "device": devices[0].description}
    report = Report(setting, arguments.json, on_gpu=True)

    def entry(name: str, workload: Workload) -> Entry:
        elements = 2 * workload.batch * workload.kv_heads * workload.kv_len * workload.head_dim
        cache_bytes = elements * BYTES_OF_32[storage] // 32
        return Entry(name, name == "anyattn", workload.flops(), cache_bytes * workload.is_decode)

    ways = [(path, sums) for path in workers for sums in ggml.SUMS]
    ours = [entry("anyattn", workload) for workload in workloads]
    theirs = {(workload, way): entry("ggml", workload) for workload in workloads for way in ways}
    errors = {
        (workload, (path, sums)): workers[path].submit(ggml.error, arguments.ggml, path, workload, storage, sums)
        for workload, (path, sums) in theirs
    }
    for key, each in theirs.items():
        each.difference = errors[key].result()
        each.agrees = each.difference <= GGML_ERROR

    command = Path(anyattn.__file__).parent / "bin/anyattn"
    for number in range(arguments.rounds):
        for each, seconds in zip(ours, time_ours(command, workloads, storage, check=number == 0), strict=True):
            each.seconds.append(seconds)
        for (workload, (path, sums)), each in theirs.items():
            timing = workers[path].submit(ggml.sample, arguments.ggml, path, workload, storage, sums, SAMPLE_SECONDS)
            each.seconds.append(timing.result())
    for child in multiprocessing.active_children():  # ggml can hang as it exits.
        child.kill()

    for each, workload in zip(ours, workloads, strict=True):
        rivals = {way: theirs[workload, way] for way in ways}
        report.record(workload.name, storage, "forward", [each, min(rivals.values(), key=lambda rival: rival.median)])
        print("   ", ", ".join(f"{path} in {sums} {rival.median * 1e6:.1f}" for (path, sums), rival in rivals.items()))
    report.finish(means=True)


if __name__ == "__main__":
    main()
