"""Checks an installed package on each of its devices, and prints where it lies. It needs only NumPy.

With --release it also checks that no back end or licence was left out.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import anyattn

# Equal scores give the mean of the values.
v = np.arange(4, dtype=np.float16).reshape(1, 1, 4, 1)
for device in anyattn.devices():
    assert abs(anyattn.attention(0 * v, v, v, device=device) - 1.5).max() < 1e-5
assert Path(anyattn.get_include(), "anyattn/anyattn.h").is_file()
assert Path(anyattn.cmake_prefix_path(), "cmake/anyattnConfig.cmake").is_file()
if "--release" in sys.argv:
    expected = {"linux": {"cuda", "vulkan", "webgpu"}, "darwin": {"metal", "vulkan", "webgpu"}, "win32": {"vulkan"}}
    listing = json.loads(subprocess.check_output([sys.executable, "-m", "anyattn", "devices", "--json"]))
    absent = {each["backend"] for each in listing["unavailable"] if "this build has no" in each["reason"]}
    assert not absent & expected[sys.platform], absent
    licences = {each.name for each in Path(anyattn.cmake_prefix_path(), "bin/anyattn-licenses").iterdir()}
    assert licences >= {"cli11", "dlpack", "fmt", "libhwy", "nanobind", "nlohmann_json", "xla"}, licences
    assert "cuda-runtime" in licences or sys.platform != "linux"
assert hasattr(anyattn._native, "xla_handler")
print(anyattn.__file__)
