"""Prompts from standard input and from files. Importing this does not import torch."""

from __future__ import annotations

import io
import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanolook.cli.record_settings import settings_in
from nanolook.errors import UserError, naming, require
from nanolook.storage.cells import decoded
from nanolook.storage.files import require_readable
from nanolook.storage.records import DELIMITED, any_case, field_names, format_of, read_records
from nanolook.text.conversations import Conversation, prompt_in
from nanolook.text.spellings import SPELLINGS

if TYPE_CHECKING:
    from nanolook.text.chat import ChatTemplate
    from nanolook.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class PromptRecord:
    where: str  # its file and line, for messages
    prompt: str | list[int] | Conversation
    category: str = "other"
    label: dict[str, Any] = field(default_factory=dict)  # its id, which --json gives back
    settings: dict[str, Any] = field(default_factory=dict)  # for sampling, by their flags' names

    def wrapped(self, template: ChatTemplate | None, chat: bool) -> str | list[int]:
        """A conversation always goes through the template. Text does with `chat`."""
        prompt = self.prompt
        if isinstance(prompt, Conversation):
            assert template
            return template.encode(prompt.messages, prompt.tools, prompt.variables)
        return template.ask(prompt) if template and chat and isinstance(prompt, str) else prompt

    def after(self, answer: str, label: dict[str, Any]) -> list[PromptRecord]:
        """The record that asks the next of its turns, if one is left."""
        if not (isinstance(self.prompt, Conversation) and self.prompt.later):
            return []
        label = label | {"turn": label["turn"] + 1}
        settings = self.settings | {"num_samples": 1}  # each sample goes on by itself
        return [replace(self, prompt=self.prompt.after(answer), label=label, settings=settings)]


def template_for(
    records: list[PromptRecord],
    tokenizer: Tokenizer | None,
    chat: bool,
    system: str | None = None,
    variables: dict[str, Any] | None = None,
) -> ChatTemplate | None:
    """None if nothing is a chat."""
    from nanolook.text.chat import ChatTemplate

    if not (chat or any(isinstance(each.prompt, Conversation) for each in records)):
        return None
    if tokenizer is None:
        raise UserError("chat needs a tokenizer, and the checkpoint has none; give ids")
    return ChatTemplate(tokenizer, system, variables)


def is_piped() -> bool:
    """Whether standard input is a pipe or a file."""
    with suppress(OSError, ValueError, AttributeError):  # it may be closed, or no file
        mode = os.fstat(sys.stdin.fileno()).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False


def read_standard_input() -> str:
    """All of it but one final newline, so that `echo` gives what --prompt would."""
    require(sys.stdin, "--prompt - needs standard input, which is closed")
    content = io.BytesIO(sys.stdin.buffer.read())
    text = io.TextIOWrapper(content, "utf-8-sig", "surrogateescape").read().removesuffix("\n")
    require_readable(text, "standard input")
    require(text, "standard input is empty; give --prompt - some text")
    return text


def read_prompts(path: Path) -> list[PromptRecord]:
    records = []
    is_csv = format_of(path) in DELIMITED
    for where, stored in read_records(path):
        # An empty cell is no value. In JSON, an empty prompt is one that starts from BOS.
        given = {key: value for key, value in stored.items() if not (is_csv and value == "")}
        record = any_case(given)
        with naming(where):
            prompt = _prompt_or_ids(record)
            if prompt is None:
                raise UserError(
                    f'needs "prompt" (text), "ids" or "messages", and has ({field_names(given)})'
                    + "; the first row must name the columns" * is_csv
                )
            settings = settings_in(record, is_csv)
        ids = [record[key] for key in SPELLINGS["id"] if key in record]
        label = {"id": ids[0]} if ids else {}
        if isinstance(prompt, Conversation) and prompt.later:
            label["turn"] = 1
        category = str(record.get("category", "other"))
        records.append(PromptRecord(where, prompt, category, label, settings))
    require(records, f'{path} holds no prompt; write one {{"prompt": "..."}} a line')
    return records


def _prompt_or_ids(record: dict[str, Any]) -> str | list[int] | Conversation | None:
    ids = decoded(record.get("ids"))
    if ids is None:
        return prompt_in(record)
    # A question beside the ids only describes them.
    columns = {key for meaning in ("question", "input", "turns") for key in SPELLINGS[meaning]}
    rest = {key: record[key] for key in record.keys() - columns} | {"prompt": ""}
    is_alone = record.get("prompt") is None and prompt_in(rest) == ""
    require(is_alone, 'has both "ids" and the text of a prompt or a chat; keep one')
    is_valid = isinstance(ids, list) and all(type(token) is int for token in ids)
    require(is_valid, '"ids" must be a list of whole numbers')
    return ids
