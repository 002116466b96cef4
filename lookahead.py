"""Lookahead decoding (arXiv 2402.02057): a window of guesses refined in parallel, and a pool of
the N-grams that it leaves behind.
"""

import random
from collections.abc import Callable, Mapping, Sequence

from nanolook.drafters.draft import MAX_ROWS, Drafter, Prediction, Tree
from nanolook.errors import require

Tail = tuple[int, ...]  # an N-gram without its first token
Entries = dict[Tail, int]  # how often each was seen, oldest first


class Pool:
    """N-grams under their first token. A policy is one of the three small methods below."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.entries: dict[int, Entries] = {}

    def add(self, gram: Sequence[int]) -> None:
        entries = self.entries.setdefault(gram[0], {})
        tail = tuple(gram[1:])
        if tail in entries:
            self.seen_again(entries, tail)
        elif self.size:
            if len(entries) == self.size:
                del entries[self.evict(entries)]
            entries[tail] = 1

    def seen_again(self, entries: Entries, tail: Tail) -> None:
        entries[tail] = entries.pop(tail) + 1  # it counts as new

    def evict(self, entries: Entries) -> Tail:
        return next(iter(entries))

    def choose(self, entries: Entries, count: int) -> list[Tail]:
        return list(entries)[max(len(entries) - count, 0) :]


class FifoPool(Pool):
    def seen_again(self, entries: Entries, tail: Tail) -> None:
        entries[tail] += 1


class FrequentPool(Pool):
    def evict(self, entries: Entries) -> Tail:
        return min(entries, key=entries.__getitem__)

    def choose(self, entries: Entries, count: int) -> list[Tail]:
        return sorted(reversed(entries), key=entries.__getitem__, reverse=True)[:count]


POOLS = {"recent": Pool, "fifo": FifoPool, "frequent": FrequentPool}


class Window:
    """N - 1 levels, oldest first, of W columns. The current token stands in for (0, 0)."""

    def __init__(self, W: int, N: int, text: Sequence[int]) -> None:
        draw = random.Random(0)  # of its own, so that drafting never disturbs sampling
        self.levels = [draw.choices(text, k=W) for _ in range(N - 1)]
        self.top_rows: list[int | None] = []

    def hang(self, tree: Tree) -> None:
        """(0, j) is the child of (0, j - 1), and (l, j) the child of (l - 1, j)."""
        self.levels[0][0] = tree.tokens[0]
        rows: list[int | None] = [0]
        for token in self.levels[0][1:]:
            rows.append(tree.scratch(rows[-1], token, wanted=len(self.levels) == 1))
        for level in self.levels[1:]:
            top = level is self.levels[-1]
            rows = [tree.scratch(row, token, top) for row, token in zip(rows, level, strict=True)]
        self.top_rows = rows

    def advance(self, predicted: Mapping[int, Prediction]) -> list[Tail]:
        """Moves up one level, and returns each column's N-gram."""
        # Columns that the end of the context cut off are the last ones, and keep their token.
        new = [predicted[row].tokens[0] for row in self.top_rows if row is not None]
        grams = list(zip(*self.levels, new, strict=False))
        self.levels = [*self.levels[1:], new + self.levels[-1][len(new) :]]
        return grams


class Lookahead(Drafter):
    top_k = 1

    def __init__(
        self,
        W: int = 5,
        N: int = 4,
        G: int = 5,
        pool_size: int | None = None,
        pool: Callable[[int], Pool] = Pool,
        seed_pool: bool = True,
        trim: int = 0,
    ) -> None:
        """`pool_size` entries are kept for each token (default G), and G of them are tried.
        With `seed_pool`, the N-grams of the prompt and the output enter the pool too.
        """
        self.W = W
        self.N = N
        self.G = G
        self.seed_pool = seed_pool
        self.trim = trim
        self.make_pool = pool
        self.pool_size = G if pool_size is None else pool_size
        for name, least in {"W": 1, "N": 2, "G": 0, "pool_size": 0, "trim": 0}.items():
            value = getattr(self, name)
            require(value >= least, f"{name} is {value}; use {least} or more")
        self.name = f"lookahead W={W} N={N} G={G}"
        self.max_rows = (W + G) * (N - 1)
        require(
            self.max_rows <= MAX_ROWS,
            f"(W + G)(N - 1) is {self.max_rows:,} rows, over the limit of {MAX_ROWS:,}; lower them",
        )

    def start(self, text: list[int]) -> None:
        self.window = Window(self.W, self.N, text)
        self.pool = self.make_pool(self.pool_size)
        self.seeded = 0  # the N-grams that start before this are in the pool
        self.seed(text)

    def seed(self, text: list[int]) -> None:
        while self.seed_pool and self.seeded + self.N <= len(text):
            self.pool.add(text[self.seeded : self.seeded + self.N])
            self.seeded += 1

    def propose(self, text: list[int], max_depth: int) -> Tree:
        tree = Tree(text[-1], max_depth)
        self.window.hang(tree)
        for tail in self.pool.choose(self.pool.entries.get(text[-1], {}), self.G):
            tree.guess(tail)
        return tree

    def observe(self, text: list[int], tree: Tree, predicted: Mapping[int, Prediction]) -> None:
        for gram in self.window.advance(predicted):
            self.pool.add(gram)
        self.seed(text)
