"""Times what an eager call costs the host, beside PyTorch's, on a problem so small that the device keeps up.

"recorded" is a forward pass that autograd records, and "both" adds the backward pass. The first rows time
anyattn.attention, and the next PyTorch's function under anyattn.patch(). "operator" is torch.ops.anyattn.forward, which
every call would take without anyattn's private questions to PyTorch. The last rows time its other private hooks.

On a GPU most of "both" is the hand-over to autograd's thread, whose cost wanders. So the rounds are many and short, and
each ratio is the median of the rounds' own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn._options import Options
from anyattn.torch import _autograd, _operators
from harness.contenders import Attend, Contender
from harness.session import Session, device_parser
from harness.timers import Step
from harness.workloads import Inputs, Workload

MODES = ("forward", "recorded", "both")
WARM_UP = 300  # A plan reaches its final form within this many runs.
OURS = partial(anyattn.attention, causal=True)
PYTORCHS = partial(scaled_dot_product_attention, is_causal=True)


def operator(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _operators.forward({"q": q, "k": k, "v": v}, Options(causal=True))[0]


@contextmanager
def patched() -> Iterator[None]:
    with anyattn.patch() as handle:
        yield
    if handle.declined or not handle.calls:
        raise RuntimeError(f"the calls went to PyTorch: {handle}")


def prepare(attend: Attend, inputs: Inputs, mode: str, _backward: bool) -> Step:
    operands = [tensor.detach().requires_grad_(mode != "forward") for tensor in (inputs.q, inputs.k, inputs.v)]
    steps: dict[str, Step] = {
        "forward": lambda: (attend(*operands),),
        "recorded": lambda: (attend(*operands).detach(),),
        "both": lambda: torch.autograd.grad(attend(*operands), operands, inputs.d_out),
    }
    for _ in range(WARM_UP):
        steps[mode]()
    return steps[mode]


class Nothing(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, *_tensors: Tensor) -> None:
        """Does nothing, so that only the way to it is timed."""


def hooks(*tensors: Tensor) -> dict[str, tuple[Callable[[], Any], Callable[[], Any]]]:
    """Pairs each private hook with the public way to the same end."""
    return {
        "tangents": (_operators.is_forward_mode, lambda: [unpack_dual(each) for each in tensors]),
        "apply": (partial(_autograd.bare_apply(Nothing), *tensors), partial(Nothing.apply, *tensors)),
    }


def main() -> None:
    parser = device_parser(__doc__)
    parser.set_defaults(rounds=31)
    session = Session(parser.parse_args())
    race = partial(session.race_by_wall_time, sample_seconds=0.005)
    inputs = Inputs.random(Workload("least", 1, 2, 2, 1, 1, 64, causal=True), session.usual_dtype, session.device)

    def contender(name: str, attend: Attend, mode: str, **rest: Any) -> Contender:
        return Contender(name, partial(prepare, attend, inputs, mode), 0, ours=name != "pytorch", **rest)

    def way(name: str, work: Callable[[], Any]) -> Contender:
        return Contender(name, lambda _: work, 0, ours=True, comparable=False)

    for mode in MODES:
        attends: dict[str, Attend] = {"anyattn": OURS, "pytorch": PYTORCHS, "operator": operator}
        race("host time", mode, [contender(name, attend, mode) for name, attend in attends.items()])
    for mode in MODES:
        field = [contender("patched", PYTORCHS, mode, context=patched), contender("pytorch", PYTORCHS, mode)]
        race("under patch()", mode, field)
    for name, (private, public) in hooks(inputs.q, inputs.k, inputs.v).items():
        race("hook", name, [way("private", private), way("public", public)])
    session.finish(means=False)


if __name__ == "__main__":
    main()
