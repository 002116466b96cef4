"""One sequence under way: how its tokens are drawn, and when it ends.

Each setting has transformers' meaning.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nanolook.config import at_least
from nanolook.drafters.draft import Tree
from nanolook.errors import UserError, require
from nanolook.kernels.ops import matches
from nanolook.text.tokenizer import TextStream

if TYPE_CHECKING:
    from nanolook.decoding.decode import Decoder

MIN_UNIFORM = 1e-20  # so that its logarithm is finite
MIN_TEMPERATURE = 1e-30  # float32 can still divide by it
_NO_TOKEN = -1  # a draw says so in its result, since asking would make a GPU wait
NOT_FINITE = (
    "the model's output is not finite; a weight is NaN or infinite, or float16 has overflowed, "
    "so try --dtype float32 or another checkpoint"
)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 128
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop: Sequence[str] = ()
    eos: Sequence[int] | None = None  # default: the model's and its tokenizer's; () never stops
    min_p: float = 0.0
    logprobs: int | None = None  # give each token's, and those of this many likeliest tokens
    alone: bool = False  # the text is not the prompt's sequel, so it gets no space first

    def __post_init__(self) -> None:
        at_least(0, self, "max_new_tokens temperature top_k logprobs")
        require(0 <= self.min_p <= 1, f"min_p is {self.min_p}; use a share from 0 to 1")
        require(0 <= self.top_p <= 1, f"top_p is {self.top_p}; use a share from 0 to 1")
        penalty = self.repetition_penalty
        require(0 < penalty < math.inf, f"repetition_penalty is {penalty}; use a positive number")
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        if isinstance(self.eos, int):
            object.__setattr__(self, "eos", (self.eos,))
        require(all(self.stop), "a stop string is empty; give it some text")


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


class Sampler:
    """Chooses for one sequence. A draw depends on the seed, the prompt and the position alone, so
    guessing ahead and batching cannot change it.
    """

    def __init__(self, settings: Sampling, text: list[int], repeat: int = 0) -> None:
        """`text` is the prompt, and grows. `repeat` tells equal prompts apart."""
        self.settings = settings
        self.text = text
        self.key = digest(settings.seed, text, repeat)
        self.seen: Tensor | None = None  # [V], for the first `counted` tokens of the text
        self.counted = 0
        # The drafter's top token then stands in for `choose`, unless that or `process` is edited.
        untouched = not settings.temperature and settings.repetition_penalty == 1
        self.takes_likeliest = untouched and matches(
            "greedy", type(self).choose, type(self).process
        )
        self._noises: dict[int, Tensor] = {}  # [V] by position: a drafter may ask before the draw
        self._on_host: dict[int, np.ndarray] = {}
        self._like = torch.empty(0, 0)  # the logits' width and device

    def choose(self, logits: Tensor, paths: Sequence[list[int]]) -> Tensor:
        """A token for each row of logits [R, V]. Row r follows the text and then `paths[r]`."""
        logits = self.process(logits, paths)
        if self.settings.temperature:
            # Gumbel-max: unlike a cumulative sum, rounding can flip only a near tie.
            noise = {depth: self.noise(depth, logits) for depth in set(map(len, paths))}
            logits = logits + torch.stack([noise[len(path)] for path in paths])
        if logits.is_cpu:  # numpy's is many times faster, and needs no threads
            scores = logits.detach().numpy()
            tokens = scores.argmax(1)  # NaN wins, here and below
            tokens[~np.isfinite(scores[range(len(tokens)), tokens])] = _NO_TOKEN
            return torch.from_numpy(tokens)
        best = logits.max(1)
        return best.indices.where(best.values.isfinite(), _NO_TOKEN)

    def noise(self, depth: int, logits: Tensor) -> Tensor:
        position = len(self.text) + depth
        if position not in self._noises:
            self._like = logits.new_empty(0, logits.shape[1])
            self._noises = {at: each for at, each in self._noises.items() if at >= len(self.text)}
            generator = torch.Generator(logits.device)
            generator.manual_seed(digest(self.key, position))
            uniform = torch.rand(logits.shape[1], generator=generator, device=logits.device)
            self._noises[position] = uniform.clamp_(min=MIN_UNIFORM).log_().neg_().log_().neg_()
        return self._noises[position]

    def upcoming_noise(self, count: int) -> list[np.ndarray]:
        """What the next few draws will add to their logits. Ask once a step, after a first draw.
        From a GPU it gives only what the last call sent for, so that nothing waits.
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
        # Shifted first, so that a tiny temperature cannot overflow.
        logits = (logits - logits.amax(1, keepdim=True)) / max(
            settings.temperature, MIN_TEMPERATURE
        )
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


