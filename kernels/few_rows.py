"""A decode step's matrix products on a GPU. The twin is F.linear.

With few rows a product only waits for its weight, which no earlier kernel writes. So it asks for
the weight at once, and memory stays busy while the small kernels before it finish.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanolook.kernels.jit import Kernel, cdiv

if TYPE_CHECKING:
    import triton.language as tl

MAX_ROWS = 32


@Kernel
def one_row_kernel(  # type: ignore[no-untyped-def]
    x_ptr, weight_ptr, bias_ptr, out_ptr, outputs, inputs,
    BIAS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr = False,
):  # fmt: skip
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)[None, :]
    weights = weight_ptr + tl.minimum(n, outputs - 1)[:, None] * inputs + k
    weight = tl.load(weights, k < inputs, 0.0, eviction_policy="evict_first")
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    x = tl.load(x_ptr + k, k < inputs, 0.0)
    sums = tl.zeros([BLOCK_N, BLOCK_K // 8], tl.float32)  # a thread holds 8 neighbours
    for ahead in range(BLOCK_K, inputs + BLOCK_K, BLOCK_K):
        inside = ahead + k < inputs
        next_weight = tl.load(weights + ahead, inside, 0.0, eviction_policy="evict_first")
        next_x = tl.load(x_ptr + ahead + k, inside, 0.0)
        terms = weight.to(tl.float32) * x.to(tl.float32)
        sums += tl.sum(tl.reshape(terms, [BLOCK_N, BLOCK_K // 8, 8]), 2)
        weight = next_weight
        x = next_x
    out = tl.sum(sums, 1)
    if BIAS:
        out += tl.load(bias_ptr + n, n < outputs).to(tl.float32)
    tl.store(out_ptr + n, out, n < outputs)


@Kernel.varying("rows")
def few_rows_kernel(  # type: ignore[no-untyped-def]
    x_ptr, weight_ptr, bias_ptr, out_ptr, rows, outputs, inputs, ahead,
    BIAS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr = False,
):  # fmt: skip
    n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    weights = weight_ptr + tl.minimum(n, outputs - 1) * inputs
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        for start in range(0, ahead, 256):  # into the L2 cache, a line of 64 numbers at a time
            lines = weights + tl.minimum(start + 64 * tl.arange(0, 4), inputs - 1)
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1
            )
        tl.extra.cuda.gdc_wait()
    m = tl.arange(0, BLOCK_M)[None, :]
    out = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)  # transposed, as a tensor core wants many rows
    for start in range(0, inputs, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        weight = tl.load(weights + k, k[None, :] < inputs, 0.0, eviction_policy="evict_first")
        x = tl.load(x_ptr + m * inputs + k[:, None], (m < rows) & (k[:, None] < inputs), 0.0)
        out = tl.dot(weight, x, out)
    if BIAS:
        out += tl.load(bias_ptr + n, n < outputs).to(tl.float32)
    tl.store(out_ptr + m * outputs + n, out, (m < rows) & (n < outputs))


def _tile(rows: int, outputs: int, inputs: int) -> tuple[int, int, int, int, int]:
    """A program's outputs, inputs at once, warps and stages, and MiB to fetch ahead in all."""
    return (4, 2048, 8, 1, 0) if rows == 1 else (32, 256, 4, 4, 6)


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    if torch.is_autocast_enabled(x.device.type):
        return False
    stored = [weight] if bias is None else [weight, bias]
    # Only a parameter is sure to be there before the kernel that runs ahead of this one has ended.
    if type(x) is not Tensor or any(type(each) is not nn.Parameter for each in stored):
        return False
    alike = all(each.dtype == x.dtype and each.device == x.device for each in stored)
    fits = weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    return alike and fits and x.itemsize == 2 and all(each.is_contiguous() for each in stored)


def linear_triton(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.shape[:-1].numel()
    if not (1 <= rows <= MAX_ROWS and _suits(x, weight, bias)):
        return F.linear(x, weight, bias)
    outputs, inputs = weight.shape
    block_n, block_k, warps, stages, ahead = _tile(rows, outputs, inputs)
    if not block_n:
        return F.linear(x, weight, bias)
    out = x.new_empty(*x.shape[:-1], outputs)
    grid = (cdiv(outputs, block_n),)
    tensors = x.contiguous(), weight, out if bias is None else bias, out
    options = {"BIAS": bias is not None, "BLOCK_N": block_n, "BLOCK_K": block_k}
    options |= {"num_warps": warps, "num_stages": stages}
    if rows == 1:
        one_row_kernel[grid](*tensors, outputs, inputs, **options)
    else:
        ahead = min((ahead << 19) // outputs // 256 * 256, inputs)
        few_rows_kernel[grid](*tensors, rows, outputs, inputs, ahead, BLOCK_M=MAX_ROWS, **options)
    return out
