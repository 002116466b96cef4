"""Runs the original and the converted model side by side, and fits each layer from the bottom."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.cli.progress import progress
from nanolook.config import ModelConfig
from nanolook.conversion.layers import TINY, Layers, Stream
from nanolook.conversion.reader import RATES, copy_queries, fit_reader, make_example
from nanolook.conversion.text import FitText
from nanolook.layout import Role
from nanolook.model import Block

FIRST_TOKEN_WEIGHT = 0.25  # a fraction of the weight that its gradient would give a first token


@dataclass(frozen=True)
class Fitted:
    weights: dict[str, Tensor]  # only those that changed
    kl: float  # from the original, in nats a token, on the held-out sequences
    agreement: float  # the fraction of those tokens where both models have the same top token


def _is_changed(role: Role, before: Role, length: int) -> bool:
    """Whether the layer attends differently than before, in a sequence of this length."""
    windows = {min(each.window or length, length) for each in (role, before)}
    return not role.reads_itself or role.nodiag or len(windows) > 1


def _first_token_gain(gradients: Tensor, batch: int) -> float:
    """Scales a batch of first tokens, so that it counts like the first token of one sequence."""
    squares = gradients.square().sum(-1)  # [B, T]
    first_over_later = float(squares[:, 0].mean() / (squares[:, 1:].mean() + TINY))
    return (FIRST_TOKEN_WEIGHT * first_over_later / batch) ** 0.5


def _round_to_stored(layers: Layers, block: Block) -> dict[str, Tensor]:
    """Rounds the fitted weights to their stored dtype, so that later layers are fitted to those."""
    stored = {}
    for part, weight in block.self_attn.named_parameters():
        if part.startswith((*RATES, "q_norm")):
            name = f"model.layers.{block.role.index}.self_attn.{part}"
            stored[name] = weight.to("cpu", layers.weights[name].dtype)
            weight.copy_(stored[name])
    return stored


def _compare(layers: Layers, ids: Tensor, original: Stream, converted: Stream) -> Tensor:
    """The KL and the fraction of equal top tokens, for one sequence."""
    theirs = layers.logits(ids, original.x)[0].log_softmax(1)  # [T, V]
    ours = layers.logits(ids, converted.x)[0].log_softmax(1)
    kl = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    same = ours.argmax(1) == theirs.argmax(1)
    return torch.stack([kl, same.float().mean()])


def fit(layers: Layers, config: ModelConfig, text: FitText, gradients: Sequence[Tensor]) -> Fitted:
    """Fits the weights to `config`'s layout, in which no layer may read from above."""
    roles = config.layout.roles
    count = len(text.sequences)
    batches = [*text.sequences, *text.first_tokens, *text.held_out]
    originals = [layers.embed(ids) for ids in batches]
    streams = originals  # of the converted model, which is the original until a weight changes
    weights: dict[str, Tensor] = {}
    with progress("fitting", len(roles), "layers") as bar:
        for index, role in enumerate(roles):
            keep = {above.source for above in roles[index + 1 :]}
            block = layers.block(index)
            after = [layers.advance(block, each, set() if weights else keep) for each in originals]
            originals = [stream for stream, _ in after]
            block = layers.block(index, config)
            if _is_changed(role, layers.config.layout.roles[index], text.length):
                if not role.reads_itself:
                    copy_queries(block, layers.block(role.source))
                gain = _first_token_gain(gradients[index], len(text.first_tokens[0]))
                # The held-out sequences have no gain, so they get no example.
                gains = [1.0] * count + [gain] * len(text.first_tokens)
                examples = list(map(make_example, streams, (x for _, x in after), gains))
                fit_reader(layers, block, examples[:count], examples[count:], gradients[index])
                weights |= _round_to_stored(layers, block)
            streams = [layers.advance(block, s, keep)[0] for s in streams] if weights else originals
            bar.update()
    held_out = list(zip(batches, originals, streams, strict=True))[-len(text.held_out) :]
    kl, agreement = torch.stack([_compare(layers, *each) for each in held_out]).mean(0).tolist()
    return Fitted(weights, kl, agreement)
