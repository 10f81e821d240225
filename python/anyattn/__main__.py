"""Starts the `anyattn` command, a native program that the package carries."""

import os
import signal
import sys
from pathlib import Path

from anyattn import _native


def main() -> None:
    program = Path(_native.__file__).parent / "bin" / "anyattn"
    if not program.exists():
        sys.exit("anyattn: this package was built without the command (ANYATTN_CLI was off)")
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, ["anyattn", *sys.argv[1:]])


if __name__ == "__main__":
    main()
