"""What a step of each shape costs here, and so which tree pays best, or whether none does.

Cost rises in stairs, not along a line: a few rows hide behind the wait for the weights, and one
more may start a new tile. So each size has a price of its own, and there are few of them, since a
shape's first step must also be recorded.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

SIZES = (1, 2, 3, 5, 8, 12, 16, 32, 48, 96)  # rows
# Until they are timed: about how many rows cost as much as reading the weights.
FREE_ROWS = {"cpu": 9, "pairs": 16, "matrices": 24, "cuda": 64}
FIRST_SHARE = 0.6  # of those rows, at most, in the first tree
# Standard deviations, of log-seconds.
STAIR_DOUBT = 0.02  # from one size to the next
RISE_DOUBT = 0.5  # the same, as a share of the rise that was assumed
PASS_DOUBT = 0.2
NOISE = 0.08  # of one timing
DRIFT = 0.04  # of the machine, in a step
MEMORY = 2000  # steps, in which the stairs may change by as much as was doubted at first
MAX_SURPRISE = 2.5  # deviations; a step that is later than that met another process
FIRST_TRUST = 0.9
TRUST_RATE = 0.01
TABLE_BONUS = 0.07  # rejected rows fill the tables too, which is worth this * log(rows) tokens
BATCH_MARGIN = 0.08  # tokens a sequence; a batch soon shrinks, and its shapes are recorded anew
# Shares of the time. The first is for each shape that is passed over, to time it again.
PROBING = 0.001
FIRST_PROBING = 0.2  # for plain steps, until they have been timed; less where a new shape is dear
FIRST_TIMINGS = 2
RETRYING = 0.004  # for drafting that has not paid
# In plain steps: what drafting may lose before it rests, at first and at most, and when it wakes.
FIRST_CREDIT = 0.5
MAX_CREDIT = 4.0
WAKING_CREDIT = 0.1


class Shape(NamedTuple):
    batch: int
    rows: int
    passes: int = 1


class Costs:
    """Each shape's seconds at one batch size, by a Kalman filter over their logarithms.

    Timings are noisy, and the machine's speed drifts by more than sizes differ. The filter puts a
    surprise down to each cause as far as it is unsure of that one, so only a change of shape tells
    shapes apart, and one timing also prices the sizes next to it.
    """

    def __init__(self, batch: int, free_rows: int, pass_share: float = 1.0) -> None:
        self.counts = Counter[Shape]()
        # The state is the log-seconds of each size, and then the exponent of the passes.
        assumed = np.log(np.hypot(1, batch * np.array(SIZES) / free_rows))
        # Each cause of doubt is a row: how far it may move each part of the state.
        machine = np.append(np.ones(len(SIZES)), 0)
        rises = np.diff(assumed, prepend=assumed[0])[:, None]
        stairs = np.triu(np.tile(machine, (len(SIZES), 1))) * (STAIR_DOUBT + RISE_DOUBT * rises)
        slope = RISE_DOUBT * np.append(assumed - assumed[0], 0)
        causes = np.vstack([stairs, slope, PASS_DOUBT * (1 - machine)])
        alike = np.outer(machine, machine)
        # Lists: a step sweeps numpy's code out of the chip's cache, and it is then the slower.
        self.logs: list[float] = [*assumed.tolist(), math.log2(1 + pass_share)]
        self.covariance: list[list[float]] = (alike + causes.T @ causes).tolist()
        self.drift: list[list[float]] = (DRIFT**2 * alike + causes.T @ causes / MEMORY).tolist()

    def seconds(self, shape: Shape) -> float:
        return math.exp(self.logs[_stair(shape)] + self.logs[-1] * math.log(shape.passes))

    def record(self, shape: Shape, seconds: float) -> None:
        surprise = math.log(seconds / self.seconds(shape))
        if not self.counts:
            self.logs[:-1] = [log + surprise for log in self.logs[:-1]]
        elif shape in self.counts:  # a first call is slow, as when it captures a graph
            self._update(_stair(shape), math.log(shape.passes), surprise)
        self.counts[shape] += 1

    def _update(self, stair: int, log_passes: float, surprise: float) -> None:
        spread = [row[stair] + log_passes * row[-1] for row in self.covariance]
        variance = spread[stair] + log_passes * spread[-1] + NOISE**2
        surprise = min(surprise, MAX_SURPRISE * math.sqrt(variance))
        for i, (row, drift) in enumerate(zip(self.covariance, self.drift, strict=True)):
            gain = spread[i] / variance
            self.logs[i] += gain * surprise
            for j, each in enumerate(spread):
                row[j] += drift[j] - gain * each


def _at_most(rows: float) -> int:
    return max(size for size in SIZES if size <= max(rows, 1))


def _stair(shape: Shape) -> int:
    return min(bisect_left(SIZES, shape.rows), len(SIZES) - 1)


class Pacer:
    def __init__(self) -> None:
        self.free_rows = FREE_ROWS["cpu"]
        self.pass_share = 1.0  # of the layers, which a second pass runs again
        self.setup_s = 0.0  # what a shape's first step costs on top
        self.costs: dict[int, Costs] = {}
        self.regrets = defaultdict[Shape, float](float)  # tokens that each could have added
        self.shape = Shape(1, 1)  # of the step under way
        self.promised = 1.0  # tokens, by that step's tree
        self.resting = False
        self.credit = FIRST_CREDIT
        # The share of a tree's chances that comes true, at each level: long chains promise most.
        self.trust = FIRST_TRUST
        # Running means of a step: a sequence's tokens, and the time in plain steps.
        self.emitted = self.spent = 0.0

    @property
    def rate(self) -> float:
        """Tokens a second, lately. It is what time is worth."""
        batch = self.shape.batch
        return self._rate(batch) if batch in self.costs else 0.0

    def _rate(self, batch: int) -> float:
        speedup = max(self.emitted / self.spent, 1.0)
        return speedup * batch / self.costs[batch].seconds(Shape(batch, 1))

    def should_rest(self, batch: int) -> bool:
        self.resting = self.credit < (WAKING_CREDIT if self.resting else 0.0)
        if self.resting:
            self.shape = Shape(batch, 1)
        return self.resting

    def most_rows(self, batch: int) -> int:
        """Trees at most double."""
        return _at_most(max(2 * self.shape.rows, self.free_rows / batch))

    def _first_rows(self, batch: int) -> int:
        return _at_most(FIRST_SHARE * self.free_rows / batch)

    def usual_rows(self, least: int) -> int:
        """The size that is chosen most."""
        costs = self.costs.get(self.shape.batch)  # none, if its first step was interrupted
        counts = costs.counts if costs else {}
        sizes = [shape for shape in counts if shape.rows >= least]
        return max(sizes, key=counts.__getitem__).rows if sizes else self._first_rows(1)

    def choose(self, promises: Mapping[Shape, float]) -> Shape:
        """From each shape's expected tokens; the first of several is a plain step's."""
        plain = next(iter(promises))
        shape = first = Shape(plain.batch, self._first_rows(plain.batch))
        if plain.batch in self.costs and len(promises) > 1:
            shape = self._best(promises, first)
        elif first not in promises:
            shape = plain
        self.shape = shape
        self.promised = promises[shape]
        return shape

    def _best(self, promises: Mapping[Shape, float], first: Shape) -> Shape:
        """The timed shape whose tokens exceed its price by most, unless another has saved up
        enough to be tried: by what it would have gained, and by an allowance.
        """
        plain = next(iter(promises))
        batch = plain.batch
        costs = self.costs[batch]
        rate = self._rate(batch)
        gains = {}
        for shape, tokens in promises.items():
            bonus = TABLE_BONUS * math.log(shape.rows)  # once: a batch fills the tables anyway
            margin = BATCH_MARGIN * (batch - 1) * (shape != plain)
            gains[shape] = tokens + bonus - margin - rate * costs.seconds(shape)
        known = [shape for shape in gains if shape in costs.counts or shape == first]
        best = chosen = max(known or [plain], key=gains.__getitem__)
        setup = rate * self.setup_s  # in tokens
        for shape, gain in gains.items():
            allowance = PROBING
            if shape == plain and costs.counts[plain] < FIRST_TIMINGS:
                allowance = FIRST_PROBING / (1 + setup / batch)
            is_new = shape not in costs.counts
            lead = gain - gains[best]
            if is_new and shape.rows > best.rows:  # the bonus comes too late to repay a setup
                lead -= TABLE_BONUS * math.log(shape.rows / best.rows)
            self.regrets[shape] += max(lead, 0.0) + batch * allowance
            stake = is_new * setup - lead
            if shape != best and self.regrets[shape] >= max(stake, 0.0):
                chosen = shape
        self.regrets[chosen] = 0.0
        return chosen

    def record(self, seconds: float, drafting_s: float, emitted: int) -> None:
        """The step took `seconds`, of which the drafter took `drafting_s`."""
        shape = self.shape
        batch = shape.batch
        if batch not in self.costs:
            self.costs[batch] = Costs(batch, self.free_rows, self.pass_share)
        costs = self.costs[batch]
        costs.record(shape, max(seconds - drafting_s, seconds / 100, 1e-9))
        # Less noisy than `seconds`.
        plain_steps = (costs.seconds(shape) + drafting_s) / costs.seconds(Shape(batch, 1))
        self.emitted += (emitted / batch - self.emitted) / 50
        self.spent += (plain_steps - self.spent) / 50
        if self.resting:
            self.credit += RETRYING
            return
        self.trust = min(self.trust * math.exp(TRUST_RATE * (emitted / self.promised - 1)), 1.0)
        # By what was expected, since luck would swing the credit far more than drafting costs.
        tokens = self.promised / batch
        self.credit = min(max(self.credit + tokens - plain_steps, -WAKING_CREDIT), MAX_CREDIT)
