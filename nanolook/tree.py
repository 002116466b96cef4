"""The tokens of one decode step, as a tree that hangs on the cached text."""

from collections.abc import Callable, Sequence

MAX_NODES = 1024


class Tree:
    """Node 0 is the current token: the last one that was emitted, which is not yet in the cache.

    A node's position is the cached length plus its depth, and it sees the cached text and its own
    ancestors. Parents come before their children.
    """

    # Each new shape of step costs time, so a drafter may ask for padding.
    padded = 1  # the step computes at least this many nodes
    may_pad_to = 1  # or this many, for as long as that is cheaper than a new shape

    def __init__(self, token: int, max_depth: int = MAX_NODES) -> None:
        self.max_depth = max_depth
        self.tokens = [token]
        self.parents = [-1]
        self.depths = [0]
        self.wanted = [0]  # the nodes whose logits are computed
        # The nodes that may be accepted. Each maps the tokens of its children to those children.
        self.candidates: dict[int, dict[int, int]] = {0: {}}
        self.kept = 0  # nodes 1 to `kept` are not computed, since the cache has kept their K/V
        self.to_keep: list[int] = []  # their K/V become those of the next tree's kept nodes

    @classmethod
    def chain(cls, tokens: Sequence[int], wanted: int) -> "Tree":
        """A chunk of a prompt, with the logits of its last `wanted` tokens."""
        tree = cls(tokens[0], max_depth=len(tokens))
        for parent, token in enumerate(tokens[1:]):
            tree.scratch(parent, token)
        tree.wanted = list(range(len(tokens) - wanted, len(tokens)))
        return tree

    @classmethod
    def of(cls, tokens: list[int], parents: list[int], max_depth: int = MAX_NODES) -> "Tree":
        """A tree of nothing but candidates. Siblings must differ, and none may be too deep."""
        tree = cls(tokens[0], max_depth)
        tree.tokens = list(tokens)
        tree.parents = list(parents)
        tree.wanted = list(range(len(tokens)))
        for node, parent in enumerate(parents[1:], 1):
            tree.depths.append(tree.depths[parent] + 1)
            tree.candidates[parent][tokens[node]] = node
            tree.candidates[node] = {}
        return tree

    def __len__(self) -> int:
        return len(self.tokens)

    def scratch(self, parent: int | None, token: int, wanted: bool = False) -> int | None:
        """Adds a node that is computed but never accepted. Returns None if it would be too deep."""
        if parent is None or self.depths[parent] >= self.max_depth:
            return None
        return self.add(parent, token, wanted)

    def add(self, parent: int, token: int, wanted: bool = False) -> int:
        """`scratch`, for a caller that has checked the depth."""
        if wanted:
            self.wanted.append(len(self))
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        return len(self) - 1

    def reuse(self, parent: int, token: int) -> int:
        """Adds a kept node, which has the K/V of the next node in the last tree's `to_keep`.

        Nothing is computed at its position, so it may be deeper than `max_depth`.
        """
        assert len(self) == 1 + self.kept, "the kept nodes must come right after the root"
        self.kept += 1
        return self.add(parent, token)

    def guess(self, tokens: Sequence[int], parent: int = 0) -> int | None:
        """Adds a chain of candidates, merged with any that start alike. Returns its last node."""
        for token in tokens:
            children = self.candidates[parent]
            if token not in children:
                node = self.scratch(parent, token, wanted=True)
                if node is None:
                    return None
                children[token] = node
                self.candidates[node] = {}
            parent = children[token]
        return parent

    def walk(self, token_after: Callable[[int], int]) -> tuple[list[int], list[int]]:
        """Follows candidates for as long as they are the model's own choice.

        Returns the nodes that were reached, and the token that was chosen after each. No choice
        depends on what was guessed, which is why guessing cannot change the output.
        """
        path = [0]
        tokens = [token_after(0)]
        while tokens[-1] in self.candidates[path[-1]]:
            path.append(self.candidates[path[-1]][tokens[-1]])
            tokens.append(token_after(path[-1]))
        return path, tokens

    def path(self, node: int) -> list[int]:
        """The tokens after the current one, down to `node`."""
        tokens = []
        while node:
            tokens.append(self.tokens[node])
            node = self.parents[node]
        return tokens[::-1]

    @property
    def computed(self) -> list[int]:
        """The nodes that go through the model, in the order of its rows."""
        return [0, *range(1 + self.kept, len(self))]

    def row(self, node: int) -> int:
        """A node's index in `computed`."""
        return node - self.kept if node else 0

    def kind(self, node: int) -> str:
        if node in self.candidates:
            return "candidate" if node else "current"
        return "kept" if node <= self.kept else "window"

    @property
    def passes(self) -> int:
        """In a cyclic span, a node at depth d is exact only after d + 1 passes."""
        return 1 + max(self.depths[node] for node in self.candidates)

    def intervals(self) -> tuple[list[int], list[int]]:
        """When a depth-first walk enters each node, and when it has left that node's subtree."""
        sizes = [1] * len(self)
        for node in range(len(self) - 1, 0, -1):
            sizes[self.parents[node]] += sizes[node]
        enter = [0] * len(self)
        free = [1] * len(self)  # where each node's next child enters
        for node, parent in enumerate(self.parents[1:], 1):
            enter[node] = free[parent]
            free[node] = enter[node] + 1
            free[parent] = enter[node] + sizes[node]
        return enter, [start + size for start, size in zip(enter, sizes, strict=True)]

    def picture(self) -> str:
        """The nodes, and the attention mask among them. Every node sees the cached text too."""
        enter, leave = self.intervals()
        lines = ["node parent depth  token  kind       logits  sees"]
        for node, token in enumerate(self.tokens):
            sees = "".join(".#"[enter[j] <= enter[node] < leave[j]] for j in range(len(self)))
            lines.append(
                f"{node:4} {self.parents[node] if node else '-':>6} {self.depths[node]:5} "
                f"{token:6}  {self.kind(node):10} {'y' if node in self.wanted else '.':7} {sees}"
            )
        return "\n".join(lines)
