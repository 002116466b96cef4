"""The text of a conversation: the prompt for each answer, and what a model must write after it.

What a template does with a field is found by rendering the conversation with a tag in its place.
"""

import os
import re
import secrets
from typing import Any

from nanolook.errors import notice_once, require
from nanolook.text.base import CONTROL
from nanolook.text.template import Message, Template, Tools
from nanolook.text.thoughts import FIELD, FIELDS, Parts, Thoughts
from nanolook.text.tool_calls import ToolForm, edited, function_of

_RANDOM = f"{secrets.randbits(128):039}"  # digits, which no filter changes and no text holds
_OPENING = re.compile(r"<\w+>|\[\w+\]")


def _tag(*place: object) -> str:
    return "-".join(map(str, (_RANDOM, *place, _RANDOM)))


_ANSWER, _THOUGHT, _FILLER = map(_tag, range(3))


def _size(text: str) -> int:
    return sum(map(len, text.split()))


def _continued(begun: str, text: str) -> str:
    """The rest of an answer, where the prompt ends with words that a stored answer lacks."""
    if text.startswith(begun):
        return text.removeprefix(begun).lstrip()
    begun = begun.replace(CONTROL, "")
    if _OPENING.fullmatch(begun):
        end = f"{begun[0]}/{begun[1:]}"
        require(end in text, f"the chat template opens {begun}; write {end} in each answer")
    else:
        notice_once(f"note: prompts end with {begun!r}; some answers do not start with it")
    return text


class _Tags(dict[str, str]):
    """Tags that a text must show, each with what is lost if it does not."""

    def new(self, lost: str) -> str:
        tag = _tag(0, len(self))
        self[tag] = lost
        return tag

    def in_calls(self, message: Message) -> Message:
        """The message with a tag in each call: in its arguments, or else as its name."""
        calls = []
        for call in message.get("tool_calls") or []:
            tag = self.new("tool_calls; use another template, or write them in the content")
            has_arguments = function_of(call).get("arguments")
            fields = {"arguments": {"key": tag}} if has_arguments else {"name": tag}
            calls.append(edited(call, **fields))
        return message | {"tool_calls": calls} if calls else message

    def require_in(self, text: str) -> None:
        for tag, lost in self.items():
            require(tag in text, f"the chat template leaves out {lost}")


