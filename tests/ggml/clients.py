"""Runs the programs that scripts/ggml_clients.py installs, with or without the plug-in."""

import os
import re
import subprocess

import pytest

import anyattn
from built import ROOT

PLUGIN = anyattn.ggml_backend_path()


def folder_of(client):
    folder = ROOT / "build" / client
    if not (folder / ".complete").exists():
        pytest.skip(f"{client} is not installed; scripts/ggml_clients.py does that")
    return folder


def run(*command, plugin, **variables):
    """The clients bring their own libraries, are to find no Vulkan device, and must not spin on a busy machine."""
    hidden = ("LD_LIBRARY_PATH", "GGML_", "LLAMA_", "OMP_", "VK_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    environment |= {"GGML_DISABLE_VULKAN": "1", "OMP_WAIT_POLICY": "passive"} | variables
    environment |= {"GGML_BACKEND_PATH": PLUGIN} if plugin else {}
    done = subprocess.run(
        list(map(str, command)),
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def nodes_computed(done):
    """Counts the nodes that the plug-in says it computed on ggml's threads."""
    return sum(map(int, re.findall(r"anyattn: computed (\d+) attention nodes on ggml's OpenMP threads", done.stderr)))
