"""Tests `anyattn check --report`."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

from built import IS_WINDOWS

FEW = ("check", "--report", "report.txt", "--device", "cpu")
on_linux = pytest.mark.skipif(IS_WINDOWS or sys.platform != "linux", reason="this plants a Linux library")


def report_of(cli):
    return (cli.folder / "report.txt").read_text()


def with_loader(cli, make):
    """Returns an environment whose Vulkan loader is what `make` leaves at its path."""
    if "this build has no shaders" in cli("devices").stdout:
        pytest.skip("anyattn has no Vulkan back end")
    folder = cli.folder / "Jo O'Private (home)" / "lib"
    folder.mkdir(parents=True)
    make(folder / "libvulkan.so.1")
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@on_linux
def test_it_has_the_devices_a_benchmark_and_the_cases_but_nothing_private(cli):
    environment = with_loader(cli, lambda path: path.touch())
    assert "Private" in cli("devices", env=environment).stdout
    cli(*FEW, "--filter", "founding/cache,merge/parts-2/", env=environment)
    report = report_of(cli)
    assert report.startswith(f"anyattn {cli('--version').stdout.strip()} on Linux {os.uname().release} ")
    assert report.splitlines()[1] == "PASSED"
    assert re.search(r"^vulkan: unavailable: .* \.\.\./libvulkan\.so\.1: ", report, re.MULTILINE)
    assert re.search(r"^tiny-128 +f16 +backward .* [GT]FLOP/s", report, re.MULTILINE)
    assert "6 of 6 small cases ran on cpu" in report
    assert "cpu merge: 3 passed, 0 failed" in report
    assert "Private" not in report
    assert str(cli.folder.parent) not in report
    assert not re.search(rf"\b{re.escape(socket.gethostname())}\b", report)


@on_linux
def test_wrong_results_are_listed_up_to_a_limit(cli):
    source, library = cli.folder / "idle.c", cli.folder / "idle.so"
    source.write_text("int anyattn_plan_run(void) { return 0; }")
    subprocess.run(["cc", "-shared", "-o", library, source], check=True)
    environment = os.environ | {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    cli(*FEW, "--filter", "founding/", env=environment, status=1)
    report = report_of(cli)
    assert report.splitlines()[1] == "FAILED"
    assert len(re.findall(r"^FAIL founding/\S+ \(.*\) cpu ", report, re.MULTILINE)) == 100
    assert re.search(r"^and \d+ more faults$", report, re.MULTILINE)


def test_a_missing_device_is_reported(cli):
    result = cli.json("check", "--report", "report.txt", "--device", "cpu:9", status=3)
    assert result == {"ok": False, "report": "report.txt"}
    assert report_of(cli).splitlines()[1] == "FAILED"
    assert 'FAIL opening the device: there is no device "cpu:9"' in report_of(cli)


@on_linux
def test_a_driver_that_hangs_is_named_and_left(cli):
    cli(*FEW, "--seconds", 2, env=with_loader(cli, os.mkfifo), status=3, timeout=120)
    assert re.search(r"^CUT SHORT.*\n  while starting (webgpu|vulkan)\n\ncpu: ", report_of(cli), re.MULTILINE)


@pytest.mark.skipif(IS_WINDOWS, reason="this sends a signal")
def test_a_crash_leaves_what_was_found_and_what_was_running(cli):
    path = cli.folder / "report.txt"
    with subprocess.Popen([cli.binary, *FEW], cwd=cli.folder, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (path.exists() and "\ntiny-128 " in path.read_text()):
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert re.search(r"^UNFINISHED.*\n  while running: anyattn .* --device cpu", report_of(cli), re.MULTILINE)
    assert re.search(r"^tiny-128 +f16 +forward ", report_of(cli), re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--report", "absent/report.txt"], "absent/report.txt: cannot write in its folder"),
        (["--report", ""], "--report: the name is empty"),
        (["--report", "report.txt", "--seconds", 0], "--seconds is 0"),
        (["--report", "report.txt", "--full"], "excludes"),
        (["--seconds", 5], "requires --report"),
    ],
)
def test_bad_flags_are_refused(cli, flags, cause):
    assert cause in cli.refusal("check", *flags)
