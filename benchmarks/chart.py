"""Draws the README's chart from the runs recorded in benchmarks/results, and prints its figures.

python benchmarks/chart.py docs/speed.svg
"""

import argparse
import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

RESULTS = Path(__file__).parent / "results"
RUNS = {  # {gpu} stands for the model of the GPU that the file names.
    "cuda-large": "{gpu}, CUDA, bf16, large",
    "cuda-models": "{gpu}, CUDA, bf16, models",
    "cuda-small": "{gpu}, CUDA, f16, small",
    "cuda-f32": "{gpu}, CUDA, f32, small",
    "cuda-decode": "{gpu}, CUDA, bf16, decode",
    "vulkan": "{gpu}, Vulkan, f16",
    "vulkan-models": "{gpu}, Vulkan, f16, models",
    "cpu-small": "Xeon, 2 threads, f32, small",
}
PEERS = {
    "cudnn": "cuDNN",
    "flash": "FlashAttention-2",
    "flash-4": "FlashAttention-4",
    "efficient": "PyTorch",
    "math": "PyTorch",
    "pytorch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "ggml": "ggml",
}

PYTORCH_BACKENDS = {PEERS[name] for name in ("cudnn", "flash", "efficient")}

WIDTH, LEFT, BARS, TOP, ROW = 860, 270, 340, 44, 24
COLOURS = {"forward": "#2f6fb0", "backward": "#d9822b"}


@dataclass
class Bar:
    label: str
    which: str
    peers: str
    ratios: list[float]  # Each workload has one, against its fastest peer.

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)


def fastest_peer(contenders: list[dict[str, Any]]) -> tuple[str, float]:
    """Returns the fastest peer's name, and its time divided by anyattn's."""
    peers = [each for each in contenders if not each["ours"] and each["seconds"] and each["agrees"]]
    seconds, name = min((statistics.median(each["seconds"]), each["name"]) for each in peers)
    return PEERS[name], seconds / statistics.median(contenders[0]["seconds"])


def named(peers: Sequence[str]) -> str:
    return "PyTorch's fastest back end" if set(peers) == PYTORCH_BACKENDS else " or ".join(dict.fromkeys(peers))


def recorded_bars(folder: Path) -> list[Bar]:
    """A bar names the peers that were the fastest on at least one of its workloads."""
    bars = []
    for name, template in RUNS.items():
        file = folder / f"{name}.json"
        if not file.exists():
            print(f"{file} is missing, so the chart leaves it out")
            continue
        run = json.loads(file.read_text())
        model = re.search(r"\b[A-Z]+\d{2,}\b", run["device"])
        label = template.format(gpu=model[0] if model else run["device"])
        for which in COLOURS:
            if fastest := [fastest_peer(row["contenders"]) for row in run["results"] if row["pass"] == which]:
                peers, ratios = zip(*fastest, strict=True)
                bars.append(Bar(label, which, named(peers), list(ratios)))
    return bars


def drawing(bars: list[Bar]) -> str:
    height = TOP + ROW * len(bars) + 28
    unit = BARS / max(bar.mean for bar in bars)
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {height}")
    root.set("style", "font: 13px sans-serif")

    def add(tag: str, text: str | None = None, **attributes: float | str) -> None:
        values = {
            key.replace("_", "-"): f"{x:.0f}" if isinstance(x, float) else str(x) for key, x in attributes.items()
        }
        ElementTree.SubElement(root, tag, values).text = text

    add("rect", width=WIDTH, height=height, fill="white")
    add("text", "anyattn's speed over the named peer, geometric mean of the workloads", x=12, y=24, font_weight="bold")
    for number, bar in enumerate(bars):
        top = TOP + ROW * number
        end = LEFT + max(bar.mean, 1) * unit
        add("text", f"{bar.label}, {bar.which}", x=LEFT - 8, y=top + 14, text_anchor="end")
        add("rect", x=LEFT, y=top, width=bar.mean * unit, height=ROW - 6, fill=COLOURS[bar.which])
        add("text", f"{bar.mean:.2f}\N{MULTIPLICATION SIGN} {bar.peers}", x=end + 6, y=top + 14)
    add("line", x1=LEFT + unit, x2=LEFT + unit, y1=TOP - 6, y2=height - 26, stroke="black", stroke_dasharray="3")
    add("text", "the peer", x=LEFT + unit, y=height - 10, text_anchor="middle")
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("svg", type=Path, help="the file to write")
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="FOLDER", help="default: benchmarks/results")
    arguments = parser.parse_args()
    bars = recorded_bars(arguments.results)
    if not bars:
        parser.error(f"{arguments.results} holds no recorded run")
    for bar in bars:
        print(f"{bar.label}, {bar.which}: {bar.mean:.2f}x, from {min(bar.ratios):.2f} to {max(bar.ratios):.2f}")
    arguments.svg.write_text(drawing(bars), "utf-8")


if __name__ == "__main__":
    main()
