"""Lookahead decoding (arXiv 2402.02057): guessing tokens with no second model.

Each step runs the model on a tree of tokens whose root is the current token. The tree has two
kinds of branches:

- The *window* is a grid of guessed future tokens, with N - 1 levels of W columns. The model
  predicts one more token after each column, and the column with that token is an N-gram. These
  N-grams go into a *pool*. The window's own tokens are never accepted.
- The *candidates* are up to G N-grams from the pool that start with the current token. The decoder
  accepts a candidate's tokens for as long as they are what the model itself would choose, so the
  output is the same as with no guessing.

Each node sees only the text and its own ancestors. This is the tree for W = 3, N = 3 and G = 1:

    (0,0) ── (0,1) ── (0,2)      level 0, where (0,0) is the current token
     │ │       │        │
     │ (1,0) (1,1)    (1,2)      the top level, which predicts a new token for each column
     │
     c1 ── c2                    a candidate

The guesses start as random tokens. Each step replaces a level of them by the model's predictions,
as in Jacobi iteration, so that the columns become N-grams that the model would really write.

The paper computes the whole window at every step, and so does `recompute_window`. By default only
the top level is computed, and the cache keeps the K/V that the lower levels had when they were the
top. Those have not seen the newest tokens, but the top level has, and the guesses are as good.

The decoder calls `start` once for each sequence, and `propose` and `observe` around each step.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from nanolook.drafters.draft import Drafter, Prediction
from nanolook.errors import require
from nanolook.tree import MAX_NODES, Tree

NGram = tuple[int, ...]
Tail = tuple[int, ...]  # an N-gram without its first token
Entries = dict[Tail, int]  # how often each was seen, oldest first


class Pool:
    """Up to `size` N-grams for each first token. Its last three methods are its policy."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.entries: dict[int, Entries] = {}
        self.evicted: list[NGram] = []  # in the last step

    def add(self, ngram: Sequence[int]) -> None:
        entries = self.entries.setdefault(ngram[0], {})
        tail = tuple(ngram[1:])
        if tail in entries:
            self.seen_again(entries, tail)
        elif self.size:
            if len(entries) == self.size:
                old = self.evict(entries)
                del entries[old]
                self.evicted.append((ngram[0], *old))
            entries[tail] = 1

    def seen_again(self, entries: Entries, tail: Tail) -> None:
        """An entry that is seen again becomes the newest."""
        entries[tail] = entries.pop(tail) + 1

    def evict(self, entries: Entries) -> Tail:
        """The oldest entry makes room."""
        return next(iter(entries))

    def choose(self, entries: Entries, count: int) -> list[Tail]:
        """The newest entries become the candidates."""
        return list(entries)[max(len(entries) - count, 0) :]


class FifoPool(Pool):
    """An entry keeps its age when it is seen again."""

    def seen_again(self, entries: Entries, tail: Tail) -> None:
        entries[tail] += 1


class FrequentPool(Pool):
    """Keeps and tries the entries that were seen most often."""

    def evict(self, entries: Entries) -> Tail:
        return min(entries, key=entries.__getitem__)

    def choose(self, entries: Entries, count: int) -> list[Tail]:
        return sorted(reversed(entries), key=entries.__getitem__, reverse=True)[:count]


POOLS = {"recent": Pool, "fifo": FifoPool, "frequent": FrequentPool}


class Window:
    """`levels[l][j]` guesses the token l + j positions after the current one, which is (0, 0)."""

    def __init__(self, W: int, N: int, text: Sequence[int], recompute: bool) -> None:
        generator = random.Random(0)  # of its own, so that drafting never disturbs sampling
        self.levels = [generator.choices(text, k=W) for _ in range(N - 1)]
        self.recompute = recompute
        self.is_kept = False  # the cache has the K/V of the levels below the top
        self.guessed_root = False  # the current token has replaced an equal guess at (0, 0)
        self.nodes: list[list[int]] = []  # the last tree's node for each token of `levels`

    def add_to(self, tree: Tree) -> None:
        """(0, j) is the child of (0, j - 1), and (l, j) is the child of (l - 1, j)."""
        self.guessed_root = self.levels[0][:1] == tree.tokens[:1]
        self.levels[0] = [tree.tokens[0], *self.levels[0][1:]]
        # Near the token limit, the last columns are too deep to run.
        columns = max(tree.max_depth + 2 - len(self.levels), 0)
        self.nodes = [[0]] + [[] for _ in self.levels[1:]]
        for level, tokens in enumerate(self.levels):
            is_top = level == len(self.levels) - 1
            add: Callable[[int, int], int] = tree.reuse
            if is_top or not self.is_kept:
                add = partial(tree.add, wanted=is_top)
                tokens = tokens[:columns]
            for j, token in enumerate(tokens):
                if (level, j) != (0, 0):  # that one is the tree's root
                    parent = self.nodes[level - 1][j] if level else self.nodes[0][j - 1]
                    self.nodes[level].append(add(parent, token))
        if not self.recompute:
            staying = [node for nodes in self.nodes[1:] for node in nodes[:columns]]
            tree.to_keep = staying[1:]  # (1, 0) gives way to the next current token

    def advance(self, predicted: Mapping[int, Prediction]) -> list[NGram]:
        """Drops level 0, and adds the predictions as the top. Returns each column's N-gram.

        It moves by one level even if the step emitted several tokens, which only shifts guesses.
        """
        new = [predicted[node].tokens[0] for node in self.nodes[-1]]
        ngrams = list(zip(*self.levels, new, strict=False))  # the columns that have run
        # Column 0's kept K/V follow its guess of the root. After a wrong one, its N-gram is noise.
        if self.is_kept and len(self.levels) > 1 and not self.guessed_root:
            del ngrams[:1]
        self.levels = [level[: len(new)] for level in (*self.levels[1:], new)]  # the others go
        self.is_kept = not self.recompute
        return ngrams


