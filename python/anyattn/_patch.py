"""Puts anyattn under a PyTorch program that does not know of it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

from anyattn import _native

_lock = threading.RLock()
_active: list[Patch] = []


class _Shared:
    """A change to the process is made for the first patch that needs it, and undone with the last."""

    def __init__(self, install: Callable[[], Callable[[], object]]) -> None:
        self._install, self._users = install, 0

    def __enter__(self) -> None:
        if self._users == 0:
            self._undo = self._install()
        self._users += 1

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if self._users == 0:
            self._undo()


def _count_declined(reason: str) -> None:
    for handle in tuple(_active):  # It takes no lock, which a forked child might inherit from another thread.
        handle.declined[reason] += 1


def _override_pytorch() -> Callable[[], object]:
    from anyattn.torch import _override  # noqa: PLC0415 (Importing anyattn must not import PyTorch.)

    return _override.install(_count_declined)


def _include_mps() -> Callable[[], object]:
    from anyattn.torch import _override  # noqa: PLC0415

    return _override.include_mps()


def _stand_in_for_flash_attn() -> Callable[[], object]:
    from anyattn import _flash_stand_in  # noqa: PLC0415

    return _flash_stand_in.install()


_PYTORCH, _MPS, _FLASH_ATTN = _Shared(_override_pytorch), _Shared(_include_mps), _Shared(_stand_in_for_flash_attn)


class Patch:
    """Is what `anyattn.patch` returns. As a context manager, it undoes the patch on leaving.

    Attributes:
        declined: This counts the calls that were left to PyTorch, by their reason.
    """

    def __init__(self, flash_attn: bool, mps: bool) -> None:
        self.declined: Counter[str] = Counter()
        self._first_call = _native.forward_passes()
        self._last_call: int | None = None
        with _lock, ExitStack() as changes:
            changes.enter_context(_PYTORCH)
            if mps:
                changes.enter_context(_MPS)
            if flash_attn:
                changes.enter_context(_FLASH_ATTN)
            self._changes = changes.pop_all()
            _active.append(self)

    @property
    def calls(self) -> int:
        """Counts the forward passes that anyattn has run while the patch was in place."""
        return (_native.forward_passes() if self._last_call is None else self._last_call) - self._first_call

    def undo(self) -> None:
        """Gives attention back to PyTorch, unless another patch is still in place. The counts stay."""
        with _lock:
            if self._last_call is None:
                self._last_call = _native.forward_passes()
                _active.remove(self)
                self._changes.close()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<anyattn patch: calls={self.calls}, declined={dict(self.declined)}>"


def patch(flash_attn: bool = False, *, mps: bool = False) -> Patch:
    """Runs PyTorch's attention on anyattn, in every thread of this process, until the result's `undo` is called.

    That covers torch.nn.functional.scaled_dot_product_attention, however it was imported, and nn.MultiheadAttention and
    the nn.Transformer layers where no weights are asked for. A call that anyattn does not cover goes to PyTorch.

    Args:
        flash_attn: Where flash-attn is not installed, anyattn also stands in for it.
        mps: anyattn also takes the calls on Apple's GPUs, where it has not been timed.
    """
    return Patch(flash_attn, mps)
