"""Checks a rank's arguments, compares them with those of the other ranks, and brings them to one form."""

import operator
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyattn import _block_mask
from anyattn._arguments import OPERAND_OF, parse, type_name
from anyattn._attention import attention
from anyattn._operands import Operands
from anyattn.torch._dispatch import autocast
from anyattn.torch._operators import is_transforming
from anyattn.torch._parallel.partition import require_offsets
from anyattn.torch._parallel.peers import Peers
from anyattn.torch._sharding import is_distributed
from anyattn.torch._tensors import QUANTISED, TENSORS

_Result = TypeVar("_Result")

# These are the operands with a number for each sequence, and those with one for each pair of a query and a key.
PER_SEQUENCE = ("q_lengths", "kv_lengths", "kv_starts", "q_offsets")
PER_PAIR = ("mask", "bias")

_NUMBERS = ("scale", "softcap", "deterministic", "batch_invariant", "device")
_TAKEN = {*_NUMBERS, *PER_SEQUENCE, *PER_PAIR, "layout", "causal", "window", "q_offset", "alibi_slopes", "sinks"}
_TAKEN |= {"key_ranges", "relative_bias"}
_WITHOUT_EFFECT = ("dropout", "seed")  # They may be given, as long as dropout is 0.


def as_varlen(bhsd: Tensor) -> Tensor:
    """Views a batch of one as (tokens, heads, head dim)."""
    return bhsd.squeeze(0).transpose(0, 1)


def from_varlen(varlen: Tensor) -> Tensor:
    return varlen.transpose(0, 1)[None]


def window_of(per_pair: Tensor, rows: slice, keys: slice) -> Tensor:
    """Slices the last two of a mask's or a bias's four axes, unless they are broadcast."""
    return per_pair[..., slice(None) if per_pair.size(2) == 1 else rows, slice(None) if per_pair.size(3) == 1 else keys]


