"""Each way in which Vulkan can be missing is reported with its reason, and leaves the CPU working."""

import os

import pytest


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
