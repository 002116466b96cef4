"""Which keys each query may see, in the compact forms that the attention kernels take.

For attention written by hand, both kinds of mask spell it out: `visible` and `distance`, each
[B or 1, Q, S] for Q queries and S keys.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    """What one layer's queries see of their own past."""

    nodiag: bool = False  # not the token itself
    reach: int | None = None  # nothing further back than this...
    sink: int = 0  # ...but for the text's first tokens


class Ring(NamedTuple):
    """Where a producer stores token i: the first `pinned` slots stay, and the rest wrap around."""

    pinned: int
    size: int

    def slot(self, index: Tensor) -> Tensor:
        wrapped = self.pinned + (index - self.pinned) % (self.size - self.pinned)
        return torch.where(index < self.pinned, index, wrapped)

    def occupant(self, slot: Tensor, end: Tensor) -> Tensor:
        """The last index below `end` that each slot was given, or -1."""
        latest = end - 1 - (end - 1 - slot) % (self.size - self.pinned)
        return torch.where(slot < end, torch.where(slot < self.pinned, slot, latest), -1)


def _bias(visible: Tensor, copies: int, dtype: torch.dtype) -> Tensor:
    """[B, 1, copies * Q, S], to add to the scores: 0 where visible, or minus infinity."""
    return visible.to(dtype).log_().repeat(1, copies, 1)[:, None]


class TextMask(NamedTuple):
    """For plain text: key j stands at position j, and query i at start + i * stride."""

    start: int
    queries: int
    keys: int
    nodiag: bool
    window: int | None  # keys are seen at distances below this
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
    """Two numbers a row encode ancestry. Number the rows in depth-first order: row j is row i
    or an ancestor of it exactly when enter[j] <= enter[i] < leave[j].
    """

    rule: Rule
    ring: Ring
    lengths: Tensor  # [B, 1]: the committed tokens, which come before every staged row
    positions: Tensor  # [B, T], of the staged rows
    enter: Tensor  # [B, T]
    leave: Tensor  # [B, T]
    query_positions: Tensor  # [B, Q]: the queries may be only some of the staged rows
    query_enter: Tensor  # [B, Q]
    end: int | None = None  # no slot from here on is in use, where the host knows that
    only: Tensor | None = None  # [B, some]: the other queries may skip attention, and give zeros
    made: Tensor | None = field(default=None, init=False)

    def bias(self, copies: int, dtype: torch.dtype) -> Tensor:
        """Up to `end`. Made once, for all the layers that ask."""
        if self.made is None:
            self.made = _bias(self.visible[..., : self.end], copies, dtype)
        return self.made

    @property
    def visible(self) -> Tensor:
        return self._whole_ring.dense[0]

    @property
    def distance(self) -> Tensor:
        return self.query_positions[:, :, None] - self._whole_ring.dense[1]

    @property
    def is_sink(self) -> Tensor:
        """[B, 1, S]: the keys that `q_sink` scores."""
        return self._whole_ring.dense[1] < self.rule.sink

    @cached_property
    def _whole_ring(self) -> "TreeMask":
        return replace(self, end=None)

    @cached_property
    def narrowed(self) -> "TreeMask":
        """With `only` as the queries."""
        assert self.only is not None
        positions = self.query_positions.gather(1, self.only)
        enter = self.query_enter.gather(1, self.only)
        return replace(self, query_positions=positions, query_enter=enter, only=None)

    @cached_property
    def dense(self) -> tuple[Tensor, Tensor]:
        """What the PyTorch twin needs: visible [B, Q, S], and each slot's position [B, 1, S]."""
        slots = torch.arange(
            min(self.end or self.ring.size, self.ring.size), device=self.enter.device
        )
        index = self.ring.occupant(slots, self.lengths + self.enter.shape[1])  # [B, S]
        staged = index >= self.lengths
        row = (index - self.lengths).clamp(min=0)
        position = torch.where(staged, self.positions.gather(1, row), index)[:, None]
        enter, leave = self.enter.gather(1, row)[:, None], self.leave.gather(1, row)[:, None]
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
