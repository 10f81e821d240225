"""Makes flash-attn's modules and distributions appear to be installed, with anyattn behind them.

PyTorch is imported only with the first of those modules, since scripts set variables that it reads as it loads.
"""

import importlib.metadata
import importlib.util
import multiprocessing.spawn
import re
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from anyattn import _flash_detection

_VERSIONS = {"flash_attn": "2.8.3", "flash_attn_3": "3.0.0"}

_VERSION_3 = {"._version3": "flash_attn_|get_", "._version3_passes": "_flash_attn_"}

# Each distribution has these modules. Each module has those names of anyattn.flash_attn's modules that match a pattern.
_MODULES: dict[str, dict[str, dict[str, str]]] = {
    "flash_attn": {
        "flash_attn": {".": "flash_attn_"},
        "flash_attn.flash_attn_interface": {".": "flash_attn_", "._passes": ".*_flash_attn_", "._classes": "FlashAttn"},
        "flash_attn.bert_padding": {"._padding": "index_|pad_|unpad_", "._classes": "Index"},
        "flash_attn.layers": {},
        "flash_attn.layers.rotary": {"._rotary": "apply_|rotate_", "._rotary_layer": "Rotary", "._classes": "Apply"},
        "flash_attn.ops": {},
        "flash_attn.ops.triton": {},
        "flash_attn.ops.triton.rotary": {"._rotary": "apply_rotary$"},
    },
    "flash_attn_3": {
        "flash_attn_interface": _VERSION_3,
        "flash_attn_3": {},
        "flash_attn_3.flash_attn_interface": _VERSION_3,
    },
}


def _names(source: str, pattern: str) -> dict[str, Any]:
    module = importlib.import_module(source, "anyattn.flash_attn")
    return {name: value for name, value in vars(module).items() if re.match(pattern, name)}


def _top_level(distribution: str) -> list[str]:
    return [name for name in _MODULES[distribution] if "." not in name]


def _is_installed(name: str) -> bool:
    """A folder without __init__.py does not count. FlashAttention-4 makes one named flash_attn."""
    if (module := sys.modules.get(name)) is not None:
        spec = getattr(module, "__spec__", None)
        return spec is None or not _is_folder(spec)
    spec = importlib.util.find_spec(name)
    return spec is not None and not _is_folder(spec)


def _is_folder(spec: ModuleSpec) -> bool:
    return spec.origin is None and bool(spec.submodule_search_locations)


def _missing() -> list[str]:
    """Programs prefer FlashAttention-3, so a stand-in for it would draw them away from a real flash-attn 2."""
    if _is_installed("flash_attn"):
        return []
    return [name for name in _MODULES if not any(map(_is_installed, _top_level(name)))]


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {_VERSIONS[name]}\nSummary: anyattn's stand-in\n"
        self._texts = {"METADATA": metadata, "top_level.txt": "\n".join(_top_level(name))}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Inheritance:
    """Installs the stand-in when a spawned process unpickles it, which is before that imports the program."""

    def __reduce__(self) -> tuple[Any, ...]:
        path = [entry for entry in sys.path if isinstance(entry, str)]
        return exec, (f"import sys; sys.path[:] = {path!r}; import {__name__} as module; module.install()", {})


class _Finder:
    """Finds and loads the modules of the distributions that are missing, and finds their metadata."""

    def __init__(self) -> None:
        self.users: set[object] = set()
        self._packages = {name: _top_level(name) for name in _missing()}
        self._modules = {name: names for each in self._packages for name, names in _MODULES[each].items()}
        specs = {name: importlib.util.find_spec(name) for names in self._packages.values() for name in names}
        self._folders = {name: spec.submodule_search_locations or () for name, spec in specs.items() if spec}
        self._displaced: dict[str, ModuleType] = {}
        self._prepare_child = multiprocessing.spawn.get_preparation_data

    def _prepare_heir(self, name: str) -> dict[str, Any]:
        return self._prepare_child(name) | ({"anyattn": _Inheritance()} if self.users and self._packages else {})

    def enter(self) -> None:
        self._displaced = {name: sys.modules.pop(name) for name in self._modules if name in sys.modules}
        # At the end of the list it lets a real package win that comes onto the path later, but so would a folder.
        sys.meta_path.insert(0 if self._folders else len(sys.meta_path), self)
        vars(multiprocessing.spawn)["get_preparation_data"] = self._prepare_heir
        _flash_detection.refresh(self._packages, is_present=True)

    def leave(self) -> None:
        sys.meta_path.remove(self)
        for name in self._modules:
            if getattr(sys.modules.get(name), "__loader__", None) is self:
                del sys.modules[name]
        sys.modules.update(self._displaced)
        if multiprocessing.spawn.get_preparation_data == self._prepare_heir:
            vars(multiprocessing.spawn)["get_preparation_data"] = self._prepare_child
        _flash_detection.refresh(self._packages, is_present=False)

    def find_spec(self, name: str, _path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        spec = ModuleSpec(name, self, origin=__file__)  # type: ignore[arg-type]
        spec.has_location = True
        if any(other.startswith(f"{name}.") for other in self._modules):
            spec.submodule_search_locations = list(self._folders.get(name, ()))
        return spec

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names, prefix = vars(module), f"{module.__name__}."
        for name, child in list(sys.modules.items()):  # flash_attn.cute may have been imported already.
            if name.startswith(prefix) and name.count(".") == prefix.count("."):
                names[name.removeprefix(prefix)] = child
        for source, pattern in self._modules[module.__name__].items():
            names |= _names(source, pattern)
        if module.__name__ in _VERSIONS:
            names["__version__"] = _VERSIONS[module.__name__]
        if module.__name__ == "flash_attn":
            importlib.import_module("flash_attn.flash_attn_interface")
        elif module.__name__ == "flash_attn.bert_padding" and importlib.util.find_spec("einops"):
            names |= _names("einops", "(rearrange|repeat)$")  # Programs take them from here.

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        if context is not None and list(context.path) != sys.path:  # The caller asks what some folders hold.
            return []
        wanted = re.sub(r"[-_.]+", "_", getattr(context, "name", None) or "").lower()
        return [_Distribution(name) for name in self._packages if wanted in ("", name)]


_lock = threading.RLock()


def install() -> Callable[[], None]:
    """Stands in for flash-attn where it is absent, until every call's result has been called."""
    user = object()
    with _lock:
        finder = next((each for each in sys.meta_path if isinstance(each, _Finder)), None)
        if finder is None:
            finder = _Finder()
            finder.enter()
        finder.users.add(user)

    def undo() -> None:
        with _lock:
            if user in finder.users:
                finder.users.remove(user)
                if not finder.users:
                    finder.leave()

    return undo
