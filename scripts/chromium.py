"""Unpacks the distribution's Chromium into the build folder for the JavaScript tests. It needs no root."""

import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from tooling import ROOT, run

FOLDER = ROOT / "build/chromium"
LAUNCHER = FOLDER / "launch"


def download(cache: Path) -> list[Path]:
    """Downloads Chromium's package and its missing dependencies. The list is empty if apt does not offer it."""
    cache.chmod(0o755)  # When root starts apt, it downloads as a separate user, who needs access.
    for folder in ("lists/partial", "archives/partial"):
        (cache / folder).mkdir(parents=True)
    apt = ["apt-get", "-qq", f"-oDir::State::Lists={cache}/lists", f"-oDir::Cache={cache}", "-oDebug::NoLocking=1"]
    subprocess.run([*apt, "update"], check=False)  # One broken source makes this fail, so the status is ignored.
    found = subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", "chromium"], check=False)
    return sorted(cache.glob("archives/*.deb")) if found.returncode == 0 else []


def unpack(packages: list[Path]) -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    for package in packages:
        run("dpkg-deb", "--extract", package, FOLDER)
    program = FOLDER / "usr/lib/chromium/chromium"
    if not program.exists():  # Ubuntu's package only installs a snap.
        return
    libraries = FOLDER / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
    # A launcher keeps these libraries from the other tests, and lavapipe's from Chromium.
    command = ["env", f"LD_LIBRARY_PATH={libraries}:{libraries}/pulseaudio", str(program)]
    LAUNCHER.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    LAUNCHER.chmod(0o755)


def install() -> None:
    if not LAUNCHER.exists() and shutil.which("apt-get"):
        with tempfile.TemporaryDirectory() as cache:
            unpack(download(Path(cache)))


def find_or_install() -> str:
    """Gives the program's path, or nothing if it is neither installed nor to be had from apt."""
    if found := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None):
        return found
    install()
    return str(LAUNCHER) if LAUNCHER.exists() else ""
