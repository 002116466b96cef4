"""Readies a model for decoding. It picks kernels and packs weights, and changes no module."""

import torch
from torch import nn

from nanolook.kernels.attention import tree_attention_c
from nanolook.kernels.ops import fast_paths, leaves_kv_to_kernels
from nanolook.kernels.runtime.packed import Packed, can_pack, pack_all
from nanolook.kernels.store import store_c
from nanolook.model import Attention, Linear, Llama


def tune(model: Llama, kernels: str = "auto") -> Llama:
    """Applies the fast paths that `kernels` names, in place. `torch` names none."""
    model.ops.use(fast_paths(kernels, model.device))
    if "pack" in model.ops.fast:
        _pack_weights(model)
    return model.eval()


def weight_dtype(model: Llama) -> torch.dtype:
    """What its matrices are kept in. Packed ones show float32, which is what they compute in."""
    weight = next(model.parameters())
    return (weight.panels if isinstance(weight, Packed) else weight).dtype


def cache_dtype(model: Llama) -> torch.dtype:
    """The weights' own, if only the C kernels touch K/V. Other code expects that of q."""
    ops = model.ops
    in_c = "cache16" in ops.fast and ops.attention is tree_attention_c and ops.store is store_c
    if not in_c or weight_dtype(model) == model.dtype:
        return model.dtype
    methods = {
        tuple(getattr(method, "__func__", method) for method in (each.forward, each.attend))
        for each in model.modules()
        if isinstance(each, Attention)
    }
    untouched = methods and all(leaves_kv_to_kernels(*pair) for pair in methods)
    return weight_dtype(model) if untouched else model.dtype


def _pack_weights(model: Llama) -> None:
    """Packed products take float32, so the whole model then does, whatever they keep inside."""
    readers = [module for module in model.modules() if isinstance(module, Linear | nn.Embedding)]
    matrices = {module.weight for module in readers}
    weights = [w for w in model.parameters() if w in matrices and not isinstance(w, Packed)]
    if not (weights and can_pack(weights)):
        return
    pack_all(weights)
    for other in (*model.parameters(), *model.buffers()):
        if other.dtype.is_floating_point and not isinstance(other, Packed):
            other.data = other.data.float()
