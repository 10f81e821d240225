"""Installs conda-forge's llama.cpp and whisper.cpp, with which tests/ggml tests the plug-in."""

import platform
import sys

from tooling import ROOT, Build, Venv, install_environment, require

# Each brings its own ggml, so they cannot share a folder. Theirs are 0.12.0 and 0.9.5, whose layouts differ.
PACKAGES = {"llama.cpp": "llama.cpp=9222=cpu*", "whisper.cpp": "whisper.cpp=1.8.3"}
IS_OFFERED = (sys.platform, platform.machine()) == ("linux", "x86_64")


def install(venv: Venv, channel: str = "conda-forge") -> None:
    for name, package in PACKAGES.items():
        install_environment(venv, ROOT / "build" / name, (package,), channel)


def set_up(build: Build, venv: Venv) -> None:
    if IS_OFFERED and build.may_download():
        require("install llama.cpp and whisper.cpp", lambda: install(venv, build.setting("ANYATTN_CONDA_CHANNEL")))


if __name__ == "__main__":
    if not IS_OFFERED:
        sys.exit("This script needs Linux on x86-64")
    install(Venv())
