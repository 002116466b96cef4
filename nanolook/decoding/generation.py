"""What a request asks for, and what it gets back."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanolook.config import at_least
from nanolook.errors import UserError, require
from nanolook.tree import Tree

NOT_FINITE = (
    "the model's output is not finite; a weight is NaN or infinite, or float16 has overflowed, "
    "so try --dtype float32 or another checkpoint"
)


@dataclass(frozen=True)
class Sampling:
    """Each setting that transformers has too means what it means there."""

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
    alone: bool = False  # decode the text apart from the prompt, so that it gets no leading space
    sample: int = 0  # another number gives another sample from the same seed

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "seed", "sample"):
            object.__setattr__(self, name, _whole_number(name, getattr(self, name)))
        at_least(0, self, "max_new_tokens temperature top_k logprobs")
        require(0 <= self.min_p <= 1, f"min_p is {self.min_p}; use a probability from 0 to 1")
        require(0 <= self.top_p <= 1, f"top_p is {self.top_p}; use a probability from 0 to 1")
        penalty = self.repetition_penalty
        require(0 < penalty < math.inf, f"repetition_penalty is {penalty}; use a positive number")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        object.__setattr__(self, "stop", tuple(stop))
        require(all(self.stop), "a stop string is empty; give it some text")
        if self.eos is not None:
            is_many = isinstance(self.eos, Iterable) and getattr(self.eos, "ndim", 1) > 0
            eos: Any = self.eos if is_many else [self.eos]
            object.__setattr__(self, "eos", tuple(_whole_number("eos", each) for each in eos))


def _whole_number(name: str, value: Any) -> int:
    """numpy's and PyTorch's integers become Python's, so that equal seeds give equal texts."""
    try:
        return operator.index(value)
    except TypeError:
        raise UserError(f"{name} is {value!r}; use a whole number") from None


@dataclass(frozen=True)
class Token:
    index: int  # of its request
    id: int
    text: str  # the text that became certain with it, which is "" in the middle of a character
    guessed: bool  # it was an accepted guess
    # These need Sampling.logprobs. They are the model's own, before any penalty or temperature.
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # id and log-probability, likeliest first


@dataclass
class Completion:
    index: int  # of its request
    ids: list[int] = field(default_factory=list)  # the new tokens, a final EOS included
    text: str = ""
    cached_tokens: int = 0  # of the prompt, whose K/V came from an earlier request
    steps: int = 0  # model calls after the prefill
    passes: int = 0  # over cyclic spans, in those calls
    prefill_s: float = 0.0  # prompts that were read together divide it by the tokens read
    decode_s: float = 0.0  # of the steps that it took part in
    finish: str | None = None  # eos, stop, length, context or error
    logprobs: list[float] = field(default_factory=list)  # each of its tokens' fields of that name
    top_logprobs: list[tuple[tuple[int, float], ...]] = field(default_factory=list)
    error: BaseException | None = None  # what ended it, if `finish` is "error"


Event = Token | Completion


@dataclass(frozen=True)
class StepRecord:
    """What one decode step did for one request."""

    index: int  # of its request
    number: int  # among that request's steps, from 1
    tree: Tree
    path: list[int]  # the accepted nodes, from the root; it is empty if the logits were not finite
    emitted: list[int]  # the token after each of them
    details: Any  # the guesser's own
    sequence: list[int] = field(repr=False)  # the request's tokens, which later steps add to
    length: int  # of that list, before the step

    @property
    def ids(self) -> list[int]:
        """The prompt and the output before the step. The last of them is the tree's root."""
        return self.sequence[: self.length]
