"""Masked lookahead attention: the nodes of a tree against a cached prefix and their ancestors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.kernels import causal
from nanolook.kernels.copies import zeros
from nanolook.kernels.kv import KV, CachedKV
from nanolook.kernels.mask import Mask, TextMask, TreeMask
from nanolook.kernels.runtime.jit import Kernel, cdiv, dense_last, power_of_two
from nanolook.kernels.runtime.launch import (
    empty,
    is_supported,
    is_supported_cache,
    run_kernel,
    stands_in_for,
)

if TYPE_CHECKING:
    import triton.language as tl

PROGRAMS = 264  # enough to fill a large GPU twice; the keys are split until there are this many
MAX_SPLITS = 32
MIN_TILE = 16  # tl.dot takes no less
TILE_BYTES = 128  # of one feature over a tile's keys; more would overflow shared memory
_WIDE_HEAD = 128  # features; past this, a tile has fewer keys
MAX_FOLDED = 128  # queries; past this, a mask for each head of the group costs more than it saves
NO_LIMIT = 1 << 30


def tree_attention(q: Tensor, kv: KV, mask: Mask, q_sink: Tensor | None = None) -> Tensor:
    """Attention of q [B, Q, H, D] over a producer's K/V. The result has the shape of q.

    This is the reference for the kernels below, and for causal.py, since plain text is a tree with
    no branches. `q_sink` is q at another rotation, and scores the attention sinks. A query that
    sees nothing gives zeros.
    """
    batch, queries, heads, size = q.shape
    kv_heads = (kv.keys if isinstance(kv, CachedKV) else kv[0]).shape[1]
    # With a group's query heads folded into the query axis, its K/V are read once.
    fold = heads // kv_heads if queries <= MAX_FOLDED else 1
    bias = mask.bias(fold, q.dtype)
    if q_sink is not None:  # twice the features: sinks meet q_sink, and the other keys meet q
        q = torch.cat([q, q_sink], dim=3)
    q = q.transpose(1, 2).reshape(batch, heads // fold, fold * queries, -1)
    outs = []
    for part, pair in in_pieces(kv):
        keys, values = (each.to(q.dtype) for each in pair)  # [sequences, KV heads, S, D]
        if q_sink is not None:
            assert isinstance(mask, TreeMask)
            is_sink = mask.is_sink[part, ..., None]
            keys = torch.cat([keys * ~is_sink, keys * is_sink], dim=3)
            values = F.pad(values, (0, size))  # the flash path needs equal widths
        outs.append(causal.sdpa(q[part], keys, values, bias[part], scale=size**-0.5))
    out = torch.cat(outs)
    out = out if q_sink is None else out[..., :size]
    out = out.view(batch, -1, fold, queries, size).permute(0, 3, 1, 2, 4)
    return out.reshape(batch, queries, heads, size)


def in_pieces(kv: KV) -> Iterator[tuple[slice, Iterable[Tensor]]]:
    """Parts of the batch, each with its keys and values, such that no K/V need to be copied."""
    if not (isinstance(kv, CachedKV) and kv.runs):
        yield slice(None), kv
        return
    first = 0
    for run in kv.runs:
        stop = first + run.stop - run.start
        yield slice(first, stop), kv.at(run)
        first = stop


def tree_attention_causal(q: Tensor, kv: KV, mask: Mask, q_sink: Tensor | None = None) -> Tensor:
    """The fast way for plain text. No flash kernel takes an interleaved group without a mask."""
    if not isinstance(mask, TextMask) or (mask.stride > 1 and mask.queries > 1):
        return tree_attention(q, kv, mask, q_sink)
    keys, values = kv
    return causal.causal_attention(q, keys, values, mask.start, mask.nodiag, mask.window)


def _mask_arguments(mask: TreeMask) -> tuple[list[Tensor], tuple[bool, int, int, int]]:
    """The mask's tensors and numbers, in the order that both kernels take them."""
    tree = [mask.lengths, mask.positions, mask.enter, mask.leave]
    tree += [mask.query_positions, mask.query_enter]
    nodiag, reach, sink = mask.rule
    reach = NO_LIMIT if reach is None else min(reach, NO_LIMIT)
    return tree, (nodiag, reach, sink, mask.ring.pinned)


