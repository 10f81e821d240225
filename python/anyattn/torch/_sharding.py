"""Runs a pass on DTensors, each rank on its own sequences and heads. Any other sharding is gathered first."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._axes import BATCH, HEADS, batch_and_head_axes
from anyattn._operands import GRADIENT_OF, Operands
from anyattn._options import Options

_SOURCE_OF = {gradient: name for name, gradient in GRADIENT_OF.items()}


def _module() -> Any:
    """It takes a second to import, and a program that has a DTensor has done so."""
    return sys.modules.get("torch.distributed.tensor")


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor" and isinstance(tensor, _module().DTensor)


def _is_even(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> bool:
    parts = [1] * len(shape)
    for index, placement in enumerate(placements):
        if placement.is_shard():
            parts[placement.dim] *= mesh.size(index)
    return all(size % count == 0 for size, count in zip(shape, parts, strict=True))


def holds_whole_sequences(tensor: Any) -> bool:
    """Tells whether each rank has as many whole sequences and heads of a bhsd DTensor."""
    allowed = (_module().Replicate(), _module().Shard(0), _module().Shard(1))
    is_allowed = tensor.ndim == 4 and all(placement in allowed for placement in tensor.placements)
    return is_allowed and _is_even(tensor.shape, tensor.device_mesh, tensor.placements)


class _Split:
    """Says whether each axis of the mesh divides the batch, the heads or nothing. q's placements decide."""

    def __init__(self, inputs: Operands, layout: str, mesh: Any) -> None:
        q, k = inputs["q"], inputs["k"]
        self.mesh, self.layout = mesh, layout
        axes = batch_and_head_axes("q", q.ndim, layout)
        self.sizes = [1 if axis is None else q.size(axis) for axis in axes]
        roles = [role for role in (BATCH, HEADS) if axes[role] is not None and self.sizes[role] > 1]
        if "page_table" in inputs:  # Any sequence may use any page.
            roles = [role for role in roles if role != BATCH]
        role_of_axis = {axes[role]: role for role in roles}
        self.roles = [
            role_of_axis.get(placement.dim) if type(placement) is _module().Shard else None
            for placement in self.distributed(q).placements
        ]
        # A query head must stay with its KV head.
        parts = math.prod([mesh.size(index) for index, role in enumerate(self.roles) if role == HEADS])
        kv_heads = k.size(batch_and_head_axes("k", k.ndim, layout)[HEADS])
        if kv_heads not in (1, self.sizes[HEADS]) and kv_heads % parts:
            self.roles = [None if role == HEADS else role for role in self.roles]

    def distributed(self, tensor: Tensor) -> Any:
        """Every rank has the whole of a plain tensor."""
        return tensor if is_distributed(tensor) else _module().DTensor.from_local(tensor, self.mesh)

    def placements(self, name: str, shape: tuple[int, ...], is_gradient: bool = False) -> list[Any]:
        """Ranks share an operand that lacks the divided axis, and each then has a part of its gradient's sum."""
        module, axes, placements = _module(), batch_and_head_axes(name, len(shape), self.layout), []
        for role in self.roles:
            axis = None if role is None else axes[role]
            if axis is not None and shape[axis] > 1:
                placements.append(module.Shard(axis))
            else:
                placements.append(module.Partial() if is_gradient and role is not None else module.Replicate())
        return placements

    def local(self, name: str, tensor: Tensor) -> Any:
        placed = self.distributed(tensor).redistribute(self.mesh, self.placements(name, tensor.shape))
        return placed.to_local(grad_placements=self.placements(name, tensor.shape, True))

    def whole(self, name: str, local: Tensor, shape: tuple[int, ...]) -> Any:
        placements = self.placements(_SOURCE_OF.get(name, name), shape, name in _SOURCE_OF)
        if _is_even(shape, self.mesh, placements):
            return _module().DTensor.from_local(local, self.mesh, placements)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return _module().DTensor.from_local(
            local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=strides
        )

    def seed(self, seed: Any) -> Any:
        """Dropout counts sequences and heads from each shard's first, so each shard needs a seed of its own."""
        shard = 0
        for index, role in enumerate(self.roles):
            if role is not None:
                shard = shard * self.mesh.size(index) + self.mesh.get_local_rank(index)
        return seed ^ shard


def mesh_of(inputs: Operands) -> Any:
    """Returns None unless an operand is a DTensor."""
    for tensor in inputs.values():
        if is_distributed(tensor):
            return tensor.device_mesh
    return None


def run(
    inputs: Operands, options: Options, shapes: dict[str, Any], local_pass: Callable[[Operands, Options], Operands]
) -> Operands:
    """Returns the results that `shapes` names, as DTensors of those shapes."""
    module, mesh = _module(), mesh_of(inputs)
    for name in ("q", "k"):
        if inputs[name].ndim not in (3, 4):
            raise ValueError(f"{name} has shape {tuple(inputs[name].shape)}, but needs 4 axes, or 3 in a varlen batch")
    split = _Split(inputs, options.layout, mesh)
    local = {name: split.local(name, tensor) for name, tensor in inputs.items()}
    if "seed" in inputs:  # Replicas must drop alike, even where each rank has drawn a seed of its own.
        seeds = module.DTensor.from_local(local["seed"], mesh, [module.Partial("max")] * mesh.ndim)
        local["seed"] = split.seed(seeds.full_tensor())
    elif options.seed_value is not None:
        options = options._replace(seed_value=split.seed(options.seed_value))
    results = local_pass(local, options)
    return {name: split.whole(name, results[name], shape) for name, shape in shapes.items()}
