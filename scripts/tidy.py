"""Runs clang-tidy, which would spend most of its time parsing the same headers again.

So the sources of a folder that share their flags are first checked as one text. If that fails, each is checked alone,
which tells a fault from a clash between two files' private names.
"""

import json
import re
import shlex
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workshop import usable_cores

Flags = tuple[str, ...]

_NOT_FOR_PARSING = re.compile(r' -Winvalid-pch .*cmake_pch\.hxx"?| -o \S+ -c .*$')
_BETWEEN_SOURCES = "\n#undef ANYATTN_NEXT_SOURCE\n"  # after any #undef, a repeated #include is no fault


def flags_in(database: Path) -> dict[Path, Flags]:
    """Of each source in a compile_commands.json."""
    return {
        Path(entry["file"]).resolve(): tuple(shlex.split(_NOT_FOR_PARSING.sub("", entry["command"]))[1:])
        for entry in json.loads(database.read_text("utf-8"))
    }


def _complaints(source: Path, flags: Flags, *options: str) -> str:
    command = ["clang-tidy", "--quiet", *options, str(source), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"{done.stdout}{done.stderr}clang-tidy failed on {source}" if done.returncode else ""


def _pass_as_one(sources: Sequence[Path], flags: Flags) -> bool:
    """The text takes the first source's place: some checks look at the main file alone, and its folder has settings."""
    with tempfile.TemporaryDirectory() as folder:
        text, overlay = Path(folder, "joined.cpp"), Path(folder, "overlay.json")
        text.write_text(_BETWEEN_SOURCES.join(source.read_text("utf-8") for source in sources), "utf-8")
        root = {"name": str(sources[0]), "type": "file", "external-contents": str(text)}
        overlay.write_text(json.dumps({"version": 0, "use-external-names": False, "roots": [root]}))
        return not _complaints(sources[0], flags, f"--vfsoverlay={overlay}")


def _group_is_tidy(sources: Sequence[Path], flags: Flags) -> bool:
    if len(sources) > 1:
        if _pass_as_one(sources, flags):
            return True
        print(f"Checking {len(sources)} sources in {sources[0].parent} one by one", flush=True)
    complaints = [found for source in sources if (found := _complaints(source, flags))]
    for complaint in complaints:
        print(complaint, flush=True)
    return not complaints


def all_are_tidy(flags_of: Mapping[Path, Flags]) -> bool:
    groups: dict[tuple[Path, Flags], list[Path]] = defaultdict(list)
    for source, flags in flags_of.items():
        groups[source.parent, flags].append(source)
    with ThreadPoolExecutor(usable_cores()) as pool:
        verdicts = list(pool.map(_group_is_tidy, groups.values(), (flags for _, flags in groups)))
    return bool(verdicts) and all(verdicts)
