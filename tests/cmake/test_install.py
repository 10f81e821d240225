"""Installs the build that ANYATTN_CLI belongs to, moves the result, and uses it from there."""

import re
import shlex
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from built import BUILD, ROOT

CONSUMER = Path(__file__).parent / "consumer"


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_command_finds_the_library_beside_it(prefix):
    assert "kernels" in run(prefix / "bin/anyattn", "devices")
    if shutil.which("ldd"):
        assert str(BUILD) not in run("ldd", prefix / "bin/anyattn")


@pytest.mark.skipif(sys.platform != "linux", reason="runs ldd")
def test_ggmls_plugin_finds_the_library_beside_it(prefix):
    for folder in (prefix, BUILD / "python/anyattn"):
        (plugin,) = folder.rglob("libggml-anyattn.so")
        assert f"libanyattn.so.0 => {plugin.parent}/libanyattn.so.0" in run("ldd", plugin)


def test_a_wheel_of_every_back_end_is_under_40_mb():
    files = [path for path in (BUILD / "python/anyattn").rglob("*") if path.is_file()]
    assert any(path.name.startswith("libanyattn.") for path in files)
    assert sum(len(zlib.compress(path.read_bytes(), 1)) for path in files) < 40e6


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")
def test_exactly_the_released_functions_are_exported(prefix):
    (library,) = prefix.rglob("libanyattn.so")
    exported = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    released = re.findall(r"\b(anyattn_\w+)\(", (ROOT / "tests/api/released_abi.c").read_text())
    assert sorted(exported) == sorted(released)


@pytest.mark.parametrize(
    ("language", "source", "printed"), [("C", "mean.c", "4.000"), ("CXX", ROOT / "examples/prefill.cpp", "match")]
)
def test_find_package(prefix, tmp_path, language, source, printed):
    settings = f"-DCMAKE_PREFIX_PATH={prefix}", f"-DLANGUAGE={language}", f"-DSOURCE={source}"
    run("cmake", "-G", "Ninja", "-S", CONSUMER, "-B", tmp_path, *settings)
    run("cmake", "--build", tmp_path)
    assert printed in run(tmp_path / "consumer")


@pytest.mark.slow
def test_add_subdirectory_from_a_c_project_without_a_build_type(tmp_path):
    settings = f"-DCHECKOUT={ROOT}", "-DLANGUAGE=C", "-DSOURCE=mean.c", "-DANYATTN_CUDA=OFF", "-DANYATTN_SHADERS=OFF"
    run("cmake", "-G", "Ninja", "-S", CONSUMER, "-B", tmp_path, *settings)
    commands = run("cmake", "--build", tmp_path, "--verbose").splitlines()
    assert ["-O3" in line for name in ("avx2.cpp", "mean.c") for line in commands if line.endswith(name)] == [
        True,
        False,
    ]
    assert run(tmp_path / "consumer") == "4.000\n"


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not installed")
def test_pkg_config(prefix, tmp_path):
    (description,) = prefix.rglob("anyattn.pc")
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", description))
    run("cc", CONSUMER / "mean.c", *flags, f"-Wl,-rpath,{description.parents[1]}", "-o", tmp_path / "mean")
    assert run(tmp_path / "mean") == "4.000\n"
