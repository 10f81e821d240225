"""Runs an unchanged Python script under anyattn.patch()."""

import argparse
import builtins
import importlib.util
import multiprocessing.spawn
import os
import pkgutil
import runpy
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import anyattn
from anyattn import _flash_stand_in


class _PatchWithPyTorch:
    """Patches once the script has imported PyTorch, since scripts set variables that PyTorch reads as it loads."""

    def __init__(self, mps: bool) -> None:
        self._mps = mps
        self._is_searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            sys.meta_path.remove(self)
            anyattn.patch(mps=self._mps)

        loader.exec_module = execute_and_patch
        return spec


class _Inheritance:
    """A process that multiprocessing spawns unpickles this before it imports the script."""

    def __init__(self, flash_attn: bool, mps: bool) -> None:
        self._flags = flash_attn, mps

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrange, self._flags


def _arrange(flash_attn: bool, mps: bool) -> None:
    prepare = multiprocessing.spawn.get_preparation_data
    heritage = {"anyattn.launch": _Inheritance(flash_attn, mps)}
    vars(multiprocessing.spawn)["get_preparation_data"] = lambda name: prepare(name) | heritage
    if flash_attn:
        _flash_stand_in.install()
    if "torch" in sys.modules:
        anyattn.patch(mps=mps)
    else:
        sys.meta_path.insert(0, _PatchWithPyTorch(mps))


def _run(script: Path) -> None:
    """Runs it as Python would. It stays `__main__` to the end, for the threads and exit handlers that outlive it."""
    path = str(script.absolute())
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = str(script.resolve().parent)
    if pkgutil.get_importer(path) is not None or script.suffix == ".pyc":
        runpy.run_path(path, run_name="__main__")  # It is a folder, an archive or bytecode.
        return
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=SourceFileLoader("__main__", path), __builtins__=builtins)
    exec(compile(script.read_bytes(), path, "exec", dont_inherit=True), vars(module))


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m anyattn.launch", "%(prog)s [--flash-attn] [--mps] SCRIPT [ARGS]", __doc__, allow_abbrev=False
    )
    parser.add_argument("--flash-attn", action="store_true", help="also stand in for flash-attn, if it is absent")
    parser.add_argument("--mps", action="store_true", help="also take the calls on Apple's GPUs")
    parser.add_argument("script", metavar="SCRIPT", help="all that follows it is the script's own")
    # argparse would drop a "--" from the script's arguments, so it never sees them.
    end = next((index for index, word in enumerate(sys.argv[1:], 1) if not word.startswith("-")), len(sys.argv))
    arguments = parser.parse_args(sys.argv[1 : end + 1])
    if not os.access(arguments.script, os.R_OK):
        parser.error(f"cannot read {arguments.script}")
    sys.argv = sys.argv[end:]
    _arrange(arguments.flash_attn, arguments.mps)
    _run(Path(arguments.script))


if __name__ == "__main__":
    # The script takes the name __main__, so this module must be found under its own.
    importlib.import_module("anyattn.launch").main()
