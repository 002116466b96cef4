"""From logits to the next token, with transformers' meaning for each setting."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nanolook.config import at_least
from nanolook.errors import require


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 128
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop: Sequence[str] = ()
    eos: Sequence[int] | None = None  # default: the model's; () never stops early

    def __post_init__(self) -> None:
        at_least(0, self, "max_new_tokens temperature top_k")
        require(0 <= self.top_p <= 1, f"top_p is {self.top_p}; use a share from 0 to 1")
        penalty = self.repetition_penalty
        require(0 < penalty < math.inf, f"repetition_penalty is {penalty}; use a positive number")
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        require(all(self.stop), "a stop string is empty; give it some text")


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


class Sampler:
    """Chooses for one sequence. A draw depends on the seed, the prompt and the position alone, so
    guessing ahead and batching cannot change it.
    """

    def __init__(self, settings: Sampling, text: list[int], repeat: int = 0) -> None:
        """`text` is the prompt, and grows. `repeat` tells equal prompts apart."""
        self.settings, self.text = settings, text
        self.key = digest(settings.seed, text, repeat)
        self.seen: Tensor | None = None  # [V], for the first `counted` tokens of the text
        self.counted = 0

    def choose(self, logits: Tensor, paths: Sequence[list[int]]) -> Tensor:
        """A token for each row of logits [R, V]. Row r follows the text and then `paths[r]`."""
        logits = self.process(logits, paths)
        if self.settings.temperature:
            # Gumbel-max: unlike a cumulative sum, rounding can flip only a near tie.
            noise = {depth: self.noise(depth, logits) for depth in set(map(len, paths))}
            logits = logits + torch.stack([noise[len(path)] for path in paths])
        return logits.max(1).indices

    def noise(self, depth: int, logits: Tensor) -> Tensor:
        generator = torch.Generator(logits.device)
        generator.manual_seed(digest(self.key, len(self.text) + depth))
        uniform = torch.rand(logits.shape[1], generator=generator, device=logits.device)
        return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()

    def process(self, logits: Tensor, paths: Sequence[list[int]]) -> Tensor:
        settings, logits = self.settings, logits.float()
        if (penalty := settings.repetition_penalty) != 1:
            penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
            logits = torch.where(self.history(logits, paths), penalised, logits)
        if not settings.temperature:
            return logits
        # Shifted first, so that a tiny temperature cannot overflow.
        logits = (logits - logits.amax(1, keepdim=True)) / max(settings.temperature, 1e-30)
        if 0 < settings.top_k < logits.shape[1]:
            kth = logits.topk(settings.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < kth, -math.inf)
        if settings.top_p < 1:
            rising, order = logits.sort()
            dropped = rising.softmax(1).cumsum(1) <= 1 - settings.top_p
            dropped[:, -1:].fill_(False)
            logits = logits.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
        return logits

    def history(self, logits: Tensor, paths: Sequence[list[int]]) -> Tensor:
        """[R, V]: the tokens that each row's own past holds."""
        if self.seen is None:
            self.seen = torch.zeros_like(logits[0], dtype=torch.bool)
        new = torch.tensor(self.text[self.counted :], dtype=torch.long)
        self.seen.index_fill_(0, new.to(logits.device, non_blocking=True), True)
        self.counted, width = len(self.text), max(map(len, paths))
        padded = [path + self.text[:1] * (width - len(path)) for path in paths]
        index = torch.tensor(padded, dtype=torch.long).to(logits.device, non_blocking=True)
        return self.seen.repeat(len(paths), 1).scatter_(1, index, True)


def likeliest(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The top k tokens of logits [..., V], and their shares among themselves."""
    size, k = 128, min(k, logits.shape[-1])
    if logits.shape[-1] % size or logits.shape[-1] < 8 * k * size:
        values, tokens = logits.topk(k)
    else:  # the top k lie in the k blocks with the highest maxima, and amax is far cheaper
        blocks = logits.unflatten(-1, (-1, size))
        best = blocks.amax(-1).topk(k).indices
        values, places = (
            blocks.gather(-2, best[..., None].expand(*best.shape, size)).flatten(-2).topk(k)
        )
        tokens = best.gather(-1, places // size) * size + places % size
    return tokens, values.float().softmax(-1)
