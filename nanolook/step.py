"""A batch of trees that follow a cache, as the `rows` that model.py asks for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from nanolook.kernels.kv import KV, CachedKV
from nanolook.kernels.mask import RingBuffer, Rule, TreeMask
from nanolook.kernels.ops import Ops
from nanolook.kvcache import CacheShape, KVCache
from nanolook.layout import Role
from nanolook.model import Llama
from nanolook.rows import FINAL, Layer, Rows
from nanolook.tree import Tree


@dataclass(frozen=True)
class StepPlan:
    """Everything that shapes a step's work, apart from the numbers in its tensors."""

    nodes: int  # that are computed in each tree, after padding
    wanted: int  # nodes whose logits are needed, after padding
    skips_logits: bool  # if not, every node's logits are needed, in order
    _: KW_ONLY
    passes: int = 1  # over each cyclic span
    groups: int = 1  # that take turns in a pass
    converges: bool = False  # in place of a fixed count, passes go on until the K/V converge
    warm_start: bool = False  # the staged cells already hold a guess, for a span's first pass
    kept_room: int = 0  # in each tree, for nodes whose K/V the cache has kept
    trim: int = 0  # in this many last layers, only the nodes that need logits attend
    static: bool = False  # no tensor's shape may depend on the cache's contents, as in a CUDA graph
    state_layers: tuple[Layer, ...] = ()  # whose hidden states are kept, for every node

    @property
    def staged(self) -> int:
        return self.nodes + self.kept_room


def pack(
    trees: Sequence[Tree], slots: Sequence[int], lengths: Sequence[int], plan: StepPlan
) -> Tensor:
    """A step's integers as one tensor, so that one copy takes them to the device."""
    packed = []
    for tree, slot, length in zip(trees, slots, lengths, strict=True):
        # A padding node repeats the current token, and neither sees another node nor is seen.
        padding = range(len(tree), plan.staged)
        enter, leave = tree.intervals()
        tokens = tree.tokens + tree.tokens[:1] * len(padding)
        positions = [length + depth for depth in tree.depths] + [length] * len(padding)
        enter = enter + list(padding)
        leave = leave + [node + 1 for node in padding]
        computed = [*tree.computed, *padding][: plan.nodes]
        of_rows = [each[node] for each in (tokens, positions, enter) for node in computed]
        indices = [length + node for node in computed]
        # Spare logits are a late node's, which depend on every pass and so can check a graph.
        spare = tree.wanted[-1:] or [len(tree) - 1]
        wanted = map(tree.row, tree.wanted + spare * (plan.wanted - len(tree.wanted)))
        packed.append([*of_rows, *indices, *positions, *enter, *leave, *wanted, slot, length])
    return torch.from_numpy(np.array(packed, np.int64))  # torch.tensor reads a list more slowly


