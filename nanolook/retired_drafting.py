"""The released `auto`, whole, since programs override its parts. drafters/ has today's.

Only aliases.py leads here.
"""

import heapq
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from nanolook.drafters.draft import MAX_ROWS, Drafter, Prediction, Tree
from nanolook.errors import require
from nanolook.kernels.graphs import SIZES
from nanolook.lookahead import Window

Context = tuple[int, ...]  # the last few tokens
CONTEXT = 8
TOP_K = 8
LARGE = 32  # rows; trees of this size repay the logits of a whole prompt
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

    def __init__(self, drafter: "Adaptive", context: Context, max_depth: int) -> None:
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


class Adaptive(Drafter):
    name = "auto"

    def __init__(self, rows: int | None = None, keep: bool = True) -> None:
        """`rows` fixes the tree's size. With `keep`, what is learned serves later prompts too."""
        require(rows is None or 1 <= rows <= MAX_ROWS, f"rows is {rows}; use 1 to {MAX_ROWS:,}")
        self.rows, self.keep, self.max_rows = rows, keep, rows or 128
        self.pacer, self.shape = Pacer(), Shape(1, 0)
        self.prompt_top_k = TOP_K if rows and rows >= LARGE else 0
        self.forget()

    def forget(self) -> None:
        self.predictions = Table(limit=200_000, memory=6)
        self.accepted = Table(limit=50_000, memory=200)
        # For each source, one set of weights for a context seen once, and one for more often.
        self.weights = {source: (list(start), list(start)) for source, start in SOURCES.items()}
        self.trust = Trust()
        self.window_record = [1.0, 20.0]  # tokens that only the window foresaw, and its steps

    def start(self, text: list[int]) -> None:
        if not self.keep:
            self.forget()
        self.tables = {
            "model": self.predictions,
            "accepted": self.accepted,
            "recent": Table(limit=20_000, memory=6),
            "text": Table(limit=50_000, memory=4),
            "window": Table(limit=5_000, memory=4),
            "runner-up": Table(limit=1, memory=1),
        }
        self.window: Window | None = None
        self.read = max(1, len(text) - 10_000)  # the text table holds the tokens before this
        self.expected: dict[Context, tuple[Evidence, tuple[Shares, float]]] = {}
        self.growth: Growth | None = None
        self.catch_up(text)

    def record(self, table: str, context: Context, shares: Shares) -> None:
        for name, start, stop in SOURCES:
            if name == table:
                self.tables[name].add(key_of(context, start, stop), shares)

    def remember(self, context: Context, prediction: Prediction) -> None:
        shares = strong(*prediction)
        self.record("model", context, shares)
        self.record("recent", context, shares)

    def observe_prompt(self, text: list[int], predicted: list[Prediction]) -> None:
        for end, prediction in enumerate(predicted, len(text) - len(predicted)):
            self.remember(tuple(text[max(end - CONTEXT, 0) : end]), prediction)

    def catch_up(self, text: list[int]) -> None:
        for i in range(self.read, len(text)):
            self.record("text", tuple(text[max(i - CONTEXT, 0) : i]), {text[i]: 1.0})
        self.read = len(text)

    def expect(self, context: Context, root: bool) -> tuple[Shares, float]:
        evidence: Evidence = []
        for (name, start, stop), weights in self.weights.items():
            entry = self.tables[name].entries.get(key_of(context, start, stop))
            if entry and (root or name != "runner-up"):
                evidence.append((weights[entry[0] > 1], entry[1]))
        self.expected[context] = evidence, chances(evidence)
        return self.expected[context][1]

    def propose_batch(
        self, drafters: Sequence[Any], texts: Sequence[list[int]], max_depths: Sequence[int]
    ) -> list[Tree]:
        batch = len(drafters)
        trees = [Tree(text[-1], depth) for text, depth in zip(texts, max_depths, strict=True)]
        if not self.rows and self.pacer.should_rest(batch):
            self.shape, self.top_k = Shape(batch, 0), 0
            return trees
        for drafter, text, depth in zip(drafters, texts, max_depths, strict=True):
            drafter.catch_up(text)
            drafter.growth = Growth(drafter, tuple(text[-CONTEXT:]), depth)
        growths = [drafter.growth for drafter in drafters]
        self.shape = Shape(batch, self.rows) if self.rows else self.best_shape(growths)
        self.top_k, self.prompt_top_k = TOP_K, TOP_K if self.shape.rows >= LARGE else 0
        for drafter, text, tree in zip(drafters, texts, trees, strict=True):
            drafter.fill(tree, self.shape.rows, text)
        return trees

    def best_shape(self, growths: list[Growth]) -> Shape:
        """The size whose expected tokens exceed its price by most. Every tree of a batch gets
        the same, because a smaller one would be padded.
        """
        batch, price = len(growths), self.pacer.price
        best, best_gain = Shape(batch, 1), -price(Shape(batch, 1))
        size, tokens, passes = 1, 0.0, 1
        for rows in (rows for rows in SIZES[1:] if rows <= self.max_rows):
            trust, lessons = self.trust.of(size), batch * LESSON * math.log(rows)
            at_most = trust * (rows - size) * sum(growth.next_chance() for growth in growths)
            cheapest = price(Shape(batch, rows, passes))
            if not at_most or tokens + at_most + lessons - cheapest < best_gain:
                break
            for growth in growths:
                growth.grow(rows)
                tokens += trust * sum(growth.chances[size:])
            passes = 1 + max(max(growth.depths) for growth in growths) if self.cyclic else 1
            size, shape = rows, Shape(batch, rows, passes)
            if (gain := tokens + lessons - price(shape)) > best_gain:
                best, best_gain = shape, gain
        return best

    def fill(self, tree: Tree, rows: int, text: list[int]) -> None:
        """The window gets the last rows if it has gained more than their guesses would."""
        growth, (gains, steps) = self.growth, self.window_record
        assert growth
        growth.grow(rows)
        kept = rows - WINDOW_ROWS
        with_window = kept > 0 and sum(growth.chances[kept:rows]) < gains / steps
        for row in range(1, min(kept if with_window else rows, len(growth.parents))):
            tree.guess(growth.contexts[row][-1:], growth.parents[row])
        if with_window:
            self.window = self.window or Window(WINDOW_W, WINDOW_N, text[-100:])
            self.window.hang(tree)

    def observe(self, text: list[int], tree: Tree, predicted: Mapping[int, Prediction]) -> None:
        growth, self.growth = self.growth, None
        if growth is None:  # a resting step
            self.tables["runner-up"].entries.clear()
            return
        row, path = 0, []
        for token in text[self.read :]:
            path.append(row)
            if growth.contexts[row] in self.expected:
                evidence, expected = self.expected[growth.contexts[row]]
                learn(evidence, expected, token)
                backers = [weights for weights, shares in evidence if token in shares]
                from_window = self.weights["window", -1, None]
                if len(backers) == 1 and any(backers[0] is each for each in from_window):
                    self.window_record[0] += token in tree.candidates[row]
            self.record("accepted", growth.contexts[row], strong(*predicted[row]))
            row = tree.candidates[row].get(token, 0)
        self.expected.clear()
        self.trust.record(growth.chances[: len(tree.candidates)], path)
        for row in reversed(tree.candidates):  # the likeliest rows last, so that they count most
            self.remember(growth.contexts[row], predicted[row])
        others = {t: share for t, share in zip(*predicted[path[-1]], strict=True) if t != text[-1]}
        self.record("runner-up", (), others)
        if self.window and len(tree) > len(tree.candidates):
            self.window_record[1] += 1
            for gram in self.window.advance(predicted):
                for i in range(1, len(gram)):
                    self.record("window", gram[:i], {gram[i]: 1.0})

    def timed(self, seconds: float, emitted: int) -> None:
        if not self.rows:
            self.pacer.record(self.shape, seconds, emitted)
