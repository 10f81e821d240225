"""Tests each way to pip install, into a new environment outside the checkout. Each builds HEAD, without CUDA."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
HERE = Path(__file__).parent


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "venv/bin"
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        (folder / "tmp").mkdir()
        self.variables |= {"TMPDIR": str(folder / "tmp"), "CMAKE_ARGS": "-DANYATTN_CUDA=OFF"}
        # With the build folder inside the source, the three builds have the same relative paths for ccache.
        if shutil.which("ccache"):
            self.variables |= {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "SKBUILD_BUILD_DIR": "build"}
            self.variables |= {"CCACHE_BASEDIR": str(folder), "CCACHE_NOHASHDIR": "1"}
        self.run(sys.executable, "-m", "venv", "venv")

    def run(self, *command):
        return subprocess.check_output(command, cwd=self.folder, env=self.variables, text=True)

    def pip(self, *arguments, setting=""):
        self.variables["CMAKE_ARGS"] = f"-DANYATTN_CUDA=OFF {setting}"
        self.run(self.bin / "pip", *arguments)

    def clone(self):
        self.run("git", "clone", "--quiet", ROOT, "source")
        return self.folder / "source"

    def expect_attention(self):
        """Checks that the installed package computes attention, and returns why any back end is unavailable."""
        shutil.rmtree(self.folder / "source", ignore_errors=True)
        assert self.run(self.bin / "python", HERE / "installed.py").startswith(str(self.folder / "venv"))
        self.run(self.bin / "anyattn", "check", "--device", "cpu", "--shape", "1,2,70,32", "--causal")
        unavailable = json.loads(self.run(self.bin / "anyattn", "devices", "--json"))["unavailable"]
        return {backend["backend"]: backend["reason"] for backend in unavailable}


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def assert_has_shaders(reasons):
    """Asserts that the shader back ends were built and packaged, so that only a driver may be missing."""
    for backend in ("vulkan", "webgpu"):
        assert "this build has no" not in reasons.get(backend, "")
        assert "wgpu-native did not load" not in reasons.get(backend, "")


def test_wheel(environment):
    environment.pip("wheel", "--no-deps", environment.clone())
    (wheel,) = environment.folder.glob("*.whl")
    assert "-cp310-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if bytes(environment.folder) in archive.read(name)] == []
        assert "anyattn/bin/libggml-anyattn.so" in archive.namelist()
        assert [name for name in archive.namelist() if "libanyattn.so" in name] == ["anyattn/bin/libanyattn.so.0"]
        for package in ("cli11", "dlpack", "fmt", "libhwy", "miniz", "nanobind", "nlohmann_json", "wgpu-native"):
            assert any(f"anyattn-licenses/{package}/" in name for name in archive.namelist()), package
    environment.pip("install", wheel)
    assert_has_shaders(environment.expect_attention())
    prefix = environment.run(environment.bin / "python", "-c", "import anyattn; print(anyattn.cmake_prefix_path())")
    settings = f"-DCMAKE_PREFIX_PATH={prefix.strip()}", "-DLANGUAGE=C", "-DSOURCE=mean.c"
    environment.run("cmake", "-G", "Ninja", "-S", HERE / "consumer", "-B", "consumer", *settings)
    environment.run("cmake", "--build", "consumer")
    assert environment.run(environment.folder / "consumer/consumer") == "4.000\n"


def test_sdist_without_a_conda_client(environment):
    source = environment.clone()
    make = "from scikit_build_core.build import build_sdist; import os; os.chdir('source'); build_sdist('dist')"
    environment.run(sys.executable, "-c", make)
    (sdist,) = source.glob("dist/*.tar.gz")
    environment.pip("install", sdist, setting="-DANYATTN_MICROMAMBA=OFF")
    assert_has_shaders(environment.expect_attention())


def test_git_url_without_shaders(environment):
    environment.pip("install", f"git+{ROOT.as_uri()}", setting="-DANYATTN_SHADERS=OFF")
    assert "this build has no" in environment.expect_attention()["vulkan"]
