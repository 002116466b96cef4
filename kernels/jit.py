"""`triton.jit`, put off until the first launch, so that the PyTorch twins need no Triton."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor


class Kernel:
    """Only constexpr parameters are annotated: Triton reads annotations as its own types."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    @cached_property
    def jitted(self) -> Any:
        import triton
        import triton.language

        self.function.__globals__["tl"] = triton.language  # kernel files import it only for typing
        return triton.jit(self.function)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return self.jitted[grid]


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest one that is n or more."""
    return 1 << max(n - 1, 0).bit_length()


def warps_for(block: int) -> int:
    return min(max(block // 512, 1), 16)


def dense_last(x: Tensor) -> Tensor:
    """Kernels take strides for every axis but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    return dense_last(x.reshape(-1, x.shape[-1]))
