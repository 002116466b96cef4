"""The parts of a training step: optimizer, learning rate, a teacher's targets and validation."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nanolook.config import TrainConfig
from nanolook.hardware import is_ampere
from nanolook.kernels.cross_entropy import IGNORE, SoftTargets
from nanolook.model import Llama
from nanolook.training.data import Split
from nanolook.training.parallel import World, reshard, unsharded


class StepStats(NamedTuple):
    loss: float
    aux_loss: float
    grad_norm: float  # before clipping


def make_optimizer(model: nn.Module, settings: TrainConfig) -> torch.optim.AdamW:
    """Matrices get weight decay. Norms and biases do not."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.dim() >= 2]},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
    ]
    betas = (settings.beta1, settings.beta2)
    return torch.optim.AdamW(
        groups, settings.lr, betas, weight_decay=settings.weight_decay, fused=True
    )


def learning_rate(step: int, steps: int, settings: TrainConfig) -> float:
    """For steps 1 .. `steps`: a linear warm-up, then a cosine down to the floor."""
    warmup = math.ceil(settings.warmup_ratio * steps)
    if step <= warmup:
        return settings.lr * step / warmup
    cosine = (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2
    return settings.lr * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * cosine)


def autocast(settings: TrainConfig, device: torch.device) -> torch.autocast:
    """Weights stay float32: in bfloat16, small updates round to nothing and the loss stalls."""
    return torch.autocast(device.type, torch.bfloat16, enabled=is_half(settings, device))


def is_half(settings: TrainConfig, device: torch.device) -> bool:
    return settings.dtype == "bfloat16" or (settings.dtype == "auto" and is_ampere(device))


def loss_targets(
    ids: Tensor, targets: Tensor, teacher: Llama | None, residual_weight: float = 0.0
) -> Tensor | SoftTargets:
    """The next tokens themselves, or a teacher's predictions for those that are scored."""
    if teacher is None:
        return targets
    scored = targets != IGNORE  # [B, T]
    all_scored = bool(scored.all())
    soft = teacher.teach(ids, residual_weight)
    return soft if all_scored else replace(soft, hidden=soft.hidden[scored][None], scored=scored)


def step_stats(
    losses: Sequence[tuple[Tensor, Tensor]], grad_norm: Tensor, world: World
) -> StepStats:
    """Means over the micro-batches and the processes, at the cost of one GPU sync."""
    means = torch.stack([torch.stack(pair) for pair in losses]).mean(0)  # [2]
    return StepStats(*world.mean(torch.cat([means, unsharded(grad_norm)[None]])))


@torch.no_grad()
def validate(
    model: Llama, split: Split, settings: TrainConfig, batch_size: int, teacher: Llama | None = None
) -> dict[str, float]:
    """Losses by name, on evenly spaced sequences. It is empty if there are none.

    A cyclic layout is also scored token by token, and a teacher adds the KL from its predictions.
    """
    count = min(settings.eval_rows, len(split))
    indices = [i * len(split) // count for i in range(count)]
    batch_size = split.at_once(indices, batch_size)
    sums: dict[str, float] = defaultdict(float)
    total = 0
    with (
        model.evaluating(),
        autocast(settings, model.device),
        torch.compiler.set_stance("force_eager"),
    ):
        for start in range(0, count, batch_size):
            ids, targets = split.batch(indices[start : start + batch_size], model.device)
            scored = int((targets != IGNORE).sum())
            total += scored
            sums["val_loss"] += float(model(ids, False, targets)[0]) * scored
            if model.config.layout.spans:
                sums["val_loss_sequential"] += float(model(ids, True, targets)[0]) * scored
            if teacher:
                kl = float(model(ids, False, loss_targets(ids, targets, teacher))[0])
                sums["val_kl"] += kl * scored
    reshard(model)
    return {name: value / total for name, value in sums.items()}
