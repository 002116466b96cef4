"""Matrix products for the CPU, in training and on weights packed once. The twin is F.linear.

These PyTorch operators are private and CPU-specific, so they stay in this file.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]
ONEDNN = torch.backends.mkldnn.is_available()
LARGE = 1 << 21  # multiplications; below this, oneDNN's set-up costs more than it saves


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """PyTorch sends float32 products to MKL, which is half as fast as oneDNN on AMD's chips."""
    if not (ONEDNN and x.is_cpu) or torch.is_autocast_enabled("cpu"):
        return False
    return x.dtype == weight.dtype == torch.float32 and x.numel() * len(weight) >= LARGE


def times(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, with no gradient."""
    if suits_onednn(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return F.linear(x, weight)


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return times(x, weight)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return times(dout, weight.T), times(dout.flatten(0, -2).T, x.flatten(0, -2).T)


def linear_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling() or not suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    out = Times.apply(x, weight)
    return out if bias is None else out + bias


def can_pack_half(weights: list[Tensor]) -> bool:
    """FBGEMM (x86) multiplies float32 rows by float16 weights, which it widens in registers.

    Float16 holds a bfloat16 weight exactly from 2^-17 to 65504, and smaller ones to within 3e-8.
    """
    return (
        "fbgemm" in torch.backends.quantized.supported_engines
        and all(weight.device.type == "cpu" and weight.itemsize == 2 for weight in weights)
        and all(float(weight.abs().max()) <= torch.finfo(torch.float16).max for weight in weights)
    )


def pack_half(weight: Tensor, bias: Tensor | None) -> Product:
    """Takes and gives float32, and reads two bytes a weight."""
    bias = None if bias is None else bias.float()
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default._op  # skips 5 µs of Python a call
    return lambda x: product(x, packed)


def pack(weight: Tensor, bias: Tensor | None) -> Product:
    """Keeps the weight's dtype. Float32 on a CPU goes to oneDNN, whose plain product repacks."""
    if not (ONEDNN and weight.is_cpu) or weight.dtype != torch.float32:
        return lambda x: F.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)  # laid out for about 8 rows
    product = torch.ops.mkldnn._linear_pointwise.default._op
    return lambda x: product(x, packed, bias, "none", [], "")
