"""Tests the examples and links of README.md and docs/. A block fenced as `c++` or `py` needs a GPU and is left out."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from anyattn import _patch
from built import BUILD, COMMAND, ROOT

HERE = Path(__file__).parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/README.md")])
FENCED = re.compile(r"^```(\S*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def pages_with(language):
    """Returns a test parameter for each page that has code blocks in `language`. It holds the list of those blocks."""
    blocks = {page: [text for kind, text in FENCED.findall(page.read_text()) if kind == language] for page in PAGES}
    found = [pytest.param(texts, id=str(page.relative_to(ROOT))) for page, texts in blocks.items() if texts]
    assert found
    return found


@pytest.mark.parametrize("blocks", pages_with("python"))
def test_python(blocks, monkeypatch):
    lone_process = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (lone_process | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}).items():
        monkeypatch.setenv(name, value)
    try:
        exec("\n".join(blocks), {})
    finally:
        for handle in tuple(_patch._active):  # Other tests compare anyattn with PyTorch's own attention.
            handle.undo()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def build_and_run(compiler, source, folder):
    archives = [BUILD / "testkit/libanyattn_testkit.a", BUILD / "src/libanyattn_fmt.a"]
    libraries = [*archives, f"-L{COMMAND.parent}", f"-Wl,-rpath,{COMMAND.parent}"]
    command = [*compiler, f"-I{ROOT}/include", f"-I{ROOT}", f"-I{HERE}", "-", "-xnone", *libraries, "-lanyattn"]
    subprocess.run([*command, "-o", folder / "example"], input=source, text=True, check=True)
    subprocess.run([folder / "example"], check=True)


@pytest.mark.parametrize("blocks", pages_with("cpp"))
def test_cpp(blocks, tmp_path):
    sources = [block for block in blocks if " main(" in block]
    if fragments := [block for block in blocks if block not in sources]:
        includes = "".join(re.findall(r"^#include.*\n", "".join(fragments), re.MULTILINE))
        body = "".join("{\n" + re.sub(r"^#include.*", "", each, flags=re.MULTILINE) + "}\n" for each in fragments)
        sources.append(
            f'{includes}#include "context.hpp"\nvoid Context::run() {{{body}}}\nint main() {{ Context().run(); }}'
        )
    for source in sources:
        build_and_run(["c++", "-std=c++20", "-xc++"], source, tmp_path)


@pytest.mark.parametrize("blocks", pages_with("c"))
def test_c(blocks, tmp_path):
    for block in blocks:
        source = block if " main(" in block else f'#include "context.h"\nRUN {{\n{block}}}'
        build_and_run(["cc", "-std=c99", "-xc"], source, tmp_path)


def commands():
    text = "".join(text for page in PAGES for kind, text in FENCED.findall(page.read_text()) if kind == "sh")
    found = re.findall(r"^(?:\S+=\S+ )*(?:\S*/)?anyattn (.*?)\s*(?:[#>|].*)?$", text.replace("\\\n", ""), re.MULTILINE)
    assert found
    return sorted(set(found))


@pytest.mark.parametrize("line", commands())
def test_command(line, tmp_path):
    x = np.ones((1, 2, 4, 8), np.float32)
    save_file(dict.fromkeys("qkv", x), tmp_path / "layer.safetensors")
    for name, array in {"q": x, "k": x, "v": x, "padding": np.ones(4, bool)}.items():
        np.save(tmp_path / f"{name}.npy", array)
    # These take minutes, so they go only as far as opening the device, by which time they have checked their flags.
    is_long = line.startswith(("bench", "check"))
    arguments = shlex.split(line)
    if is_long or "--device" in arguments:
        arguments = [*shlex.split(re.sub(r"--device \S+", "", line)), "--device", "none" if is_long else "cpu"]
    done = subprocess.run([COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 or (is_long and 'there is no device "none"' in done.stderr), done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
