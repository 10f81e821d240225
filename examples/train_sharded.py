"""Trains a small transformer on packed documents, with each sequence sharded across the processes of torchrun.

    torchrun --standalone --nproc-per-node 4 examples/train_sharded.py --method ring --check

A sequence is a stretch of a text's bytes, and each paragraph in it is a document that sees no other.
"""

import argparse
import copy
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import anyattn
from anyattn.torch import ring_attention, shard_indices, ulysses_attention

BYTES, WIDTH, HEADS, LAYERS, CONTEXT = 256, 96, 12, 2, 768
TOLERANCE = 2e-3  # The losses may differ by this much, since rounding differs and training amplifies it.

Attend = Callable[..., Tensor]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.sinks = nn.Parameter(torch.zeros(HEADS))
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.qkv(x).unflatten(1, (3, HEADS, -1)).unbind(1)
        x = x + self.projection(attend(q, k, v, causal=True, sinks=self.sinks).flatten(1))
        return torch.add(x, self.mlp(x))


class Transformer(nn.Module):
    """Only attention looks at other tokens, so the model runs on a shard as it does on the whole sequence."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, batch: Tensor, attend: Attend) -> Tensor:
        """Takes rows of tokens, positions and targets, and returns their part of the whole sequence's mean loss."""
        tokens, positions, targets = batch
        x = self.embedding(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, attend)
        return functional.cross_entropy(self.head(x), targets, reduction="sum") / CONTEXT


def trainer(model: Transformer, is_sharded: bool) -> Callable[[Tensor, Attend], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step(batch: Tensor, attend: Attend) -> float:
        loss = model(batch, attend)
        optimizer.zero_grad()
        loss.backward()
        loss = loss.detach()
        if is_sharded:  # Each rank has its tokens' part of the loss and of every weight's gradient, the sinks' too.
            for part in (loss, *(weight.grad for weight in model.parameters() if weight.grad is not None)):
                dist.all_reduce(part)
        optimizer.step()
        return float(loss)

    return step


def draw(text: bytes) -> tuple[Tensor, list[int]]:
    """Returns a whole sequence's tokens, positions and targets, and the offsets of its documents."""
    start = int(torch.randint(len(text) - CONTEXT, ()))
    stretch = text[start : start + CONTEXT + 1]
    offsets = [0, *(gap.end() for gap in re.finditer(rb"\n\n+", stretch[:CONTEXT])), CONTEXT]
    positions = torch.cat([torch.arange(size) for size in torch.tensor(offsets).diff().tolist()])
    tokens = torch.tensor(list(stretch))
    return torch.stack([tokens[:-1], positions, tokens[1:]]), offsets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, default=Path(__file__), help="default: this script")
    parser.add_argument("--method", choices=("ring", "ulysses"), default="ring", help="default: %(default)s")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--check", action="store_true", help="rank 0 also trains a copy on the whole sequence")
    arguments = parser.parse_args()
    if not arguments.text.is_file() or arguments.text.stat().st_size <= CONTEXT:
        parser.error(f"{arguments.text} must be a file of more than {CONTEXT} bytes")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")

    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)  # All ranks begin with the same weights, and draw the same sequences.
    model, text, is_first = Transformer().to(arguments.device), arguments.text.read_bytes(), os.environ["RANK"] == "0"
    alone = trainer(copy.deepcopy(model), is_sharded=False) if arguments.check and is_first else None
    sharded, together = trainer(model, is_sharded=True), True
    # This follows the optimizers, whose imports would keep an earlier group's threads alive. Those can abort the exit.
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")

    for step in range(1, arguments.steps + 1):
        batch, offsets = draw(text)
        attend: Attend
        if arguments.method == "ring":
            own = shard_indices(CONTEXT, order="zigzag", cu_seqlens=offsets)
            attend = partial(ring_attention, order="zigzag", cu_seqlens=offsets)
        else:
            own, attend = shard_indices(CONTEXT), partial(ulysses_attention, cu_seqlens=offsets)
        loss = sharded(batch[:, own].to(arguments.device), attend)
        report = f"step {step:4}: loss {loss:.5f} on {dist.get_world_size()} ranks"
        if alone is not None:
            attend = partial(anyattn.attention_varlen, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
            whole_loss = alone(batch.to(arguments.device), attend)
            together &= abs(loss - whole_loss) <= TOLERANCE
            report += f", {whole_loss:.5f} on one"
        if is_first and (step == 1 or step % 10 == 0):
            print(report, flush=True)
    dist.destroy_process_group()
    sys.exit(0 if together else f"the losses parted by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
