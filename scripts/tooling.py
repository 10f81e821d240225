"""Gives the scripts a virtual environment, a build and a way to run steps, using only the standard library."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST_CMAKE = (3, 25)


def run(*command: str | Path) -> None:
    subprocess.run(command, cwd=ROOT, check=True)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def project_files(*suffixes: str) -> list[str]:
    """Lists the files that git tracks or would add, relative to the root."""
    names = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return sorted(name for name in names if name.endswith(suffixes) and (ROOT / name).exists())


def passes(title: str, work: Callable[[], object]) -> bool:
    """Announces and times a step. It fails if a command does, or if it returns False."""
    print(f"== {title}", flush=True)
    start = time.monotonic()
    try:
        passed = work() is not False
    except subprocess.CalledProcessError:
        passed = False
    print(f"== {title}: {'ok' if passed else 'FAILED'} after {time.monotonic() - start:.0f} s", flush=True)
    return passed


def require(title: str, work: Callable[[], object]) -> None:
    if not passes(title, work):
        sys.exit(1)


def require_all(steps: Mapping[str, Callable[[], object]]) -> None:
    """Runs every step, even after one has failed."""
    failed = [title for title, work in steps.items() if not passes(title, work)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


class Venv:
    """Manages build/venv, which is made when first needed. If ANYATTN_VENV names another, that one is used as it is."""

    def __init__(self) -> None:
        given = os.environ.get("ANYATTN_VENV")
        self._is_ours = not given
        self._folder = Path(given).absolute() if given else ROOT / "build/venv"
        self.python = self._folder / "bin/python"
        if given and not self.python.exists():
            sys.exit(f"ANYATTN_VENV is {given}, which has no bin/python")
        os.environ["PATH"] = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"

    def install(self, *arguments: str) -> None:
        if not self._is_ours:
            return
        if not self.python.with_name("pip").exists():
            run(sys.executable, "-m", "venv", self._folder)
        # Compiling all of PyTorch to bytecode would take longer than the tests that use a little of it.
        run(self.python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile", *arguments)

    def install_requirements(self, *purposes: str) -> None:
        self.install(*(f"--requirement=scripts/requirements-{purpose}.txt" for purpose in purposes))


def install_environment(venv: Venv, folder: Path, packages: tuple[str, ...], channel: str) -> None:
    """Installs conda packages and their dependencies in `folder`, unless it has them."""
    receipt, cache = folder / ".complete", folder.with_name(f"{folder.name}-cache")
    if receipt.exists() and tuple(receipt.read_text().split()) == packages:
        return
    shutil.rmtree(folder, ignore_errors=True)
    if shutil.which("micromamba"):
        places = ("--root-prefix", str(cache), "--prefix", str(folder), "--override-channels", "--channel", channel)
        run("micromamba", "create", "--yes", "--quiet", *places, *packages)
    else:
        venv.install("py-rattler==0.30.0")
        run(venv.python, "cmake/conda_install.py", channel, ",".join(packages), folder, cache, "--dependencies")
    shutil.rmtree(cache, ignore_errors=True)
    receipt.write_text("\n".join(packages))


def _has_recent_cmake() -> bool:
    found = shutil.which("cmake") and re.search(r"(\d+)\.(\d+)", output_of("cmake", "--version"))
    return bool(found and (int(found[1]), int(found[2])) >= OLDEST_CMAKE)


class Build:
    """A Build is the build folder of one CMake preset."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.preset: str = arguments.preset
        self._settings: list[str] = arguments.settings
        self.folder = ROOT / "build" / self.preset
        self.command = self.folder / "bin/anyattn"

    @staticmethod
    def parser(description: str | None, preset: str = "release") -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--preset", default=preset, help=f"from CMakePresets.json (default: {preset})")
        parser.add_argument(
            "-D", dest="settings", action="append", default=[], metavar="NAME=VALUE", help="a CMake setting"
        )
        return parser

    def configure(self, venv: Venv, *settings: str) -> None:
        present = {"cmake==4.5.1": _has_recent_cmake(), "ninja==1.13.2": shutil.which("ninja")}
        if missing := [package for package, is_present in present.items() if not is_present]:
            venv.install(*missing)
        python = venv.python if venv.python.exists() else sys.executable
        every_setting = [f"Python_EXECUTABLE={python}", *settings, *self._settings]
        run("cmake", "--preset", self.preset, *(f"-D{setting}" for setting in every_setting))

    def compile(self, target: str = "all") -> None:
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(usable_cores())
        run("cmake", "--build", self.folder, "--parallel", jobs, "--target", target)

    def setting(self, name: str) -> str:
        """Reads a setting from CMake's cache."""
        found = re.search(rf"^{name}:\w+=(.*)$", (self.folder / "CMakeCache.txt").read_text(), re.MULTILINE)
        return found[1] if found else ""

    def may_download(self) -> bool:
        return self.setting("ANYATTN_DOWNLOADS").upper() in ("ON", "TRUE", "YES", "1")

    def backends(self) -> list[str]:
        listed: str = (self.folder / "backends.txt").read_text()
        return listed.split(", ")

    def devices(self) -> list[str]:
        return [device["name"] for device in json.loads(output_of(self.command, "devices", "--json"))["devices"]]

    def report_backends(self) -> None:
        print(f"Back ends built: {', '.join(self.backends())}", flush=True)
        run(self.command, "devices")
