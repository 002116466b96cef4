"""Preallocated keys and values, for the layers that produce them: stage, commit, evict.

Each sequence has a *slot* of the cache, and a slot has a *cell* for each token's K and V.

A decode step runs a tree of guessed tokens for each sequence (nanolook/tree.py). The model
*stages* the K/V of all the tree's nodes: through `Step.write`, it puts them in the cells right
after the sequence's last token, in the order of the nodes. Only one path through the tree turns out
to be right. `commit` moves that path's K/V down until they follow on from the sequence, and the
next step overwrites the rest. A tree may also have some nodes *kept*, as lookahead's window does:
`commit` moves their K/V to where the next tree would stage them, so that it need not compute them.

With a sliding window or StreamingLLM, no layer looks further back than some distance. A slot is
then a ring buffer, just long enough for that distance and for the staged nodes, and a token is
evicted by being overwritten. Attention sinks have pinned cells, which the ring buffer skips.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from nanolook.config import ModelConfig
from nanolook.kernels.kv import cell_width, consecutive_runs
from nanolook.kernels.mask import RingBuffer, Rule
from nanolook.kernels.runtime.memory import big_zeros
from nanolook.layout import Role
from nanolook.tree import Tree


@dataclass(frozen=True)
class Streaming:
    """StreamingLLM: a token sees the first `sink` tokens, the `window` before it, and itself."""

    sink: int
    window: int


def attention_rule(role: Role, streaming: Streaming | None) -> Rule:
    """How far back a layer's queries see (`reach`), and how many attention sinks they have.

    `nodiag` means that a token does not see itself.
    """
    reach = streaming.window if streaming else None
    if role.window is None:
        return Rule(role.nodiag, reach, sink=streaming.sink if streaming else 0)
    sliding_reach = role.window - 1  # a sliding window counts the token itself, and has no sinks
    return Rule(role.nodiag, min(sliding_reach, reach or sliding_reach), sink=0)


def bytes_per_cell(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.kv_heads * cell_width(config.head_size, dtype) * dtype.itemsize


@dataclass(frozen=True)
class CacheShape:
    config: ModelConfig
    dtype: torch.dtype
    slots: int
    max_length: int  # the most tokens that a sequence may reach
    max_nodes: int = 1  # the largest tree, which may be staged past that length
    max_staged: int = 1  # the most tokens that one call stages, for a tree or a chunk of a prompt
    streaming: Streaming | None = None

    @cached_property
    def rules(self) -> list[Rule]:
        return [attention_rule(role, self.streaming) for role in self.config.layout.roles]

    def _rules_of_readers(self, producer: int) -> list[Rule]:
        return [self.rules[r.index] for r in self.config.layout.roles if r.source == producer]

    def reach(self, producer: int) -> int:
        """How far back the furthest-seeing of a producer's readers looks."""
        reaches = [rule.reach for rule in self._rules_of_readers(producer)]
        return max(self.max_length if each is None else each for each in reaches)

    @cached_property
    def rings(self) -> dict[int, RingBuffer]:
        """The cells of each producer's slots."""
        rings = {}
        for producer in self.config.layout.producers:
            sink = max(rule.sink for rule in self._rules_of_readers(producer))
            reach = self.reach(producer)
            # What a reader sees and what a call stages, or a whole sequence if that is less.
            size = min(sink + reach + self.max_staged, self.max_length + self.max_nodes)
            rings[producer] = RingBuffer(pinned=min(sink, self.max_length), size=size)
        return rings

    @cached_property
    def wrapping(self) -> set[RingBuffer]:
        """The ring buffers that are too short for a whole sequence, and so do wrap around."""
        return {
            ring for ring in self.rings.values() if ring.size < self.max_length + self.max_nodes
        }

    @cached_property
    def intact_length(self) -> float:
        """Once a sequence is longer, it may have evicted tokens that its start needs to see."""
        return min(
            max(math.inf if rule.reach is None else rule.sink + rule.reach for rule in rules)
            for rules in map(self._rules_of_readers, self.config.layout.producers)
        )

    def cells(self, ring: RingBuffer, index: Tensor) -> Tensor:
        """`ring.cell(index)`, without its arithmetic where a cell is simply the index."""
        return ring.cell(index) if ring in self.wrapping else index

    @property
    def nbytes(self) -> int:
        cells = self.slots * sum(ring.size for ring in self.rings.values())
        return cells * bytes_per_cell(self.config, self.dtype)


class Move(NamedTuple):
    """Some consecutive tokens of a slot go from one index to another."""

    slot: int
    old: int
    new: int
    tokens: int


def _moves(slot: int, length: int, nodes: Sequence[int], to: int) -> Iterator[Move]:
    """Lines staged nodes up, so that the first of them lies where node `to` was staged."""
    for run in consecutive_runs(nodes):
        count = run.stop - run.start
        if run.start != to:  # otherwise it was staged where it belongs, as a prompt is
            yield Move(slot, length + run.start, length + to, count)
        to += count


