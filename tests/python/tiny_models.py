"""Shrinks the default config of any transformers architecture, and makes inputs for the model."""

import copy
import inspect
import re

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import masking_utils
from transformers.models.auto import modeling_auto

VOCABULARY, HIDDEN, HEADS, HEAD_DIM, LAYERS = 256, 64, 4, 16, 2
LENGTH, PADS = 13, 4
MOST_PARAMETERS = 30_000_000
RELEASE = Version(transformers.__version__).release
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"

# The first kind that an architecture has is the one that is tried.
KINDS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT")
MAPPINGS = [getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in KINDS]
MAPPINGS.append(modeling_auto.MODEL_MAPPING_NAMES)
ARCHITECTURES = sorted({name for mapping in MAPPINGS for name in mapping})

# The first pattern that matches a field's name gives the most that its number may be.
LIMITS = {
    r".*(vocab_size|vocab_size_per_layer_input)": VOCABULARY,
    r"(mamba_(n|num)_heads|n_mamba_heads)": 2 * HIDDEN // HEAD_DIM,
    r".*(key_value_heads|kv_heads?|query_groups)": 2,
    r"(n_group|topk_group|.*n_groups|num_expert_groups?|.*shared_experts?|first_k_dense_replace|num_dense_layers)": 1,
    r".*(experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k|selected_experts|o_groups)": 2,
    r".*(experts|expert_num)": 4,
    r".*(head_dim|head_size|d_head|headdim|d_kv|kv_channels|dim_head|d_state|state_size|state_dim)": HEAD_DIM,
    r".*(heads?|head_num)": HEADS,
    r"rotary_dim": HEAD_DIM // 2,
    r"(.*sliding_window(_size)?|attention_window_size|local_attention)": 6,
    r"index_topk": 8,  # No packed document has more tokens, since ties among the scores break by the row's length.
    r"(attention_chunk_size|mamba_chunk_size|chunk_size)": 4,
    r"(image_size|max_source_positions)": 64,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"(.*max_position_embeddings|n_positions)": 4096,
    r".*(hidden_size|hidden_dim|intermediate_size|intermediate_dim|ffn_dim|ffn_size|mlp_dim|_rank|embed_dim).*": HIDDEN,
    r"(.*(embedding|projection|proj|model|hidden|output|inner|encoder|decoder)_(size|dims?)|.*_width)": HIDDEN,
    r"(d_model|d_ff|d_inner|d_embed|dff|dim|emb_dim|n_embd|n_inner|dim_ff|dim_feedforward)": HIDDEN,
}
DEPTHS = r"(.*num_(\w+_)?layers|n_layers?|(en|de)coder_layers|depth|layers)"
NOT_DEPTHS = r".*(shared|dense|nextn|mtp|conv|feat_extract|adapter).*"
DERIVED = ("stage_names", "out_features", "out_indices", "_out_features", "_out_indices")
SHARP = {"initializer_range": 0.15, "init_std": 0.15}  # These keep attention far from uniform.

# Tests that name these architectures are skipped before the release that is given.
FIRST_RELEASES = {"modernbert": (5, 2), "qwen3_5_text": (5, 2)}
FIRST_RELEASES |= dict.fromkeys(("diffllama", "gemma4_text", "minimax_m3_vl_text", "recurrent_gemma", "t5"), (5, 17))

# These correct what the patterns above get wrong, by the type of a config.
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
MAMBA_FIRST = {"layers_block_type": ["mamba", "hybrid", "hybrid"], "num_hidden_layers": 3}
MAMBA_FIRST |= {"attention_head_dim": 2 * HEAD_DIM, "attention_hidden_size": 2 * HIDDEN}
CORRECTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 7}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": HIDDEN},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "dots1": EXPERTS,
    "ernie4_5_vl_moe_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    },
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "esmc": {"vocab_size": VOCABULARY},
    "falcon_h1": {"mamba_d_head": HEAD_DIM},
    "glm5_next_text": {"index_kpool": 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimi": {"upsample_groups": HIDDEN},
    "mobilebert": {"intra_bottleneck_size": HIDDEN, "true_hidden_size": HIDDEN},
    "mistral4": {"head_dim": 2 * HEAD_DIM},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "moonshine": {"encoder_num_key_value_heads": HEADS, "decoder_num_key_value_heads": HEADS},
    "nemotron": {"num_key_value_heads": 2},
    "pp_formulanet_vision": {"initializer_range": 0.02},  # With more, its convolutions saturate the decoder's softmax.
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "swin": {"window_size": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": MAMBA_FIRST,
    "zamba2": MAMBA_FIRST | {"hybrid_layer_ids": [1, 2], "mamba_headdim": HEAD_DIM},
}


def needs_release(*release):
    if release > RELEASE:
        pytest.skip(f"it needs transformers {'.'.join(map(str, release))}")


def needs_architecture(name):
    """Skips a test of an architecture that this release lacks, or that has yet to call AttentionInterface."""
    needs_release(*FIRST_RELEASES.get(name, ()))


def causal_mask(config, length, padding, make=masking_utils.create_causal_mask, device="cpu", **keywords):
    places = [torch.arange(length, device=device)] if RELEASE < (5, 4) else []
    return make(config, torch.empty(2, length, 0, device=device), padding, *places, **{CACHE: None}, **keywords)


def model_class(name):
    found = next(mapping[name] for mapping in MAPPINGS if name in mapping)
    return getattr(transformers, found if isinstance(found, str) else found[0])


def tiny_config(name, **changes):
    needs_architecture(name)
    config_class = model_class(name).config_class
    return config_class(**(_shrunk(config_class().to_dict(), {}) | changes))


def _shrunk(fields, token_ids):
    fields = {key: value for key, value in fields.items() if key not in DERIVED}
    result = {key: _shrunk_field(key, value, token_ids) for key, value in fields.items()}
    for key, depth in fields.items():
        if (
            type(depth) is int
            and depth > LAYERS
            and re.fullmatch(DEPTHS, str(key))
            and not re.fullmatch(NOT_DEPTHS, key)
        ):
            result |= _with_few_layers(fields, key)
    if fields.get("num_key_value_heads", 0) == fields.get("num_attention_heads"):
        result["num_key_value_heads"] = result["num_attention_heads"]
    if (
        "depths" in fields
        and type(fields.get("embed_dim")) is int
        and isinstance(fields.get("num_heads"), list | tuple)
    ):
        result["embed_dim"] = 4 * fields["num_heads"][0]
    if result.get("qk_head_dim"):
        result["qk_head_dim"] = result["qk_nope_head_dim"] + result["qk_rope_head_dim"]
    if "head_dim" in result and result["head_dim"] is None:
        result["head_dim"] = HEAD_DIM
    rope = result.get("rope_parameters") or {}
    if "mrope_section" in rope or re.match(
        r"(qwen2.*(vl|omni)|glm(4v|_ocr|_image)).*text", str(fields.get("model_type"))
    ):
        pairs = int(HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - pairs // 4 * 2, pairs // 4, pairs // 4]
    return result | CORRECTIONS.get(str(fields.get("model_type")), {})


def _shrunk_field(key, value, token_ids):
    if isinstance(value, dict):
        return _shrunk(value, token_ids)
    if re.fullmatch(r".*(token_ids?|token_index|_token|pad_index)", str(key)):
        return _token_id(value, token_ids)
    if key in SHARP and value is not None:
        return SHARP[key]
    if key == "depths" and isinstance(value, list | tuple):
        return [min(depth, LAYERS) for depth in value]
    limit = next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, str(key))), None)
    if limit is not None and isinstance(value, list) and len(set(map(str, value))) == 1:
        return [_shrunk_field(key, each, token_ids) for each in value]
    return min(value, limit) if limit is not None and type(value) is int else value


