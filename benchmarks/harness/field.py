"""Chooses the contenders for a workload, and races them."""

import dataclasses
from importlib.util import find_spec
from typing import Any

from harness.contenders import BACKENDS, FUSED, Contender, ours, pytorch
from harness.session import Session
from harness.timers import Step
from harness.workloads import Inputs, Workload

PEERS = (*BACKENDS, "flash-4", "pytorch", "onnxruntime", "deterministic")


def _usual_peers(on_gpu: bool, dtype: str) -> list[str]:
    if on_gpu:
        return ["efficient"] if dtype == "f32" else list(FUSED)
    return ["pytorch", "onnxruntime"] if dtype == "f32" and find_spec("onnxruntime") else ["pytorch"]


def _refuse(_backward: bool) -> Step:
    raise NotImplementedError("this peer is not given padding, a bias or dropout")


def _contenders(session: Session, workload: Workload, inputs: Inputs, peers: list[str], which: str) -> list[Contender]:
    flops, causal, dropout = workload.flops(), workload.causal, workload.dropout
    options: dict[str, Any] = {"causal": causal, "q_offset": 0, "dropout": dropout}
    field = [ours(name, inputs, flops, tuning, **options) for name, tuning in session.tunings.items()]
    for peer in peers:
        if (peer, which) in (("deterministic", "forward"), ("onnxruntime", "backward")):
            continue
        if peer == "deterministic":
            field.append(ours(peer, inputs, flops, **options, deterministic=True))
        elif peer in ("onnxruntime", "flash-4") and workload.modifies_scores:
            field.append(Contender(peer, _refuse, flops))
        elif peer == "onnxruntime":
            from harness.onnx_runtime import onnx_runtime  # noqa: PLC0415

            field.append(onnx_runtime(inputs, flops, causal))
        elif peer == "flash-4":
            from harness.flash_attention_4 import flash_attention_4  # noqa: PLC0415

            field.append(flash_attention_4(inputs, flops, causal))
        else:
            # This back end leaves dbias unwritten in the tiles that causality hides.
            hides_tiles = causal and max(workload.q_len, workload.kv_len) > 64
            is_partial = (peer, which) == ("efficient", "backward") and workload.bias and hides_tiles
            contender = pytorch(peer, inputs, flops, causal=causal, dropout=dropout)
            field.append(dataclasses.replace(contender, comparable=not is_partial))
    return field


def race_workload(session: Session, workload: Workload, dtype: str, which: str, peers: list[str] | None) -> None:
    """Without `peers` it races the usual ones, and on a GPU the math back end if no other takes the call."""
    inputs = Inputs.random(workload, dtype, session.device)
    chosen = _usual_peers(session.on_gpu, dtype) if peers is None else peers
    field = _contenders(session, workload, inputs, chosen, which)
    if peers is None and session.on_gpu:
        math = pytorch("math", inputs, workload.flops(), causal=workload.causal, dropout=workload.dropout)
        field.append(dataclasses.replace(math, last_resort=True))
    if workload.dropout:  # Each call drops other elements.
        field = [dataclasses.replace(contender, comparable=False) for contender in field]
    memory_bound = workload.is_decode and which == "forward"
    session.race(workload.name, dtype, which, field, (inputs.k.nbytes + inputs.v.nbytes) * memory_bound)
