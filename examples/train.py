"""Trains a small transformer on the bytes of a text, with anyattn's attention and with PyTorch's, side by side.

Both begin with the same weights and see the same batches, so their losses stay together.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import anyattn

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

BYTES, WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 256, 128, 4, 2, 128, 8
TOLERANCE = 2e-3  # The losses may differ by this much, since rounding differs and training amplifies it.


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        # q, k and v are strided views, which anyattn reads in place.
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.projection(attend(q, k, v).transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens: Tensor, attend: Attend) -> Tensor:
        """Returns the loss of predicting each token from those before it."""
        x = self.embedding(tokens[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x, attend)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def trainer(model: Transformer, attend: Attend) -> Callable[[Tensor], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    def step(tokens: Tensor) -> float:
        loss = model(tokens, attend)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=Path(__file__), help="default: this script")
    parser.add_argument("--device", default="cpu", help="any of anyattn's (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=100, help="default: %(default)s")
    arguments = parser.parse_args()
    if not arguments.text.is_file() or arguments.text.stat().st_size <= CONTEXT:
        parser.error(f"{arguments.text} must be a file of more than {CONTEXT} bytes")

    # Where PyTorch lacks the device, the model stays on the CPU and anyattn copies its operands there and back.
    home = arguments.device if arguments.device.startswith("cuda") and torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Transformer().to(home)
    ours = trainer(copy.deepcopy(model), partial(anyattn.attention, causal=True, device=arguments.device))
    theirs = trainer(model, partial(functional.scaled_dot_product_attention, is_causal=True))
    samples = torch.frombuffer(bytearray(arguments.text.read_bytes()), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)

    together = True
    for step in range(1, arguments.steps + 1):
        tokens = samples[torch.randint(len(samples), (BATCH,))].to(home, torch.int64)
        our_loss, their_loss = ours(tokens), theirs(tokens)
        together &= abs(our_loss - their_loss) <= TOLERANCE
        if step == 1 or step % 10 == 0:
            print(f"step {step:4}: loss {our_loss:.5f} with anyattn, {their_loss:.5f} with PyTorch")
    sys.exit(0 if together else f"the losses parted by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