class Rendering:
    """A template with one conversation's tools and variables."""

    def __init__(
        self,
        template: Template,
        thoughts: Thoughts,
        form: ToolForm | None,
        tools: Tools,
        variables: dict[str, Any],
    ) -> None:
        self.template = template
        self.thoughts = thoughts
        self.form = form
        self.tools = tools
        self.variables = variables

    def _render(self, messages: list[Message], as_prompt: bool, tools: Tools = None) -> str:
        tools = tools or self.tools
        if self.form and self.form.null_content:
            messages = [self._without_lone_thought(each) for each in messages]
        if self.form:
            messages, tools = self.form.apply(messages, tools)
        return self.template.render(messages, as_prompt, tools, self.variables)

    def _without_lone_thought(self, message: Message) -> Message:
        """DeepSeek's templates write a call only if no content is beside it, not even a thought."""
        is_lone = message.get("tool_calls") and not self.thoughts.split(message).rest.strip()
        return message | {"content": ""} if is_lone else message

    def prompt(self, messages: list[Message]) -> str:
        return self._render(messages, True)

    def require_shown(self, messages: list[Message], has_calls: bool) -> None:
        """Refuses a prompt that would lack an instruction, a tool, a call or a result."""
        tags = _Tags()
        tagged = []
        for message in messages:
            role = message["role"]
            if role not in ("user", "assistant") and message.get("content"):
                lost = f"a {role} message; use another template, or put its text in a user's turn"
                message = message | {"content": tags.new(lost)}
            tagged.append(tags.in_calls(message))
        if tags:
            tags.require_in(self.prompt(tagged))
        if self.tools:
            self._require_tools(messages, has_calls)

    def _require_tools(self, messages: list[Message], has_calls: bool) -> None:
        tools = [edited(tool, name=_tag(1, i)) for i, tool in enumerate(self.tools or [])]
        text = self._render(messages, True, tools)
        if all(function_of(tool)["name"] in text for tool in tools):
            return
        # DeepSeek's templates write calls, but leave the list of tools to the system message.
        message = "the chat template leaves out tools; describe them in the system message instead"
        require(has_calls, message)
        notice_once(f"note: {message}")

    def around_answer(self, earlier: list[Message]) -> tuple[str, str]:
        """The text on each side of an ordinary answer."""
        shown = self._render([*earlier, {"role": "assistant", "content": _ANSWER}], False)
        before, found, after = shown.partition(_ANSWER)
        require(found, "the chat template leaves out the assistant's turns; use another")
        return before, after

    def answer(self, asked: str, earlier: list[Message], message: Message) -> tuple[str, str]:
        """What a model must write after `asked`, and the text that follows an ordinary answer."""
        thoughts = self.thoughts
        message = thoughts.for_template(message, thoughts.mark_ending(asked) == thoughts.start)
        parts = thoughts.split(message)
        before, after = self.around_answer(earlier)
        rest = thoughts.hidden(parts.rest, _FILLER)
        bare = {key: value for key, value in message.items() if key not in FIELDS}
        if message.get("tool_calls"):
            self._require_calls(earlier, bare | {"content": rest})
        if parts.thought is None and not message.get("tool_calls"):
            shown = before + _ANSWER + after
        else:
            shown = self._render([*earlier, self._tagged(message, parts)], False)
        if self._is_right(asked, shown, parts):
            whole = self._render([*earlier, message | {"content": parts.head + rest}], False)
            text = self._past(asked, whole)
        else:  # the template writes a stored answer otherwise than a model would, so we write it
            whole = self._render([*earlier, bare | {"content": rest}], False)
            text = self._rewritten(asked, before, whole, parts)
        text = text.replace(_FILLER, "")
        is_whole = _size(text) >= _size(parts.rest) + _size(parts.thought or "")
        require(is_whole, "the chat template leaves out a part of an answer; use another")
        return text, after

    def _require_calls(self, earlier: list[Message], message: Message) -> None:
        tags = _Tags()
        tagged = tags.in_calls(message)
        if message["content"].strip():
            lost = "the text beside tool_calls; use another template, or remove that text"
            tagged["content"] = tags.new(lost)
        tags.require_in(self._render([*earlier, tagged], False))

    def _tagged(self, message: Message, parts: Parts) -> Message:
        """The answer with tags for its thought and its text, each stored as it was."""
        content = _ANSWER if parts.rest else ""
        if parts.head:
            start = self.thoughts.start if self.thoughts.start in parts.head else ""
            content = start + _THOUGHT + self.thoughts.end + content
        fields = {name: _THOUGHT for name in FIELDS if message.get(name)}
        return message | fields | {"content": content}

    def _is_right(self, asked: str, shown: str, parts: Parts) -> bool:
        """Whether the template continues the prompt, with one thought that is kept and closed."""
        if not shown.startswith(asked.rstrip()):
            return False
        start, end = self.thoughts.start, self.thoughts.end
        text = shown[len(asked.rstrip()) :]
        has_thought = parts.thought is not None
        allowed: dict[str, list[list[str]]] = {  # the answer's marks, by the prompt's last one
            start: [[end]],
            end: [] if has_thought else [[]],
            "": [[start, end], [] if has_thought else [end], []],
        }
        is_balanced = self.thoughts.marks_in(text) in allowed[self.thoughts.mark_ending(asked)]
        return is_balanced and (_THOUGHT in text or not has_thought)

    def _past(self, lead: str, whole: str) -> str:
        """`whole` from where it departs from `lead`, or from the start of a token at that place."""
        if whole.startswith(lead):
            return whole.removeprefix(lead)
        cut = len(os.path.commonprefix([lead, whole]))  # noqa: RUF071 (these are no paths)
        for token in filter(str.strip, self.template.tokenizer.added):
            start = whole.find(token, max(cut - len(token) + 1, 0), cut + len(token) - 1)
            cut = start if 0 <= start < cut else cut
        return whole[len(whole[:cut].removesuffix(CONTROL)) :]

    def _rewritten(self, asked: str, before: str, whole: str, parts: Parts) -> str:
        """`whole` ends with the answer without its thought, and `before` leads up to that."""
        thoughts = self.thoughts
        is_closed = thoughts.mark_ending(asked) == thoughts.end
        lead = thoughts.without_last_marks(before)
        opening = thoughts.without_last_marks(asked)
        begun = opening.removeprefix(lead).strip() if opening.startswith(lead) else ""
        if parts.thought:
            require(
                not is_closed and not begun,
                "an answer has a thought, but the chat template's prompt leaves no room for one; "
                "set the variable that turns thinking on, such as enable_thinking, or remove it",
            )
            require(
                thoughts.is_known,
                f"the chat template leaves out {FIELD}; use another, or write it in the content",
            )
        if not begun and whole.startswith(opening):
            lead = opening
        elif not asked.endswith(" "):  # a space that leads up to the answer is part of it
            lead = lead.rstrip(" ")
        text = thoughts.without_first_marks(self._past(lead, whole))
        if begun:
            text = _continued(begun, text.lstrip())
        head = thoughts.written(parts, asked)
        return head + text.lstrip("\n") if head else text