class Batch:
    """The tensors of a step's whole trees, taken apart again after `pack`."""

    def __init__(self, packed: Tensor, plan: StepPlan) -> None:
        parts = packed.split([plan.nodes] * 4 + [plan.staged] * 3 + [plan.wanted, 1, 1], dim=1)
        # [B, nodes], for those that are computed. An index says where a node's K/V are staged.
        self.tokens, self.query_positions, self.query_enter, self.indices = parts[:4]
        self.positions, self.enter, self.leave = parts[4:7]  # [B, staged]: the kept nodes too
        self.wanted = parts[7]  # [B, wanted]: rows of `tokens`
        self.slots, self.lengths = parts[8:]  # [B, 1]


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(Rows):
    """Some nodes of each tree: all of them, one interleaved group, or those that need logits."""

    kv: Mapping[int, CachedKV]
    cache_shape: CacheShape
    ops: Ops
    plan: StepPlan
    batch: Batch
    repeat: Callable[[], Iterable[int]]  # the countdown of a plan that converges
    states: Mapping[Layer, Tensor]  # [B, nodes, C]: where each of the plan's `state_layers` goes
    nodes: Tensor  # [B, T]: their rows in the batch's tokens
    enter: Tensor  # [B, T]: their depth-first numbers, which the mask compares
    cells: dict[RingBuffer, Tensor]  # [B, T]: where their K/V are staged
    needing_logits: "Step | None" = None
    parts: Sequence["Step"] = ()  # the interleaved groups
    at_sinks: "Step | None" = None  # what `for_sinks` gives
    masks: dict[tuple[Rule, RingBuffer, bool], TreeMask] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        cache: KVCache,
        ops: Ops,
        plan: StepPlan,
        packed: Tensor,
        dtype: torch.dtype,
        end: int | None = None,
        runs: Sequence[slice] = (),
        repeat: Callable[[], Iterable[int]] = tuple,
        states: Iterable[Tensor] = (),
    ) -> "Step":
        """All the nodes. Its subsets are built now, since a replay runs none of this code.

        It holds nothing of the cache but its shape and its tensors. A replay would not notice an
        edit that read anything else, such as a sequence's length.
        """
        shape = cache.shape
        batch = Batch(packed, plan)
        kv = {
            i: CachedKV(keys, values, batch.slots, dtype, end, runs)
            for i, (keys, values) in cache.kv.items()
        }
        by_layer = dict(zip(plan.state_layers, states, strict=False))

        def subset(nodes: Tensor, positions: Tensor, enter: Tensor, indices: Tensor) -> Step:
            step = cls(
                positions=positions,
                cos_sin=ops.rotation(positions, shape.config),
                kv=kv,
                passes=plan.passes,
                groups=plan.groups,
                cache_shape=shape,
                ops=ops,
                plan=plan,
                batch=batch,
                repeat=repeat,
                states=by_layer,
                nodes=nodes,
                enter=enter,
                cells={ring: shape.cells(ring, indices) for ring in cache.storage},
            )
            return step._with_sinks()

        of_rows = batch.query_positions, batch.query_enter, batch.indices

        def some(nodes: Tensor) -> Step:
            return subset(nodes, *(each.gather(1, nodes) for each in of_rows))

        nodes = torch.arange(plan.nodes, device=packed.device).expand_as(batch.tokens)
        step = subset(nodes, *of_rows)
        if plan.groups > 1:
            parts = [some(nodes[:, number :: plan.groups]) for number in range(plan.groups)]
            step = replace(step, parts=parts)
        # Nodes whose logits are not needed end at the last producer, unless their states are.
        upper_layers = [*range(shape.config.layout.producers[-1], len(shape.rules)), FINAL]
        if plan.skips_logits and by_layer.keys().isdisjoint(upper_layers):
            step = replace(step, needing_logits=replace(some(batch.wanted), kv_written=True))
        return step

    def _with_sinks(self) -> "Step":
        """StreamingLLM counts positions within the cache, so no query is far from the sinks."""
        streaming = self.cache_shape.streaming
        if not (streaming and streaming.sink):
            return self
        positions = self.positions.clamp(max=streaming.sink + streaming.window)
        cos_sin = self.ops.rotation(positions, self.cache_shape.config)
        return replace(self, at_sinks=replace(self, positions=positions, cos_sin=cos_sin))

    @property
    def rows(self) -> int:
        return self.nodes.numel()

    def tensors(self) -> list[Tensor]:
        """Every tensor that it may hand to the model. A replay takes these from the new step."""
        found = [*vars(self.batch).values(), *self.lasting()]
        for rows in self._subsets():
            found += [rows.positions, rows.cos_sin, rows.nodes, rows.enter, *rows.cells.values()]
        return found

    def lasting(self) -> list[Tensor]:
        found = list(self.states.values())
        for kv in self.kv.values():
            found += [kv.keys, kv.values]
        return found

    def holders(self) -> list[object]:
        return [*self._subsets(), self.batch, *self.kv.values()]

    def _subsets(self) -> list["Step"]:
        """Itself, and all that it holds."""
        held = [each for each in (*self.parts, self.needing_logits, self.at_sinks) if each]
        return [self, *(subset for each in held for subset in each._subsets())]

    def write(self, role: Role, k: Tensor, v: Tensor) -> KV:
        self.ops.store(k, v, self.kv[role.index], self._cells_of(role.index))
        return self.kv[role.index]

    def _cells_of(self, producer: int) -> Tensor:
        return self.cells[self.cache_shape.rings[producer]]

    def mask(self, role: Role) -> TreeMask:
        shape = self.cache_shape
        rule = shape.rules[role.index]
        ring = shape.rings[role.source]
        trims = bool(self.needing_logits) and role.index >= len(shape.rules) - self.plan.trim
        if (rule, ring, trims) not in self.masks:  # many layers share one
            self.masks[rule, ring, trims] = TreeMask(
                rule,
                ring,
                lengths=self.batch.lengths,
                positions=self.batch.positions,
                enter=self.batch.enter,
                leave=self.batch.leave,
                query_positions=self.positions,
                query_enter=self.enter,
                end=self.kv[role.source].end,
                only=self.batch.wanted if trims else None,
            )
        return self.masks[rule, ring, trims]

    def group(self, number: int, x: Tensor, kv: Mapping[int, KV]) -> tuple["Step", Tensor]:
        if self.groups == 1:
            return self, x.clone()
        group = self.parts[number]
        return group, self.ops.pick(x, group.nodes)

    def pick(self, x: Tensor) -> Tensor:
        return self.ops.pick(x, self.batch.wanted) if self.needing_logits else x

    def for_logits(self, hidden: Tensor) -> Tensor:
        has_others = self.plan.skips_logits and not self.needing_logits
        return self.ops.pick(hidden, self.batch.wanted) if has_others else hidden

    def record(self, layer: Layer, x: Tensor) -> None:
        if layer in self.states and not self.kv_only:
            self.ops.scatter(self.states[layer], x, self.nodes)

    def for_sinks(self, role: Role) -> "Step | None":
        return self.at_sinks if self.cache_shape.rules[role.index].sink else None

    def countdown(self, span: range) -> Iterable[int]:
        layout = self.cache_shape.config.layout
        if self.plan.nodes > 1 and not self.plan.warm_start:
            self._stage_zeros([i for i in span if layout.roles[i].produces])
        return self.repeat() if self.plan.converges else super().countdown(span)

    def _stage_zeros(self, producers: list[int]) -> None:
        """A first pass must not read what an earlier step has left in the staged cells."""
        config = self.cache_shape.config
        zeros = self.cos_sin.new_zeros(*self.nodes.shape, config.kv_heads, config.head_size)
        for i in producers:
            self.ops.store(zeros, zeros, self.kv[i], self._cells_of(i))


def logits_of(model: Llama, trees: Sequence[Tree]) -> Tensor:
    """[B, nodes, V], for trees of one size that follow no text, from a cache of their own."""
    nodes = len(trees[0])
    shape = CacheShape(model.config, model.dtype, len(trees), nodes, nodes, nodes)
    plan = StepPlan(nodes, wanted=nodes, skips_logits=False)
    packed = pack(trees, range(len(trees)), [0] * len(trees), plan).to(model.device)
    step = Step.of(KVCache(shape, model.device), model.ops, plan, packed, model.dtype)
    return model(step.batch.tokens, rows=step)
