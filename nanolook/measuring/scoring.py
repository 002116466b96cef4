"""How likely a model finds a text: in blocks, or as one long stream through the cache."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.decoding.generation import NOT_FINITE
from nanolook.decoding.runner import Runner
from nanolook.errors import require
from nanolook.model import Llama


@torch.inference_mode()
def block_scores(
    model: Llama, blocks: Sequence[Sequence[int]], batch_size: int, sequential: bool | None = None
) -> list[tuple[Tensor, Tensor]]:
    """For each block: every token's loss, and whether it is the top token. The first has none."""
    scores = []
    for start in range(0, len(blocks), batch_size):
        batch = blocks[start : start + batch_size]
        width = max(map(len, batch))
        # Padding goes on the right, where no real token sees it.
        ids = torch.tensor([[*b, *[0] * (width - len(b))] for b in batch], device=model.device)
        with model.evaluating():
            all_logits = model(ids[:, :-1], sequential)
        for block, padded, logits in zip(batch, ids, all_logits, strict=True):
            logits = logits[: len(block) - 1].float()  # [T, V]
            targets = padded[1 : len(block)]
            scores.append((_losses(logits, targets), (logits.max(1).indices == targets).cpu()))
    return scores


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.float(), targets, reduction="none").cpu()
    require(not losses.isnan().any(), NOT_FINITE)
    return losses


@torch.inference_mode()
def stream_losses(runner: Runner, ids: Sequence[int]) -> Tensor:
    """The loss of every token but the first, when the text enters the cache as a prompt does."""
    runner.reserve(1, len(ids))
    losses = torch.empty(len(ids) - 1)
    done = 0
    for logits in runner.read(ids[:-1], all_logits=True):
        stop = done + len(logits)
        targets = torch.tensor(ids[done + 1 : stop + 1], device=logits.device)
        losses[done:stop] = _losses(logits, targets)
        done = stop
    return losses
