"""Tools and calls to them, from however they are stored to the form that chat templates read."""

from typing import Any

from nanolook.errors import require
from nanolook.storage.cells import decoded
from nanolook.text.spellings import SPELLINGS, Fields, as_list, as_object, single, spelled

_MAY_BE_NULL = ("default", "const")  # in a JSON schema


def read_tools(value: Any, name: str) -> list[Fields]:
    """Each is {"type": "function", "function": {"name": ..., "parameters": {...}}}."""
    tools = []
    for tool in _objects(value, name):
        if "function" in tool or "name" in tool:  # a built-in tool has only a type
            tool = _wrapped(tool, name)
            function = tool["function"]
            if "parameters" in function:
                function["parameters"] = _schema(function["parameters"])
        tools.append(tool)
    return tools


def _schema(value: Any) -> Any:
    """`datasets` stores as JSON text whichever level differs between the records."""
    schema = decoded(value)
    if isinstance(schema, dict) and isinstance(found := decoded(schema.get("properties")), dict):
        return schema | {"properties": {key: _schema(each) for key, each in found.items()}}
    return schema


def read_calls(value: Any, name: str) -> list[Fields]:
    """Each is {"type": "function", "function": {"name": ..., "arguments": {...}}}."""
    calls = []
    for stored in _objects(value, name):
        call = _wrapped({key: each for key, each in stored.items() if each is not None}, name)
        function = call["function"]
        key, arguments = single(function, "arguments")
        rest = {key: each for key, each in function.items() if key not in SPELLINGS["arguments"]}
        arguments = {} if arguments is None else as_object(arguments, f"{name}'s {key}")
        calls.append(call | {"function": rest | {"arguments": arguments}})
    return calls


def _objects(value: Any, name: str) -> list[Fields]:
    found = [] if value == "null" else decoded(value)  # json.dumps writes a missing list so
    listed = [found] if isinstance(found, dict) else as_list(found, name)
    return [as_object(each, f"{name}[{number}]") for number, each in enumerate(listed)]


def _wrapped(stored: Fields, name: str) -> Fields:
    """A copy, with the function's own fields under "function". Their order is kept."""
    if "function" in stored:
        outer = stored
        function = dict(as_object(stored["function"], f"{name}'s function"))
    else:
        outer = {key: stored[key] for key in ("id",) if key in stored}
        function = {key: each for key, each in stored.items() if key not in ("id", "type")}
    require(isinstance(function.get("name"), str), f"{name} has a function with no name; add it")
    return ({} if "type" in outer else {"type": "function"}) | outer | {"function": function}


def restore_integers(calls: list[Fields], tools: list[Fields]) -> None:
    """A table stores 2 as 2.0 if another tool's argument of the same name has a fraction."""
    schemas = {t["function"]["name"]: t["function"] for t in tools if "function" in t}
    for function in (call["function"] for call in calls):
        for key, value in function["arguments"].items():
            kind: Any = schemas
            for step in (function["name"], "parameters", "properties", key, "type"):
                kind = kind.get(step) if isinstance(kind, dict) else None
            if kind == "integer" and isinstance(value, float) and value.is_integer():
                function["arguments"] = function["arguments"] | {key: int(value)}


def is_padded(record: Fields) -> bool:
    """Whether it came from a table that gave each object the others' fields, as nulls.

    That shows in a null that nobody would write: one in a tool, or a user's tool_calls.
    """
    messages = [m for value in record.values() if isinstance(value, list) for m in value]
    asked = [m for m in messages if isinstance(m, dict) and m.get("role") == "user"]
    has_null_calls = any(each.get("tool_calls", ()) is None for each in asked)
    return has_null_calls or _has_stray_null(spelled(record, "tools"))


def _has_stray_null(value: Any) -> bool:
    if isinstance(value, dict):
        own = [each for key, each in value.items() if key not in _MAY_BE_NULL]
        return None in own or _has_stray_null(own)
    return isinstance(value, list) and any(map(_has_stray_null, value))


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
