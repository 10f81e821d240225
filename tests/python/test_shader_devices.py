"""Tests host tensors on the back ends whose memory Python cannot see."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anyattn
from devices import require_device
from reference import assert_gradients, assert_out, exact, leaves, operands


@pytest.mark.parametrize("backend", ["vulkan", "webgpu", "metal"])
def test_autograd(backend):
    require_device(backend)
    inputs = leaves(*operands(dtype=torch.float16))
    out = anyattn.attention(*inputs, causal=True, device=backend)
    expected = exact(*inputs, causal=True)
    assert_out(out, expected)
    assert_gradients([out], [expected.out], inputs, torch.float16)


def test_training_follows_pytorchs_loss_on_vulkan(run_script, capsys):
    require_device("vulkan")
    assert run_script("examples/train.py", "--device", "vulkan", "--steps", 10) == 0
    first, last = map(float, re.findall(r"loss (\S+) with anyattn", capsys.readouterr().out))
    assert last < 0.8 * first


FORKING_SCRIPT = """
import os, signal, sys
import numpy as np
import anyattn

def attend(device):
    x = np.ones((1, 1, 2, 8), np.float32)
    try:
        return anyattn.attention(x, x, x, device=device).sum()
    except RuntimeError as error:
        return error

attend(sys.argv[1])
if os.fork() == 0:
    signal.alarm(120)
    print(*map(attend, [sys.argv[1], "vulkan", "webgpu", "best"]), sep="\\n")
else:
    print(os.wait()[1], attend(sys.argv[1]))
"""


@pytest.mark.parametrize("backend", ["vulkan", "webgpu"])
def test_a_forked_child_is_told_to_spawn_and_exits(backend):
    require_device(backend)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", FORKING_SCRIPT, backend]
    printed = subprocess.check_output(command, env=environment, text=True, timeout=900)
    *refusals, on_best, in_parent = printed.splitlines()
    assert ['start method "spawn"' in refusal for refusal in refusals] == [True] * 3
    assert (on_best, in_parent) == ("16.0", "0 16.0")


def test_without_wgpu_native_only_webgpu_is_unavailable(tmp_path):
    require_device("webgpu")
    without = shutil.ignore_patterns("*wgpu*")
    folder = shutil.copytree(Path(anyattn.__file__).parent / "bin", tmp_path / "bin", ignore=without)
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    listed = subprocess.run(
        [folder / "anyattn", "devices"], env=environment, check=True, capture_output=True, text=True
    )
    if "webgpu:0" in listed.stdout:
        pytest.skip("the system has its own wgpu-native")
    assert "cpu: " in listed.stdout
    assert "webgpu: unavailable: wgpu-native did not load: libanyattn_wgpu" in listed.stdout
