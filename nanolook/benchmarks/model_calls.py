"""A prefill or a step on its own, with no Decoder around it. Only this file drives a Runner."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from nanolook.benchmarks.timing import Call
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.runner import Runner
from nanolook.model import Llama
from nanolook.tree import Tree


def prefiller(model: Llama, length: int, prefill: Prefill | None = None) -> Callable[..., Tensor]:
    """A function that reads a prompt of up to `length` tokens into an empty cache.

    It returns the logits after the last token, [1, V], or with `all_logits` after each, [T, V].
    """
    runner = Runner(model, prefill=prefill)
    runner.reserve(1, length)

    @torch.inference_mode()
    def call(ids: list[int], all_logits: bool = False) -> Tensor:
        return torch.cat(list(runner.read(ids, all_logits)))

    return call


def step_calls(model: Llama, batch: int, prefix: int, sizes: Sequence[int]) -> dict[int, Call]:
    """For each tree size, one step and its GPU sync, after `prefix` cached tokens of zeros."""
    runner = Runner(model, max_nodes=max(sizes))
    runner.reserve(batch, prefix)
    runner.cache.tokens = [[0] * prefix for _ in range(batch)]

    def step(tree: Tree) -> None:
        runner.run(range(batch), [tree] * batch).logits.argmax(-1).tolist()

    calls: dict[int, Call] = {}
    for nodes in sizes:
        tree = Tree(0)
        tree.guess(range(1, nodes))
        calls[nodes] = partial(step, tree)
    return calls
