"""Times masks in each form that states them, and the relative bias, and measures the memory of long masks.

python benchmarks/masks.py --device cuda
python benchmarks/masks.py --device cuda documents prefix --no-flex --forms ranges    # nothing is compiled
python benchmarks/masks.py --device cpu quarter --pass forward
"""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import anyattn
from anyattn._tuning import Tuning
from anyattn.torch._block_masks import from_pieces
from harness.contenders import Contender, flex, ours, step_of
from harness.session import Session, kernel_parser, positive
from harness.workloads import Inputs, Workload, select

# These hold at 16384 tokens, and the first two scale with the length.
DOCUMENT, PREFIX, NEIGHBOURS = 1777, 3000, 16
T5_BUCKETS, T5_RADIUS = 32, 128

FORMS = ("ranges", "blocks", "dense")
LONG, SMALL = "1,16384,16384,16,16,128", "1,2048,2048,4,4,64"


class Mask(NamedTuple):
    visible: Callable[[Tensor, Tensor], Tensor]  # It takes the indices of queries and keys.
    ranges: Callable[[Tensor], Tensor] | None  # It takes the indices of the queries.

    def mask_mod(self) -> Callable[..., Tensor]:
        visible = self.visible
        return lambda _batch, _head, query, key: visible(query, key)


