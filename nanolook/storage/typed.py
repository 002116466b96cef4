"""Reads stored JSON against a type, so that a wrong field is named at once.

A TypedDict declares a file's fields. Those that it does not declare pass through as they are.
"""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Any,
    Literal,
    NewType,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from nanolook.config import require_format
from nanolook.errors import UserError, naming, require
from nanolook.storage.files import read_json

T = TypeVar("T")
Count = NewType("Count", int)  # 0 or more
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")  # 2.000 is two in one country, and 2,000 in another
_INT_LIMIT = 1 << 64
_SHOWN = 40  # characters of a wrong value
_WANTED = {
    str: "text",
    bool: "true or false",
    int: "a whole number of at most 64 bits",
    Count: "a whole number, 0 or more",
    float: "a number",
    list: "a list",
    dict: "a {...} object",
}


def read_typed(path: Path, kind: type[T]) -> T:
    stored = read_json(path)
    # The version is checked first, since a later format may have other fields.
    if is_typeddict(kind) and "format_version" in get_type_hints(kind):
        require_format(stored.get("format_version", 1), path)
    with naming(path):
        return typed(stored, kind, "")


def typed(value: Any, kind: Any, name: str) -> Any:
    """Converts `value` to `kind`. A number may be given as text, and a tuple as its only item."""
    origin = get_origin(kind)
    inner = get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, UnionType):
        if value is None and NoneType in inner:
            return None
        alike = [each for each in inner if _json_type(each) is type(value)]
        return typed(value, (alike or inner)[0], name)
    if origin is Literal:
        require(value in inner, f"{name} is {_shown(value)}; use {' or '.join(inner)}")
        return value
    if origin is tuple:
        items = value if isinstance(value, list) else [value]
        return tuple(typed(item, inner[0], name) for item in items)
    outer = _json_type(kind)
    if outer in (bool, int, Count, float):
        found = _from_text(str(value).strip(), outer)
    else:
        found = value if isinstance(value, outer) else None
    if found is None:
        raise UserError(f"{name} is {_shown(value)}; use {_WANTED[outer]}")
    if outer is list:
        return [typed(item, inner[0], f"{name}[{i}]") for i, item in enumerate(value)]
    return _typed_fields(value, kind, f"{name}." if name else "") if outer is dict else found


def _typed_fields(value: dict[str, Any], kind: Any, prefix: str) -> dict[str, Any]:
    if is_typeddict(kind):
        kinds = get_type_hints(kind)
        for key in sorted(kind.__required_keys__):
            require(key in value, f"{prefix}{key} is missing; restore the file")
    else:
        key_kind, item_kind = get_args(kind)
        kinds = dict.fromkeys(value, item_kind)
        for key in value:
            typed(key, key_kind, f"{prefix}{key}'s key")
    return {key: typed(item, kinds.get(key, Any), prefix + key) for key, item in value.items()}


def _json_type(kind: Any) -> Any:
    return dict if is_typeddict(kind) else get_origin(kind) or kind


def _from_text(text: str, kind: Any) -> Any:
    """None if the text is not a value of that kind."""
    if kind is bool:
        return _BOOLEANS.get(text.lower(), {0: False, 1: True}.get(_from_text(text, float)))
    with suppress(ValueError):
        number = float(text)
        if kind is float:
            return number if math.isfinite(number) else None
        if number.is_integer() and not _THOUSANDS.fullmatch(text):
            whole = int(text) if text.isdigit() else int(number)
            least = 0 if kind is Count else -_INT_LIMIT
            return whole if least <= whole < _INT_LIMIT else None
    return None


def _shown(value: Any) -> str:
    text = repr(value) if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _SHOWN else text[:_SHOWN] + "..."
