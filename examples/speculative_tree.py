"""Verifies trees of drafted tokens against a paged KV cache in one call for each layer, with key_ranges.

A node sees its request's prompt, its ancestors and itself. Each path of each tree is then run alone, to check that.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyattn

VOCABULARY, LAYERS, HEADS, KV_HEADS, HEAD_DIM, PAGE = 50, 2, 4, 2, 16, 16
WIDTH, PROMPTS = HEADS * HEAD_DIM, (70, 5, 33)

Array = NDArray[Any]


def heaviest_first(parents: list[int]) -> list[int]:
    """Renumbers a tree depth first, visiting each node's largest subtree first. A parent precedes its children.

    A path then leaves a run of consecutive numbers only for a subtree of less than half the size. So 16 ranges hold
    any node's ancestors in a tree of up to 131,070 nodes, where the order of drafting can need one for each level.
    """
    sizes = [1] * len(parents)
    children: list[list[int]] = [[] for _ in parents]
    for node in range(len(parents) - 1, 0, -1):
        sizes[parents[node]] += sizes[node]
        children[parents[node]].append(node)
    renumbered: list[int] = []
    waiting = [(0, -1)]
    while waiting:
        node, parent = waiting.pop()
        waiting += [(child, len(renumbered)) for child in sorted(children[node], key=sizes.__getitem__)]
        renumbered.append(parent)
    return renumbered


def ranges_of(parents: list[int], prompt: int) -> list[list[int]]:
    """Returns lo, hi, lo, hi and so on for each node. Node n is key `prompt + n`, and all see the prompt."""
    ranges: list[list[int]] = []
    for node, parent in enumerate(parents):
        inherited, key = ranges[parent] if node else [0, prompt], prompt + node
        ranges.append([*inherited[:-1], key + 1] if inherited[-1] == key else [*inherited, key, key + 1])
    return ranges


def path_to(node: int, parents: list[int]) -> list[int]:
    path = [node]
    while path[-1]:
        path.append(parents[path[-1]])
    return path[::-1]


class Model:
    """It has random weights, and each layer is attention alone."""

    def __init__(self, random: np.random.Generator) -> None:
        self.embedding = random.standard_normal((VOCABULARY, WIDTH), np.float32)
        self.projections = random.standard_normal((LAYERS, WIDTH, HEADS + 2 * KV_HEADS, HEAD_DIM), np.float32) / 8

    def logits(self, tokens: Array, positions: Array, attend: Callable[[int, Array, Array, Array], Array]) -> Array:
        x = self.embedding[tokens] + np.sin(positions[:, None] / np.geomspace(1, 100, WIDTH)).astype(np.float32)
        for layer, projection in enumerate(self.projections):
            q, k, v = np.split(np.tensordot(x, projection, 1), [HEADS, HEADS + KV_HEADS], 1)
            x = x + attend(layer, q, k, v).reshape(x.shape)
        return np.asarray(x @ self.embedding.T)


class Server:
    """Holds a paged cache, in which each request has pages for so many tokens."""

    def __init__(self, model: Model, capacity: int, random: np.random.Generator, device: str) -> None:
        self.model, self.device, self.lengths = model, device, np.zeros(len(PROMPTS), int)
        self.table = random.permutation(len(PROMPTS) * (capacity // PAGE + 1)).reshape(len(PROMPTS), -1)
        self.caches = np.zeros((LAYERS, 2, self.table.size, PAGE, KV_HEADS, HEAD_DIM), np.float32)

    def step(self, tokens: list[Array], positions: list[Array], **mask: Any) -> list[Array]:
        """Appends each request's tokens to the cache, and returns their logits."""
        counts = [len(each) for each in tokens]
        keys = [length + np.arange(count) for length, count in zip(self.lengths, counts, strict=True)]
        slots = np.concatenate(
            [row[own // PAGE] * PAGE + own % PAGE for row, own in zip(self.table, keys, strict=True)]
        )
        offsets = np.cumsum([0, *counts])
        self.lengths += counts

        def attend(layer: int, q: Array, k: Array, v: Array) -> Any:
            k_cache, v_cache = self.caches[layer]
            anyattn.append_kv(k_cache, v_cache, k, v, slots, layout="bshd")
            cache: dict[str, Any] = {"page_table": self.table, "kv_lengths": self.lengths, "device": self.device}
            return anyattn.attention_varlen(q, k_cache, v_cache, offsets, **cache, **mask)

        return np.split(self.model.logits(np.concatenate(tokens), np.concatenate(positions), attend), offsets[1:-1])


def alone(model: Model, tokens: Array) -> Array:
    def attend(_layer: int, q: Array, k: Array, v: Array) -> Array:
        return anyattn.attention(q[None], k[None], v[None], causal=True, layout="bshd")

    return model.logits(tokens, np.arange(len(tokens)), attend)


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="default: %(default)s")
    parser.add_argument("--nodes", type=int, default=100, help="in each request's tree; default: %(default)s")
    arguments = parser.parse_args()
    if arguments.nodes < 1:
        parser.error("--nodes must be at least 1")
    random = np.random.default_rng(0)
    model = Model(random)
    server = Server(model, max(PROMPTS) + arguments.nodes, random, arguments.device)
    prompts = [random.integers(VOCABULARY, size=length) for length in PROMPTS]
    server.step(prompts, [np.arange(length) for length in PROMPTS], causal=True)

    # A drafter would give these. Each node continues one of the last few, so the trees are deep and have many branches.
    drafted = [[-1, *(int(random.integers(max(n - 4, 0), n)) for n in range(1, arguments.nodes))] for _ in PROMPTS]
    trees = [heaviest_first(parents) for parents in drafted]
    drafts = [random.integers(VOCABULARY, size=arguments.nodes) for _ in PROMPTS]

    rows = [row for tree, length in zip(trees, PROMPTS, strict=True) for row in ranges_of(tree, length)]
    bounds = max(map(len, rows))
    key_ranges = [row + [0] * (bounds - len(row)) for row in rows]  # The padding is empty ranges.
    depths = [np.array([len(path_to(node, tree)) - 1 for node in range(len(tree))]) for tree in trees]
    positions = [length + each for length, each in zip(PROMPTS, depths, strict=True)]
    verified = server.step(drafts, positions, key_ranges=key_ranges)
    unordered = max(len(row) for parents in drafted for row in ranges_of(parents, 1))
    print(f"{len(rows)} nodes take up to {bounds // 2} ranges each, and in the order of drafting {unordered // 2}")

    errors = []
    for prompt, tree, draft, logits in zip(prompts, trees, drafts, verified, strict=True):
        for leaf in set(range(len(tree))) - set(tree):
            path = path_to(leaf, tree)
            expected = alone(model, np.concatenate([prompt, draft[path]]))[len(prompt) :]
            errors.append(np.abs(logits[path] - expected).max() / np.abs(expected).max())
    print(f"{len(errors)} paths were run alone, and their logits differ by up to {np.max(errors):.1e} of the largest")
    return 0 if np.max(errors) < 1e-4 else "the trees' logits are not those of their paths"


if __name__ == "__main__":
    sys.exit(main())
