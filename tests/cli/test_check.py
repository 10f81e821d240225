"""Tests `anyattn check` as a command. CTest runs the whole case list."""

import re

import pytest


def names(cli, *flags):
    return [case["name"] for case in cli.json("check", "--list", *flags)["cases"]]


def test_filters_and_dtypes_choose_the_cases(cli):
    assert names(cli, "--filter", "founding/cache,merge/d512", "--dtype", "f32") == [
        "founding/cache/f32",
        "merge/d512/f32",
    ]
    assert cli("check", "--list", "--filter", "founding/plain-64/f16").stdout == (
        "founding/plain-64/f16 (B2 H4 L64 D64 f16)\n"
    )


def test_every_kernel_gets_both_passes(cli):
    cpu = next(device for device in cli.json("devices")["devices"] if device["name"] == "cpu")
    result = cli.json("check", "--device", "cpu", "--filter", "founding/cache")
    assert result["ok"]
    assert result["failures"] == []
    assert {row["kernel"] for row in result["kernels"]} == set(cpu["kernels"])
    for row in result["kernels"]:
        assert row["passed"] + row["skipped"] == 6
        assert all(0 < worst["share_of_allowance"] <= 1 for worst in row["worst_errors"])


def test_a_given_shape_follows_its_flags_and_seed(cli):
    def worst_errors(*flags):
        shape = ["--shape", "1,4,33,24", "--kv-heads", 2, "--kv-len", 50, "--value-dim", 8, "--dtype", "bf16"]
        result = cli.json("check", "--device", "cpu", "--kernel", "portable", *shape, *flags)
        assert result["passed"] == 2
        return result["kernels"][0]["worst_errors"]

    assert worst_errors("--seed", 1) == worst_errors("--seed", 1)
    assert worst_errors("--seed", 1) != worst_errors("--seed", 2)
    assert worst_errors("--seed", 1) != worst_errors("--seed", 1, "--causal")


def test_a_device_equals_itself(cli):
    result = cli.json("check", "--device", "cpu", "--against", "cpu", "--filter", "merge/parts-2/")
    assert result["passed"] == 3
    assert result["kernels"][0]["worst_errors"] == []


def test_a_wrong_result_is_named_and_fails(cli):
    # Scores this large overflow f32, but not the reference's f64.
    flags = ["check", "--device", "cpu", "--kernel", "portable", "--shape", "1,1,9,64", "--scale", "3e38"]
    first = cli(*flags, status=1).stdout.splitlines()[0]
    assert first.startswith("FAIL shape/")
    assert "cpu portable forward" in first
    assert " wrong in [0, 0, " in first
    result = cli.json(*flags, status=1)
    assert result["failures"][0]["kernel"] == "portable"
    # JSON has no infinity, so an infinite error is null.
    assert result["kernels"][0]["worst_errors"][0]["share_of_allowance"] is None


@pytest.mark.parametrize(
    ("flags", "counted"),
    [
        (["--filter", "no such case"], None),
        (["--filter", "large/watchdog"], "planned"),
        (["--filter", "founding/cache", "--block-q", 7], "skipped"),
    ],
)
def test_checking_nothing_is_no_success(cli, flags, counted):
    assert "nothing was checked" in cli("check", *flags, status=1).stderr
    result = cli.json("check", *flags, status=1)
    assert result["passed"] == result["failed"] == 0
    assert counted is None or result[counted] > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kernel", "abacus"], '--kernel is "abacus", but the kernels are '),
        (["--causal"], "need --shape"),
        (["--block-q", -1], "block_q is -1"),
        (["--shape", "1,4,8,8", "--kv-heads", 3], "k has 3 heads, which does not divide q's 4"),
        (["--shape", "1,1,8,8", "--dropout", 1], "dropout is 1, outside [0, 1)"),
        (["--shape", "2000000000,2000000000,2000000000,8"], "reach past 2^56 elements"),
    ],
)
def test_bad_flags_are_refused(cli, flags, cause):
    assert cause in cli.refusal("check", *flags)


@pytest.mark.parametrize(
    ("flags", "described"),
    [
        ("--k-format q8_0 --v-format e4m3", "q8_0-k e4m3-v v_scale"),
        ("--q-format e4m3 --top-k 9", "top-k=9 e4m3-q e4m3-k e4m3-v q_scale k_scale v_scale"),
    ],
)
def test_a_shape_takes_formats_and_lists(cli, flags, described):
    arguments = ("check", "--device", "cpu", "--dtype", "bf16", *flags.split())
    assert "need --shape" in cli.refusal(*arguments)
    assert cli(*arguments, "--shape", "1,2,40,32", "--list").stdout == f"shape/bf16 (B1 H2 L40 D32 bf16 {described})\n"
    report = cli(*arguments, "--shape", "1,2,40,32").stdout
    counts = dict(re.findall(r"^cpu (\S+): (.*skipped)", report, re.MULTILINE))
    assert counts.keys() & {"portable", "neon"}
    for kernel in counts.keys() - {"amx", "amx-f16", "avx512-bf16"}:  # Those take one format alone.
        assert re.fullmatch(r"[1-9] passed, 0 failed, 0 skipped", counts[kernel]), report
