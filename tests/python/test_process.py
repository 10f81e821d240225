"""Tests what the package does to the process around it."""

import json
import os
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

# This call would take many minutes, in little memory.
ENDLESS = """
def endless(backward=False, **options):
    x = np.broadcast_to(np.float32(1), (1, 1, 2**20, 1))
    if backward:
        anyattn.attention_backward(x, x, x, x, x, x[..., 0], **options)
    else:
        anyattn.attention(x[:, :, :4096], *[np.broadcast_to(np.float32(1), (1, 1, 2**30 - 1, 1))] * 2)
"""
PROLOGUE = "import os, signal, sys, threading, time\nimport numpy as np\nimport anyattn\n" + ENDLESS


def run_python(source, prologue=PROLOGUE, **variables):
    """Threads are as on a machine of the process's own, unless `variables` say otherwise."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")} | variables
    command = [sys.executable, "-c", prologue + textwrap.dedent(source)]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout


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


def test_a_call_on_arrays_leaves_pytorch_usable_in_a_forked_child():
    source = """
        import torch

        anyattn.attention(*[np.ones((2, 4, 256, 32), np.float32)] * 3)
        if os.fork() == 0:
            signal.alarm(100)
            os._exit(0 if torch.zeros(2**20).exp().all() else 1)
        print(os.wait()[1])
    """
    assert run_python(source, OMP_NUM_THREADS="2") == "0\n"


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


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_pool_follows_omp_num_threads_and_pytorch_until_it_is_set():
    source = """
        def threads_started():
            before = len(os.listdir("/proc/self/task"))
            anyattn.attention(*[np.ones((2, 8, 256, 32), np.float32)] * 3)
            return len(os.listdir("/proc/self/task")) - before

        print(threads_started())
        import torch
        for set_count, count in ((torch.set_num_threads, 2), (anyattn.set_num_threads, 3), (torch.set_num_threads, 5)):
            set_count(count)
            print(threads_started())
        anyattn.set_num_threads(0)
        print(threads_started())
    """
    assert run_python(source, OMP_NUM_THREADS="1").split() == ["0", "1", "1", "0", "2"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' times from /proc")
def test_pytorchs_own_threads_do_the_work():
    source = """
        import time
        import torch

        def ticks():
            tasks = os.listdir("/proc/self/task")
            return {task: int(open(f"/proc/self/task/{task}/stat").read().split()[13]) for task in tasks}

        torch.set_num_threads(2)
        q, k = torch.ones(1, 1, 1, 64), torch.ones(1, 1, 1, 64).expand(1, 1, 2**24, 64)
        torch.ones(2**20).exp()
        before = None
        while before != (before := ticks()):  # PyTorch 2.8 starts a second pool, which spins for a while.
            time.sleep(0.1)
        anyattn.attention(q, k, k)  # Only split-KV can give a second thread any of this.
        after = ticks()
        print(after.keys() == before.keys(), sum(after[task] > before[task] for task in before))
    """
    variables = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
    assert run_python(source, **variables).split() == ["True", "2"]


@pytest.mark.parametrize("imports_first", [True, False])
def test_a_child_of_a_parent_that_used_pytorchs_threads_computes(imports_first):
    source = f"""
        import os, signal, torch

        x = torch.ones(2, 4, 256, 32)
        torch.ones(2**20).exp()
        if {imports_first}:
            import anyattn
            anyattn.attention(x, x, x)
        if os.fork() == 0:
            import anyattn
            signal.alarm(100)
            os._exit(0 if abs(anyattn.attention(x, x, x).numpy() - 1).max() < 1e-5 else 1)
        print(os.wait()[1])
    """
    assert run_python(source, prologue="", OMP_NUM_THREADS="2") == "0\n"


def test_a_signal_handler_may_fork_and_stop_a_call_on_pytorchs_threads():
    source = """
        import torch

        def handle(*_):
            if os.fork() == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(100)
            raise TimeoutError

        parent, x = os.getpid(), np.ones((2, 4, 256, 32), np.float32)
        anyattn.attention(*[torch.from_numpy(x)] * 3)
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            endless()
        except TimeoutError:
            is_right = np.allclose(anyattn.attention(x, x, x), 1)
        if os.getpid() != parent:
            os._exit(0 if is_right else 1)
        print(is_right, os.wait()[1])
    """
    assert run_python(source, OMP_NUM_THREADS="2").split() == ["True", "0"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads affinities")
def test_openmps_pinning_does_not_reach_the_pool_and_pytorchs_count_does():
    source = """
        allowed = os.sched_getaffinity(0)
        import torch

        def cpus_of_new_threads():
            before = set(os.listdir("/proc/self/task"))
            anyattn.attention(*[np.ones((2, 8, 256, 32), np.float32)] * 3)
            return [os.sched_getaffinity(int(task)) for task in set(os.listdir("/proc/self/task")) - before]

        torch.set_num_threads(1)
        print(len(os.sched_getaffinity(0)), cpus_of_new_threads())
        anyattn.set_num_threads(2)
        print(cpus_of_new_threads() == [allowed])
    """
    assert run_python(source, OMP_PROC_BIND="true").split() == ["1", "[]", "True"]


def test_the_interpreter_exits_while_daemon_threads_are_in_calls():
    source = """
        class SlowExit:  # The short calls return while the interpreter is finalizing.
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        def short_calls(attention=anyattn.attention, x=np.ones((1, 2, 512, 32), np.float32)):
            while True:
                attention(x, x, x)

        sys.modules["slow_exit"] = SlowExit()
        anyattn.set_num_threads(1)
        for target in (endless, short_calls):
            threading.Thread(target=target, daemon=True).start()
        time.sleep(0.2)
        print("exiting")
    """
    assert run_python(source) == "exiting\n"


def test_ctrl_c_ends_a_long_call():
    source = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.ones((2, 4, 256, 32), np.float32)
        bias = {"bias": np.zeros(1, np.float32), "bias_grad": True}
        for threads, options in ((1, {}), (3, {}), (3, {"backward": True}), (2, {"backward": True, **bias})):
            anyattn.set_num_threads(threads)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                endless(**options)
            except KeyboardInterrupt:
                print(np.allclose(anyattn.attention(x, x, x), 1))
    """
    assert run_python(source).split() == ["True"] * 4


def test_a_signal_handler_may_compute_and_let_the_call_go_on():
    source = """
        def handle(*_):
            results.append(anyattn.attention(x, x, x))
            if len(results) == 2:
                raise TimeoutError
            signal.setitimer(signal.ITIMER_REAL, 0.05)

        x, results = np.ones((2, 4, 256, 32), np.float32), []
        anyattn.set_num_threads(2)
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            endless()
        except TimeoutError:
            print(np.allclose(results, 1))
    """
    assert run_python(source) == "True\n"


def test_a_short_call_and_a_fork_do_not_wait_for_a_long_call():
    source = """
        x = np.ones((2, 4, 256, 32), np.float32)
        anyattn.set_num_threads(2)
        long_call = threading.Thread(target=endless, kwargs={"backward": True}, daemon=True)
        long_call.start()
        time.sleep(0.2)
        if os.fork() == 0:
            os._exit(0 if np.allclose(anyattn.attention(x, x, x), 1) else 1)
        print(np.allclose(anyattn.attention(x, x, x), 1), os.wait()[1], long_call.is_alive())
    """
    assert run_python(source).split() == ["True", "0", "True"]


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
        corners = out[0, :, ::256, 0].tobytes()  # This takes one snapshot, under the GIL.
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
