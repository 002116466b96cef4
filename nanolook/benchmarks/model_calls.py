"""A prefill or a step on its own, with no Decoder around it. Only this file drives a Runner."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from nanolook.benchmarks.timing import Call
from nanolook.decoding.decode import Runner
from nanolook.decoding.prefill import Prefill
from nanolook.drafters.draft import Tree
from nanolook.model import Llama


def prefiller(
    model: Llama, length: int, prefill: Prefill | None = None, all_logits: bool = False
) -> Callable[[list[int]], Tensor]:
    """A function that reads a prompt of up to `length` tokens into an empty cache.

    It returns the logits after the last token, [1, V], or with `all_logits` after each, [T, V].
    """
    runner = Runner(model, prefill=prefill)
    runner.reserve(1, length, length)

    @torch.inference_mode()
    def call(ids: list[int]) -> Tensor:
        runner.cache.rewind(0, 0)
        return torch.cat(list(runner.feed(0, ids, all_logits)))

    return call


def step_calls(model: Llama, batch: int, prefix: int, sizes: Sequence[int]) -> dict[int, Call]:
    """For each tree size, one step and its GPU sync, after `prefix` cached tokens of zeros."""
    runner = Runner(model, max_rows=max(sizes))
    runner.reserve(batch, prefix, 1)
    runner.cache.lengths[:batch] = [prefix] * batch

    def step(tree: Tree) -> None:
        runner.step([tree] * batch)[0].argmax(-1).tolist()

    calls: dict[int, Call] = {}
    for nodes in sizes:
        tree = Tree(0)
        tree.guess(range(1, nodes))
        calls[nodes] = partial(step, tree)
    return calls
