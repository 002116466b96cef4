"""Calls the C kernels: Python's side of kernel.h and run.c."""

import ctypes
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nanolook.kernels.kv import CachedKV, cell_width
from nanolook.kernels.runtime import build
from nanolook.kernels.runtime.observer import hands_on, unobserved
from nanolook.kernels.runtime.threads import Threads, openmp

AXES = 4
MAX_TENSORS = 14
MAX_NUMBERS = 4
TENSOR = struct.Struct(f"Pl{AXES}l{AXES}l")
ADDRESS = struct.Struct("P")  # a tensor starts with it
CALL = struct.Struct(f"Pii{MAX_TENSORS}i{MAX_NUMBERS}d")
ABSENT = bytes(TENSOR.size)
FLOATS = torch.float32, torch.bfloat16, torch.float16
DTYPES = {dtype: i for i, dtype in enumerate((*FLOATS, torch.int64, torch.int32, torch.int8))}
OUT_OF_RANGE = 1

Function = Callable[..., Any]
Operands = Sequence[Tensor | None]
_listener: ContextVar[Function | None] = ContextVar("listener", default=None)
threads = Threads()


class Launch(NamedTuple):
    kernel: str
    written: Operands
    read: Operands
    numbers: Sequence[float]


@contextmanager
def listening(listener: Function | None) -> Iterator[None]:
    """The listener gets each launch, and it is for the listener to run it."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def describe(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return ABSENT
    missing = AXES - tensor.dim()
    address = tensor.data_ptr()
    sizes = (1,) * missing + tensor.shape
    return TENSOR.pack(address, DTYPES[tensor.dtype], *sizes, *(0,) * missing, *tensor.stride())


def address_of(array: Any) -> int:
    """Of a dense numpy array. It is far quicker than `array.ctypes`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


@cache
def _address(library: Any, kernel: str) -> int | None:
    return ctypes.cast(library[kernel], ctypes.c_void_p).value


def encode(kernel: str, indices: Sequence[int], numbers: Sequence[float], waits: bool) -> bytes:
    """A call of `kernel` on the tensors at these indices in a table."""
    unused_indices = (0,) * (MAX_TENSORS - len(indices))
    unused_numbers = (0,) * (MAX_NUMBERS - len(numbers))
    address = _address(build.library(), kernel)
    return CALL.pack(
        address, waits, len(indices), *indices, *unused_indices, *numbers, *unused_numbers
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


def run_all(launches: Sequence[Launch]) -> None:
    calls = []
    tensors: list[Tensor | None] = []
    for kernel, written, read, numbers in launches:
        first = len(tensors)
        tensors += *written, *read
        calls.append(encode(kernel, range(first, len(tensors)), numbers, waits=first > 0))
    run(b"".join(calls), b"".join(map(describe, tensors)))


def run_kernel(kernel: str, written: Operands, read: Operands, *numbers: float) -> None:
    launch = Launch(kernel, written, read, numbers)
    if listener := _listener.get():
        listener(launch)
    else:
        run_all([launch])


def empty(*sizes: int) -> Tensor:
    """Memory for a kernel's result. It hides from a recorder, which that makes much quicker."""
    with torch._C._DisableTorchDispatch():
        return torch.empty(sizes, dtype=torch.float32, device="cpu")


def is_supported(*tensors: Any, dtype: torch.dtype = torch.float32) -> bool:
    """Whether C can read these."""
    for tensor in tensors:
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu
        if not (plain and tensor.dtype == dtype and 1 <= tensor.dim() <= AXES):
            return False
    return True


def is_supported_cache(kv: CachedKV, batch: int, head_size: int) -> bool:
    """A cache may have 16 or 8 bits, where everything else is float32."""
    keys = kv.keys
    values = kv.values
    if keys.dtype not in (*FLOATS, torch.int8) or not is_supported(keys, values, dtype=keys.dtype):
        return False
    if not is_supported(kv.slots, dtype=torch.int64) or kv.slots.shape != (batch, 1):
        return False
    alike = keys.shape == values.shape and keys.stride() == values.stride()
    return alike and keys.shape[3:] == (cell_width(head_size, keys.dtype),) and keys.stride(3) == 1


def stands_in_for(reference: Function) -> Callable[[Function], Function]:
    """Decorates a C kernel's caller, which gives NotImplemented for unsupported arguments.

    The reference implementation runs then, and whenever PyTorch must see the work, as it must for
    gradients, autocast and compiling.
    """

    def decorate(caller: Function) -> Function:
        def try_kernel(args: Any, kwargs: Any) -> Any:
            if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
                return NotImplemented
            with torch._C.DisableTorchFunction():  # this is quicker, as weights are a subclass
                return caller(*args, **kwargs)

        @wraps(caller)
        @hands_on
        def call(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                result = unobserved(try_kernel, args, kwargs)
                if result is not NotImplemented:
                    return result
            return reference(*args, **kwargs)

        return call

    return decorate
