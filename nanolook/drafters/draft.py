"""A step is a tree of tokens hung on the cached prefix, and a drafter is whatever grows it."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from nanolook.decoding.decode import Decoder
    from nanolook.decoding.generation import Generation

MAX_ROWS = 1024


class Prediction(NamedTuple):
    """What the model expects after one row, likeliest first."""

    tokens: list[int]
    shares: list[float]  # of the probability that these few tokens have between them


class Predictions(dict[int, Prediction]):
    """Each wanted row's, beside the arrays [wanted and padding, K] that they came from."""

    tokens: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, rows: list[int], tokens: np.ndarray, shares: np.ndarray) -> "Predictions":
        each = map(Prediction._make, zip(tokens.tolist(), shares.tolist(), strict=True))
        predictions = cls(zip(rows, each, strict=False))
        predictions.tokens = tokens
        predictions.shares = shares
        return predictions

    @staticmethod
    def arrays(predicted: Mapping[int, Prediction]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and shares of these, or of a plain dictionary."""
        if isinstance(predicted, Predictions):
            return predicted.tokens, predicted.shares
        tokens, shares = zip(*(predicted[row] for row in sorted(predicted)), strict=True)
        return np.array(tokens), np.array(shares)


class Tree:
    """Row 0 is the current token. A row stands at the prefix's length plus its depth, and sees
    the prefix and its ancestors. Parents come before their children.
    """

    padded = 1  # its step has at least this many rows, since each new shape of step costs time

    def __init__(self, token: int, max_depth: int = MAX_ROWS) -> None:
        self.max_depth = max_depth
        self.tokens = [token]
        self.parents = [-1]
        self.depths = [0]
        self.wanted = [0]  # the rows whose logits are computed
        self.candidates: dict[int, dict[int, int]] = {0: {}}  # may be accepted: row -> token -> row

    @classmethod
    def chain(cls, tokens: Sequence[int], wanted: int) -> "Tree":
        """A piece of a prompt, with the logits of its last `wanted` rows."""
        tree = cls(tokens[0], max_depth=len(tokens))
        for parent, token in enumerate(tokens[1:]):
            tree.scratch(parent, token)
        tree.wanted = list(range(len(tokens) - wanted, len(tokens)))
        return tree

    @classmethod
    def of(cls, tokens: list[int], parents: list[int], max_depth: int = MAX_ROWS) -> "Tree":
        """One whose rows are all candidates. Siblings must differ, and none may be too deep."""
        tree = cls(tokens[0], max_depth)
        tree.tokens = list(tokens)
        tree.parents = list(parents)
        tree.wanted = list(range(len(tokens)))
        for row, parent in enumerate(parents[1:], 1):
            tree.depths.append(tree.depths[parent] + 1)
            tree.candidates[parent][tokens[row]] = row
            tree.candidates[row] = {}
        return tree

    def __len__(self) -> int:
        return len(self.tokens)

    def scratch(self, parent: int | None, token: int, wanted: bool = False) -> int | None:
        """Adds a row that is computed but never accepted. None if it would be too deep."""
        if parent is None or self.depths[parent] >= self.max_depth:
            return None
        if wanted:
            self.wanted.append(len(self))
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        return len(self) - 1

    def guess(self, tokens: Sequence[int], parent: int = 0) -> int | None:
        """Adds a chain of candidates, merged with any that start alike. Returns its last row."""
        for token in tokens:
            children = self.candidates[parent]
            if token not in children:
                row = self.scratch(parent, token, wanted=True)
                if row is None:
                    return None
                children[token] = row
                self.candidates[row] = {}
            parent = children[token]
        return parent

    def path(self, row: int) -> list[int]:
        """The tokens after the current one, down to `row`."""
        tokens = []
        while row:
            tokens.append(self.tokens[row])
            row = self.parents[row]
        return tokens[::-1]

    @property
    def passes(self) -> int:
        """Over a cyclic span, a row at depth d is exact only after d + 1 passes."""
        return 1 + max(self.depths[row] for row in self.candidates)

    def intervals(self) -> tuple[list[int], list[int]]:
        """When a depth-first walk enters each row, and when it has left the rows below it."""
        sizes = [1] * len(self)
        for row in range(len(self) - 1, 0, -1):
            sizes[self.parents[row]] += sizes[row]
        enter = [0] * len(self)
        free = [1] * len(self)  # where each row's next child enters
        for row, parent in enumerate(self.parents[1:], 1):
            enter[row] = free[parent]
            free[row] = enter[row] + 1
            free[parent] = enter[row] + sizes[row]
        return enter, [start + size for start, size in zip(enter, sizes, strict=True)]

    def picture(self) -> str:
        """The rows, and the mask among them. Every row sees the prefix too."""
        enter, leave = self.intervals()
        lines = ["row parent depth  token  kind       logits  sees"]
        for row, token in enumerate(self.tokens):
            kind = "current" if not row else "candidate" if row in self.candidates else "window"
            sees = "".join(".#"[enter[j] <= enter[row] < leave[j]] for j in range(len(self)))
            lines.append(
                f"{row:3} {self.parents[row] if row else '-':>6} {self.depths[row]:5} {token:6}  "
                f"{kind:10} {'y' if row in self.wanted else '.':7} {sees}"
            )
        return "\n".join(lines)


class Guesser:
    """Guesses for one sequence. `text` is its prompt and output so far, and must not be changed."""

    def on_generation(self, decoder: "Decoder", generation: "Generation") -> None:
        """Before `start`, for a guesser that needs the model, the sampler or the last length."""

    def start(self, text: list[int]) -> None:
        """Before the first step: makes this sequence's own state."""

    def observe_prompt(self, text: list[int], predicted: list[Prediction]) -> None:
        """After `start`. The last prediction is of `text[-1]`, and the others precede it."""

    def propose(self, text: list[int], max_depth: int) -> Tree:
        return Tree(text[-1], max_depth)

    def observe(self, text: list[int], tree: Tree, predicted: Mapping[int, Prediction]) -> None:
        """After a step. `text` now ends with the tokens that it emitted."""


class Drafter(Guesser):
    """A decoder has one drafter, and asks it for a guesser for each sequence. This one guesses
    nothing: plain decoding. A subclass can change the speed, and never the output.
    """

    name = "plain"
    max_rows = 1  # of the largest tree, the current token included; the cache keeps room for it
    top_k = 0  # how many of the model's predictions `observe` needs for each wanted row
    prompt_top_k = 0  # the same for `observe_prompt`; it costs logits for the whole prompt
    cyclic = False  # set by the decoder: each level of candidates costs a pass
    trim = 0  # in this many last layers, rows with no wanted logits skip attention

    def guesser(self) -> Guesser:
        """By default a copy, so that one small class can be both: it shares the objects that
        `__init__` made, and what `start` makes is its own.
        """
        return copy.copy(self)

    def propose_batch(
        self, drafters: Sequence[Guesser], texts: Sequence[list[int]], max_depths: Sequence[int]
    ) -> list[Tree]:
        """A tree from each of the batch's guessers. Override it to size them together."""
        each = zip(drafters, texts, max_depths, strict=True)
        return [guesser.propose(text, max_depth) for guesser, text, max_depth in each]

    def timed(self, seconds: float, emitted: int) -> None:
        """What the batch's last step took and gave, drafting included."""

    def on_setup(self, seconds: float) -> None:
        """What a new shape of step has just cost, once. `timed` leaves that out."""
