"""Fits one layer's q_proj and o_proj to K/V that are not the ones it was trained with.

Shapes: B rows, T tokens, C hidden size, A the width of all heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nanolook.conversion.layers import TINY, Layers, Stream, rms
from nanolook.kernels.linear import linear_onednn
from nanolook.model import Block

RIDGE = 0.2  # of the features' mean square
DAMPING = 0.05  # of the metric's mean eigenvalue: no direction is quite free
FIRST_ROWS = 16  # enough for a first o_proj
EPOCHS = 2
RATES = {"q_proj": 0.6, "o_proj": 0.2}  # Adam's, in a weight's RMS over the root of its inputs
BETAS = (0.9, 0.95)


@dataclass(frozen=True)
class Example:
    stream: Stream  # before the layer
    target: Tensor  # [B, T, C]: what its attention should add
    weight: Tensor  # [B, T, 1]: multiplies each token's error


def example(stream: Stream, halfway: Tensor, gain: float = 1.0) -> Example:
    """The aim is the original's stream after attention, so earlier errors are corrected too.

    Errors count relative to the stream, or a few tokens with huge activations would be all.
    """
    size = torch.maximum(rms(halfway), rms(stream.x))
    return Example(stream, halfway - stream.x, gain / size)


def borrow_queries(block: Block, producer: Block) -> None:
    """A layer's own queries find nothing in another's keys. Those made for them are a start."""
    theirs = producer.input_layernorm.weight
    ours = block.input_layernorm.weight
    ratio = theirs * ours / (ours.square() + (0.02 * rms(ours)).square())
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
    """Ridge regression for o_proj, drawn towards the weights that it has."""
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
    rows: Sequence[Example],
    openings: Sequence[Example],
    gradients: Tensor,
) -> None:
    """`gradients` [rows, T, C] say which directions of error the predictions feel."""
    later = gradients[:, 1:].flatten(0, 1).to(layers.device)
    metric = later.T @ later
    metric /= metric.diagonal().mean() + TINY
    metric.diagonal().add_(DAMPING)

    def loss(each: Example) -> Tensor:
        _, attended = layers.attend(block, each.stream)
        error = (attended - each.target.to(layers.device)) * each.weight.to(layers.device)
        return 2 * (linear_onednn(error.detach(), metric) * error).sum()  # its gradient is right

    def with_openings(count: int) -> list[Example]:
        """That many rows, and as many openings as keep the two in proportion."""
        some = rows[:count]
        gain = (len(some) / len(openings)) ** 0.5
        return [*some, *(Example(e.stream, e.target, e.weight * gain) for e in openings)]

    solve_output(layers, block, with_openings(FIRST_ROWS))
    groups = []
    for name, rate in RATES.items():
        module = getattr(block.self_attn, name)
        original = layers.weights[f"model.layers.{block.role.index}.self_attn.{name}.weight"]
        peak = rate * float(rms(original.float().flatten())) / original.shape[1] ** 0.5
        for weight in module.parameters():
            weight.data = weight.data.clone()  # it may still be the original's own
        groups.append({"params": list(module.requires_grad_().parameters()), "lr": peak})
    optimizer = torch.optim.Adam(groups, betas=BETAS, eps=TINY, fused=True)
    steps = EPOCHS * len(rows)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, 2 - 2 * t / steps))
    for step in range(steps):
        row = rows[(FIRST_ROWS + step) % len(rows)]
        (loss(row) + loss(openings[step % len(openings)])).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    block.requires_grad_(False)
    solve_output(layers, block, with_openings(len(rows)))
