"""Times anyattn's options, each beside the best other way to get it, or beside our own call without it.

python benchmarks/options.py --device cuda bias document padding alibi varlen deterministic
python benchmarks/options.py --device cuda softcap window    # these wait for FlexAttention to compile
python benchmarks/options.py --device cpu bias --pass forward
"""

import dataclasses
import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn._tuning import Tuning
from harness.contenders import Contender, flex, ours, pytorch
from harness.session import Session, kernel_parser
from harness.workloads import Inputs, Workload, select

SOFTCAP = 30.0
WINDOW = 1024
DOCUMENTS = 4
VARLEN_LENGTHS = (100, 4000)


@dataclasses.dataclass(frozen=True)
class Cases:
    workload: Workload  # This must not be causal, and must have as many queries as keys.
    inputs: Inputs
    tunings: dict[str, Tuning | None]

    @property
    def causal_flops(self) -> float:
        return self.workload.flops() / 2

    def anyattn(self, inputs: Inputs, flops: float, **options: Any) -> list[Contender]:
        return [ours(name, inputs, flops, tuning, **options) for name, tuning in self.tunings.items()]

    def baseline(self, name: str, flops: float, *, comparable: bool = False, **options: Any) -> Contender:
        """Makes an anyattn call the baseline. By default it solves another problem, so its results are not compared."""
        tuning = next(iter(self.tunings.values()))
        return dataclasses.replace(ours(name, self.inputs, flops, tuning, **options), comparable=comparable)

    def softcap(self) -> list[Contender]:
        def visible(_entry: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return key <= query

        def capped(score: Tensor, _entry: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
            return SOFTCAP * torch.tanh(score / SOFTCAP)

        flops = self.causal_flops
        return [
            *self.anyattn(self.inputs, flops, causal=True, softcap=SOFTCAP),
            flex(self.inputs, flops, visible, capped),
        ]

    def window(self) -> list[Contender]:
        def visible(_entry: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query - key < WINDOW)

        flops = self.workload.flops(sum(min(row + 1, WINDOW) for row in range(self.workload.q_len)))
        return [
            *self.anyattn(self.inputs, flops, causal=True, window=(WINDOW - 1, None)),
            flex(self.inputs, flops, visible, None),
        ]

    def bias(self) -> list[Contender]:
        """Uses one bias for each head, shared across the batch, as a relative position bias is."""
        q, flops = self.inputs.q, self.workload.flops()
        bias = torch.randn(1, q.size(1), q.size(2), q.size(2), dtype=q.dtype, device=q.device)
        peers = ("efficient", "cudnn") if q.is_cuda else ("pytorch",)
        return [
            *self.anyattn(self.inputs, flops, bias=bias),
            *(pytorch(peer, dataclasses.replace(self.inputs, mask=bias), flops) for peer in peers),
        ]

    def document(self) -> list[Contender]:
        """Times a document mask beside an all-true one. Both count every pair's FLOPs, so the ratio compares times."""
        length, flops = self.workload.q_len, self.workload.flops()
        documents = torch.arange(length, device=self.inputs.q.device) * DOCUMENTS // length
        mask = documents[:, None] == documents
        return [
            *self.anyattn(self.inputs, flops, mask=mask),
            self.baseline("all-true", flops, mask=torch.ones_like(mask)),
        ]

    def padding(self) -> list[Contender]:
        """Times a (B, 1, 1, Lk) mask that hides nothing, as a batch of equal lengths has, beside the plain call."""
        workload, flops = self.workload, self.workload.flops()
        mask = torch.ones(workload.batch, 1, 1, workload.kv_len, dtype=torch.bool, device=self.inputs.q.device)
        return [*self.anyattn(self.inputs, flops, mask=mask), self.baseline("plain", flops, comparable=True)]

    def alibi(self) -> list[Contender]:
        """Uses the ALiBi paper's slopes, which fall geometrically to 2^-8."""
        heads, flops = self.workload.heads, self.workload.flops()
        slopes = torch.logspace(-8 / heads, -8, heads, base=2, device=self.inputs.q.device)
        return [*self.anyattn(self.inputs, flops, alibi_slopes=slopes), self.baseline("plain", flops)]

    def varlen(self) -> list[Contender]:
        """Splits the dense batch's tokens into a causal varlen batch of random lengths, with no maximum given."""
        total, draw, offsets = self.workload.batch * self.workload.q_len, random.Random(0), [0]
        while offsets[-1] < total:
            offsets.append(min(offsets[-1] + draw.randint(*VARLEN_LENGTHS), total))
        pairs = sum((end - begin) ** 2 / 2 for begin, end in itertools.pairwise(offsets))
        dense = (self.inputs.q, self.inputs.k, self.inputs.v, self.inputs.d_out)
        inputs = Inputs(*(tensor.transpose(1, 2).flatten(0, 1).contiguous() for tensor in dense))
        bounds = torch.tensor(offsets, dtype=torch.int32, device=inputs.q.device)
        flops = self.workload.flops(pairs / self.workload.batch)
        return [
            *self.anyattn(inputs, flops, cu_seqlens_q=bounds, cu_seqlens_k=bounds, causal=True),
            self.baseline("dense-causal", self.causal_flops, causal=True),
        ]

    def deterministic(self) -> list[Contender]:
        flops = self.causal_flops
        default = self.baseline("default", flops, comparable=True, causal=True)
        return [*self.anyattn(self.inputs, flops, causal=True, deterministic=True), default]


CASES: dict[str, Callable[[Cases], list[Contender]]] = {
    case.__name__: case
    for case in (
        Cases.bias,
        Cases.document,
        Cases.padding,
        Cases.alibi,
        Cases.varlen,
        Cases.deterministic,
        Cases.softcap,
        Cases.window,
    )
}
COMPILED = ("softcap", "window")  # These wait for FlexAttention to compile.


def main() -> None:
    parser = kernel_parser(__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all, less the last two on the CPU")
    parser.add_argument("--workload", help="a name or a shape; default: d128-4k on a GPU, whisper-1500 on the CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    on_gpu = arguments.device.type == "cuda"
    workloads = select(parser, [arguments.workload or ("d128-4k" if on_gpu else "whisper-1500")])
    if len(workloads) != 1 or workloads[0].causal or workloads[0].q_len != workloads[0].kv_len:
        parser.error("--workload must be one workload that is not causal, with as many queries as keys")
    session = Session(arguments)
    for dtype in session.dtypes:
        cases = Cases(workloads[0], Inputs.random(workloads[0], dtype, session.device), session.tunings)
        for name in arguments.cases or [case for case in CASES if on_gpu or case not in COMPILED]:
            for which in arguments.passes:
                if name != "deterministic" or which == "backward":
                    session.race(name, dtype, which, CASES[name](cases))
    session.finish(means=False)


if __name__ == "__main__":
    main()
