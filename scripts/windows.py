"""Cross-compiles anyattn for Windows, and runs conformance cases and the command's tests under Wine.

It needs an x86-64 Linux machine with Debian's g++-mingw-w64-x86-64-posix, libz-mingw-w64-dev, wine and wine64.
--full also needs xvfb.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import lavapipe
from tooling import ROOT, Build, Venv, require, require_all, run

TOOLS = ("x86_64-w64-mingw32-g++-posix", "wine", "wineserver")
SAMPLE_CASES = "extreme/late-start,extreme/q-offsets,huge-bias/threads,merge/,append/"
SAMPLE_TESTS = ("tests/cli/test_run_output.py", "tests/cli/test_run_paths.py", "tests/cli/test_broken_files.py")
VULKAN_CASES = {"f16": "founding/,fault/empty,decode/q,merge/,append/,quantised/q8_0-d32-q70", "bf16": "option/"}
EXAMPLES = ("prefill", "training_step", "continuous_batching")


@contextmanager
def display() -> Iterator[None]:
    """Wine's Vulkan needs an X server, even for a program without a window."""
    with subprocess.Popen(["Xvfb", "-displayfd", "1", "-nolisten", "tcp"], stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        os.environ["DISPLAY"] = f":{server.stdout.readline().strip()}"
        try:
            yield
        finally:
            server.terminate()


@contextmanager
def wine() -> Iterator[None]:
    """Keeps a Wine of our own running, which would otherwise start again for each command."""
    prefix = ROOT / "build/wine"
    prefix.mkdir(parents=True, exist_ok=True)
    os.environ.update(
        LC_ALL="C.UTF-8",  # Wine takes the encoding of file names from the locale.
        WINEDEBUG="-all",
        WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe=",  # These would offer downloads and add menu entries.
        WINEPREFIX=str(prefix),
    )
    run("wineserver", "--persistent")
    try:
        yield
    finally:
        run("wineserver", "--kill")


def build_and_boot(build: Build, venv: Venv) -> None:
    require("configure", lambda: build.configure(venv))
    with ThreadPoolExecutor() as background:
        booting = background.submit(run, "wine", "cmd", "/c", "exit")
        require("compile", build.compile)
        require("start Wine", booting.result)
    # The tests start this script as they would the command.
    build.command.write_text('#!/bin/sh\nexec wine "$0.exe" "$@"\n')
    build.command.chmod(0o755)


def run_pytest(build: Build, venv: Venv, *tests: str) -> None:
    os.environ["ANYATTN_CLI"] = str(build.command)
    run(venv.python, "-m", "pytest", "--quiet", "--basetemp", build.folder / "fichiers d'été", *tests)


def check_sample(build: Build, venv: Venv) -> None:
    with wine():
        build_and_boot(build, venv)
        cases = ("check", "--device", "cpu", "--dtype", "bf16", "--filter", SAMPLE_CASES)
        require_all(
            {
                "conformance sample on the CPU": partial(run, build.command, *cases),
                "the command's file tests": partial(run_pytest, build, venv, *SAMPLE_TESTS),
            }
        )
    print("Skipped without --full: Vulkan, optimised code, the examples, and the other cases and tests")


def check_in_full(build: Build, venv: Venv) -> None:
    require("install lavapipe", lambda: lavapipe.install(venv))
    lavapipe.activate()
    os.environ["ANYATTN_VULKAN_VALIDATION"] = "0"  # Wine shows no layers to a program.
    with display(), wine():
        build_and_boot(build, venv)
        # Each command that starts Vulkan would otherwise start a desktop, and wait seconds for it to close.
        subprocess.Popen(["wine", "notepad"])
        build.report_backends()
        steps = {"conformance on the CPU": partial(run, build.command, "check", "--device", "cpu")}
        for dtype, cases in VULKAN_CASES.items():
            check = ("check", "--device", "vulkan", "--dtype", dtype, "--filter", cases)
            steps[f"conformance sample on Vulkan in {dtype}"] = partial(run, build.command, *check)
        for example in EXAMPLES:
            steps[example] = partial(run, "wine", build.folder / f"bin/{example}.exe", "cpu")
        steps["vulkan_engine"] = partial(run, "wine", build.folder / "bin/vulkan_engine.exe")
        require_all(steps | {"the command's tests": partial(run_pytest, build, venv, "tests/cli")})


def main() -> None:
    parser = Build.parser(__doc__, preset="mingw-quick")
    parser.add_argument(
        "--full", dest="preset", action="store_const", const="mingw", help="optimise, and check Vulkan and more cases"
    )
    build, venv = Build(parser.parse_args()), Venv()
    is_full = build.preset == "mingw"
    if not all(map(shutil.which, (*TOOLS, "Xvfb") if is_full else TOOLS)):
        sys.exit(__doc__)
    require("install the tests' packages", lambda: venv.install_requirements("common"))
    (check_in_full if is_full else check_sample)(build, venv)


if __name__ == "__main__":
    main()
