"""Chat templates. A checkpoint's template is untrusted, so it runs in Jinja's sandbox."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nanolook.errors import UserError, first_line, notice_once, require
from nanolook.text import declared
from nanolook.text.long_text import encode_after, encode_whole
from nanolook.text.tokenizer import Tokenizer

Message = dict[str, Any]  # role and content, and whatever else a template reads
Tools = list[Any] | None
Variables = dict[str, Any] | None  # what else a template reads, such as enable_thinking
PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}\n"
    "{% endfor %}Assistant:"
)
_PLACEHOLDER = {"role": "assistant", "content": "\ue000"}  # shows where a template puts an answer


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


class _GenerationTag(Extension):
    """transformers marks answers with this tag. We find them without it, so it does nothing."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def has_template(tokenizer: Tokenizer) -> bool:
    return bool(declared.stored_template(tokenizer.folder, tokenizer.settings))


@dataclass(frozen=True)
class Sample:
    """A conversation to train on. It ends with an answer."""

    ids: list[int]
    answers: list[range]  # positions in `ids`; each range includes its end token


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, system: str | None = None, variables: Variables = None
    ) -> None:
        self.tokenizer = tokenizer
        self.variables = variables or {}
        self._system_turn = [] if system is None else [{"role": "system", "content": system}]
        stored = partial(declared.stored_template, tokenizer.folder, tokenizer.settings)
        self._source = stored() or PLAIN
        self._tools_source = stored("tool_use")
        if self._source is PLAIN:
            notice_once("note: the checkpoint has no chat template; using 'User: ... Assistant:'")
        self.sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        self.sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        self.sandbox.globals["raise_exception"] = _raise_exception
        self.sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        self._compile = lru_cache(2)(self.sandbox.from_string)
        named = declared.named_tokens(tokenizer.settings)
        self._named = {role: token.content for role, token in named.items()}
        self._named |= {f"{r}_token": tokenizer.spelling(r) for r in ("bos", "eos", "unk", "pad")}
        self._named = {k: v for k, v in self._named.items() if v or k in ("bos_token", "eos_token")}

    def _render(
        self,
        messages: Sequence[Message],
        as_prompt: bool,
        tools: Tools = None,
        variables: Variables = None,
    ) -> str:
        has_system = any(each.get("role") == "system" for each in messages[:1])
        try:
            return self._compile((tools and self._tools_source) or self._source).render(
                messages=[*([] if has_system else self._system_turn), *messages],
                add_generation_prompt=as_prompt,
                tools=tools,
                documents=None,
                **self._named | self.variables | (variables or {}),
            )
        except Exception as error:  # a template can raise anything
            cause = first_line(error)
            raise UserError(f"the chat template failed ({cause}); fix it or the chat") from None

    def _ids(self, text: str) -> list[int]:
        # A checkpoint's own template writes BOS where it wants one.
        if self._source is PLAIN:
            return self.tokenizer.encode(text)
        return encode_whole(self.tokenizer.encode_marked, text)

    def encode(
        self, messages: Sequence[Message], tools: Tools = None, variables: Variables = None
    ) -> list[int]:
        """The conversation's ids, up to where the assistant speaks next."""
        return self._ids(self._render(messages, True, tools, variables))

    def ask(self, text: str) -> list[int]:
        return self.encode([{"role": "user", "content": text}])

    def _first_added_token(self, text: str) -> str:
        """The first added token that the text spells, or an empty string."""
        found = [mark for mark in self.tokenizer.added if mark.strip() and mark in text]
        return min(found, key=lambda mark: (text.index(mark), -len(mark)), default="")

    @property
    def end_id(self) -> int | None:
        """The token that ends an answer: the first that the template adds to one, or else EOS."""
        text = ""
        with suppress(UserError):  # the template may still work for other conversations
            text = self._render([{"role": "user", "content": "Hello"}, _PLACEHOLDER], False)
        mark = self._first_added_token(text.partition(_PLACEHOLDER["content"])[2])
        return self.tokenizer.added.get(mark, self.tokenizer.eos_id)

    def ending(self, eos: Sequence[int]) -> tuple[int, ...]:
        """`eos`, and the template's own end token, which a checkpoint may not list there."""
        own = self.end_id
        return tuple(eos) if own is None else (*eos, own)

    def samples(
        self, messages: Sequence[Message], tools: Tools = None, variables: Variables = None
    ) -> Iterator[Sample]:
        """Training samples, in which each answer follows exactly the ids that `encode` gives.

        Most templates only append to the earlier turns, so the conversation is one sample. Where a
        template rewrites earlier turns, as Qwen3's does, a new sample starts.
        """
        sample = Sample([], [])
        for i, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0 or i == 0:
                continue
            prompt, answer = self._turn(messages[:i], message, tools, variables)
            if prompt[: len(sample.ids)] != sample.ids:
                yield sample
                sample = Sample([], [])
            ids = prompt + answer
            sample = Sample(ids, [*sample.answers, range(len(prompt), len(ids))])
        if sample.ids:
            yield sample

    def _answer_text(
        self,
        asked: str,
        earlier: Sequence[Message],
        message: Message,
        tools: Tools,
        variables: Variables,
    ) -> tuple[str, str]:
        """What a model must write after `asked`, and the added token that ends it, if any."""
        whole = self._render([*earlier, message], False, tools, variables)
        shown = self._render([*earlier, _PLACEHOLDER], False, tools, variables)
        before, content, after = shown.partition(_PLACEHOLDER["content"])
        require(content, "the chat template leaves out the assistant's turns; use another")
        if has_calls := bool(message.get("tool_calls")):
            without = {key: value for key, value in message.items() if key != "tool_calls"}
            is_shown = whole != self._render([*earlier, without], False, tools, variables)
            require(is_shown, "the chat template leaves out tool_calls; write them in the content")
        if whole.startswith(asked):
            text = whole.removeprefix(asked)
        elif asked.startswith(before) and not has_calls:
            # The prompt already starts the answer, as with <think>. Such templates drop a stored
            # turn's reasoning, so the text is taken from the message itself.
            begun = asked.removeprefix(before)
            text = message["content"].lstrip()
            if not text.startswith(begun.strip()):
                notice_once(f"note: prompts end with {begun!r}; some answers do not start with it")
            text = text.removeprefix(begun.strip()).lstrip() + after
        else:  # a space that leads up to the answer is part of it
            before = before if asked.endswith(" ") else before.rstrip(" ")
            text = whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071 (no paths)
        mark = self._first_added_token(after)
        return text.removesuffix(after.partition(mark)[2] if mark else after), mark

    def _turn(
        self, earlier: Sequence[Message], message: Message, tools: Tools, variables: Variables
    ) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and those of the answer up to and including its end token."""
        asked = self._render(earlier, True, tools, variables)
        text, mark = self._answer_text(asked, earlier, message, tools, variables)
        end = self.tokenizer.added.get(mark, self.tokenizer.eos_id)
        if end is None:
            raise UserError("nothing can end an answer; give the tokenizer an eos_token")
        prompt = self._ids(asked)
        require(prompt, "the chat template gives no token before the first answer; use another")
        both = self._ids(asked + text)
        answer = both[len(prompt) :]
        if both[: len(prompt)] != prompt:  # a token spans both, which no model could write
            answer = encode_after(self.tokenizer.encode_marked, "\n", text)
        return prompt, answer if answer[-1:] == [end] else [*answer, end]
