"""The build under test: the one whose command ANYATTN_CLI names, by default that of the `dev` preset."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND = Path(os.environ.get("ANYATTN_CLI", ROOT / "build/dev/bin/anyattn")).resolve()
BUILD = COMMAND.parents[1]
