"""Makes FlashAttention-4 a contender. It needs PyPI's flash-attn-4 and a Hopper or later GPU."""

from flash_attn.cute import flash_attn_func
from torch import Tensor

from harness.contenders import Contender, step_of
from harness.workloads import Inputs


def flash_attention_4(inputs: Inputs, flops: float, causal: bool) -> Contender:
    """FlashAttention-4 takes bshd tensors, so it gets transposed views of the memory that the other contenders use."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = flash_attn_func(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=causal)[0]
        return out.transpose(1, 2)

    return Contender("flash-4", lambda backward: step_of(attend, inputs, backward), flops)
