"""Makes ONNX Runtime's fused attention on the CPU a contender. It has only a forward pass."""

import onnx
import onnxruntime
import torch

from harness.contenders import Contender
from harness.timers import Step
from harness.workloads import Inputs


def _session(heads: int, causal: bool) -> onnxruntime.InferenceSession:
    names = ["q", "k", "v", "out"]
    *operands, result = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    node = onnx.helper.make_node(
        "MultiHeadAttention", names[:3], names[3:], domain="com.microsoft", num_heads=heads, unidirectional=int(causal)
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "attention", operands, [result]),
        opset_imports=[onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])


def onnx_runtime(inputs: Inputs, flops: float, causal: bool) -> Contender:
    def prepare(_backward: bool) -> Step:
        heads, given = inputs.q.size(1), inputs.ungrouped()
        session = _session(heads, causal)
        feed = {name: getattr(given, name).transpose(1, 2).flatten(2).contiguous().numpy() for name in "qkv"}
        return lambda: (torch.from_numpy(session.run(None, feed)[0]).unflatten(2, (heads, -1)).transpose(1, 2),)

    return Contender("onnxruntime", prepare, flops)
