"""The adaptive drafter, `--decode auto`.

It grows one tree, likeliest row first, from what followed the same few tokens before: in this
text, and in the model's predictions at any row computed so far, rejected ones too (evidence.py).
The tree stops at the size with the most expected tokens a second (pacing.py).
"""

import time
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nanolook.drafters.draft import MAX_ROWS, Drafter, Prediction, Predictions, Tree
from nanolook.drafters.evidence import Evidence
from nanolook.drafters.pacing import FREE_ROWS, SIZES, Pacer, Shape
from nanolook.errors import require
from nanolook.kernels.ops import Ops
from nanolook.kernels.runtime.packed import product_unit
from nanolook.kernels.tables import CONTEXT, ROW, TEXT, Guesses, View

if TYPE_CHECKING:
    from nanolook.decoding.decode import Decoder
    from nanolook.decoding.generation import Generation, Sampler

TOP_K = 8
LARGE = 32  # rows; trees of this size repay the logits of a whole prompt
MAX_READ = 10_000  # tokens of a prompt, from its end; the tables hold no more
HORIZON = 4  # positions whose noise is asked for; deeper rows gain next to nothing from it
MAX_TEMPERATURE = 2.0  # it scales the noise, so a larger one would spoil the weights that are kept
NO_TOKEN = -1  # stands before a text's start


