"""From logits to tokens. Each setting has the meaning that it has in transformers.

Sampling uses the Gumbel-max trick: a token is the argmax of the logits plus noise. The noise
depends only on the seed, the prompt and the position, so guessing and batching cannot change it.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nanolook.decoding.generation import Sampling

MIN_UNIFORM = 1e-20  # so that its logarithm is finite
MIN_TEMPERATURE = 1e-30  # float32 can still divide by it
NO_TOKEN = -1  # stands for scores that are not finite; checking for them apart would sync a GPU


def argmax(scores: Tensor) -> list[int]:
    """The best token in each row of scores [R, V], or NO_TOKEN. A NaN counts as the best."""
    best = scores.max(1)
    return best.indices.where(best.values.isfinite(), NO_TOKEN).tolist()


def argmax_on_cpu(scores: Tensor) -> int:
    """The same for scores [1, V]. numpy's argmax is many times faster, and needs no threads."""
    array = scores.numpy()
    token = int(array.argmax())
    return token if math.isfinite(array.item(token)) else NO_TOKEN


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


class Sampler:
    """Scores the next token of one sequence."""

    def __init__(self, settings: Sampling, text: list[int]) -> None:
        """`text` is the prompt. Its owner appends each new token to it."""
        self.settings = settings
        self.text = text
        self.key = _digest(settings.seed, text, settings.sample)
        self.seen: Tensor | None = None  # [V], for the first `counted` tokens of the text
        self.counted = 0
        self._noises: dict[int, Tensor] = {}  # [V] by position, since a drafter may ask early
        self._on_host: dict[int, np.ndarray] = {}
        self._like = torch.empty(0, 0)  # it has the logits' width and device

    def scores(self, logits: Tensor, paths: Sequence[list[int]]) -> Tensor:
        """Their argmax is the sample. Row r of logits [R, V] follows the text, then `paths[r]`."""
        logits = self.process(logits, paths)
        if not self.settings.temperature:
            return logits
        noise = {depth: self.noise(depth, logits) for depth in set(map(len, paths))}
        return logits + torch.stack([noise[len(path)] for path in paths])

    def noise(self, depth: int, logits: Tensor) -> Tensor:
        position = len(self.text) + depth
        if position not in self._noises:
            self._like = logits.new_empty(0, logits.shape[1])
            self._noises = {at: each for at, each in self._noises.items() if at >= len(self.text)}
            generator = torch.Generator(logits.device)
            generator.manual_seed(_digest(self.key, position))
            uniform = torch.rand(logits.shape[1], generator=generator, device=logits.device)
            self._noises[position] = uniform.clamp_(min=MIN_UNIFORM).log_().neg_().log_().neg_()
        return self._noises[position]

    def upcoming_noise(self, count: int) -> list[np.ndarray]:
        """What the next few samples will add to their logits. Call it once a step.

        On a GPU it returns only the noise whose transfer the last call started, to avoid a sync.
        """
        positions = range(len(self.text), len(self.text) + count)
        arrived = self._on_host
        self._on_host = {}
        for depth, position in enumerate(positions):
            if (noise := arrived.get(position)) is None:
                noise = self.noise(depth, self._like).to("cpu", torch.float32, True).numpy()
            self._on_host[position] = noise
        return [self._on_host[at] for at in positions if self._like.is_cpu or at in arrived]

    def process(self, logits: Tensor, paths: Sequence[list[int]]) -> Tensor:
        settings = self.settings
        logits = logits.float()
        if (penalty := settings.repetition_penalty) != 1:
            penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
            logits = torch.where(self.history(logits, paths), penalised, logits)
        if not settings.temperature:
            return logits
        logits = logits - logits.amax(1, keepdim=True)  # or a tiny temperature could overflow
        logits = logits / max(settings.temperature, MIN_TEMPERATURE)
        if 0 < settings.top_k < logits.shape[1]:
            kth = logits.topk(settings.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < kth, -math.inf)
        if settings.top_p < 1:
            rising, order = logits.sort()
            dropped = rising.softmax(1).cumsum(1) <= 1 - settings.top_p
            dropped[:, -1:].fill_(False)
            logits = logits.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
        if settings.min_p:  # the likeliest token's logit is now 0
            logits = logits.masked_fill(logits < math.log(settings.min_p), -math.inf)
        return logits

    def history(self, logits: Tensor, paths: Sequence[list[int]]) -> Tensor:
        """[R, V]: the tokens that each row's own past holds."""
        if self.seen is None:
            self.seen = torch.zeros_like(logits[0], dtype=torch.bool)
        new = torch.tensor(self.text[self.counted :], dtype=torch.long)
        self.seen.index_fill_(0, new.to(logits.device, non_blocking=True), True)
        self.counted = len(self.text)
        width = max(map(len, paths))
        padded = [path + self.text[:1] * (width - len(path)) for path in paths]
        index = torch.tensor(padded, dtype=torch.long).to(logits.device, non_blocking=True)
        return self.seen.repeat(len(paths), 1).scatter_(1, index, True)
