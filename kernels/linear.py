"""Matrix products for the CPU, in training and on packed weights. The twin is F.linear.

These PyTorch operators are private and CPU-specific, so they stay in this file.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.kernels.packed import Packed

Product = Callable[[Tensor], Tensor]
ONEDNN = torch.backends.mkldnn.is_available()
PACKED_FOR_ROWS = 8  # oneDNN lays a weight out for about this many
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


def can_pack_half(weights: Sequence[Tensor]) -> bool:
    """FBGEMM (x86) multiplies float32 rows by float16 weights, which it widens in registers.

    Float16 holds a bfloat16 weight exactly from 2^-17 to 65504, and smaller ones to within 3e-8.
    """
    return (
        "fbgemm" in torch.backends.quantized.supported_engines
        and all(weight.device.type == "cpu" and weight.itemsize == 2 for weight in weights)
        and all(
            float(weight.data.abs().max()) <= torch.finfo(torch.float16).max for weight in weights
        )
    )


def can_pack_float(weights: Sequence[Tensor]) -> bool:
    """oneDNN's plain product lays its weight out anew at every call."""
    return ONEDNN and all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights)


def packed_form(weight: Tensor) -> tuple[Product, Callable[[], Tensor]]:
    """A product that takes and gives float32, and a way to get the weight back in float32."""
    if weight.dtype == torch.float32:
        blocks = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS)
        onednn = torch.ops.mkldnn._linear_pointwise.default._op  # skips 5 µs of Python a call
        return lambda x: onednn(x, blocks, None, "none", [], ""), blocks.to_dense
    panels = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
    fbgemm = torch.ops.quantized.linear_dynamic_fp16.default._op
    return lambda x: fbgemm(x, panels), lambda: torch.ops.quantized.linear_unpack_fp16(panels)[0]


def linear_packed(
    x: Tensor, weight: Tensor, bias: Tensor | None, otherwise: Callable[..., Tensor] = F.linear
) -> Tensor:
    if type(weight) is not Packed or torch.is_grad_enabled() or x.dtype != torch.float32:
        return otherwise(x, weight, bias)
    out = weight.product(x)
    return out if bias is None else out + bias
