"""Checks for which GPUs the CUDA back end is built, with a stand-in for nvidia-smi."""

import os
import shutil
import subprocess

import pytest

from built import ROOT

PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(probe CXX)
include({ROOT}/src/cuda/toolkit.cmake)
message("chosen: [${{architectures}}]")
"""


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    folder = tmp_path_factory.mktemp("architectures")
    (folder / "CMakeLists.txt").write_text(PROJECT)

    def run(listed, mode="AUTO", given=""):
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listed}'\n")
        (folder / "nvidia-smi").chmod(0o755)
        settings = (f"-DANYATTN_CUDA={mode}", f"-DANYATTN_CUDA_ARCHITECTURES={given}")
        command = ("cmake", "-G", "Ninja", "-S", folder, "-B", folder / "build", *settings)
        variables = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=False).stderr

    return run


def test_only_the_gpus_that_are_present_are_built_for(configure):
    assert "chosen: [86;120]" in configure(r"8.6\n6.1\n12.0\n8.6\n")


@pytest.mark.parametrize("listed", ["", r"7.0\n", r"Driver/library version mismatch\nNVML library version: 580.9\n"])
def test_without_a_gpu_cuda_is_left_out(configure, listed):
    assert "chosen: []" in configure(listed)


def test_another_machines_gpus_may_be_asked_for(configure):
    assert "chosen: [89]" in configure(r"9.0\n", given="89")
    assert "chosen: [75-real;80-real;87-real;89-real;90-real;100;120-real]" in configure("", mode="ON")
    assert "has 8.6, which is not a compute capability" in configure("", given="8.6")
