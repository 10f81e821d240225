"""Tests finding and fetching a made-up header-only dependency, with a local folder as the conda channel."""

import hashlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(anyattn CXX)
include("{Path(__file__).parents[2]}/cmake/dependencies.cmake")
anyattn_declare(sample sample=2.0 "SAMPLE_VERSION >= 2")
anyattn_require_headers(sample sample.h)
get_target_property(folder anyattn_dep::sample INTERFACE_INCLUDE_DIRECTORIES)
file(COPY_FILE ${{folder}}/sample.h ${{PROJECT_BINARY_DIR}}/chosen.h)
"""
FETCHED = "#define SAMPLE_VERSION 2\n"


def write_channel(folder):
    index = {"name": "sample", "version": "2.0", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    paths = {"paths_version": 1, "paths": [{"_path": "include/sample.h", "path_type": "hardlink", "size_in_bytes": 25}]}
    files = {"include/sample.h": FETCHED, "info/index.json": json.dumps(index), "info/paths.json": json.dumps(paths)}
    package = folder / "noarch/sample-2.0-0.tar.bz2"
    package.parent.mkdir(parents=True)
    with tarfile.open(package, "w:bz2") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    record = index | {"sha256": hashlib.sha256(package.read_bytes()).hexdigest(), "size": package.stat().st_size}
    (folder / "noarch/repodata.json").write_text(json.dumps({"packages": {package.name: record}}))


@pytest.fixture
def configure(tmp_path):
    """Gives a function that configures with version `installed` present, and returns the chosen header or the error."""
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "system/include").mkdir(parents=True)
    write_channel(tmp_path / "channel")

    def chosen_header(installed, *settings):
        (tmp_path / "system/include/sample.h").write_text(f"#define SAMPLE_VERSION {installed}\n")
        places = [f"-DCMAKE_PREFIX_PATH={tmp_path}/system", f"-DANYATTN_CONDA_CHANNEL={tmp_path.as_uri()}/channel"]
        command = ["cmake", "-G", "Ninja", "-B", "build", f"-DPython_EXECUTABLE={sys.executable}", *places, *settings]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.stderr if done.returncode else (tmp_path / "build/chosen.h").read_text()

    return chosen_header


def test_installed_version_comes_first(configure):
    assert configure(3) == "#define SAMPLE_VERSION 3\n"


def test_downloads_can_be_forbidden(configure):
    assert "sample=2.0 is missing and ANYATTN_DOWNLOADS is off" in configure(1, "-DANYATTN_DOWNLOADS=OFF")


@pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba is not installed")
def test_micromamba_replaces_an_old_version_once(configure):
    assert configure(1) == FETCHED
    assert configure(1, "-DANYATTN_DOWNLOADS=OFF") == FETCHED


def test_rattler_serves_without_micromamba(configure):
    assert configure(1, "-DANYATTN_MICROMAMBA=OFF") == FETCHED
