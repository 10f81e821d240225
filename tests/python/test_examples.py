import re
from pathlib import Path

import pytest

import anyattn

COMMAND = str(Path(anyattn._native.__file__).parent / "bin/anyattn")


@pytest.mark.parametrize(("layers", "count"), [(["--layers", "1"], 2), pytest.param([], 16, marks=pytest.mark.slow)])
def test_the_command_matches_real_models(run_script, capsys, layers, count):
    assert run_script("examples/real_models.py", "--command", COMMAND, *layers) == 0
    assert capsys.readouterr().out.count(", ok\n") == count


def test_training_follows_pytorchs_loss(device, run_script, capsys):
    assert run_script("examples/train.py", "--device", device, "--steps", 20) == 0
    first, *_, last = map(float, re.findall(r"loss (\S+) with anyattn", capsys.readouterr().out))
    assert last < 0.7 * first


def test_training_notices_wrong_attention(run_script, monkeypatch):
    attention = anyattn.attention
    monkeypatch.setattr(
        anyattn, "attention", lambda *inputs, **options: attention(*inputs, **options | {"causal": False})
    )
    assert "parted" in run_script("examples/train.py", "--steps", 20)


def test_a_speculative_tree_gives_what_its_paths_do(backend, run_script, capsys):
    assert run_script("examples/speculative_tree.py", "--device", backend) == 0
    ordered, drafted = map(int, re.search(r"up to (\d+) ranges.* drafting (\d+)", capsys.readouterr().out).groups())
    assert ordered <= 16 < drafted


def test_the_tree_notices_a_node_that_sees_its_siblings(run_script, monkeypatch):
    varlen, causal = anyattn.attention_varlen, {"key_ranges": None, "causal": True}
    monkeypatch.setattr(anyattn, "attention_varlen", lambda *inputs, **options: varlen(*inputs, **options | causal))
    assert "not those of their paths" in run_script("examples/speculative_tree.py")
