"""Preallocated keys and values, for producing layers only: stage, commit, evict.

A step's T rows are *staged* at indices length .. length + T - 1, as if all would be accepted.
`commit` then moves the accepted ones down to their true positions. Where no reader looks further
back than some distance, indices wrap around a ring that holds that distance plus the room for
staging, so eviction is just being overwritten. `Step` is the staged rows as the model meets them.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from numpy import ndarray
from torch import Tensor

from nanolook.config import ModelConfig
from nanolook.hardware import require_memory
from nanolook.kernels.mask import Ring, Rule, TreeMask
from nanolook.kernels.ops import Ops
from nanolook.kernels.runtime.memory import big_zeros
from nanolook.layout import Role

KV = tuple[Tensor, Tensor]  # rotated keys and values, each [B, KV heads, tokens, D]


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
        needed = sink + reach + room  # what a reader sees, and a call's staged rows
        rings[producer] = Ring(pinned=min(sink, length), size=min(needed, length + spare))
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
        self.config = config
        self.length = length
        self.room = room
        self.dtype = dtype
        self.streaming = streaming
        self.device = torch.device(device)
        self.lengths = [0] * batch  # the tokens committed so far, evicted ones included
        self.rules = [attention_rule(role, streaming) for role in config.layout.roles]
        self.rings = plan_rings(config, length, room, spare, streaming)
        self.wrapping = {ring for ring in self.rings.values() if ring.size < length + spare}
        slots = batch * sum(ring.size for ring in self.rings.values())
        self.nbytes = slots * bytes_per_slot(config, dtype)
        hint = "lower --batch-size or --max-new-tokens, or set --window"
        require_memory(self.nbytes, self.device, "the KV cache", hint)

        # Producers with equal rings share a tensor, so that one copy commits them all.
        self.storage: dict[Ring, Tensor] = {}  # [producers, 2, B, KV heads, slots, D]
        self.kv: dict[int, KV] = {}  # views, each [B, KV heads, slots, D]
        for ring in dict.fromkeys(self.rings.values()):
            producers = [i for i in self.rings if self.rings[i] == ring]
            shape = (len(producers), 2, batch, config.kv_heads, ring.size, config.head_size)
            # Zeros, not empty: a NaN in a masked slot would still poison attention.
            self.storage[ring] = big_zeros(shape, dtype, device)
            for i, pair in zip(producers, self.storage[ring], strict=True):
                self.kv[i] = pair[0], pair[1]

    @cached_property
    def _bytes(self) -> list[ndarray]:
        return [each.view(torch.uint8).numpy() for each in self.storage.values()]

    @classmethod
    def empty(cls, config: ModelConfig) -> "KVCache":
        """Holds no sequence, and takes no memory."""
        return cls(config, batch=0, length=0, room=1)

    def commit(self, paths: Sequence[Sequence[int]], first: int = 0) -> None:
        """Keeps the staged rows `paths[b]` of sequence `first + b`, in that order."""
        moves = [
            (b, self.lengths[b] + row, self.lengths[b] + depth)
            for b, path in enumerate(paths, first)
            for depth, row in enumerate(path)
            if row != depth  # a chain is already in place
        ]
        if moves and self.device.type == "cpu" and not self.wrapping:  # numpy is five times as fast
            for array in self._bytes:
                copies = [array[:, :, b, :, staged].copy() for b, staged, _ in moves]
                for (b, _, place), moved in zip(moves, copies, strict=True):
                    array[:, :, b, :, place] = moved
        elif moves:
            sequence, staged, final = torch.tensor(moves).to(self.device, non_blocking=True).T
            for ring, stored in self.storage.items():
                rows = stored[:, :, sequence, :, ring.slot(staged)]
                stored[:, :, sequence, :, ring.slot(final)] = rows
        for b, path in enumerate(paths, first):
            self.lengths[b] += len(path)

    def rewind(self, sequence: int, length: int) -> int:
        """Forgets all but the first `length` tokens, or all of them if a ring has lost some."""
        held = self.lengths[sequence]
        # Staged rows overwrite old slots too, accepted or not.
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


@dataclass(frozen=True)
class StepPlan:
    """All that shapes a step's work, apart from the numbers in its tensors."""

    rows: int
    wanted: int
    has_unread: bool  # if not, every row is wanted, in order
    passes: int = 1  # over each cyclic span
    first: int = 0  # the batch is the cache's sequences from this one on
    tolerance: float = 0.0  # passes end early once K/V move by less than this share
    trim: int = 0  # in this many last layers, only the wanted rows attend
    static: bool = False  # no shape may depend on the cache's lengths
    warm: bool = False  # the staged slots hold a guess at their K/V, for a span's first pass
    groups: int = 1  # that take turns in a pass


