"""Prompts from standard input and from files. Importing this does not import torch."""

from __future__ import annotations

import io
import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanolook.cli.record_settings import settings_in
from nanolook.errors import UserError, naming, notice_once, require
from nanolook.storage.files import require_readable, require_text
from nanolook.storage.records import any_case, format_of, read_records
from nanolook.text.conversations import Conversation, conversation_in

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
            return template.encode(prompt.messages, prompt.tools)
        return template.ask(prompt) if template and chat and isinstance(prompt, str) else prompt


def template_for(
    records: list[PromptRecord], tokenizer: Tokenizer | None, chat: bool, system: str | None = None
) -> ChatTemplate | None:
    """None if nothing is a chat."""
    from nanolook.text.chat import ChatTemplate

    if not (chat or any(isinstance(each.prompt, Conversation) for each in records)):
        return None
    if tokenizer is None:
        raise UserError("chat needs a tokenizer, and the checkpoint has none; give ids")
    return ChatTemplate(tokenizer, system)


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
    for where, record in read_records(path):
        record = any_case(record)
        with naming(where):
            prompt = _prompt_in(record)
            settings = settings_in(record, is_csv=format_of(path) in (".csv", ".tsv"))
        label = {"id": record["id"]} if "id" in record else {}
        category = str(record.get("category", "other"))
        records.append(PromptRecord(where, prompt, category, label, settings))
    require(records, f'{path} holds no prompt; write one {{"prompt": "..."}} a line')
    return records


def _prompt_in(record: dict[str, Any]) -> str | list[int] | Conversation:
    text = record.get("prompt")
    ids = record.get("ids")
    messages = record.get("messages")
    require(text is None or ids is None, 'has both "prompt" and "ids"; keep one')
    if messages and not (text or ids):
        fields = {key: record.get(key) for key in ("messages", "system", "tools")}
        if conversation := conversation_in(fields):
            return conversation
    elif messages:
        notice_once('note: a line\'s "prompt" or "ids" is read, and not its "messages"')
    if isinstance(text, str):
        return require_text(text, "prompt")
    if isinstance(ids, list) and all(type(token) is int for token in ids):
        return ids
    raise UserError('needs "prompt" (text), "ids" (a list of whole numbers) or "messages"')
