"""Turns a model into its fastest form for decoding. It can then no longer be trained or saved."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from nanolook.errors import require
from nanolook.kernels import linear, rmsnorm, rope
from nanolook.kernels.ops import TRITON_KERNELS, fast_paths
from nanolook.model import Attention, Llama, RMSNorm


def split(product: linear.Product, sizes: list[int], x: Tensor) -> tuple[Tensor, ...]:
    return product(x).split_with_sizes(sizes, -1)


def split_heads(product: linear.Product, heads: list[int], x: Tensor) -> tuple[Tensor, ...]:
    batch, rows, _ = x.shape
    return product(x).view(batch, rows, sum(heads), -1).split_with_sizes(heads, 2)


@torch.no_grad()
def tune(model: Llama, kernels: str = "auto") -> Llama:
    """Applies the fast paths that `kernels` names, in place. `torch` names none."""
    require(isinstance(model.lm_head, nn.Module), "the model is already tuned; load it again")
    model.ops.use(fast_paths(kernels, model.device))
    if "pack" not in model.ops.fast:
        return model
    half = linear.can_pack_half([m.weight for m in model.modules() if isinstance(m, nn.Linear)])
    if half:  # the products take float32, so the norms, the activations and the cache follow
        for module in model.modules():
            if isinstance(module, RMSNorm):
                module.float()
    on_cpu = model.device.type == "cpu" and not model.ops.fast & TRITON_KERNELS
    if on_cpu and model.dtype == torch.float32:
        use_fewer_operators(model)
    pack_products(model, linear.pack_half if half else linear.pack)
    for module in model.modules():  # nn.Module finds its children by a slow fallback
        vars(module).update(module.named_children())
    return model


def use_fewer_operators(model: Llama) -> None:
    """On a CPU, a small operator costs more to call than to compute."""
    model.ops.use_pairs()
    for module in model.modules():
        if isinstance(module, RMSNorm):
            module.forward = rmsnorm.lean(module.weight, module.eps)  # type: ignore[method-assign]
        elif isinstance(module, Attention):
            for name, weight in module.named_parameters():
                if name.startswith(("q_proj", "k_proj")):
                    weight.data = rope.pair_up(weight.data, module.head_size)


def pack_products(model: Llama, pack: Callable[..., linear.Product]) -> None:
    def take(owner: nn.Module, *names: str) -> tuple[linear.Product, list[int]]:
        """Removes layers that share an input. Returns them as one product, and their widths."""
        parts = [getattr(owner, name) for name in names]
        for name in names:
            delattr(owner, name)
        weight = torch.cat([part.weight for part in parts]) if parts[1:] else parts[0].weight.data
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        return pack(weight, bias), [part.out_features for part in parts]

    layout, size = model.config.layout, model.config.head_size
    # These layers are sometimes asked for K/V alone, so their queries stay a separate product.
    kv_alone = {layout.producers[-1], *(span[-1] for span in layout.spans)}
    alone = [(model, "lm_head")]
    for role, block in zip(layout.roles, model.model.layers, strict=True):
        attention, mlp = block.self_attn, block.mlp
        if role.produces:
            method = "kv" if role.index in kv_alone else "qkv"
            product, widths = take(attention, *(f"{letter}_proj" for letter in method))
            setattr(attention, method, partial(split_heads, product, [w // size for w in widths]))
        mlp.gate_up = partial(split, *take(mlp, "gate_proj", "up_proj"))
        alone += [(attention, "q_proj"), (attention, "o_proj"), (mlp, "down_proj")]
    for owner, name in alone:
        if hasattr(owner, name):
            setattr(owner, name, take(owner, name)[0])