class _Tree(Protocol):
    """What staging needs of a drafter's Tree."""

    tokens: list[int]
    depths: list[int]
    wanted: list[int]

    def intervals(self) -> tuple[list[int], list[int]]: ...


def pack(trees: Sequence[_Tree], lengths: Sequence[int], rows: int, wanted: int) -> Tensor:
    """A step's numbers as one tensor, for one copy to the device. A padding row sees no other."""
    packed = []
    for tree, length in zip(trees, lengths, strict=True):
        padding = range(len(tree.tokens), rows)
        enter, leave = tree.intervals()
        tokens = tree.tokens + [0] * len(padding)
        depths = tree.depths + [0] * len(padding)
        enter = enter + list(padding)
        leave = leave + [row + 1 for row in padding]
        wanted_rows = tree.wanted + [0] * (wanted - len(tree.wanted))
        packed.append(tokens + depths + enter + leave + wanted_rows + [length])
    return torch.tensor(packed)


def _unpack(packed: Tensor, plan: StepPlan) -> Sequence[Tensor]:
    """Views of what `pack` joined, in its order."""
    return packed.split([plan.rows, plan.rows, plan.rows, plan.rows, plan.wanted, 1], dim=1)


class Step:
    """A batch of trees hung on a cache: where their rows stand, what they see, where K/V go."""

    def __init__(self, cache: KVCache, ops: Ops, packed: Tensor, plan: StepPlan) -> None:
        self.cache = cache
        self.ops = ops
        self.plan = plan
        self.passes = plan.passes
        self.groups = plan.groups
        self.has_unread = plan.has_unread
        self.kv_only = False  # the layer is called for its K/V alone
        self.tokens, depths, self.enter, self.leave, self.wanted, self.lengths = _unpack(
            packed, plan
        )
        self.staged_positions = self.lengths + depths  # [B, T]
        self._set_queries(self.staged_positions, self.enter)

        batch = slice(plan.first, plan.first + len(packed))
        self.kv = cache.kv
        if len(packed) < len(cache.lengths):
            self.kv = {i: (k[batch], v[batch]) for i, (k, v) in cache.kv.items()}
        self.end = None if plan.static else max(cache.lengths[batch]) + plan.rows
        staged = self.lengths + torch.arange(plan.rows, device=packed.device)
        self.slots = {ring: ring.slot(staged) for ring in cache.storage}  # [B, T]
        self.sequence = torch.arange(len(packed), device=packed.device)[:, None]
        self.last_pass: Tensor | None = None

    def _set_queries(self, positions: Tensor, enter: Tensor, near: bool = False) -> None:
        """The rows that go through the layers: all the staged ones, or later only the wanted."""
        self.positions = positions
        self.query_enter = enter
        self.cos_sin = self.ops.rotation(positions, self.cache.config)
        self.masks: dict[tuple[Rule, Ring, bool], TreeMask] = {}  # one serves many layers
        self._near_sinks: Step | None = None
        if (stream := self.cache.streaming) and stream.sink and not near:
            furthest = stream.sink + stream.window
            self._near_sinks = copy.copy(self)
            self._near_sinks._set_queries(positions.clamp(max=furthest), enter, near=True)

    def tensors(self) -> list[Tensor]:
        """All that it may hand to a kernel. A replay takes these from the new step."""
        steps = [self, self.wanted_only] if self.has_unread else [self]
        groups = self._groups if self.groups > 1 else []
        steps += groups
        steps += [step._near_sinks for step in steps if step._near_sinks]
        found = [each for step in steps for each in vars(step).values() if type(each) is Tensor]
        for i, ring in self.cache.rings.items():
            found += [*self.kv[i], self.slots[ring]]
        return found + [slots for group in groups for slots in group.slots.values()]

    def group(self, number: int, x: Tensor, kv: dict[int, KV]) -> tuple["Step", Tensor]:
        """One of the interleaved groups, and a copy of its rows of x [B, T, C]."""
        if self.groups == 1:
            return self, x.clone()
        group = self._groups[number]
        return group, group.pick(x)

    @cached_property
    def _groups(self) -> list["Step"]:
        rows = torch.arange(self.plan.rows, device=self.enter.device).expand_as(self.enter)
        groups = [copy.copy(self) for _ in range(self.groups)]
        for number, group in enumerate(groups):
            own = slice(None), slice(number, None, self.groups)
            group.wanted = rows[own]
            group.slots = {ring: slots[own] for ring, slots in self.slots.items()}
            group._set_queries(self.staged_positions[own], self.enter[own])
        return groups

    def for_kv(self) -> "Step":
        step = copy.copy(self)
        step.kv_only = True
        return step

    def pick(self, x: Tensor) -> Tensor:
        """[B, T, ...] to [B, wanted, ...]."""
        return self.ops.pick(x, self.wanted)

    @cached_property
    def wanted_only(self) -> "Step":
        """The same step, once the rows that nobody reads have left."""
        step = copy.copy(self)
        step.has_unread = False
        step._set_queries(self.pick(self.staged_positions), self.pick(self.enter))
        return step

    def near_sinks(self, role: Role) -> "Step | None":
        """For a layer that sees sinks: these rows, no further from them than the cache is long."""
        return self._near_sinks if self.cache.rules[role.index].sink else None

    def write(self, role: Role, k: Tensor, v: Tensor) -> KV:
        """Stages these rows' K/V [B, T, KV heads, D], and returns all of the producer's."""
        keys, values = self.kv[role.index]
        self.ops.store(k, v, keys, values, self.slots[self.cache.rings[role.index]])
        return keys, values

    def trims(self, role: Role) -> bool:
        return self.has_unread and role.index >= len(self.cache.rules) - self.plan.trim

    def mask(self, role: Role, keys: Tensor) -> TreeMask:
        rule = self.cache.rules[role.index]
        ring = self.cache.rings[role.source]
        trims = self.trims(role)
        if (rule, ring, trims) not in self.masks:
            staged = self.staged_positions, self.enter, self.leave
            queries = self.positions, self.query_enter
            only = self.wanted if trims else None
            mask = TreeMask(rule, ring, self.lengths, *staged, *queries, self.end, only)
            self.masks[rule, ring, trims] = mask
        return self.masks[rule, ring, trims]

    def start_span(self, producers: list[int]) -> None:
        """The first pass reads zeros for the new tokens, not what an earlier step left there."""
        self.last_pass = None
        if self.plan.rows > 1 and not self.plan.warm:
            for i in producers:
                keys, values = self.kv[i]
                slots = self.slots[self.cache.rings[i]]
                zeros = self.cos_sin.new_zeros(*slots.shape, keys.shape[1], keys.shape[3])
                self.ops.store(zeros, zeros, keys, values, slots)

    def settled(self, producers: list[int]) -> bool:
        """Whether the last pass moved the staged K/V by less than the tolerance."""
        if not self.plan.tolerance:
            return False
        staged = [
            stored[self.sequence, :, self.slots[self.cache.rings[i]]].flatten()
            for i in producers
            for stored in self.kv[i]
        ]
        before = self.last_pass
        self.last_pass = torch.stack(staged).float()
        if before is None:
            return False
        moved = (self.last_pass - before).norm(dim=1) / self.last_pass.norm(dim=1)
        return bool(moved.max() < self.plan.tolerance)
