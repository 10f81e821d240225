"""Writes valid files for the fuzzer to start from, in a folder for each format. Usage: seeds.py FOLDER"""

import sys
import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

root = Path(sys.argv[1])
for name in ("npy", "npz", "safetensors"):
    (root / name).mkdir(parents=True, exist_ok=True)

values = np.arange(6).reshape(2, 3)
for number, dtype in enumerate(["<f2", ">f4", "<f8", ">i2", "<i8", "u1", "?"]):
    with (root / f"npy/{number}").open("wb") as file:
        np.lib.format.write_array(file, values.astype(dtype, "CF"[number % 2]), (1 + number % 3, 0))

tensors = {"q": values.astype(np.float16), "bias": values / 7, "mask": values > 2, "kv_lengths": values[0]}
tensors |= {"key_ranges": values[:, :2] - 1, "block_patterns": ~values.astype(np.uint32), "relative_bias": values / 3}
save_file(tensors, root / "safetensors/0", metadata={"format": "np"})
np.savez(root / "npz/stored", **tensors)
np.savez_compressed(root / "npz/long", k=np.zeros(70_000, np.float16))
zipfile.ZIP64_LIMIT = 10
np.savez_compressed(root / "npz/zip64", **tensors)
