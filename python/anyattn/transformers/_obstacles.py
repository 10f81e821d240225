"""Finds what, beside attention, can carry one packed document into the next."""

from collections.abc import Iterator

import torch
from transformers import PreTrainedModel, masking_utils

from anyattn.transformers._layers import parameters_of

# A mask alone decides what the layers of these types see.
_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe"}

# A module with one of these words in its name combines neighbouring tokens.
_MIXERS = ("Mamba", "Recurrent", "DeltaNet", "LinearAttention", "LightningAttention", "Compressor")

# These fields of a config mix tokens with no module of their own. They are BLT's, ESM's and MobileBERT's.
_MIXING_OPTIONS = {
    "encoder_hash_byte_group_size": "it hashes and pools neighbouring bytes",
    "token_dropout": "token_dropout scales its embeddings by the whole row's share of masked tokens",
    "trigram_input": "trigram_input embeds each token with its neighbours",
}


def text_models(model: PreTrainedModel) -> list[PreTrainedModel]:
    """Returns the model and the parts through which the tokens pass, as opposed to its image and audio encoders."""
    parts = [each for each in _own_modules(model) if isinstance(each, PreTrainedModel) and takes_tokens(each)]
    return [model, *(each for part in parts for each in text_models(part))]


def takes_tokens(model: PreTrainedModel) -> bool:
    return "input_ids" in parameters_of(model)


def obstacle(model: PreTrainedModel) -> str | None:
    """Returns why the model cannot keep packed documents apart, if it cannot."""
    if model.config.is_encoder_decoder and "decoder_input_ids" in parameters_of(model):
        return "its decoder would attend to all of the encoder's documents"
    for name, reason in _MIXING_OPTIONS.items():
        if getattr(model.config, name, None):
            return reason
    return _mixer(model, _MASKED_LAYERS, (*_MIXERS, "Indexer"))


def indexer_reads_offsets(model: PreTrainedModel) -> bool:
    """Tells whether the only obstacle is a top-k indexer, which recent releases confine by cu_seq_lens_q."""
    indexed = any(getattr(part.config, "layer_types", None) for part in text_models(model))
    confined = hasattr(masking_utils, "create_compression_mask")
    return indexed and confined and _mixer(model, {"indexed_attention"}, _MIXERS) is None


def _mixer(model: PreTrainedModel, harmless_layers: set[str], words: tuple[str, ...]) -> str | None:
    for part in text_models(model):
        if others := set(getattr(part.config, "layer_types", None) or ()) - harmless_layers:
            return f"its {min(others)} layers mix tokens outside attention"
        if part.config.sub_configs and len(text_models(part)) > 1:
            continue  # Its own modules only project images or sound for the language model inside it.
        for module in _own_modules(part):
            if _mixes_tokens(module, words):
                return f"its {type(module).__name__} mixes tokens outside attention"
    return None


def longest_packed_row(model: PreTrainedModel) -> int | None:
    """Llama 4 scales the queries of longer rows by their index in the row, whatever their position ids."""
    configs = [part.config for part in text_models(model) if getattr(part.config, "attn_temperature_tuning", False)]
    return min((int(config.floor_scale) - 1 for config in configs), default=None)


def _own_modules(parent: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields all the modules below it, down to the models that it holds, but not inside those."""
    for child in parent.children():
        yield child
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(child)


def _mixes_tokens(module: torch.nn.Module, words: tuple[str, ...]) -> bool:
    if isinstance(module, torch.nn.Conv1d):
        return module.kernel_size != (1,)
    if isinstance(module, PreTrainedModel):
        return False
    return isinstance(module, torch.nn.RNNBase) or any(word in type(module).__name__ for word in words)
