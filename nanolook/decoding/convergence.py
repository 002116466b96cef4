"""When a chunk of a prompt has had enough passes over a cyclic span.

Each sequence of a call ends with the pass in which its own K/V converged, so its result does not
depend on the batch. While others go on, it makes that same pass again from the same K/V.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from nanolook.decoding.prefill import PrefillCall
from nanolook.kernels.kv import from_cells
from nanolook.kvcache import KVCache


class Convergence:
    def __init__(self, cache: KVCache, call: PrefillCall) -> None:
        self.cache = cache
        self.call = call
        # A cycle, since a call runs several times while its CUDA graph is captured.
        self.spans = itertools.cycle(cache.shape.config.layout.spans)
        self.span = next(self.spans)
        self.passes = 0  # over that span
        self.before: Tensor | None = None  # its K/V, as that pass found them
        self.failed: set[int] = set()  # the slots that ran out of passes

        def column(values: Sequence[float]) -> Tensor:
            return torch.tensor(values).to(cache.device, non_blocking=True)[:, None]  # [B, 1]

        self.slots = column(call.slots)
        self.tokens = column([len(chain) for chain in call.chains])
        self.tolerances = column(call.tolerances)
        lengths = column([cache.length(slot) for slot in call.slots])
        self.indices = lengths + torch.arange(call.plan.nodes, device=cache.device)  # [B, T]

    def again(self) -> bool:
        """Call it after each pass. It always wants a second. After a no, the next span begins."""
        self.passes += 1
        after = torch.stack([stored[self.slots, :, cells] for stored, cells in self._staged()])
        if self.before is None:
            self.before = after
            return True
        converged = self._converged(self.before, after)  # [B]
        moving = list(itertools.compress(self.call.slots, (~converged).tolist()))
        if not moving or self.passes == self.call.max_passes:
            self.failed.update(moving)
            self.span = next(self.spans)
            self.passes = 0
            self.before = None
            return False
        self.before = torch.where(converged[:, None, None, None], self.before, after)
        if len(moving) < len(converged):
            for (stored, cells), before in zip(self._staged(), self.before, strict=True):
                stored[self.slots, :, cells] = before
        return True

    def _staged(self) -> list[tuple[Tensor, Tensor]]:
        """The keys and the values of each producer in the span, and the chunk's cells in them."""
        shape = self.cache.shape
        return [
            (stored, shape.cells(shape.rings[i], self.indices))
            for i in self.span
            for stored in self.cache.kv.get(i, ())
        ]

    def _converged(self, before: Tensor, after: Tensor) -> Tensor:
        """[B], from [keys and values, B, T, KV heads, D]."""
        before, after = (from_cells(each, torch.float32).flatten(3) for each in (before, after))
        change = (after - before).norm(dim=3)
        is_still = change <= self.tolerances * after.norm(dim=3)
        is_exact = self.tokens[:, 0] <= self.passes * self.call.plan.groups
        is_finite = change.isfinite().all(0).all(1)  # an early pass may overflow by itself
        return (is_still.all(0).all(1) | is_exact) & is_finite
