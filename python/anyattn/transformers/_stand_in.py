"""Defines an object that models can use as a tensor, although it holds something else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class StandIn:
    """Builds the tensor that it stands for whenever a model computes with it.

    It is no subclass of Tensor, so that torch.compile sees through it, and gives the kernels what it holds.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.ndim, self.dtype, self.device = torch.Size(shape), len(shape), dtype, device
        self.edited: Tensor | None = None  # It holds the tensor once a model has written to it.

    def build(self) -> Tensor:
        raise NotImplementedError

    def tensor(self, operation: str = "") -> Tensor:
        """Returns the tensor to run an operation on. It is kept if the operation works in place."""
        if self.edited is None and (operation == "__setitem__" or (operation[-1:] == "_" and operation[-2:] != "__")):
            self.edited = self.build().clone()
        return self.build() if self.edited is None else self.edited

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(name), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, arguments: Any = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        return function(*_real(arguments), **{name: _real(each) for name, each in (keywords or {}).items()})


def _real(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)([_real(each) for each in argument])
    return argument.tensor() if isinstance(argument, StandIn) else argument


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.tensor(name), name)(*_real(arguments))


# Python looks operators up on the class, so __getattr__ never sees them.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "and", "or", "xor")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "bool", "getitem", "setitem")
for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), *_OTHERS):
    setattr(StandIn, f"__{_name}__", _operator(f"__{_name}__"))
