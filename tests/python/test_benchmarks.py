"""The benchmarks run, and tell right results from wrong ones."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anyattn

QUICK = ["--rounds", "1", "--sample-ms", "0.1"]


@pytest.fixture
def run_benchmark(device, run_script, tmp_path):
    def run(script, *arguments):
        report = tmp_path / "report.json"
        status = run_script(f"benchmarks/{script}", *arguments, "--device", device, "--json", report)
        return status, [row["contenders"] for row in json.loads(report.read_text())["results"]]

    yield run
    anyattn.set_num_threads(0)
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())


def test_compare_checks_every_peer_in_both_passes(run_benchmark):
    status, rows = run_benchmark("compare.py", "1,64,64,4,2,64,causal", *QUICK)
    assert (status, len(rows)) == (0, 2)
    assert all(ours["seconds"] and peer["seconds"] and peer["difference"] is not None for ours, peer, *_ in rows)


def test_compare_fails_on_a_wrong_result(run_benchmark, monkeypatch):
    attention = anyattn.attention
    monkeypatch.setattr(anyattn, "attention", lambda *inputs, **options: attention(*inputs, scale=0.2, **options))
    status, rows = run_benchmark("compare.py", "tiny-64", *QUICK)
    assert status == 1
    assert not any(row[1]["agrees"] for row in rows)


def test_a_peer_that_fails_gives_its_reason_and_the_run_goes_on(run_benchmark):
    status, rows = run_benchmark("compare.py", "tiny-64", "--dtype", "f32", "--peers", "cudnn", "pytorch", *QUICK)
    assert status == 0
    assert all("RuntimeError" in failed["failure"] and peer["seconds"] for _, failed, peer in rows)


def test_options_and_host_time(run_benchmark):
    cases = ["bias", "document", "varlen", "deterministic"]
    status, rows = run_benchmark("options.py", *cases, "--workload", "2,128,128,2,2,64", *QUICK)
    assert (status, len(rows)) == (0, 7)
    status, rows = run_benchmark("host_time.py", "--rounds", "1")
    assert (status, len(rows)) == (0, 8)


def test_serving(run_benchmark):
    status, (pages, lengths) = run_benchmark(
        "serving.py", "--workloads", "2,1,100,4,2,64", "--lengths", 300, "3x20", *QUICK
    )
    assert status == 0
    assert pages[1]["difference"] is not None
    assert lengths[0]["flops"] == lengths[1]["flops"]


@pytest.mark.slow
def test_models(run_benchmark):
    status, rows = run_benchmark("models.py", "whisper", "gpt2", "--rounds", "1")
    assert (status, len(rows)) == (0, 2)
    assert all(peer["difference"] > 0 for _, peer in rows)  # So they did not both run the same attention.


def test_the_chart_shows_the_recorded_results(tmp_path):
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, root / "benchmarks/chart.py", tmp_path / "speed.svg"], check=True)
    assert (tmp_path / "speed.svg").read_bytes() == (root / "docs/speed.svg").read_bytes()
