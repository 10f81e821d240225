import subprocess
import sys
from pathlib import Path

import pytest
import torch


def launch(device, processes):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    worker = Path(__file__).with_name("ring_worker.py")
    subprocess.run([*torchrun, "--nproc-per-node", str(processes), worker, device], check=True, timeout=300)


def test_gloo_rings_of_one_to_four_processes(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    launch("cpu", 4)


@pytest.mark.slow
def test_nccl_rings_of_up_to_four_devices(cuda, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    launch(cuda, min(torch.cuda.device_count(), 4))
