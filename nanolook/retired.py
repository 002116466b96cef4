"""Released functions and methods that nanolook no longer calls, in terms of those that it does.

Only aliases.py leads here, while the modules that they belonged to are being imported. So what
they need of those is imported at the call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanolook.kernels import build, linear, packed, rmsnorm, rope, store
from nanolook.kernels.cross_entropy import IGNORE, head_loss, head_loss_chunked
from nanolook.kernels.store import store_triton

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja"),
)


def nothing_to_do(model: Any) -> None:
    """For a speed-up that changed no result, and is gone."""


def stop_tokens(folder: Path) -> tuple[int, ...]:
    from nanolook.checkpoint import read_config

    return read_config(folder).eos_token_id


def read_prompts(path: Path) -> list[tuple[str, Any, str]]:
    from nanolook.cli.inputs import read_requests

    return [(each.where, each.prompt, each.category) for each in read_requests(path)]


def split(product: linear.Product, sizes: list[int], x: Tensor) -> tuple[Tensor, ...]:
    return product(x).split_with_sizes(sizes, -1)


def split_heads(product: linear.Product, heads: list[int], x: Tensor) -> tuple[Tensor, ...]:
    return product(x).unflatten(-1, (sum(heads), -1)).split_with_sizes(heads, 2)


def pack_products(model: Any, pack: object) -> None:
    from nanolook.decoding.tuning import tune

    tune(model, ",".join(model.ops.fast | {"pack"}))


def can_pack_half(weights: Sequence[Tensor]) -> bool:
    return all(each.itemsize == 2 for each in weights) and packed.can_pack(weights)


def pack_half(weight: Tensor, bias: Tensor | None) -> linear.Product:
    weight = nn.Parameter(weight.detach(), requires_grad=False)
    if build.library():
        packed.pack_all([weight])
    else:
        weight.data = weight.data.float()
    bias = None if bias is None else bias.float()
    return torch.no_grad()(partial(linear.linear_c, weight=weight, bias=bias))


def pack_weight(weight: Tensor, bias: Tensor | None) -> linear.Product:
    if weight.is_cpu and weight.dtype == torch.float32:
        return pack_half(weight, bias)
    return partial(F.linear, weight=weight, bias=bias)


def pack_chain(tokens: Sequence[int], length: int, wanted: int) -> Tensor:
    from nanolook.drafters.draft import Tree
    from nanolook.kvcache import pack

    return pack([Tree.chain(tokens, wanted)], [length], len(tokens), wanted)


def cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return head_loss(partial(F.linear, weight=weight), hidden, targets, len(weight))


def mean_loss(hidden: Tensor, weight: Tensor, targets: Tensor, triton: bool) -> Tensor:
    return head_loss_chunked(partial(F.linear, weight=weight), hidden, targets, len(weight), triton)


def cross_entropy_chunked(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return mean_loss(hidden, weight, targets, triton=False)


def cross_entropy_triton(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return mean_loss(hidden, weight, targets, triton=True)


def loss_outputs(
    hidden: Tensor, weight: Tensor, targets: Tensor, triton: bool, gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    dweight = weight.new_zeros(weight.shape if gradient else 0, dtype=torch.float32)
    return dweight.new_zeros(()), hidden.new_empty(hidden.shape if gradient else 0), dweight


def summed_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, triton: bool, gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = [
        each if each.requires_grad else each.detach().requires_grad_() for each in (hidden, weight)
    ]
    with torch.set_grad_enabled(gradient):
        scored = (targets != IGNORE).sum()
        loss = mean_loss(inputs[0], inputs[1].to(hidden.dtype), targets, triton) * scored
    if not gradient:
        return loss, hidden.new_empty(0), loss.new_empty(0)
    dhidden, dweight = torch.autograd.grad(loss, inputs, retain_graph=True)
    return loss, dhidden, dweight.float()


def loss_remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])


def loss_gradients(ctx: Any, dloss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *(each * dloss for each in ctx.saved_tensors), None, None, None


def lean(weight: Tensor, eps: float) -> Callable[..., tuple[Tensor, Tensor]]:
    return lambda x, delta=None: rmsnorm.rms_norm(x, weight, eps, delta)


def pair_up(features: Tensor, size: int) -> Tensor:
    return features.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def rotation_paired(positions: Tensor, config: Any) -> Tensor:
    cos, sin = rope.rotation(positions, config)[..., config.head_size // 2 :].chunk(2, dim=2)
    return torch.complex(cos, sin)


def rope_paired(x: Tensor, turn: Tensor) -> Tensor:
    return (x.view(torch.complex64) * turn).view(torch.float32)


def rope_store(
    k: Tensor, v: Tensor, turn: Tensor, keys: Tensor, values: Tensor, slots: Tensor,
    rope: Callable[[Tensor, Tensor], Tensor] = rope.rope,
) -> None:  # fmt: skip
    store.store(rope(k, turn), v, keys, values, slots[:, :, 0, 0])


def rope_launch(
    x: Tensor, turn: Tensor, sign: float, out: Tensor, store: tuple[Tensor, ...] = ()
) -> None:
    if store:
        v, values, slots = store
        store_triton(rope.rope_triton(x, turn, sign), v, out.transpose(1, 2), values, slots)
    else:
        out.copy_(rope.rope_triton(x, turn, sign))


def rope_store_triton(
    k: Tensor, v: Tensor, turn: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> None:
    store_triton(rope.rope_triton(k, turn), v, keys, values, slots[:, :, 0, 0])


def generation_methods(generation: Any) -> None:
    generation.Generation.drafter = property(lambda self: self.guesser)


def ops_methods(ops: Any) -> None:
    ops.Ops.use_pairs = nothing_to_do
    ops.Ops.rope_store = property(lambda self: partial(rope_store, rope=self.rope))
    ops.Ops.cross_entropy = lambda self, hidden, weight, targets: self.head_loss(
        partial(self.linear, weight=weight, bias=None), hidden, targets, len(weight)
    )


def model_methods(model: Any) -> None:
    model.Attention.qkv = lambda self, x: (self.heads(self.q_proj(x)), *self.kv(x))
    model.Block.produce = lambda self, x, rows: self(x, rows.for_kv(), None, True)[1]


def _store(rows: Any, role: Any, k: Tensor, v: Tensor) -> Any:
    return rows.write(role, rows.ops.rope(k, rows.cos_sin), v)


def _attend(rows: Any, role: Any, q: Tensor, source: Any) -> Tensor:
    source = rows.kv[role.source] if hasattr(rows, "kv") else source
    if source is None:
        return torch.zeros_like(q)
    near = rows.near_sinks(role)
    q_sink = rows.ops.rope(q, near.cos_sin) if near else None
    q = rows.ops.rope(q, rows.cos_sin)
    return rows.ops.attend(q, *source, rows.mask(role, source[0]), q_sink)


def _spread(step: Any, x: Tensor) -> Tensor:
    zeros = x.new_zeros(len(x), step.plan.rows, x.shape[2])
    return zeros.index_put_((step.sequence, step.wanted), x)


def _sink_turn(step: Any) -> Tensor:
    furthest = step.cache.streaming.sink + step.cache.streaming.window
    return step.ops.rotation(step.positions.clamp(max=furthest), step.cache.config)


def _spots(step: Any) -> dict[Any, Tensor]:
    shape = -1, -1, step.cache.config.kv_heads, step.cache.config.head_size
    return {ring: slots[:, :, None, None].expand(shape) for ring, slots in step.slots.items()}


def rows_methods(rows: Any) -> None:
    rows.Text.store = rows.Step.store = _store
    rows.Text.attend = rows.Step.attend = _attend
    rows.Step.spread = _spread
    rows.Step.turn = property(lambda self: self.cos_sin)
    rows.Step.query_positions = property(lambda self: self.positions)
    rows.Step.sink_turn = property(_sink_turn)
    rows.Step.spots = property(_spots)
