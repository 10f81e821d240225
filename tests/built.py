"""Locates the build under test from the command that ANYATTN_CLI names. The default is the `dev` preset's build."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND = Path(os.environ.get("ANYATTN_CLI", ROOT / "build/dev/bin/anyattn")).resolve()
BUILD = COMMAND.parents[1]
