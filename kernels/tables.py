"""The arrays behind `auto`: what followed each context, and the tree that this suggests.

`record`, `grow` and `absorb` are the twins of tables.c. They run on the host, whatever the device.
drafters/evidence.py says which contexts are kept, and drafters/adaptive.py when these are called.

Shapes: S sources, R rows, K predicted tokens, V vocabulary.
"""

import ctypes
import heapq
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from nanolook.kernels.runtime import build
from nanolook.kernels.runtime.launch import address_of

# As in tables.c.
CONTEXT = 8  # tokens, newest last
WIDTH = 16  # tokens in an entry
WAYS = 8  # entries in a bucket
KEPT_WAYS = 6  # those that outlive a sequence, so that a long prompt cannot push them out
TEXT, ROW, ACCEPTED, DRAFT = range(4)  # what a source is written from
MIN_SHARE = 0.003
MAX_COUNT = 1 << 20
LEASE = 1024  # steps; a kept entry counts as this much newer each time that it is seen again
MAX_LEASES = 32
MAX_SCORE = 30.0
LEARNING_RATE = 0.02
MAX_SOURCES = 32
MIXER = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio

_VIEW = struct.Struct("6P6ld")


@dataclass(eq=False)
class Tables:
    """One hash table for all the sources. A key's bucket is fixed, and the oldest there makes way.

    An entry is a running mean of the distributions that followed one context.
    """

    sources: ndarray  # [S, 6] int64: seed, kind, kept, length, skip, memory
    keys: ndarray  # [buckets, WAYS] uint64; 0 is free
    counts: ndarray  # [buckets, WAYS, 2] uint32: how often it was written, and when
    tokens: ndarray  # [buckets, WAYS, WIDTH] int32
    shares: ndarray  # [buckets, WAYS, WIDTH] float32; 0 is free
    clock: int = 1  # in steps; the drafter moves it on


class View(NamedTuple):
    """How one sequence sees the tables, at one step."""

    tables: Tables
    owner: int  # tells its own entries from those of other sequences
    weights: ndarray  # [2, S + 1, 2, 3] float32: see `expect`
    vocabulary: int
    noise: Sequence[ndarray] = ()  # the sampler's, [V] float32 for each of the next few positions
    temperature: float = 0.0


class Guesses(NamedTuple):
    """A tree's possible rows, likeliest first, so that every prefix is a tree."""

    contexts: ndarray  # [R, CONTEXT] int32; each ends with its row's token
    parents: list[int]
    depths: list[int]
    chances: list[float]  # of being accepted


def _locate(view: View, source: list[int], context: list[int]) -> tuple[int, int, int | None]:
    """A context's key, its bucket, and its way there if it has an entry."""
    seed, _, kept, length, skip, _ = source
    key = seed if kept else seed + (view.owner << 32)
    for token in (0, *context[CONTEXT - skip - length : CONTEXT - skip]):
        key = (key + token) * MIXER % 2**64
        key ^= key >> 32
    key |= 1
    bucket = (key >> 32) % len(view.tables.keys)
    keys = view.tables.keys[bucket].tolist()
    return key, bucket, keys.index(key) if key in keys else None


def record(view: View, kind: int, contexts: ndarray, tokens: ndarray, shares: ndarray) -> None:
    """Tells every source of one kind what followed contexts [R, CONTEXT]: tokens [R, K] int64."""
    tables = view.tables
    sources = [source for source in tables.sources.tolist() if source[1] == kind]
    for context, *seen in zip(contexts.tolist(), tokens.tolist(), shares.tolist(), strict=True):
        for source in sources:
            _, _, kept, _, _, memory = source
            key, bucket, way = _locate(view, source, context)
            if way is None:
                first, stop = (0, KEPT_WAYS) if kept else (KEPT_WAYS, WAYS)
                way = first + int(tables.counts[bucket, first:stop, 1].argmin())
                tables.keys[bucket, way] = key
                tables.counts[bucket, way] = 0
            entry = bucket, way
            count = min(int(tables.counts[bucket, way, 0]) + 1, MAX_COUNT)
            written = tables.clock + kept * LEASE * min(count - 1, MAX_LEASES)
            tables.counts[entry] = count, written % 2**32
            _blend(tables.tokens[entry], tables.shares[entry], seen, 1 / min(count, memory))


def _blend(tokens: ndarray, shares: ndarray, seen: list[Any], rate: float) -> None:
    """Moves an entry towards what was seen. A new token takes the place of a less likely one."""
    shares *= 1 - rate
    for token, share in zip(*seen, strict=True):
        if share >= MIN_SHARE:
            held = tokens.tolist()
            if token in held:
                shares[held.index(token)] += share * rate
            elif shares[least := shares.argmin()] < share * rate:
                tokens[least] = token
                shares[least] = share * rate


class _Expectation(NamedTuple):
    tokens: ndarray  # [C]: each that any source suggests
    chances: ndarray  # [C], of being the next token. What they lack of 1 is the chance of none
    drafted: int  # which set of weights gave them
    features: ndarray  # [C + 1, S + 1, 2, 3]; the last row is for "none of them"


