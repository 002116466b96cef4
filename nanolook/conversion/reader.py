"""Fits one layer's q_proj and o_proj to K/V that are not the ones it was trained with.

Shapes: B sequences, T tokens, C hidden size, A the width of all heads together.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nanolook.conversion.layers import TINY, Layers, Stream, rms
from nanolook.kernels.linear import linear_onednn
from nanolook.model import Block

RIDGE = 0.2  # as a fraction of the features' mean square
DAMPING = 0.05  # as a fraction of the metric's mean eigenvalue, so that every error has some cost
NORM_FLOOR = 0.02  # as a fraction of a norm weight's RMS; it keeps a division by that weight finite
FIRST_SEQUENCES = 16  # enough for a first estimate of o_proj
EPOCHS = 2
# Adam's learning rates, in units of the weight's RMS over the square root of its input size.
RATES = {"q_proj": 0.6, "o_proj": 0.2}
BETAS = (0.9, 0.95)


@dataclass(frozen=True)
class Example:
    stream: Stream  # before the layer
    target: Tensor  # [B, T, C]: what its attention should add
    weight: Tensor  # [B, T, 1]: multiplies each token's error


def make_example(stream: Stream, wanted: Tensor, gain: float = 1.0) -> Example:
    """`wanted` is the original's stream after attention, so lower layers' errors are corrected too.

    Errors are divided by the stream's size, or a few tokens with huge activations would dominate.
    """
    size = torch.maximum(rms(wanted), rms(stream.x))
    return Example(stream, wanted - stream.x, gain / size)


def copy_queries(block: Block, producer: Block) -> None:
    """Starts a reader from its producer's queries, since its own do not match those keys."""
    theirs = producer.input_layernorm.weight
    ours = block.input_layernorm.weight
    ratio = theirs * ours / (ours.square() + (NORM_FLOOR * rms(ours)).square())
    queries = producer.self_attn.q_proj.state_dict()
    queries["weight"] = queries["weight"] * ratio
    block.self_attn.q_proj.load_state_dict(queries, assign=True)
    if block.self_attn.q_norm and producer.self_attn.q_norm:
        _set_weight(block.self_attn.q_norm, producer.self_attn.q_norm.weight.clone())
    _set_weight(block.self_attn.o_proj, torch.zeros_like(block.self_attn.o_proj.weight))


def _set_weight(module: nn.Module, weight: Tensor) -> None:
    module.weight = nn.Parameter(weight.contiguous(), requires_grad=False)


@torch.no_grad()
def solve_output(layers: Layers, block: Block, examples: Sequence[Example]) -> None:
    """Ridge regression for o_proj, regularised towards its current weights."""
    old = block.self_attn.o_proj.weight  # [C, A]
    gram = old.new_zeros(old.shape[1], old.shape[1])
    cross = torch.zeros_like(old)
    for each in examples:
        heads, attended = layers.attend(block, each.stream)
        weight = each.weight.to(old.device)
        features = (heads * weight).flatten(0, 1).T.contiguous()  # [A, tokens]
        missing = ((each.target.to(old.device) - attended) * weight).flatten(0, 1).T.contiguous()
        gram += linear_onednn(features, features)
        cross += linear_onednn(missing, features)
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + TINY)
    _set_weight(block.self_attn.o_proj, old + torch.linalg.solve(gram, cross, left=False))


def fit_reader(
    layers: Layers,
    block: Block,
    sequences: Sequence[Example],
    first_tokens: Sequence[Example],
    gradients: Tensor,
) -> None:
    """Solves o_proj, trains q_proj and o_proj with Adam, and solves o_proj again.

    `gradients` [B, T, C] give the metric, which weighs an error by its effect on the predictions.
    """
    later = gradients[:, 1:].flatten(0, 1).to(layers.device)
    metric = later.T @ later  # [C, C]
    metric /= metric.diagonal().mean() + TINY
    metric.diagonal().add_(DAMPING)

    def loss(each: Example) -> Tensor:
        _, attended = layers.attend(block, each.stream)
        error = (attended - each.target.to(layers.device)) * each.weight.to(layers.device)
        # This has the gradient of error @ metric @ error, with one matmul fewer.
        return 2 * (linear_onednn(error.detach(), metric) * error).sum()

    def with_first_tokens(count: int) -> list[Example]:
        """That many sequences, and all the first tokens, weighted to stay in proportion."""
        some = sequences[:count]
        gain = (len(some) / len(first_tokens)) ** 0.5
        return [*some, *(Example(e.stream, e.target, e.weight * gain) for e in first_tokens)]

    solve_output(layers, block, with_first_tokens(FIRST_SEQUENCES))
    groups = []
    for name, rate in RATES.items():
        module = getattr(block.self_attn, name)
        original = layers.weights[f"model.layers.{block.role.index}.self_attn.{name}.weight"]
        peak = rate * float(rms(original.float().flatten())) / original.shape[1] ** 0.5
        for weight in module.parameters():
            weight.data = weight.data.clone()  # it may still be the original's tensor
        groups.append({"params": list(module.requires_grad_().parameters()), "lr": peak})
    optimizer = torch.optim.Adam(groups, betas=BETAS, eps=TINY, fused=True)
    steps = EPOCHS * len(sequences)
    # The rate is constant for the first half of the steps, and then falls linearly to zero.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, 2 - 2 * t / steps))
    for step in range(steps):
        sequence = sequences[(FIRST_SEQUENCES + step) % len(sequences)]
        (loss(sequence) + loss(first_tokens[step % len(first_tokens)])).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    block.requires_grad_(False)
    solve_output(layers, block, with_first_tokens(len(sequences)))
