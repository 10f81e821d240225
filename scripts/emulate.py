"""Runs a sample of the conformance cases on emulated processors: x86-64 without AVX, and 64-bit Arm with NEON.

It needs an x86-64 Linux machine with Debian's qemu-user and g++-aarch64-linux-gnu.
"""

import shutil
import sys

from tooling import ROOT, Build, Venv, require, require_all, run, usable_cores

ARM = "aarch64-linux-gnu"
PROGRAM = "conformance_sample"


def cross_compile(settings: list[str]) -> str:
    folder = ROOT / "build/aarch64"
    every_setting = [
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        f"CMAKE_C_COMPILER={ARM}-gcc",
        f"CMAKE_CXX_COMPILER={ARM}-g++",
        *settings,
        "ANYATTN_TESTS=ON",
        "ANYATTN_CLI=OFF",
        "ANYATTN_CUDA=OFF",
    ]
    run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *(f"-D{setting}" for setting in every_setting))
    run("cmake", "--build", folder, "--parallel", str(usable_cores()), "--target", PROGRAM)
    return str(folder / "bin" / PROGRAM)


def main() -> None:
    parser = Build.parser(__doc__, preset="dev")
    parser.add_argument("--every", default="7", metavar="N", help="check every Nth small case (default: 7)")
    arguments = parser.parse_args()
    if missing := [tool for tool in ("qemu-x86_64", "qemu-aarch64", f"{ARM}-g++") if not shutil.which(tool)]:
        sys.exit(f"Missing {', '.join(missing)}: install qemu-user and g++-{ARM}")

    build = Build(arguments)
    require("configure", lambda: build.configure(Venv(), "ANYATTN_TESTS=ON"))
    require("compile", lambda: build.compile(PROGRAM))
    native = build.folder / "bin" / PROGRAM
    require_all(
        {
            "x86-64 without AVX": lambda: run("qemu-x86_64", "-cpu", "qemu64", native, arguments.every, "portable"),
            "Arm with NEON": lambda: run(
                "qemu-aarch64", "-L", f"/usr/{ARM}", cross_compile(arguments.settings), arguments.every, "neon"
            ),
        }
    )


if __name__ == "__main__":
    main()
