"""Finds all that a mask_mod depends on, by recording the operations of one call of it.

It may read tensors and numbers from closures, globals and attributes, but they all reach it through those operations.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyattn.torch._block_masks import is_readable


class UnreadableError(Exception):
    """The mask holds or reads a tensor whose values the host cannot have."""


def _is_number(index: object) -> bool:
    return isinstance(index, Tensor) and index.ndim == 0 and index.dtype != torch.bool


def _reads_values(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    return not (name == "__get__" or name.startswith("new_") or name.endswith("_like"))


class Recording(TorchFunctionMode):
    """Two recordings with equal `steps` are of the same function of the four indices."""

    def __init__(self, mask_mod: Callable[..., Any], device: torch.device, beside: Sequence[Any]) -> None:
        """The steps also describe the values `beside`."""
        super().__init__()
        indices = torch.zeros(4, dtype=torch.int64, device=device).unbind()
        self._tensors: list[Tensor] = [*indices]  # While they are held, no other tensor gets their ids or addresses.
        self._numbers = {id(index): number for number, index in enumerate(indices)}
        self._read: set[int] = set()
        self.steps = [self._described(beside, False)]
        with self:
            result = mask_mod(*indices)
        self.steps.append(self._described(result, True))

    def reads(self, axis: int) -> bool:
        """Tells whether the result may depend on the index along this axis."""
        return axis in self._read

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.steps.append((function, self._described((args, kwargs), _reads_values(function))))
        if function is Tensor.__getitem__:  # Reading an index would wait for a GPU, and any element will do.
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(0 if _is_number(index) else index for index in indices)
        result = function(*args, **kwargs or {})
        for each in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(each, Tensor):
                self._numbers.setdefault(id(each), len(self._tensors))
                self._tensors.append(each)
        return result

    def _described(self, value: Any, is_read: bool) -> Any:
        if isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, slice):
            value = slice, value.start, value.stop, value.step
        if isinstance(value, (tuple, list)):
            return [self._described(each, is_read) for each in value]
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, hashlib.sha256(np.ascontiguousarray(value).data).digest()
        if not isinstance(value, Tensor):
            return value
        if (number := self._numbers.get(id(value))) is None:
            return self._captured(value)
        if is_read:
            self._read.add(number)
        return Tensor, number

    def _captured(self, tensor: Tensor) -> Any:
        """A version counter spares waiting for a GPU, but a tensor from inference mode has none."""
        if not is_readable(tensor):
            raise UnreadableError
        if tensor.is_cpu or tensor.is_inference():
            stored = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
            return tensor.shape, tensor.dtype, tensor.device, self._described(stored, False)
        self._tensors.append(tensor.detach())
        return tensor.shape, tensor.dtype, tensor.stride(), tensor.data_ptr(), tensor._version
