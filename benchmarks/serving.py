"""Times decoding as a server meets it: from scattered pages, and in a batch of very uneven lengths.

python benchmarks/serving.py --device cuda
python benchmarks/serving.py --device cpu --workloads decode-1x8k --lengths 8192 3x256
"""

import dataclasses

import torch
from torch import Tensor

from harness.contenders import Contender, ours
from harness.session import Session, kernel_parser, positive
from harness.workloads import DTYPES, Inputs, Workload, select


def counted_lengths(text: str) -> list[int]:
    count, _, length = text.rpartition("x")
    return [positive(length)] * positive(count or "1")


def scattered(cache: Tensor, places: Tensor, page_size: int) -> Tensor:
    """Scatters the cache's pages to `places` in bshd memory, as servers keep them, and returns a bhsd view."""
    rows = torch.nn.functional.pad(cache, (0, 0, 0, -cache.size(2) % page_size)).transpose(1, 2)
    pages = cache.new_empty(len(places), page_size, cache.size(1), cache.size(3))
    pages[places] = rows.reshape(pages.shape)
    return pages.transpose(1, 2)


def paged(session: Session, name: str, inputs: Inputs, lengths: list[int], page_size: int) -> list[Contender]:
    """Makes paged contenders, whose sequences take their pages in turn from the keys and values of `inputs`."""
    counts = [-(-length // page_size) for length in lengths]
    places = torch.randperm(sum(counts), device=session.device)
    pools = Inputs(inputs.q, scattered(inputs.k, places, page_size), scattered(inputs.v, places, page_size), inputs.q)
    table = torch.nn.utils.rnn.pad_sequence(list(places.int().split(counts)), batch_first=True)
    used = torch.tensor(lengths, dtype=torch.int32, device=session.device)
    flops = 4 * inputs.q[0].numel() * sum(lengths)
    return [
        ours(f"{name}:{kernel}" if tuning else name, pools, flops, tuning, page_table=table, kv_lengths=used)
        for kernel, tuning in session.tunings.items()
    ]


def race_pages(session: Session, workload: Workload, dtype: str, page_size: int) -> None:
    inputs = Inputs.random(workload, dtype, session.device)
    field = paged(session, "paged", inputs, [workload.kv_len] * workload.batch, page_size)
    field.append(ours("contiguous", inputs, field[0].flops))
    session.race(workload.name, dtype, "forward", field, 2 * inputs.k.nbytes)


def race_lengths(session: Session, model: Workload, lengths: list[int], dtype: str, page_size: int) -> None:
    """Times an uneven batch beside an even one. Both are paged, and read the same number of keys."""

    def contenders(name: str, each: list[int]) -> list[Contender]:
        rows = sum(length + -length % page_size for length in each)
        pool = Inputs.random(dataclasses.replace(model, batch=1, q_len=1, kv_len=rows), dtype, session.device)
        q = torch.randn_like(pool.q.repeat(len(each), 1, 1, 1))
        return paged(session, name, dataclasses.replace(pool, q=q), each, page_size)

    even = [(sum(lengths) + entry) // len(lengths) for entry in range(len(lengths))]
    field = [*contenders("uneven", lengths), dataclasses.replace(contenders("even", even)[0], comparable=False)]
    row_bytes = 2 * model.kv_heads * model.head_dim * DTYPES[dtype].itemsize
    session.race("uneven", dtype, "forward", field, row_bytes * sum(lengths))


def main() -> None:
    parser = kernel_parser(__doc__, backward=False)
    parser.add_argument(
        "--workloads", nargs="+", default=["decode"], help="the first also gives the uneven batch's heads"
    )
    parser.add_argument("--page-size", type=positive, default=16, help="default: %(default)s")
    parser.add_argument(
        "--lengths", nargs="+", type=counted_lengths, default=[[131072], [1024] * 63], help="default: 131072 63x1024"
    )
    arguments = parser.parse_args()
    workloads = select(parser, arguments.workloads)
    session = Session(arguments)
    for dtype in session.dtypes:
        for workload in workloads:
            race_pages(session, dataclasses.replace(workload, causal=False), dtype, arguments.page_size)
        lengths = [length for group in arguments.lengths for length in group]
        race_lengths(session, workloads[0], lengths, dtype, arguments.page_size)
    session.finish(means=True)


if __name__ == "__main__":
    main()
