"""The hidden states that a drafter has asked for. They are staged and committed, as K/V are."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from nanolook.errors import require
from nanolook.kernels.runtime.executor import Executor
from nanolook.kernels.runtime.jit import power_of_two
from nanolook.kernels.runtime.memory import big_zeros
from nanolook.model import Llama
from nanolook.rows import FINAL, Layer
from nanolook.tree import Tree

States = dict[Layer, Tensor]  # [tokens or nodes, C] for each layer


class HiddenStates:
    def __init__(self, model: Llama, layers: Sequence[Layer]) -> None:
        count = model.config.num_hidden_layers
        known = [*range(count), FINAL]
        require(
            isinstance(layers, tuple | list | range) and all(layer in known for layer in layers),
            f"state_layers is {layers!r}; give a list of layers from 0 to {count - 1} or {FINAL!r}",
        )
        self.model = model
        self.layers = tuple(dict.fromkeys(layers))
        self.memory = torch.empty(0)  # all calls share it, since a CUDA graph holds its address
        self.staged = torch.empty(0)  # [layers, B, nodes, C]: the last call's part of it
        # For each slot, a tensor [layers, C] for each token. Those past its length are out of date.
        self.committed = defaultdict[int, list[Tensor]](list)

    def make_room(self, batch: int, nodes: int, executor: Executor) -> None:
        """Points `staged` at memory for the next call."""
        model = self.model
        shape = len(self.layers), batch, nodes, model.config.hidden_size
        size = math.prod(shape)
        if size > len(self.memory) or self.memory.dtype != model.dtype:
            executor.cache_replaced()
            self.memory = big_zeros([power_of_two(size)], model.dtype, model.device)
        self.staged = self.memory[:size].view(shape)

    def commit(self, b: int, slot: int, start: int, rows: Sequence[int]) -> None:
        """Keeps these rows of the last call's tree b, as a slot's tokens from `start` on."""
        if self.layers and rows:
            nodes = self.staged[:, b].unbind(1)
            self.committed[slot][start:] = torch.stack([nodes[row] for row in rows]).unbind()

    def of_tree(self, b: int, tree: Tree) -> States:
        """A copy of what the last call computed for its tree b. A kept node has zeros."""
        if not self.layers:
            return {}
        rows = self.staged[:, b, : len(tree.computed)]  # [layers, computed nodes, C]
        kept = rows.new_zeros(len(rows), tree.kept, rows.shape[2])
        nodes = torch.cat([rows[:, :1], kept, rows[:, 1:]], dim=1)
        return dict(zip(self.layers, nodes, strict=True))

    def of_text(self, slot: int) -> States:
        """A copy of the states of a slot's tokens, right after a commit to it."""
        if not self.layers:
            return {}
        return dict(zip(self.layers, torch.stack(self.committed[slot], dim=1), strict=True))