@stands_in_for(tree_attention)
def tree_attention_c(q: Tensor, kv: KV, mask: Mask, q_sink: Tensor | None = None) -> Any:
    """Unlike the other implementations, this one applies `mask.only` itself."""
    if type(mask) is not TreeMask or type(kv) is not CachedKV or not is_supported(q):
        return NotImplemented
    batch, queries, heads, size = q.shape
    tree, numbers = _mask_arguments(mask)
    staged = mask.enter.shape[1]
    shapes = [(batch, width) for width in (1, staged, staged, staged, queries, queries)]
    if [each.shape for each in tree] != shapes or not is_supported(*tree, dtype=torch.int64):
        return NotImplemented
    if not is_supported_cache(kv, batch, size) or kv.keys.shape[2] != mask.ring.size:
        return NotImplemented
    if heads % kv.keys.shape[1] or size % 2:
        return NotImplemented
    if q_sink is not None:
        if not (is_supported(q_sink) and q_sink.shape == q.shape):
            return NotImplemented
        q_sink = dense_last(q_sink)
    out = empty(*q.shape) if mask.only is None else zeros(q)
    read = [dense_last(q), q_sink, kv.keys, kv.values, kv.slots, *tree, mask.only]
    run_kernel("tree_attention", [out], read, *numbers)
    return out


