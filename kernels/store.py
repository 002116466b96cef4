"""The cache write: the keys and values of new tokens go to their cells."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanolook.kernels.kv import CachedKV, to_cells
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
    kv.keys[kv.slots, :, cells] = to_cells(k, kv.keys.dtype)
    kv.values[kv.slots, :, cells] = to_cells(v, kv.values.dtype)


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
    D: tl.constexpr, INT8: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    b = row // tokens
    t = row % tokens
    h = tl.arange(0, BLOCK_H)[:, None].to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    inside = (h < heads) & (d < D)
    k = tl.load(k_ptr + b * k_batch + t * k_token + h * k_head + d, inside, 0.0)
    v = tl.load(v_ptr + b * v_batch + t * v_token + h * v_head + d, inside, 0.0)
    slot = tl.load(slots_ptr + b * slots_batch)
    cell = tl.load(cells_ptr + row)
    start = slot * cache_slot + h * cache_head + cell * cache_cell
    for which in tl.static_range(2):
        x = k if which == 0 else v
        to = (keys_ptr if which == 0 else values_ptr) + start
        if INT8:  # `to_cells` in kv.py, with no bfloat16, which Triton's interpreter gets wrong
            # As integers, floats of one sign keep their order, and a NaN is the largest.
            x = x.to(tl.float32)
            top = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
            scale = top.to(tl.float32, bitcast=True) * (1 / 127)
            bits = tl.where(scale < 1e-30, 1e-30, scale).to(tl.int32, bitcast=True)
            bits = tl.minimum(bits & 0x7FFFFFFF, 0x7FC00000)
            bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # the nearest bfloat16
            tl.store(to + D, bits.to(tl.int8), h < heads)
            tl.store(to + D + 1, (bits >> 8).to(tl.int8), h < heads)
            x = tl.div_rn(x, (bits << 16).to(tl.float32, bitcast=True))
            x = (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)  # the sum is rounded
        tl.store(to + d, x, inside)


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
        D=size, INT8=keys.dtype == torch.int8,
        BLOCK_H=power_of_two(heads), BLOCK_D=power_of_two(size),
    )  # fmt: skip


def store_triton(k: Tensor, v: Tensor, kv: CachedKV, cells: Tensor) -> None:
    forward(k, v, kv.keys, kv.values, kv.slots, cells)
