import runpy
from pathlib import Path

import pytest

wrong_includes = runpy.run_path(Path(__file__).parents[2] / "scripts/includes.py")["wrong_includes"]
HEADERS = ["include/anyattn/a.h", "src/os/a.hpp", "src/rules/a.h", "src/core/a.hpp", "src/cpu/a.hpp", "testkit/a.hpp"]


@pytest.mark.parametrize(
    ("path", "included", "allowed"),
    [
        ("src/cuda/deep/x.cu", '"rules/a.h"', True),
        ("src/api/x.cpp", '"cpu/a.hpp"', True),
        ("cli/x.cpp", "<anyattn/a.h>", True),
        ("cli/x.cpp", "<vector>", True),
        ("src/cpu/x.cpp", '"os/a.hpp"', True),
        ("src/os/x.cpp", '"core/a.hpp"', False),
        ("src/cuda/x.cu", '"cpu/a.hpp"', False),
        ("src/core/x.cpp", '"../cpu/a.hpp"', False),
        ("src/rules/x.h", "<anyattn/a.h>", False),
        ("testkit/x.cpp", '"src/rules/a.h"', False),
        ("python/native/x.cpp", "<core/a.hpp>", False),
        ("examples/x.cpp", '"testkit/a.hpp"', False),
    ],
)
def test_direction(path, included, allowed):
    faults = list(wrong_includes(dict.fromkeys(HEADERS, "") | {path: f"// text\n#include {included}\n"}))
    assert len(faults) == (0 if allowed else 1)
