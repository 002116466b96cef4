"""`--approximate`: guessing on cyclic layouts with too few passes, which changes the text.

A guess reads its ancestors' K/V from the top of the span, which a first pass has not yet computed.
So they start as the K/V that the same token had earlier in the text, rotated to the new position.
"""

from collections.abc import Sequence

import torch

from nanolook.kernels.kv import from_cells, to_cells
from nanolook.kernels.ops import Ops
from nanolook.kernels.rope import gain
from nanolook.kvcache import KVCache
from nanolook.tree import Tree

SEARCH = 1024  # tokens back


def last_seen(cached: list[int], oldest: int, before: int, token: int) -> int:
    """The last position of `token`, preferably after `before`. Failing that, the last of all."""
    positions = [i for i in range(len(cached) - 1, oldest - 1, -1) if cached[i] == token]
    after_before = [i for i in positions if i and cached[i - 1] == before]
    return (after_before or positions or [len(cached) - 1])[0]


def warm_start(cache: KVCache, ops: Ops, slots: Sequence[int], trees: Sequence[Tree]) -> None:
    shape = cache.shape
    config = shape.config
    reach = min(SEARCH, *map(shape.reach, config.layout.producers))  # older K/V may be evicted
    copies = []
    for slot, tree in zip(slots, trees, strict=True):
        cached = cache.tokens[slot]
        length = len(cached)
        for node in {*tree.parents} & {*tree.computed}:  # no lower layer reads a leaf's K/V
            before = tree.tokens[tree.parents[node]] if node else cached[-1]
            position = last_seen(cached, max(length - reach, 0), before, tree.tokens[node])
            copies.append((slot, position, length + node, length + tree.depths[node] - position))
    if not copies:
        return
    batch, old, new, distance = torch.tensor(copies).to(cache.device, non_blocking=True).T
    cos_sin = ops.rotation(distance[None], config) / gain(config)  # stored keys have the gain
    for span in config.layout.spans:
        for i in config.layout.read_from_below[span]:
            keys, values = cache.kv[i]
            cell = shape.rings[i].cell
            rotated = ops.rope(from_cells(keys[batch, :, cell(old)], torch.float32)[None], cos_sin)
            keys[batch, :, cell(new)] = to_cells(rotated[0], keys.dtype)
            values[batch, :, cell(new)] = values[batch, :, cell(old)]
