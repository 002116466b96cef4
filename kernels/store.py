"""The cache write: the keys and values of new tokens go to their cells."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanolook.kernels.kv import CachedKV
from nanolook.kernels.runtime.jit import Kernel, dense_last, power_of_two
from nanolook.kernels.runtime.launch import (
    is_supported,
    is_supported_cache,
    run_kernel,
    stands_in_for,
)

if TYPE_CHECKING:
    import triton.language as tl


def store(k: Tensor, v: Tensor, kv: CachedKV, cells: Tensor) -> None:
    """k and v [B, T, H, D] go into each sequence's slot, at `cells` [B, T]."""
    kv.keys[kv.slots, :, cells] = k.to(kv.keys.dtype)
    kv.values[kv.slots, :, cells] = v.to(kv.values.dtype)


@stands_in_for(store)
def store_c(k: Tensor, v: Tensor, kv: CachedKV, cells: Tensor) -> Any:
    if not (is_supported(k, v) and is_supported(cells, dtype=torch.int64)):
        return NotImplemented
    batch, tokens, heads, size = k.shape
    if k.shape != v.shape or cells.shape != (batch, tokens):
        return NotImplemented
    if not is_supported_cache(kv, batch, size) or kv.keys.shape[1] != heads:
        return NotImplemented
    read = [dense_last(k), dense_last(v), kv.slots, cells]
    return run_kernel("store", [kv.keys, kv.values], read)


@Kernel.varying("slots_ptr cells_ptr slots_batch tokens")
def store_kernel(  # type: ignore[no-untyped-def]
    k_ptr, v_ptr, keys_ptr, values_ptr, slots_ptr, cells_ptr, k_batch, k_token, k_head,
    v_batch, v_token, v_head, cache_slot, cache_head, cache_cell, slots_batch, tokens, heads,
    D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    b = row // tokens
    t = row % tokens
    h = tl.arange(0, BLOCK_H)[:, None].to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    inside = (h < heads) & (d < D)
    k = tl.load(k_ptr + b * k_batch + t * k_token + h * k_head + d, inside)
    v = tl.load(v_ptr + b * v_batch + t * v_token + h * v_head + d, inside)
    slot = tl.load(slots_ptr + b * slots_batch)
    cell = tl.load(cells_ptr + row)
    offsets = slot * cache_slot + h * cache_head + cell * cache_cell + d
    tl.store(keys_ptr + offsets, k, inside)
    tl.store(values_ptr + offsets, v, inside)


@torch.library.custom_op("nanolook::store", mutates_args=("keys", "values"))
def forward(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, cells: Tensor
) -> None:
    k = dense_last(k)
    v = dense_last(v)
    batch, tokens, heads, size = k.shape
    store_kernel[(batch * tokens,)](
        k, v, keys, values, slots, cells.contiguous(), *k.stride()[:3], *v.stride()[:3],
        *keys.stride()[:3], slots.stride(0), tokens, heads,
        D=size, BLOCK_H=power_of_two(heads), BLOCK_D=power_of_two(size),
    )  # fmt: skip


def store_triton(k: Tensor, v: Tensor, kv: CachedKV, cells: Tensor) -> None:
    forward(k, v, kv.keys, kv.values, kv.slots, cells)
