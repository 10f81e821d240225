"""Runs the linters. clang-tidy reads the build folder that `scripts/test.py` leaves for the preset dev."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import javascript
from includes import wrong_includes
from tooling import ROOT, Build, Venv, install_environment, project_files, require, require_all, run, usable_cores

NATIVE = (".c", ".h", ".cpp", ".hpp", ".cu", ".cuh")
ACTIONLINT = ROOT / "build/actionlint"


def includes_go_one_way() -> bool:
    faults = list(wrong_includes({path: (ROOT / path).read_text("utf-8") for path in project_files(*NATIVE, ".slang")}))
    for fault in faults:
        print(fault)
    return not faults


def is_tidy(source: Path, database: Path) -> bool:
    done = subprocess.run(
        ["clang-tidy", "--quiet", "-p", database, source], capture_output=True, text=True, check=False
    )
    if done.returncode:
        print(f"{done.stdout}{done.stderr}clang-tidy failed on {source}", flush=True)
    return not done.returncode


def sources_are_tidy(build: Build) -> bool:
    commands = build.folder / "compile_commands.json"
    if not commands.exists():
        sys.exit(f"{commands} is missing: run scripts/test.py --preset dev, and lint that preset")
    compiled = {Path(entry["file"]).resolve() for entry in json.loads(commands.read_text("utf-8"))}
    # compile_commands.json omits the sources that clang compiles for the Metal mock, so they have their own flags.
    metal_flags = build.folder / "tests/metal/compile_flags.txt"
    databases = {}
    for name in project_files(".cpp"):
        if ROOT / name in compiled:
            databases[ROOT / name] = build.folder
        elif "metal" in name and metal_flags.exists():
            databases[ROOT / name] = metal_flags.parent
        else:
            print(f"Not in this build, so not checked: {name}")
    with ThreadPoolExecutor(usable_cores()) as pool:
        verdicts = list(pool.map(is_tidy, databases, databases.values()))
    return bool(verdicts) and all(verdicts)


def main() -> None:
    parser = Build.parser(__doc__, preset="dev")
    parser.add_argument("--fix", action="store_true", help="reformat the files, and apply the safe fixes")
    parser.add_argument("--quick", action="store_true", help="leave out mypy, tsc and clang-tidy; this needs no build")
    arguments = parser.parse_args()
    purposes = ("lint",) if arguments.quick else ("lint", "test")  # mypy reads the types of what the sources import.
    venv = Venv()
    require("install the linters", lambda: venv.install_requirements(*purposes))
    require("install biome and TypeScript", lambda: javascript.install(venv))
    require("install actionlint", lambda: install_environment(venv, ACTIONLINT, ("actionlint=1.7.12",), "conda-forge"))
    fix = arguments.fix
    format_options = ["-i"] if fix else ["--dry-run", "--Werror"]
    quick = {
        "include direction": includes_go_one_way,
        "clang-format": lambda: run("clang-format", *format_options, *project_files(*NATIVE)),
        "ruff check": lambda: run("ruff", "check", "--fix" if fix else "--no-fix"),
        "ruff format": lambda: run("ruff", "format", *([] if fix else ["--check"])),
        "biome": lambda: javascript.run("biome", "check", "--error-on-warnings", *(["--write"] if fix else [])),
        "actionlint": lambda: run(ACTIONLINT / "bin/actionlint", "-shellcheck=", "-pyflakes="),
    }
    slow = {
        "mypy": lambda: run("mypy", "--strict"),
        "tsc": lambda: javascript.run("tsc", "--project", "web"),
        "clang-tidy": lambda: sources_are_tidy(Build(arguments)),
    }
    require_all(quick if arguments.quick else quick | slow)


if __name__ == "__main__":
    main()
