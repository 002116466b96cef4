"""What a step of each shape costs here, and so which tree pays best, or whether none does.

Cost rises in stairs, not along a line: a few rows hide behind the wait for the weights, and one
more may start a new tile. So each shape is timed for itself, and there are few of them, since a
shape's first step must also be recorded.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

SIZES = (1, 2, 3, 5, 8, 12, 16, 32, 48, 96)  # rows
# Until they are timed: about how many rows cost as much as reading the weights, and a pass's share.
FREE_ROWS = {"cpu": 7, "matrix unit": 24, "cuda": 64}
PASS_COST = 0.7
STEEPENING = 3.0  # how much faster cost may rise past the sizes that were timed
MEMORY = 16  # timings of one shape
DRIFT = 0.4  # the share of a surprise in a step's time that is put down to the machine
MAX_SURPRISE = 2.0  # a step that takes longer than this many times its cost met another process
TABLE_BONUS = 0.05  # rejected rows fill the tables too, which is worth this * log(rows) tokens
# Shares of the time. The first is for each shape that is passed over, to time it again.
PROBING = 0.002
FIRST_PROBING = 0.1  # for plain steps, until they have been timed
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
    """Each shape's seconds at one batch size, as they would be if the machine kept its speed."""

    def __init__(self, free_rows: int) -> None:
        self.free_rows = free_rows
        self.timed: dict[Shape, float] = {}
        self.counts = Counter[Shape]()
        self.slowdown = 1.0  # of all shapes alike, just now: a longer text, or a busy machine
        self.last: Shape | None = None

    def _assumed(self, shape: Shape) -> float:
        rows = math.hypot(1, shape.batch * shape.rows / self.free_rows)
        return rows * (1 + PASS_COST * (shape.passes - 1))

    def seconds(self, shape: Shape) -> float:
        """One that was never timed is priced from the nearest that was."""
        if shape in self.timed:
            return self.timed[shape]
        if not self.timed:
            return self._assumed(shape)
        assumed = self._assumed(shape)
        near = min(self.timed, key=lambda each: abs(math.log(self._assumed(each) / assumed)))
        ratio = assumed / self._assumed(near)
        smaller = [s for s in self.timed if s.rows < near.rows and s.passes == near.passes]
        if smaller and shape.rows > near.rows and shape.passes == near.passes:
            # Where more rows have cost little, they may do so again.
            below = max(smaller)
            slope = math.log(self.timed[near] / self.timed[below], near.rows / below.rows)
            ratio = min(ratio, (shape.rows / near.rows) ** max(STEEPENING * slope, 0.0))
        return self.timed[near] * ratio

    def record(self, shape: Shape, seconds: float) -> None:
        cost = self.seconds(shape) if self.timed else seconds
        count = self.counts[shape]
        # A first call is slow, as when it captures a graph, so it can only lower the price.
        surprise = min(seconds / self.slowdown / cost, MAX_SURPRISE if count else 1.0)
        own = 1 / min(max(count, 1), MEMORY)
        if shape == self.last and count > 2:  # only a change of shape tells shapes apart
            own = 0.0
        self.timed[shape] = cost * surprise**own
        self.slowdown *= surprise ** (DRIFT * (1 - own))
        self.counts[shape] += 1
        self.last = shape


