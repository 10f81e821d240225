"""Runs a command with a software Vulkan device and the validation layer, which it first installs from conda-forge.

Usage: lavapipe.py COMMAND...
"""

import os
import platform
import sys

from tooling import ROOT, Build, Venv, install_environment, require

PACKAGES = (
    "mesa-lavapipe=26.2.3",
    "libvulkan-loader=1.4.357.0",
    "vulkan-validation-layers=1.4.341.0",
    "spirv-tools=2026.4",
)
FOLDER = ROOT / "build/lavapipe"
IS_OFFERED = (sys.platform, platform.machine()) == ("linux", "x86_64")


def install(venv: Venv, channel: str = "conda-forge") -> None:
    install_environment(venv, FOLDER, PACKAGES, channel)


def activate() -> None:
    """Makes lavapipe visible to later commands. The system's own Vulkan devices stay in the list, ahead of it."""
    searched = {
        "LD_LIBRARY_PATH": "lib",  # lavapipe's LLVM needs a newer C++ library than the system may have.
        "VK_ADD_DRIVER_FILES": "share/vulkan/icd.d/lvp_icd.x86_64.json",
        "VK_ADD_LAYER_PATH": "share/vulkan/explicit_layer.d",
    }
    for name, place in searched.items():
        os.environ[name] = os.pathsep.join(filter(None, [str(FOLDER / place), os.environ.get(name)]))
    os.environ["PATH"] += f"{os.pathsep}{FOLDER / 'bin'}"
    os.environ.setdefault("ANYATTN_VULKAN_VALIDATION", "1")
    os.environ["ANYATTN_HAS_LAVAPIPE"] = "1"  # With this set, tests that find no device fail instead of being skipped.


def set_up(build: Build, venv: Venv) -> None:
    """Installs and activates lavapipe, unless the build has no shaders or may not download."""
    if IS_OFFERED and build.may_download() and "vulkan" in build.backends():
        require("install lavapipe", lambda: install(venv, build.setting("ANYATTN_CONDA_CHANNEL")))
        activate()
        # These devices must start, or their tests would be skipped. Since validation is requested, Vulkan starts only
        # if the validation layer loads.
        expected = {f"{backend}:0" for backend in ("vulkan", "webgpu") if backend in build.backends()}
        require(f"start {' and '.join(sorted(expected))}", lambda: expected <= set(build.devices()))


def main() -> None:
    if len(sys.argv) < 2 or not IS_OFFERED:
        sys.exit(__doc__ if IS_OFFERED else "This script needs Linux on x86-64")
    install(Venv())
    activate()
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