def expect(view: View, context: list[int], depth: int) -> _Expectation:
    """A softmax over the suggested tokens and "none of them", with scores linear in the weights.

    A source with weights (a, b, c) adds a + b * sqrt(share) to each token that it suggests, and c
    to "none". Its second (a, b, c) counts too, the more so the more often the context was seen.
    After the sources come the weights of the sampler's noise, and of "none" by itself.
    Where a draft model has spoken, all else matters less, so a second set of weights applies.
    """
    tables = view.tables
    sources = tables.sources.tolist()
    places = [_locate(view, source, context)[1:] for source in sources]
    found = [i for i, (_, way) in enumerate(places) if way is not None]
    entries = tuple(np.array([places[i] for i in found], int).reshape(-1, 2).T)
    suggested, shares = tables.tokens[entries], tables.shares[entries]  # [found, WIDTH]
    valid = (shares > 0) & (suggested >= 0) & (suggested < view.vocabulary)
    tokens, candidate = np.unique(suggested[valid], return_inverse=True)
    source = np.array(found, int)[valid.nonzero()[0]]

    features = np.zeros((len(tokens) + 1, len(sources) + 1, 2, 3), np.float32)
    features[candidate, source, 0, 0] = 1
    features[candidate, source, 0, 1] = np.sqrt(shares[valid])
    features[-1, [*found, -1], 0, 2] = 1
    sureness = 1 - tables.counts[entries][:, 0] ** -0.5  # 0 for a context that was seen once
    features[:, found, 1] = features[:, found, 0] * sureness[:, None]
    if depth < len(view.noise):  # the draw adds this very noise to the model's logits
        features[:-1, -1, 0, 0] = view.temperature * view.noise[depth][tokens]

    drafted = int(any(sources[i][1] == DRAFT for i in found))
    scores = features.reshape(len(features), -1) @ view.weights[drafted].ravel()
    odds = np.exp(np.minimum(scores[:-1] - scores[-1], MAX_SCORE))
    return _Expectation(tokens, odds / (1 + odds.sum()), drafted, features)


def grow(view: View, context: list[int], rows: int, max_depth: int) -> Guesses:
    """The likeliest tree of at most `rows` rows after a context."""
    contexts = [context]
    parents = [-1]
    chances = [1.0]
    depths = [0]
    frontier: list[tuple[float, int, int]] = []  # minus the chance, parent, token
    for row in range(rows - 1):
        if depths[row] < max_depth:
            expected = expect(view, contexts[row], depths[row])
            children = zip(expected.tokens.tolist(), expected.chances.tolist(), strict=True)
            for token, chance in children:
                heapq.heappush(frontier, (-chance * chances[row], row, token))
        if not frontier:
            break
        chance, parent, token = heapq.heappop(frontier)
        contexts.append([*contexts[parent][1:], token])
        parents.append(parent)
        chances.append(-chance)
        depths.append(depths[parent] + 1)
    return Guesses(np.array(contexts, np.int32), parents, depths, chances)


def _learn(view: View, context: list[int], depth: int, token: int) -> None:
    """A gradient step on the log-chance of the token that followed."""
    expected = expect(view, context, depth)
    errors = (expected.tokens == token) - expected.chances
    errors = np.append(errors, -errors.sum())
    view.weights[expected.drafted] += LEARNING_RATE * np.tensordot(errors, expected.features, 1)


def absorb(
    view: View, contexts: ndarray, tokens: ndarray, shares: ndarray, path: list[int], new: list[int]
) -> None:
    """All that a step taught: the predictions [R, K] at its rows, and the `new` token that
    followed each row of the accepted `path`.
    """
    for depth, row in enumerate(path):
        _learn(view, contexts[row].tolist(), depth, new[depth])
    for row, token in zip(path, new, strict=True):
        record(view, TEXT, contexts[[row]], np.array([[token]]), np.ones((1, 1)))
        record(view, ACCEPTED, contexts[[row]], tokens[[row]], shares[[row]])
    record(view, ROW, contexts[::-1], tokens[::-1], shares[::-1])  # the likeliest count most


def _describe(view: View) -> bytes:
    """`View` in tables.c."""
    tables = view.tables
    arrays = tables.sources, tables.keys, tables.counts, tables.tokens, tables.shares, view.weights
    sizes = len(tables.sources), len(tables.keys), view.vocabulary, len(view.noise)
    noise = struct.pack(f"{len(view.noise)}P", *map(address_of, view.noise))
    numbers = *sizes, view.owner, tables.clock, view.temperature
    return _VIEW.pack(*map(address_of, arrays), *numbers) + noise


def _predictions(contexts: ndarray, tokens: ndarray, shares: ndarray) -> tuple[object, ...]:
    if not (len(contexts) == len(tokens) and tokens.shape == shares.shape):
        raise ValueError("each context needs one row of tokens, and one of shares")
    arrays: tuple[ndarray, ...] = (
        np.asarray(contexts, np.int32),
        np.asarray(tokens, np.int64),
        np.asarray(shares, np.float32),
    )
    return *tokens.shape, *[array.tobytes() for array in arrays]


def record_c(view: View, kind: int, contexts: ndarray, tokens: ndarray, shares: ndarray) -> None:
    library: Any = build.library()
    library.record(_describe(view), kind, *_predictions(contexts, tokens, shares))


def grow_c(view: View, context: list[int], rows: int, max_depth: int) -> Guesses:
    library: Any = build.library()
    contexts = np.empty((rows, CONTEXT), np.int32)
    contexts[0] = context
    parents = (ctypes.c_int32 * rows)()
    depths = (ctypes.c_int32 * rows)()
    chances = (ctypes.c_float * rows)()
    start = ctypes.c_void_p(address_of(contexts))
    max_depth = min(max_depth, rows)
    rows = library.grow(_describe(view), rows, max_depth, start, parents, depths, chances)
    return Guesses(contexts[:rows], parents[:rows], depths[:rows], chances[:rows])


def absorb_c(
    view: View, contexts: ndarray, tokens: ndarray, shares: ndarray, path: list[int], new: list[int]
) -> None:
    library: Any = build.library()
    steps = struct.pack(f"{2 * len(path)}q", *path, *new)
    library.absorb(_describe(view), *_predictions(contexts, tokens, shares), len(path), steps)
