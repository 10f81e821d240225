"""Times what an eager call costs the host, beside PyTorch's, on a problem so small that the device keeps up.

Each row's ratio is anyattn's calls a second over PyTorch's. "recorded" is a forward pass that autograd records, and "both"
adds the backward pass. The last three rows give the same for PyTorch's own function under anyattn.patch().
"""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from harness.contenders import Attend, Contender, Step
from harness.session import Session, device_parser
from harness.workloads import Inputs, Workload

ATTENDS: dict[str, Attend] = {
    "anyattn": partial(anyattn.attention, causal=True),
    "pytorch": partial(scaled_dot_product_attention, is_causal=True),
}


def prepare(attend: Attend, inputs: Inputs, mode: str, _backward: bool) -> Step:
    operands = [tensor.detach().requires_grad_(mode != "forward") for tensor in (inputs.q, inputs.k, inputs.v)]
    if mode == "both":
        return lambda: torch.autograd.grad(attend(*operands), operands, inputs.d_out)
    return lambda: (attend(*operands).detach(),) if mode == "recorded" else (attend(*operands),)


def main() -> None:
    session = Session(device_parser(__doc__).parse_args())
    inputs = Inputs.random(Workload("least", 1, 2, 2, 1, 1, 64, True), session.usual_dtype, session.device)
    for mode in ("forward", "recorded", "both"):  # "recorded" is a forward pass that autograd records.
        field = [
            Contender(name, partial(prepare, attend, inputs, mode), 0, ours=name != "pytorch")
            for name, attend in ATTENDS.items()
        ]
        session.race_by_wall_time("host time", mode, field, sample_seconds=0.02)
    session.finish(means=False)


if __name__ == "__main__":
    main()
