"""Fuzzes the readers of .npy, .npz and .safetensors files with libFuzzer, under ASan and UBSan.

It needs clang++ with its sanitizer runtimes, and the build that `scripts/test.py` leaves for the same preset.
What it finds goes to fuzz/ in the build folder.
"""

import json
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tooling import ROOT, Build, Venv, require, require_all, run, usable_cores

SOURCES = ["tests/fuzz/tensor_file.cpp", "cli/text.cpp", "cli/run/decode.cpp", "cli/run/names.cpp"]
SOURCES += [f"cli/files/{name}.cpp" for name in ("header", "npy", "npz", "safetensors", "stored_tensor", "zip_miniz")]
COMPILER = ["clang++", "-std=c++20", "-O1", "-g", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
FORMATS = ("npy", "npz", "safetensors")


def include_flags(build: Build) -> list[str]:
    """Returns the include flags with which CMake compiled the command."""
    entries = json.loads((build.folder / "compile_commands.json").read_text())
    words = next(shlex.split(entry["command"]) for entry in entries if entry["file"].endswith("cli/main.cpp"))
    system = [f"-isystem{words[at + 1]}" for at, word in enumerate(words) if word == "-isystem"]
    return system + [word for word in words if word.startswith("-I")]


def build_fuzzer(build: Build, program: Path) -> None:
    flags = include_flags(build)
    objects = {source: program.with_name(f"{Path(source).stem}.o") for source in SOURCES}
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(lambda source: run(*COMPILER, *flags, "-c", source, "-o", objects[source]), SOURCES))
    library = build.folder / "bin"
    libraries = [f"-L{library}", f"-Wl,-rpath,{library}", "-lanyattn", *library.glob("libminiz.*")]
    run(*COMPILER, *objects.values(), build.folder / "src/libanyattn_fmt.a", *libraries, "-o", program)


def main() -> None:
    parser = Build.parser(__doc__, preset="dev")
    parser.add_argument("--seconds", type=int, default=15, help="for each format (default: 15)")
    arguments = parser.parse_args()
    if not shutil.which("clang++"):
        sys.exit("clang++ is missing: on Debian, install clang and libclang-rt-dev")
    build = Build(arguments)
    folder = build.folder / "fuzz"
    program = folder / "tensor_file"
    require("write the seeds", lambda: run(Venv().python, ROOT / "tests/fuzz/seeds.py", folder))
    require("compile", lambda: build_fuzzer(build, program))
    limits = [f"-max_total_time={arguments.seconds}", "-max_len=4096", "-malloc_limit_mb=64", "-timeout=20"]
    reports = ["-verbosity=0", "-print_funcs=0", "-print_final_stats=1", f"-artifact_prefix={folder}/"]
    require_all({f"fuzz .{name}": partial(run, program, folder / name, *limits, *reports) for name in FORMATS})


if __name__ == "__main__":
    main()
