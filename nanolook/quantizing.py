"""Turns a model's matrices into 8-bit or 4-bit integers, one at a time.

The model reads a short text, and each matrix is rounded when the text first reaches it. That shows
which of its inputs are large, and so deserve the smallest errors. It all runs on the CPU, so a GPU
never holds the matrices in floats.
"""

from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from nanolook.calibration import input_scales, read_text
from nanolook.checkpoint import NOT_FINITE, assemble, kept_dtype, naming_checkpoint, read_checkpoint
from nanolook.config import WEIGHT_FORMATS
from nanolook.errors import UserError, require
from nanolook.kernels.fast_paths import fast_paths
from nanolook.kernels.quantized_weight import Quantized
from nanolook.kernels.runtime.launch import FLOATS
from nanolook.kernels.runtime.memory import big_zeros, release_freed
from nanolook.kernels.runtime.read_only import ReadOnly
from nanolook.model import Embedding, Linear, Llama
from nanolook.storage.weights import require_finite
from nanolook.text.tokenizer import Tokenizer

CPU = torch.device("cpu")
INPUT_BITS = 8  # of the activations that a layer's matrix multiplies
# The head's errors go straight into the logits, so it gets more bits, and so does the embedding.
HEAD_BITS = 8
HEAD_INPUT_BITS = {8: 16, 4: 8}  # by the layers' bits; beside 4, finer inputs would not show


@torch.inference_mode(False)
def load_quantized(
    folder: Path,
    weights: str,
    tokenizer: Tokenizer | None,
    dtype: torch.dtype | None,
    kernels: str,
    allow_changed_model: bool,
) -> Llama:
    """A model on the CPU. Each matrix stays in its file until its turn comes."""
    config, stored = read_checkpoint(folder, None, None, allow_changed_model=allow_changed_model)
    dtype = dtype or kept_dtype(stored)
    with naming_checkpoint(folder):
        model = assemble(config, stored, None, CPU)
        stored.clear()
        quantize(model, weights, tokenizer, kernels, dtype)
        for other in _others(model).values():
            other.data = other.data.clone()  # out of the file
        require_finite(_others(model), NOT_FINITE)
    return model.eval()


def quantize(
    model: Llama,
    weights: str,
    tokenizer: Tokenizer | None = None,
    kernels: str = "auto",
    dtype: torch.dtype | None = None,
) -> Llama:
    """In place. With no tokenizer, the model reads random tokens. `dtype` is for all the rest."""
    require(weights in WEIGHT_FORMATS[1:], f"weights is {weights!r}; use int8 or int4")
    require(not _weights(model, Quantized), "the model is quantized already; load it again")
    device, dtype, fast = model.device, dtype or model.dtype, model.ops.fast
    model.ops.use(fast_paths("torch" if kernels == "torch" else "auto", CPU))
    for name, weight in _weights(model, Tensor).items():
        _replace(weight, _Waiting(name, weight.data))
    model.to(CPU, torch.float32)
    _round_all(model, int(weights.removeprefix("int")), tokenizer)
    release_freed()  # the text's activations
    _move_together(list(_weights(model, Quantized).values()))
    model.to(device, dtype)
    model.ops.use(fast)
    for module in model.modules():  # each refuses before anything is written
        module.register_state_dict_pre_hook(_refuse_saving)
        module.register_load_state_dict_pre_hook(_refuse_loading)
    return model


class _Waiting(ReadOnly):
    """A matrix that is not rounded yet. It passes for float32 on the CPU, wherever it lies."""

    PARTS = ("matrix",)
    label: str
    matrix: Tensor

    def __new__(cls, label: str, matrix: Tensor) -> "_Waiting":
        weight = cls._make_wrapper_subclass(cls, matrix.shape, dtype=torch.float32, device=CPU)
        weight.label = label
        weight.matrix = matrix
        return weight

    def read(self) -> Tensor:
        return self.matrix.to(CPU, torch.float32)

    def refuse(self, what: str) -> NoReturn:
        raise UserError(f"{self.label} cannot be {what} while it is quantized; drop `weights`")


def _weights(model: nn.Module, kind: type, of: Any = Linear | Embedding) -> dict[str, Any]:
    held = {id(each._parameters.get("weight")) for each in model.modules() if isinstance(each, of)}
    named = model.named_parameters()
    return {name: each for name, each in named if id(each) in held and isinstance(each, kind)}


def _others(model: Llama) -> dict[str, Tensor]:
    named = *model.named_parameters(), *model.named_buffers()
    return {name: each for name, each in named if not isinstance(each, Quantized)}


def _replace(weight: Tensor, new: Any) -> None:
    """It stays the same object, so that tied weights stay tied."""
    new._is_param = True
    torch.utils.swap_tensors(weight, new)


@torch.no_grad()
def _round_all(model: Llama, bits: int, tokenizer: Tokenizer | None) -> None:
    ops = model.ops
    float_linear = ops.float_linear

    def round_matrix(weight: Any, bits: int, input_bits: int, x: Tensor | None = None) -> None:
        matrix = weight.matrix.to(CPU) if weight.matrix.dtype in FLOATS else weight.read()
        require_finite({weight.label: matrix}, NOT_FINITE)
        scales = input_scales(x, weight.shape[1])
        parts = ops.quantize(matrix, bits, scales)
        weight.matrix.set_()  # this frees its memory, whoever else holds it
        _replace(weight, Quantized(parts, weight.shape, torch.float32, input_bits))

    def round_and_multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, _Waiting):
            return float_linear(x, weight, bias)
        round_matrix(weight, bits, INPUT_BITS, x)
        return ops.quantized_linear(x, weight, bias)

    for module, kind in (model, Embedding), (model.lm_head, Linear):
        for weight in _weights(module, _Waiting, kind).values():
            round_matrix(weight, HEAD_BITS, HEAD_INPUT_BITS[bits])
    ops.float_linear = round_and_multiply
    try:
        read_text(model, tokenizer)
    finally:
        ops.float_linear = float_linear
    for weight in _weights(model, _Waiting).values():  # that the text has not reached
        round_matrix(weight, bits, INPUT_BITS)


def _move_together(weights: list[Quantized]) -> None:
    """Into one block of memory, since a small matrix by itself would get no huge pages."""
    sizes = [part.nbytes for weight in weights for part in weight.parts]
    pieces = iter(big_zeros([sum(sizes)], torch.uint8, CPU).split(sizes))
    for weight in weights:
        for name, part in zip(weight.PARTS, weight.parts, strict=True):
            setattr(weight, name, next(pieces).view(part.dtype).view_as(part).copy_(part))


def _refuse_saving(module: nn.Module, *_: object) -> None:
    for weight in _weights(module, Quantized).values():
        weight.refuse("saved")


def _refuse_loading(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, weight in _weights(module, Quantized).items():
        if prefix + name in state:
            weight.refuse("changed")
