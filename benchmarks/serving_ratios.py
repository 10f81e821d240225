"""Times a serving suite with `anyattn bench`, and prints each figure beside its baseline from the same run.

python benchmarks/serving_ratios.py --device cuda
python benchmarks/serving_ratios.py --device cpu --dtype f16 --workloads serving-small
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

Row = dict[str, Any]

# Each ratio is the time of the baselines, run apart, over that of the workload.
RATIOS = [
    *((f"decode from {name}, against 16 bits", f"paged-{name}", ["paged"]) for name in ("e4m3", "q8_0", "q4_0")),
    ("a mixed batch, against its two parts", "mixed", ["mixed-prefill", "mixed-decodes"]),
    ("FP8 forward, against 16 bits", "forward-4k-fp8", ["forward-4k"]),
    ("prefill on pages of 16, against pages of 64", "prefill-p16", ["prefill-p64"]),
    ("prefill on pages of 1, against pages of 64", "prefill-p1", ["prefill-p64"]),
    ("batch_invariant prefill, against the default", "prefill-inv", ["prefill"]),
    ("batch_invariant decode, against the default", "paged-inv", ["paged"]),
    *(
        (f"small decode from {name}, against 16 bits", f"cache-8k-{name}", ["cache-8k"])
        for name in ("e4m3", "q8_0", "q4_0")
    ),
    ("a small mixed batch, against its two parts", "mixed-2k", ["mixed-2k-first", "mixed-2k-rest"]),
]
RATES = [
    ("MLA decode with 16 heads, TB/s", "mla-16", "bytes_per_second"),
    ("MLA decode with 128 heads, TFLOP/s", "mla-128", "flops_per_second"),
    ("top-k prefill, TFLOP/s", "top-k", "flops_per_second"),
]


def figures(rows: dict[str, Row]) -> list[tuple[str, float]]:
    """Returns each figure whose workloads all ran, with its title."""
    ratios = [
        (title, sum(rows[base]["seconds"] for base in bases) / rows[name]["seconds"])
        for title, name, bases in RATIOS
        if {name, *bases} <= rows.keys()
    ]
    return ratios + [(title, rows[name][rate] / 1e12) for title, name, rate in RATES if name in rows]


def print_report(report: dict[str, Any]) -> None:
    print(f"{report['device']}: {report['description']}")
    for row in report["results"]:
        verdict = "  WRONG" if row["error"] and row["error"]["wrong"] else ""
        print(f"{row['workload']:<16}{row['seconds'] * 1e6:>11.1f} us  {row['kernel']}{verdict}")
    for row in report["skipped"]:
        print(f"{row['workload']:<16}skipped: {row['reason']}")
    print()
    for title, figure in figures({row["workload"]: row for row in report["results"]}):
        print(f"{title:<46}{figure:>8.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `anyattn bench`.", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", default=["serving"], help="default: serving")
    parser.add_argument("--dtype", choices=["f16", "bf16"], default="bf16", help="default: %(default)s")
    parser.add_argument("--cli", default=os.environ.get("ANYATTN_CLI", "anyattn"), help="default: %(default)s")
    parser.add_argument("--json", type=Path, help="also write the command's report to this file")
    arguments, others = parser.parse_known_args()
    flags = ["--dtype", arguments.dtype, "--pass", "forward", "--no-transfers", "--json", *others]
    run = subprocess.run([arguments.cli, "bench", *arguments.workloads, *flags], stdout=subprocess.PIPE, check=False)
    report = json.loads(run.stdout or "{}")
    if "results" in report:
        print_report(report)
    if arguments.json:
        arguments.json.write_bytes(run.stdout)
    return run.returncode


if __name__ == "__main__":
    sys.exit(main())
