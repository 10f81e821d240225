"""Times whole transformers models with "anyattn" and "sdpa" attention. Weights are random, so nothing is downloaded.

python benchmarks/models.py --device cpu whisper gpt2
python benchmarks/models.py --device cuda llama gpt2 bert vit
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

import anyattn.transformers
from harness.contenders import Contender
from harness.session import Session, device_parser
from harness.timers import Step
from harness.workloads import DTYPES


class Model(NamedTuple):
    kind: str
    sizes: dict[str, Any]
    # A training step has this many tokens. It is None for whisper's encoder, which only runs forward.
    tokens: int | None
    gpu_batch: int = 1  # On a CPU the batch is 1.


_WHISPER_TINY = {"d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536}
_LLAMA_8B_LAYERS = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
MODELS = {
    "whisper": Model("whisper", _WHISPER_TINY | {"decoder_layers": 0}, None),
    # Dropout is off so that the results can be compared.
    "gpt2": Model("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, 1024, 16),
    "bert": Model("bert", {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0}, 512, 32),
    "vit": Model("vit", {}, 197, 128),
    "llama": Model("llama", _LLAMA_8B_LAYERS | {"num_hidden_layers": 2, "max_position_embeddings": 8192}, 8192),
}


def workload(model: Model, device: torch.device, dtype: torch.dtype) -> tuple[Any, Callable[[], torch.Tensor]]:
    """Returns the module, and a function that runs it and returns its last hidden states or embeddings' gradient."""
    config = transformers.AutoConfig.for_model(model.kind, **model.sizes)
    with device:
        if model.tokens is None:
            encoder = transformers.AutoModel.from_config(config, dtype=dtype).encoder.eval().requires_grad_(False)
            features = torch.randn(1, config.num_mel_bins, 3000, dtype=dtype)
            return encoder, lambda: encoder(features).last_hidden_state
        batch = 1 if device.type == "cpu" else model.gpu_batch
        if model.kind == "vit":
            module = transformers.AutoModelForImageClassification.from_config(config, dtype=dtype).train()
            given = torch.randn(batch, config.num_channels, config.image_size, config.image_size, dtype=dtype)
            labels = torch.randint(2, (batch,))
        else:
            is_masked = model.kind == "bert"
            task: Any = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
            config.use_cache = False
            module = task.from_config(config, dtype=dtype).train()
            given = labels = torch.randint(config.vocab_size, (batch, model.tokens))

    def train() -> Any:
        module.zero_grad()
        module(given, labels=labels).loss.backward()
        return next(module.get_input_embeddings().parameters()).grad

    return module, train


def prepare(module: Any, run: Callable[[], torch.Tensor], attention: str, _backward: bool) -> Step:
    def step() -> tuple[torch.Tensor]:
        module.config._attn_implementation = attention
        result = run()
        if result.is_cuda:
            torch.cuda.synchronize()
        return (result,)

    return step


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    arguments = parser.parse_args()
    session = Session(arguments)
    anyattn.transformers.register()
    for name in arguments.models:
        module, run = workload(MODELS[name], session.device, DTYPES[session.usual_dtype])
        field = [
            Contender(each, partial(prepare, module, run, each), 0, each != "sdpa") for each in ("anyattn", "sdpa")
        ]
        session.race_by_wall_time(name, "forward" if MODELS[name].tokens is None else "both", field, sample_seconds=0.3)
    session.finish(means=False)


if __name__ == "__main__":
    main()
