"""Runs every mask of attention-gym, and each score function that an option states, against FlexAttention."""

import importlib
import inspect
import pkgutil
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import anyattn
from reference import assert_gradients, assert_near, leaves, operands

gym = pytest.importorskip("attn_gym")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

LENGTH, HEADS, DIM = 256, 2, 16


def functions_of(package, is_wanted):
    """Finds them in every module, since the package does not export all."""
    modules = [
        importlib.import_module(f"{package.__name__}.{each.name}") for each in pkgutil.iter_modules(package.__path__)
    ]
    return {
        name: function
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_") and is_wanted(name, function)
    }


def is_mask(name, function):
    signature = inspect.signature(function)
    gives_one = any(word in str(signature.return_annotation) for word in ("Callable", "mask_mod", "BlockMask"))
    return gives_one or "kv_idx" in signature.parameters or name.endswith(("_mask", "_mask_mod"))


MASKS = functions_of(gym.masks, is_mask)
SCORE_FUNCTIONS = functions_of(gym.mods, lambda name, _: name.startswith("generate_"))

OFFSETS = torch.tensor([0, 70, 71, 200, LENGTH])
TILES = torch.tensor([[[[0, 2], [1, 3], [0, 3], [2, 3]], [[0, 1], [1, 2], [2, 3], [0, 2]]]]).expand(2, -1, -1, -1)
TILE_SIZES = torch.tensor([64, 40, 64, 9])
TREE = [-1, *(node // 3 for node in range(155))]

# These are the arguments of each function that makes a mask_mod. None stands for one that is a mask_mod itself.
ARGUMENTS = {
    "batchify_mask_mod": (gym.masks.causal_mask, 100),
    "causal_mask": None,
    "generate_block_diffusion_mask": (LENGTH // 2, 24),
    "generate_dilated_sliding_window": (90, 3),
    "generate_doc_mask_mod": (gym.masks.generate_prefix_lm_mask(20), OFFSETS),
    "generate_global_sliding_window": (10, torch.arange(LENGTH) % 150 == 7),
    "generate_jetspec_training_mask_mod": (70, 16),
    "generate_jetspec_tree_causal_mask_mod": (LENGTH - len(TREE), gym.masks.build_tree_ancestor_matrix(TREE, "cpu")),
    "generate_morton_natten": (16, 16, 5, 5),
    "generate_natten": (16, 16, 5, 7),
    "generate_packed_causal_doc_mask_mod": (OFFSETS,),
    "generate_prefix_lm_mask": (150,),
    "generate_shared_prefix_mask_mod": (OFFSETS, torch.tensor([0, 0, 0, 3])),
    "generate_sliding_window": (50,),
    "generate_spatial_head_mask_mod": (16, 8, 30, 2, True, 8),
    "generate_sta_mask_mod_2d": ((12, 20), (12, 12), (4, 4), 16),
    "generate_sta_mask_mod_3d": ((6, 4, 10), (2, 4, 6), (2, 4, 2), 16),
    "generate_temporal_head_mask_mod": (16, 8, 30, 2),
    "generate_tiled_natten": (16, 16, 5, 5, 8, 4),
    "generate_vision_cross_attention_mask_mod": (torch.tensor([[5, 90], [90, 200], [90, 250], [0, 0]]), 64),
    "generate_vsa_mask_mod": (TILES, 64, TILE_SIZES),
    "generate_vsa_padding_mask_mod": (TILE_SIZES, 64),
}
QUERIES = {"generate_jetspec_tree_causal_mask_mod": len(TREE)}

# These make a BlockMask themselves. Eager FlexAttention reads only a mask_mod, so it gets the one that is named.
OWN_BLOCKS = {
    "create_causal_block_mask_fast": (lambda device: (None, None, LENGTH, LENGTH, device), "causal_mask"),
    "create_vsa_block_mask": (lambda _: (TILES, 64, 4, TILE_SIZES), "generate_vsa_mask_mod"),
    "create_vsa_flash_block_mask": (lambda _: (TILES, 64, 4, 32, TILE_SIZES), "generate_vsa_mask_mod"),
}


@pytest.fixture(autouse=True)
def _flex_differentiates_on_the_cpu(monkeypatch):
    """PyTorch refuses that for want of a compiled kernel, but its eager one runs anywhere."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch.compiler.reset()


def made(name, arguments, device):
    return MASKS[name](*(each.to(device) if torch.is_tensor(each) else each for each in arguments))


def flex_mask(name, device):
    mask_mod = MASKS[name] if ARGUMENTS[name] is None else made(name, ARGUMENTS[name], device)
    shape = (2, HEADS) if name == "generate_vsa_mask_mod" else (None, None)
    return flex.create_block_mask(mask_mod, *shape, QUERIES.get(name, LENGTH), LENGTH, device)


def inputs_for(device, queries=LENGTH):
    return leaves(*operands(device, heads=(HEADS, HEADS), lengths=(queries, LENGTH), dims=(DIM, DIM)))


def assert_both_passes(out, expected, inputs):
    assert_near(out, expected)
    assert_gradients([out], [expected], inputs)


def test_nothing_of_the_package_is_left_out():
    assert set(MASKS) == {*ARGUMENTS, *OWN_BLOCKS}
    assert set(SCORE_FUNCTIONS) == {*SCORES, "generate_activation_score_mod"}  # No option states that one.


@pytest.mark.parametrize("name", [*ARGUMENTS, *OWN_BLOCKS])
def test_a_mask(device, name):
    if name in OWN_BLOCKS:
        arguments, same = OWN_BLOCKS[name]
        given, reference = made(name, arguments(device), device), flex_mask(same, device)
    else:
        given = reference = flex_mask(name, device)
    assert 0.02 < anyattn.BlockMask.from_flex(given).density < 0.9
    inputs = inputs_for(device, given.seq_lengths[0])
    expected = flex.flex_attention(*inputs, block_mask=reference)
    assert_both_passes(anyattn.attention(*inputs, block_mask=given), expected, inputs)


def by_distance(score_mod, device):
    """Returns the relative bias of a function that adds to a score what depends only on its head and distance."""
    heads, distances = torch.arange(HEADS, device=device)[:, None], torch.arange(1 - LENGTH, LENGTH, device=device)
    return score_mod(0, 0, heads, (-distances).clamp(min=0), distances.clamp(min=0))


def relative(make, device):
    score_mod = make(device)
    return score_mod, partial(anyattn.attention, relative_bias=by_distance(score_mod, device))


def dense(make, device):
    score_mod = make(device)
    indices = torch.meshgrid(*(torch.arange(size, device=device) for size in (2, HEADS, LENGTH, LENGTH)), indexing="ij")
    return score_mod, partial(anyattn.attention, bias=score_mod(0, *indices))


def spatial_bias(device):
    distances = torch.randint(5, (2, LENGTH, LENGTH), device=device)
    return gym.mods.generate_graphormer_spatial_bias(torch.randn(HEADS, 5, device=device), distances)


def edge_bias(device):
    types, lengths = (torch.randint(3, (2, LENGTH, LENGTH, *more), device=device) for more in ((2,), ()))
    return gym.mods.generate_graphormer_edge_bias(torch.randn(HEADS, 2, 3, device=device), types, lengths)


def rope_of_mla(device):
    """The rotary parts join q and k."""
    q_rope, k_rope = (torch.randn(2, heads, LENGTH, 8, device=device) for heads in (HEADS, 1))

    def attend(q, k, v):
        joined = torch.cat([q, q_rope], -1), torch.cat([k, k_rope.expand_as(q_rope)], -1)
        return anyattn.attention(*joined, v, scale=DIM**-0.5)

    return gym.mods.generate_mla_rope_score_mod(q_rope, k_rope, HEADS, DIM**-0.5), attend


# Each takes a device, and gives the score function and the call of anyattn that states it.
SCORES = {
    "generate_alibi_bias": partial(relative, lambda _: gym.mods.generate_alibi_bias(HEADS)),
    "generate_graphormer_edge_bias": partial(dense, edge_bias),
    "generate_graphormer_spatial_bias": partial(dense, spatial_bias),
    "generate_mla_rope_score_mod": rope_of_mla,
    "generate_sandwich_bias": partial(relative, partial(gym.mods.generate_sandwich_bias, HEADS, LENGTH, 128)),
    "generate_tanh_softcap": lambda _: (gym.mods.generate_tanh_softcap(2), partial(anyattn.attention, softcap=2)),
}


@pytest.mark.parametrize("name", SCORES)
def test_a_score_function(device, name):
    (score_mod, attend), inputs = SCORES[name](device), inputs_for(device)
    assert_both_passes(attend(*inputs), flex.flex_attention(*inputs, score_mod), inputs)
