"""Locates the plug-in for ggml, a native library that the package carries."""

import sys
from pathlib import Path

from anyattn import _native


def ggml_backend_path() -> str:
    """Returns the value of GGML_BACKEND_PATH with which llama.cpp and whisper.cpp run their attention on anyattn."""
    if sys.platform == "win32":
        raise NotImplementedError("anyattn has no plug-in for ggml on Windows")
    return str(Path(_native.__file__).parent / "bin" / "libggml-anyattn.so")
