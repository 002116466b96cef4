"""The new tokens of one model call: their positions, what each may see, and where K/V go.

`Text` is plain text with no cache, as in training. `Step`, in kvcache.py, is a batch of trees hung
on a cache. model.py asks both the same questions.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nanolook.config import ModelConfig
from nanolook.kernels.mask import TextMask
from nanolook.kernels.ops import Ops
from nanolook.kvcache import KV, Step
from nanolook.layout import Role


@dataclass(frozen=True)
class Text:
    """Frozen, and K/V travel as plain tensors, so a recomputed layer sees what it first saw."""

    turn: Tensor  # read it as cos_sin
    ops: Ops
    passes: int  # over each cyclic span
    start: int = 0  # the first row's position
    earlier: dict[int, KV] = field(default_factory=dict)  # the K/V of the tokens before it
    kv_only: bool = False  # the layer is called for its K/V alone
    residuals: dict[int, Tensor] | None = None  # if given, each layer's output is left in it
    groups: int = 1  # that take turns in a pass

    @classmethod
    def at(cls, positions: Tensor, config: ModelConfig, ops: Ops) -> "Text":
        groups = min(config.pass_groups, positions.shape[1])
        return cls(ops.rotation(positions, config), ops, sum(config.passes), groups=groups)

    @property
    def cos_sin(self) -> Tensor:
        """[1, T, 2, D]: each position's rotation."""
        return self.turn

    @property
    def positions(self) -> Tensor:
        """[1, T]."""
        return self.start + torch.arange(self.cos_sin.shape[1], device=self.cos_sin.device)[None]

    def single(self, position: int, earlier: dict[int, KV]) -> "Text":
        cos_sin = self.cos_sin.narrow(1, position, 1)
        return replace(self, turn=cos_sin, start=position, earlier=earlier)

    def group(self, number: int, x: Tensor, kv: dict[int, KV]) -> tuple["Text", Tensor]:
        """One of the interleaved groups, and a copy of its rows of x [B, T, C]."""
        if self.groups == 1:
            return self, x.clone()
        own = slice(number, None, self.groups)
        group = _Group(self.turn[:, own], self.ops, self.passes, number, dict(kv), whole=self)
        return group, x[:, own].clone()

    def for_kv(self) -> "Text":
        return replace(self, kv_only=True)

    def write(self, role: Role, k: Tensor, v: Tensor) -> KV:
        """All of a producer's K/V, once these rows' [B, T, KV heads, D] are among them."""
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if self.start:
            keys, values = self.earlier[role.index]
            return torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
        return k, v

    def mask(self, role: Role, keys: Tensor) -> TextMask:
        queries = self.cos_sin.shape[1]
        return TextMask(self.start, queries, keys.shape[2], role.nodiag, role.window, keys.device)

    def near_sinks(self, role: Role) -> None:
        """Only a stream has sinks."""

    def start_span(self, producers: list[int]) -> None:
        """With no cache, nothing is left from an earlier call."""

    def settled(self, producers: list[int]) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class _Group(Text):
    """Every few rows of a text. `earlier` has the K/V of all of it, as other groups left them."""

    whole: Text

    @property
    def positions(self) -> Tensor:
        return self.whole.positions[:, self.start :: self.whole.groups]

    def write(self, role: Role, k: Tensor, v: Tensor) -> KV:
        batch, _, heads, size = k.shape
        zeros = k.new_zeros(()).expand(batch, heads, self.whole.turn.shape[1], size)
        keys, values = (
            old.slice_scatter(new.transpose(1, 2), 2, self.start, step=self.whole.groups)
            for old, new in zip(self.earlier.get(role.index, (zeros, zeros)), (k, v), strict=True)
        )
        return keys, values

    def mask(self, role: Role, keys: Tensor) -> TextMask:
        return super().mask(role, keys)._replace(stride=self.whole.groups)


Rows = Text | Step
