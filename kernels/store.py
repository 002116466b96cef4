"""The cache write: new rows' keys and values go to their slots."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanolook.kernels.runtime.jit import Kernel, dense_last, power_of_two
from nanolook.kernels.runtime.launch import (
    is_supported,
    is_supported_cache,
    run_kernel,
    stands_in_for,
)

if TYPE_CHECKING:
    import triton.language as tl


def store(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """k and v [B, T, H, D] go into keys and values [B, H, slots, D], at `slots` [B, T]."""
    index = slots[:, :, None, None].expand(k.shape)
    keys.transpose(1, 2).scatter_(1, index, k.to(keys.dtype))
    values.transpose(1, 2).scatter_(1, index, v.to(values.dtype))


@stands_in_for(store)
def store_c(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Any:
    if not (
        is_supported(k, v)
        and is_supported_cache(keys, values)
        and is_supported(slots, dtype=torch.int64)
    ):
        return NotImplemented
    batch, tokens, heads, size = k.shape
    alike = k.shape == v.shape and keys.shape == values.shape and slots.shape == (batch, tokens)
    fits = keys.shape == (batch, heads, keys.shape[2], size)
    if not (alike and fits and keys.stride(3) == values.stride(3) == 1):
        return NotImplemented
    return run_kernel("store", [keys, values], [dense_last(k), dense_last(v), slots])


@Kernel.varying("slots_ptr tokens")
def store_kernel(  # type: ignore[no-untyped-def]
    k_ptr, v_ptr, keys_ptr, values_ptr, slots_ptr, k_batch, k_token, k_head,
    v_batch, v_token, v_head, cache_batch, cache_head, cache_slot, tokens, heads,
    D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    b, t = row // tokens, row % tokens
    h = tl.arange(0, BLOCK_H)[:, None].to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    inside = (h < heads) & (d < D)
    k = tl.load(k_ptr + b * k_batch + t * k_token + h * k_head + d, inside)
    v = tl.load(v_ptr + b * v_batch + t * v_token + h * v_head + d, inside)
    place = b * cache_batch + h * cache_head + tl.load(slots_ptr + row) * cache_slot + d
    tl.store(keys_ptr + place, k, inside)
    tl.store(values_ptr + place, v, inside)


@torch.library.custom_op("nanolook::store", mutates_args=("keys", "values"))
def store_triton(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    k, v = dense_last(k), dense_last(v)
    batch, tokens, heads, size = k.shape
    store_kernel[(batch * tokens,)](
        k, v, keys, values, slots.contiguous(), *k.stride()[:3], *v.stride()[:3],
        *keys.stride()[:3], tokens, heads,
        D=size, BLOCK_H=power_of_two(heads), BLOCK_D=power_of_two(size),
    )  # fmt: skip
