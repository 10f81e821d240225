"""Tells Windows where the library is. Elsewhere the native module itself names that folder."""

import os
import sys
from pathlib import Path

if sys.platform == "win32":
    # An editable install has its sources and its native files in different folders.
    for package in sys.modules["anyattn"].__path__:
        if (folder := Path(package, "bin").absolute()).is_dir():
            os.add_dll_directory(str(folder))