def _one_range(lo: Callable[[Tensor], Tensor], hi: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda query: torch.stack([lo(query), hi(query)], -1)


def documents(length: int) -> Mask:
    size = max(DOCUMENT * length // 16384, 1)
    return Mask(
        lambda query, key: (query // size == key // size) & (key <= query),
        _one_range(lambda query: query // size * size, lambda query: query + 1),
    )


def prefix(length: int) -> Mask:
    size = PREFIX * length // 16384
    return Mask(
        lambda query, key: (key < size) | (key <= query),
        _one_range(torch.zeros_like, lambda query: (query + 1).clamp(min=size)),
    )


def neighbourhood(length: int) -> Mask:
    """A token of a square grid sees 33 by 33 others, which would take 33 ranges."""
    side = math.isqrt(length)

    def visible(query: Tensor, key: Tensor) -> Tensor:
        return ((query // side - key // side).abs() <= NEIGHBOURS) & ((query % side - key % side).abs() <= NEIGHBOURS)

    return Mask(visible, None)


def quarter(length: int) -> Mask:
    size = -(-length // 4)
    return Mask(
        lambda query, key: query // size == key // size,
        _one_range(lambda query: query // size * size, lambda query: (query // size + 1) * size),
    )


def t5_table(heads: int, device: torch.device) -> Tensor:
    """Spreads random buckets, which are exact up to a distance of 8 and then logarithmic, over the distances."""
    distances, exact = torch.arange(-T5_RADIUS, T5_RADIUS + 1, device=device), T5_BUCKETS // 4
    far = exact + ((distances.abs().clamp(min=exact) / exact).log() / math.log(T5_RADIUS / exact) * exact).long()
    buckets = distances.abs().where(distances.abs() < exact, far.clamp(max=2 * exact - 1)) + (distances > 0) * 2 * exact
    return torch.randn(heads, T5_BUCKETS, device=device)[:, buckets]


@dataclasses.dataclass(frozen=True)
class Rows:
    workload: Workload
    inputs: Inputs
    tunings: dict[str, Tuning | None]
    arguments: argparse.Namespace

    def anyattn(self, form: str, flops: float, inputs: Inputs | None = None, **options: Any) -> list[Contender]:
        return [
            ours(f"{form}:{name}" if tuning else form, inputs or self.inputs, flops, tuning, **options)
            for name, tuning in self.tunings.items()
        ]

    def unmasked(self, name: str) -> Contender:
        return dataclasses.replace(ours(name, self.inputs, self.workload.flops()), comparable=False)

    def dense(self, mask: Mask) -> Tensor:
        tokens = torch.arange(self.workload.q_len, dtype=torch.int32, device=self.inputs.q.device)
        return mask.visible(tokens[:, None], tokens)

    def in_forms(self, mask: Mask, dense: Tensor, flops: float) -> Iterator[Contender]:
        for form in self.arguments.forms:
            if form == "ranges" and mask.ranges is not None:
                tokens = torch.arange(self.workload.q_len, dtype=torch.int32, device=dense.device)
                yield from self.anyattn(form, flops, key_ranges=mask.ranges(tokens))
            elif form == "blocks" or (form == "ranges" and "blocks" not in self.arguments.forms):
                yield from self.anyattn("blocks", flops, block_mask=anyattn.BlockMask.from_dense(dense))
            elif form == "dense":
                yield from self.anyattn(form, flops, mask=dense)

    def against_flex(self, make: Callable[[int], Mask]) -> list[Contender]:
        mask = make(self.workload.q_len)
        dense = self.dense(mask)
        flops = self.workload.flops(int(dense.count_nonzero()))
        peers = [flex(self.inputs, flops, mask.mask_mod(), None)] if self.arguments.flex else []
        return [*self.in_forms(mask, dense, flops), *peers]

    def quarter(self) -> list[Contender]:
        """Four documents hide 3/4 of the pairs. All count every pair's FLOPs, so the ratios compare times."""
        mask = quarter(self.workload.q_len)
        return [*self.in_forms(mask, self.dense(mask), self.workload.flops()), self.unmasked("no-mask")]

    def causal(self) -> list[Contender]:
        dense, flops = self.dense(Mask(lambda query, key: key <= query, None)), self.workload.flops() / 2
        return [*self.anyattn("dense", flops, mask=dense), ours("causal", self.inputs, flops, causal=True)]

    def relative(self) -> list[Contender]:
        """The table gets its gradient. The same values as a dense bias check the results."""
        length, flops = self.workload.q_len, self.workload.flops()
        inputs = dataclasses.replace(self.inputs, bias=t5_table(self.workload.heads, self.inputs.q.device))
        columns = torch.arange(1 - length, length, device=inputs.q.device).clamp(-T5_RADIUS, T5_RADIUS) + T5_RADIUS

        def spread_out(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
            return anyattn.attention(q, k, v, bias=table.index_select(1, columns).unfold(1, length, 1).flip(1))

        dense = Contender("dense-bias", partial(step_of, spread_out, inputs), flops, ours=True)
        return [*self.anyattn("relative", flops, inputs, bias_name="relative_bias"), self.unmasked("no-bias"), dense]


# Each row has its contenders, and its workloads on a GPU.
ROWS: dict[str, tuple[Callable[[Rows], list[Contender]], list[str]]] = {
    **{make.__name__: (partial(Rows.against_flex, make=make), [LONG]) for make in (documents, prefix, neighbourhood)},
    "causal": (Rows.causal, ["d128-4k"]),
    "relative": (Rows.relative, ["d64-4k", "d128-4k"]),
    "quarter": (Rows.quarter, ["d128-4k"]),
}


def workspace_bytes(inputs: Inputs, **options: Any) -> list[int]:
    """Returns each pass's peak memory beyond its operands and results."""
    torch.cuda.reset_peak_memory_stats()
    out, lse = anyattn.attention(inputs.q, inputs.k, inputs.v, return_lse=True, **options)
    forward = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    _gradients = anyattn.attention_backward(inputs.d_out, inputs.q, inputs.k, inputs.v, out, lse, **options)
    return [forward, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()]


def print_memory(length: int, dtype: str, device: torch.device) -> None:
    inputs = Inputs.random(Workload("", 1, length, length, 1, 1, 64), dtype, device)
    tokens, shape = torch.arange(length, dtype=torch.int32, device=device), (1, 1, length, length)

    def report(name: str, stored: int, **options: Any) -> None:
        forward, backward = ((stored + each) / 1e6 for each in workspace_bytes(inputs, **options))
        print(f"{name:16} {stored / 1e6:5.1f} MB; with workspace, {forward:5.1f} forward and {backward:5.1f} backward")

    def piece(mask: Mask, box: tuple[slice, ...]) -> Tensor:
        return mask.visible(tokens[box[2], None], tokens[box[3]])[None, None]

    print(f"Memory of a mask at {inputs.q.shape[2]} tokens, with one head of 64 in {dtype}:")
    report("no mask", 0)
    for make in (documents, prefix):
        mask = make(length)
        assert mask.ranges is not None
        ranges, blocks = mask.ranges(tokens), from_pieces(shape, partial(piece, mask), device, shape)
        report(f"{make.__name__} ranges", ranges.nbytes, key_ranges=ranges)
        report(f"{make.__name__} blocks", blocks.nbytes, block_mask=blocks)


def main() -> None:
    parser = kernel_parser(__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)} and, on a GPU, memory; default: all")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS, help="ratios are those of the first")
    parser.add_argument("--flex", action=argparse.BooleanOptionalAction, help="race FlexAttention; default: on a GPU")
    parser.add_argument("--workload", help=f"a name or a shape for every row; default on the CPU: {SMALL}")
    parser.add_argument("--memory-length", type=positive, default=2**17, help="default: %(default)s")
    arguments = parser.parse_args()
    on_gpu = arguments.device.type == "cuda"
    known = [*ROWS, "memory"] if on_gpu else list(ROWS)
    if unknown := set(arguments.rows) - set(known):
        parser.error(f"there is no row {', '.join(sorted(unknown))} on this device")
    arguments.flex = on_gpu if arguments.flex is None else arguments.flex
    given = select(parser, [arguments.workload or SMALL]) if arguments.workload or not on_gpu else []
    if any(each.causal or each.q_len != each.kv_len for each in given):
        parser.error("--workload must not be causal, and must have as many queries as keys")
    session = Session(arguments)
    for dtype in session.dtypes:
        for name in arguments.rows or known:
            if name == "memory":
                print_memory(arguments.memory_length, dtype, session.device)
                continue
            contenders_of, usual = ROWS[name]
            workloads = given or select(parser, usual)
            for workload in workloads:
                inputs = Inputs.random(workload, dtype, session.device)
                contenders = contenders_of(Rows(workload, inputs, session.tunings, arguments))
                for which in arguments.passes:
                    session.race(name if len(workloads) == 1 else f"{name}-{workload.name}", dtype, which, contenders)
    session.finish(means=False)


if __name__ == "__main__":
    main()
