"""Which keys each row of a tree may see, in the compact form that tree attention takes."""

from dataclasses import dataclass, field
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
    made: Tensor | None = field(default=None, init=False)

    def bias(self, copies: int, dtype: torch.dtype) -> Tensor:
        """[B, 1, copies * Q, S], to add to the scores. Made once, for all the layers that ask."""
        if self.made is None:
            self.made = self.dense[0].to(dtype).log_().repeat(1, copies, 1)[:, None]
        return self.made

    @cached_property
    def dense(self) -> tuple[Tensor, Tensor]:
        """What the PyTorch twin needs: visible [B, Q, S], and each slot's position [B, 1, S]."""
        slots = torch.arange(
            min(self.end or self.ring.size, self.ring.size), device=self.enter.device
        )
        index = self.ring.occupant(slots, self.lengths + self.enter.shape[1])  # [B, S]
        staged, row = index >= self.lengths, (index - self.lengths).clamp(min=0)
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
