"""`--draft`: a smaller model's predictions, as one more source of evidence for `auto`.

The tables propose a tree, the small model predicts after all its rows in one call, and the tree is
grown again. So text that the tables foresee costs one call however long it is. Calls go on while
the tokens that they should add are worth their time.
"""

import time
import weakref
from typing import Any

import numpy as np
import torch

from nanolook.decoding.decode import Decoder, Runner, walk
from nanolook.decoding.generation import Generation
from nanolook.drafters.adaptive import TOP_K, Adaptive
from nanolook.drafters.draft import Tree
from nanolook.drafters.evidence import Evidence
from nanolook.drafters.pacing import SIZES
from nanolook.errors import naming
from nanolook.kernels.tables import DRAFT, Guesses
from nanolook.model import Llama

MIN_ROWS = 3  # of a call; fewer cost no less
MAX_BEHIND = 11  # tokens that a call catches up on; more enter as a prompt does
NOISY_TOP_K = 32  # tokens that the sampler's noise may raise to the top
FIRST_YIELD = 0.5
OPTIMISM = 0.01  # a step; a model that is never called would never be found to have become useful


class _Follower:
    """The small model's cache, which follows one text at a time."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.vocabulary = runner.model.config.vocab_size
        self.cached: list[int] = []
        self.staged: Tree | None = None
        self.user: Any = lambda: None  # a weak reference to its guesser

    def _known(self, tokens: list[int]) -> list[int]:
        """The large model may have more padding ids."""
        return [min(token, self.vocabulary - 1) for token in tokens]

    def start(self, text: list[int], end: int) -> None:
        """Keeps what it has of this text's start, as in a chat."""
        self.staged = None
        self.runner.reserve(1, end, len(text), keep=True)
        pairs = enumerate(zip(self.cached, self._known(text[:-1]), strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(self.cached), len(text) - 1))
        del self.cached[self.runner.cache.rewind(0, shared) :]
        self._feed(self._known(text[len(self.cached) : -1]))

    def _feed(self, tokens: list[int]) -> None:
        if tokens:
            self.runner.prefill(0, tokens)
            self.cached += tokens

    def catch_up(self, text: list[int]) -> list[int]:
        """Keeps the staged rows that came true. Returns what the cache still lacks of the text."""
        behind = self._known(text[len(self.cached) :])
        if (tree := self.staged) and len(behind) > 1:
            following = [*behind[1:-1], -1]  # the current token is always run again
            rows, _ = walk(tree, lambda row: following[tree.depths[row]])
            self.runner.cache.commit([rows])
            self.cached += behind[: len(rows)]
            behind = behind[len(rows) :]
        self.staged = None
        if len(behind) > MAX_BEHIND:
            self._feed(behind[:-1])
            behind = behind[-1:]
        return behind

    def predict(self, text: list[int], guesses: Guesses, rows: int) -> torch.Tensor:
        """Logits [some, V] after as many of the first guesses as fit in a call of `rows`."""
        behind = self.catch_up(text)
        lag = len(behind) - 1
        rows = max(rows, min(size for size in SIZES if size > lag))
        tokens = self._known(guesses.contexts[1 : rows - lag, -1].tolist())
        parents = [*range(-1, lag), *(lag + parent for parent in guesses.parents[1 : rows - lag])]
        self.staged = tree = Tree.of(behind + tokens, parents)
        tree.padded = rows
        return self.runner.step([tree])[0][0, lag : len(parents)]


