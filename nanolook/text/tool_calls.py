"""Gives tools and their calls to a template in the form that it expects.

Templates do not declare that form, so each one is tried on a small conversation. Messages come in
transformers' usual form, which is tried first.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Any

from nanolook.errors import UserError
from nanolook.text.template import Message, Tools

Render = Callable[[list[Message], bool, Tools], str]  # messages, whether it is a prompt, tools
_IDS = (None, r".+", r"[a-zA-Z0-9]{9}")  # Mistral's templates take only the last kind
_PROPERTIES = {"probed_key": {"type": "string", "description": "A key."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["probed_key"]}
_TOOL = {"name": "probed_tool", "description": "A tool.", "parameters": _PARAMETERS}
_CALL = {"name": "probed_call", "arguments": {"probed_key": "probed_value"}}
_QUESTION = {"role": "user", "content": "Hello"}
# How those look when they are printed as a Python dict, or encoded twice.
_GARBLED = ("'name': 'probed_call'", "{'probed_key': 'probed_value'", r"\"probed_value\"")


def function_of(entry: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool or a call that has its name."""
    return entry.get("function", entry)


def edited(entry: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """A tool or a call with those fields in its function."""
    function = function_of(entry) | fields
    return entry | {"function": function} if "function" in entry else function


@dataclass(frozen=True)
class ToolForm:
    """How a template's form differs from the usual one."""

    tools_in_system: bool = False  # the tools are JSON text in the system message, as in Phi-4's
    flat_tools: bool = False  # a tool is not nested under "function"
    ids: str | None = None  # each call and its result must have an id that matches this pattern
    flat_calls: bool = False
    null_content: bool = False  # a call with no text has the content None
    json_arguments: bool = False  # the arguments are JSON text, as in DeepSeek's

    def apply(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        if self.ids:
            messages = list(_with_ids(messages, self.ids))
        messages = [self._with_calls(each) if each.get("tool_calls") else each for each in messages]
        if tools and (self.flat_tools or self.tools_in_system):
            tools = [function_of(tool) for tool in tools]
        if tools and self.tools_in_system:
            if not messages or messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            messages[0] = messages[0] | {"tools": json.dumps(tools, ensure_ascii=False)}
        return messages, tools

    def _with_calls(self, message: Message) -> Message:
        calls = []
        for call in message["tool_calls"]:
            if self.json_arguments:
                arguments = function_of(call).get("arguments", {})
                call = edited(call, arguments=json.dumps(arguments, ensure_ascii=False))
            calls.append(call | function_of(call) if self.flat_calls else call)
        content = message.get("content") or (None if self.null_content else "")
        return message | {"content": content, "tool_calls": calls}


def _with_ids(messages: list[Message], pattern: str) -> Iterator[Message]:
    """A result is matched with its call by their stored id, or else by their order."""
    numbers = count(1)
    waiting = deque[tuple[str, str]]()  # the stored and the new id of each call with no result yet
    for message in messages:
        if message.get("tool_calls"):
            waiting.clear()
            calls = []
            for call in message["tool_calls"]:
                stored = str(call.get("id", ""))
                new = stored if re.fullmatch(pattern, stored) else f"call{next(numbers):05}"
                waiting.append((stored, new))
                calls.append(call | {"id": new})
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            pair = next((p for p in waiting if p[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(pair)
            message = message | {"tool_call_id": pair[1]}
        yield message


def _written(render: Render, form: ToolForm, messages: list[Message]) -> str:
    """Empty if the template fails."""
    formed, tools = form.apply(messages, [{"type": "function", "function": _TOOL}])
    with suppress(UserError):
        return render(formed, messages[-1]["role"] != "assistant", tools)
    return ""


def _trial_chat(call_id: str | None, with_result: bool) -> list[Message]:
    call = {"type": "function", "function": _CALL} | ({"id": call_id} if call_id else {})
    result = {"role": "tool", "content": "Done"} | ({"tool_call_id": call_id} if call_id else {})
    chat: list[Message] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return [*chat, result] if with_result else chat


def find_form(render: Render) -> ToolForm | None:
    """The first form in which the template writes tools and calls. None if it garbles calls."""
    places = [ToolForm(), ToolForm(flat_tools=True), ToolForm(tools_in_system=True)]
    listing = (form for form in places if "probed_tool" in _written(render, form, [_QUESTION]))
    base = next(listing, ToolForm())
    is_garbled = False
    flag = (False, True)
    for with_result, ids, flat, null, as_json in product((True, False), _IDS, flag, flag, flag):
        form = replace(base, ids=ids, flat_calls=flat, null_content=null, json_arguments=as_json)
        texts = [_written(render, form, _trial_chat(i, with_result)) for i in (None, "call_1")]
        if any(each in texts[0] for each in _GARBLED):
            is_garbled = True
        elif all("probed_call" in text and "probed_value" in text for text in texts):
            return form
    return None if is_garbled else base
