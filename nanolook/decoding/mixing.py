"""Refuses to decode with an edit that mixes tokens outside attention.

In decoding, a row of x has other neighbours than in training, and only K/V come from earlier
tokens. So a node's logits must depend neither on the other rows of its call, nor on its own index.
That is tried on a few small trees, in which the root is every other node's only ancestor.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanolook.decoding.tuning import matmul_unit
from nanolook.errors import require
from nanolook.kernels.runtime.operators import noting_dynamic_shapes
from nanolook.model import Llama
from nanolook.step import logits_of
from nanolook.tree import Tree

# How far rounding can move logits, as a fraction of their norm.
_SAME_SHAPE = 1e-4  # for a row that has the same index in a call of the same shape
_OTHER_SHAPE = 2e-3
_OTHER_SHAPE_IN_FEW_BITS = 0.15
_MANY = 32  # rows; an edit may reach far back, or mix only whole blocks
_SPREAD = 7919  # a prime, which takes the tokens from all over the vocabulary

_WHY = "In decoding, the rows of x are not a stretch of text, so it would differ from training."
MIXES = f"model.py or a hook mixes tokens outside attention. {_WHY}"
USES_INDEX = (
    "model.py or a hook makes a token depend on its index in x, on the number of rows or on other "
    f"sequences. {_WHY} Use rows.positions for a token's position."
)


def require_tokens_apart(model: Llama, undo: Callable[[], None], makes_trees: bool) -> None:
    """`undo` takes back what a call has changed.

    With plain decoding, an edit may treat a call's last row, or its only one, as it likes.
    """

    def logits(*trees: list[int]) -> Tensor:
        try:
            return _logits(model, trees)[0]
        except Exception:  # a hook that patches in activations takes only its own prompt
            return torch.full((len(trees[0]), 1), math.nan, device=model.device)
        finally:
            undo()

    first = logits([1, 2, 3, 4, 5])
    mixed = _distance(logits([1, 6, 3, 7, 8])[:3:2], first[:3:2])
    crowded = _distance(logits([1, *[3] * _MANY, 4])[1:-1], first[2].expand(_MANY, -1))
    moved = _distance(logits([1, 3, 9], [10, 11, 12])[:2], first[:3:2])
    alone = _distance(logits([1]), first[:1]) if makes_trees else 0.0
    rounding = _OTHER_SHAPE_IN_FEW_BITS if _multiplies_in_few_bits(model) else _OTHER_SHAPE
    if not (mixed > _SAME_SHAPE or any(each > rounding for each in (crowded, moved, alone))):
        return
    with noting_dynamic_shapes() as dynamic:  # as a mixture of experts has
        is_random = _distance(logits([1, 2, 3, 4, 5]), first) > _SAME_SHAPE
    require(is_random or not mixed > (rounding if dynamic else _SAME_SHAPE), MIXES)
    require(is_random or not (moved > rounding or alone > rounding), USES_INDEX)
    require(is_random or not crowded > rounding, MIXES)


def _multiplies_in_few_bits(model: Llama) -> bool:
    weight = next(model.parameters())
    backend: Any = torch.backends.cuda if weight.is_cuda else torch.backends.mkldnn
    return (
        model.dtype.itemsize == 2
        or matmul_unit(model) in ("pairs", "int8", "int4")
        or backend.matmul.fp32_precision in ("tf32", "bf16")
        or torch.is_autocast_enabled(weight.device.type)
    )


def _logits(model: Llama, numbers: tuple[list[int], ...]) -> Tensor:
    """[B, nodes, V], for trees on an empty cache. Each number stands for a token."""
    trees = []
    for each in numbers:
        root, *children = (number * _SPREAD % model.config.vocab_size for number in each)
        trees.append(Tree(root))
        for token in children:
            trees[-1].scratch(0, token, wanted=True)
    return logits_of(model, trees).float()


def _distance(found: Tensor, wanted: Tensor) -> float:
    """It is NaN, which proves nothing, if a call has failed or overflowed."""
    is_banned = wanted.isneginf()
    difference = (found - wanted).masked_fill(is_banned, 0)
    return (difference.norm() / wanted.masked_fill(is_banned, 0).norm()).item()
