"""Runs the original and the converted model side by side, and fits each layer from the bottom."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.cli.progress import progress
from nanolook.config import ModelConfig
from nanolook.conversion.layers import TINY, Layers, Stream
from nanolook.conversion.reader import RATES, borrow_queries, example, fit_reader
from nanolook.conversion.text import FitText
from nanolook.layout import Role
from nanolook.model import Block

OPENING_SHARE = 0.25  # of the weight that the gradients would give a row's first token


@dataclass(frozen=True)
class Fitted:
    weights: dict[str, Tensor]  # only those that changed
    kl: float  # from the original, in nats a token, on the held-out rows
    agreement: float  # the share of those tokens where the two have the same top token


def _is_changed(role: Role, before: Role, length: int) -> bool:
    windows = {min(each.window or length, length) for each in (role, before)}
    return not role.reads_itself or role.nodiag or len(windows) > 1


def _opening_gain(gradients: Tensor, batch: int) -> float:
    """A batch of openings stands for the first token of one row."""
    squares = gradients.square().sum(-1)  # [rows, T]
    times_later = float(squares[:, 0].mean() / (squares[:, 1:].mean() + TINY))
    return (OPENING_SHARE * times_later / batch) ** 0.5


def _round_to_stored(layers: Layers, block: Block) -> dict[str, Tensor]:
    """The fitted weights as they will be saved, which is how the layers above must meet them."""
    stored = {}
    for part, weight in block.self_attn.named_parameters():
        if part.startswith((*RATES, "q_norm")):
            name = f"model.layers.{block.role.index}.self_attn.{part}"
            stored[name] = weight.to("cpu", layers.weights[name].dtype)
            weight.copy_(stored[name])
    return stored


def _compare(layers: Layers, ids: Tensor, original: Stream, converted: Stream) -> Tensor:
    """[KL, the share of equal top tokens], for one row."""
    theirs = layers.logits(ids, original.x)[0].log_softmax(1)  # [T, V]
    ours = layers.logits(ids, converted.x)[0].log_softmax(1)
    kl = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    same = ours.argmax(1) == theirs.argmax(1)
    return torch.stack([kl, same.float().mean()])


def fit(layers: Layers, config: ModelConfig, text: FitText, gradients: Sequence[Tensor]) -> Fitted:
    """`config` has the new layout, in which no layer reads from above."""
    roles = config.layout.roles
    count = len(text.rows)
    batches = [*text.rows, *text.openings, *text.held_out]
    originals = streams = [layers.embed(ids) for ids in batches]
    weights: dict[str, Tensor] = {}
    with progress("fitting", len(roles), "layers") as bar:
        for index, role in enumerate(roles):
            # Until a weight changes, the two models are one, and share their streams.
            keep = {above.source for above in roles[index + 1 :]}
            block = layers.block(index)
            after = [layers.advance(block, each, set() if weights else keep) for each in originals]
            originals = [stream for stream, _ in after]
            block = layers.block(index, config)
            if _is_changed(role, layers.config.layout.roles[index], text.rows[0].shape[1]):
                if not role.reads_itself:
                    borrow_queries(block, layers.block(role.source))
                gain = _opening_gain(gradients[index], len(text.openings[0]))
                gains = [1.0] * count + [gain] * len(text.openings)  # none for held-out rows
                examples = list(map(example, streams, (half for _, half in after), gains))
                fit_reader(layers, block, examples[:count], examples[count:], gradients[index])
                weights |= _round_to_stored(layers, block)
            streams = [layers.advance(block, s, keep)[0] for s in streams] if weights else originals
            bar.update()
    held_out = list(zip(batches, originals, streams, strict=True))[-len(text.held_out) :]
    kl, agreement = torch.stack([_compare(layers, *row) for row in held_out]).mean(0).tolist()
    return Fitted(weights, kl, agreement)
