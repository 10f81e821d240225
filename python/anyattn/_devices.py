from dataclasses import dataclass

from anyattn import _native


@dataclass(frozen=True)
class Device:
    """A device that can compute attention. `device=` takes it or its name."""

    name: str
    description: str
    kernels: tuple[str, ...]

    def __str__(self) -> str:
        return self.name


def devices() -> list[Device]:
    """Lists the devices of this machine, the CPU first."""
    return [Device(found.name, found.description, tuple(found.kernels)) for found in _native.devices()]


def set_num_threads(n: int) -> None:
    """Sets how many threads work on the CPU. 0 restores the default: what affinity and the cgroup quota allow."""
    _native.set_num_threads(n)
