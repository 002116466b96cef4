"""The released parts of `auto`, for programs that use them. drafters/ has today's.

Only aliases.py leads here.
"""

import heapq
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from nanolook.drafters.draft import Prediction, Tree
from nanolook.kernels import tables
from nanolook.kernels.tables import CONTEXT

Context = tuple[int, ...]  # the last few tokens
LESSON = 0.1  # rejected rows fill the tables too, which is worth this * log(rows) tokens
WINDOW_W, WINDOW_N = 4, 3
WINDOW_ROWS = WINDOW_W * (WINDOW_N - 1) - 1

# A source is a table and a slice of the context. The weights are where learning starts.
SOURCES: dict[tuple[str, int | None, int | None], tuple[float, float, float]] = {
    ("text", -1, None): (0.3, 1.0, 0.0),
    ("text", -2, None): (0.3, 0.7, 0.0),
    ("text", -4, None): (0.3, 0.7, 0.0),
    ("text", -8, None): (0.3, 0.7, 0.0),
    ("model", -1, None): (0.5, 3.0, 0.3),
    ("model", -2, None): (0.5, 2.0, 0.3),
    ("model", -3, -1): (0.3, 1.5, 0.0),  # after a wrong guess in the last token's place
    ("recent", -1, None): (0.2, 1.0, 0.0),  # the model's predictions in this text alone
    ("accepted", 0, 0): (0.0, 2.0, 4.0),  # and at accepted rows alone, whatever the context
    ("accepted", -1, None): (0.2, 1.0, 0.0),
    ("window", -1, None): (0.3, 0.5, 0.0),
    ("runner-up", 0, 0): (0.5, 1.0, 0.0),  # what nearly came last often comes next
}


# Evidence: what is known of the token after a context, and how far to trust each source.

Shares = dict[int, float]  # token -> its share
Evidence = list[tuple[list[float], Shares]]  # each source's weights, and what it suggests

LEARNING_RATE = 0.03
WIDTH = 16  # tokens kept for one context


class Table:
    """Context -> a running mean of what followed it. The least recently written goes first."""

    def __init__(self, limit: int, memory: int) -> None:
        """`memory` is about how many of a context's latest observations count."""
        self.limit, self.memory = limit, memory
        self.entries: OrderedDict[Hashable, tuple[int, Shares]] = OrderedDict()

    def add(self, key: Hashable, shares: Shares) -> None:
        count, old = self.entries.pop(key, (0, {}))
        if count:
            rate = 1 / min(count + 1, self.memory)
            mean = {token: share * (1 - rate) for token, share in old.items()}
            for token, share in shares.items():
                mean[token] = mean.get(token, 0.0) + share * rate
            if len(mean) > WIDTH:
                mean = dict(sorted(mean.items(), key=itemgetter(1))[-WIDTH:])
            shares = mean
        self.entries[key] = count + 1, shares
        if len(self.entries) > self.limit:
            self.entries.popitem(last=False)


class Trust:
    """The share of its promised acceptances that each band of a tree's rows really gets: row 1,
    rows 2 to 3, 4 to 7 and so on. Long chains of guesses promise too much.
    """

    def __init__(self) -> None:
        self.accepted, self.promised = [0.0] * 12, [0.0] * 12

    def of(self, row: int) -> float:
        band = row.bit_length()
        assumed = min(1.0, 3 / band**1.25)  # it counts as much as two promised tokens
        return (self.accepted[band] + 2 * assumed) / (self.promised[band] + 2)

    def record(self, promises: Sequence[float], path: Sequence[int]) -> None:
        """One step: each row's chance, and the rows reached. Old steps fade, so that a band
        which failed gets another try.
        """
        self.accepted = [0.99 * each for each in self.accepted]
        self.promised = [0.99 * each for each in self.promised]
        for row, chance in enumerate(promises):
            self.accepted[row.bit_length()] += row in path
            self.promised[row.bit_length()] += chance


def chances(evidence: Evidence) -> tuple[Shares, float]:
    """Each suggested token's chance of being the next one, and the chance that none is.

    This is a softmax. A source with weights (a, b, c) adds a + b * sqrt(share) to the score of
    each token that it suggests, and c to the score of "none of them".
    """
    scores: Shares = {}
    none = 0.0
    for (a, b, c), shares in evidence:
        none += c
        for token, share in shares.items():
            scores[token] = scores.get(token, 0.0) + a + b * share**0.5
    odds = [math.exp(min(score - none, 50)) for score in scores.values()]
    miss = 1 / (1 + sum(odds))
    return {token: each * miss for token, each in zip(scores, odds, strict=True)}, miss


