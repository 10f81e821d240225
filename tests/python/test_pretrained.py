"""Tests pretrained models with "anyattn" attention. They are downloaded from the Hugging Face hub."""

import operator
import shutil
import subprocess
import wave

import numpy as np
import pytest
import torch
import transformers

import anyattn.transformers
from continuous import batched
from reference import assert_near

anyattn.transformers.register()


def with_each_attention(model, work):
    results = []
    for name in ("anyattn", "eager"):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        with torch.no_grad():
            results.append(work())
    return results


def test_gpt2_writes_the_same_text():
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(["The capital of France is", "One,"], padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert torch.equal(
        *with_each_attention(model, lambda: model.generate(**inputs, max_new_tokens=12, do_sample=False))
    )


@pytest.mark.slow
def test_gpt2_writes_the_same_text_in_a_continuous_batch():
    name = "openai-community/gpt2"
    prompts = transformers.AutoTokenizer.from_pretrained(name)(["The capital of France is", "One,"]).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert operator.eq(*with_each_attention(model, lambda: batched(model, prompts)))


def test_a_bert_encoder_gives_the_same_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["A short one.", "A sentence that is rather longer, so that the other needs padding."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(name)
    assert_near(*with_each_attention(model, lambda: model(**inputs).last_hidden_state))


@pytest.mark.skipif(shutil.which("espeak-ng") is None, reason="espeak-ng, which speaks the sentence, is not installed")
def test_whisper_transcribes_speech(tmp_path):
    name, sentence, path = "openai/whisper-tiny", "thank you very much for your attention", tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-w", path, sentence], check=True)
    with wave.open(str(path)) as recording:
        samples = np.frombuffer(recording.readframes(recording.getnframes()), np.int16) / 2**15
        sound = np.interp(
            np.arange(0, len(samples), recording.getframerate() / 16000), np.arange(len(samples)), samples
        )
    processor = transformers.AutoProcessor.from_pretrained(name)
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    ours, eager = with_each_attention(model, lambda: model.generate(features, language="en", max_new_tokens=20))
    assert torch.equal(ours, eager)
    assert sentence in processor.decode(ours[0], skip_special_tokens=True).lower()
