"""The adaptive drafter, `--decode auto`.

It grows one tree, likeliest node first, from what has followed the same few tokens before. That
evidence comes from the text, and from the model's predictions at every node that was computed,
rejected ones included (evidence.py). The tree stops at the size that is expected to give the most
tokens a second (pacing.py).
"""

import time
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nanolook.decoding.sampler import Sampler
from nanolook.decoding.tuning import matmul_unit
from nanolook.drafters.draft import DecoderView, Drafter, Prediction, Predictions, RequestView
from nanolook.drafters.evidence import Evidence
from nanolook.drafters.pacing import FREE_NODES, SIZES, Pacer, Shape
from nanolook.errors import require
from nanolook.kernels.tables import CONTEXT, NODE, TEXT, Guesses, View, table_ops
from nanolook.tree import MAX_NODES, Tree

TOP_K = 8
LARGE = 32  # nodes; trees of this size repay the logits of a whole prompt
MAX_READ = 10_000  # tokens of a prompt, from its end; the tables hold no more
HORIZON = 4  # positions whose noise is asked for; deeper nodes gain next to nothing from it
MAX_TEMPERATURE = 2.0  # it scales the noise, so a larger one would spoil the weights that are kept
BEFORE_START = -1  # stands before a text's start


class Adaptive(Drafter):
    name = "auto"
    needs_whole_prompt = False  # predictions for its end alone are of use too

    def __init__(
        self, rows: int | None = None, keep: bool = True, evidence: Evidence | None = None
    ) -> None:
        """`rows` fixes the number of nodes. With `keep`, what is learned serves later prompts too.

        Given `evidence`, it starts from that, and adds to it even where drafting does not pay.
        """
        require(rows is None or 1 <= rows <= MAX_NODES, f"rows is {rows}; use 1 to {MAX_NODES:,}")
        self.fixed_nodes = rows
        self.keep = keep
        self.max_rows = rows or SIZES[-1]
        self.may_pause = not (rows or evidence)
        self.evidence = evidence or Evidence()
        self.pacer = Pacer()
        self.prompt_top_k = TOP_K if rows and rows >= LARGE else 0
        self.guessers: Sequence[Adaptive] = ()  # that drafted for the step under way
        self.proposing_s = 0.0
        # `on_generation` replaces these in each guesser.
        self.ops = table_ops(frozenset())
        self.sampler: Sampler | None = None
        self.vocabulary = np.iinfo(np.int32).max

    def on_generation(self, decoder: DecoderView, generation: RequestView) -> None:
        self.ops = table_ops(decoder.model.ops.fast)
        self.sampler = generation.sampler if generation.sampler.settings.temperature else None
        config = decoder.model.config
        self.vocabulary = config.vocab_size
        self.pacer.pass_fraction = sum(map(len, config.layout.spans)) / config.num_hidden_layers
        self.pacer.free_nodes = FREE_NODES[matmul_unit(decoder.model)]

    def on_setup(self, seconds: float) -> None:
        self.pacer.setup_s = seconds

    def start(self, text: list[int]) -> None:
        evidence = self.evidence
        if not self.keep:
            evidence.forget()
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
            tokens, probs = map(np.array, zip(*latest, strict=True))
            self.ops.record(self.view, NODE, _contexts(text, len(latest)), tokens, probs)

    def propose_batch(
        self, guessers: Sequence[Any], texts: Sequence[list[int]], max_depths: Sequence[int]
    ) -> list[Tree]:
        batch = len(guessers)
        if self.may_pause and self.pacer.should_pause(batch):
            self.top_k = 0
            for guesser in guessers:  # a step that failed may have left some
                guesser.guesses = None
            return [Tree(text[-1], depth) for text, depth in zip(texts, max_depths, strict=True)]
        for guesser in guessers:  # not timed, since plain decoding makes the same noise
            guesser._fetch_noise()
        started = time.perf_counter()
        self.guessers = guessers
        most = self.fixed_nodes or min(self.pacer.most_nodes(batch), self.max_rows)
        for guesser, text, depth in zip(guessers, texts, max_depths, strict=True):
            guesser.catch_up(text)
            guesser.guesses = guesser.grow(text, most, depth)
        grown = [guesser.guesses for guesser in guessers]
        nodes = self._choose_size(grown, most)
        self.top_k = TOP_K
        self.prompt_top_k = TOP_K if nodes >= LARGE else 0
        trees = [
            Tree.of(guesses.contexts[:nodes, -1].tolist(), guesses.parents[:nodes], depth)
            for guesses, depth in zip(grown, max_depths, strict=True)
        ]
        trees[0].padded = 1 if self.fixed_nodes or self.cyclic else nodes
        self.proposing_s = time.perf_counter() - started
        return trees

    def _fetch_noise(self) -> None:
        if sampler := self.sampler:
            noise = sampler.upcoming_noise(HORIZON)
            temperature = min(sampler.settings.temperature, MAX_TEMPERATURE)
            self.view = self.view._replace(noise=noise, temperature=temperature)

    def grow(self, text: list[int], nodes: int, max_depth: int) -> Guesses:
        return self.ops.grow(self.view, _last(text, CONTEXT), nodes, max_depth)

    def _choose_size(self, grown: list[Guesses], most: int) -> int:
        """Every tree of a batch gets the same size, because a smaller one would be padded."""
        calibration = self.pacer.calibration
        tokens = [0.0] * most  # that each node adds
        for each in grown:
            for node, depth in enumerate(each.depths):
                tokens[node] += each.chances[node] * calibration**depth
        expected = {}
        for nodes in [most] if self.fixed_nodes else SIZES[: bisect_right(SIZES, most)]:
            passes = 1
            if self.cyclic and nodes > 1:
                passes += max(1, *(max(each.depths[:nodes]) for each in grown))
            expected[Shape(len(grown), nodes, passes)] = sum(tokens[:nodes])
        return self.pacer.choose(expected).nodes

    def observe(self, text: list[int], tree: Tree, predicted: Predictions) -> None:
        guesses = self.guesses
        if guesses is None:  # drafting is paused
            return
        self.guesses = None
        started = time.perf_counter()
        new = text[self.read :]
        self.read = len(text)
        path = [0]
        for token in new[:-1]:
            path.append(tree.candidates[path[-1]][token])
        nodes = len(tree.candidates)
        tokens = predicted.tokens[:nodes]  # without the padding
        probs = predicted.probs[:nodes]
        self.ops.absorb(self.view, guesses.contexts[:nodes], tokens, probs, path, new)
        self.view.tables.clock += 1
        self.observing_s = time.perf_counter() - started

    def timed(self, seconds: float, emitted: int) -> None:
        drafting_s = self.proposing_s + sum(each.observing_s for each in self.guessers)
        self.pacer.record(seconds, drafting_s, emitted)
        self.guessers = ()
        self.proposing_s = 0.0


def _last(text: list[int], count: int) -> list[int]:
    return [BEFORE_START] * (count - len(text)) + text[-count:]


def _contexts(text: list[int], count: int) -> np.ndarray:
    """[count, CONTEXT]: what stands before each of the text's last tokens."""
    return sliding_window_view(np.array(_last(text, count + CONTEXT)[:-1], np.int32), CONTEXT)