def learn(evidence: Evidence, expected: tuple[Shares, float], actual: int) -> None:
    """One gradient step on the log-chance of what really followed."""
    chance, miss = expected
    for weights, shares in evidence:
        da = db = 0.0
        for token, share in shares.items():
            error = (token == actual) - chance[token]
            da += error
            db += error * share**0.5
        weights[0] += LEARNING_RATE * da
        weights[1] += LEARNING_RATE * db
        weights[2] += LEARNING_RATE * ((actual not in chance) - miss)


def strong(tokens: Sequence[int], shares: Sequence[float]) -> Shares:
    return {token: share for token, share in zip(tokens, shares, strict=True) if share > 0.01}


# Pacing: what a step of each shape costs here, and whether drafting pays.

MEMORY = 256  # steps
YARDSTICK = 40  # one step in so many is plain, to compare the others with
DRIFT = 0.4  # the share of a surprise in a step's time that is put down to the machine
PROBING = 0.015  # the share of time that may go to drafting that loses
# In plain steps. Luck swings a step's gain by about one, so a smaller stake would often be lost.
FIRST_STAKE, STAKE = 16.0, 4.0
HOPE = np.array([1.0, 0.02, 0.01, 0.5, 0.0, 0.0])  # of each term, in plain steps, until timed


class Shape(NamedTuple):
    batch: int
    rows: int  # 0: a plain step, with the drafter at rest
    passes: int = 1

    @property
    def terms(self) -> tuple[float, ...]:
        """What takes time: the step, drafting, each row, each further pass, and its rows. The
        logarithm bends the line, since a few rows hide behind the wait for the weights.
        """
        rows, extra = self.rows, self.passes - 1
        return 1, rows > 0, rows, extra, rows * extra, math.log(rows or 1)


class Costs:
    """A line through the latest steps' times at one batch size. Single times are too noisy to
    rank neighbouring sizes, and a line also prices large trees without trying them.
    """

    def __init__(self) -> None:
        self.samples: deque[tuple[float, ...]] = deque(maxlen=MEMORY)  # the terms, then seconds
        self.steps = self.last_plain = 0
        self.plain, self.most_rows = math.inf, 4
        self.weights: list[float] = []
        self.slowdown = 1.0  # of all steps alike, just now: a longer text, or a busy machine

    def seconds(self, shape: Shape) -> float:
        line = sum(weight * term for weight, term in zip(self.weights, shape.terms, strict=True))
        return max(line, self.plain)

    def record(self, shape: Shape, seconds: float) -> float:
        """Returns what the step cost, in plain steps."""
        self.steps += 1
        self.last_plain = self.last_plain if shape.rows else self.steps
        if self.steps <= 3:  # first calls are slow
            self.plain = seconds = min(self.plain, seconds)
            self.samples.clear()
        else:  # and so is a step that captures a graph, or meets another process
            expected = self.seconds(shape)
            seconds = min(seconds / self.slowdown, 2 * expected)
            self.slowdown *= (seconds / expected) ** DRIFT
        self.samples.append((*shape.terms, seconds))
        if self.steps < 32 or self.steps % 16 == 0 or 2 * shape.rows > self.most_rows:
            self.fit()
        return seconds / self.plain if shape.rows else 1.0

    def fit(self) -> None:
        """Least squares on relative errors, drawn slightly towards HOPE."""
        samples, pull = np.array(self.samples), np.diag([0.01, 1.0, 1.0, 0.1, 1.0, 1.0])
        terms, times = samples[:, :-1], samples[:, -1] / self.plain
        expected = terms @ self.weights / self.plain if self.weights else times
        scaled = terms.T / np.maximum(expected, 1) ** 2
        weights = np.linalg.solve(scaled @ terms + pull, scaled @ times + pull @ HOPE) * self.plain
        self.weights = weights.tolist()
        self.plain = max(min(weights[0], weights[:3].sum()), self.plain / 2)
        self.most_rows = 2 * max(2, int(terms[:, 2].max()))  # trees at most double


