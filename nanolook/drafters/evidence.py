"""What `auto` keeps of the past, and the weight that each kind of evidence starts with.

To try an idea, add a line to SOURCES. kernels/tables.py has the arithmetic.
"""

import zlib
from typing import NamedTuple

import numpy as np
import torch

from nanolook.errors import require
from nanolook.kernels.runtime.memory import big_zeros
from nanolook.kernels.tables import (
    ACCEPTED,
    CONTEXT,
    DRAFT,
    MAX_SOURCES,
    NODE,
    TEXT,
    WAYS,
    WIDTH,
    Tables,
)

BUCKETS = 1 << 15  # 36 MiB


class Source(NamedTuple):
    """What followed `length` tokens, which end `skip` tokens before the one to be guessed."""

    # TEXT: the token that really did. NODE: what the model predicted, at any node that it computed.
    # ACCEPTED: the same, at accepted nodes alone. DRAFT: what a draft model predicted.
    kind: int
    length: int
    skip: int = 0
    memory: int = 4  # about how many of a context's latest observations count
    kept: bool = False  # it serves later sequences too

    @property
    def seed(self) -> int:
        """Names it in a file, wherever it stands in SOURCES."""
        return zlib.crc32(np.array(self, "<i8").tobytes())


# Where each source's two (a, b, c) start: `expect`, in kernels/tables.py, says what they mean.
# One event reaches several sources, so some weights are negative: they undo counting it twice.
SOURCES = {
    Source(TEXT, 1): (1.2, 0.4, -0.2, -0.1, -1.4, -0.3),
    Source(TEXT, 2): (0.7, 1.5, -0.3, 0.2, -0.2, 0.4),
    Source(TEXT, 4): (0.2, 1.5, 0.2, -0.7, -0.7, 0.5),
    Source(TEXT, 8): (0.4, 1.6, 0.3, -0.7, -0.5, 0.0),
    Source(NODE, 0, memory=16): (-0.4, 2.8, 0.2, 0.2, 2.5, 0.1),  # what the last tree had in mind
    Source(NODE, 1): (0.7, 2.5, 0.3, 0.2, 2.0, 0.1),
    Source(NODE, 2): (0.6, -1.3, 0.0, 0.1, -1.0, 0.3),
    Source(NODE, 2, skip=1, memory=2): (0.2, 1.8, -0.1, 0.2, 0.0, 0.1),  # after a wrong guess
    Source(ACCEPTED, 0, memory=1): (0.4, -1.0, -0.1, 0.5, -0.9, 0.0),  # runners-up come late
    Source(ACCEPTED, 1): (0.4, -2.8, -0.1, 0.4, -1.0, 0.2),
    Source(ACCEPTED, 3): (-0.4, -3.9, 0.0, -0.4, -0.3, 0.2),
    Source(NODE, 1, memory=32, kept=True): (0.5, 0.9, -0.2, -0.1, 0.6, 0.3),
    Source(NODE, 2, memory=16, kept=True): (0.4, 1.0, 0.2, -0.2, 1.3, 0.1),
    Source(ACCEPTED, 3, memory=16, kept=True): (0.9, 0.8, 0.0, -0.4, 1.2, -0.1),
    Source(ACCEPTED, 6, kept=True): (0.1, 3.2, 0.9, -1.2, -0.1, 0.5),
    Source(DRAFT, CONTEXT, memory=1): (2.5, 5.0, 0.0, 0.0, 0.0, 0.0),
}
NOISE_WEIGHT = 0.5
NONE_WEIGHT = 3.2
BESIDE_DRAFT = 0.25  # of their usual weights, what the others start with beside a draft model


class Evidence:
    """All that `auto` has learned. Several drafters may share one, in turn."""

    def __init__(self) -> None:
        fit = all(source.length + source.skip <= CONTEXT and source.memory for source in SOURCES)
        require(
            fit and len(SOURCES) <= MAX_SOURCES,
            f"use at most {MAX_SOURCES} sources, each with a memory, within {CONTEXT} tokens",
        )
        self.sources = list(SOURCES)
        rows = [(s.seed, s.kind, s.kept, s.length, s.skip, s.memory) for s in self.sources]
        self.tables = Tables(
            sources=np.array(rows, np.int64),
            keys=_zeros(np.uint64),
            counts=_zeros(np.uint32, 2),
            tokens=_zeros(np.int32, WIDTH),
            probs=_zeros(np.float32, WIDTH),
        )
        self.weights = _first_weights()
        self.sequences = 0

    def forget(self) -> None:
        self.tables.keys.fill(0)
        self.tables.counts.fill(0)
        self.weights[:] = _first_weights()


def _zeros(dtype: type, *shape: int) -> np.ndarray:
    memory = big_zeros([BUCKETS, WAYS, *shape, np.dtype(dtype).itemsize], torch.uint8, "cpu")
    return memory.numpy().view(dtype).reshape(BUCKETS, WAYS, *shape)


def _first_weights() -> np.ndarray:
    """[2, S + 1, 2, 3]."""
    alone = np.array([*SOURCES.values(), (NOISE_WEIGHT, 0, NONE_WEIGHT, 0, 0, 0)], np.float32)
    scales = [1.0 if source.kind == DRAFT else BESIDE_DRAFT for source in SOURCES]
    beside = alone * np.array([*scales, 1.0], np.float32)[:, None]
    return np.stack([alone, beside]).reshape(2, -1, 2, 3)
