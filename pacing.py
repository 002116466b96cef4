"""What a step of each shape costs here, measured while decoding, and whether drafting pays."""

import math
from collections import deque
from statistics import median_low
from typing import NamedTuple

FORGET = 400  # steps; a shape unused for so long is measured afresh
PROBING = 0.01  # the share of time that may go to drafting that loses


class Shape(NamedTuple):
    batch: int
    rows: int  # 0: a plain step, with the drafter at rest
    passes: int = 1


class Pacer:
    def __init__(self) -> None:
        # A step takes level * cost. The level follows what slows all shapes alike: a longer
        # prefix, a busy machine. So shapes that were timed at different moments still compare.
        self.level = 1.0
        self.costs: dict[Shape, float] = {}
        self.samples: dict[Shape, deque[float]] = {}
        self.last_used: dict[Shape, int] = {}
        self.steps = 0
        self.credit = 4.0  # the time that drafting has saved lately, in plain steps
        self.resting = False

    def cost(self, shape: Shape) -> float:
        """A shape not yet timed gets a hopeful guess, so that it is tried: half the growth that
        rows have shown so far. Trees at most double from one trial to the next.
        """
        if shape in self.costs:
            return self.costs[shape]
        plain = Shape(shape.batch, 0)
        timed = [s for s in self.costs if s.batch == shape.batch and len(self.samples[s]) >= 3]
        if shape.rows > 2 * max(2, *(s.rows for s in timed)):
            return math.inf
        smaller = [s for s in timed if s.rows <= shape.rows and s.passes <= shape.passes]
        near = max(smaller, key=lambda s: (s.passes, s.rows))
        rows = max(near.rows, 1)
        yardstick = self.costs[plain] * near.passes
        growth = math.log(max(self.costs[near] / yardstick, 1.0), max(rows, 2)) / 2
        return (
            self.costs[near] * (shape.passes / near.passes) ** 0.7 * (shape.rows / rows) ** growth
        )

    def should_rest(self, batch: int) -> bool:
        """Plain steps are the yardstick, so a few are timed first, and one now and then."""
        plain = Shape(batch, 0)
        timed = len(self.samples.get(plain, ())) >= 3
        self.resting = self.credit < (0.5 if self.resting else 0.0)
        return self.resting or not timed or self.steps - self.last_used[plain] > 100

    def record(self, shape: Shape, seconds: float, emitted: int) -> None:
        if shape not in self.samples:  # the guess outvotes a slow first call
            self.samples[shape] = deque([self.cost(shape)] if shape.rows else [], maxlen=9)
        samples, cost = self.samples[shape], seconds / self.level
        if len(samples) >= 3:
            self.level *= min(max(cost / self.costs[shape], 0.5), 2.0) ** 0.3
        samples.append(cost)
        self.costs[shape] = median_low(samples)
        self.steps += 1
        self.last_used[shape] = self.steps

        spent = self.costs[shape] / self.costs[Shape(shape.batch, 0)]
        self.credit = min(max(self.credit + emitted / shape.batch - spent + PROBING, -5.0), 30.0)
        for old, step in list(self.last_used.items()):
            if old.rows and self.steps - step > FORGET:
                del self.costs[old], self.samples[old], self.last_used[old]
