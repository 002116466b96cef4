"""Rows of a corpus that holds conversations: one to a row, so that none sees another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from nanolook.errors import require
from nanolook.kernels.cross_entropy import IGNORE
from nanolook.kernels.runtime.jit import cdiv
from nanolook.text.tokenizer import Tokenizer, spell
from nanolook.training.data import Split, Tokens

_GRAIN = 16  # a batch's width is a multiple of this, so that few shapes occur
_SHOWN = 200  # characters at each end of a long part of the printed sample


@dataclass(kw_only=True)
class ChatSplit(Split):
    answers: np.ndarray  # those of `tokens`
    rows: np.ndarray  # [rows, 2]: each one's start and stop
    answers_only: bool
    report: str  # what became of the conversations

    @classmethod
    def of(cls, tokens: Tokens, block: int, answers_only: bool, vocab_size: int) -> "ChatSplit":
        answers = tokens.answers
        assert answers is not None
        starts, firsts = np.unique(answers[:, 0], return_index=True)
        stops = np.maximum.reduceat(answers[:, 2], firsts)
        cuts = np.minimum(stops, starts + block + 1)
        kept = (answers[firsts, 1] < cuts) | (not answers_only)
        report = (
            f"{len(starts):,} rows of conversation, the longest of {max(stops - starts):,} tokens"
        )
        require(kept.any(), f"{report}, and no answer starts within a row; raise data.block_size")
        if long := (cuts < stops).sum():
            report += (
                f"; data.block_size ({block}) cuts off the end of {long:,}, "
                f"and {(~kept).sum():,} of those are left out, since no answer remains"
            )
        parts = [np.stack([starts, cuts], 1)[kept]]
        for start, stop in zip([0, *stops], [*starts, len(tokens)], strict=True):
            if stop > start + 1:  # plain text lies between them
                places = np.arange(start, stop - 1, block)
                parts.append(np.stack([places, np.minimum(places + block + 1, stop)], 1))
        rows = np.concatenate(parts)
        return cls(
            tokens, 0, len(tokens), block, None, vocab_size,
            answers=answers, rows=rows[rows[:, 0].argsort()], answers_only=answers_only,
            report=report,
        )  # fmt: skip

    def __len__(self) -> int:
        return len(self.rows)

    def divide(self, share: float) -> tuple[Split, Split]:
        kept = len(self) - (max(int(len(self) * share), 1) if share else 0)
        end = int(self.rows[kept - 1, 1])
        first = replace(self, stop=end, rows=self.rows[:kept])
        return first, replace(self, start=end, rows=self.rows[kept:])

    def describe(self, rows: int) -> str:
        return f"{super().describe(rows)} {len(self)} {self.answers_only}"

    def _read(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and which of them are scored."""
        start, stop = self.rows[row]
        own = self.answers[slice(*np.searchsorted(self.answers[:, 0], [start, start + 1]))]
        scored = np.full(stop - start, not (self.answers_only and len(own)))
        for _, first, last in own:
            scored[first - start : last - start] = True
        ids = self.tokens.read(start, stop)
        self._check(ids)
        return ids, scored

    def batch(self, rows: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """Padded on the right, where no real token sees it, and only as far as these rows need."""
        read = [self._read(row) for row in rows]
        width = min(cdiv(max(len(ids) for ids, _ in read) - 1, _GRAIN) * _GRAIN, self.block)
        both = np.zeros((2, len(rows), width), np.int64)
        both[1] = IGNORE
        for b, (ids, scored) in enumerate(read):
            both[0, b, : len(ids) - 1] = ids[:-1]
            both[1, b, : len(ids) - 1] = np.where(scored, ids, IGNORE)[1:]
        inputs, targets = torch.from_numpy(both).to(device, non_blocking=True)
        return inputs, targets

    def picture(self, tokenizer: Tokenizer) -> str:
        """The first conversation, with «these marks» around what the loss covers."""
        row = int(np.isin(self.rows[:, 0], self.answers[:, 0]).argmax())
        ids, scored = (each.tolist() for each in self._read(row))
        scored[0] = False  # nothing predicts it
        parts = []
        done = 0
        for is_scored, run in groupby(scored):
            before = spell(tokenizer, ids[:done])
            done += len(list(run))
            text = spell(tokenizer, ids[:done])[len(before) :]
            if len(text) > 2 * _SHOWN:
                text = f"{text[:_SHOWN]} … {text[-_SHOWN:]}"
            parts.append(f"«{text}»" if is_scored else text)
        return "".join(parts)
