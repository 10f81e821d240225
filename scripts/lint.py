"""Runs the linters. clang-tidy reads the build folder that `scripts/test.py` leaves for the same preset."""

import sys

import tidy
from includes import wrong_includes
from workshop import ROOT, Build, Venv, project_files, require, require_all, run

NATIVE = (".c", ".h", ".cpp", ".hpp", ".cu", ".cuh")


def includes_go_one_way() -> bool:
    faults = list(wrong_includes({path: (ROOT / path).read_text("utf-8") for path in project_files(*NATIVE, ".slang")}))
    for fault in faults:
        print(fault)
    return not faults


def sources_are_tidy(build: Build) -> bool:
    database = build.folder / "compile_commands.json"
    if not database.exists():
        sys.exit(f"{database} is missing: run scripts/test.py --preset {build.preset} first")
    sources = [ROOT / path for path in project_files(".cpp")]
    flags_of = tidy.flags_in(database)
    if (by_clang := build.folder / "tests/metal/compile_flags.txt").exists():  # CMake's list lacks these
        flags = tuple(by_clang.read_text("utf-8").splitlines())
        flags_of = {source: flags for source in sources if "metal" in str(source.relative_to(ROOT))} | flags_of
    if left_out := [str(source.relative_to(ROOT)) for source in sources if source not in flags_of]:
        print(f"Not in this build, so not checked: {', '.join(left_out)}")
    return tidy.all_are_tidy({source: flags_of[source] for source in sources if source in flags_of})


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
            "clang-tidy": lambda: sources_are_tidy(build),
        }
    )


if __name__ == "__main__":
    main()
