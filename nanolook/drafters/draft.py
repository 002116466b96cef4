"""The interface of a drafter: whatever proposes each step's tree of guesses."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy import ndarray

from nanolook.decoding.runner import Runner
from nanolook.decoding.sampler import Sampler
from nanolook.decoding.states import States
from nanolook.model import Llama
from nanolook.rows import Layer
from nanolook.tree import Tree as Tree


class Prediction(NamedTuple):
    """The model's likeliest tokens after one node, likeliest first."""

    tokens: list[int]
    probs: list[float]  # they are normalised to add up to 1


class Predictions(Mapping[int, Prediction]):
    """The prediction after each node whose logits were computed, and what else a step found."""

    def __init__(self, nodes: list[int], tokens: ndarray, probs: ndarray) -> None:
        self.nodes = nodes
        self.tokens = tokens  # [nodes and padding, K]
        self.probs = probs
        self.path: list[int] = []  # the accepted nodes, from the root; a token came after each
        self.states: States = {}  # [the tree's nodes, C] for each of the drafter's `state_layers`

    def __getitem__(self, node: int) -> Prediction:
        if node not in self.nodes:
            raise KeyError(node)
        row = self.nodes.index(node)
        return Prediction(self.tokens[row].tolist(), self.probs[row].tolist())

    def __iter__(self) -> Iterator[int]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)


class PromptPredictions(list[Prediction]):
    """The predictions after the tokens of a prompt that were read, and all its tokens' states."""

    states: States  # [the prompt's tokens, C] for each of the drafter's `state_layers`


class DecoderView(Protocol):
    """What a guesser may read of its decoder."""

    model: Llama
    runner: Runner


class RequestView(Protocol):
    """What a guesser may read of its request."""

    sampler: Sampler
    slot: int  # of the cache
    end: int  # the length at which its text must stop


class Guesser:
    """Guesses for one sequence. `text` is its prompt and output so far, and must not be changed."""

    details: Any = None  # `observe` may put a new object here, for the step's `StepRecord`

    def on_generation(self, decoder: DecoderView, generation: RequestView) -> None:
        """Called before `start`, for a guesser that needs the model or the sampler."""

    def start(self, text: list[int]) -> None:
        """Called before the first step, to make this sequence's own state."""

    def observe_prompt(self, text: list[int], predicted: PromptPredictions) -> None:
        """Called after `start`. The last prediction is of `text[-1]`, and the others precede it."""

    def propose(self, text: list[int], max_depth: int) -> Tree:
        return Tree(text[-1], max_depth)

    def observe(self, text: list[int], tree: Tree, predicted: Predictions) -> None:
        """Called after a step. `text` now ends with the tokens that the step emitted."""


class Drafter(Guesser):
    """A decoder has one drafter, and asks it for a guesser for each sequence.

    This one guesses nothing, which is plain decoding. A subclass can change the speed, and never
    the output.
    """

    name = "plain"
    max_rows = 1  # nodes in the largest tree, the current token included
    top_k = 0  # how many tokens each of `observe`'s predictions holds
    prompt_top_k = 0  # the same for `observe_prompt`; it costs the logits of the whole prompt
    state_layers: Sequence[Layer] = ()  # whose hidden states both get: layers' numbers, or "final"
    cyclic = False  # the decoder sets this if each level of candidates costs a pass
    trim = 0  # in this many last layers, nodes whose logits are not needed skip attention

    @property
    def needs_whole_prompt(self) -> bool:
        """If so, no prefix is reused, since only a token that is read gets a prediction."""
        return bool(self.prompt_top_k)

    def guesser(self) -> Guesser:
        """By default it is a copy of the drafter, so that one small class can be both.

        The copy shares the objects that `__init__` made, and what `start` makes is its own.
        """
        return copy.copy(self)

    def propose_batch(
        self, guessers: Sequence[Guesser], texts: Sequence[list[int]], max_depths: Sequence[int]
    ) -> list[Tree]:
        """A tree from each of the batch's guessers. Override it to size them together."""
        each = zip(guessers, texts, max_depths, strict=True)
        return [guesser.propose(text, max_depth) for guesser, text, max_depth in each]

    def timed(self, seconds: float, emitted: int) -> None:
        """How long the batch's last step took, drafting included, and how many tokens it gave."""

    def on_setup(self, seconds: float) -> None:
        """What recording a new shape of step has just cost. `timed` leaves that out."""
