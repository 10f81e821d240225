import os
import pty
import re
import subprocess

import pytest

from built import IS_WINDOWS


def test_devices(cli):
    report = cli.json("devices")
    cpu = report["devices"][0]
    assert cpu["name"] == "cpu"
    assert ", ".join(cpu["kernels"]) in cli("devices").stdout
    assert all(backend["reason"] for backend in report["unavailable"])
    assert cli("--version").stdout.strip() == report["version"]


@pytest.mark.parametrize("command", ["devices", "run", "check", "bench"])
def test_help(cli, command):
    assert command in cli("--help").stdout
    assert "--json" in cli(command, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "SUBCOMMAND"),
        ("bench --fast", "--fast"),
        ("bench huge", "no workload is named huge; there are"),
        ("bench --dtype f32,f64", '--dtype: "f64" is not one of f32, f16, bf16'),
        ("bench --scale 0,5", "--scale"),
        ("bench --scale nan", '--scale: "nan" is not a finite number'),
        ("bench --seed 0x10", '--seed: "0x10" is not a whole number'),
        ("bench --window-left 1.5", '--window-left: "1.5" is not a whole number'),
        ("bench --causal=false", "causal"),
        ("bench --shape 1,2,3", "needs 4"),
        ("bench --shape 1,0,3,4", "at least 1"),
        ("bench --kv-len 5", "need --shape"),
        ("bench --shape 1,3,4,8 --kv-heads 2", "does not divide"),
    ],
)
def test_refuses(cli, arguments, cause):
    assert cause in cli.refusal(*arguments.split())


@pytest.mark.parametrize(
    ("name", "spellings"), [("f32", "F32 fp32 float32"), ("f16", "FP16 float16 half"), ("bf16", "BF16 bfloat16")]
)
def test_dtypes_are_spelled_alike_in_every_command(cli, qkv, name, spellings):
    for spelling in spellings.split():
        report = cli.json("run", cli.save(qkv), "-o", "o.npz", "--dtype", spelling, "--out-dtype", spelling)
        assert report["tensors"]["out"]["dtype"] == name
        cases = cli.json("check", "--list", "--shape", "1,1,4,8", "--dtype", spelling)["cases"]
        assert [case["name"] for case in cases] == [f"shape/{name}"]
    flags = ["--shape", "1,1,4,8", "--seconds", 0, "--device", "CPU", "--pass", "Forward", "--layout", "BSHD"]
    rows = cli.json("bench", *flags, "--dtype", spellings.replace(" ", ","))["results"]
    assert {row["dtype"] for row in rows} == {name}


def test_numbers_are_decimal_and_lists_may_be_repeated(cli):
    cases = cli.json("check", "--list", "--shape", "1,1", "--shape", "010,8", "--dtype", "f32")["cases"]
    assert [case["description"] for case in cases] == ["B1 H1 L10 D8 f32"]


def test_json_keeps_its_keys_in_order(cli, qkv):
    report = cli.json("run", cli.save(qkv), "-o", "o.npz")
    assert list(report) == ["device", "output", "inputs", "ignored", "forward", "tensors"]
    assert list(report["inputs"]) == ["q", "k", "v"]
    assert list(report["forward"]) == ["kernel", "block_q", "block_kv", "workspace_bytes", "seconds"]


def test_devices_are_named_in_any_case(cli, qkv):
    assert cli.json("run", cli.save(qkv), "-o", "o.npy", "--device", "CPU")["device"] == "cpu"
    assert cli.json("check", "--shape", "1,1,4,8", "--device", "Cpu", "--against", "CPU")["ok"]


@pytest.mark.skipif(IS_WINDOWS, reason="an argument there cannot hold bytes that are not text")
def test_errors_are_escaped_in_json_and_on_the_terminal(cli):
    name = os.fsdecode(b'a"\x1b[2J\xff\xc2\x9b\xc3\xa9')
    assert 'a"\x1b[2J\ufffd\x9bé' in cli.json("bench", "--device", name, status=3)["error"]
    assert r'a"\x1b[2J\xff\xc2\x9bé' in cli("bench", "--device", name, status=3).stderr


def test_progress_shows_only_on_a_terminal(cli):
    arguments = ["bench", "tiny-64", "--dtype", "f32", "--seconds", "0"]
    assert cli(*arguments).stderr == ""
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run([cli.binary, *arguments], stdout=subprocess.DEVNULL, stderr=terminal, env=environment, check=True)
    shown = os.read(reader, 4096)
    os.close(reader)
    os.close(terminal)
    shown = re.sub(rb"\x1b\[\?25[hl]", b"", shown) if IS_WINDOWS else shown  # Wine hides the cursor while it draws.
    assert shown.startswith(b"[0/1] tiny-64 f32")
    assert shown.endswith(b"\r\x1b[K")
