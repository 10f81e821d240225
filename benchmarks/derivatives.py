"""Times a JVP and a double backward against unfused PyTorch, and measures their memory at a great length.

"jvp" gives out and its tangent. "double" is a whole step with a gradient penalty: forward, backward with create_graph,
and backward over that. "math" is PyTorch's unfused back end, which computes in f32, and "naive" is softmax(q kᵀ) v in
the operands' dtype. A step's memory is the most that PyTorch's allocator holds beyond the step's inputs, so it includes
the results.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from harness.contenders import Attend, Contender
from harness.session import Session, device_parser
from harness.timers import Step
from harness.workloads import DTYPES, Inputs, Workload, select


def math(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def naive(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
    scores = (q * q.size(-1) ** -0.5) @ k.mT
    if causal:
        scores = scores.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    return scores.softmax(-1) @ v  # type: ignore[no-any-return]


def ours(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return anyattn.attention(q, k, v, causal=causal, q_offset=0)


def jvp(attend: Attend, inputs: Inputs, directions: Inputs) -> Sequence[Tensor]:
    return torch.func.jvp(attend, (inputs.q, inputs.k, inputs.v), (directions.q, directions.k, directions.v))


def double(attend: Attend, inputs: Inputs, directions: Inputs) -> Sequence[Tensor]:
    leaves = [each.detach().requires_grad_() for each in (inputs.q, inputs.k, inputs.v)]
    out = attend(*leaves)
    first = torch.autograd.grad(out, leaves, out * inputs.d_out, create_graph=True)
    return torch.autograd.grad(first, leaves, (directions.q, directions.k, directions.v))


STEPS = {"jvp": jvp, "double": double}


def contender(attend: Callable[..., Tensor], which: str, workload: Workload, operands: Sequence[Inputs]) -> Contender:
    def step() -> Sequence[Tensor]:
        results = STEPS[which](partial(attend, causal=workload.causal), *operands)
        if results[0].is_cuda:
            torch.cuda.synchronize()  # The time is wall time, since launches are part of the cost.
        return results

    is_ours = attend is ours
    return Contender("anyattn" if is_ours else attend.__name__, lambda _: step, 0, ours=is_ours)


def peak_bytes(step: Step, on_gpu: bool) -> int:
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(int(event.nbytes()) for event in sorted(events, key=lambda event: event.start_ns())))


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("workloads", nargs="*", default=["1,4096,4096,16,16,64", "1,4096,4096,16,16,64,causal"])
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, help="default: f32 on the CPU, bf16 on a GPU")
    parser.add_argument("--memory-length", type=int, default=65536, help="of one head of 64 in f32; 0 skips it")
    arguments = parser.parse_args()
    workloads, session = select(parser, arguments.workloads), Session(arguments)
    for workload in workloads:
        for dtype in session.dtypes:
            operands = [Inputs.random(workload, dtype, session.device) for _ in range(2)]
            for which in STEPS:
                field = [contender(attend, which, workload, operands) for attend in (ours, math, naive)]
                session.race_by_wall_time(workload.name, which, field, 0.1, dtype)
    if length := arguments.memory_length:
        workload = Workload("memory", 1, length, length, 1, 1, 64)
        operands = [Inputs.random(workload, "f32", session.device) for _ in range(2)]
        for which in STEPS:
            peak = peak_bytes(contender(ours, which, workload, operands).prepare(False), session.on_gpu)
            print(f"{which} at (1, 1, {length}, 64) in f32 takes {peak / 1e6:.0f} MB", flush=True)
    session.finish(means=False)


if __name__ == "__main__":
    main()
