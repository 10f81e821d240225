import pytest

import anyattn


def require_device(backend):
    if not any(device.name == f"{backend}:0" for device in anyattn.devices()):
        pytest.skip(f"anyattn has no {backend} device")
