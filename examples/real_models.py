"""Takes q, k and v from pretrained models, runs `anyattn run` on them, and compares with the model's own attention.

It needs torch, transformers and the anyattn command. The models come from the Hugging Face hub.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AttentionInterface, AutoFeatureExtractor, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

TEXT = (
    "The harbour was quiet when the first ferry left. A few gulls followed it past the lighthouse, then turned back, "
    "one by one, to wait on the roof of the fish market. By seven the stalls were open and the street smelled of salt, "
    "coffee and diesel. The ferry's captain, who had made the crossing every morning for thirty years, said that she "
    "could tell the weather on the island from the way the gulls behaved, and that she had been wrong only twice."
)
TOLERANCE = 2e-5  # This is relative to the layer's largest output, and is tight because both sides compute in f32.


class Layer(NamedTuple):
    operands: dict[str, Tensor]
    flags: list[str]
    out: Tensor


def run_gpt2() -> None:
    name = "openai-community/gpt2"
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    AutoModel.from_pretrained(name, attn_implementation="recorded")(tokens.input_ids)


def run_whisper() -> None:
    """Whisper's encoder always hears 30 seconds. Here they hold a hum whose pitch wavers, as a voice's does."""
    name, rate = "openai/whisper-tiny", 16000
    seconds = np.arange(30 * rate) / rate
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * seconds)) / rate
    sound = 0.1 * np.sin(7 * seconds) ** 2 * sum(np.sin(overtone * phase) / overtone for overtone in range(1, 12))
    extractor = AutoFeatureExtractor.from_pretrained(name)
    features = extractor(sound, sampling_rate=rate, return_tensors="pt").input_features
    AutoModel.from_pretrained(name, attn_implementation="recorded").encoder(features)


MODELS = {"whisper": run_whisper, "gpt2": run_gpt2}


def record(run_model: Callable[[], None]) -> list[Layer]:
    """Runs a model with its usual attention, and records the attention inputs and output of each layer."""
    layers = []

    def recorded(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
        out, _ = sdpa_attention_forward(module, q, k, v, mask, **options)
        operands = {"q": q.contiguous(), "k": k.contiguous(), "v": v.contiguous()}
        flags = ["--scale", str(options.get("scaling") or q.size(-1) ** -0.5)] + ["--causal"] * module.is_causal
        layers.append(Layer(operands, flags, out.transpose(1, 2)))
        return out, None

    AttentionInterface.register("recorded", recorded)
    with torch.no_grad():
        run_model()
    return layers


def anyattn_run(command: str, device: str, layer: Layer) -> Tensor:
    with tempfile.TemporaryDirectory() as folder:
        given, result = Path(folder, "qkv.safetensors"), Path(folder, "out.safetensors")
        save_file(layer.operands, given)
        arguments: list[str | Path] = [command, "run", given, "-o", result, "--device", device, *layer.flags]
        subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
        return load_file(result)["out"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, metavar="N", help="compare only the first N layers")
    parser.add_argument("--device", default="best", help="for anyattn (default: %(default)s)")
    parser.add_argument("--command", default="anyattn", help="where the anyattn command is, if not on the PATH")
    arguments = parser.parse_args()
    matches = []
    for model in arguments.model:
        for number, layer in enumerate(record(MODELS[model])[: arguments.layers]):
            out = anyattn_run(arguments.command, arguments.device, layer)
            error = float((out - layer.out).abs().max() / layer.out.abs().max())
            matches.append(error <= TOLERANCE)
            print(f"{model} layer {number}, {tuple(out.shape)}: error {error:.1e}, {'ok' if matches[-1] else 'WRONG'}")
    sys.exit(0 if matches and all(matches) else 1)


if __name__ == "__main__":
    main()