@Kernel.varying(
    "slots_ptr lengths_ptr positions_ptr enter_ptr leave_ptr query_positions_ptr query_enter_ptr "
    "slots_batch lengths_batch positions_batch enter_batch leave_batch query_positions_batch "
    "query_enter_batch queries staged_nodes reach sink pinned ring_size splits"
)
def attention_kernel(  # type: ignore[no-untyped-def]
    q_ptr, q_sink_ptr, keys_ptr, values_ptr, out_ptr, parts_ptr, log_total_ptr,
    slots_ptr, lengths_ptr, positions_ptr, enter_ptr, leave_ptr,
    query_positions_ptr, query_enter_ptr,
    slots_batch, lengths_batch, positions_batch, enter_batch, leave_batch,
    query_positions_batch, query_enter_batch, kv_slot, kv_head, kv_cell,
    queries, staged_nodes, reach, sink, pinned, ring_size, splits, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, NODIAG: tl.constexpr,
    SINKS: tl.constexpr, WRAPS: tl.constexpr, INT8: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    b = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split = tl.program_id(2)

    # A tile's rows are (query, head of the group) pairs, so that one K/V load serves the group.
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    query = m // GROUP
    is_query = m < queries * GROUP
    row = ((b * queries + query) * KV_HEADS + head) * GROUP + m % GROUP  # in [B, Q, H]
    d = tl.arange(0, BLOCK_D)[None, :]
    in_tile = is_query[:, None] & (d < D)
    q = tl.load(q_ptr + row[:, None] * D + d, in_tile, 0.0)
    if SINKS:
        q_sink = tl.load(q_sink_ptr + row[:, None] * D + d, in_tile, 0.0)
    here = tl.load(query_positions_ptr + b * query_positions_batch + query, is_query, 0)
    entered = tl.load(query_enter_ptr + b * query_enter_batch + query, is_query, 0)
    here = here.to(tl.int32)[:, None]
    entered = entered.to(tl.int32)[:, None]

    # The keys are the sinks, then the prefix within reach, then the staged nodes.
    slot = tl.load(slots_ptr + b * slots_batch)
    length = tl.load(lengths_ptr + b * lengths_batch).to(tl.int32)
    if staged_nodes > BLOCK_N:  # as in a prompt: skip the nodes that come after all these queries
        latest = tl.max(entered)
        last = 0
        for first in range(0, staged_nodes, 1024):
            nodes = first + tl.arange(0, 1024)
            enters = tl.load(enter_ptr + b * enter_batch + nodes, nodes < staged_nodes, 1 << 30)
            last = tl.maximum(last, tl.max(tl.where(enters <= latest, nodes, 0)))
        staged_nodes = last + 1
    oldest = tl.maximum(length - reach, 0)
    sinks = tl.minimum(sink, oldest)
    count = sinks + length + staged_nodes - oldest
    per_split = tl.cdiv(count, splits * BLOCK_N) * BLOCK_N
    stop = tl.minimum(count, (split + 1) * per_split)

    peak = tl.full([BLOCK_M], -1e30, tl.float32)  # finite, so that an empty row makes no NaN
    total = tl.zeros([BLOCK_M], tl.float32)
    out = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(split * per_split, stop, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        is_key = n < stop
        index = tl.where(n < sinks, n, n - sinks + oldest)
        cell = index
        if WRAPS:
            cell = tl.where(index < pinned, index, pinned + (index - pinned) % (ring_size - pinned))
        offsets = slot * kv_slot + head * kv_head + cell[:, None].to(tl.int64) * kv_cell
        k = tl.load(keys_ptr + offsets + d, is_key[:, None] & (d < D), 0)
        v = tl.load(values_ptr + offsets + d, is_key[:, None] & (d < D), 0)
        if INT8:  # a scale is the upper half of a float32
            upper_half = tl.pointer_type(tl.int16)
            k_bits = tl.load((keys_ptr + offsets + D).to(upper_half), is_key[:, None], 0)
            v_bits = tl.load((values_ptr + offsets + D).to(upper_half), is_key[:, None], 0)
            k = (k * (k_bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)).to(q.dtype)
            v = (v * (v_bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)).to(q.dtype)

        # Only staged nodes load anything for the mask; the prefix is everyone's ancestor.
        staged = is_key & (index >= length)
        j = index - length
        position = tl.load(positions_ptr + b * positions_batch + j, staged, 0).to(tl.int32)
        position = tl.where(staged, position, index)[None, :]
        enter = tl.load(enter_ptr + b * enter_batch + j, staged, 0).to(tl.int32)
        leave = tl.load(leave_ptr + b * leave_batch + j, staged, 1 << 30).to(tl.int32)
        visible = is_key[None, :] & (enter[None, :] <= entered) & (entered < leave[None, :])
        visible &= (here - position <= reach) | (position < sink)
        if NODIAG:
            visible &= position < here

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SINKS:  # noqa: SIM102 (the outer test is decided at compile time)
            if (start < sink) | (length < sink):
                sink_scores = tl.dot(q_sink, tl.trans(k), input_precision="ieee")
                scores = tl.where(position < sink, sink_scores, scores)
        scores = tl.where(visible, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    out /= total[:, None]
    if splits == 1:
        tl.store(out_ptr + row[:, None] * D + d, out, in_tile)
    else:
        part = row * splits + split
        tl.store(parts_ptr + part[:, None] * D + d, out, in_tile)
        tl.store(log_total_ptr + part, peak + tl.log2(total), is_query)


@Kernel.varying("splits")
def merge_kernel(  # type: ignore[no-untyped-def]
    parts_ptr, log_total_ptr, out_ptr, splits,
    D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    part = row * splits + tl.arange(0, BLOCK_S)
    is_part = tl.arange(0, BLOCK_S) < splits
    d = tl.arange(0, BLOCK_D)
    log_total = tl.load(log_total_ptr + part, is_part, float("-inf"))
    parts = tl.load(parts_ptr + part[:, None] * D + d, is_part[:, None] & (d < D), 0.0)
    weights = tl.exp2(log_total - tl.max(log_total))
    tl.store(out_ptr + row * D + d, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), d < D)


@torch.library.custom_op("nanolook::tree_attention", mutates_args=())
def forward(
    q: Tensor, q_sink: Tensor, keys: Tensor, values: Tensor, slots: Tensor, tree: list[Tensor],
    nodiag: bool, reach: int, sink: int, pinned: int,
) -> Tensor:  # fmt: skip
    batch, queries, heads, size = q.shape
    kv_heads, cells = keys.shape[1:3]
    if keys.stride() != values.stride() or keys.stride(3) != 1:
        keys = keys.contiguous()
        values = values.contiguous()
    integers = [dense_last(tensor) for tensor in (slots, *tree)]
    group = heads // kv_heads
    block_d = max(power_of_two(size), MIN_TILE)
    block_n = max(TILE_BYTES // q.itemsize // cdiv(block_d, _WIDE_HEAD), MIN_TILE)
    block_m = MIN_TILE if queries * group <= MIN_TILE else block_n  # each size is a build
    tiles = cdiv(queries * group, block_m)
    # The grid depends on shapes alone and lengths are read on the device: a graph can replay it.
    splits = min(cdiv(PROGRAMS, batch * kv_heads * tiles), cdiv(cells, 2 * block_n), MAX_SPLITS)
    out = q.new_empty(q.shape)
    log_total = q.new_empty(batch * queries * heads, splits, dtype=torch.float32)
    parts = log_total.new_empty(*log_total.shape, size) if splits > 1 else log_total
    scale = math.log2(math.e) * size**-0.5  # the kernel exponentiates in base 2
    attention_kernel[(batch * kv_heads, tiles, splits)](
        q.contiguous(), q_sink.contiguous(), keys, values, out, parts, log_total,
        *integers, *(tensor.stride(0) for tensor in integers), *keys.stride()[:3],
        queries, tree[1].shape[1], reach, sink, pinned, cells, splits, scale,
        KV_HEADS=kv_heads, GROUP=group, D=size, NODIAG=nodiag, SINKS=sink > 0,
        WRAPS=reach < NO_LIMIT, INT8=keys.dtype == torch.int8,
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_D=block_d, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        merge_kernel[(len(parts),)](
            parts, log_total, out, splits, D=size, BLOCK_D=block_d, BLOCK_S=MAX_SPLITS
        )
    return out


forward.register_fake(lambda q, *_: q.new_empty(q.shape))


def tree_attention_triton(q: Tensor, kv: KV, mask: Mask, q_sink: Tensor | None = None) -> Tensor:
    if not (isinstance(mask, TreeMask) and isinstance(kv, CachedKV)):
        return tree_attention(q, kv, mask, q_sink)
    tree, numbers = _mask_arguments(mask)
    q_sink = q if q_sink is None else q_sink
    return forward(q, q_sink, kv.keys, kv.values, kv.slots, tree, *numbers)