class Details(NamedTuple):
    """What a step did with the window and the pool, for a trace."""

    window: list[list[int]]  # its levels, as the model saw them
    nodes: list[list[int]]  # the tree's node for each of those tokens
    predicted: list[int]  # after each column
    entries: Entries  # the pool's for the current token, from which the candidates were chosen
    ngrams: list[NGram]  # that the window gave the pool
    evicted: list[NGram]  # to make room for those, and for the N-grams of the new text


class Lookahead(Drafter):
    top_k = 1  # `observe` needs only the likeliest token after each node

    def __init__(
        self,
        W: int = 5,
        N: int = 4,
        G: int = 5,
        pool_size: int | None = None,
        pool: Callable[[int], Pool] = Pool,
        seed_pool: bool = True,
        trim: int = 0,
        recompute_window: bool = False,
    ) -> None:
        """The pool keeps `pool_size` N-grams for each token (default G), and G of them are tried.

        With `seed_pool`, the N-grams of the prompt and the output enter the pool too. In the
        model's last `trim` layers, the decoder skips attention for the window's lower levels, in
        the steps that compute them. That makes the guesses cheaper and worse, and leaves the output
        as it is.
        """
        self.W = W
        self.N = N
        self.G = G
        self.seed_pool = seed_pool
        self.trim = trim
        self.recompute_window = recompute_window
        self.make_pool = pool
        self.pool_size = G if pool_size is None else pool_size
        for name, least in {"W": 1, "N": 2, "G": 0, "pool_size": 0, "trim": 0}.items():
            value = getattr(self, name)
            require(value >= least, f"{name} is {value}; use {least} or more")
        variant = "recomputed" if recompute_window else "kept"
        self.name = f"lookahead W={W} N={N} G={G}, {variant} window"
        nodes = (W + G) * (N - 1)
        require(
            nodes <= MAX_NODES,
            f"(W + G)(N - 1) is {nodes:,} nodes, over the limit of {MAX_NODES:,}; lower them",
        )
        # In a batch, a tree with kept nodes may be padded to compute as many as one with none.
        self.max_rows = nodes + (0 if recompute_window else W * (N - 2))

    def start(self, text: list[int]) -> None:
        """`Drafter.guesser` gives each sequence a copy of this object, for its window and pool."""
        self.window = Window(self.W, self.N, text, self.recompute_window)
        self.pool = self.make_pool(self.pool_size)
        self.seeded = 0  # the text's N-grams that start before this position are in the pool
        self.seed(text)

    def seed(self, text: list[int]) -> None:
        while self.seed_pool and self.seeded + self.N <= len(text):
            self.pool.add(text[self.seeded : self.seeded + self.N])
            self.seeded += 1

    def propose(self, text: list[int], max_depth: int) -> Tree:
        tree = Tree(text[-1], max_depth)
        self.window.add_to(tree)
        for tail in self.pool.choose(self.pool.entries.get(text[-1], {}), self.G):
            tree.guess(tail)  # a chain from the root, merged with others that start alike
        # Merged chains make rare sizes of step. Whole chains would make only G + 1 sizes.
        guesses = len(tree.candidates) - 1
        missing = -guesses % (self.N - 1)
        tree.may_pad_to = len(tree.computed) + missing
        return tree

    def observe(self, text: list[int], tree: Tree, predicted: Mapping[int, Prediction]) -> None:
        levels = self.window.levels
        entries = dict(self.pool.entries.get(tree.tokens[0], {}))
        ngrams = self.window.advance(predicted)
        self.pool.evicted = []
        for ngram in ngrams:
            self.pool.add(ngram)
        self.seed(text)
        top = self.window.levels[-1]
        self.details = Details(levels, self.window.nodes, top, entries, ngrams, self.pool.evicted)
