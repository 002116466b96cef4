"""Turns a model into its fastest form for decoding. It can then no longer be trained or saved."""

from functools import partial

import torch
from torch import Tensor, nn

from nanolook.kernels import linear
from nanolook.kernels.ops import fast_paths
from nanolook.model import Llama


class Packed(nn.Module):
    """One or more nn.Linear on the same input, as a single product on packed weights."""

    def __init__(self, parts: list[nn.Linear], half: bool) -> None:
        super().__init__()
        weight = torch.cat([part.weight for part in parts]) if parts[1:] else parts[0].weight
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        self.sizes = [part.out_features for part in parts]
        self.forward = (linear.pack_half if half else linear.pack)(weight.detach(), bias)


def split(product: linear.Product, sizes: list[int], x: Tensor) -> tuple[Tensor, ...]:
    return product(x).split_with_sizes(sizes, -1)


def split_heads(product: linear.Product, heads: list[int], x: Tensor) -> tuple[Tensor, ...]:
    return product(x).view(*x.shape[:2], sum(heads), -1).split_with_sizes(heads, 2)


@torch.no_grad()
def tune(model: Llama, kernels: str = "auto") -> Llama:
    """Applies the fast paths that `kernels` names, in place. `torch` names none."""
    model.ops.use(fast_paths(kernels, model.device))
    if "pack" not in model.ops.fast or isinstance(model.lm_head, Packed):
        return model
    half = linear.can_pack_half([m.weight for m in model.modules() if isinstance(m, nn.Linear)])

    def take(owner: nn.Module, *names: str) -> Packed:
        packed = Packed([getattr(owner, name) for name in names], half)
        for name in names:
            delattr(owner, name)
        return packed

    layout, size = model.config.layout, model.config.head_size
    # These layers are sometimes asked for K/V alone, so their queries stay a separate product.
    kv_alone = {layout.producers[-1], *(span[-1] for span in layout.spans)}
    for role, block in zip(layout.roles, model.model.layers, strict=True):
        attention, mlp = block.self_attn, block.mlp
        if role.produces:
            method = "kv" if role.index in kv_alone else "qkv"
            fused = take(attention, *(f"{letter}_proj" for letter in method))
            heads = [width // size for width in fused.sizes]
            setattr(attention, method, partial(split_heads, fused.forward, heads))
        fused = take(mlp, "gate_proj", "up_proj")
        mlp.gate_up = partial(split, fused.forward, fused.sizes)
        for owner, name in ((attention, "q_proj"), (attention, "o_proj"), (mlp, "down_proj")):
            if hasattr(owner, name):
                setattr(owner, name, take(owner, name))
    model.lm_head = take(model, "lm_head")  # type: ignore[assignment]
    if half:  # the products take float32, so the norms, the activations and the cache follow
        model.model.layers.float()
        model.model.norm.float()
    return model
