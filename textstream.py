"""Tokens to text as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence

from nanolook.tokenizer import Tokenizer

MAX_PENDING = 64  # tokens; bytes that have made no character by then never will


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.decode, self.stop, self.stopped = tokenizer.decode, stop, False
        # A token's text depends on what precedes it (a leading space), so some context is kept.
        self.context = list(prompt[-1:])
        if "\ufffd" in self.decode(self.context):
            self.context = tokenizer.encode_plain("a")
        self.pending: list[int] = []  # tokens that end in the middle of a character
        self.held = ""  # text that may turn out to start a stop string

    def push(self, token: int | None, last: bool) -> str:
        """The text that is now certain. With `last`, all that is left."""
        self.pending += [] if token is None else [token]
        before, text = self.decode(self.context), self.decode(self.context + self.pending)
        new = text[len(before) :] if text.startswith(before) else self.decode(self.pending)
        complete = last or not new.endswith("\ufffd") or len(self.pending) >= MAX_PENDING
        text = self.held + (new if complete else new.rstrip("\ufffd"))
        found = [text.index(stop) for stop in self.stop if stop in text]
        if found:
            self.stopped = True
            return text[: min(found)]
        if not complete:
            return ""
        self.context = self.pending if new else (self.context + self.pending)[-MAX_PENDING:]
        self.pending = []
        openings = (n for s in self.stop for n in range(1, len(s)) if text.endswith(s[:n]))
        certain = len(text) - (0 if last else max(openings, default=0))
        self.held = text[certain:]
        return text[:certain]