class _Worth:
    """What a call of the small model costs, and the share of its doubt that it turns to tokens."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.gained = FIRST_YIELD
        self.doubted = 1.0

    def record(self, seconds: float, doubt: float, gain: float) -> None:
        self.seconds = min(seconds, 1.1 * self.seconds or seconds)  # a slow call is likely chance
        self.gained += (gain - self.gained) / 30
        self.doubted += (doubt - self.doubted) / 30

    def pays(self, doubt: float, rate: float) -> bool:
        return doubt * self.gained / self.doubted > rate * self.seconds

    def age(self) -> None:
        self.seconds *= 1 - OPTIMISM
        self.gained += OPTIMISM * max(FIRST_YIELD * self.doubted - self.gained, 0.0)


class DraftModel(Adaptive):
    name = "auto, draft model"

    def __init__(
        self,
        model: Llama,
        rows: int | None = None,
        keep: bool = True,
        evidence: Evidence | None = None,
    ) -> None:
        """`model` must have the tokenizer of the one that it drafts for."""
        super().__init__(rows, keep, evidence)
        self.model = model
        self.followers: list[_Follower] = []
        self.worth = _Worth()

    def on_generation(self, decoder: Decoder, generation: Generation) -> None:
        super().on_generation(decoder, generation)
        self.end = generation.end
        streaming = decoder.runner.streaming
        idle = [f for f in self.followers if not f.user() and f.runner.streaming == streaming]
        if not idle:
            with naming("the draft model"):
                runner = Runner(self.model, max(self.max_rows, SIZES[-1]), streaming)
            runner.spare_share /= decoder.batch_size  # each sequence has a cache of its own
            if self.followers:
                runner.replays = self.followers[0].runner.replays
            idle = [_Follower(runner)]
            self.followers += idle
        self.follower = idle[0]
        self.follower.user = weakref.ref(self)

    def start(self, text: list[int]) -> None:
        super().start(text)
        with naming("the draft model"):
            self.follower.start(text, self.end)

    def grow(self, text: list[int], rows: int, max_depth: int) -> Guesses:
        guesses = super().grow(text, rows, max_depth)
        usual = self.rows or self.pacer.usual_rows(MIN_ROWS)  # of the tree that will be verified
        runner = self.follower.runner
        self.worth.age()
        asked: set[bytes] = set()
        for _ in range(min(usual - 1, max_depth)):
            doubt = _doubt(guesses, usual, max_depth, asked)
            if not self.worth.pays(doubt, self.pacer.rate):
                break
            started = time.perf_counter() - runner.setup_s
            logits = self.follower.predict(text, guesses, usual)
            contexts = guesses.contexts[: len(logits)]
            self.ops.record(self.view, DRAFT, contexts, *self._likeliest(logits, guesses.depths))
            asked.update(map(np.ndarray.tobytes, contexts))
            before = sum(guesses.chances[:usual])
            guesses = self.ops.grow(self.view, contexts[0].tolist(), rows, max_depth)
            seconds = time.perf_counter() - runner.setup_s - started
            self.worth.record(seconds, doubt, abs(sum(guesses.chances[:usual]) - before))
        return guesses

    def _likeliest(self, logits: torch.Tensor, depths: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and shares [rows, K], as they stand once the sampler has added its noise."""
        view = self.view
        found = self.model.ops.likeliest(logits, NOISY_TOP_K if view.noise else TOP_K)
        tokens, shares = (each.cpu().numpy() for each in found)
        for row, depth in enumerate(depths[: len(tokens)]):
            if depth < len(view.noise):
                noise = view.noise[depth].take(tokens[row], mode="clip")
                shares[row] *= np.exp(np.minimum(view.temperature, 1.0) * noise)
                shares[row] /= shares[row].sum()
        return tokens, shares


def _doubt(guesses: Guesses, rows: int, max_depth: int, asked: set[bytes]) -> float:
    """The chance of reaching a row that the small model has not seen, but not its best child."""
    best: dict[int, float] = {}
    for parent, chance in zip(guesses.parents[:rows], guesses.chances, strict=False):
        best.setdefault(parent, chance)
    return sum(
        chance - best.get(row, 0.0)
        for row, chance in enumerate(guesses.chances[: rows - 1])  # the last has no room for one
        if guesses.depths[row] < max_depth and guesses.contexts[row].tobytes() not in asked
    )
