"""Tests what `anyattn bench` counts and reports. How fast anything is has no place here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

QUICK = ("bench", "--seconds", 0)


def amount(row, name):
    return row[f"{name}_per_second"] * row["seconds"]


def test_workload_comes_from_the_shared_list(cli):
    listed = json.loads((Path(__file__).parents[2] / "benchmarks/workloads.json").read_text())
    name, *sizes, _ = listed["small"][0]
    rows = cli.json(*QUICK, name)["results"]
    assert [(row["dtype"], row["pass"]) for row in rows] == [
        (dtype, name) for dtype in ("f32", "f16", "bf16") for name in ("forward", "backward")
    ]
    for row in rows:
        assert [row[field] for field in listed["fields"][1:-1]] == sizes
        assert row["error"]["wrong"] == 0 < row["error"]["checked"]
        assert 0 < row["error"]["share_of_allowance"] <= 1
        assert row["seconds_with_transfers"] > 0
    assert rows[1]["ratio_to_forward"] == pytest.approx(rows[1]["seconds"] / rows[0]["seconds"])


@pytest.mark.parametrize(
    ("name", "options", "passes", "pairs"),
    [
        ("bert-padded", {"padding": True}, 2, 12 * 512 * sum(128 + 384 * entry // 31 for entry in range(32))),
        ("swin-49", {"bias": True}, 2, 4096 * 3 * 49 * 49),
        ("gpt2-dropout", {"causal": True, "dropout": 0.1}, 2, 16 * 12 * sum(range(1, 1025))),
        ("chunk-32x8k", {}, 1, 8 * 32 * 32 * 8192),
    ],
)
def test_a_workloads_options_apply(cli, name, options, passes, pairs):
    rows = cli.json(*QUICK, name, "--dtype", "f16", "--no-transfers")["results"]
    assert len(rows) == passes
    assert amount(rows[0], "flops") == pytest.approx(4 * pairs * rows[0]["head_dim"])
    for row in rows:
        assert {key: row[key] for key in ("causal", "padding", "bias", "dropout") if row[key]} == options
        assert row["error"]["wrong"] == 0 < row["error"]["checked"]


@pytest.mark.parametrize(
    ("flags", "pairs"),
    [
        ("", 40 * 50),
        ("--causal", sum(range(11, 51))),
        ("--causal --q-offset 0 --layout bshd", sum(range(1, 41))),
        ("--window-left 3 --window-right 0 --softcap 2 --dropout 0.1", 40 * 4),
    ],
)
def test_counts_visible_pairs_and_checks_the_result(cli, flags, pairs):
    shape = ("--shape", "2,4,40,16", "--kv-heads", 2, "--kv-len", 50)
    forward, backward = cli.json(*QUICK, *shape, "--dtype", "f32", *flags.split())["results"]
    assert amount(forward, "flops") == pytest.approx(4 * 2 * 4 * pairs * 16)
    assert amount(backward, "flops") == pytest.approx(2.5 * amount(forward, "flops"))
    assert forward["score_matrix_bytes"] == 2 * 4 * 40 * 50 * 4
    assert forward["error"]["checked"] == 2 * 40 * (16 + 1)
    assert backward["error"]["checked"] == (2 * 40 + 2 * 50) * 16


@pytest.mark.parametrize("form", ["ranges", "blocks", "dense", "bias"])
@pytest.mark.parametrize(
    ("flags", "pairs"),
    [
        ("--document-len 130", 2 * (130 * 130 + 70 * 70)),
        ("--document-len 128 --causal", 2 * (sum(range(129)) + sum(range(73)))),
        ("--prefix-len 70", 2 * (70 * 70 + sum(range(71, 201)))),
        ("--prefix-len 0 --q-offset -100", 2 * sum(range(101))),
        ("--document-len 100 --prefix-len 99 --kv-lengths 200,300 --page-size 7", 4 * (99 * 99 + 100)),
    ],
)
def test_each_form_of_a_mask_counts_the_visible_pairs(cli, flags, pairs, form):
    rows = cli.json(*QUICK, "--shape", "2,1,200,16", "--dtype", "f16", "--mask-as", form, *flags.split())["results"]
    assert amount(rows[0], "flops") == pytest.approx(4 * pairs * 16)
    for row in rows:
        assert row["mask_as"] == form
        assert row["error"]["wrong"] == 0 < row["error"]["checked"]


def test_a_relative_bias_is_checked_with_its_gradient(cli):
    shape = ("--shape", "1,4,40,16", "--kv-heads", 2)
    forward, backward = cli.json(*QUICK, *shape, "--dtype", "f32", "--relative-radius", 5)["results"]
    assert (forward["relative_radius"], forward["error"]["wrong"], backward["error"]["wrong"]) == (5, 0, 0)
    assert backward["error"]["checked"] == 4 * 40 * 16 + 2 * 11


def test_decode_is_forward_only_and_held_against_bandwidth(cli):
    report = cli.json(*QUICK, "--shape", "1,2,1,16", "--kv-len", 300, "--dtype", "f16", "--device", "cpu")
    (row,) = report["results"]
    assert amount(row, "bytes") == pytest.approx(2 * 2 * (1 + 300) * 16 * 2)
    assert row["share_of_peak"] == pytest.approx(row["bytes_per_second"] / report["peak_bytes_per_second"])


@pytest.mark.parametrize(
    "flags", ["", "--page-size 16", "--page-size 7 --layout bshd", "--page-size 1 --batch-invariant"]
)
def test_uneven_lengths_count_only_the_keys_in_use(cli, flags):
    shape = ("--shape", "4,4,2,16", "--kv-heads", 2, "--kv-lengths", "20,300,9", "--causal")
    (row,) = cli.json(*QUICK, *shape, "--dtype", "f32", "--device", "cpu", *flags.split())["results"]
    keys = 20 + 300 + 9 + 9
    assert (row["kv_len"], row["kv_lengths"]) == (300, [20, 300, 9, 9])
    assert amount(row, "bytes") == pytest.approx((4 * 4 * 2 + 2 * keys) * 2 * 16 * 4)
    assert amount(row, "flops") == pytest.approx(4 * 4 * (2 * keys - 4) * 16)
    assert row["error"]["wrong"] == 0 < row["error"]["checked"]


@pytest.mark.parametrize(
    ("flags", "q_bytes", "key_bytes"),
    [
        ("--k-format q8_0 --v-format q4_0", 128, 68 + 36),
        ("--v-format e4m3 --v-scale 3 --page-size 3", 128, 128 + 64),
        ("--q-format e4m3 --layout bshd", 64, 64 + 64),
    ],
)
def test_formats_count_their_own_bytes(cli, flags, q_bytes, key_bytes):
    shape = ("--shape", "2,4,1,64", "--kv-heads", 2, "--kv-len", 50)
    (row,) = cli.json(*QUICK, *shape, "--dtype", "bf16", *flags.split())["results"]
    assert amount(row, "bytes") == pytest.approx(2 * 4 * (q_bytes + 128) + 2 * 2 * 50 * key_bytes)
    assert row["error"]["wrong"] == 0 < row["error"]["checked"]


def test_top_k_counts_the_listed_pairs(cli):
    (row,) = cli.json(*QUICK, "--shape", "2,4,40,16", "--causal", "--top-k", 8, "--dtype", "f32")["results"]
    assert amount(row, "flops") == pytest.approx(4 * 2 * 4 * sum(min(keys, 8) for keys in range(1, 41)) * 16)
    assert row["error"]["wrong"] == 0 < row["error"]["checked"]


def test_a_mixed_batch_is_the_work_of_its_two_parts(cli):
    names = ("mixed-2k", "mixed-2k-first", "mixed-2k-rest")
    mixed, *parts = cli.json(*QUICK, *names, "--dtype", "f16", "--no-transfers")["results"]
    for name in ("flops", "bytes"):
        assert amount(mixed, name) == pytest.approx(sum(amount(part, name) for part in parts))
    assert mixed["error"]["wrong"] == 0
    assert mixed["error"]["checked"] == sum(part["error"]["checked"] for part in parts)


def test_the_serving_script_divides_times_from_one_run(cli):
    script = Path(__file__).parents[2] / "benchmarks/serving_ratios.py"
    flags = ["--workloads", "cache-8k", "cache-8k-q4_0", "--seconds", "0", "--no-error", "--cli", cli.binary]
    printed = subprocess.check_output([sys.executable, script, *flags, "--json", cli.folder / "run.json"], text=True)
    plain, quantised = json.loads((cli.folder / "run.json").read_text())["results"]
    title, _, figure = printed.splitlines()[-1].rpartition(" ")
    assert title.strip() == "small decode from q4_0, against 16 bits"
    assert figure == f"{plain['seconds'] / quantised['seconds']:.2f}"


def test_pages_serve_forward_and_lengths_both_passes(cli):
    def passes(*flags):
        rows = cli.json(*QUICK, "--shape", "2,2,40,16", "--dtype", "f32", *flags)["results"]
        return [(row["pass"], row["page_size"]) for row in rows]

    assert passes("--page-size", 16) == [("forward", 16)]
    assert passes("--kv-lengths", "33,5") == [("forward", None), ("backward", None)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--page-size 0", "--page-size is 0"),
        ("--page-size 4 --pass backward", "a paged cache serves forward only"),
        ("--v-format q4_0", "v has head dim 16, but a q4_0 row is whole blocks of 32"),
        ("--k-format e4m3 --pass backward", "a quantised operand serves forward only"),
        ("--document-len 0", "--document-len is 0"),
        ("--prefix-len -1", "--prefix-len is -1"),
        ("--relative-radius -1", "--relative-radius is -1"),
        ("--mask-as dense", "--mask-as needs --document-len or --prefix-len"),
        ("bert-padded --prefix-len 5", "do not apply to bert-padded"),
        ("--top-k -1", "--top-k is -1"),
        ("--kv-lengths 5,0", "--kv-lengths holds 0"),
        ("--kv-lengths 5,5,5", "--kv-lengths has 3 numbers, but custom has batch 2"),
    ],
)
def test_bad_cache_and_mask_flags_are_refused(cli, flags, cause):
    assert cause in cli.refusal(*QUICK, "--shape", "2,2,1,16", *flags.split())


def test_parts_can_be_left_out(cli):
    (row,) = cli.json(*QUICK, "tiny-64", "--dtype", "f16", "--pass", "backward", "--no-transfers")["results"]
    assert (row["seconds_with_transfers"], row["ratio_to_forward"], row["error"]["wrong"]) == (None, None, 0)
    title, columns, line, *_ = cli(*QUICK, "tiny-64", "--dtype", "bf16", "--no-error").stdout.splitlines()
    assert ": " in title
    assert columns.split()[-1] == "error"
    assert [*line.split()[:3], line.split()[-1]] == ["tiny-64", "bf16", "forward", "-"]


def test_fails_when_no_kernel_covers_the_problem(cli):
    report = cli.json(*QUICK, "tiny-64", "--dtype", "f32", "--block-q", 7, status=2)
    assert (report["results"], len(report["skipped"])) == ([], 2)
    assert "block_q" in report["skipped"][0]["reason"]
