"""Evaluates a mask function that has no bounds, such as a prefix's or an image's, into a block mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask
from transformers.utils.import_utils import is_tracing

from anyattn._block_mask import BlockMask
from anyattn.torch._block_masks import from_pieces, unshared
from anyattn.torch._operators import is_transforming
from anyattn.transformers._bounds import Bounds, with_masks, with_padding


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Asked directly, the compiler of PyTorch 2.11 always says that it is."""
    return torch.compiler.is_exporting()


def evaluated(
    function: Callable[..., Any],
    padding: Tensor | None,
    sizes: dict[str, Any],
    shape: tuple[int, ...],
    device: torch.device,
    needs_tensor: bool,
) -> Bounds:
    """`sizes` has the other keywords of transformers' `sdpa_mask`."""
    # One query's mask is a row already. vmap cannot wait for its data, and an export must serve every length.
    if needs_tensor or shape[2] == 1 or is_transforming() or _is_exporting():
        return Bounds(visible=_as_booleans(function, padding, sizes))
    bounds = with_padding(Bounds(), padding, shape[3], sizes["kv_offset"])
    return with_masks(bounds, blocks=_as_blocks(function, sizes, shape, device))


def _as_booleans(function: Callable[..., Any], padding: Tensor | None, sizes: dict[str, Any]) -> Tensor:
    return sdpa_mask(mask_function=function, attention_mask=padding, allow_is_causal_skip=False, **sizes)  # type: ignore[return-value]


def _as_blocks(
    function: Callable[..., Any], sizes: dict[str, Any], shape: tuple[int, ...], device: torch.device
) -> BlockMask:
    """Outside a graph it takes a bounded piece at a time, and waits for the device to learn what each holds."""
    extents = (None if shape[0] == 1 else shape[0], None, shape[2], shape[3])
    if is_tracing(torch.empty(0, device=device)) or device.type == "meta":
        return unshared(_as_booleans(function, None, sizes), extents)

    def piece_of(box: tuple[slice, ...]) -> Tensor:
        batch, _, rows, keys = box
        own = {"batch_size": batch.stop - batch.start}
        own |= {"kv_length": keys.stop - keys.start, "kv_offset": sizes["kv_offset"] + keys.start}
        if "cache_position" in sizes:
            own["cache_position"] = sizes["cache_position"][rows]
        else:
            own |= {"q_length": rows.stop - rows.start, "q_offset": sizes["q_offset"] + rows.start}
        return _as_booleans(lambda index, *others: function(index + batch.start, *others), None, sizes | own)

    return from_pieces(shape, piece_of, device, extents)
