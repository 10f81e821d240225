"""Starts the `anyattn` command, a native program that the package carries."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

from anyattn import _native


def main() -> None:
    program = Path(_native.__file__).parent / "bin" / ("anyattn.exe" if sys.platform == "win32" else "anyattn")
    if not program.exists():
        sys.exit("anyattn: this package was built without the command (ANYATTN_CLI was off)")
    if sys.platform == "win32":
        # Windows cannot replace a process. Ctrl-C reaches both, and this one waits for the other's status.
        signal.signal(signal.SIGINT, lambda *_: None)
        status = subprocess.call([program, *sys.argv[1:]])
        sys.exit(ctypes.c_int32(status).value)  # Python takes only a signed one.
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, ["anyattn", *sys.argv[1:]])


if __name__ == "__main__":
    main()
