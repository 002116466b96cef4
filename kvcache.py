"""Preallocated keys and values, for producing layers only: stage, commit, evict.

A step's T rows are *staged* at indices length .. length + T - 1, as if all would be accepted.
`commit` then moves the accepted ones down to their true positions. Where no reader looks further
back than some distance, indices wrap around a ring that holds that distance plus the room for
staging, so eviction is just being overwritten.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nanolook.config import ModelConfig
from nanolook.hardware import require_memory
from nanolook.kernels.mask import Ring, Rule
from nanolook.layout import Role


@dataclass(frozen=True)
class Streaming:
    """StreamingLLM: a token sees the first `sink` tokens, the `window` before it, and itself."""

    sink: int
    window: int


def attention_rule(role: Role, streaming: Streaming | None) -> Rule:
    if role.window is not None:  # a sliding layer gets no sinks
        reach = min(role.window - 1, streaming.window) if streaming else role.window - 1
        return Rule(role.nodiag, reach)
    return Rule(role.nodiag, streaming.window, streaming.sink) if streaming else Rule(role.nodiag)


def plan_rings(
    config: ModelConfig, length: int, room: int, spare: int, streaming: Streaming | None = None
) -> dict[int, Ring]:
    """For each producer, the storage that its widest reader needs."""
    rings = {}
    for producer in config.layout.producers:
        rules = [attention_rule(r, streaming) for r in config.layout.roles if r.source == producer]
        sink = max(rule.sink for rule in rules)
        reach = max(length if rule.reach is None else rule.reach for rule in rules)
        rings[producer] = Ring(min(sink, length), min(sink + reach + room, length + spare))
    return rings


def bytes_per_slot(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.kv_heads * config.head_size * dtype.itemsize


class KVCache:
    def __init__(
        self,
        config: ModelConfig,
        batch: int,
        length: int,
        room: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        streaming: Streaming | None = None,
        spare: int | None = None,
    ) -> None:
        """Holds `batch` sequences of up to `length` tokens. A call stages up to `room` rows for
        each, of which at most `spare` (default: all) lie past that length.
        """
        spare = room if spare is None else spare
        self.config, self.length, self.room, self.streaming = config, length, room, streaming
        self.device = torch.device(device)
        self.lengths = [0] * batch  # the tokens committed so far, evicted ones included
        self.rules = [attention_rule(role, streaming) for role in config.layout.roles]
        self.rings = plan_rings(config, length, room, spare, streaming)
        self.wrapping = {ring for ring in self.rings.values() if ring.size < length + spare}
        slots = batch * sum(ring.size for ring in self.rings.values())
        self.nbytes = slots * bytes_per_slot(config, dtype)
        mend = "lower --batch-size or --max-new-tokens, or set --window"
        require_memory(self.nbytes, self.device, "the KV cache", mend)

        # Producers with equal rings share a tensor, so that one copy commits them all.
        self.storage: dict[Ring, Tensor] = {}  # [producers, 2, B, KV heads, slots, D]
        self.kv: dict[int, tuple[Tensor, Tensor]] = {}  # views, each [B, KV heads, slots, D]
        for ring in dict.fromkeys(self.rings.values()):
            producers = [i for i in self.rings if self.rings[i] == ring]
            shape = (len(producers), 2, batch, config.kv_heads, ring.size, config.head_size)
            # Zeros, not empty: a NaN in a masked slot would still poison attention.
            self.storage[ring] = torch.zeros(shape, dtype=dtype, device=device)
            for i, pair in zip(producers, self.storage[ring], strict=True):
                self.kv[i] = pair[0], pair[1]

    def commit(self, paths: Sequence[Sequence[int]], first: int = 0) -> None:
        """Keeps the staged rows `paths[b]` of sequence `first + b`, in that order."""
        moves = [
            (b, self.lengths[b] + row, self.lengths[b] + depth)
            for b, path in enumerate(paths, first)
            for depth, row in enumerate(path)
            if row != depth  # a chain is already in place
        ]
        if moves:
            sequence, staged, final = torch.tensor(moves).to(self.device, non_blocking=True).T
            for ring, stored in self.storage.items():
                rows = stored[:, :, sequence, :, ring.slot(staged)]
                stored[:, :, sequence, :, ring.slot(final)] = rows
        for b, path in enumerate(paths, first):
            self.lengths[b] += len(path)

    def rewind(self, sequence: int, length: int) -> int:
        """Forgets all but the first `length` tokens, or all of them if a ring has lost some."""
        held = self.lengths[sequence]
        wrapped = any(held + self.room > ring.size for ring in self.wrapping)
        self.lengths[sequence] = 0 if length < held and wrapped else min(length, held)
        return self.lengths[sequence]

    def copy(self, sequence: int, origin: "KVCache", origin_sequence: int) -> None:
        """Takes over a sequence, from this cache or from a shorter one."""
        for i, pair in self.kv.items():
            for mine, theirs in zip(pair, origin.kv[i], strict=True):
                used = min(origin.lengths[origin_sequence], theirs.shape[2])
                mine[sequence, :, :used] = theirs[origin_sequence, :, :used]
        self.lengths[sequence] = origin.lengths[origin_sequence]
