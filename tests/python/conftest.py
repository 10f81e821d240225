import runpy
import sys
from pathlib import Path

import pytest
import torch

from devices import require_device

# The tensors are small, and on a busy machine PyTorch's threads spend far longer waiting for one another than working.
torch.set_num_threads(1)


def _require_cuda():
    require_device("cuda")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        _require_cuda()
    return request.param


@pytest.fixture(params=["cuda"])
def cuda(request):
    _require_cuda()
    return request.param


@pytest.fixture(params=["cpu", "cuda", "vulkan", "webgpu", "metal"])
def backend(request):
    """Gives a name for `device=`, to which host arrays are copied."""
    if request.param != "cpu":
        require_device(request.param)
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def run_script(monkeypatch):
    """Gives the exit status. The script runs in this process, which has imported PyTorch already."""

    def run(path, *arguments):
        script = Path(__file__).parents[2] / path
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            runpy.run_path(str(script), run_name="__main__")
        return exited.value.code

    return run
