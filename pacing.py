"""What a step of each shape costs here, measured while decoding, and whether drafting pays."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

MEMORY = 256  # steps
YARDSTICK = 40  # one step in so many is plain, to compare the others with
PROBING = 0.015  # the share of time that may go to drafting that loses
# In plain steps. Luck swings a step's gain by about one, so a smaller stake would often be lost.
FIRST_STAKE, STAKE = 16.0, 4.0
HOPE = np.array([1.0, 0.02, 0.01, 0.5, 0.0, 0.0])  # each term in plain steps, until it is timed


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
            seconds = min(seconds, 2 * self.seconds(shape))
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
