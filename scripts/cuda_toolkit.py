"""Installs, from NVIDIA's wheels, the part of the CUDA toolkit with which releases are built."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tooling import run

PACKAGES = (
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-nvvm==13.0.88",
)


def install(folder: Path, python: Path) -> Path:
    """Lays the files out as NVIDIA's installer does, which is what CMake expects, and returns nvcc."""
    nvcc = folder / "bin/nvcc"
    if nvcc.exists():
        return nvcc
    with tempfile.TemporaryDirectory() as wheels:
        run(python, "-m", "pip", "install", "--quiet", "--no-deps", "--target", wheels, *PACKAGES)
        toolkit = Path(wheels, "nvidia/cu13")
        (licence,) = Path(wheels).glob("nvidia_cuda_runtime-*/**/License.txt")
        shutil.copy(licence, toolkit / "EULA.txt")
        (toolkit / "lib64").symlink_to("lib")
        (toolkit / "lib/libcudart.so").symlink_to("libcudart.so.13")
        shutil.move(toolkit, folder)
    return nvcc


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it must not exist yet")
    print(install(parser.parse_args().folder.absolute(), Path(sys.executable)))
