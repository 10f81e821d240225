"""Keeps the processes of a torch.distributed world, and runs a test's function on all of them."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PATIENCE = 300  # A rank that has not answered after so many seconds counts as hung.
_GROUP_TIMEOUT = datetime.timedelta(seconds=4 * PATIENCE)  # It is longer, so that it cannot pass for a prompt error.

# Each rank is a fork of one server, which has imported PyTorch and the compiler that checkpointing needs.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "anyattn.torch", "pytest"])


def _serve(pipe, rank, count, device, store):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, store.as_uri(), _GROUP_TIMEOUT, count, rank)
    # The smaller groups are made of the last ranks, so that a rank in them differs from the rank in the world.
    groups = {size: dist.new_group(range(count - size, count), _GROUP_TIMEOUT) for size in range(1, count)}
    while True:
        function, size, arguments = pipe.recv()
        torch.manual_seed(0)  # Every rank draws the same whole sequence.
        try:
            pipe.send((function(groups.get(size), device, *arguments), None))
        except BaseException:  # pytest's failures are no Exception.
            pipe.send((None, traceback.format_exc()))


class Ranks:
    """The processes start with the first call, and anew after one that failed."""

    def __init__(self, count, device, make_folder):
        self.count, self.device, self.make_folder = count, device, make_folder
        self.processes, self.pipes = [], []

    def _start(self):
        store = self.make_folder() / "store"
        for rank in range(self.count):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, rank, self.count, self.device, store), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self.processes, self.pipes = [], []

    def run(self, size, function, *arguments):
        """Calls `function(group, device, *arguments)` on `size` ranks. A rank that dies gives "died" for its result."""
        if not self.processes:
            self._start()
        pipes, results = self.pipes[self.count - size :], {}
        try:
            for pipe in pipes:
                pipe.send((function, size, arguments))
            while pending := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(pending, PATIENCE)
                assert ready, f"ranks {[pipes.index(pipe) for pipe in pending]} hang"
                for pipe in ready:
                    try:
                        results[pipe], failure = pipe.recv()
                    except EOFError:
                        results[pipe], failure = "died", None
                    assert failure is None, f"rank {pipes.index(pipe)} failed:\n{failure}"
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in pipes]

    def check(self, size, function, *arguments):
        """Runs a function that only asserts."""
        assert self.run(size, function, *arguments) == [None] * size


def torchrun(processes, script, *arguments):
    """Runs a script of the repository over the loopback interface, and returns what it printed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", str(processes), Path(__file__).parents[2] / script, *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=2 * PATIENCE, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
