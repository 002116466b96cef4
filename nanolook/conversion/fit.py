"""Runs the original and the converted model side by side, and fits each layer from the bottom."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.cli.progress import progress
from nanolook.config import ModelConfig
from nanolook.conversion.layers import TINY, Layers
from nanolook.conversion.reader import RATES, borrow_queries, example, fit_reader
from nanolook.conversion.text import FitText
from nanolook.layout import Role

OPENING_SHARE = 0.25  # of the weight that the gradients would give a row's first token


@dataclass(frozen=True)
class Fitted:
    weights: dict[str, Tensor]  # only those that changed
    kl: float  # from the original, in nats a token, on the held-out rows
    agreement: float  # the share of those tokens where the two have the same top token


def _is_changed(role: Role, length: int) -> bool:
    return not role.reads_itself or role.nodiag or (role.window or length) < length


def _opening_gain(gradients: Tensor, batch: int) -> float:
    """A batch of openings stands for the first token of one row."""
    squares = gradients.square().sum(-1)  # [rows, T]
    return (
        float(OPENING_SHARE * squares[:, 0].mean() / (squares[:, 1:].mean() + TINY) / batch) ** 0.5
    )


def fit(layers: Layers, config: ModelConfig, text: FitText, gradients: Sequence[Tensor]) -> Fitted:
    """`config` has the new layout, in which no layer reads from above."""
    roles = config.layout.roles
    count = len(text.rows)
    batches = [*text.rows, *text.openings, *text.held_out]
    originals = streams = [layers.embed(ids) for ids in batches]
    weights: dict[str, Tensor] = {}
    with progress("fitting", len(roles), "layers") as bar:
        for role in roles:
            index = role.index
            keep = {above.source for above in roles[index + 1 :]}
            block = layers.block(index)
            after = [
                layers.advance(block, stream, set() if weights else keep) for stream in originals
            ]
            originals = [stream for stream, _ in after]
            block = layers.block(index, config)
            if _is_changed(role, text.rows[0].shape[1]):
                if not role.reads_itself:
                    borrow_queries(block, layers.block(role.source))
                gain = _opening_gain(gradients[index], len(text.openings[0]))
                gains = [1.0] * count + [gain] * len(text.openings)
                examples = list(map(example, streams, (half for _, half in after), gains))
                fit_reader(layers, block, examples[:count], examples[count:], gradients[index])
                for name, weight in block.self_attn.named_parameters():
                    if name.startswith(tuple(RATES)):
                        name = f"model.layers.{index}.self_attn.{name}"
                        weights[name] = weight.to("cpu", layers.weights[name].dtype)
                        weight.copy_(weights[name])  # the layers above meet it as it is stored
            if weights:
                streams = [layers.advance(block, stream, keep)[0] for stream in streams]
            else:  # the two models are still the same
                streams = originals
            bar.update()

    kls, same = [], []
    held = len(text.held_out)
    for ids, original, stream in zip(
        text.held_out, originals[-held:], streams[-held:], strict=True
    ):
        theirs, ours = (layers.logits(ids, each.x)[0].log_softmax(1) for each in (original, stream))
        kls.append(F.kl_div(ours, theirs, reduction="batchmean", log_target=True))
        same.append((ours.argmax(1) == theirs.argmax(1)).float().mean())
    return Fitted(weights, float(torch.stack(kls).mean()), float(torch.stack(same).mean()))