class Pacer:
    def __init__(self) -> None:
        self.costs: dict[int, Costs] = defaultdict(Costs)
        self.credit = FIRST_STAKE  # the time that drafting has saved lately, in plain steps
        self.resting = False
        self.emitted = self.spent = 1.0  # running means of a step: tokens a sequence, plain steps

    def price(self, shape: Shape) -> float:
        """The tokens that a step's time would give at the usual speed. No step may put more than
        a small share of the credit at risk.
        """
        costs = self.costs[shape.batch]
        plain_steps = costs.seconds(shape) / costs.plain
        at_risk = plain_steps - costs.seconds(Shape(shape.batch, 1)) / costs.plain
        if shape.rows > costs.most_rows or at_risk > max(self.credit, STAKE) / 16:
            return math.inf
        return shape.batch * plain_steps * max(self.emitted / self.spent, 1.0)

    def should_rest(self, batch: int) -> bool:
        costs = self.costs[batch]
        self.resting = self.credit < (STAKE if self.resting else 0.0)
        return self.resting or costs.steps < 3 or costs.steps - costs.last_plain >= YARDSTICK

    def record(self, shape: Shape, seconds: float, emitted: int) -> None:
        spent, tokens = self.costs[shape.batch].record(shape, seconds), emitted / shape.batch
        gain = (tokens - spent + PROBING) * math.sqrt(shape.batch)  # a batch's luck averages out
        self.credit = min(max(self.credit + gain, -2.0), 40.0)
        self.emitted += (tokens - self.emitted) / 100
        self.spent += (spent - self.spent) / 100


# The tree.


def key_of(context: Context, start: int | None, stop: int | None) -> Hashable:
    return (context[start:stop], stop) if stop else context[start:stop]


class Growth:
    """One sequence's possible rows, found likeliest first, so that every prefix is a tree."""

    def __init__(self, drafter: Any, context: Context, max_depth: int) -> None:
        self.drafter, self.max_depth = drafter, max_depth
        self.parents, self.depths, self.contexts, self.chances = [-1], [0], [context], [1.0]
        self.frontier: list[tuple[float, int, int]] = []  # minus the chance, parent, token
        self.expanded = 0

    def next_chance(self) -> float:
        """No row still to come is likelier than this."""
        if self.expanded < len(self.parents):
            row, self.expanded = self.expanded, self.expanded + 1
            if self.depths[row] < self.max_depth:
                children = self.drafter.expect(self.contexts[row], root=not row)[0]
                for token, chance in sorted(children.items(), key=itemgetter(1))[-24:]:
                    heapq.heappush(self.frontier, (-chance * self.chances[row], row, token))
        return -self.frontier[0][0] if self.frontier else 0.0

    def grow(self, rows: int) -> None:
        while len(self.parents) < rows and self.next_chance():
            chance, parent, token = heapq.heappop(self.frontier)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self.contexts.append((*self.contexts[parent][1 - CONTEXT :], token))
            self.chances.append(-chance)


def _padded(context: Context) -> list[int]:
    return [*[-1] * CONTEXT, *context][-CONTEXT:]


def _expect(drafter: Any, context: Context, root: bool) -> tuple[Shares, float]:
    expected = tables.expect(drafter.view, _padded(context), 0 if root else CONTEXT)
    found = dict(zip(expected.tokens.tolist(), expected.chances.tolist(), strict=True))
    return found, 1 - sum(found.values())


def _record(drafter: Any, table: str, context: Context, shares: Shares) -> None:
    kind = {"text": tables.TEXT, "accepted": tables.ACCEPTED}.get(table, tables.ROW)
    rows = _padded(context), list(shares), list(shares.values())
    drafter.ops.record(drafter.view, kind, *(np.array([row]) for row in rows))


def _remember(drafter: Any, context: Context, prediction: Prediction) -> None:
    _record(drafter, "model", context, strong(*prediction))


def _best_shape(drafter: Any, growths: list[Growth]) -> Shape:
    for growth in growths:
        growth.grow(drafter.rows or drafter.pacer.most_rows(len(growths)))
    return Shape(*drafter._choose(growths, max(len(growth.parents) for growth in growths)))


def _fill(drafter: Any, tree: Tree, rows: int, text: list[int]) -> None:
    drafter.guesses = guesses = drafter.grow(text, rows, tree.max_depth)
    for context, parent in zip(guesses.contexts[1:].tolist(), guesses.parents[1:], strict=True):
        tree.guess(context[-1:], parent)


def adaptive_methods(adaptive: Any) -> None:
    adaptive.Adaptive.expect = _expect
    adaptive.Adaptive.record = _record
    adaptive.Adaptive.remember = _remember
    adaptive.Adaptive.best_shape = _best_shape
    adaptive.Adaptive.fill = _fill
