"""Installs Node, TypeScript and biome from conda-forge into the build folder, and runs them."""

import os
import subprocess
from pathlib import Path

from tooling import ROOT, Venv, install_environment

PACKAGES = ("nodejs=26", "typescript=5.9.3", "biome=2.4.10")
FOLDER = ROOT / "build/javascript"


def install(venv: Venv) -> None:
    install_environment(venv, FOLDER, PACKAGES, "conda-forge")


def run(program: str, *arguments: str | Path, **variables: str) -> None:
    """Runs one of the installed programs at the root, with more variables in its environment."""
    path = f"{FOLDER / 'bin'}{os.pathsep}{os.environ['PATH']}"
    ours = {"PATH": path, "CONDA_PREFIX": str(FOLDER), "npm_config_update_notifier": "false"}
    environment = os.environ | ours | variables
    subprocess.run([FOLDER / "bin" / program, *arguments], cwd=ROOT, env=environment, check=True)