class Pacer:
    def __init__(self) -> None:
        self.free_rows = FREE_ROWS["cpu"]
        self.setup_s = 0.0  # what a shape's first step costs on top
        self.costs: dict[int, Costs] = {}
        self.regrets = defaultdict[Shape, float](float)  # tokens that each could have added
        self.shape = Shape(1, 1)  # of the step under way
        self.promised = 0.0  # tokens, by that step's tree
        self.resting = False
        self.credit = FIRST_CREDIT
        # Running means of a step: the guesses accepted and promised, and its tokens and seconds.
        self.accepted = self.hoped = 0.2
        self.emitted = self.spent = 0.0

    @property
    def trust(self) -> float:
        """The share of a tree's promise that comes true."""
        return self.accepted / self.hoped

    @property
    def rate(self) -> float:
        """Tokens a second, lately. It is what time is worth."""
        return self.emitted / self.spent if self.spent else 0.0

    def should_rest(self, batch: int) -> bool:
        self.resting = self.credit < (WAKING_CREDIT if self.resting else 0.0)
        if self.resting:
            self.fix(Shape(batch, 1), batch)
        return self.resting

    def most_rows(self, batch: int) -> int:
        """Trees at most double."""
        reach = max(2 * self.shape.rows, self.free_rows // batch)
        return max(size for size in SIZES if size <= reach)

    def usual_rows(self, least: int) -> int:
        """The size that is chosen most."""
        counts = self.costs[self.shape.batch].counts if self.costs else {}
        free = max(size for size in SIZES if size <= self.free_rows)
        sizes = [shape for shape in counts if shape.rows >= least]
        return max(sizes, key=counts.__getitem__).rows if sizes else free

    def fix(self, shape: Shape, promised: float) -> None:
        self.shape = shape
        self.promised = promised

    def choose(self, promises: Mapping[Shape, float]) -> Shape:
        """From each shape's expected tokens; the first shape is a plain step's."""
        plain = next(iter(promises))
        costs = self.costs.get(plain.batch)
        if costs:
            shape = self._best(costs, promises)
        else:
            free = [each for each in promises if each.batch * each.rows <= self.free_rows]
            shape = max((each for each in free if each.passes == 1), default=plain)
        self.fix(shape, promises[shape])
        return shape

    def _best(self, costs: Costs, promises: Mapping[Shape, float]) -> Shape:
        """The timed shape whose tokens exceed its price by most, unless another has saved up
        enough to be tried: by what it would have gained, and by an allowance.
        """
        plain = next(iter(promises))
        batch = plain.batch
        rate = max(self.rate * costs.slowdown, batch / costs.seconds(plain))
        trust = self.trust
        gains = {}
        for shape, tokens in promises.items():
            guesses = trust * (tokens - batch) + batch * TABLE_BONUS * math.log(shape.rows)
            gains[shape] = guesses - rate * costs.seconds(shape)
        best = chosen = max(
            (s for s in gains if s in costs.timed), key=gains.__getitem__, default=plain
        )
        for shape, gain in gains.items():
            is_new = shape not in costs.timed
            allowance = FIRST_PROBING if is_new and shape == plain else PROBING
            self.regrets[shape] += max(gain - gains[best], 0.0) + batch * allowance
            stake = gains[best] - gain + is_new * rate * self.setup_s / costs.slowdown
            if shape != best and self.regrets[shape] >= max(stake, 0.0):
                chosen = shape
        self.regrets[chosen] = 0.0
        return chosen

    def record(self, seconds: float, drafting_s: float, emitted: int) -> None:
        """The step took `seconds`, of which the drafter took `drafting_s`."""
        shape = self.shape
        batch = shape.batch
        if batch not in self.costs:
            self.costs[batch] = Costs(self.free_rows)
        costs = self.costs[batch]
        costs.record(shape, max(seconds - drafting_s, seconds / 100, 1e-9))
        spent = costs.timed[shape] * costs.slowdown + drafting_s  # less noisy than `seconds`
        self.emitted += (emitted - self.emitted) / 50
        self.spent += (spent - self.spent) / 50
        if self.resting:
            self.credit += RETRYING
            return
        self.accepted += (emitted - batch + 0.01 - self.accepted) / 100
        self.hoped += (self.promised - batch + 0.01 - self.hoped) / 100
        # By what was expected, since luck would swing the credit far more than drafting costs.
        tokens = 1 + self.trust * (self.promised / batch - 1)
        plain_steps = spent / costs.slowdown / costs.seconds(Shape(batch, 1))
        self.credit = min(max(self.credit + tokens - plain_steps, -WAKING_CREDIT), MAX_CREDIT)
