"""Rotary position embedding, alone and fused with the cache write. Heads are [B, T, H, D]."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanolook.config import ModelConfig
from nanolook.kernels.jit import Kernel, dense_last, power_of_two

if TYPE_CHECKING:
    import triton.language as tl


@cache
def frequencies(size: int, theta: float, device: torch.device, **scaling: Any) -> Tensor:
    """[D]: negated in the first half, which puts the rotation's minus sign into sin."""
    rates = 1.0 / theta ** (torch.arange(0, size, 2, device="cpu").float() / size)
    if scaling.get("rope_type") == "linear":
        rates = rates / scaling["factor"]
    elif scaling:  # llama3: long waves are slowed, short ones kept, and those between blended
        turns = scaling["original_max_position_embeddings"] * rates / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        rates = kept * rates + (1 - kept) * rates / scaling["factor"]
    return torch.cat([-rates, rates]).to(device, torch.float64)


def angles(positions: Tensor, config: ModelConfig) -> Tensor:
    """[B, T, 1, D], in float64, which stays precise however long a stream runs."""
    scaling = config.rope_scaling or {}
    rates = frequencies(config.head_size, config.rope_theta, positions.device, **scaling)
    return positions[:, :, None, None] * rates


def rotation(positions: Tensor, config: ModelConfig) -> Tensor:
    """The `turn` that the functions below take: cos and sin, [B, T, 2, D]."""
    angle = angles(positions, config)
    return torch.cat([angle.cos(), angle.sin()], dim=2).float()


def rope(x: Tensor, turn: Tensor) -> Tensor:
    cos, sin = turn.chunk(2, dim=2)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


def rope_store(
    k: Tensor, v: Tensor, turn: Tensor, keys: Tensor, values: Tensor, slots: Tensor,
    rope: Callable[[Tensor, Tensor], Tensor] = rope,
) -> None:  # fmt: skip
    """Writes rotated k, and v, into keys and values [B, H, slots, D]. `slots` is [B, T],
    expanded to k's shape.
    """
    keys.transpose(1, 2).scatter_(1, slots, rope(k, turn))
    values.transpose(1, 2).scatter_(1, slots, v)


def pair_up(features: Tensor, size: int) -> Tensor:
    """Reorders a q or k projection's outputs so that those that turn together are neighbours.
    No score changes, and on float32 the rotation becomes one complex product.
    """
    return features.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def rotation_paired(positions: Tensor, config: ModelConfig) -> Tensor:
    angle = angles(positions, config)[..., config.head_size // 2 :]
    return (angle * 1j).exp().to(torch.complex64)


def rope_paired(x: Tensor, turn: Tensor) -> Tensor:
    return (x.view(torch.complex64) * turn).view(torch.float32)


@Kernel
def rope_kernel(  # type: ignore[no-untyped-def]
    x_ptr, v_ptr, turn_ptr, out_ptr, values_ptr, slots_ptr,
    x_batch, x_token, x_head, v_batch, v_token, v_head, out_batch, out_token, out_head,
    turn_batch, tokens, heads, sign,
    D: tl.constexpr, STORE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    b, t = row // tokens, row % tokens
    h = tl.arange(0, BLOCK_H)[:, None].to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    inside = (h < heads) & (d < D // 2)
    turn = turn_ptr + b * turn_batch + t * 2 * D + D // 2 + d
    cos, sin = tl.load(turn, d < D // 2, 0.0), tl.load(turn + D, d < D // 2, 0.0) * sign
    x = x_ptr + b * x_batch + t * x_token + h * x_head + d
    first = tl.load(x, inside, 0.0).to(tl.float32)
    second = tl.load(x + D // 2, inside, 0.0).to(tl.float32)
    slot = t
    if STORE:
        slot = tl.load(slots_ptr + row)
    out = b * out_batch + slot * out_token + h * out_head + d
    tl.store(out_ptr + out, first * cos - second * sin, inside)
    tl.store(out_ptr + out + D // 2, second * cos + first * sin, inside)
    if STORE:
        v = v_ptr + b * v_batch + t * v_token + h * v_head + d
        tl.store(values_ptr + out, tl.load(v, inside), inside)
        tl.store(values_ptr + out + D // 2, tl.load(v + D // 2, inside), inside)


def launch(
    x: Tensor, turn: Tensor, sign: float, out: Tensor, store: tuple[Tensor, ...] = ()
) -> None:
    x, turn = dense_last(x), turn.contiguous()
    v, values, slots = store or (x, out, out)
    batch, tokens, heads, size = x.shape
    rope_kernel[(batch * tokens,)](
        x, v, turn, out, values, slots, *x.stride()[:3], *v.stride()[:3], *out.stride()[:3],
        tokens * 2 * size if len(turn) > 1 else 0, tokens, heads, sign,
        D=size, STORE=bool(store), BLOCK_H=power_of_two(heads), BLOCK_D=power_of_two(size // 2),
    )  # fmt: skip


@torch.library.custom_op("nanolook::rope", mutates_args=())
def rope_triton(x: Tensor, turn: Tensor, sign: float = 1.0) -> Tensor:
    out = x.new_empty(x.shape)
    launch(x, turn, sign, out)
    return out


@torch.library.custom_op("nanolook::rope_store", mutates_args=("keys", "values"))
def rope_store_triton(
    k: Tensor, v: Tensor, turn: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> None:
    store = dense_last(v), values, slots[:, :, 0, 0].contiguous()
    launch(k, turn, 1.0, keys.transpose(1, 2), store)


def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.sign = inputs[2]


def gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    return rope_triton(dout, *ctx.saved_tensors, -ctx.sign), None, None  # the turn back


rope_triton.register_fake(lambda x, *_: x.new_empty(x.shape))
rope_triton.register_autograd(gradients, setup_context=remember)
