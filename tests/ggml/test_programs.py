"""Runs unmodified llama.cpp and whisper.cpp with the plug-in and without it, on models from the Hugging Face hub."""

import re
import shutil
import subprocess
import sys

import pytest

import converted
from built import ROOT
from clients import PLUGIN, folder_of, nodes_computed, run

LAYERS = 30
TOKENS = 16
PROMPT = "Here are the days of the week, in order: Monday, Tuesday,"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder, model = folder_of("llama.cpp"), tmp_path_factory.mktemp("llama") / "smollm.gguf"
    converted.write_smollm(model)

    def run_llama(program, *arguments, plugin, flags=None, **variables):
        # The manual gives these flags.
        usual = ("-fa", 1) if program == "bench" else ("-fa", "on", "-ngl", 0, "-dev", "anyattn" if plugin else "none")
        flags = ("-t", 2, "-v", *usual) if flags is None else flags
        return run(folder / f"bin/llama-{program}", "-m", model, *flags, *arguments, plugin=plugin, **variables)

    yield run_llama
    model.unlink()


def complete(llama, *arguments, **keywords):
    flags = ("-no-cnv", "--no-warmup", "--temp", 0, "-c", 512, "-p", PROMPT, "-n", TOKENS)
    return llama("completion", *flags, *arguments, **keywords)


@pytest.mark.parametrize(("k", "v"), [("f16", "f16"), pytest.param("q8_0", "q8_0", marks=pytest.mark.slow)])
def test_llama_writes_the_same_text(llama, k, v):
    ours, theirs = (complete(llama, "-ctk", k, "-ctv", v, plugin=plugin) for plugin in (True, False))
    assert "Wednesday, Thursday, Friday" in ours.stdout
    assert ours.stdout == theirs.stdout
    assert (nodes_computed(ours), nodes_computed(theirs)) == (LAYERS * TOKENS, 0)


def test_llama_keeps_flash_attention_by_default(llama):
    named = complete(llama, "-ctv", "q8_0", plugin=True, flags=("-t", 2, "-v", "-dev", "anyattn"))
    unnamed = llama("simple", "-n", TOKENS, PROMPT, plugin=True, flags=())
    for done in (named, unnamed):
        assert "Wednesday, Thursday, Friday" in done.stdout
    assert (nodes_computed(named), nodes_computed(unnamed)) == (LAYERS * TOKENS, LAYERS * (TOKENS - 1))


def test_llama_runs_what_is_declined_on_ggml(llama):
    done = complete(llama, "-ctk", "q5_1", "-ctv", "q5_1", plugin=True)
    assert "Wednesday, Thursday, Friday" in done.stdout
    # The first is from a trial context, whose log llama.cpp hides without -v.
    assert done.stderr.count("anyattn: leaving attention to ggml, since it has a tensor of q5_1") >= 2
    assert nodes_computed(done) == 0


@pytest.mark.parametrize(
    ("length", "k", "v"),
    [
        (128, "f16", "f16"),
        pytest.param(1024, "f16", "f16", marks=pytest.mark.slow),
        pytest.param(1024, "q8_0", "q8_0", marks=pytest.mark.slow),
    ],
)
def test_llama_finds_the_same_perplexity(llama, length, k, v):
    flags = ("--no-warmup", "-f", ROOT / "LICENSE", "-c", length, "-b", length, "--chunks", 1, "-ctk", k, "-ctv", v)
    runs = [llama("perplexity", *flags, plugin=plugin) for plugin in (True, False)]
    ours, theirs = (float(re.search(r"PPL = (\S+)", done.stderr)[1]) for done in runs)
    assert ours == pytest.approx(theirs, rel=0.005)
    assert nodes_computed(runs[0]) >= LAYERS


@pytest.mark.parametrize("version", ["0.99.0", "0.9.4", "1.12.0", "future"])
def test_an_unknown_ggml_goes_on_without_the_plugin(llama, version, tmp_path):
    known, other = (folder_of("llama.cpp") / "lib/libggml-base.so.0").read_bytes(), tmp_path / "libggml-base.so.0"
    assert known.count(b"0.12.0\0") == 1
    other.write_bytes(known.replace(b"0.12.0\0", version.encode().ljust(7, b"\0")))
    done = llama("bench", "-p", 0, "-n", 1, "-r", 1, plugin=True, LD_PRELOAD=str(other))
    assert f"anyattn: leaving attention to ggml, since this is ggml {version}, but" in done.stderr
    assert "tg1" in done.stdout
    assert nodes_computed(done) == 0


def test_a_program_without_a_shared_ggml_is_told_so():
    source = f"import ctypes; print(ctypes.CDLL({PLUGIN!r}).ggml_backend_init())"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True)
    assert done.stdout == "0\n"
    assert "the program does not export ggml_version" in done.stderr


@pytest.mark.skipif(shutil.which("espeak-ng") is None, reason="espeak-ng, which speaks the sentence, is not installed")
@pytest.mark.parametrize("frames", [256, pytest.param(1500, marks=pytest.mark.slow)])
def test_whisper_writes_the_same_transcript(frames, tmp_path):
    program, sentence = folder_of("whisper.cpp") / "bin/whisper-cli", "thank you very much for your attention"
    model, speech = tmp_path / "tiny.bin", tmp_path / "speech.wav"
    converted.write_whisper(model)
    subprocess.run(["espeak-ng", "-v", "en-us", "-w", speech, sentence], check=True)
    flags = ("-m", model, "-f", speech, "-t", 2, "--no-timestamps", "--audio-ctx", frames)
    ours, theirs = (run(program, *flags, plugin=plugin) for plugin in (True, False))
    model.unlink()
    assert sentence in ours.stdout.lower()
    assert ours.stdout == theirs.stdout
    assert nodes_computed(ours) > 0 == nodes_computed(theirs)
