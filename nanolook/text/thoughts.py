"""An answer's thought: how a record stores it, and the marks that a template puts around it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from nanolook.errors import require
from nanolook.text.base import any_of
from nanolook.text.template import Message, Template

FIELD = "reasoning_content"
FIELDS = (FIELD, "thinking", "reasoning", "thought")  # the names under which templates read it
_USUAL = ("<think>", "</think>")
# Other marks are known by their name, or by the template's cutting an answer at one.
_NAMED = re.compile(r"([<\[◁]\|?)/?([\w:|]*(?:think|thought|reason)\w*\|?[>\]▷])", re.IGNORECASE)
_CUT_AT = re.compile(r"""split\(\s*['"]([<\[]\|?)/(\w{2,}\|?[>\]])['"]""")


@dataclass(frozen=True)
class Parts:
    """An answer's content is `head + rest`."""

    thought: str | None  # None if there is none, not even an empty one
    head: str  # the thought with its marks, unless it is stored in a field of its own
    rest: str


def _marks_of(source: str, added: Mapping[str, int]) -> tuple[str, str] | None:
    """The marks that a template's source has for the start and the end of a thought."""
    if any(mark in source for mark in _USUAL):
        return _USUAL
    for bracket, name in [*_NAMED.findall(source), *_CUT_AT.findall(source)]:
        start = bracket + name
        ends = [f"{bracket}/{name}", start.replace("START", "END"), start.replace("begin", "end")]
        for end in ends:
            if end != start and (end in source or end in added):
                return start, end
    return None


class Thoughts:
    """Reads and writes thoughts for one template."""

    def __init__(self, template: Template) -> None:
        source = template.source
        marks = _marks_of(source, template.tokenizer.added)
        self.in_template = marks is not None
        self.is_known = self.in_template or _USUAL[1] in template.tokenizer.added
        self._spelled = marks or _USUAL
        # The marks around a thought are the template's own, even where a record spells them.
        own = map(template.marked, self._spelled) if self.in_template else self._spelled
        self.start, self.end = own
        self._mark = re.compile(any_of([self.start, self.end]))
        self._fields = [name for name in FIELDS if re.search(rf"[.'\"]{name}\b", source)]

    def for_template(self, message: Message, is_opened: bool = False) -> Message:
        """An answer with its thought where the template looks for it.

        `is_opened` says that the prompt has opened the thought, so that the content need not.
        """
        if thought := next(filter(None, map(message.get, FIELDS)), None):
            require(isinstance(thought, str), "an answer's thought is no text; give it as a string")
            return message | dict.fromkeys([FIELD, *self._fields], thought)
        content = message.get("content") or ""
        start, end = self._spelled
        has_start = content.lstrip().startswith(start)
        if self.end in content or not (has_start or is_opened) or end not in content:
            return message
        content = content.replace(start, self.start, 1) if has_start else content
        return message | {"content": content.replace(end, self.end, 1)}

    def split(self, message: Message) -> Parts:
        content = message.get("content") or ""
        start, end = self._spelled
        has_start = content.lstrip().startswith((start, self.start))
        if message.get(FIELD):
            require(not has_start, f"an answer has a thought in both content and {FIELD}; keep one")
            return Parts(message[FIELD], "", content)
        if not self.in_template:
            return Parts(None, "", content)
        head, found, rest = content.partition(self.end)
        if found and (has_start or start not in head):  # a prompt may have held the start
            rest = rest.lstrip("\n")
            thought = head.lstrip().removeprefix(self.start).strip()
            return Parts(thought, content[: len(content) - len(rest)], rest)
        require(not has_start, f"an answer's {start} is never closed; add {end}, or leave it out")
        return Parts(None, "", content)

    def marks_in(self, text: str) -> list[str]:
        return self._mark.findall(text) if self.in_template else []

    def mark_ending(self, prompt: str) -> str:
        """The mark with which a prompt ends, if it has opened the thought or has closed it."""
        marks = [mark for mark in (self.start, self.end) if prompt.rstrip().endswith(mark)]
        return marks[0] if marks and self.in_template else ""

    def without_last_marks(self, text: str) -> str:
        while mark := self.mark_ending(text):
            text = text.rstrip().removesuffix(mark)
        return text

    def without_first_marks(self, text: str) -> str:
        return (
            re.sub(rf"^(?:\s*(?:{self._mark.pattern}))+\n*", "", text) if self.in_template else text
        )

    def hidden(self, text: str, filler: str) -> str:
        """The text with `filler` inside each mark, so that the template does not cut it there."""
        return self._mark.sub(lambda mark: mark[0][:-1] + filler + mark[0][-1], text)

    def written(self, parts: Parts, prompt: str) -> str:
        """What a model writes after the prompt, up to the end of its thought."""
        mark = self.mark_ending(prompt)
        if mark == self.end or (not mark and parts.thought is None):
            return ""
        if parts.head:
            inside = parts.head.lstrip().removeprefix(self.start)
        else:
            inside = f"\n{(parts.thought or '').strip()}\n{self.end}\n\n"
        if mark == self.start:
            return inside.removeprefix(prompt.rpartition(mark)[2])
        return self.start + inside
