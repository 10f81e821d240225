"""Times anyattn.jax.dot_product_attention beside jax.nn's, which is cuDNN's on a GPU and XLA's own on the CPU.

python benchmarks/jax_nn.py large --device cuda
taskset -c 0,1 python benchmarks/jax_nn.py small --device cpu --threads 2

Each pass is one jitted function, and backward leaves forward out. A sample is wall time, on a GPU that of many queued
calls. XLA takes every CPU that the process may use, whatever --threads says.
"""

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from anyattn.jax import dot_product_attention
from harness.contenders import Contender
from harness.race import race
from harness.session import Session, device_parser
from harness.timers import Timer, host_timer
from harness.workloads import DTYPES, PASSES, Inputs, select

_SAMPLE_SECONDS = 0.05


class Pass:
    """Calling it gives PyTorch's view of the results, which the harness compares. `launch` leaves that cost out."""

    def __init__(self, attend: Callable[..., Any], operands: Sequence[jax.Array], backward: bool) -> None:
        *primals, d_out = operands
        if backward:
            pull_back = jax.jit(lambda *arrays: jax.vjp(attend, *arrays)[1])(*primals)
            self.launch = partial(jax.jit(lambda function, cotangent: function(cotangent)), pull_back, d_out)
        else:
            self.launch = partial(jax.jit(lambda *arrays: (attend(*arrays),)), *primals)

    def __call__(self) -> Sequence[Tensor]:
        return [from_dlpack(each) for each in jax.block_until_ready(self.launch())]


def waiting_timer(step: Any) -> Timer:
    return host_timer(lambda: jax.block_until_ready(step.launch()), 2 * _SAMPLE_SECONDS)


def queueing_timer(step: Any) -> Timer:
    def seconds(calls: int) -> float:
        begin = time.perf_counter()
        for _ in range(calls - 1):
            step.launch()
        jax.block_until_ready(step.launch())
        return (time.perf_counter() - begin) / calls

    return partial(seconds, math.ceil(_SAMPLE_SECONDS / seconds(2)))


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch makes the operands.
    parser = device_parser(__doc__)
    parser.add_argument("workloads", nargs="*", default=["small"])
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, help="default: f32 on the CPU, bf16 on a GPU")
    arguments = parser.parse_args()
    workloads, session = select(parser, arguments.workloads), Session(arguments)
    session.setting["jax"] = jax.__version__
    peer, timer = ("cudnn", queueing_timer) if session.on_gpu else ("xla", waiting_timer)
    functions: dict[str, Callable[..., Any]] = {"anyattn": dot_product_attention, peer: jax.nn.dot_product_attention}
    for dtype in session.dtypes:
        for workload in workloads:
            inputs = Inputs.random(workload, dtype, session.device)
            tensors = (inputs.q, inputs.k, inputs.v, inputs.d_out)
            operands = [jnp.from_dlpack(each.transpose(1, 2).contiguous()) for each in tensors]
            field = []
            for name, function in functions.items():
                attend = partial(function, is_causal=workload.causal, implementation=peer)
                field.append(Contender(name, partial(Pass, attend, operands), workload.flops(), ours=name != peer))
            for which in PASSES:
                session.record(workload.name, dtype, which, race(field, which == "backward", arguments.rounds, timer))
    session.finish(means=True)


if __name__ == "__main__":
    main()
