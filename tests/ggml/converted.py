"""Writes models from the Hugging Face hub in the formats of llama.cpp and whisper.cpp."""

import json
import re
import struct
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import safetensors.torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

# These replacements, in this order, turn the hub's names of Whisper's tensors into whisper.cpp's.
WHISPER_NAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "final_layer_norm": "mlp_ln",
    r"^encoder\.layer_norm": "encoder.ln_post",
    "layer_norm": "ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}


def _weights(name):
    tensors = safetensors.torch.load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    return {key: tensor.float().numpy() for key, tensor in tensors.items()}


def _json(name, file):
    return json.loads(Path(huggingface_hub.hf_hub_download(name, file)).read_text("utf-8"))


def write_smollm(path, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    config, tokenizer = _json(name, "config.json"), _json(name, "tokenizer.json")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for key, weight in _weights(name).items():
        # The hub's rotary embedding pairs the halves of a head, and llama.cpp's pairs neighbours.
        rotates = "q_proj" in key or "k_proj" in key
        rows = weight.reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape) if rotates else weight
        writer.add_tensor(names.get_name(key, [".weight"]), rows.astype(np.float16 if rows.ndim == 2 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _integers(*values):
    return struct.pack(f"<{len(values)}i", *values)


def _whisper_tensor(key, weight):
    for pattern, replacement in WHISPER_NAMES.items():
        key = re.sub(pattern, replacement, key)
    is_f16 = weight.ndim > 1 and "positional" not in key
    if re.search(r"conv\d\.bias", key):
        weight = weight[:, None]
    header = _integers(weight.ndim, len(key), is_f16, *reversed(weight.shape))
    return header + key.encode() + weight.astype(np.float16 if is_f16 else np.float32).tobytes()


def write_whisper(path, name="openai/whisper-tiny"):
    config, vocabulary = _json(name, "config.json"), _json(name, "vocab.json")
    encoder = ("max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers")
    decoder = ("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers")
    filters = transformers.WhisperFeatureExtractor.from_pretrained(name).mel_filters.T
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    with path.open("wb") as file:
        file.write(b"lmgg" + _integers(*(config[size] for size in ("vocab_size", *encoder, *decoder, "num_mel_bins"))))
        file.write(_integers(1))  # The matrices are f16.
        file.write(_integers(*filters.shape) + filters.astype(np.float32).tobytes())
        file.write(_integers(len(vocabulary)))
        for token in sorted(vocabulary, key=vocabulary.get):
            file.write(_integers(len(token)) + bytes(map(byte_of.get, token)))
        for key, weight in _weights(name).items():
            file.write(_whisper_tensor(key, weight))
