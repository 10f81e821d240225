import importlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="this machine has no dpkg-deb")


@pytest.fixture
def chromium(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    module = importlib.import_module("chromium")
    monkeypatch.setattr(module, "FOLDER", tmp_path / "José's build")
    monkeypatch.setattr(module, "LAUNCHER", module.FOLDER / "launch")
    return module


def write_program(path, line):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def package_with(program, folder):
    tree = folder / "tree"
    write_program(tree / program, 'printf "%s\\n" "$LD_LIBRARY_PATH" "$@"')
    (tree / "DEBIAN").mkdir()
    (tree / "DEBIAN/control").write_text("Package: chromium\nVersion: 1\nArchitecture: all\n")
    subprocess.run(["dpkg-deb", "--nocheck", "--build", tree, folder / "chromium.deb"], check=True)
    return folder / "chromium.deb"


def test_the_launcher_passes_arguments_and_only_its_own_libraries(chromium, tmp_path, monkeypatch):
    chromium.unpack([package_with("usr/lib/chromium/chromium", tmp_path)])
    monkeypatch.setenv("LD_LIBRARY_PATH", "/another")
    libraries, *arguments = subprocess.check_output([chromium.LAUNCHER, "--rules=MAP * x"], text=True).splitlines()
    assert arguments == ["--rules=MAP * x"]
    assert all(Path(folder).is_relative_to(chromium.FOLDER) for folder in libraries.split(":"))


def test_a_package_without_the_browser_gives_no_launcher(chromium, tmp_path):
    chromium.unpack([package_with("usr/bin/chromium-browser", tmp_path)])
    assert not chromium.LAUNCHER.exists()


def test_a_failing_apt_gives_no_launcher(chromium, tmp_path, monkeypatch):
    write_program(tmp_path / "bin/apt-get", "exit 100")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    chromium.install()
    assert not chromium.LAUNCHER.exists()
