"""Undoes what a table does to a record, and drops the columns that only share a field's name."""

import math
import re
from typing import Any

from nanolook.storage.cells import decoded
from nanolook.text.spellings import FACTORS, Fields, spelled
from nanolook.text.tools import is_padded, without_nulls

_NESTED = ("messages", "history", "tools")  # a table's cell holds these as text
# A count or a flag is none of these, whatever its column is called.
_NEVER_SCALAR = (*_NESTED, "variables", "thought", "documents", "preference")
# These are everyday words too, so they count only if they hold objects or pairs.
_EVERYDAY = ("conversation", "functions")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?")
_FLAG = re.compile(r"true|false|yes|no|on|off|[01](\.0*)?")
_NOTHING = ("null", "None")  # as json.dumps and str write a missing value
_STRUCTURE = re.compile(r"\{|\[\s*[\[(]")


def restored(record: Fields) -> Fields:
    record = {key: None if _is_nan(value) else value for key, value in record.items()}
    foreign = _foreign(record)
    record = {key: value for key, value in record.items() if key not in foreign}
    record |= {key: decoded(record[key]) for each in _NESTED for key in spelled(record, each)}
    return without_nulls(record) if is_padded(record) else record


def _is_nan(value: Any) -> bool:
    """pandas holds an empty cell as NaN."""
    return isinstance(value, float) and math.isnan(value)


def _spells(pattern: re.Pattern[str], value: Any) -> bool:
    is_scalar = isinstance(value, str | int | float)
    return is_scalar and bool(pattern.fullmatch(str(value).strip().lower()))


def _foreign(record: Fields) -> set[str]:
    """The columns whose values show that they mean something else, such as a measured `loss`."""
    keys = {key for key in _EVERYDAY if not _STRUCTURE.search(str(record.get(key)))}
    for meaning in _NEVER_SCALAR:
        for key, value in spelled(record, meaning).items():
            if value in _NOTHING or _spells(_NUMBER, value) or _spells(_FLAG, value):
                keys.add(key)
    for key, value in spelled(record, "weight").items():
        if not (_spells(_FLAG, value) or (key in FACTORS and _spells(_NUMBER, value))):
            keys.add(key)
    return keys
