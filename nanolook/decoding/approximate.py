"""APPROXIMATE lookahead on cyclic layouts: fewer passes than exactness needs. It changes the text.

A guess reads its ancestors' K/V from the top of the span, which a first pass has not yet made. So
they start as those that the same token had earlier in the text, rotated to the new position.
"""

from collections.abc import Sequence

import torch

from nanolook.drafters.draft import Tree
from nanolook.kernels.ops import Ops
from nanolook.kernels.rope import gain
from nanolook.kvcache import KVCache

SEARCH = 1024  # tokens back


def last_seen(text: list[int], oldest: int, before: int | None, token: int) -> int:
    """Where `token` last stood in the cache, best after the same token; else the last position."""
    places = [i for i in range(len(text) - 2, oldest - 1, -1) if text[i] == token]
    return next((i for i in places if text[i - 1] == before), (places or [len(text) - 2])[0])


def warm_start(cache: KVCache, ops: Ops, trees: Sequence[Tree], texts: Sequence[list[int]]) -> None:
    layout = cache.config.layout
    moves = []
    held = min([SEARCH, *(ring.size - ring.pinned - cache.room for ring in cache.wrapping)])
    for b, (tree, text) in enumerate(zip(trees, texts, strict=True)):
        length = cache.lengths[b]
        for row in set(tree.parents[1:]):  # no other row is read from below
            before = tree.tokens[tree.parents[row]] if row else text[-2]
            place = last_seen(text, max(length - held, 0), before, tree.tokens[row])
            moves.append((b, place, length + row, length + tree.depths[row] - place))
    if not moves:
        return
    sequence, old, new, distance = torch.tensor(moves).to(cache.device, non_blocking=True).T
    cos_sin = ops.rotation(distance[None], cache.config) / gain(cache.config)  # keys have it
    for i in (i for span in layout.spans for i in layout.handed_on[span]):
        keys, values = cache.kv[i]
        slot = cache.rings[i].slot
        keys[sequence, :, slot(new)] = ops.rope(keys[sequence, :, slot(old)][None], cos_sin)[0]
        values[sequence, :, slot(new)] = values[sequence, :, slot(old)]
