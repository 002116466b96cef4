"""What a step of each shape costs on this machine, and so which size of tree pays best, if any.

The cost is a staircase and not a line: with a few nodes a step is still limited by memory
bandwidth, and one more node may start a new tile of the matmul. So each size has its own estimate.
There are few sizes, because the first step of each shape must also be recorded.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

SIZES = (1, 2, 3, 5, 8, 12, 16, 32, 48, 96)  # nodes
# The prior, until steps are timed: about how many nodes cost as much as reading the weights.
FREE_NODES = {"cpu": 9, "pairs": 16, "matrices": 24, "int8": 9, "int4": 6, "cuda": 64}
FIRST_FRACTION = 0.6  # of those nodes, at most, in the first tree
# Standard deviations, of log-seconds.
SIZE_STD = 0.02  # from one size to the next
RISE_STD = 0.5  # the same, as a fraction of the rise that was assumed
PASS_STD = 0.2
NOISE = 0.08  # of one timing
DRIFT = 0.04  # of the machine, in a step
MEMORY = 2000  # steps, over which the costs may change by as much as their prior uncertainty
MAX_RESIDUAL = 2.5  # standard deviations; a slower step was held up by another process
FIRST_CALIBRATION = 0.9
CALIBRATION_RATE = 0.01
TABLE_BONUS = 0.07  # rejected nodes fill the tables too, which is worth this * log(nodes) tokens
BATCH_MARGIN = 0.08  # tokens a sequence; a batch soon shrinks, and its shapes are recorded anew
# Fractions of the time that go to exploring.
PROBING = 0.001  # for each shape that is not chosen, to time it again
FIRST_PROBING = 0.2  # for plain steps, until they have been timed; less where a new shape is costly
FIRST_TIMINGS = 2
RETRYING = 0.004  # for drafting that has not paid
# Credit is the time, in plain steps, that drafting may still lose before it pauses.
FIRST_CREDIT = 0.5
MAX_CREDIT = 4.0
RESUMING_CREDIT = 0.1


class Shape(NamedTuple):
    batch: int
    nodes: int
    passes: int = 1


class Costs:
    """Each shape's seconds at one batch size, by a Kalman filter over their logarithms.

    Timings are noisy, and the machine's speed drifts by more than sizes differ. The filter divides
    each residual among its possible causes by their uncertainty. So only a change of shape tells
    shapes apart, and one timing also updates the sizes next to it.
    """

    def __init__(self, batch: int, free_nodes: int, pass_fraction: float = 1.0) -> None:
        self.counts = Counter[Shape]()
        # The state is the log-seconds of each size, and then the exponent of the passes.
        assumed = np.log(np.hypot(1, batch * np.array(SIZES) / free_nodes))
        # Each source of uncertainty is a row, saying how far it may move each part of the state.
        machine = np.append(np.ones(len(SIZES)), 0)
        rises = np.diff(assumed, prepend=assumed[0])[:, None]
        stairs = np.triu(np.tile(machine, (len(SIZES), 1))) * (SIZE_STD + RISE_STD * rises)
        slope = RISE_STD * np.append(assumed - assumed[0], 0)
        causes = np.vstack([stairs, slope, PASS_STD * (1 - machine)])
        alike = np.outer(machine, machine)
        # Lists are faster here, since each step evicts numpy's code from the CPU's cache.
        self.logs: list[float] = [*assumed.tolist(), math.log2(1 + pass_fraction)]
        self.covariance: list[list[float]] = (alike + causes.T @ causes).tolist()
        self.drift: list[list[float]] = (DRIFT**2 * alike + causes.T @ causes / MEMORY).tolist()

    def seconds(self, shape: Shape) -> float:
        return math.exp(self.logs[_size_index(shape)] + self.logs[-1] * math.log(shape.passes))

    def record(self, shape: Shape, seconds: float) -> None:
        residual = math.log(seconds / self.seconds(shape))
        if not self.counts:
            self.logs[:-1] = [log + residual for log in self.logs[:-1]]
        elif shape in self.counts:  # a first call is slow, as when it captures a graph
            self._update(_size_index(shape), math.log(shape.passes), residual)
        self.counts[shape] += 1

    def _update(self, size: int, log_passes: float, residual: float) -> None:
        spread = [row[size] + log_passes * row[-1] for row in self.covariance]
        variance = spread[size] + log_passes * spread[-1] + NOISE**2
        residual = min(residual, MAX_RESIDUAL * math.sqrt(variance))
        for i, (row, drift) in enumerate(zip(self.covariance, self.drift, strict=True)):
            gain = spread[i] / variance
            self.logs[i] += gain * residual
            for j, each in enumerate(spread):
                row[j] += drift[j] - gain * each


def _at_most(nodes: float) -> int:
    return max(size for size in SIZES if size <= max(nodes, 1))


def _size_index(shape: Shape) -> int:
    return min(bisect_left(SIZES, shape.nodes), len(SIZES) - 1)


class Pacer:
    def __init__(self) -> None:
        self.free_nodes = FREE_NODES["cpu"]
        self.pass_fraction = 1.0  # of the layers, which a second pass runs again
        self.setup_s = 0.0  # what a shape's first step costs on top
        self.costs: dict[int, Costs] = {}
        self.regrets = defaultdict[Shape, float](float)  # tokens that each could have added
        self.shape = Shape(1, 1)  # of the step under way
        self.expected_tokens = 1.0  # from that step's tree
        self.paused = False
        self.credit = FIRST_CREDIT
        # Deep guesses are accepted less often than predicted, so each level is scaled by this.
        self.calibration = FIRST_CALIBRATION
        # Running means of a step: a sequence's tokens, and the time in plain steps.
        self.emitted = self.spent = 0.0

    @property
    def rate(self) -> float:
        """Recent tokens a second, which turns a cost in time into a cost in tokens."""
        batch = self.shape.batch
        return self._rate(batch) if batch in self.costs else 0.0

    def _rate(self, batch: int) -> float:
        speedup = max(self.emitted / self.spent, 1.0)
        return speedup * batch / self.costs[batch].seconds(Shape(batch, 1))

    def should_pause(self, batch: int) -> bool:
        self.paused = self.credit < (RESUMING_CREDIT if self.paused else 0.0)
        if self.paused:
            self.shape = Shape(batch, 1)
        return self.paused

    def most_nodes(self, batch: int) -> int:
        """A tree at most doubles from one step to the next."""
        return _at_most(max(2 * self.shape.nodes, self.free_nodes / batch))

    def _first_nodes(self, batch: int) -> int:
        return _at_most(FIRST_FRACTION * self.free_nodes / batch)

    def usual_nodes(self, least: int) -> int:
        """The size that is chosen most."""
        costs = self.costs.get(self.shape.batch)  # none, if its first step was interrupted
        counts = costs.counts if costs else {}
        sizes = [shape for shape in counts if shape.nodes >= least]
        return max(sizes, key=counts.__getitem__).nodes if sizes else self._first_nodes(1)

    def choose(self, expected: Mapping[Shape, float]) -> Shape:
        """From each shape's expected tokens; the first of several is a plain step's."""
        plain = next(iter(expected))
        shape = first = Shape(plain.batch, self._first_nodes(plain.batch))
        if plain.batch in self.costs and len(expected) > 1:
            shape = self._best(expected, first)
        elif first not in expected:
            shape = plain
        self.shape = shape
        self.expected_tokens = expected[shape]
        return shape

    def _best(self, expected: Mapping[Shape, float], first: Shape) -> Shape:
        """The timed shape whose expected tokens exceed its cost by most.

        Another shape is tried once its regret covers the cost of trying it. Its regret grows by
        what it would have gained at each step, and by a small allowance.
        """
        plain = next(iter(expected))
        batch = plain.batch
        costs = self.costs[batch]
        rate = self._rate(batch)
        gains = {}
        for shape, tokens in expected.items():
            bonus = TABLE_BONUS * math.log(shape.nodes)  # once: a batch fills the tables anyway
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
            if is_new and shape.nodes > best.nodes:  # the bonus comes too late to repay a setup
                lead -= TABLE_BONUS * math.log(shape.nodes / best.nodes)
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
            self.costs[batch] = Costs(batch, self.free_nodes, self.pass_fraction)
        costs = self.costs[batch]
        costs.record(shape, max(seconds - drafting_s, seconds / 100, 1e-9))
        # Less noisy than `seconds`.
        plain_steps = (costs.seconds(shape) + drafting_s) / costs.seconds(Shape(batch, 1))
        self.emitted += (emitted / batch - self.emitted) / 50
        self.spent += (plain_steps - self.spent) / 50
        if self.paused:
            self.credit += RETRYING
            return
        error = emitted / self.expected_tokens - 1
        self.calibration = min(self.calibration * math.exp(CALIBRATION_RATE * error), 1.0)
        # By what was expected, since luck would swing the credit far more than drafting costs.
        tokens = self.expected_tokens / batch
        self.credit = min(max(self.credit + tokens - plain_steps, -RESUMING_CREDIT), MAX_CREDIT)
