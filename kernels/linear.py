"""Matrix products on weights packed once for the CPU. The twin is F.linear.

These PyTorch operators are private and CPU-specific, so they stay in this file.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]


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
    on_cpu = weight.device.type == "cpu" and torch.backends.mkldnn.is_available()
    if not on_cpu or weight.dtype != torch.float32:
        return lambda x: F.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)  # laid out for about 8 rows
    product = torch.ops.mkldnn._linear_pointwise.default._op
    return lambda x: product(x, packed, bias, "none", [], "")
