"""One optimizer step, its learning rate, and the validation loss."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nanolook.config import TrainConfig
from nanolook.hardware import is_ampere
from nanolook.kernels.cross_entropy import IGNORE, SoftTargets
from nanolook.model import Llama
from nanolook.training.data import Split
from nanolook.training.parallel import World, accumulating, reshard, whole

_DIVERGED = 2  # times the first loss, or that of an even guess if it is higher


def make_optimizer(model: nn.Module, settings: TrainConfig) -> torch.optim.AdamW:
    trained = [p for p in model.parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.dim() >= 2]},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
    ]
    betas = settings.beta1, settings.beta2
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


def loss_shares(parts: Sequence[tuple[Tensor, Tensor]], world: World) -> list[float]:
    """Each part's weight, so that all scored tokens count alike, however a step is divided."""
    counts = torch.stack([(targets != IGNORE).sum() for _, targets in parts]).double()
    (usual,) = world.mean(counts.mean(0, keepdim=True))
    return (counts / usual).tolist()


def _taught(teacher: Llama, ids: Tensor, targets: Tensor, residuals: float = 0.0) -> SoftTargets:
    """Its predictions, for the tokens that are scored."""
    scored = targets != IGNORE
    is_whole = bool(scored.all())
    soft = teacher.teach(ids, residuals)
    return soft if is_whole else replace(soft, hidden=soft.hidden[scored][None], scored=scored)


def accumulate(
    module: nn.Module,
    parts: Sequence[tuple[Tensor, Tensor]],
    settings: TrainConfig,
    teacher: Llama | None = None,
    shares: Sequence[float] | None = None,
) -> Tensor:
    """Leaves clipped gradients on the weights. Returns [loss, auxiliary loss, gradient norm].

    `shares` come from `loss_shares`, if the parts score unequal numbers of tokens.
    """
    module.zero_grad()
    losses = []
    for number, (ids, targets) in enumerate(parts, 1):
        with accumulating(module, number < len(parts)):
            with autocast(settings, ids.device):
                residuals = settings.residual_weight
                wanted = _taught(teacher, ids, targets, residuals) if teacher else targets
                loss, aux_loss = module(ids, targets=wanted)
            loss = loss * shares[number - 1] if shares else loss
            ((loss + aux_loss) / len(parts)).backward()
        losses.append(torch.stack([loss, aux_loss]).detach())
    norm = nn.utils.clip_grad_norm_(module.parameters(), settings.grad_clip or math.inf)
    return torch.cat([torch.stack(losses).mean(0), whole(norm)[None]])


def trial_step(
    module: nn.Module,
    part: tuple[Tensor, Tensor],
    settings: TrainConfig,
    teacher: Llama | None = None,
) -> Tensor:
    """`accumulate` on one part, leaving no trace on random draws or on running statistics."""
    device = part[0].device
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        measured = accumulate(module, [part], settings, teacher)
    for buffer, before in buffers:
        buffer.detach().copy_(before)
    return measured


def has_diverged(measured: Sequence[float], first_loss: float, vocab_size: int) -> bool:
    """From what `accumulate` returns. Weights so large that a norm overflows get no gradient."""
    loss, aux_loss, grad_norm = measured
    ceiling = _DIVERGED * max(first_loss, math.log(vocab_size))
    learns = 0 < grad_norm < math.inf or loss == 0  # or it equals its teacher
    return not (loss < ceiling and aux_loss < math.inf and learns)


def exact_loss(losses: dict[str, float]) -> float:
    """The one of `validate`'s losses that picks the best weights."""
    return losses.get("val_loss_sequential", losses.get("val_loss", math.inf))


@torch.no_grad()
def validate(
    model: Llama, split: Split, settings: TrainConfig, batch: int, teacher: Llama | None = None
) -> dict[str, float]:
    """The loss on evenly spaced rows, the same token by token if cyclic, and any teacher's KL."""
    count = min(settings.eval_rows, len(split))
    rows = [i * len(split) // count for i in range(count)]
    ways = {"val_loss": False} | (
        {"val_loss_sequential": True} if model.config.layout.spans else {}
    )
    losses = dict.fromkeys(ways if rows else (), 0.0)
    total = 0
    with (
        model.evaluating(),
        autocast(settings, model.device),
        torch.compiler.set_stance("force_eager"),
    ):
        for start in range(0, count, batch):
            ids, targets = split.batch(rows[start : start + batch], model.device)
            scored = int((targets != IGNORE).sum())
            total += scored
            for name, sequential in ways.items():
                losses[name] += float(model(ids, sequential, targets)[0]) * scored
            if teacher:
                kl = float(model(ids, False, _taught(teacher, ids, targets))[0])
                losses["val_kl"] = losses.get("val_kl", 0.0) + kl * scored
    reshard(model)
    return {name: loss / total for name, loss in losses.items()}
