"""The rows of tokens that a fit learns from, and those that it is judged on."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nanolook.config import ModelConfig
from nanolook.conversion.samples import LENGTH, SampleMaker
from nanolook.errors import notice, require
from nanolook.model import Llama
from nanolook.text.tokenizer import Tokenizer
from nanolook.training.corpus import file_tokens

HELD_OUT = 4  # rows
FEWEST = 4  # rows to fit on
READ_AHEAD = 32  # rows of a file are drawn from this many times as many
OPENINGS = (16, 64, 1)  # batches of rows of one token
PHRASE_RATES = (0.02, 0.08)  # of a row's tokens, the share that its pet phrases replace


@dataclass(frozen=True)
class FitText:
    rows: list[Tensor]  # each [1, T]
    held_out: list[Tensor]
    # A row's first token becomes the sink that most heads look at, so it needs many examples.
    openings: list[Tensor]  # each [B, 1]


def _row_length(config: ModelConfig) -> int:
    context = config.max_position_embeddings
    require(context >= 8, f"max_position_embeddings is {context}; a fit needs 8 or more")
    return 2 * min(LENGTH, context // 2)


def own_text(model: Llama, tokenizer: Tokenizer | None, tokens: int, seed: int) -> FitText:
    half = _row_length(model.config) // 2
    count = max(FEWEST, tokens // (2 * half)) + HELD_OUT
    maker = SampleMaker(model, tokenizer, half, seed)
    samples = [sample.ids for sample in maker.make(2 * count)]
    draw = maker.random
    draw.shuffle(samples)
    rows = []
    for number, (outer, inner) in enumerate(zip(samples[::2], samples[1::2], strict=True)):
        is_held = number < HELD_OUT
        # One sample interrupts the other, so that some heads must look far back.
        cut = half if is_held else draw.randrange(half // 4, half)
        row = outer[:cut] + inner + outer[cut:]
        rows.append(_with_phrases(row, maker) if number % 2 and not is_held else row)
    return _split(rows, draw)


def _with_phrases(row: list[int], maker: SampleMaker) -> list[int]:
    """Real text has names and habits that only its context can teach. Samples have few."""
    draw = maker.random

    def token() -> int:
        return draw.choice([draw.randrange(maker.vocabulary), draw.choice(row)])

    phrases = [[token() for _ in range(draw.randint(1, 3))] for _ in range(draw.randint(1, 3))]
    rate = draw.uniform(*PHRASE_RATES)
    parts = [draw.choice(phrases) if draw.random() < rate else [each] for each in row]
    return list(itertools.chain.from_iterable(parts))[: len(row)]


def file_text(
    files: Sequence[Path],
    text_key: str,
    config: ModelConfig,
    tokenizer: Tokenizer,
    tokens: int,
    seed: int,
) -> FitText:
    """Read as a training corpus is."""
    length = _row_length(config)
    count = max(FEWEST, tokens // length) + HELD_OUT
    parts = (part for file in files for part in file_tokens(file, tokenizer, text_key))
    ids = list(itertools.islice(itertools.chain.from_iterable(parts), READ_AHEAD * count * length))
    tokenizer.require_embedded(max(ids, default=0), config.vocab_size)
    rows = [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]
    needed = (FEWEST + HELD_OUT) * length
    require(
        len(ids) >= needed,
        f"{files[0]} has {len(ids):,} tokens, and a fit needs {needed:,}; "
        "give more text, or --fit alone",
    )
    if len(rows) < count:
        notice(f"note: the text has {len(ids):,} tokens; {count * length:,} would fit better")
    draw = random.Random(seed)
    return _split(draw.sample(rows, min(count, len(rows))), draw)


def _split(rows: list[list[int]], draw: random.Random) -> FitText:
    batches = list(torch.tensor(rows).split(1))
    fitted = rows[HELD_OUT:]
    # Half start as these rows do, and half anywhere, as a block of a longer text does.
    starts = (draw.choice(fitted) for _ in range(torch.Size(OPENINGS).numel()))
    firsts = [draw.choice([row[0], draw.choice(row)]) for row in starts]
    return FitText(
        batches[HELD_OUT:], batches[:HELD_OUT], list(torch.tensor(firsts).view(OPENINGS))
    )
