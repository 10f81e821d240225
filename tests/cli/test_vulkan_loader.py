"""The loader's drivers are found. If Vulkan is missing, the reason is given and the CPU still works."""

import json
import os
from pathlib import Path

import pytest

from built import IS_WINDOWS

pytestmark = pytest.mark.skipif(IS_WINDOWS, reason="Wine has a Vulkan loader of its own")


@pytest.fixture(autouse=True)
def _vulkan(cli):
    if not any(device["name"] == "vulkan:0" for device in cli.json("devices")["devices"]):
        pytest.skip("anyattn has no Vulkan device")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"LD_LIBRARY_PATH": "."}, "the Vulkan loader did not load: "),
        ({"VK_DRIVER_FILES": "absent.json"}, "no driver is installed"),
        ({"VK_LAYER_PATH": ".", "ANYATTN_VULKAN_VALIDATION": "1"}, "the validation layer did not load"),
    ],
)
def test_the_reason_is_given(cli, settings, reason):
    (cli.folder / "libvulkan.so.1").touch()
    broken = os.environ | settings
    lines = cli("devices", env=broken).stdout.splitlines()
    assert lines[0].startswith("cpu: ")
    assert any(line.startswith("vulkan: unavailable: ") and reason in line for line in lines)
    assert reason in cli("check", "--device", "vulkan", env=broken, status=3).stderr


@pytest.mark.skipif("ANYATTN_HAS_LAVAPIPE" not in os.environ, reason="there is no lavapipe")
def test_a_portability_driver_is_listed(cli):
    """The loader shows such a driver, as MoltenVK is, only to a program that asks for them."""
    original = Path(os.environ["VK_ADD_DRIVER_FILES"].split(os.pathsep)[0])
    driver = json.loads(original.read_text())["ICD"] | {"is_portability_driver": True}
    manifest = cli.folder / "portability.json"
    manifest.write_text(json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    environment = os.environ | {"VK_DRIVER_FILES": str(manifest)}
    assert "vulkan:0: llvmpipe" in cli("devices", env=environment).stdout
