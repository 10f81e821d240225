"""What the package does to the process around it."""

import json
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import anyattn
from reference import operands


def run_python(source):
    prologue = "import os, sys\nimport numpy as np\nimport anyattn\n"
    command = [sys.executable, "-c", prologue + textwrap.dedent(source)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout


def test_numpy_users_never_import_pytorch():
    source = """
        x = np.ones((1, 1, 4, 8), np.float32)
        print(anyattn.attention(x, x, x).sum(), "torch" in sys.modules)
    """
    assert run_python(source).split() == ["32.0", "False"]


def test_a_forked_child_computes():
    source = """
        x = np.random.default_rng(0).standard_normal((2, 4, 256, 32), np.float32)
        anyattn.set_num_threads(2)
        expected = anyattn.attention(x, x, x)
        if os.fork() == 0:
            os._exit(0 if np.array_equal(anyattn.attention(x, x, x), expected) else 1)
        print(os.wait()[1])
    """
    assert run_python(source) == "0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_set_num_threads_sizes_the_pool():
    source = """
        x = np.ones((2, 8, 512, 32), np.float32)
        before = len(os.listdir("/proc/self/task"))
        for threads in (1, 3):
            anyattn.set_num_threads(threads)
            anyattn.attention(x, x, x)
            print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(source).split() == ["0", "2"]
    with pytest.raises(ValueError, match="-1"):
        anyattn.set_num_threads(-1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("length", "options"),
    [
        (8192, "{}"),
        (8192, "dict(mask=row > 0, bias=np.broadcast_to(row, (length, length)), softcap=9, dropout=0.1, seed=1)"),
        pytest.param(65536, "{}", marks=pytest.mark.slow),
    ],
    ids=["plain", "options", "long"],
)
def test_extra_memory_is_linear(length, options):
    source = f"""
        def peak():
            return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if "VmHWM" in line)

        length = {length}
        x, row = np.full((1, 1, length, 64), 0.1, np.float32), np.ones(length, np.float32)
        options = {options}
        anyattn.set_num_threads(2)
        before = peak()
        out, lse = anyattn.attention(x, x, x, return_lse=True, **options)
        anyattn.attention_backward(x, x, x, x, out, lse, **options)
        print(peak() - before - 4 * x.nbytes - lse.nbytes)
    """
    assert int(run_python(source)) < 100e6 * length / 65536


def test_other_threads_run_during_a_call():
    x = np.ones((1, 8, 2048, 64), np.float32)
    out = np.zeros_like(x)
    worker = threading.Thread(target=anyattn.attention, args=(x, x, x), kwargs={"out": out})
    saw_it_partly_written = False
    worker.start()
    while worker.is_alive():
        corners = out[0, :, ::256, 0].tobytes()  # one snapshot, under the GIL
        saw_it_partly_written |= 0 < np.count_nonzero(np.frombuffer(corners, np.float32)) < 64
    assert saw_it_partly_written


def test_threads_may_call_at_once(device):
    problems = [operands(device, lengths=(100 + index, 200)) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda inputs: anyattn.attention(*inputs), problems))
    assert all(torch.equal(out, anyattn.attention(*inputs)) for out, inputs in zip(outs, problems, strict=True))


def test_devices_are_those_of_the_command_that_the_package_carries():
    command = [sys.executable, "-m", "anyattn", "devices", "--json"]
    listed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    devices = anyattn.devices()
    assert devices[0].name == "cpu"
    for device in devices:
        assert all(json.dumps(text) in listed for text in (device.name, device.description, device.kernels[0]))
        assert anyattn.attention(*operands(), device=device).shape == (2, 4, 37, 32)
