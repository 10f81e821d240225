"""The benchmarks run, and tell right results from wrong ones."""

import dataclasses
import importlib
import json
import math
import statistics
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import anyattn

ROOT = Path(__file__).parents[2]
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


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: importlib.import_module(f"harness.{name}")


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


def test_compare_applies_every_option_to_both_sides(run_benchmark):
    shape = "3,32,48,4,2,32"
    options = ["padding", "bias", "dv=16", "causal,padding,bias"]
    status, rows = run_benchmark("compare.py", *(f"{shape},{each}" for each in options), *QUICK)
    assert (status, len(rows)) == (0, 8)
    assert all(any(peer["seconds"] and peer["difference"] is not None for peer in row[1:]) for row in rows)
    padded, biased, narrow = (row[0]["flops"] for row in rows[:3])
    assert (padded, biased, narrow) == (4 * 4 * 32 * 32 * (12 + 30 + 48), 4 * 3 * 4 * 32 * 48 * 32, 0.75 * biased)


@pytest.mark.parametrize(("option", "keyword"), [("padding", "mask"), ("bias", "bias"), ("causal", "causal")])
def test_compare_fails_if_anyattn_ignores_an_option(run_benchmark, monkeypatch, option, keyword):
    attention = anyattn.attention

    def ignoring(*inputs, **options):
        del options[keyword]
        return attention(*inputs, **options)

    monkeypatch.setattr(anyattn, "attention", ignoring)
    status, (row,) = run_benchmark("compare.py", f"2,32,32,2,2,32,{option},pass=forward", *QUICK)
    assert (status, row[0]["failure"]) == (1, None)


def test_compare_checks_the_bias_gradient(run_benchmark, monkeypatch):
    attention = anyattn.attention

    def doubling_dbias(*inputs, bias, **options):
        return attention(*inputs, bias=2 * bias - bias.detach(), **options)

    monkeypatch.setattr(anyattn, "attention", doubling_dbias)
    status, rows = run_benchmark("compare.py", "2,32,32,2,2,32,bias", *QUICK)
    assert (status, [all(each["agrees"] for each in row) for row in rows]) == (1, [True, False])


def test_dropout_is_timed_but_not_compared(run_benchmark, monkeypatch):
    attention, dropouts = anyattn.attention, set()

    def watched(*inputs, **options):
        dropouts.add(options["dropout"])
        return attention(*inputs, **options)

    monkeypatch.setattr(anyattn, "attention", watched)
    status, rows = run_benchmark("compare.py", "2,64,64,4,2,64,causal,dropout=0.25", *QUICK)
    assert (status, len(rows), dropouts) == (0, 2, {0.25})
    assert all(any(peer["seconds"] for peer in row[1:]) for row in rows)
    assert all(each["difference"] is None for row in rows for each in row)


def test_gradients_that_vanish_still_agree(run_benchmark):
    assert run_benchmark("compare.py", "2,500,1,4,1,256,bias,dtype=f32", *QUICK)[0] == 0


def test_each_row_is_held_against_its_fastest_peer(run_benchmark, tmp_path, capsys):
    _, rows = run_benchmark("compare.py", "tiny-64", "--peers", "flash", "math", "pytorch", *QUICK)
    ratios = sorted(min(each for peer in peers for each in peer["seconds"]) / us["seconds"][0] for us, *peers in rows)
    summary = json.loads((tmp_path / "report.json").read_text())["against_fastest"]
    assert [row["ratio"] for row in summary["rows"]] == pytest.approx(ratios)
    assert summary["geometric_mean"] == pytest.approx(math.sqrt(math.prod(ratios)))
    assert f"lowest: {ratios[0]:.2f}x" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "arguments", "cause"),
    [
        ("compare.py", ["1,8,8,1,1"], "six positive sizes"),
        ("compare.py", ["1,8,8,1,1,8,dropout=1"], "'dropout=1' is not a valid option"),
        ("compare.py", ["1,8,8,1,1,8,alibi"], "'alibi' is not a valid option"),
        ("serving.py", ["--workloads", "swin-49"], "only compare.py applies"),
        ("sweep.py", ["--count", 5, "--start", 5], "--start must be"),
        ("sweep.py", ["--size", 0], "--size must be"),
    ],
)
def test_bad_arguments_are_refused(run_script, capsys, script, arguments, cause):
    assert run_script(f"benchmarks/{script}", *arguments) == 2
    assert cause in capsys.readouterr().err


