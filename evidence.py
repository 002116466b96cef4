"""What is known about the token that follows a context, and how far to trust each source."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from operator import itemgetter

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
