"""Times anyattn beside PyTorch's attention back ends, and beside ONNX Runtime on the CPU where it is installed.

python benchmarks/compare.py small --device cpu --threads 2
python benchmarks/compare.py models steps --device cuda
python benchmarks/compare.py large --device cuda --peers cudnn flash flash-4 --json large.json
python benchmarks/compare.py 4,4096,4096,16,16,128,causal --blocks 128x64 128x128 --peers flash
python benchmarks/compare.py 64,49,49,3,3,32,bias,dtype=f16,pass=backward
"""

from harness.field import PEERS, race_workload
from harness.session import Session, kernel_parser, positive
from harness.workloads import SYNTAX, select


def main() -> None:
    parser = kernel_parser(__doc__)
    parser.add_argument("workloads", nargs="*", default=["small"], help=f"suites, workloads or {SYNTAX}")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, help="pytorch is its own choice, and deterministic is anyattn's backward"
    )
    parser.add_argument("--lowest", type=positive, default=1, metavar="N", help="rows to list (default: %(default)s)")
    arguments = parser.parse_args()
    workloads = select(parser, arguments.workloads, with_options=True)
    session = Session(arguments)
    for dtype in session.dtypes:
        for which in arguments.passes:
            for workload in workloads:
                # A workload with a dtype of its own runs once.
                if which in workload.passes and (workload.dtype is None or dtype == session.dtypes[0]):
                    race_workload(session, workload, workload.dtype or dtype, which, arguments.peers)
    session.finish(means=True, lowest=arguments.lowest)


if __name__ == "__main__":
    main()
