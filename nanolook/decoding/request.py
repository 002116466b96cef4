"""One prompt on its way through the decoder: its text so far, its sampler, and when it ends."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from nanolook.decoding.generation import Completion, Event, Sampling, Token
from nanolook.decoding.sampler import NO_TOKEN, Sampler, argmax, argmax_on_cpu
from nanolook.drafters.draft import Guesser
from nanolook.errors import require
from nanolook.text.stream import TextStream
from nanolook.text.tokenizer import Tokenizer
from nanolook.tree import Tree


class Request:
    # The scheduler sets these.
    arrival: int
    slot: int
    # The decoder sets these after the prefill.
    guesser: Guesser
    cached: list[int]  # the cache's own list of the slot's tokens

    def __init__(
        self,
        index: int,
        prompt: list[int],
        sampling: Sampling,
        tokenizer: Tokenizer | None,
        context: int | None,
        events: list[Event],
    ) -> None:
        """`context` limits the text's length. The tokens and the completion go to `events`."""
        require(tokenizer or not sampling.stop, "stop strings need a tokenizer")
        self.index = index
        self.sampling = sampling
        self.events = events
        self.tokenizer = tokenizer
        self.text = prompt  # the new tokens are appended to it
        self.result = Completion(index)
        self.end = len(prompt) + sampling.max_new_tokens  # the length at which it must stop
        self.end_reason = "length"
        if context is not None and self.end > context:
            self.end = context
            self.end_reason = "context"

    def start(self) -> None:
        """Makes what only a running request needs."""
        self.sampler = Sampler(self.sampling, self.text)
        before = [] if self.sampling.alone else self.text
        self.stream = self.tokenizer and TextStream(self.tokenizer, before, self.sampling.stop)

    @property
    def finished(self) -> bool:
        return self.result.finish is not None

    @property
    def max_depth(self) -> int:
        """Deeper nodes of a tree could emit no token before the end."""
        return self.end - len(self.text) - 1

    def fail(self, error: BaseException) -> None:
        self.result.finish = "error"
        self.result.error = error

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """An exception inside this block ends this request, and no other."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def scores(self, tree: Tree, logits: Tensor, nodes: list[int]) -> Tensor:
        """The sampler's scores [nodes, V] after some nodes, from the tree's logits [wanted, V]."""
        rows = [tree.wanted.index(node) for node in nodes]
        chosen = logits[rows[0] : rows[-1] + 1]  # consecutive rows need no copy
        if len(chosen) > len(rows):
            chosen = logits[torch.tensor(rows).to(logits.device, non_blocking=True)]
        return self.sampler.scores(chosen, [tree.path(node) for node in nodes])

    def accept(self, tree: Tree, logits: Tensor, token_after: Callable[[int], int]) -> list[int]:
        """Emits the guesses that were right, and one more token. Returns the nodes to commit.

        If logits on the way are not finite, it emits nothing.
        """
        path, tokens = tree.walk(token_after)
        if tokens[-1] == NO_TOKEN:
            return []
        for count, (node, token) in enumerate(zip(path, tokens, strict=True), 1):
            self._emit(token, logits, tree.wanted.index(node), guessed=count < len(path))
            if self.finished:
                return path[:count]
        return path

    def _emit(self, token: int, logits: Tensor, row: int, guessed: bool) -> None:
        self.text.append(token)
        finish = self.end_reason if len(self.text) == self.end else None
        if token in (self.sampling.eos or ()):
            finish = "eos"
        piece = ""
        if self.stream:
            piece = self.stream.push(None if finish == "eos" else token, last=bool(finish))
            finish = "stop" if self.stream.stopped else finish
        logprob = None
        top: tuple[tuple[int, float], ...] = ()
        if self.sampling.logprobs is not None:
            logprob, top = _logprobs(logits[row], token, self.sampling.logprobs)
            self.result.logprobs.append(logprob)
            self.result.top_logprobs.append(top)
        self.result.ids.append(token)
        self.result.text += piece
        self.result.finish = finish
        self.events.append(Token(self.index, token, piece, guessed, logprob, top))


def _logprobs(logits: Tensor, token: int, k: int) -> tuple[float, tuple[tuple[int, float], ...]]:
    """From logits [V]: the token's log-probability, and the k likeliest tokens with theirs."""
    logprobs = logits.float().log_softmax(0)
    values, ids = logprobs.topk(min(int(k), len(logprobs)))
    own, *found = torch.cat([logprobs[token, None], values, ids]).tolist()  # in one transfer
    pairs = zip(found[len(ids) :], found, strict=False)
    return own, tuple((int(i), value) for i, value in pairs if value > -math.inf)


def token_choosers(
    requests: Sequence[Request], trees: Sequence[Tree], logits: Sequence[Tensor], all_at_once: bool
) -> list[Callable[[int], int]]:
    """For each request, a function from a candidate node to the token that is sampled after it.

    A CPU samples only at the nodes that the walk reaches. A GPU samples `all_at_once` at every
    candidate of the batch, so that a step needs only one sync. Both give the same tokens.
    """
    batch = list(zip(requests, trees, logits, strict=True))
    if not all_at_once:
        return [_sample_on_demand(*each) for each in batch]
    scores = [request.scores(tree, own, list(tree.candidates)) for request, tree, own in batch]
    tokens = iter(argmax(torch.cat(scores)))
    sampled = [{node: next(tokens) for node in tree.candidates} for tree in trees]
    return [each.__getitem__ for each in sampled]


def _sample_on_demand(request: Request, tree: Tree, logits: Tensor) -> Callable[[int], int]:
    return lambda node: argmax_on_cpu(request.scores(tree, logits, [node]))
