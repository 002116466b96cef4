"""Rounds a matrix to 8 or 4 bits, by searching for each group's best scale.

An input whose activations are large gets a small `input_scale`. Its weights are then stored larger,
with more of their digits, and their errors count for more in the search.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.kernels.quantized_weight import PANEL, in_groups, to_words
from nanolook.kernels.runtime.jit import cdiv
from nanolook.kernels.runtime.launch import FLOATS, is_supported, run_kernel, stands_in_for
from nanolook.kernels.runtime.memory import big_zeros


def peaks(bits: int) -> list[float]:
    """What the search tries to make of a group's largest number.

    There is one more negative integer than positive ones, and with few bits it can pay to clip.
    """
    first, step = (-120.0, -0.7) if bits == 8 else (-6.5, -0.25)
    return [first + i * step for i in range(13)]


def quantize(matrix: Tensor, bits: int, input_scales: Tensor) -> list[Tensor]:
    """The parts of a `Quantized`. `input_scales` is [groups, GROUP]."""

    def integers(x: Tensor) -> Tensor:
        return x.round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    stored = in_groups(F.pad(matrix, (0, 0, 0, -len(matrix) % PANEL))) / input_scales
    importance = 1 / (input_scales * input_scales)
    peak = stored.gather(2, stored.abs().argmax(2, keepdim=True))  # [outputs, groups, 1]
    scales = torch.ones_like(peak)
    best = torch.zeros_like(peak)
    for target in peaks(bits):
        tried = integers(stored * (torch.full_like(peak, target) / peak))
        overlap = (importance * tried * stored).sum(2, keepdim=True)
        fitted = overlap / (importance * tried * tried).sum(2, keepdim=True)  # by least squares
        gain = overlap * fitted  # how much of the squared error that takes away
        scales = torch.where(gain > best, fitted, scales)
        best = torch.where(gain > best, gain, best)
    scales = scales.bfloat16()
    words = to_words(_in_panels(integers(stored / scales)), bits)
    return [words.contiguous(), _in_panels(scales)[:, :, 0].contiguous(), input_scales]


def _in_panels(x: Tensor) -> Tensor:
    """[panels, groups, n, PANEL], from [outputs, groups, n]."""
    return x.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1)


@stands_in_for(quantize)
def quantize_c(matrix: Tensor, bits: int, input_scales: Tensor) -> Any:
    if matrix.dtype not in FLOATS or not is_supported(matrix, dtype=matrix.dtype):
        return NotImplemented
    panels = cdiv(len(matrix), PANEL)
    words = big_zeros((panels, len(input_scales), bits, PANEL), torch.int32, "cpu")
    scales = big_zeros((panels, len(input_scales), PANEL), torch.bfloat16, "cpu")
    targets = torch.tensor(peaks(bits), dtype=torch.float32, device="cpu")
    run_kernel("quantize", [words, scales], [input_scales, matrix.contiguous(), targets])
    return [words, scales, input_scales]
