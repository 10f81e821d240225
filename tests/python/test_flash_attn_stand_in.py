"""Checks what comes and goes with the stand-in for flash-attn."""

import importlib.metadata
import importlib.util
import multiprocessing.spawn
import pkgutil
import subprocess
import sys
from importlib import import_module

import pytest
import torch

import anyattn.flash_attn
from reference import assert_near

pytest_plugins = ["flash_fixtures"]
pytestmark = pytest.mark.usefixtures("absent")

PASSES = [
    f"{wrapped}_flash_attn_{form}{direction}"
    for wrapped in ("", "_wrapped")
    for form in ("", "varlen_")
    for direction in ("forward", "backward")
]
THIRD = "flash_attn_func flash_attn_varlen_func flash_attn_qkvpacked_func flash_attn_with_kvcache flash_attn_combine"
THIRD += " get_scheduler_metadata _flash_attn_forward _flash_attn_backward"
NAMES = {
    "flash_attn": " ".join(anyattn.flash_attn.__all__),
    "flash_attn.flash_attn_interface": " ".join(anyattn.flash_attn.__all__ + PASSES),
    "flash_attn.bert_padding": "index_first_axis index_put_first_axis index_first_axis_residual pad_input unpad_input",
    "flash_attn.layers.rotary": "RotaryEmbedding apply_rotary_emb apply_rotary_emb_func apply_rotary_emb_qkv_",
    "flash_attn.ops.triton.rotary": "apply_rotary",
    "flash_attn_interface": THIRD,
    "flash_attn_3.flash_attn_interface": THIRD,
}


def flash_modules():
    return {name: module for name, module in sys.modules.items() if name.startswith("flash_attn")}


def is_there():
    return importlib.util.find_spec("flash_attn_interface") is not None


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Gives a function that puts a module on the path. What the test imports from there is forgotten afterwards."""

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    for name in flash_modules():
        monkeypatch.delitem(sys.modules, name)
    yield write
    for name in flash_modules():
        del sys.modules[name]


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("module", NAMES)
def test_the_modules_have_flash_attns_names(module):
    for name in NAMES[module].split():
        assert getattr(import_module(module), name).__module__.startswith("anyattn.flash_attn.")


@pytest.mark.usefixtures("stand_in")
def test_what_it_lacks_is_not_found():
    assert import_module("flash_attn").flash_attn_interface.flash_attn_func is anyattn.flash_attn.flash_attn_func
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.ops\.fused_dense"):
        import_module("flash_attn.ops.fused_dense")


@pytest.mark.usefixtures("stand_in")
def test_versions_and_metadata(tmp_path):
    version = importlib.metadata.version
    assert import_module("flash_attn").__version__ == version("flash-attn") == version("Flash_Attn") == "2.8.3"
    assert import_module("flash_attn_3").__version__ == version("flash-attn-3") == "3.0.0"
    owners = importlib.metadata.packages_distributions()
    assert "flash_attn" in owners["flash_attn"]
    assert owners["flash_attn_interface"] == ["flash_attn_3"]
    assert not list(importlib.metadata.distributions(path=[str(tmp_path)]))
    assert "numpy" in {module.name for module in pkgutil.iter_modules()}
    assert importlib.metadata.entry_points(group="console_scripts", name="pytest")


def test_undo_restores_the_imports_and_keeps_what_was_imported_working():
    finders, modules, prepare = list(sys.meta_path), flash_modules(), multiprocessing.spawn.get_preparation_data
    with anyattn.patch(flash_attn=True):
        imported = {name: import_module(name) for name in NAMES}
    assert (sys.meta_path, flash_modules(), multiprocessing.spawn.get_preparation_data) == (finders, modules, prepare)
    assert not is_there()
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash_attn")
    x = torch.ones(1, 2, 1, 8)
    assert_near(imported["flash_attn"].flash_attn_func(x, x, x), x)


def test_it_stays_until_every_patch_is_undone():
    first, second = anyattn.patch(flash_attn=True), anyattn.patch(flash_attn=True)
    first.undo()
    first.undo()
    assert is_there()
    second.undo()
    assert not is_there()


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_new_process_has_it_too(method):
    child = multiprocessing.get_context(method).Process(target=import_module, args=["flash_attn.bert_padding"])
    child.start()
    child.join()
    assert child.exitcode == 0


LAUNCHED = """
import importlib.metadata, multiprocessing, os, sys
print(importlib.metadata.version("flash-attn"), "torch" in sys.modules, flush=True)
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
from flash_attn import flash_attn_func
import anyattn, flash_attn_interface, torch

def work():
    x = torch.ones(1, 4, 1, 8)
    outs = flash_attn_func(x, x, x), flash_attn_interface.flash_attn_func(x, x, x, num_splits=4)
    total = sum(outs) + torch.nn.functional.scaled_dot_product_attention(x, x, x)
    print(total.sum().item(), anyattn._native.forward_passes(), torch.get_num_threads(), flush=True)

if __name__ == "__main__":
    work()
    if sys.argv[1] == "2":
        multiprocessing.get_context("spawn").Process(target=work).start()
"""


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_launched_script_has_it_before_pytorch_is_imported(tmp_path, processes):
    (tmp_path / "script.py").write_text(LAUNCHED)
    command = [sys.executable, "-m", "anyattn.launch", "--flash-attn", tmp_path / "script.py", str(processes)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout == "2.8.3 False\n96.0 3 1\n" * processes, done.stderr


def test_a_real_flash_attn_is_left_alone(site):
    site("flash_attn/__init__.py", "__version__ = 'real'")
    with anyattn.patch(flash_attn=True):
        real = import_module("flash_attn")
        assert real.__version__ == "real"
        assert importlib.util.find_spec("flash_attn.bert_padding") is None
        assert not is_there()
        assert not list(importlib.metadata.distributions(name="flash_attn"))
    assert sys.modules["flash_attn"] is real


def test_a_real_version_3_is_left_alone(site):
    site("flash_attn_interface.py", "flash_attn_func = 'real'")
    with anyattn.patch(flash_attn=True):
        assert import_module("flash_attn_interface").flash_attn_func == "real"
        assert importlib.util.find_spec("flash_attn_3") is None
        assert import_module("flash_attn").flash_attn_func is anyattn.flash_attn.flash_attn_func


@pytest.mark.parametrize("is_imported", [False, True])
def test_it_shares_its_package_with_version_4(site, is_imported):
    site("flash_attn/cute/__init__.py", "flash_attn_func = 'real'")
    if is_imported:
        import_module("flash_attn.cute")
    before = sys.modules.get("flash_attn")
    with anyattn.patch(flash_attn=True):
        assert import_module("flash_attn.cute").flash_attn_func == "real"
        assert import_module("flash_attn").cute.flash_attn_func == "real"
        assert import_module("flash_attn").flash_attn_func is anyattn.flash_attn.flash_attn_func
    assert sys.modules.get("flash_attn") is before


@pytest.mark.usefixtures("stand_in")
def test_bert_padding_passes_on_einops(site, monkeypatch):
    site("einops.py", "rearrange, repeat = 'rearrange', 'repeat'")
    monkeypatch.setitem(sys.modules, "einops", None)  # The test's module is then removed, and any other comes back.
    del sys.modules["einops"]
    padding = import_module("flash_attn.bert_padding")
    assert (padding.rearrange, padding.repeat) == ("rearrange", "repeat")
