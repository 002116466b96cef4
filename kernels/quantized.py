"""Matmuls with a quantized weight, and lookups in one.

Activations are rounded too, so that C can multiply integers. Each group of each row has its own
scale, so a row's result does not depend on the other rows.
"""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.kernels.kv import TINY
from nanolook.kernels.quantized_weight import PANEL, Quantized, in_groups, to_integers
from nanolook.kernels.runtime.launch import empty, is_supported, run_kernel, stands_in_for


class _NoGradient(torch.autograd.Function):
    """Rounding's gradient is zero, so training would silently learn nothing through it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Quantized) -> Tensor:
        ctx.weight = weight
        return x.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise ctx.weight.refuse("trained")


def round_activations(x: Tensor, bits: int) -> Tensor:
    """x [..., groups, GROUP], as the nearest that integers with a scale for each group can be."""
    top = x.abs().amax(-1, keepdim=True).clamp(min=TINY)
    largest = torch.full_like(top, 2 ** (bits - 1) - 1)
    return (x * (largest / top)).round() * (top / largest)


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    rounded = round_activations(in_groups(x) * weight.input_scales, weight.input_bits)
    out = F.linear(rounded.flatten(-2), weight.scaled_integers().flatten(1)).to(x.dtype)
    return _NoGradient.apply(out if bias is None else out + bias, weight)


def quantized_embedding(ids: Tensor, weight: Quantized) -> Tensor:
    tokens, width = weight.shape
    # This refuses an id that is negative or in the padding, which plain indexing would accept.
    ids = torch.arange(tokens, device=ids.device).index_select(0, ids.flatten()).view_as(ids)
    rows = ids // PANEL, ..., ids % PANEL
    integers = to_integers(weight.words[rows][..., None])[..., 0]  # [..., groups, GROUP]
    padded = integers * weight.scales[rows][..., None].float() * weight.input_scales
    return padded.flatten(-2)[..., :width].to(weight.dtype)


def _is_supported(weight: Quantized) -> bool:
    is_known = (weight.bits, weight.input_bits) in ((4, 8), (8, 8), (8, 16))
    return is_known and weight.is_cpu and weight.dtype == torch.float32


@stands_in_for(quantized_linear)
def quantized_linear_c(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Any:
    if not (_is_supported(weight) and is_supported(x)) or x.shape[-1] != weight.shape[1]:
        return NotImplemented
    if bias is not None and not (is_supported(bias) and bias.shape == weight.shape[:1]):
        return NotImplemented
    out = empty(*x.shape[:-1], weight.shape[0])
    bias = None if bias is None else bias.contiguous()
    run_kernel("quantized_linear", [out], [x.contiguous(), *weight.parts, bias], weight.input_bits)
    return out


@stands_in_for(quantized_embedding)
def quantized_embedding_c(ids: Tensor, weight: Quantized) -> Any:
    if not (_is_supported(weight) and is_supported(ids, dtype=torch.int64)) or ids.dim() > 2:
        return NotImplemented
    tokens, width = weight.shape
    out = empty(*ids.shape, width)
    run_kernel("quantized_embedding", [out], [ids, *weight.parts], tokens)
    return out
