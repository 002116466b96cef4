"""The loss that pulls each layer's output towards a teacher's: `train.residual_weight`."""

import torch
from torch import Tensor

from nanolook.kernels.cross_entropy import SoftTargets

_EPS = 1e-5


def residual_loss(ours: dict[int, Tensor], teacher: SoftTargets) -> Tensor:
    """The weighted mean over layers. A span that runs token by token gives none of its own."""
    theirs = teacher.residuals or {}
    errors = [_error(ours[i].float(), theirs[i].float()) for i in ours if i in theirs]
    return teacher.residual_weight * torch.stack(errors or [torch.zeros(())]).mean()


def _error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Of [B, T, C]. Unscaled, a few huge tokens and channels would be all that counts."""
    size = (theirs.square().mean(2, keepdim=True) + _EPS).sqrt()  # [B, T, 1]
    spread = ((theirs / size).var(1, correction=0, keepdim=True) + _EPS).sqrt()  # [B, 1, C]
    return ((ours - theirs) / size / spread).square().mean(2).log1p().mean()
