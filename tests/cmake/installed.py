"""Checks an installed package on each of its devices, and prints where it lies. It needs only NumPy."""

from pathlib import Path

import numpy as np

import anyattn

# Equal scores give the mean of the values.
v = np.arange(4, dtype=np.float16).reshape(1, 1, 4, 1)
for device in anyattn.devices():
    assert abs(anyattn.attention(0 * v, v, v, device=device) - 1.5).max() < 1e-5
assert Path(anyattn.get_include(), "anyattn/anyattn.h").is_file()
assert Path(anyattn.cmake_prefix_path(), "cmake/anyattnConfig.cmake").is_file()
print(anyattn.__file__)
