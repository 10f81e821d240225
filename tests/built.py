"""Locates the build under test from the command that ANYATTN_CLI names. The default is the `dev` preset's build."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND = Path(os.environ.get("ANYATTN_CLI", ROOT / "build/dev/bin/anyattn")).resolve()
BUILD = COMMAND.parents[1]
IS_WINDOWS = COMMAND.with_suffix(".exe").exists()  # COMMAND is then a script that runs that under Wine.


def absolute(path):
    """Spells an absolute path as the command does. Wine shows the root as drive Z."""
    return "Z:" + str(path).replace("/", "\\") if IS_WINDOWS else str(path)
