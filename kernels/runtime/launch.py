"""Calls the C kernels: Python's side of kernel.h and run.c."""

import ctypes
import struct
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from nanolook.kernels.runtime import build
from nanolook.kernels.runtime.threads import Threads, openmp

AXES = 4
MAX_TENSORS = 12
MAX_NUMBERS = 4
TENSOR = struct.Struct(f"Pl{AXES}l{AXES}l")
CALL = struct.Struct(f"Pii{MAX_TENSORS}i{MAX_NUMBERS}d")
ABSENT = bytes(TENSOR.size)
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int64: 3}
FLOATS = torch.float32, torch.bfloat16, torch.float16
OUT_OF_RANGE = 1

Operands = Sequence[Tensor | None]
# Told of each launch while a step is recorded. It returns True if it will run that one later.
listener: ContextVar[Callable[..., bool] | None] = ContextVar("listener", default=None)
threads = Threads()


def describe(tensor: Tensor | None, address: int | None = None) -> bytes:
    if tensor is None:
        return ABSENT
    missing = AXES - tensor.dim()
    address = tensor.data_ptr() if address is None else address
    sizes = (1,) * missing + tensor.shape
    return TENSOR.pack(address, DTYPES[tensor.dtype], *sizes, *(0,) * missing, *tensor.stride())


def address_of(array: Any) -> int:
    """Of a dense numpy array. It is far quicker than `array.ctypes`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


@cache
def _address(library: Any, kernel: str) -> int | None:
    return ctypes.cast(library[kernel], ctypes.c_void_p).value


def encode(kernel: str, places: Sequence[int], numbers: Sequence[float], waits: bool) -> bytes:
    """A call of `kernel` on the tensors at these places in a table."""
    unused_places = (0,) * (MAX_TENSORS - len(places))
    unused_numbers = (0,) * (MAX_NUMBERS - len(numbers))
    address = _address(build.library(), kernel)
    return CALL.pack(
        address, waits, len(places), *places, *unused_places, *numbers, *unused_numbers
    )


def run(calls: bytes, table: bytes) -> None:
    library: Any = build.library()
    count = threads.count()
    core_seconds = ctypes.c_double()
    started = time.perf_counter()
    status = library.run(
        calls, len(calls) // CALL.size, table, openmp(), count, ctypes.byref(core_seconds)
    )
    threads.record(count, time.perf_counter() - started, core_seconds.value)
    if status:
        raise IndexError("index out of range") if status == OUT_OF_RANGE else MemoryError()


def run_kernel(kernel: str, written: Operands, read: Operands, *numbers: float) -> None:
    if (listen := listener.get()) and listen(kernel, written, read, numbers):
        return
    tensors = [*written, *read]
    call = encode(kernel, range(len(tensors)), numbers, waits=False)
    run(call, b"".join(map(describe, tensors)))


def is_supported(*tensors: Any, dtype: torch.dtype = torch.float32) -> bool:
    """Whether C can read these."""
    for tensor in tensors:
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu
        if not (plain and tensor.dtype == dtype and 1 <= tensor.dim() <= AXES):
            return False
    return True


def is_supported_cache(keys: Tensor, values: Tensor) -> bool:
    """These may have 16 bits, where all else is float32."""
    return keys.dtype in FLOATS and is_supported(keys, values, dtype=keys.dtype)


def stands_in_for(twin: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a C kernel's caller, which gives NotImplemented for arguments that do not suit it.
    The twin runs then, and whenever PyTorch must see the work: for gradients, casts or compiling.
    """

    def decorate(caller: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(caller)
        def call(*args: Any, **kwargs: Any) -> Any:
            watched = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
            if not (watched or torch.compiler.is_compiling()):
                with torch._C.DisableTorchFunction():  # a recording hears of the launch alone
                    result = caller(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return twin(*args, **kwargs)

        return call

    return decorate
