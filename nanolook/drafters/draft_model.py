"""`--draft`: a smaller model's predictions, as one more source of evidence for `auto`.

The tables propose a tree, the small model predicts after all its nodes in one call, and the tree is
grown again. So text that the tables foresee costs one call, however long it is. Calls go on for as
long as the tokens that they are expected to add are worth their time.
"""

import time
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch

from nanolook.decoding.prefixes import Prefixes
from nanolook.decoding.runner import Runner
from nanolook.drafters.adaptive import TOP_K, Adaptive
from nanolook.drafters.draft import DecoderView, RequestView
from nanolook.drafters.evidence import Evidence
from nanolook.drafters.pacing import SIZES
from nanolook.errors import naming
from nanolook.kernels.tables import DRAFT, Guesses
from nanolook.model import Llama
from nanolook.tree import Tree

MIN_NODES = 3  # in a call; fewer cost no less
MAX_BEHIND = 11  # tokens that a call catches up on; more are read as a prompt is
NOISY_TOP_K = 32  # tokens that the sampler's noise may raise to the top
FIRST_YIELD = 0.5
OPTIMISM = 0.01  # a step; a model that is never called would never be found to have become useful


class _Follower:
    """One slot of the small model's cache, which follows one sequence's text."""

    def __init__(self, prefixes: Prefixes, slot: int) -> None:
        self.prefixes = prefixes
        self.runner = prefixes.runner
        self.slot = slot
        self.staged: Tree | None = None
        self.reading_s = 0.0

    @property
    def once_s(self) -> float:
        """The time so far that no usual step takes: recording, and catching up after a pause."""
        return self.runner.executor.setup_s + self.reading_s

    def _known(self, tokens: list[int]) -> list[int]:
        """The large model may have more padding ids."""
        last = self.runner.model.config.vocab_size - 1
        return [min(token, last) for token in tokens]

    def start(self, text: list[int]) -> None:
        known = self._known(text)
        cached = self.prefixes.start({self.slot: known})[self.slot]
        self._feed(known[cached:-1])
        self.prefixes.remember(self.slot)

    def _feed(self, tokens: list[int]) -> None:
        started = time.perf_counter() - self.once_s
        list(self.runner.feed({self.slot: tokens}))
        self.reading_s += time.perf_counter() - self.once_s - started

    def catch_up(self, text: list[int]) -> list[int]:
        """Commits the staged nodes that came true. Returns the tokens that are still not cached."""
        behind = self._known(text[self.runner.cache.length(self.slot) :])
        if (tree := self.staged) and len(behind) > 1:
            following = [*behind[1:-1], -1]  # the current token is always run again
            path, _ = tree.walk(lambda node: following[tree.depths[node]])
            self.runner.cache.commit([self.slot], [tree], [path])
            behind = behind[len(path) :]
        self.staged = None
        if len(behind) > MAX_BEHIND:
            self._feed(behind[:-1])
            behind = behind[-1:]
        return behind

    def predict(self, text: list[int], guesses: Guesses, nodes: int) -> torch.Tensor:
        """Logits [some, V] after as many of the first guesses as fit in a call of `nodes`."""
        behind = self.catch_up(text)
        lag = len(behind) - 1
        nodes = max(nodes, min(size for size in SIZES if size > lag))
        tokens = self._known(guesses.contexts[1 : nodes - lag, -1].tolist())
        parents = [*range(-1, lag), *(lag + parent for parent in guesses.parents[1 : nodes - lag])]
        tree = Tree.of(behind + tokens, parents)
        tree.padded = nodes
        logits = self.runner.run([self.slot], [tree]).logits
        self.staged = tree
        return logits[0, lag : len(parents)]


class _Worth:
    """What a call of the small model costs, and the tokens that it gains per unit of `_doubt`."""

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
    guessers: Sequence["DraftModel"]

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
        self.caches = WeakKeyDictionary[Runner, Prefixes]()  # one beside each decoder's
        self.worth = _Worth()
        self.once_s = 0.0  # in the step under way

    def on_generation(self, decoder: DecoderView, generation: RequestView) -> None:
        """A sequence has the same slot in the small model's cache as in the large one's."""
        super().on_generation(decoder, generation)
        large = decoder.runner
        with naming("the draft model"):
            if large not in self.caches:
                max_nodes = max(self.max_rows, SIZES[-1])
                self.caches[large] = Prefixes(Runner(self.model, max_nodes, large.streaming))
            runner = self.caches[large].runner
            slots = large.cache.shape.slots
            length = max(generation.end, runner.cache.shape.max_length)
            runner.reserve(slots, length, keep=range(slots))
        self.follower = _Follower(self.caches[large], generation.slot)

    def start(self, text: list[int]) -> None:
        super().start(text)
        self.follower.start(text)

    def grow(self, text: list[int], nodes: int, max_depth: int) -> Guesses:
        guesses = super().grow(text, nodes, max_depth)
        usual = self.fixed_nodes or self.pacer.usual_nodes(MIN_NODES)  # in the verified tree
        follower = self.follower
        self.once_s = 0.0
        self.worth.age()
        asked: set[bytes] = set()
        for _ in range(min(usual - 1, max_depth)):
            doubt = _doubt(guesses, usual, max_depth, asked)
            if not self.worth.pays(doubt, self.pacer.rate):
                break
            started = time.perf_counter()
            once_before = follower.once_s
            logits = follower.predict(text, guesses, usual)
            once_s = follower.once_s - once_before
            self.once_s += once_s
            contexts = guesses.contexts[: len(logits)]
            self.ops.record(self.view, DRAFT, contexts, *self._top_k(logits, guesses.depths))
            asked.update(map(np.ndarray.tobytes, contexts))
            before = sum(guesses.chances[:usual])
            guesses = self.ops.grow(self.view, contexts[0].tolist(), nodes, max_depth)
            seconds = time.perf_counter() - started - once_s
            self.worth.record(seconds, doubt, abs(sum(guesses.chances[:usual]) - before))
        return guesses

    def timed(self, seconds: float, emitted: int) -> None:
        """One slow start must not pause drafting, since every pause would end in another."""
        once_s = sum(each.once_s for each in self.guessers)
        self.proposing_s -= once_s
        super().timed(seconds - once_s, emitted)

    def _top_k(self, logits: torch.Tensor, depths: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and probs [nodes, K], as they stand once the sampler has added its noise."""
        view = self.view
        found = self.model.ops.top_k(logits, NOISY_TOP_K if view.noise else TOP_K)
        tokens, probs = (each.cpu().numpy() for each in found)
        for node, depth in enumerate(depths[: len(tokens)]):
            if depth < len(view.noise):
                noise = view.noise[depth].take(tokens[node], mode="clip")
                probs[node] *= np.exp(np.minimum(view.temperature, 1.0) * noise)
                probs[node] /= probs[node].sum()
        return tokens, probs


def _doubt(guesses: Guesses, nodes: int, max_depth: int, asked: set[bytes]) -> float:
    """The chance of reaching a node that the small model has not seen, but not its best child."""
    best: dict[int, float] = {}
    for parent, chance in zip(guesses.parents[:nodes], guesses.chances, strict=False):
        best.setdefault(parent, chance)
    return sum(
        chance - best.get(node, 0.0)
        for node, chance in enumerate(guesses.chances[: nodes - 1])  # the last has no room for one
        if guesses.depths[node] < max_depth and guesses.contexts[node].tobytes() not in asked
    )
