"""A step's batch, divided among the processes and then into micro-batches."""

from typing import NamedTuple

import torch
from torch import Tensor

from nanolook.config import TrainConfig
from nanolook.errors import require
from nanolook.kernels.cross_entropy import IGNORE
from nanolook.training.chat_sequences import ChatSplit
from nanolook.training.data import Split
from nanolook.training.parallel import World


class MicroBatch(NamedTuple):
    ids: Tensor  # [B, T]
    targets: Tensor  # [B, T], with IGNORE where a token is not scored
    weight: float  # its number of scored tokens, over the mean of all the step's micro-batches


def micro_batch_size(settings: TrainConfig, world: World) -> int:
    size, remainder = divmod(settings.batch_size, world.size * settings.accumulation)
    require(
        not remainder,
        f"train.batch_size ({settings.batch_size}) must be a multiple of train.accumulation "
        f"({settings.accumulation}) times the number of processes ({world.size})",
    )
    return size


def micro_batches(
    split: Split, first: int, settings: TrainConfig, world: World
) -> list[MicroBatch]:
    """This process's part of the batch that starts at position `first` of the shuffled order."""
    indices = split.shuffled(first, settings.batch_size, settings.seed)[world.rank :: world.size]
    size = micro_batch_size(settings, world)
    pairs = [split.batch(indices[i : i + size], world.device) for i in range(0, len(indices), size)]
    weights = [1.0] * len(pairs)
    if isinstance(split, ChatSplit):  # every scored token counts alike, however a step is divided
        counts = torch.stack([(targets != IGNORE).sum() for _, targets in pairs]).double()
        (mean_count,) = world.mean(counts.mean(0, keepdim=True))
        weights = (counts / mean_count).tolist()
    return [MicroBatch(*pair, weight) for pair, weight in zip(pairs, weights, strict=True)]
