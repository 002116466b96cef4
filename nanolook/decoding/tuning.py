"""Readies a model for decoding. It picks kernels and packs weights, and changes no module."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nanolook.config import CACHE_FORMATS
from nanolook.errors import notice_once, require
from nanolook.kernels.fast_paths import fast_paths
from nanolook.kernels.quantized_weight import Quantized
from nanolook.kernels.runtime.launch import is_supported
from nanolook.kernels.runtime.packed import (
    Packed,
    can_pack,
    is_read_by_model,
    is_shared,
    pack_all,
    unit_for,
    was_unpacked,
)
from nanolook.model import Linear, Llama


def tune(model: Llama, kernels: str = "auto", cache: str | None = None) -> Llama:
    """Applies the fast paths that `kernels` names, in place. `torch` names none.

    `cache` is float or int8, for the model's later requests. By default it stays as it was.
    """
    require(cache in (None, *CACHE_FORMATS), f"cache is {cache!r}; use float or int8")
    model.ops.cache_format = cache or model.ops.cache_format
    model.ops.use(fast_paths(kernels, model.device))
    if "pack" in model.ops.fast:
        _pack_weights(model)
    return model.eval()


def repack(model: Llama) -> None:
    """Packs again the weights of a tuned model that have been read, changed or replaced since.

    It leaves out each one whose memory is shared, since a write through the alias would be lost.
    """
    if model.ops.packed_dtype and "pack" in model.ops.fast:
        plain = [weight for weight in _plain_matrices(model) if is_supported(weight)]
        _pack(model, [weight for weight in plain if not is_read_by_model(weight)], is_shared)


def weight_dtype(model: Llama) -> torch.dtype:
    """The dtype that its matrices are stored in, or were before they were quantized.

    Packed ones report float32, and compute in it.
    """
    weight = next((each for each in model.parameters() if each.dim() == 2), None)
    if isinstance(weight, Quantized) and weight.is_cpu:
        return model.ops.packed_dtype or model.dtype
    return weight.panels.dtype if isinstance(weight, Packed) else model.dtype


def matmul_unit(model: Llama) -> str:
    """What multiplies: "int8", "int4", bfloat16 "matrices" or "pairs", or a kind of device."""
    weight = next(model.parameters())
    if not isinstance(weight, Quantized):
        return unit_for(weight)
    bits = min(each.bits for each in model.parameters() if isinstance(each, Quantized))
    return f"int{bits}"  # of the layers, since the head may have more


def cache_dtype(model: Llama) -> torch.dtype:
    """The C kernels can read and write a cache that has as few bits as the weights."""
    if model.ops.cache_format == "int8":
        return torch.int8
    return weight_dtype(model) if {"cache16", "c"} <= model.ops.fast else model.dtype


def _plain_matrices(model: Llama) -> list[Tensor]:
    """Those that could be packed. One that a module computes, as under pruning, is no parameter."""
    readers = [module for module in model.modules() if isinstance(module, Linear | nn.Embedding)]
    weights = dict.fromkeys(module._parameters.get("weight") for module in readers)
    kept = Packed, Quantized
    return [weight for weight in weights if weight is not None and type(weight) not in kept]


def _pack_weights(model: Llama) -> None:
    """Matmuls with packed weights take float32, so the other parameters are cast to that."""
    weights = _plain_matrices(model)
    quantized = [each for each in model.parameters() if isinstance(each, Quantized)]
    if not ((weights or quantized) and can_pack(weights)):
        return
    dtype = [*weights, *quantized][0].dtype
    if model.ops.packed_dtype is None or dtype != torch.float32:
        model.ops.packed_dtype = dtype
    _pack(model, weights, lambda weight: was_unpacked(weight) and is_shared(weight))
    for other in (*model.parameters(), *model.buffers()):
        if other.dtype.is_floating_point and other.dtype != torch.float32:
            other.data = other.data.float()


def _pack(model: Llama, weights: list[Tensor], must_stay: Callable[[Tensor], bool]) -> None:
    free = [weight for weight in weights if not must_stay(weight)]
    if len(free) < len(weights):
        notice_once(
            "note: a weight stays unpacked, and slower, until you delete the other tensors or "
            "arrays that share its memory"
        )
    if free:
        pack_all(free, narrow=model.ops.packed_dtype or torch.float32)
