"""Importing it refuses a release of PyTorch that is too old."""

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 8):
    raise ImportError(f"anyattn needs PyTorch 2.8 or later, but {torch.__version__} is installed")
