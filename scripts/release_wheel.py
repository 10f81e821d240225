"""Builds the wheel for Linux on x86-64 as it is released, without a container, and leaves it in dist/."""

import argparse
import os
import shutil
import zipfile
from pathlib import Path

import cuda_toolkit
from tooling import ROOT, Venv, install_environment, require, run

FOLDER = ROOT / "build/wheel"
PLATFORM = "manylinux_2_28_x86_64"
MOST_BYTES = 60_000_000


def compile_wheel(venv: Venv, settings: list[str]) -> None:
    # conda-forge's compiler links against an old glibc, but its own libstdc++ is too new to expect of users.
    compiler = FOLDER / "compiler"
    install_environment(venv, compiler, ("gxx_impl_linux-64=13", "sysroot_linux-64=2.28"), "conda-forge")
    # It would also write its own folder into the search path of every library.
    (specs,) = compiler.glob("lib/gcc/*/*/specs")
    specs.write_text(specs.read_text().replace(f"-rpath {compiler}/lib", ""))
    os.environ |= {
        "CC": str(compiler / "bin/x86_64-conda-linux-gnu-gcc"),
        "CXX": str(compiler / "bin/x86_64-conda-linux-gnu-g++"),
        "CUDAHOSTCXX": str(compiler / "bin/x86_64-conda-linux-gnu-g++"),
        "CUDACXX": str(cuda_toolkit.install(FOLDER / "cuda", venv.python)),
        "LDFLAGS": "-static-libstdc++ -Wl,--exclude-libs,ALL",
    }
    defines = ["ANYATTN_CUDA=ON", "ANYATTN_CUDA_ARCHITECTURES=all", "ANYATTN_SHADERS=ON", *settings]
    options = [f"build-dir={FOLDER / 'cmake'}", *(f"cmake.define.{each}" for each in defines)]
    shutil.rmtree(FOLDER / "raw", ignore_errors=True)
    command = ["wheel", "--verbose", "--no-deps", "--no-build-isolation", "--wheel-dir", str(FOLDER / "raw")]
    run(venv.python, "-m", "pip", *command, *(f"--config-settings={each}" for each in options), ROOT)


def audit(venv: Venv) -> bool:
    (raw,) = FOLDER.glob("raw/*.whl")
    run(venv.python, "-m", "auditwheel", "repair", "--only-plat", "--plat", PLATFORM, "--wheel-dir", "dist", raw)
    wheel = Path(ROOT, "dist", raw.name.replace("linux_x86_64", PLATFORM))
    with zipfile.ZipFile(wheel) as archive:
        faults = [f"{name} names {ROOT}" for name in archive.namelist() if bytes(ROOT) in archive.read(name)]
        if not any("anyattn-licenses/cuda-runtime/" in name for name in archive.namelist()):
            faults.append("the CUDA runtime's licence is missing")
    print(*faults, f"{wheel} has {wheel.stat().st_size / 1e6:.1f} MB, and may have {MOST_BYTES / 1e6:.0f}", sep="\n")
    return not faults and wheel.stat().st_size < MOST_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-D", dest="settings", action="append", default=[], metavar="NAME=VALUE", help="a CMake setting"
    )
    settings, venv = parser.parse_args().settings, Venv()
    require("install the tools", lambda: venv.install_requirements("build", "wheel"))
    require("compile", lambda: compile_wheel(venv, settings))
    require("audit", lambda: audit(venv))


if __name__ == "__main__":
    main()
