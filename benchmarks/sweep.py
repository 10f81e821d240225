"""Races anyattn against PyTorch's back ends on seeded random calls, in both passes, and lists the lowest rows.

python benchmarks/sweep.py --device cuda --seed 7 --json sweep.json
python benchmarks/sweep.py --device cpu --count 20 --size 0.001

A row's name is an argument for compare.py, which replays it.
"""

import sys
from dataclasses import replace

from harness.draws import drawn
from harness.field import race_workload
from harness.session import Session, device_parser, milliseconds, positive
from harness.workloads import DTYPES, PASSES

SMALLEST_SIZE = 1e-4  # The shortest calls still fit in this share of the bounds.


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--count", type=positive, default=200, help="of calls (default: %(default)s)")
    parser.add_argument("--start", type=int, default=0, metavar="N", help="skip the first N of those calls")
    parser.add_argument("--size", type=float, default=1, help="scales the bounds on a call's work and memory")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES), help="to draw from (default: all)")
    parser.add_argument("--pass", dest="passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--sample-ms", type=milliseconds, default=1, help="of each sample (default: %(default)s)")
    parser.add_argument("--lowest", type=positive, default=20, metavar="N", help="rows to list (default: %(default)s)")
    parser.set_defaults(rounds=3, kernel=[""], blocks=[(0, 0)])
    arguments = parser.parse_args()
    if not 0 <= arguments.start < arguments.count:
        parser.error("--start must be at least 0, and less than --count")
    if not SMALLEST_SIZE <= arguments.size <= 1 / SMALLEST_SIZE:
        parser.error(f"--size must be from {SMALLEST_SIZE:g} to {1 / SMALLEST_SIZE:g}")
    session = Session(arguments)
    session.setting["seed"] = str(arguments.seed)
    session.explains_peers = False
    for number in range(arguments.start, arguments.count):
        call = drawn(arguments.seed, number, arguments.dtype, arguments.size)
        for which in arguments.passes:
            row = replace(call, only_pass=which)
            try:
                race_workload(session, replace(row, name=row.spelled()), str(call.dtype), which, None)
            except RuntimeError as error:  # After a fault on the GPU, the process cannot use it again.
                session.summarize(means=True, lowest=arguments.lowest)
                sys.exit(f"{error}\nThe sweep ended in {row.spelled()}; --start {number + 1} goes on after that call.")
    session.finish(means=True, lowest=arguments.lowest)


if __name__ == "__main__":
    main()