class Adaptive(Drafter):
    name = "auto"

    def __init__(
        self, rows: int | None = None, keep: bool = True, evidence: Evidence | None = None
    ) -> None:
        """`rows` fixes the tree's size. With `keep`, what is learned serves later prompts too.
        Given `evidence`, it starts from that, and adds to it even where drafting does not pay.
        """
        require(rows is None or 1 <= rows <= MAX_ROWS, f"rows is {rows}; use 1 to {MAX_ROWS:,}")
        self.rows = rows
        self.keep = keep
        self.max_rows = rows or SIZES[-1]
        self.may_rest = not (rows or evidence)
        self.evidence = evidence or Evidence()
        self.pacer = Pacer()
        self.prompt_top_k = TOP_K if rows and rows >= LARGE else 0
        self.guessers: Sequence[Adaptive] = ()  # that drafted for the step under way
        self.proposing_s = 0.0
        # A guesser's, which a decoder replaces.
        self.ops = Ops()
        self.sampler: Sampler | None = None
        self.vocabulary = np.iinfo(np.int32).max

    def forget(self) -> None:
        self.evidence.forget()

    def on_generation(self, decoder: "Decoder", generation: "Generation") -> None:
        self.ops = decoder.model.ops
        self.sampler = generation.sampler if generation.sampler.settings.temperature else None
        config = decoder.model.config
        self.vocabulary = config.vocab_size
        self.pacer.pass_share = sum(map(len, config.layout.spans)) / config.num_hidden_layers
        self.pacer.free_rows = FREE_ROWS[product_unit(next(decoder.model.parameters()))]

    def on_setup(self, seconds: float) -> None:
        self.pacer.setup_s = seconds

    def start(self, text: list[int]) -> None:
        evidence = self.evidence
        if not self.keep:
            self.forget()
        evidence.sequences += 1
        self.view = View(evidence.tables, evidence.sequences, evidence.weights, self.vocabulary)
        self.read = 1  # the tables hold the tokens before this
        self.guesses: Guesses | None = None
        self.observing_s = 0.0
        self.catch_up(text)

    def catch_up(self, text: list[int]) -> None:
        if count := min(len(text) - self.read, MAX_READ):
            tokens = np.array(text[-count:])[:, None]
            self.ops.record(self.view, TEXT, _contexts(text, count), tokens, np.ones(tokens.shape))
        self.read = len(text)

    def observe_prompt(self, text: list[int], predicted: list[Prediction]) -> None:
        if latest := predicted[-MAX_READ:]:
            tokens, shares = map(np.array, zip(*latest, strict=True))
            self.ops.record(self.view, ROW, _contexts(text, len(latest)), tokens, shares)

    def propose_batch(
        self, drafters: Sequence[Any], texts: Sequence[list[int]], max_depths: Sequence[int]
    ) -> list[Tree]:
        batch = len(drafters)
        if self.may_rest and self.pacer.should_rest(batch):
            self.top_k = 0
            return [Tree(text[-1], depth) for text, depth in zip(texts, max_depths, strict=True)]
        for guesser in drafters:  # no cost of drafting: plain decoding makes the same noise
            guesser._fetch_noise()
        started = time.perf_counter()
        self.guessers = drafters
        most = self.rows or min(self.pacer.most_rows(batch), self.max_rows)
        for guesser, text, depth in zip(drafters, texts, max_depths, strict=True):
            guesser.catch_up(text)
            guesser.guesses = guesser.grow(text, most, depth)
        grown = [guesser.guesses for guesser in drafters]
        rows = self._choose_rows(grown, most)
        self.top_k = TOP_K
        self.prompt_top_k = TOP_K if rows >= LARGE else 0
        trees = [
            Tree.of(guesses.contexts[:rows, -1].tolist(), guesses.parents[:rows], depth)
            for guesses, depth in zip(grown, max_depths, strict=True)
        ]
        trees[0].padded = 1 if self.rows or self.cyclic else rows
        self.proposing_s = time.perf_counter() - started
        return trees

    def _fetch_noise(self) -> None:
        if sampler := self.sampler:
            noise = sampler.upcoming_noise(HORIZON)
            temperature = min(sampler.settings.temperature, MAX_TEMPERATURE)
            self.view = self.view._replace(noise=noise, temperature=temperature)

    def grow(self, text: list[int], rows: int, max_depth: int) -> Guesses:
        return self.ops.grow(self.view, _last(text, CONTEXT), rows, max_depth)

    def _choose_rows(self, grown: list[Guesses], most: int) -> int:
        """Every tree of a batch gets the same size, because a smaller one would be padded."""
        trust = self.pacer.trust
        tokens = [0.0] * most  # that each row adds
        for each in grown:
            for row, depth in enumerate(each.depths):
                tokens[row] += each.chances[row] * trust**depth
        promises = {}
        for rows in [most] if self.rows else SIZES[: bisect_right(SIZES, most)]:
            passes = 1
            if self.cyclic and rows > 1:
                passes += max(1, *(max(each.depths[:rows]) for each in grown))
            promises[Shape(len(grown), rows, passes)] = sum(tokens[:rows])
        return self.pacer.choose(promises).rows

    def observe(self, text: list[int], tree: Tree, predicted: Mapping[int, Prediction]) -> None:
        guesses, self.guesses = self.guesses, None
        if guesses is None:  # a resting step
            return
        started = time.perf_counter()
        new = text[self.read :]
        self.read = len(text)
        path = [0]
        for token in new[:-1]:
            path.append(tree.candidates[path[-1]][token])
        rows = len(tree.candidates)
        tokens, shares = Predictions.arrays(predicted)  # [rows and padding, K]
        self.ops.absorb(self.view, guesses.contexts[:rows], tokens[:rows], shares[:rows], path, new)
        self.view.tables.clock += 1
        self.observing_s = time.perf_counter() - started

    def timed(self, seconds: float, emitted: int) -> None:
        drafting_s = self.proposing_s + sum(each.observing_s for each in self.guessers)
        self.pacer.record(seconds, drafting_s, emitted)
        self.guessers = ()
        self.proposing_s = 0.0


def _last(text: list[int], count: int) -> list[int]:
    return [NO_TOKEN] * (count - len(text)) + text[-count:]


def _contexts(text: list[int], count: int) -> np.ndarray:
    """[count, CONTEXT]: what stands before each of the text's last tokens."""
    return sliding_window_view(np.array(_last(text, count + CONTEXT)[:-1], np.int32), CONTEXT)
