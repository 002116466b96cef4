"""A list of messages, from however it is stored to the form that chat templates read."""

import json
import re
from typing import Any

from nanolook.errors import UserError, naming, require
from nanolook.storage.cells import decoded
from nanolook.storage.records import plain_name
from nanolook.storage.typed import typed
from nanolook.text.spellings import (
    PARTS,
    ROLES,
    SPELLINGS,
    Fields,
    as_list,
    as_object,
    as_text,
    meaning_of,
    refuse,
    single,
    spelled,
)
from nanolook.text.tools import read_calls

# All other fields of a message reach the template as they are.
_READ = {key for meaning in ("role", "content", "calls", "weight") for key in SPELLINGS[meaning]}
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_messages(value: Any, key: str, training: bool = False) -> list[Fields]:
    """Each has `role` and `content`. In training, an answer that is not scored has `weight` 0."""
    messages: list[Fields] = []
    for number, stored in enumerate(_listed(value, key)):
        with naming(f"{key}[{number}]"):
            for fields in _turns_in(stored):
                message = _message(fields, training)
                if message["role"] == "call":
                    _add_call(messages, message | {"role": "assistant"})
                else:
                    messages.append(message)
    return messages


def weight_in(fields: Fields) -> bool | None:
    """Whether a message or a record is marked to be scored, or None if it has no such mark."""
    marks = []
    for key, value in spelled(fields, "weight").items():
        try:
            marks.append(typed(value, bool, key))
        except UserError as error:
            raise UserError(f"{error}, or 1 or 0, since the loss has no other weights") from None
    return all(marks) if marks else None


def _listed(value: Any, key: str) -> list[Any]:
    found = decoded(value)
    if not isinstance(found, dict):
        return as_list(found, key)
    if not all(isinstance(column, list) for column in found.values()):
        return [found]
    # `datasets` can store a list of objects as an object of lists.
    require(len(set(map(len, found.values()))) == 1, f"{key} is no list; write it as a JSON list")
    return [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]


def _turns_in(stored: Any) -> list[Fields]:
    """One message, or those of an exchange: [question, answer] or {"human": ..., "gpt": ...}."""
    if isinstance(stored, list | tuple) and len(stored) == 2:
        stored = dict(zip(("user", "assistant"), stored, strict=True))
    named = as_object(stored, "the message").items()
    fields = {plain_name(key): value for key, value in named if value is not None}
    roles = {meaning_of(key, ROLES): value for key, value in fields.items()}
    if roles and None not in roles:
        return [{"role": role, "content": roles[role]} for role in ROLES if role in roles]
    return [fields | {key: value for key, value in named if _is_own(key, value)}]


def _is_own(key: str, value: Any) -> bool:
    """Whether a field is for the template, which knows it by its exact name."""
    return value is not None and plain_name(key) not in _READ


def _message(fields: Fields, training: bool) -> Fields:
    refuse(fields, "media")
    require(not fields.get("prefix"), "has prefix, but an answer cannot be continued; remove it")
    _, speaker = single(fields, "role")
    role = meaning_of(speaker, ROLES)
    require(role, f"has the role {speaker!r}; use system, user, assistant or tool")
    is_answer = role in ("assistant", "call")

    pieces = _pieces(fields, role)
    message: Fields = {"role": role, "content": "".join(pieces["text"])}
    message |= {key: value for key, value in fields.items() if key not in _READ}
    if pieces["thought"]:
        require(is_answer, "has a thought, which only an assistant's message can have")
        message["reasoning_content"] = "".join(pieces["thought"])
    if calls := [call for each in pieces["call"] for call in read_calls(each, "the call")]:
        require(is_answer, "has a tool call, which only an assistant's message can have")
        message["tool_calls"] = calls

    if not training:
        return message
    refuse(fields, "mask")
    weight = weight_in(fields)
    require(
        is_answer or not weight,
        f"marks a {role}'s message to be scored; remove the mark, and see data.loss_on",
    )
    return message | {"weight": 0} if is_answer and weight is False else message


def _pieces(fields: Fields, role: str | None) -> dict[str, list[Any]]:
    """A message's texts, thoughts and calls, from its own fields and from its content's parts."""
    pieces: dict[str, list[Any]] = {kind: [] for kind in PARTS}
    pieces["call"] += spelled(fields, "calls").values()
    key, thought = single(fields, "thought")
    if thought is not None:
        pieces["thought"].append(as_text(thought, key))

    content = fields.get(single(fields, "content")[0])  # a tool's result may be an empty list
    if content is None:
        is_empty = fields.keys() & SPELLINGS["content"] or any(pieces.values())
        require(is_empty, "holds no text; give it a string as its content")
    elif role == "call":
        thought, calls = _spelled_calls(content) if isinstance(content, str) else ("", [content])
        pieces["text"].append(thought)
        pieces["call"] += calls
    elif role == "tool" and not (isinstance(content, str) or _is_in_parts(content)):
        pieces["text"].append(json.dumps(content, ensure_ascii=False, default=str))
    else:
        for part in content if isinstance(content, list) else [content]:
            kind, value = _part(part)
            pieces[kind].append(value if kind == "call" else as_text(value, "its content"))
    return pieces


def _spelled_calls(text: str) -> tuple[str, list[str]]:
    """LLaMA-Factory lets a thought come before the calls, and each call stand between tags."""
    thought = found[0] if (found := _THOUGHT.match(text)) else ""
    rest = text.removeprefix(thought)
    is_closed = rest.rstrip().endswith("</tool_call>")  # or else the search takes quadratic time
    is_tagged = is_closed and not _TAGGED_CALL.sub("", rest).strip()
    return thought, _TAGGED_CALL.findall(rest) if is_tagged else [rest]


def _is_in_parts(content: Any) -> bool:
    kinds = (*PARTS["text"], *SPELLINGS["media"])
    parts = content if isinstance(content, list) and content else [None]
    return all(isinstance(part, dict) and part.get("type") in kinds for part in parts)


def _part(part: Any) -> tuple[str, Any]:
    """Its kind, as PARTS names it, and its value."""
    if not isinstance(part, dict):
        return "text", part
    name = part.get("type") or "text"
    kind = meaning_of(name, PARTS)
    if kind is None:
        raise UserError(f"has a part of type {name!r}; only text, thoughts and tool calls are read")
    require(
        weight_in(part) is None,
        'marks a part of its content; mark the whole message with "weight": 0 or 1',
    )
    keys = (*SPELLINGS["content"], name)
    return kind, next((part[key] for key in keys if part.get(key) is not None), None)


def _add_call(messages: list[Fields], call: Fields) -> None:
    """Calls that are stored as messages of their own belong to the answer that they follow."""
    if not (messages and messages[-1]["role"] == "assistant"):
        messages.append(call)
        return
    answer = messages[-1]
    require(
        answer.get("weight") == call.get("weight"),
        "is one answer with the message before it, and only one of them is scored; mark them alike",
    )
    for key in ("content", "reasoning_content", "tool_calls"):
        if key in call:
            answer[key] = answer[key] + call[key] if key in answer else call[key]
