"""Lists and objects that are stored as text, as they are in a table's cells."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

# NumPy writes an array with no commas, and an inner one as array([...], dtype=object). Quoted text
# is matched whole, so that nothing inside it is changed.
_NUMPY = re.compile(
    r"""(?P<end>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[]})])(?P<gap>\s+(?=['"{[]|array))?"""
    r"|array(?=\()|,\s*dtype=[^)]+"
)


def decoded(value: Any) -> Any:
    """The list or object that a text spells, in JSON or as pandas writes it. Else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(found := parse(value), list | dict):
                    return found
    return value


def _python_literal(text: str) -> Any:
    mended = _NUMPY.sub(lambda found: (found["end"] or "") + "," * bool(found["gap"]), text)
    return ast.literal_eval(mended.strip())


def is_chat(value: Any) -> bool:
    """Whether it is a list of messages."""
    items = list(map(decoded, value)) if isinstance(value, list) else []
    return bool(items) and all(isinstance(m, dict) and m.keys() & {"role", "from"} for m in items)
