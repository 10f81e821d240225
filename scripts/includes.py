"""Checks that includes go one way: rules <- core <- back ends <- api, and os <- back ends.

Code outside the library, except the tests and the browser's driver, may include only its public headers.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping

# Each folder may include itself and the folders listed for it. Any other folder under src is a back end.
BACKEND = ("include", "src/os", "src/rules", "src/core")
ALLOWED = {
    "include": (),
    "src/os": (),
    "src/rules": (),
    "src/core": ("include", "src/rules"),
    "src/shader": (*BACKEND, "src/drivers"),
    "src/api": ("include", "src"),
    "cli": ("include", "testkit"),
    "web": ("include", "src", "testkit"),
    "tests": ("include", "src", "testkit", "cli"),
}
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)


def _visible_from(path: str) -> tuple[str, ...]:
    in_library = path.startswith("src/")
    layer = "/".join(path.split("/")[: 2 if in_library else 1])
    return tuple(f"{folder}/" for folder in (layer, *ALLOWED.get(layer, BACKEND if in_library else ("include",))))


def wrong_includes(sources: Mapping[str, str]) -> Iterator[str]:
    """Yields a message for each forbidden include. `sources` maps every source's path from the root to its text."""
    for path, text in sources.items():
        for name in INCLUDE.findall(text):
            folders = (posixpath.dirname(path), "", "src", "include")
            places = (posixpath.normpath(posixpath.join(folder, name)) for folder in folders)
            header = next((place for place in places if place in sources), None)
            if header and not header.startswith(_visible_from(path)):
                yield f"{path} must not include {header}"
