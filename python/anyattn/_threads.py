"""Decides which threads work on the CPU, and how many."""

import os
import sys

from anyattn import _native

_is_chosen = False
_has_met_tensors = False
_followed: int | None = None  # The pool was last sized from this thread count of PyTorch's.


def set_num_threads(n: int) -> None:
    """Has n threads of anyattn's own work on the CPU.

    0 restores the default. That is PyTorch's threads once it is imported. Otherwise it follows OMP_NUM_THREADS, or else
    is the number of CPUs that affinity and the cgroup quota allow.
    """
    global _is_chosen  # noqa: PLW0603
    _native.set_num_threads(n)
    _native.borrow_openmp(None)
    _is_chosen = n != 0
    _forget_pytorch()


def follow_pytorch(*, on_tensors: bool = True) -> None:
    """Takes PyTorch's threads, or their count. PyTorch announces no change, so every call on the host asks.

    Once its threads have started, PyTorch hangs in a forked child. So a program that has only imported it keeps to the
    pool.
    """
    global _followed, _has_met_tensors  # noqa: PLW0603
    if on_tensors and not _has_met_tensors:
        _has_met_tensors, _followed = True, None
    get_count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if _is_chosen or get_count is None or (count := get_count()) == _followed:
        return
    _followed = count
    _native.set_num_threads(0)
    # PyTorch's own default ignores a cgroup's quota, so it may only lower ours. With the variable it has no default.
    if count < _native.num_threads() or os.environ.get("OMP_NUM_THREADS"):
        _native.set_num_threads(count)
    # PyTorch's threads spin after each of its operations, and would keep the cores from the pool's.
    extension = sys.modules["torch"]._C
    borrows = _has_met_tensors and extension.has_openmp and count == _native.num_threads()
    _native.borrow_openmp(extension.__file__ if borrows else None)


def _forget_pytorch() -> None:
    global _followed  # noqa: PLW0603
    _followed = None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_pytorch)  # A child is often pinned to CPUs of its own.
