"""`triton.jit`, put off until the first launch, so that nothing else needs Triton."""

import os
import tempfile
from collections.abc import Callable
from functools import cached_property, partial, update_wrapper
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from nanolook.errors import first_line

_STDERR = 2


class Kernel:
    """Only constexpr parameters are annotated: Triton reads annotations as its own types."""

    def __init__(self, function: Callable[..., None], varying: str = "") -> None:
        self.function = function
        self._varying = varying.split()

    @classmethod
    def varying(cls, names: str) -> Callable[[Callable[..., None]], "Kernel"]:
        """Names the arguments that change from step to step. Triton would otherwise build the
        kernel again whenever one of them is 1, or a multiple of 16, or ceases to be.
        """
        return partial(cls, varying=names)

    @cached_property
    def jitted(self) -> Any:
        import triton
        import triton.language

        # Kernel files import `tl` only for typing. A change to their own globals would look like
        # an edit to the model, and cost it all its graphs.
        names = self.function.__globals__ | {"tl": triton.language}
        function = update_wrapper(FunctionType(self.function.__code__, names), self.function)
        return triton.jit(function, do_not_specialize=self._varying)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], /, *args: Any, **options: Any) -> Any:
        first = next(each for each in (*args, *options.values()) if isinstance(each, Tensor))
        with torch.cuda.device_of(first):  # Triton launches on the current device
            return self.jitted[grid](*args, **options)


def failure_of(launch: Callable[[], object]) -> str | None:
    """Why it fails, in one line. Triton lets the C compiler print the reason, so that is caught."""
    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        stderr = os.dup(_STDERR)
        os.dup2(printed.fileno(), _STDERR)
        try:
            launch()
        except Exception as error:
            printed.seek(0)
            said = [line.partition("error: ")[2].strip() for line in printed if "error: " in line]
            return said[0] if said else first_line(error)
        finally:
            os.dup2(stderr, _STDERR)
            os.close(stderr)
    return None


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
