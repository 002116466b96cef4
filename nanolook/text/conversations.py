"""Turns a record in one of the four usual shapes into a list of messages."""

from dataclasses import dataclass, field
from typing import Any

from nanolook.errors import UserError, require
from nanolook.storage.files import require_text
from nanolook.storage.records import spelled_list

SHAPES = "messages, conversations, instruction with output, or prompt with completion"
LIST_KEYS = ("messages", "conversations")
CHAT_KEYS = {*LIST_KEYS, "output", "completion"}  # a conversation has one of these
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_SPEAKERS |= {"model": "assistant", "function_call": "assistant", "observation": "tool"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template


def conversation_in(record: dict[str, Any]) -> Conversation | None:
    """None if the record has no such shape. A table gives an absent field as null, or empty."""
    given = {key: value for key, value in record.items() if value not in (None, "")}

    def has(*keys: str) -> bool:
        return record.keys() >= set(keys) and not given.keys().isdisjoint(keys)

    if key := next((key for key in LIST_KEYS if key in given), None):
        messages = read_messages(given[key], key)
    elif has("instruction", "output"):
        history = _listed(given.get("history", []), "history")
        pairs = all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history)
        require(pairs, "history must be a list of [question, answer] pairs")
        asked = [_text(given[key], key) for key in ("instruction", "input") if key in given]
        require(asked, "instruction holds no text; give it some")
        turns = [*history, ("\n\n".join(asked), _text(record["output"], "output"))]
        messages = [
            _turn(role, text, "history")
            for pair in turns
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    elif has("prompt", "completion"):
        shown = _as_messages(record["prompt"], "user", "prompt")
        messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in shown]
        messages += _as_messages(record["completion"], "assistant", "completion")
    else:
        return None
    if "system" in given and all(each["role"] != "system" for each in messages):
        messages.insert(0, _turn("system", given["system"], "system"))
    return Conversation(messages, _listed(given.get("tools", []), "tools") or None)


def read_messages(value: Any, key: str) -> list[dict[str, Any]]:
    """Reads messages that have `role` and `content`, or ShareGPT's `from` and `value`."""
    messages = []
    for number, stored in enumerate(_listed(value, key)):
        name = f"{key}[{number}]"
        require(isinstance(stored, dict), f"{name} must be an object with role and content")
        fields = {label: each for label, each in stored.items() if each is not None}
        role = str(fields.pop("role", None) or fields.pop("from", None)).strip().lower()
        role = _SPEAKERS.get(role, role)
        require(role in _ROLES, f"{name} has the role {role!r}; use system, user or assistant")
        content = fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None))
        if isinstance(content, list):  # in parts, as for models that also see images
            parts = [part.get("text") if isinstance(part, dict) else part for part in content]
            content = "".join(_text(part, name) for part in parts)
        messages.append(_turn(role, content, name) | fields)
    return messages


def _as_messages(value: Any, role: str, key: str) -> list[dict[str, Any]]:
    return read_messages(value, key) if isinstance(value, list) else [_turn(role, value, key)]


def _turn(role: str, content: Any, name: str) -> dict[str, Any]:
    return {"role": role, "content": _text(content, name)}


def _text(value: Any, name: str) -> str:
    require(isinstance(value, str), f"{name} holds no text; give it a string")
    return require_text(value, name)


def _listed(value: Any, key: str) -> list[Any]:
    found = spelled_list(value) if isinstance(value, str) else value
    if not isinstance(found, list):
        raise UserError(f"{key} is no list; write one conversation a record, as a JSON list")
    return found