def _require_plain_tensors(function: str, arguments: Mapping[str, Any]) -> None:
    """These would otherwise fail in the middle of a transfer, which loses the group."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            continue
        if is_distributed(value):
            raise TypeError(f"{name} is a DTensor, but {function} takes plain tensors, such as to_local() gives")
        if forward_ad.unpack_dual(value).tangent is not None:
            raise ValueError(f"{name} has a tangent, but {function} has no forward-mode derivative")


class Call:
    """q, k and v are this rank's shards as bhsd views, with a batch of one if they are packed.

    Everything else describes the whole sequence.
    """

    def __init__(self, function: str, ranks: int, shards: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
        for name, tensor in shards.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is a {type_name(tensor)}, but must be a torch.Tensor")
        _require_plain_tensors(function, {**shards, **keywords})
        self.function, self.ranks = function, ranks
        self._parse(dict(shards), dict(keywords))
        self._check_shards()
        self._check_sequences()
        self._check_pairs()
        self._check_ranges()
        self._check_block_mask()
        self._check_options()

    def _parse(self, inputs: Operands, keywords: dict[str, Any]) -> None:
        self.return_lse = bool(keywords.pop("return_lse", False))
        if (cu_seqlens := keywords.pop("cu_seqlens", None)) is not None:
            inputs["cu_seqlens_q"] = TENSORS.converted("cu_seqlens_q", cu_seqlens, "int32", inputs["q"])
        self.block_mask = keywords.pop("block_mask", None)  # It fits the whole call, and not this rank's shards.
        self.options = parse(TENSORS, inputs, keywords)
        if self.options.dropout:
            raise ValueError(f"{self.function} takes no dropout, because a shard cannot draw the whole call's pattern")
        for name, value in keywords.items():
            if value is not None and name not in _TAKEN and name not in _WITHOUT_EFFECT:
                raise ValueError(f"{self.function} takes no {name}")
        if self.options.layout not in ("bhsd", "bshd"):
            raise ValueError(f"layout is {self.options.layout!r}, but must be 'bhsd' or 'bshd'")
        inputs.pop("seed", None)
        autocast(inputs)
        self.cu_seqlens: Tensor | None = inputs.pop("cu_seqlens_q", None)
        self.shapes = {name: list(inputs[name].shape) for name in "qkv"}
        self.q, self.k, self.v = (self._as_bhsd(name, inputs.pop(name)) for name in "qkv")
        self.operands: dict[str, Tensor] = inputs
        self.numbers = {name: getattr(self.options, name) for name in _NUMBERS}
        window = self.options.window_left, self.options.window_right
        self.band: dict[str, Any] = {"causal": self.options.causal, "window": window}

    def _as_bhsd(self, name: str, shard: Tensor) -> Tensor:
        is_packed, axes = self.cu_seqlens is not None, len(self.shapes["q"])
        if is_packed and shard.ndim == axes == 3:
            return from_varlen(shard)
        if shard.ndim == axes == 4 and (not is_packed or shard.size(0) == 1):
            return shard.transpose(1, 2) if self.options.layout == "bshd" else shard
        needed = "3 axes (tokens, heads, head dim), or 4 with a batch of 1" if is_packed else "4 axes"
        raise ValueError(f"{name} has shape {tuple(shard.shape)}, but q, k and v all need {needed}")

    def _check_shards(self) -> None:
        q, k, v = self.q, self.k, self.v
        if k.dtype in QUANTISED:
            raise ValueError(f"k is {k.dtype}, but {self.function} takes no quantised operands")
        for name, tensor in {"q": q, "v": v}.items():
            if tensor.dtype != k.dtype:
                raise ValueError(f"{name} is {tensor.dtype}, but must be {k.dtype}, as k is")
        if v.shape[:3] != k.shape[:3] or q.size(0) != k.size(0):
            shapes = ", ".join(f"{name} has shape {tuple(shape)}" for name, shape in self.shapes.items())
            raise ValueError(f"{shapes}, but they need one batch size, and k and v the same heads and length")
        if self.cu_seqlens is not None and q.size(2) != k.size(2):
            raise ValueError(f"q has {q.size(2)} tokens and k {k.size(2)}, but with cu_seqlens they need as many")

    @property
    def sequences(self) -> int:
        return self.q.size(0) if self.cu_seqlens is None else self.cu_seqlens.numel() - 1

    def _check_sequences(self) -> None:
        if self.cu_seqlens is not None and (self.cu_seqlens.is_cpu or self.cu_seqlens.ndim != 1 or self.sequences < 0):
            require_offsets(self.cu_seqlens.cpu().numpy().astype(np.int64), self.ranks * self.q.size(2))
        if "q_offsets" in self.operands and not self.operands["q_offsets"].ndim:
            self.operands["q_offsets"] = self.operands["q_offsets"].expand(self.sequences)
        for name in PER_SEQUENCE:
            if name in self.operands and (shape := tuple(self.operands[name].shape)) != (self.sequences,):
                raise ValueError(
                    f"{name} has shape {shape}, but must have a number for each of {self.sequences} sequences"
                )

    @property
    def _whole(self) -> tuple[int, ...]:
        return (*self.q.shape[:2], self.ranks * self.q.size(2), self.ranks * self.k.size(2))

    def _give_four_axes(self, name: str, whole: tuple[int, ...]) -> None:
        given = self.operands[name]
        padded = given[(None,) * (4 - given.ndim)]
        if padded.ndim > 4 or any(size not in (1, full) for size, full in zip(padded.shape, whole, strict=True)):
            raise ValueError(f"{name} has shape {tuple(given.shape)}, but must broadcast to the whole call's {whole}")
        self.operands[name] = padded

    def _check_pairs(self) -> None:
        for name in PER_PAIR:
            if name not in self.operands:
                continue
            if self.cu_seqlens is not None:
                raise ValueError(f"{name} is given with cu_seqlens, but packed documents take no mask or bias")
            self._give_four_axes(name, self._whole)

    def _check_ranges(self) -> None:
        if (ranges := self.operands.get("key_ranges")) is not None:
            self._give_four_axes("key_ranges", (*self._whole[:3], ranges.size(-1) if ranges.ndim else 2))

    def _check_block_mask(self) -> None:
        if self.block_mask is None:
            return
        if self.cu_seqlens is not None:
            raise ValueError("block_mask is given with cu_seqlens, but packed documents take only key_ranges")
        self.block_mask = _block_mask.for_call(self.block_mask, self._whole)

    def _check_options(self) -> None:
        """A call without tokens has the library refuse what it would refuse later, when other ranks depend on this."""
        q, k, v = (each.new_empty(self.sequences, each.size(1), 0, each.size(3)) for each in (self.q, self.k, self.v))
        operands: dict[str, Any] = {
            name: window_of(tensor, slice(0), slice(0)) if name in PER_PAIR else tensor
            for name, tensor in self.operands.items()
            if name not in PER_SEQUENCE
        }
        if "key_ranges" in operands:
            operands["key_ranges"] = operands["key_ranges"][:, :, :0]
        with torch.no_grad():
            attention(q, k, v, q_offset=self.options.q_offset, **operands, **self.numbers, **self.band)
        if "alibi_slopes" in (learnt := self._learnt()):
            raise ValueError("alibi_slopes requires a gradient, but gets none; detach it, or learn a bias instead")
        if learnt and "bias" in operands and operands["bias"].dtype not in (self.k.dtype, torch.float32):
            raise ValueError(f"bias is {operands['bias'].dtype}, but backward needs float32 or k's {self.k.dtype}")

    def _learnt(self) -> list[str]:
        """Names what autograd differentiates. The shards count as one, because their gradients travel together."""
        named = {"the shards": (self.q, self.k, self.v)} | {name: (each,) for name, each in self.operands.items()}
        found = [name for name, tensors in named.items() if any(each.requires_grad for each in tensors)]
        return sorted(found) if torch.is_grad_enabled() else []

    def read_indices(self) -> None:
        """Brings the offsets and lengths to the host, which waits for those that lie on a GPU."""
        if self.cu_seqlens is not None:
            self.cu_seqlens = self.cu_seqlens.cpu()
        self.operands |= {name: self.operands[name].cpu() for name in PER_SEQUENCE if name in self.operands}
        self._check_sequences()

    def keywords(self) -> dict[str, Any]:
        """Returns the options of the same call on one device, apart from the layout."""
        keyword_of = {operand: keyword for keyword, operand in OPERAND_OF.items()}
        operands = {keyword_of.get(name, name): tensor for name, tensor in self.operands.items()}
        return {"q_offset": self.options.q_offset, **self.numbers, **self.band, **operands}

    def statement(self) -> dict[str, str]:
        """Returns what must be the same on every rank."""
        integers = {name: getattr(self.options, name) for name in ("window_left", "window_right", "q_offset")}
        floats = {"scale": self.options.scale, "softcap": self.options.softcap}
        arrays = self.operands if self.cu_seqlens is None else self.operands | {"cu_seqlens": self.cu_seqlens}
        stated = {
            "function": self.function,
            **self.shapes,
            "dtype": self.k.dtype,
            "device type": self.q.device.type,
            "layout": self.options.layout,
            **{name: bool(getattr(self.options, name)) for name in ("causal", "deterministic", "batch_invariant")},
            "return_lse": self.return_lse,
            **{name: operator.index(value) for name, value in integers.items() if value is not None},
            **{name: float(value) for name, value in floats.items() if value is not None},
            **{name: _summary(name, tensor) for name, tensor in arrays.items()},
            **({} if self.block_mask is None else {"block_mask": f"of shape {list(self.block_mask.shape)}"}),
            "gradients for": ", ".join(self._learnt()) or "nothing",
        }
        return {name: str(value) for name, value in stated.items()}

    def results(self, out: Tensor, lse: Tensor | None) -> Any:
        """Takes bhsd results, and returns them in the form that q was given in."""
        if len(self.shapes["q"]) == 3:
            out, lse = as_varlen(out), None if lse is None else lse.squeeze(0)
        elif self.options.layout == "bshd":
            out = out.transpose(1, 2)
        return (out, lse) if self.return_lse else out


def _summary(name: str, tensor: Tensor) -> str:
    """The values count where reading them neither waits for a GPU nor takes long."""
    shape = f"of shape {list(tensor.shape)}"
    if name in PER_PAIR or name == "key_ranges" or not tensor.is_cpu:
        return shape
    return f"{shape} and checksum {zlib.crc32(tensor.detach().numpy().tobytes()):08x}"


def agreed(peers: Peers, q: object, prepare: Callable[[], tuple[_Result, Mapping[str, str]]]) -> _Result:
    """`prepare` gives a result and a statement. Every rank raises if it does on any, or if the statements differ."""
    if is_transforming():  # Not even a refusal could be sent.
        raise ValueError("ring_attention and ulysses_attention do not run under torch.func or vmap; use torch.autograd")
    device = q.device if isinstance(q, Tensor) else None
    try:
        result, statement = prepare()
    except Exception as error:
        peers.refuse(error, device)
        raise
    peers.require_agreement(statement, device)
    return result