def test_the_model_suites_have_their_passes(harness):
    select = harness("workloads").select
    models, steps = (select(ArgumentParser(), [suite], with_options=True) for suite in ("models", "steps"))
    assert {each.passes for each in models} == {("forward", "backward")}
    assert {each.passes for each in steps} == {("forward",)}
    assert 2 * len(models) + len(steps) == 58


@pytest.mark.parametrize(
    ("refusals", "raced"), [(1, ["ours", "first", "second"]), (2, ["ours", "first", "second", "last"])]
)
def test_the_last_resort_races_only_if_no_peer_does(harness, refusals, raced):
    contender = harness("contenders").Contender

    def prepare(_backward):
        return lambda: (torch.ones(1),)

    def refuse(_backward):
        raise torch.OutOfMemoryError("no room")

    peers = [contender(name, refuse if at < refusals else prepare, 1) for at, name in enumerate(("first", "second"))]
    field = [contender("ours", prepare, 1, ours=True), *peers, contender("last", prepare, 1, last_resort=True)]
    entries = harness("race").race(field, False, 1, lambda _step: lambda: 1.0)
    assert [entry.name for entry in entries] == raced
    assert entries[-1].seconds == [1.0]


def test_a_back_end_without_grouped_heads_gets_repeated_keys(run_benchmark, harness, monkeypatch):
    def ungrouped_only(*arguments, enable_gqa):
        if enable_gqa:
            raise RuntimeError("no kernel")
        return torch.nn.functional.scaled_dot_product_attention(*arguments)

    monkeypatch.setattr(harness("contenders"), "scaled_dot_product_attention", ungrouped_only)
    status, rows = run_benchmark("compare.py", "1,64,64,4,2,64", "--peers", "pytorch", *QUICK)
    assert status == 0
    assert all(peer["seconds"] and peer["difference"] is not None for _, peer in rows)


def test_the_sweeps_rows_can_be_replayed(run_benchmark, tmp_path):
    def recorded():
        rows = json.loads((tmp_path / "report.json").read_text())["results"]
        return [(row["case"], row["dtype"], row["pass"], row["contenders"][0]["flops"]) for row in rows]

    sweep = ("sweep.py", "--seed", 1, "--count", 8, "--size", 0.0002, *QUICK)
    status, rows = run_benchmark(*sweep)
    assert (status, len(rows)) == (0, 16)
    assert all(ours["seconds"] and any(peer["seconds"] for peer in peers) for ours, *peers in rows)
    swept = recorded()
    assert run_benchmark("compare.py", *(case for case, *_ in swept), *QUICK)[0] == 0
    assert sorted(recorded()) == sorted(swept)
    run_benchmark(*sweep, "--start", 6)
    assert recorded() == swept[12:]


def test_the_sweep_fails_on_a_wrong_result(run_benchmark, monkeypatch, capsys):
    attention = anyattn.attention
    monkeypatch.setattr(anyattn, "attention", lambda *inputs, **options: 2 * attention(*inputs, **options))
    assert run_benchmark("sweep.py", "--count", 2, "--size", 0.0002, *QUICK)[0] == 1
    assert "differs by" in capsys.readouterr().out


def test_the_sweep_says_how_to_go_on_after_a_fault(run_benchmark, harness, monkeypatch):
    def fault(*_arguments):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(harness("field"), "race_workload", fault)
    status, _ = run_benchmark("sweep.py", "--start", 4)
    assert "an illegal memory access" in status
    assert "--start 5" in status


def test_draws_span_their_ranges_within_their_bounds(harness):
    drawn, workloads = harness("draws").drawn, harness("workloads")
    calls = [drawn(0, number, list(workloads.DTYPES), 1) for number in range(2000)]
    assert calls[:20] != [drawn(1, number, list(workloads.DTYPES), 1) for number in range(20)]
    for field, least, most in (("q_len", 1, 65536), ("kv_len", 1, 65536), ("head_dim", 8, 512), ("batch", 1, 8192)):
        values = [getattr(call, field) for call in calls]
        assert min(values) == least
        assert most / 2 < max(values) <= most
    assert 0.4 < statistics.mean(call.q_len == call.kv_len for call in calls) < 0.6
    for option in ("causal", "padding", "bias", "dv", "dropout"):
        assert 0.05 < statistics.mean(bool(getattr(call, option)) for call in calls) < 0.3
    assert {call.dtype for call in calls} == set(workloads.DTYPES)
    assert any(call.heads > call.kv_heads > 1 for call in calls)
    assert all(call.heads % call.kv_heads == 0 and call.flops() <= 1.2e12 for call in calls)
    read_back = workloads.select(ArgumentParser(), [call.spelled() for call in calls], with_options=True)
    assert [dataclasses.replace(call, name="") for call in read_back] == calls


