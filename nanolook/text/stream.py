"""Turns tokens into text while they are being generated."""

import itertools
from collections.abc import Sequence

from nanolook.text.base import Tokenizer

MAX_PENDING = 64  # tokens; bytes that have made no character by then never will
_INCOMPLETE = "\ufffd"  # what a part of a UTF-8 character decodes to


class TextStream:
    """Gives out whole characters only, and no part of a stop string.

    A special token gives no text, but a stop string can match its spelling.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.decode = tokenizer.decode
        self.stop = stop
        self.stopped = False
        self._spellings = {i: text for text, i in tokenizer.special.items()} if stop else {}
        # Whether a token's text starts with a space depends on what precedes it.
        self.context = list(prompt[-1:])
        if _INCOMPLETE in self.decode(self.context):
            self.context = tokenizer.encode_plain("a")
        self.pending: list[int] = []  # tokens that end in the middle of a character
        self.held = ""  # text that may turn out to start a stop string
        self._is_shown: list[bool] = []  # for each held character; false in a special token

    def push(self, token: int | None, last: bool) -> str:
        """Returns the text that has become certain or, with `last`, all that is left."""
        spelling = ""
        if token is not None:
            self.pending.append(token)
            spelling = self._spellings.get(token, "")
        new = self._pending_text()
        can_wait = not last and not spelling and len(self.pending) < MAX_PENDING
        waits = can_wait and new.endswith(_INCOMPLETE)
        if waits:
            new = new.rstrip(_INCOMPLETE)

        text = self.held + new + spelling
        is_shown = self._is_shown + [True] * len(new) + [False] * len(spelling)
        if stops := [text.index(stop) for stop in self.stop if stop in text]:
            self.stopped = True
            return "".join(itertools.compress(text[: min(stops)], is_shown))
        if waits:
            return ""

        self.context = self.pending if new else (self.context + self.pending)[-MAX_PENDING:]
        self.pending = []
        certain = len(text) if last else len(text) - self._partial_stop(text)
        self.held = text[certain:]
        self._is_shown = is_shown[certain:]
        return "".join(itertools.compress(text[:certain], is_shown))

    def _pending_text(self) -> str:
        before = self.decode(self.context)
        text = self.decode(self.context + self.pending)
        return text[len(before) :] if text.startswith(before) else self.decode(self.pending)

    def _partial_stop(self, text: str) -> int:
        """The length of the longest end of `text` that is the start of a stop string."""
        lengths = (n for stop in self.stop for n in range(1, len(stop)) if text.endswith(stop[:n]))
        return max(lengths, default=0)


def spell(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Like `decode`, but with the special tokens spelled out."""
    return "".join(spell_each(tokenizer, ids))


def spell_token(tokenizer: Tokenizer, token: int) -> str:
    """It is decoded after a word, since a tokenizer may drop the space that starts a text."""
    return spell_each(tokenizer, [token], tokenizer.encode_plain("a"))[0]


def spell_each(tokenizer: Tokenizer, ids: Sequence[int], after: Sequence[int] = ()) -> list[str]:
    """The text that each token adds. A character belongs to the token that completes it."""
    stream = TextStream(tokenizer, after, ())
    names = {i: text for text, i in tokenizer.special.items()}
    return [
        stream.push(i, last=i in names or count == len(ids)) + names.get(i, "")
        for count, i in enumerate(ids, 1)
    ]
