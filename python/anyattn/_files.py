"""Locates the native files that the package carries for other programs."""

import sys
from pathlib import Path

from anyattn import _native

_FOLDER = Path(_native.__file__).parent


def ggml_backend_path() -> str:
    """Returns the value of GGML_BACKEND_PATH with which llama.cpp and whisper.cpp run their attention on anyattn."""
    if sys.platform == "win32":
        raise NotImplementedError("anyattn has no plug-in for ggml on Windows")
    return str(_FOLDER / "bin" / "libggml-anyattn.so")


def get_include() -> str:
    """Returns the folder of the C and C++ headers, for a compiler's -I."""
    return str(_FOLDER / "include")


def cmake_prefix_path() -> str:
    """Returns the entry of CMAKE_PREFIX_PATH with which `find_package(anyattn)` finds the package's own library."""
    return str(_FOLDER)
