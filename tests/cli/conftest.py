import json
import subprocess

import ml_dtypes  # noqa: F401 (This teaches bfloat16 to NumPy, and so to safetensors.)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from built import COMMAND


class Cli:
    def __init__(self, folder):
        self.binary = COMMAND
        self.folder = folder

    def __call__(self, *arguments, status=0, **popen):
        done = subprocess.run(
            [COMMAND, *map(str, arguments)], cwd=self.folder, capture_output=True, text=True, check=False, **popen
        )
        assert done.returncode == status, done.stderr + done.stdout[:4000]
        return done

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)

    def refusal(self, *arguments):
        """Returns the message, having checked that the folder is as it was."""
        before = self.contents()
        message = self(*arguments, status=2).stderr
        assert self.contents() == before
        return message

    def contents(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}

    def save(self, tensors, name="in.safetensors"):
        save_file(tensors, self.folder / name)
        return name

    def results(self, *arguments):
        self("run", *arguments, "-o", "out.safetensors")
        return load_file(self.folder / "out.safetensors")


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def qkv():
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 4, 9, 8), "k": (2, 2, 13, 8), "v": (2, 2, 13, 8)}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
