"""Runs the linters. clang-tidy reads the build folder that `scripts/test.py` leaves for the same preset."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from includes import wrong_includes
from workshop import ROOT, Build, Venv, project_files, require, require_all, run, usable_cores

NATIVE = (".c", ".h", ".cpp", ".hpp", ".cu", ".cuh")
PRECOMPILED_HEADER = re.compile(r' -Winvalid-pch .*cmake_pch\.hxx"?')


def includes_go_one_way() -> bool:
    faults = list(wrong_includes({path: (ROOT / path).read_text("utf-8") for path in project_files(*NATIVE, ".slang")}))
    for fault in faults:
        print(fault)
    return not faults


def is_tidy(path: str, flags_folder: Path) -> bool:
    command = ["clang-tidy", "--quiet", "-p", str(flags_folder), path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def commands_without_precompiled_headers(build: Build) -> Path:
    database = build.folder / "compile_commands.json"
    if not database.exists():
        sys.exit(f"{database} is missing: run scripts/test.py --preset {build.preset} first")
    entries = json.loads(database.read_text())
    for entry in entries:
        entry["command"] = PRECOMPILED_HEADER.sub("", entry["command"])
    copy: Path = build.folder / "lint" / database.name
    copy.parent.mkdir(exist_ok=True)
    copy.write_text(json.dumps(entries))
    return copy


def all_are_tidy(build: Build) -> bool:
    database = commands_without_precompiled_headers(build)
    compiled = {Path(entry["file"]).resolve() for entry in json.loads(database.read_text())}
    sources = project_files(".cpp")
    folders = {path: database.parent for path in sources if ROOT / path in compiled}
    if (by_clang := build.folder / "tests/metal/compile_flags.txt").exists():  # CMake's list lacks these
        folders |= {path: by_clang.parent for path in sources if "metal" in path and path not in folders}
    if left_out := [path for path in sources if path not in folders]:
        print(f"Not in this build, so not checked: {', '.join(left_out)}")
    with ThreadPoolExecutor(usable_cores()) as pool:
        verdicts = list(pool.map(is_tidy, folders, folders.values()))
    return bool(verdicts) and all(verdicts)


def main() -> None:
    build = Build(Build.parser(__doc__, preset="dev").parse_args())
    require("install the linters", lambda: Venv().install_requirements("lint"))
    require_all(
        {
            "include direction": includes_go_one_way,
            "clang-format": lambda: run("clang-format", "--dry-run", "--Werror", *project_files(*NATIVE)),
            "ruff format": lambda: run("ruff", "format", "--check"),
            "ruff check": lambda: run("ruff", "check"),
            "mypy": lambda: run("mypy", "--strict"),
            "clang-tidy": lambda: all_are_tidy(build),
        }
    )


if __name__ == "__main__":
    main()
