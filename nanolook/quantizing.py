"""Turns a model's matrices into 8-bit or 4-bit integers, one at a time.

Every matrix goes to 8 bits first. For 4 bits, that model then reads a short text, which shows which
inputs are large and so deserve the smallest errors. It all runs on the CPU, so that a checkpoint
gives the same integers for every device.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanolook.calibration import input_sizes
from nanolook.checkpoint import NOT_FINITE, assemble, kept_dtype, naming_checkpoint, read_checkpoint
from nanolook.config import WEIGHT_FORMATS
from nanolook.errors import require
from nanolook.kernels.fast_paths import fast_paths
from nanolook.kernels.quantized_weight import Quantized, in_groups
from nanolook.kernels.runtime.memory import big_zeros
from nanolook.model import Embedding, Linear, Llama
from nanolook.storage.weights import require_finite
from nanolook.text.tokenizer import Tokenizer

CPU = torch.device("cpu")
DAMPING = 0.05  # of the mean, added to each input's mean square, since a short text misses some
POWER = -0.25  # of that, gives the input's scale; AWQ (Lin et al., 2023) scales in the same way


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
        quantize(model, weights, tokenizer, kernels).to(dtype)
        for other in _others(model).values():
            other.data = other.data.clone()  # out of the file
        require_finite(_others(model), NOT_FINITE)
    return model.eval()


def quantize(
    model: Llama, weights: str, tokenizer: Tokenizer | None = None, kernels: str = "auto"
) -> Llama:
    """In place. With no tokenizer, 4-bit weights are fitted to random tokens."""
    require(weights in WEIGHT_FORMATS[1:], f"weights is {weights!r}; use int8 or int4")
    require(not _matrices(model, Quantized), "the model is quantized already; load it again")
    device, dtype, fast = model.device, model.dtype, model.ops.fast
    model.ops.use(fast_paths("torch" if kernels == "torch" else "auto", CPU))
    _to_8_bits(model)
    model.to(CPU, torch.float32)
    if weights == "int4":
        _to_4_bits(model, input_sizes(model, tokenizer))
    _move_together(model)
    model.to(device, dtype)
    model.ops.use(fast)
    model.register_state_dict_pre_hook(_refuse_saving)
    return model


def _matrices(model: Llama, kind: type = Tensor) -> list[dict[str, nn.Module]]:
    """For each matrix, the modules that share it. It holds no weight, so each can be freed."""
    readers = defaultdict[int, dict[str, nn.Module]](dict)
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if isinstance(module, Linear | Embedding) and isinstance(weight, kind):
            readers[id(weight)][name] = module
    return list(readers.values())


def _others(model: Llama) -> dict[str, Tensor]:
    named = *model.named_parameters(), *model.named_buffers()
    return {name: each for name, each in named if not isinstance(each, Quantized)}


def _in_turn(model: Llama, kind: type) -> Iterator[tuple[str, nn.Module, Any]]:
    """Yields a name, a module and its weight. What is assigned to it goes to all that share it."""
    for readers in _matrices(model, kind):
        name, first = next(iter(readers.items()))
        yield f"{name}.weight", first, first.weight
        for module in readers.values():
            module.weight = first.weight


@torch.no_grad()
def _to_8_bits(model: Llama) -> None:
    for name, module, weight in _in_turn(model, Tensor):
        require_finite({name: weight}, NOT_FINITE)
        ones = torch.ones_like(in_groups(weight[0]), device=CPU)
        _assign(module, model.ops.quantize(weight.detach().to(CPU), 8, ones))


@torch.no_grad()
def _to_4_bits(model: Llama, sums_of_squares: dict[int, Tensor]) -> None:
    for _, module, weight in _in_turn(model, Quantized):
        if isinstance(module, Embedding) or weight is model.lm_head.weight:
            continue  # the head's errors go straight into the logits
        input_scales = torch.ones_like(weight.input_scales)
        squares = sums_of_squares.pop(id(weight), None)
        if squares is not None and 0 < squares.mean() < torch.inf:
            scales = (squares / squares.mean() + DAMPING) ** POWER
            input_scales.view(-1)[: len(scales)] = scales.bfloat16()  # which hides a sum's order
        matrix = model.ops.quantized_embedding(torch.arange(len(weight), device=CPU), weight)
        _assign(module, model.ops.quantize(matrix, 4, input_scales))


def _assign(module: nn.Module, weight: Quantized) -> None:
    module.weight = nn.Parameter(weight, requires_grad=False)


def _move_together(model: Llama) -> None:
    """Into one block of memory, since a small matrix by itself would get no huge pages."""
    weights = [weight for _, _, weight in _in_turn(model, Quantized)]
    sizes = [part.nbytes for weight in weights for part in weight.parts]
    pieces = iter(big_zeros([sum(sizes)], torch.uint8, CPU).split(sizes))
    for weight in weights:
        for name, part in zip(weight.PARTS, weight.parts, strict=True):
            setattr(weight, name, next(pieces).view(part.dtype).view_as(part).copy_(part))


def _refuse_saving(model: Llama, *hook_arguments: object) -> None:
    for _, _, weight in _in_turn(model, Quantized):
        weight.refuse("saved")
