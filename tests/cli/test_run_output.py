"""Results are written whole or not at all, and those of the first release still open."""

import contextlib
import os
import resource
import signal
import subprocess
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from built import IS_WINDOWS, absolute
from numpy_attention import assert_same, attention

RELEASED = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_npz_holds_every_result(cli, qkv, dtype):
    path = cli.save(qkv | {"d_out": qkv["q"], "sinks": np.ones(4, np.float32)})
    flags = ["--dtype", dtype, "--deterministic"]
    notices = cli("run", path, "-o", "out.npz", *flags).stderr
    assert ("writing out, dq, dk, dv as f32" in notices) == (dtype == "bf16")
    with zipfile.ZipFile(cli.folder / "out.npz") as archive:
        assert {member.date_time for member in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}
    with np.load(cli.folder / "out.npz") as results:
        assert results["dk"].dtype == (np.float16 if dtype == "f16" else np.float32)
        assert_same(dict(results), {name: t.astype(np.float64) for name, t in cli.results(path, *flags).items()}, 0)
        again = {"q": results["out"], "k": results["dk"], "v": results["dv"]}
    assert_same(cli.results("q=out.npz:out", "k=out.npz:dk", "v=out.npz:dv"), cli.results(cli.save(again)), 0)


@pytest.mark.skipif(IS_WINDOWS, reason="Wine would take the closed descriptors for files of its own")
@pytest.mark.parametrize("closed", [(2,), (1,), (0, 1, 2)])
@pytest.mark.parametrize("output", ["out.npy", "out.npz"])
def test_closed_standard_streams_leave_the_file_clean(cli, qkv, closed, output):
    # The notice about bf16 must be the only one, since an earlier one that failed would silence the stream.
    arguments = ["run", cli.save(qkv), "--dtype", "bf16", "-o", output]
    assert len(cli(*arguments).stderr.splitlines()) == 1
    expected = cli.contents()
    (cli.folder / output).unlink()
    cli(*arguments, preexec_fn=lambda: [os.close(descriptor) for descriptor in closed])
    assert cli.contents() == expected


def test_the_file_is_written_although_nobody_reads_standard_output(cli, qkv):
    reader, writer = os.pipe()
    os.close(reader)
    command = [cli.binary, "run", cli.save(qkv), "-o", "out.safetensors"]
    subprocess.run(command, cwd=cli.folder, stdout=writer, check=False)
    os.close(writer)
    assert_same(load_file(cli.folder / "out.safetensors"), attention(qkv))


@pytest.mark.parametrize("output", ["out.safetensors", "out.npz", "out.npy"])
@pytest.mark.parametrize("status", [3, -signal.SIGXFSZ])
def test_failed_write_keeps_the_earlier_file(cli, qkv, output, status):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    arguments = ["run", cli.save({name: np.tile(tensor, 8) for name, tensor in qkv.items()}), "-o", output]
    cli(*arguments)
    before = cli.contents()
    # Python ignores the limit's signal. A child that does so too gets an error instead, as on a full disk.
    done = cli(*arguments, "--causal", status=status, preexec_fn=limit, restore_signals=status < 0)
    assert status < 0 or f"cannot write {absolute((cli.folder / output).resolve())}" in done.stderr
    assert cli.contents() == before


def partial_files(folder):
    """Returns the temporary files that have some data."""
    found = []
    for path in folder.glob(".anyattn-*"):
        with contextlib.suppress(FileNotFoundError):
            found += [path] if path.stat().st_size else []
    return found


