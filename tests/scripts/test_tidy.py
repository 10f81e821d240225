import importlib
import json
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("clang-tidy"), reason="this machine has no clang-tidy")

CLEAN = '#include "shared.hpp"\nint first() { return shared::one(); }\n'
PRIVATE = "namespace { int two() { return 2; } }\n"


@pytest.fixture
def all_are_tidy(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    tidy = importlib.import_module("tidy")
    folder = tmp_path / "José's code"
    folder.mkdir()
    checks = "-*,misc-unused-using-decls,readability-duplicate-include"
    (folder / ".clang-tidy").write_text(json.dumps({"Checks": checks, "WarningsAsErrors": "*"}))
    (folder / "shared.hpp").write_text("#pragma once\nnamespace shared { int one(); int unused(); }\n")

    def check(*texts):
        sources = [folder / f"{index}.cpp" for index in range(len(texts))]
        for source, text in zip(sources, texts, strict=True):
            source.write_text(text)
        return tidy.all_are_tidy(dict.fromkeys(sources, ("-std=c++20",)))

    return check


def test_clean_sources_pass_as_one(all_are_tidy, capsys):
    assert all_are_tidy(CLEAN, CLEAN.replace("first", "second"))
    assert capsys.readouterr().out == ""


def test_a_clash_of_private_names_is_no_fault(all_are_tidy, capsys):
    assert all_are_tidy(PRIVATE, PRIVATE)
    assert "one by one" in capsys.readouterr().out


@pytest.mark.parametrize("line", ["using shared::unused;", '#include "shared.hpp"', "no C++"])
def test_a_fault_in_a_later_source_is_reported_there(all_are_tidy, capsys, line):
    assert not all_are_tidy(CLEAN, f'#include "shared.hpp"\n{line}\n')
    assert "1.cpp:2:" in capsys.readouterr().out


def test_no_sources_is_a_failure(all_are_tidy):
    assert not all_are_tidy()
