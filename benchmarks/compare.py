"""Times anyattn beside PyTorch's attention back ends, and beside ONNX Runtime on the CPU where it is installed.

python benchmarks/compare.py small --device cpu --threads 2
python benchmarks/compare.py large --device cuda --peers cudnn flash flash-4 --json large.json
python benchmarks/compare.py 4,4096,4096,16,16,128,causal --blocks 128x64 128x128 --peers flash
"""

from importlib.util import find_spec

from harness.contenders import BACKENDS, Contender, ours, pytorch
from harness.session import Session, kernel_parser
from harness.workloads import Inputs, Workload, select

PEERS = (*BACKENDS, "flash-4", "pytorch", "onnxruntime", "deterministic")


def usual_peers(on_gpu: bool, dtype: str) -> list[str]:
    if on_gpu:
        return ["efficient"] if dtype == "f32" else list(BACKENDS)
    return ["pytorch", "onnxruntime"] if dtype == "f32" and find_spec("onnxruntime") else ["pytorch"]


def contenders(session: Session, workload: Workload, inputs: Inputs, peers: list[str], which: str) -> list[Contender]:
    flops, causal = workload.flops(), workload.causal
    field = [ours(name, inputs, flops, tuning, causal=causal, q_offset=0) for name, tuning in session.tunings.items()]
    for peer in peers:
        if peer == "deterministic":
            if which == "backward":
                field.append(ours(peer, inputs, flops, causal=causal, q_offset=0, deterministic=True))
        elif peer == "onnxruntime":
            if which == "forward":
                from harness.onnx_runtime import onnx_runtime  # noqa: PLC0415

                field.append(onnx_runtime(inputs, flops, causal))
        elif peer == "flash-4":
            from harness.flash_attention_4 import flash_attention_4  # noqa: PLC0415

            field.append(flash_attention_4(inputs, flops, causal))
        else:
            field.append(pytorch(peer, inputs, flops, is_causal=causal))
    return field


def main() -> None:
    parser = kernel_parser(__doc__)
    parser.add_argument("workloads", nargs="*", default=["small"], help="suites, workloads or B,Lq,Lk,H,Hkv,D[,causal]")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, help="pytorch is its own choice, and deterministic is anyattn's backward"
    )
    arguments = parser.parse_args()
    workloads = select(parser, arguments.workloads)
    session = Session(arguments)
    for dtype in session.dtypes:
        peers = usual_peers(session.on_gpu, dtype) if arguments.peers is None else arguments.peers
        for which in arguments.passes:
            for workload in workloads:
                if which == "forward" or not workload.is_decode:
                    inputs = Inputs.random(workload, dtype, session.device)
                    field = contenders(session, workload, inputs, peers, which)
                    session.race(workload.name, dtype, which, field, 2 * inputs.k.nbytes * workload.is_decode)
    session.finish(means=True)


if __name__ == "__main__":
    main()
