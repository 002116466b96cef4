"""Which keys each query may see, in the compact forms that the attention kernels take.

For attention written by hand, both kinds of mask also offer `visible` and `distance`. Each is
[B or 1, Q, S], for Q queries and S keys.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    """Which of the earlier tokens a layer's queries see."""

    nodiag: bool = False  # a token does not see itself
    reach: int | None = None  # it sees nothing further back than this...
    sink: int = 0  # ...except this many tokens at the start of the text


class RingBuffer(NamedTuple):
    """Maps a token's index to a cache cell. The first `pinned` cells are never overwritten."""

    pinned: int
    size: int

    def cell(self, index: Tensor) -> Tensor:
        wrapped = self.pinned + (index - self.pinned) % (self.size - self.pinned)
        return torch.where(index < self.pinned, index, wrapped)

    def occupant(self, cell: Tensor, end: Tensor) -> Tensor:
        """The last index below `end` that was written to each cell, or -1."""
        latest = end - 1 - (end - 1 - cell) % (self.size - self.pinned)
        return torch.where(cell < end, torch.where(cell < self.pinned, cell, latest), -1)


def _bias(visible: Tensor, copies: int, dtype: torch.dtype) -> Tensor:
    """[B, 1, copies * Q, S], to add to the scores: 0 where visible, or minus infinity."""
    return visible.to(dtype).log_().repeat(1, copies, 1)[:, None]


class TextMask(NamedTuple):
    """For plain text: key j stands at position j, and query i at start + i * stride."""

    start: int
    queries: int
    keys: int
    nodiag: bool
    window: int | None  # a sliding layer sees keys at distances below this
    device: torch.device
    stride: int = 1

    @property
    def distance(self) -> Tensor:
        here = self.start + self.stride * torch.arange(self.queries, device=self.device)
        return here[None, :, None] - torch.arange(self.keys, device=self.device)

    @property
    def visible(self) -> Tensor:
        distance = self.distance
        past = distance > 0 if self.nodiag else distance >= 0
        return past & (distance < self.window) if self.window else past

    def bias(self, copies: int, dtype: torch.dtype) -> Tensor:
        return _bias(self.visible, copies, dtype)


@dataclass
class TreeMask:
    """For trees that follow a cached prefix. Two numbers for each node encode its ancestry.

    With the nodes numbered in depth-first order, node j is node i or one of its ancestors exactly
    when enter[j] <= enter[i] < leave[j].
    """

    rule: Rule
    ring: RingBuffer
    lengths: Tensor  # [B, 1]: of the prefix, which comes before every staged node
    positions: Tensor  # [B, T], of the staged nodes
    enter: Tensor  # [B, T]
    leave: Tensor  # [B, T]
    query_positions: Tensor  # [B, Q]: the queries may be only some of the staged nodes
    query_enter: Tensor  # [B, Q]
    end: int | None = None  # no cell from here on is in use, if the host knows that
    only: Tensor | None = None  # [B, some]: the other queries may skip attention, and give zeros
    _kept_bias: Tensor | None = field(default=None, init=False)

    def bias(self, copies: int, dtype: torch.dtype) -> Tensor:
        """It is computed once, for all the layers that share this mask."""
        if self._kept_bias is None:
            self._kept_bias = _bias(self.visible, copies, dtype)
        return self._kept_bias

    @property
    def visible(self) -> Tensor:
        return self._dense[0]

    @property
    def distance(self) -> Tensor:
        return self.query_positions[:, :, None] - self._dense[1]

    @property
    def is_sink(self) -> Tensor:
        """[B, 1, S]: the keys that `q_sink` scores."""
        return self._dense[1] < self.rule.sink

    @cached_property
    def narrowed(self) -> "TreeMask":
        """The same mask, with `only` as the queries."""
        assert self.only is not None
        positions = self.query_positions.gather(1, self.only)
        enter = self.query_enter.gather(1, self.only)
        return replace(self, query_positions=positions, query_enter=enter, only=None)

    @cached_property
    def _dense(self) -> tuple[Tensor, Tensor]:
        """Visibility [B, Q, S], and the position of the token in each cell [B, 1, S]."""
        count = min(self.end or self.ring.size, self.ring.size)
        cells = torch.arange(count, device=self.enter.device)
        index = self.ring.occupant(cells, self.lengths + self.enter.shape[1])  # [B, S]
        staged = index >= self.lengths
        node = (index - self.lengths).clamp(min=0)
        position = torch.where(staged, self.positions.gather(1, node), index)[:, None]
        enter = self.enter.gather(1, node)[:, None]
        leave = self.leave.gather(1, node)[:, None]
        query = self.query_enter[:, :, None]
        ancestor = (enter <= query) & (query < leave)
        visible = torch.where(staged[:, None], ancestor, position >= 0)
        if self.rule.nodiag:
            visible &= position < self.query_positions[:, :, None]
        if self.rule.reach is not None:
            near = position >= self.query_positions[:, :, None] - self.rule.reach
            visible &= near | (position < self.rule.sink)
        return visible, position


Mask = TextMask | TreeMask
