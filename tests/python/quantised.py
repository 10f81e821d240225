"""Makes quantised operands without anyattn: gguf encodes and decodes the blocks, and PyTorch does e4m3."""

from typing import Any, NamedTuple

import gguf
import torch

from reference import DTYPES

E4M3 = torch.float8_e4m3fn
BLOCKS = {"q8_0": gguf.GGMLQuantizationType.Q8_0, "q4_0": gguf.GGMLQuantizationType.Q4_0}
QUANTISED = ["e4m3", *BLOCKS]


class Stored(NamedTuple):
    data: torch.Tensor
    meant: torch.Tensor  # These are the decoded values, on the host.
    options: dict[str, Any]


def stored(side, values, name, scale=None, device="cpu"):
    """Encodes bhsd `values` in the named format. `side` is "q", "k" or "v", and `scale` counts only for e4m3."""
    if name in DTYPES:
        data = values.to(DTYPES[name])
        return Stored(data.to(device), data.double(), {})
    if name in BLOCKS:
        blocks = gguf.quantize(values.float().numpy(), BLOCKS[name])
        meant = torch.from_numpy(gguf.dequantize(blocks, BLOCKS[name])).double()
        return Stored(torch.from_numpy(blocks).to(device), meant, {f"{side}_format": name})
    factors = torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32)[..., None, None]
    if factors.ndim > 2:  # q has a scale for each KV head too.
        factors = factors.repeat_interleave(values.size(1) // factors.size(-3), -3)
    data = (values.float() / factors).clamp(-448, 448).to(E4M3)
    given = scale.to(device) if torch.is_tensor(scale) else scale
    return Stored(data.to(device), data.double() * factors, {f"{side}_scale": given})


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)