def test_options_and_host_time(run_benchmark):
    cases = ["bias", "document", "varlen", "deterministic"]
    status, rows = run_benchmark("options.py", *cases, "--workload", "2,128,128,2,2,64", *QUICK)
    assert (status, len(rows)) == (0, 7)
    status, rows = run_benchmark("host_time.py", "--rounds", "1")
    assert (status, len(rows)) == (0, 8)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_derivatives(run_benchmark):
    status, rows = run_benchmark("derivatives.py", "1,32,32,4,2,16,causal", "--memory-length", "64", "--rounds", "1")
    assert (status, len(rows)) == (0, 2)


def test_jax(run_benchmark, device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if pytest.importorskip("jax").default_backend() == "cpu" != device:
        pytest.skip("JAX has no CUDA device")
    status, rows = run_benchmark("jax_nn.py", "1,64,64,4,2,64,causal", "--rounds", "1")
    assert status == 0
    assert [peer["difference"] is not None for _, peer in rows] == [True, True]


def test_padding_and_alibi_race_the_plain_call(run_benchmark, monkeypatch):
    attention, given = anyattn.attention, {}

    def watched(*inputs, **options):
        given.update(options)
        return attention(*inputs, **options)

    monkeypatch.setattr(anyattn, "attention", watched)
    status, rows = run_benchmark("options.py", "padding", "alibi", "--workload", "2,64,64,4,4,64", *QUICK)
    assert status == 0
    assert [(plain["name"], plain["difference"] is not None) for _, plain in rows] == [
        ("plain", compared) for compared in (True, True, False, False)
    ]
    assert given["mask"].tolist() == [[[[True] * 64]]] * 2
    assert given["alibi_slopes"].tolist() == pytest.approx([2**-2, 2**-4, 2**-6, 2**-8])


def test_masks(run_benchmark):
    status, rows = run_benchmark(
        "masks.py", "--no-flex", "--workload", "1,400,400,2,2,64", "--memory-length", 512, *QUICK
    )
    assert (status, len(rows)) == (0, 12)
    assert all(any(each["difference"] is not None for each in row) for row in rows)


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
    subprocess.run([sys.executable, ROOT / "benchmarks/chart.py", tmp_path / "speed.svg"], check=True)
    assert (tmp_path / "speed.svg").read_bytes() == (ROOT / "docs/speed.svg").read_bytes()


def test_the_chart_holds_each_model_against_its_fastest_back_end(tmp_path):
    def row(which, **seconds):
        contenders = [
            {"name": name, "ours": name == "anyattn", "seconds": times, "agrees": True}
            for name, times in seconds.items()
        ]
        return {"pass": which, "contenders": contenders}

    rows = [
        row("forward", anyattn=[1], cudnn=[1], flash=[3], efficient=[5]),
        row("forward", anyattn=[1], cudnn=[], flash=[2], efficient=[5]),
        row("forward", anyattn=[1], cudnn=[], flash=[], efficient=[], math=[4]),
        row("backward", anyattn=[2], cudnn=[3], flash=[4], efficient=[]),
    ]
    (tmp_path / "cuda-models.json").write_text(json.dumps({"device": "NVIDIA H100 80GB HBM3", "results": rows}))
    subprocess.run(
        [sys.executable, ROOT / "benchmarks/chart.py", tmp_path / "a.svg", "--results", tmp_path], check=True
    )
    texts = [element.text for element in ElementTree.parse(tmp_path / "a.svg").iter() if element.tag.endswith("text")]
    assert texts[1:-1] == [
        "H100, CUDA, bf16, models, forward",
        "2.00\N{MULTIPLICATION SIGN} PyTorch's fastest back end",
        "H100, CUDA, bf16, models, backward",
        "1.50\N{MULTIPLICATION SIGN} cuDNN",
    ]
