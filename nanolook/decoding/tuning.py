"""Readies a model for decoding. It picks kernels and packs weights, and changes no module."""

import torch
from torch import nn

from nanolook.kernels.fast_paths import fast_paths
from nanolook.kernels.runtime.packed import Packed, can_pack, pack_all
from nanolook.model import Linear, Llama


def tune(model: Llama, kernels: str = "auto") -> Llama:
    """Applies the fast paths that `kernels` names, in place. `torch` names none."""
    model.ops.use(fast_paths(kernels, model.device))
    if "pack" in model.ops.fast:
        _pack_weights(model)
    return model.eval()


def weight_dtype(model: Llama) -> torch.dtype:
    """The dtype that its matrices are stored in. Packed ones report float32, and compute in it."""
    weight = next(model.parameters())
    return (weight.panels if isinstance(weight, Packed) else weight).dtype


def cache_dtype(model: Llama) -> torch.dtype:
    """The C kernels can read and write a cache that has as few bits as the weights."""
    return weight_dtype(model) if {"cache16", "c"} <= model.ops.fast else model.dtype


def _pack_weights(model: Llama) -> None:
    """Matmuls with packed weights take float32, so the other parameters are cast to that."""
    readers = [module for module in model.modules() if isinstance(module, Linear | nn.Embedding)]
    matrices = {module.weight for module in readers}
    weights = [w for w in model.parameters() if w in matrices and not isinstance(w, Packed)]
    if not (weights and can_pack(weights)):
        return
    pack_all(weights)
    for other in (*model.parameters(), *model.buffers()):
        if other.dtype.is_floating_point and not isinstance(other, Packed):
            other.data = other.data.float()