def _token_id(value, token_ids):
    """Special tokens move to the top of the vocabulary, which the inputs leave out."""
    if isinstance(value, list):
        return [_token_id(each, token_ids) for each in value]
    if type(value) is not int or value < 8:
        return value
    return token_ids.setdefault(value, VOCABULARY - 1 - len(token_ids))


def _with_few_layers(fields, key):
    """Keeps one layer of each kind, by the fields that list something for every layer."""
    depth = fields[key]
    lists = {name: each for name, each in fields.items() if isinstance(each, list | tuple) and len(each) == depth}
    lists = {
        name: each for name, each in lists.items() if re.search("layer|block|ratios|types|pattern|intermediate", name)
    }
    kinds = [str([each[layer] for name, each in lists.items() if "type" in name]) for layer in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) >= LAYERS else list(range(LAYERS))
    result = {name: _shrunk_field(name, [each[layer] for layer in kept], {}) for name, each in lists.items()}
    if overrides := fields.get("per_layer_config"):
        old = {int(layer): each for layer, each in overrides.items()}
        result["per_layer_config"] = {new: _shrunk(old[layer], {}) for new, layer in enumerate(kept) if layer in old}
    if "num_kv_shared_layers" in fields:
        result["num_kv_shared_layers"] = 0
    return result | {key: len(kept)}


def build(name, config, attention):
    return model_class(name)._from_config(copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32)


def empty_reference(name, config):
    """Builds a model without weights. Its attention is "sdpa", or eager where the architecture has no other."""
    with torch.device("meta"):
        try:
            return build(name, config, "sdpa")
        except (ValueError, KeyError):
            return build(name, config, "eager")


def tokens(batch=2, length=LENGTH):
    return torch.randint(8, VOCABULARY // 2, (batch, length))


def left_padding():
    return (torch.arange(LENGTH) >= torch.tensor([[0], [PADS]])).long()


def candidate_inputs(model):
    """Gives sets of inputs that the model may take, without padding."""
    names, config = inspect.signature(model.forward).parameters, model.config
    decoder = {"decoder_input_ids": tokens(length=7)} if "decoder_input_ids" in names else {}
    text = {"input_ids": tokens()} if "input_ids" in names else {}
    if "token_type_ids" in names and "pixel_values" in names:  # Such a model lays blocks over a causal mask.
        text["token_type_ids"] = (torch.arange(LENGTH) > 7).long().expand(2, -1)
    if text:
        yield text | decoder
    if "grid_thw" in names:  # It takes two images, cut into patches.
        area = getattr(config, "temporal_patch_size", 1) * getattr(config, "patch_size", 1) ** 2
        yield {next(iter(names)): torch.randn(24, 3 * area), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
    if "pixel_values" in names:
        vision = getattr(config, "vision_config", None) or config
        size = getattr(vision, "image_size", None) or 64
        size = (size, size) if isinstance(size, int) else size
        yield text | decoder | {"pixel_values": torch.randn(2, getattr(vision, "num_channels", 3), *size)}
        if frames := getattr(vision, "num_frames", None):
            yield text | {"pixel_values": torch.randn(2, frames, 3, *size)}
    if "input_values" in names:
        yield decoder | {"input_values": torch.randn(2, 4000)}
    if "input_features" in names:
        encoder = getattr(config, "encoder_config", config)
        bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
        yield decoder | {"input_features": torch.randn(2, 64, bins)}
        yield decoder | {"input_features": torch.randn(2, 64, getattr(encoder, "num_mel_bins", 80))}
        yield decoder | {"input_features": torch.randn(2, bins, 2 * getattr(config, "max_source_positions", 32))}
