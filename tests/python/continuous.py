"""Runs transformers' continuous batching on a small cache, and gives the tokens that each prompt gets alone."""

import torch
import transformers
from transformers.generation.continuous_batching import cache

from tiny_models import RELEASE, tokens

NEW_TOKENS = 6
PAGE_SIZE = "page_size" if RELEASE >= (5, 18) else "block_size"

# Older releases measure the host's memory even for a cache of a given size, which needs psutil, and fails in 5.0.
if hasattr(cache, "PagedAttentionMemoryHandler"):
    cache.PagedAttentionMemoryHandler.get_available_memory = lambda *_arguments: 2**30


def prompts(lengths=(3, 21, 1, 9, 14)):
    return [tokens(1, length)[0].tolist() for length in lengths]


def configs(**settings):
    """Long prompts are fed in pieces, beside other requests' decode steps, and requests cross pages."""
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
    settings = {PAGE_SIZE: 8, "num_blocks": 64, "max_batch_tokens": 16} | settings
    if RELEASE < (5, 4):
        return {"generation_config": transformers.GenerationConfig(**greedy, **settings)}
    return {
        "generation_config": transformers.GenerationConfig(**greedy),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**settings),
    }


def batched(model, inputs, **settings):
    results = model.generate_batch(inputs, **configs(**settings), progress_bar=False)
    assert [each.error for each in results.values()] == len(inputs) * [None]
    by_prompt = {tuple(each.prompt_ids): each.generated_tokens for each in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in inputs]  # Older releases number the requests after sorting them.


@torch.no_grad()
def alone(model, inputs):
    """It uses no cache of any kind."""
    rows = [torch.tensor([prompt], device=model.device) for prompt in inputs]
    for _ in range(NEW_TOKENS):
        rows = [torch.cat([row, model(row, use_cache=False).logits[:, -1:].argmax(-1)], 1) for row in rows]
    return [row[0, -NEW_TOKENS:].tolist() for row in rows]
