import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_dtensors_on_a_mesh_of_four_processes(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    worker = Path(__file__).with_name("sharded_worker.py")
    subprocess.run([*torchrun, "--nproc-per-node", "4", worker], check=True, timeout=600)