@dataclass(frozen=True)
class Token:
    index: int  # of its prompt
    id: int
    text: str  # what became certain with it: "" in the middle of a character
    guessed: bool  # it was an accepted guess
    # With Sampling.logprobs. They are the model's own, before any penalty or temperature.
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # id and log-probability, likeliest first


@dataclass
class Completion:
    index: int
    ids: list[int] = field(default_factory=list)  # the new tokens, a final EOS included
    text: str = ""
    steps: int = 0  # model calls after the prefill
    passes: int = 0  # over cyclic spans, in those calls
    prefill_s: float = 0.0  # its share, by tokens, where prompts entered together
    decode_s: float = 0.0  # of the steps that it took part in
    finish: str | None = None  # eos, stop, length or context
    logprobs: list[float] = field(default_factory=list)  # each of its tokens' fields of that name
    top_logprobs: list[tuple[tuple[int, float], ...]] = field(default_factory=list)


class Generation:
    def __init__(
        self, decoder: "Decoder", index: int, prompt: list[int], settings: Sampling, repeat: int
    ) -> None:
        self.text = list(prompt)
        self.result = Completion(index)
        self.sampler = Sampler(settings, self.text, repeat)
        self.guesser = decoder.drafter.guesser()
        before = [] if settings.alone else prompt
        self.stream = decoder.tokenizer and TextStream(decoder.tokenizer, before, settings.stop)
        self.eos = decoder.eos if settings.eos is None else settings.eos
        self.end = decoder.last_length(prompt, settings)
        self.end_reason = (
            "length" if self.end == len(prompt) + settings.max_new_tokens else "context"
        )
        self.result.finish = None if settings.max_new_tokens else "length"

    def draw(self, tree: Tree, logits: Tensor, rows: list[int]) -> Tensor:
        """The token after each of some candidate rows, from the tree's logits [wanted, V]."""
        places = [tree.wanted.index(row) for row in rows]
        chosen = logits[places[0] : places[-1] + 1]  # neighbours need no copy
        if len(chosen) > len(places):
            chosen = logits[torch.tensor(places).to(logits.device, non_blocking=True)]
        return self.sampler.choose(chosen, [tree.path(row) for row in rows])

    def draw_one(self, tree: Tree, logits: Tensor, row: int) -> int:
        return int(self.draw(tree, logits, [row]))

    def emit(self, token: int, guessed: bool) -> Token:
        if token == _NO_TOKEN:
            raise UserError(NOT_FINITE)
        self.text.append(token)
        self.result.ids.append(token)
        at_end = self.end_reason if len(self.text) == self.end else None
        finish = "eos" if token in self.eos else at_end
        piece = ""
        if self.stream:
            piece = self.stream.push(None if finish == "eos" else token, last=bool(finish))
            finish = "stop" if self.stream.stopped else finish
        self.result.text += piece
        self.result.finish = finish
        return Token(self.result.index, token, piece, guessed)

    def scored(self, token: Token, logits: Tensor) -> Token:
        """With its log-probabilities, from the logits [V] that it was drawn from."""
        logprobs = logits.float().log_softmax(0)
        values, ids = logprobs.topk(min(int(self.sampler.settings.logprobs or 0), len(logprobs)))
        own, *found = torch.cat([logprobs[token.id, None], values, ids]).tolist()  # one transfer
        pairs = zip(found[len(ids) :], found, strict=False)
        top = tuple((int(i), value) for i, value in pairs if value > -math.inf)
        self.result.logprobs.append(own)
        self.result.top_logprobs.append(top)
        return replace(token, logprob=own, top_logprobs=top)
