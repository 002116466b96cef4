"""The new tokens of one model call: their positions, what each may see, and where K/V go.

`Text` is plain text with no cache, as in training. `Step` is a batch of trees hung on a cache.
"""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from nanolook.config import ModelConfig
from nanolook.kernels.causal import causal_attention
from nanolook.kernels.mask import Ring, Rule, TreeMask
from nanolook.kernels.ops import Ops
from nanolook.kvcache import KVCache
from nanolook.layout import Role

KV = tuple[Tensor, Tensor]  # rotated keys and values, each [B, KV heads, tokens, D]


@dataclass(frozen=True)
class Text:
    """Frozen, and K/V travel as plain tensors, so a recomputed layer sees what it first saw."""

    turn: Tensor  # [1, T, ...]: each position's rotation
    ops: Ops
    passes: int
    start: int = 0  # the first row's position
    earlier: dict[int, KV] = field(default_factory=dict)  # the K/V of the tokens before it

    @classmethod
    def at(cls, positions: Tensor, config: ModelConfig, ops: Ops) -> "Text":
        return cls(ops.rotation(positions, config), ops, sum(config.passes))

    def single(self, position: int, earlier: dict[int, KV]) -> "Text":
        return replace(self, turn=self.turn.narrow(1, position, 1), start=position, earlier=earlier)

    def store(self, role: Role, k: Tensor, v: Tensor) -> KV:
        k, v = self.ops.rope(k, self.turn).transpose(1, 2), v.transpose(1, 2)
        if self.start:
            keys, values = self.earlier[role.index]
            return torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
        return k, v

    def attend(self, role: Role, q: Tensor, source: KV | None) -> Tensor:
        if source is None:  # a span's first pass reads zeros, and so gives zeros
            return torch.zeros_like(q)
        q = self.ops.rope(q, self.turn)
        return causal_attention(q, *source, self.start, role.nodiag, role.window)

    def start_span(self, producers: list[int]) -> None:
        pass

    def settled(self, producers: list[int]) -> bool:
        return False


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


class Step:
    def __init__(self, cache: KVCache, ops: Ops, packed: Tensor, plan: StepPlan) -> None:
        """`packed` is [B, 4 * rows + wanted + 1], from draft.pack(): one copy to the device."""
        self.cache, self.ops, self.plan, self.passes = cache, ops, plan, plan.passes
        self.tokens, depth, self.enter, self.leave, self.wanted, self.lengths = packed.split(
            [plan.rows] * 4 + [plan.wanted, 1], dim=1
        )
        self.has_unread = plan.has_unread
        self.positions = self.lengths + depth  # [B, T]
        self.query_positions, self.query_enter = self.positions, self.enter
        self.turn = ops.rotation(self.positions, cache.config)

        batch = slice(plan.first, plan.first + len(packed))
        self.kv = cache.kv
        if len(packed) < len(cache.lengths):
            self.kv = {i: (k[batch], v[batch]) for i, (k, v) in cache.kv.items()}
        self.end = None if plan.static else max(cache.lengths[batch]) + plan.rows
        staged = self.lengths + torch.arange(plan.rows, device=packed.device)
        self.slots = {ring: ring.slot(staged) for ring in cache.storage}  # [B, T]
        shape = -1, -1, cache.config.kv_heads, cache.config.head_size
        self.spots = {ring: s[:, :, None, None].expand(shape) for ring, s in self.slots.items()}
        self.sequence = torch.arange(len(packed), device=packed.device)[:, None]
        self.masks: dict[tuple[Rule, Ring], TreeMask] = {}  # one serves many layers
        self.last_pass: Tensor | None = None

    def store(self, role: Role, k: Tensor, v: Tensor) -> KV:
        spots = self.spots[self.cache.rings[role.index]]
        self.ops.rope_store(k, v, self.turn, *self.kv[role.index], spots)
        return self.kv[role.index]

    def attend(self, role: Role, q: Tensor, source: KV | None) -> Tensor:
        key = rule, ring = self.cache.rules[role.index], self.cache.rings[role.source]
        mask = self.masks.get(key)
        if mask is None:
            keys = self.positions, self.enter, self.leave
            queries = self.query_positions, self.query_enter
            mask = self.masks[key] = TreeMask(rule, ring, self.lengths, *keys, *queries, self.end)
        q_sink = self.ops.rope(q, self.sink_turn) if rule.sink else None
        q = self.ops.rope(q, self.turn)
        return self.ops.attention(q, *self.kv[role.source], mask, q_sink)

    @cached_property
    def sink_turn(self) -> Tensor:
        """Sinks are scored as if the query stood no further away than the cache is long."""
        assert self.cache.streaming
        furthest = self.cache.streaming.sink + self.cache.streaming.window
        return self.ops.rotation(self.query_positions.clamp(max=furthest), self.cache.config)

    def pick(self, x: Tensor) -> Tensor:
        """[B, T, ...] to [B, wanted, ...]."""
        return x[self.sequence, self.wanted]

    def spread(self, x: Tensor) -> Tensor:
        """[B, wanted, C] to [B, T, C], with zeros in the other rows."""
        zeros = x.new_zeros(len(x), self.plan.rows, x.shape[2])
        return zeros.index_put_((self.sequence, self.wanted), x)

    @cached_property
    def wanted_only(self) -> "Step":
        """The same step, with only the wanted rows as queries."""
        step = copy.copy(self)
        vars(step).pop("sink_turn", None)
        step.has_unread, step.masks = False, {}
        step.query_positions, step.query_enter = self.pick(self.positions), self.pick(self.enter)
        step.turn = self.pick(self.turn)
        return step

    def trims(self, role: Role) -> bool:
        return self.has_unread and role.index >= len(self.cache.rules) - self.plan.trim

    def start_span(self, producers: list[int]) -> None:
        """The first pass reads zeros for the new tokens, not what an earlier step left there."""
        self.last_pass = None
        if self.plan.rows > 1 and not self.plan.warm:
            for i in producers:
                for stored in self.kv[i]:
                    stored[self.sequence, :, self.slots[self.cache.rings[i]]] = stored.new_zeros(())

    def settled(self, producers: list[int]) -> bool:
        if not self.plan.tolerance:
            return False
        staged = [
            stored[self.sequence, :, self.slots[self.cache.rings[i]]].flatten()
            for i in producers
            for stored in self.kv[i]
        ]
        before, self.last_pass = self.last_pass, torch.stack(staged).float()
        if before is None:
            return False
        moved = (self.last_pass - before).norm(dim=1) / self.last_pass.norm(dim=1)
        return bool(moved.max() < self.plan.tolerance)


Rows = Text | Step