def stop_while_it_writes(cli, number, disposition):
    """Returns a stopped process whose output is partly written. It tries again if the process was too quick."""
    wide = {"q": (1, 1, 20_000, 1), "k": (1, 1, 1, 1), "v": (1, 1, 1, 512)}
    path = cli.save({name: np.ones(shape, np.float32) for name, shape in wide.items()})
    for _ in range(20):
        process = subprocess.Popen(
            [cli.binary, "run", path, "-o", "out.safetensors", "--device", "cpu"],
            cwd=cli.folder,
            stdout=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(number, disposition),  # noqa: PLW1509
        )
        while process.poll() is None and not partial_files(cli.folder):
            time.sleep(0.001)
        process.send_signal(signal.SIGSTOP)
        if process.returncode is None:
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if partial_files(cli.folder):
            return process
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 0
        (cli.folder / "out.safetensors").unlink()
    pytest.fail("the command was never seen writing")


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has no signals")
@pytest.mark.skipif(not hasattr(os, "waitid"), reason="Python has no waitid here")
@pytest.mark.parametrize(
    ("name", "disposition"),
    [("SIGINT", signal.SIG_DFL), ("SIGTERM", signal.SIG_DFL), ("SIGHUP", signal.SIG_DFL), ("SIGHUP", signal.SIG_IGN)],
)
def test_a_signal_while_it_writes_leaves_no_temporary_file(cli, name, disposition):
    number = signal.Signals[name]
    process = stop_while_it_writes(cli, number, disposition)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    assert process.wait(timeout=60) == (0 if disposition == signal.SIG_IGN else -number)
    assert list(cli.folder.glob(".*")) == []
    if disposition == signal.SIG_IGN:
        assert (load_file(cli.folder / "out.safetensors")["out"] == 1).all()


@pytest.mark.skipif(not IS_WINDOWS, reason="only Windows removes the file of a process that is killed")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0xC000013A % 256), (signal.SIGKILL, -signal.SIGKILL)])
def test_ctrl_c_or_a_kill_while_it_writes_leaves_no_file(cli, number, status):
    """Wine turns SIGINT into Ctrl-C. That has a thread of its own, which may come too late, so this tries again."""
    output = cli.folder / "out.safetensors"
    for _ in range(20):
        output.unlink(missing_ok=True)
        process = stop_while_it_writes(cli, signal.SIGINT, signal.SIG_DFL)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        process.wait(timeout=60)
        cli("--version")  # By now Wine's server has closed the files of the process before.
        assert list(cli.folder.glob(".*")) == []
        if not output.exists():
            assert process.returncode == status
            return
        assert (load_file(output)["out"] == 1).all()
    pytest.fail("the command was never interrupted")


def released_inputs():
    """Returns what the files in format_1 were computed from, with --causal and the flags of the test below."""
    shapes = {"q": (1, 2, 3, 4), "k": (1, 1, 5, 4), "v": (1, 1, 5, 4), "d_out": (1, 2, 3, 4), "bias": 5, "sinks": 2}
    return {
        name: ((np.arange(np.prod(shape)) * (number + 2) % 11 - 5) / 8).reshape(shape).astype(np.float32)
        for number, (name, shape) in enumerate(shapes.items())
    }


def opened(path):
    return {"out": np.load(path)} if path.suffix == ".npy" else load_file(path)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 2e-5), ("f16", 4e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_the_output_of_the_first_release_opens_and_is_still_what_is_written(cli, dtype, tolerance, suffix):
    path, inputs = RELEASED / f"{dtype}{suffix}", released_inputs()
    if suffix == ".npy":
        del inputs["d_out"]
    released = opened(path)
    expected = attention(inputs, causal=True)
    assert_same(released, {"out": expected["out"]} if suffix == ".npy" else expected, tolerance)

    flags = ["--causal", "--dtype", dtype, *["--bias-grad"] * ("d_out" in inputs)]
    cli("run", cli.save(inputs), "-o", f"now{suffix}", *flags)
    now = opened(cli.folder / f"now{suffix}")
    assert {name: (t.dtype, t.shape) for name, t in now.items()} == {n: (t.dtype, t.shape) for n, t in released.items()}

    place = path if suffix == ".npy" else f"{path}:out"
    results = cli.results(*(f"{name}={place}" for name in "qkv"))
    assert_same(results, attention(dict.fromkeys("qkv", released["out"])), tolerance)
