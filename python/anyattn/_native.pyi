from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from anyattn._formats import Quantisation
from anyattn._options import Options
from anyattn._tuning import Tuning

class Device:
    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def kernels(self) -> list[str]: ...

class MpsTensor:
    def __init__(
        self, buffer: int, byte_offset: int, code: int, bits: int, shape: Sequence[int], strides: Sequence[int], /
    ) -> None: ...

# This is a row of the table in include/anyattn/operands.hpp. An input is an operand that forward reads.
class _Operand(TypedDict):
    dtype: str
    is_input: bool
    gradient_of: str | None

def operands() -> dict[str, _Operand]: ...
def devices() -> list[Device]: ...
def open(name: str) -> Device: ...
def current_stream(exchange: object, cuda_index: int) -> int: ...
def start_mps(address_of: Callable[[str], int | None]) -> None: ...
def forward_passes() -> int: ...
def plans_made() -> int: ...
def version() -> str: ...
def set_num_threads(n: int) -> None: ...
def num_threads() -> int: ...
def borrow_openmp(library: str | None) -> None: ...
def empty_beside(like: Any, shape: Sequence[int], f32: bool) -> Any: ...

# `inputs` and `outputs` are keyed by the operands' names.
# `on_host` has the host's originals of some indices in `inputs`, or of `slots`. Their bad values are refused.
# `exchange` is the library's __dlpack_c_exchange_api__, or its to_dlpack, or None to use __dlpack__.
# `stream` takes the work; with None it goes to the default stream, and the call waits for it. On mps it is 0.
# `allocate` takes q and a count, and gives so many f32 of workspace beside it; with None the library finds its own.
def attend(
    backward: bool,
    options: Options,
    tuning: Tuning | None,
    inputs: dict[str, Any],
    on_host: dict[str, Any],
    outputs: dict[str, Any],
    exchange: object,
    stream: int | None,
    allocate: Callable[[Any, int], Any] | None,
) -> None: ...

# native/shortcut.hpp describes these four.
def shortcut(pytorch: object, q: Any, k: Any, v: Any, keywords: dict[str, Any], record: Callable[..., Any]) -> Any: ...
def patched_shortcut(
    pytorch: object, patch: object, first: int, general: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any: ...
def shortcut_forward(pytorch: object, form: tuple[Any, ...], tensors: tuple[Any, ...]) -> tuple[Any, Any]: ...
def shortcut_backward(pytorch: object, form: tuple[Any, ...], saved: tuple[Any, ...], d_out: Any) -> Any: ...
def merge(
    outs: list[Any], lses: list[Any], out: Any, lse: Any, layout: str, exchange: object, stream: int | None
) -> None: ...
def append_kv(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    slots: Any,
    on_host: Any,
    layout: str,
    quantisation: Quantisation,
    exchange: object,
    stream: int | None,
) -> None: ...
