"""How likely a model finds a text: in blocks, or as one long stream through the cache."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.decoding.generation import NOT_FINITE
from nanolook.decoding.runner import Runner
from nanolook.decoding.tuning import cache_dtype
from nanolook.errors import require
from nanolook.model import Llama


@torch.inference_mode()
def block_scores(
    runner: Runner, blocks: Sequence[Sequence[int]], batch_size: int
) -> list[tuple[Tensor, Tensor]]:
    """For each block: every token's loss, and whether it is the top token. The first has none."""
    scores = []
    for start in range(0, len(blocks), batch_size):
        batch = blocks[start : start + batch_size]
        texts = [block[:-1] for block in batch]
        for block, logits in zip(batch, text_logits(runner, texts), strict=True):
            targets = torch.tensor(block[1:], device=logits.device)
            scores.append((_losses(logits, targets), (logits.max(1).indices == targets).cpu()))
    return scores


def text_logits(runner: Runner, texts: Sequence[Sequence[int]]) -> list[Tensor]:
    """Each text's [T, V]. A cyclic layout needs the cache, as training's passes may be too few."""
    needs_cache = runner.cyclic or cache_dtype(runner.model) == torch.int8
    return _as_prompts(runner, texts) if needs_cache else _whole(runner.model, texts)


def _whole(model: Llama, texts: Sequence[Sequence[int]]) -> list[Tensor]:
    """Each text's logits [T, V], from one call with no cache."""
    width = max(map(len, texts))
    # Padding goes on the right, where no real token sees it.
    padded = [[*text, *[0] * (width - len(text))] for text in texts]
    with model.evaluating():
        logits = model(torch.tensor(padded, device=model.device))
    is_padded = min(map(len, texts)) < width
    if is_padded and logits.amax().isnan():  # padding that overflows gets through the mask
        return [_whole(model, [text])[0] for text in texts]
    return [each[: len(text)] for text, each in zip(texts, logits, strict=True)]


def _as_prompts(runner: Runner, texts: Sequence[Sequence[int]]) -> list[Tensor]:
    runner.reserve(len(texts), max(map(len, texts)))
    pieces: list[list[Tensor]] = [[] for _ in texts]
    for slot in range(len(texts)):
        runner.cache.clear(slot)
    for slot, logits in runner.feed(dict(enumerate(texts)), all_logits=True):
        pieces[slot].append(logits)
    return [torch.cat(each) for each in pieces]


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
