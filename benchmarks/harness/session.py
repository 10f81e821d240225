"""Defines the flags that the benchmark scripts share, and runs their races."""

import argparse
import dataclasses
import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

import anyattn
from anyattn._tuning import Tuning
from harness.contenders import Contender
from harness.race import race
from harness.report import Report
from harness.timers import graph_timer, host_timer
from harness.workloads import DTYPES, PASSES


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def milliseconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def new_file(text: str) -> Path:
    """Refuses at once what would otherwise fail only after the whole run."""
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    return Path(text)


def block_sizes(text: str) -> tuple[int, int]:
    block_q, block_kv = text.split("x")
    return int(block_q), int(block_kv)


def device_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    best = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=best, type=torch.device, help="cpu, cuda or cuda:N (default: %(default)s)")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads(), help="for every CPU contender")
    parser.add_argument("--rounds", type=positive, default=5, help="default: %(default)s")
    parser.add_argument("--json", type=new_file, metavar="FILE", help="also write every sample here")
    return parser


def kernel_parser(description: str | None, *, backward: bool = True) -> argparse.ArgumentParser:
    parser = device_parser(description)
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, help="default: f32 on the CPU, bf16 on a GPU")
    if backward:
        parser.add_argument("--pass", dest="passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--kernel", nargs="+", default=[""], help="force these kernels of anyattn, each in turn")
    parser.add_argument("--blocks", nargs="+", default=[(0, 0)], type=block_sizes, metavar="QxKV", help="likewise")
    parser.add_argument("--sample-ms", type=milliseconds, help="of each sample; default: 100 on the CPU, 10 on a GPU")
    return parser


class Session(Report):
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.device: torch.device = arguments.device
        self.on_gpu = self.device.type == "cuda"
        found = [each for each in anyattn.devices() if each.name in (str(self.device), f"{self.device}:0")]
        if not found:
            sys.exit(f"anyattn has no device {self.device}; `anyattn devices` says why")
        torch.manual_seed(0)
        torch.set_num_threads(arguments.threads)
        anyattn.set_num_threads(arguments.threads)
        if self.on_gpu:
            torch.cuda.set_device(self.device.index or 0)
            # The default stream cannot be captured, and backward runs on whichever stream forward did.
            torch.cuda.set_stream(torch.cuda.Stream())
        hardware = found[0].description + ("" if self.on_gpu else f"; {arguments.threads} threads each")
        setting = {"anyattn": anyattn.__version__, "torch": str(torch.__version__), "device": hardware}
        super().__init__(setting, arguments.json, on_gpu=self.on_gpu)

    @property
    def usual_dtype(self) -> str:
        return "bf16" if self.on_gpu else "f32"

    @property
    def dtypes(self) -> list[str]:
        return self.arguments.dtype or [self.usual_dtype]

    @property
    def tunings(self) -> dict[str, Tuning | None]:
        """Maps the name of each anyattn contender to its forced tuning, or to None for the default."""
        tunings: dict[str, Tuning | None] = {}
        for kernel in self.arguments.kernel:
            for blocks in self.arguments.blocks:
                name = (kernel or "anyattn") + ("/{}x{}".format(*blocks) if any(blocks) else "")
                tunings[name] = Tuning(kernel, *blocks) if kernel or any(blocks) else None
        return tunings

    def race_by_wall_time(
        self, case: str, which: str, contenders: Sequence[Contender], sample_seconds: float, dtype: str | None = None
    ) -> None:
        timer = partial(host_timer, sample_seconds=sample_seconds)
        self.record(case, dtype or self.usual_dtype, which, race(contenders, False, self.arguments.rounds, timer))

    def race(self, case: str, dtype: str, which: str, contenders: Sequence[Contender], bytes_read: int = 0) -> None:
        sample_seconds = (self.arguments.sample_ms or (10 if self.on_gpu else 100)) / 1e3
        timer = partial(graph_timer if self.on_gpu else host_timer, sample_seconds=sample_seconds)
        entries = race(contenders, which == "backward", self.arguments.rounds, timer)
        self.record(case, dtype, which, [dataclasses.replace(entry, bytes_read=bytes_read) for entry in entries])
        if self.on_gpu:
            torch.cuda.empty_cache()  # This frees the CUDA graphs' memory pools, which a later capture could not free.
