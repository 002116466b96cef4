"""A step is a tree of tokens hung on the cached prefix, and a drafter is whatever grows it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_ROWS = 1024


class Prediction(NamedTuple):
    """What the model expects after one row, likeliest first."""

    tokens: list[int]
    shares: list[float]  # of the probability that these few tokens have between them


class Tree:
    """Row 0 is the current token. A row stands at the prefix's length plus its depth, and sees
    the prefix and its ancestors. Parents come before their children.
    """

    def __init__(self, token: int, max_depth: int = MAX_ROWS) -> None:
        self.max_depth = max_depth
        self.tokens, self.parents, self.depths = [token], [-1], [0]
        self.wanted = [0]  # the rows whose logits are computed
        self.candidates: dict[int, dict[int, int]] = {0: {}}  # may be accepted: row -> token -> row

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
                children[token], self.candidates[row] = row, {}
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
        enter, free = [0] * len(self), [1] * len(self)
        for row, parent in enumerate(self.parents[1:], 1):
            enter[row] = free[parent]
            free[row], free[parent] = enter[row] + 1, enter[row] + sizes[row]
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


def pack(trees: Sequence[Tree], lengths: Sequence[int], rows: int, wanted: int) -> Tensor:
    """The trees as the one tensor that rows.Step takes. A padding row sees no other row."""
    packed = []
    for tree, length in zip(trees, lengths, strict=True):
        enter, leave = tree.intervals()
        zeros = [0] * (rows - len(tree))
        packed.append(
            [
                *(tree.tokens + zeros),
                *(tree.depths + zeros),
                *(enter + list(range(len(tree), rows))),
                *(leave + list(range(len(tree) + 1, rows + 1))),
                *(tree.wanted + [0] * (wanted - len(tree.wanted))),
                length,
            ]
        )
    return torch.tensor(packed)


def pack_chain(tokens: Sequence[int], length: int, wanted: int) -> Tensor:
    """The same for a piece of a prompt, with its last rows wanted."""
    rows = range(len(tokens))
    leave = [len(rows)] * len(rows)
    return torch.tensor([[*tokens, *rows, *rows, *leave, *rows[len(rows) - wanted :], length]])


class Drafter:
    """Guesses nothing: plain decoding. A subclass can change the speed, and never the output.

    Each sequence gets a shallow copy: what `__init__` makes is shared, and what `start` makes is
    the sequence's own. `text` is the prompt and the output so far, and must not be changed.
    """

    name = "plain"
    max_rows = 1  # the cache keeps room for a tree of this size
    top_k = 0  # how many of the model's predictions `observe` needs for each wanted row
    prompt_top_k = 0  # the same for `observe_prompt`; it costs logits for the whole prompt
    cyclic = False  # set by the decoder: each level of candidates costs a pass
    trim = 0  # in this many last layers, rows with no wanted logits skip attention

    def start(self, text: list[int]) -> None:
        """Before the first step."""

    def observe_prompt(self, text: list[int], predicted: list[Prediction]) -> None:
        """After `start`. The last prediction is of `text[-1]`, and the others precede it."""

    def propose(self, text: list[int], max_depth: int) -> Tree:
        return Tree(text[-1], max_depth)

    def observe(self, text: list[int], tree: Tree, predicted: dict[int, Prediction]) -> None:
        """After a step. `text` now ends with the tokens that it emitted."""

    def propose_batch(
        self, drafters: Sequence["Drafter"], texts: Sequence[list[int]], max_depths: Sequence[int]
    ) -> list[Tree]:
        """Called on the original, for a drafter that sizes a batch's trees together."""
        each = zip(drafters, texts, max_depths, strict=True)
        return [drafter.propose(text, max_depth) for drafter, text, max_depth in each]

    def timed(self, seconds: float, emitted: int) -> None:
        """Called on the original: what the last step took and gave, drafting included."""