class KVCache:
    def __init__(self, shape: CacheShape, device: torch.device | str = "cpu") -> None:
        config = shape.config
        self.shape = shape
        self.device = torch.device(device)
        # Each slot's committed tokens, the evicted ones included.
        self.tokens: list[list[int]] = [[] for _ in range(shape.slots)]
        # Producers with equal ring buffers share one tensor, so that one copy commits them all.
        self.storage: dict[RingBuffer, Tensor] = {}  # [producers, 2, slots, KV heads, cells, D]
        self.kv: dict[int, tuple[Tensor, Tensor]] = {}  # views of it: [slots, KV heads, cells, D]
        width = cell_width(config.head_size, shape.dtype)  # D, and in int8 a scale too
        for ring in dict.fromkeys(shape.rings.values()):
            producers = [i for i in shape.rings if shape.rings[i] == ring]
            sizes = (len(producers), 2, shape.slots, config.kv_heads, ring.size, width)
            # Zeros, because a NaN would spread through attention even from a masked cell.
            self.storage[ring] = big_zeros(sizes, shape.dtype, device)  # on huge pages
            for i, pair in zip(producers, self.storage[ring], strict=True):
                self.kv[i] = pair[0], pair[1]

    def length(self, slot: int) -> int:
        return len(self.tokens[slot])

    def room(self, slot: int) -> int:
        """The most nodes that can be staged after a slot's last token."""
        return self.shape.max_length + self.shape.max_nodes - self.length(slot)

    def commit(
        self, slots: Sequence[int], trees: Sequence[Tree], paths: Sequence[Sequence[int]]
    ) -> None:
        """For each slot, keeps the nodes of its staged tree that its path lists, in that order."""
        moves: list[Move] = []
        for slot, tree, path in zip(slots, trees, paths, strict=True):
            moves += _moves(slot, self.length(slot), path, to=0)
            # The cell after the path is for the next tree's root.
            moves += _moves(slot, self.length(slot), tree.to_keep, to=len(path) + 1)
        if moves:
            self._move(moves)
        for slot, tree, path in zip(slots, trees, paths, strict=True):
            self.tokens[slot] += [tree.tokens[node] for node in path]

    def _move(self, moves: list[Move]) -> None:
        """All reads come first, since one move may write where another reads."""
        if self.device.type == "cpu" and not self.shape.wrapping:  # numpy is five times as fast
            for array in self._arrays:
                copies = [array[:, :, slot, :, old : old + n].copy() for slot, old, _, n in moves]
                for (slot, _, new, n), copy in zip(moves, copies, strict=True):
                    array[:, :, slot, :, new : new + n] = copy
            return
        singly = [(slot, old + i, new + i) for slot, old, new, n in moves for i in range(n)]
        slots, olds, news = torch.tensor(singly).to(self.device, non_blocking=True).T
        for ring, stored in self.storage.items():
            stored[:, :, slots, :, ring.cell(news)] = stored[:, :, slots, :, ring.cell(olds)]

    @cached_property
    def _arrays(self) -> list[ndarray]:
        """The storage as bytes, since numpy has no bfloat16."""
        return [each.view(torch.uint8).numpy() for each in self.storage.values()]

    def copy_prefix(self, source: int, slot: int, length: int) -> None:
        """Makes a slot hold the first `length` tokens of `source`, which may be that slot itself.

        If `source` has evicted any tokens, `length` must be all that it holds.
        """
        tokens = self.tokens[source][:length]
        used = self._cells_used(slot)
        self.tokens[slot] = []  # in case of Ctrl-C
        for stored in self.storage.values():
            stored[:, :, slot, :, length:used] = 0  # a NaN would spread even from a masked cell
            if source != slot:
                stored[:, :, slot, :, :length] = stored[:, :, source, :, :length]
        self.tokens[slot] = tokens
        if length and self.shape.wrapping:
            self.discard_staged(slot)

    def clear(self, slot: int) -> None:
        self.copy_prefix(slot, slot, 0)

    def discard_staged(self, slot: int) -> None:
        """Zeroes the cells after a slot's last token, in case a NaN was staged there."""
        length = self.length(slot)
        for ring, stored in self.storage.items():
            stop = length + self.shape.max_staged
            stop = stop if ring in self.shape.wrapping else min(stop, ring.size)
            stored[:, :, slot, :, ring.cell(torch.arange(length, stop, device=self.device))] = 0

    def copy_from(self, old: "KVCache", slots: Iterable[int]) -> None:
        """Takes over some slots of the cache that this one replaces.

        Tokens keep their cells, because a ring buffer that wraps has the same size in both caches.
        """
        for slot in slots:
            used = old._cells_used(slot)
            for i, pair in self.kv.items():
                for mine, theirs in zip(pair, old.kv[i], strict=True):
                    cells = min(used, mine.shape[2], theirs.shape[2])
                    mine[slot, :, :cells] = theirs[slot, :, :cells]
            self.tokens[slot] = old.tokens[slot]

    def _cells_used(self, slot: int) -> int:
        """An upper bound on the cells that were written, by staged nodes too."""
        return self.length(slot) + self.shape.max_staged
