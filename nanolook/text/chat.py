"""From a conversation to token ids, for generating and for training."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from nanolook.errors import UserError, notice_once, require
from nanolook.storage.files import require_text
from nanolook.text import declared
from nanolook.text.long_text import encode_after, encode_more, encode_whole
from nanolook.text.rendering import Rendering
from nanolook.text.template import Message, Template, Tools, new_sandbox, token_variables
from nanolook.text.thoughts import Thoughts
from nanolook.text.tokenizer import Tokenizer
from nanolook.text.tool_calls import ToolForm, find_form
from nanolook.text.variables import RESERVED

Variables = dict[str, Any] | None  # what else a template reads, such as enable_thinking
PLAIN_PROMPT = "Assistant:"
# An earlier answer keeps the end token that it was trained with, so a conversation is one sample.
PLAIN = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: "
    "{{ message['content'] | trim }}{{ eos_token if message['role'] == 'assistant' }}\n"
    "{% endfor %}{{ '" + PLAIN_PROMPT + "' if add_generation_prompt }}"
)


def has_template(tokenizer: Tokenizer) -> bool:
    return bool(declared.stored_template(tokenizer.settings))


def _has_calls(messages: Sequence[Message]) -> bool:
    return any(message.get("tool_calls") for message in messages)


@dataclass(frozen=True)
class Sample:
    """A conversation to train on. It ends with an answer."""

    ids: list[int]
    answers: list[range]  # positions in `ids`; each range includes its end token


class ChatTemplate:
    """`system` and `variables` are defaults, which a conversation's own replace."""

    def __init__(
        self, tokenizer: Tokenizer, system: str | None = None, variables: Variables = None
    ) -> None:
        self.tokenizer = tokenizer
        self.variables = variables or {}
        self.sandbox = new_sandbox()
        self._system_turn = [] if system is None else [{"role": "system", "content": system}]
        stored = partial(declared.stored_template, tokenizer.settings)
        self._source = stored() or PLAIN
        self._tools_source = stored("tool_use") or self._source
        if self._source is PLAIN:
            notice_once("note: the checkpoint has no chat template; using 'User: ... Assistant:'")
        self._compiled: dict[str, tuple[Template, Thoughts]] = {}
        self._forms: dict[str, ToolForm | None] = {}
        self._reserved = RESERVED.union(self.sandbox.globals, token_variables(tokenizer))
        self.require_read(self.variables)

    def require_read(self, names: Iterable[str]) -> None:
        for name in names:
            require(self._reads(name), f"{self._unread(name)}; correct its name, or remove it")

    def _compile(self, source: str) -> tuple[Template, Thoughts]:
        if source not in self._compiled:
            template = Template(source, self.tokenizer, self.sandbox)
            self._compiled[source] = template, Thoughts(template)
        return self._compiled[source]

    def _reads(self, name: str) -> bool:
        require(name not in self._reserved, f"{name} cannot be a template variable; remove it")
        sources = (self._source, self._tools_source)
        return any(name in self._compile(source)[0].reads for source in sources)

    @staticmethod
    def _unread(name: str) -> str:
        return f"the chat template does not read the variable {name!r}"

    def _prepare(
        self, messages: Sequence[Message], tools: Tools, variables: Variables
    ) -> tuple[Rendering, list[Message]]:
        """The conversation's template, and its messages as that template takes them."""
        for name in variables or {}:
            if not self._reads(name):
                notice_once(f"note: {self._unread(name)}, which a conversation sets")
        variables = self.variables | (variables or {})
        if not (messages and messages[0].get("role") == "system"):
            messages = [*self._system_turn, *messages]
        everything = json.dumps([messages, tools, variables], ensure_ascii=False, default=str)
        require_text(everything, "the conversation")
        source = self._tools_source if tools else self._source
        template, thoughts = self._compile(source)
        form = None
        if tools or _has_calls(messages):
            if source not in self._forms:
                self._forms[source] = find_form(partial(template.render, variables=variables))
            form = self._forms[source]
            is_usable = form or not _has_calls(messages)
            require(is_usable, "the chat template garbles a tool call's arguments; use another")
        prepared = [thoughts.for_template(m) if m["role"] == "assistant" else m for m in messages]
        return Rendering(template, thoughts, form, tools or None, variables), prepared

    def ids_of(self, text: str) -> list[int]:
        """The ids of what `render` has given."""
        # A checkpoint's own template writes BOS where it wants one.
        prefix = self.tokenizer.prefix if self._source is PLAIN else []
        return prefix + encode_whole(self.tokenizer.encode_chat, text)

    def encode(
        self, messages: Sequence[Message], tools: Tools = None, variables: Variables = None
    ) -> list[int]:
        """The conversation's ids, up to where the assistant speaks next."""
        return self.ids_of(self.render(messages, tools, variables))

    def render(
        self, messages: Sequence[Message], tools: Tools = None, variables: Variables = None
    ) -> str:
        """The same as text, in which the template's own special tokens are marked."""
        rendering, turns = self._prepare(messages, tools, variables)
        text = rendering.prompt(turns)
        rendering.require_shown(turns, _has_calls(turns))
        return text

    def ask(self, text: str) -> list[int]:
        return self.encode([{"role": "user", "content": text}])

    def _first_added_token(self, text: str) -> str:
        """The first added token that the text spells, or an empty string."""
        found = [mark for mark in self.tokenizer.added if mark in text and mark.strip()]
        return min(found, key=lambda mark: (text.index(mark), -len(mark)), default="")

    @property
    def end_id(self) -> int | None:
        """The token that ends an answer: the first that the template adds to one, or else EOS."""
        after = ""
        with suppress(UserError):  # the template may still work for other conversations
            rendering, turns = self._prepare([{"role": "user", "content": "Hello"}], None, None)
            _, after = rendering.around_answer(turns)
        return self.tokenizer.added.get(self._first_added_token(after), self.tokenizer.eos_id)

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
        rendering, turns = self._prepare(messages, tools, variables)
        first = len(turns) - len(messages) + 1  # an answer needs a turn before it
        trained = [
            i
            for i in range(first, len(turns))
            if turns[i]["role"] == "assistant" and turns[i].get("weight") != 0
        ]
        if not trained:
            return
        rendering.require_shown(turns[: trained[-1]], _has_calls(turns))
        sample = Sample([], [])
        asked = ""
        prompt: list[int] = []
        for i in trained:
            earlier = asked
            asked = rendering.prompt(turns[:i])
            prompt = self._extended(prompt, earlier, asked)
            require(prompt, "the chat template gives no token before the first answer; use another")
            if prompt[: len(sample.ids)] != sample.ids:
                yield sample
                sample = Sample([], [])
            ids = prompt + self._answer_ids(asked, *rendering.answer(asked, turns[:i], turns[i]))
            sample = Sample(ids, [*sample.answers, range(len(prompt), len(ids))])
        yield sample

    def _extended(self, ids: list[int], earlier: str, text: str) -> list[int]:
        """The ids of `text`. Where it continues `earlier`, whose `ids` we have, those are kept."""
        if earlier and text.startswith(earlier):
            more = encode_more(self.tokenizer.encode_chat, earlier, text[len(earlier) :])
            if more is not None:
                return ids + more
        return self.ids_of(text)

    def _answer_ids(self, asked: str, text: str, after: str) -> list[int]:
        """The ids up to and including the end token. `after` is what follows an ordinary answer."""
        mark = self._first_added_token(after)
        end = self.tokenizer.added.get(mark, self.tokenizer.eos_id)
        if end is None:
            raise UserError("nothing can end an answer; give the tokenizer an eos_token")
        text = text.removesuffix(after.partition(mark)[2] if mark else after)
        if mark and text.rstrip().endswith(mark):  # other spaces may follow a tool call
            text = text.rstrip()
        encode = self.tokenizer.encode_chat
        ids = encode_more(encode, asked, text)
        if ids is None:  # a token spans the prompt and the answer, which no model could write
            ids = encode_after(encode, "\n", text)
        return ids if ids[-1:] == [end] else [*ids, end]
