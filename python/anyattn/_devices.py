from dataclasses import dataclass

from anyattn import _native


@dataclass(frozen=True)
class Device:
    """Describes a device that can compute attention. `device=` takes it or its name."""

    name: str
    description: str
    kernels: tuple[str, ...]

    def __str__(self) -> str:
        return self.name


def devices() -> list[Device]:
    """Lists the devices of this machine, the CPU first."""
    return [Device(found.name, found.description, tuple(found.kernels)) for found in _native.devices()]
