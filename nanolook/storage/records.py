"""Reads files of records: JSON Lines, a JSON array, CSV and Parquet."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanolook.errors import UserError, parsing, require
from nanolook.storage.cells import is_chat
from nanolook.storage.delimited import read_delimited
from nanolook.storage.files import (
    COMPRESSED,
    MAX_LINE,
    import_pyarrow,
    opened,
    parse_object,
    read_lines,
    require_readable,
)

Records = Iterator[tuple[str, dict[str, Any]]]  # each after its position, for messages
DELIMITED = (".csv", ".tsv")
TABLES = (*DELIMITED, ".parquet", ".pq")
_JSON = (".jsonl", ".ndjson", ".json")
_BATCH = 256  # rows of a Parquet file that are converted at a time
_SHOWN_FIELDS = 8


def format_of(path: Path) -> str:
    name = path.name.lower()
    for suffix in COMPRESSED:
        name = name.removesuffix(suffix)
    return "." + name.rpartition(".")[2] if "." in name else ""


def holds_records(path: Path) -> bool:
    return format_of(path) in _JSON + TABLES


def read_records(path: Path) -> Records:
    """A file is JSON Lines, unless its name or its first line says otherwise.

    A bare list of messages, as nanochat stores one on each line, is a record's `messages`.
    """
    kind = format_of(path)
    if kind in TABLES:
        return read_delimited(path, kind == ".tsv") if kind in DELIMITED else _parquet(path)
    if path.is_file():  # a pipe can be read only once
        with opened(path) as file:
            opening = ""
            while not opening.strip() and (line := file.readline(MAX_LINE)):
                opening += line
            if opening.lstrip().startswith("[") and not _messages_on(opening):
                return _array(opening + file.read(), path)
    return _json_lines(path)


def _messages_on(line: str) -> list[Any] | None:
    if line.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            if is_chat(found := json.loads(line)) and {"content", "value"} & {*found[0]}:
                return found
    return None


def _json_lines(path: Path) -> Records:
    for number, line in enumerate(read_lines(path), 1):
        where = f"{path}, line {number}"
        if messages := _messages_on(line):
            yield where, {"messages": messages}
        elif line.strip():
            yield where, parse_object(line, where)


def _array(text: str, path: Path) -> Records:
    require_readable(text, str(path))
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "expected one [...] array, or one {...} object a line"
        raise UserError(f"{path}: not valid JSON ({error}); {hint}") from None
    for number, stored in enumerate(records, 1):
        where = f"{path}, record {number}"
        record = {"messages": stored} if is_chat(stored) else stored
        require(isinstance(record, dict), f"{where}: expected a JSON object, {{...}}")
        yield where, record


def plain_name(key: object) -> str:
    """A heading such as `System Prompt`, as a program would spell it."""
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())


def any_case(record: dict[str, Any]) -> dict[str, Any]:
    """The record, with each field under its plain name too."""
    return {plain_name(key): value for key, value in record.items()} | record


def field_names(record: dict[str, Any]) -> str:
    """For a message that says what a record has, in place of what it needs."""
    return ", ".join(map(repr, list(record)[:_SHOWN_FIELDS]))


def _from_arrow(value: Any, kind: Any, types: Any) -> Any:
    """A value as it was before it was stored with that Arrow type."""
    if value is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if types.is_struct(kind):  # it has the fields of all the other rows too, as nulls
        fields = [each for each in kind if value[each.name] is not None]
        return {each.name: _from_arrow(value[each.name], each.type, types) for each in fields}
    if types.is_map(kind):
        return {key: _from_arrow(each, kind.item_type, types) for key, each in value}
    if isinstance(value, list) and types.is_nested(kind):
        return [_from_arrow(each, kind.value_type, types) for each in value]
    return value


def _parquet(path: Path) -> Records:
    require(path.exists(), f"{path}: no such file; check the path")
    library = import_pyarrow(path, "parquet")
    types = import_pyarrow(path, "types")
    with parsing(path):
        file = library.ParquetFile(path)
        kinds = {column.name: column.type for column in file.schema_arrow}
        rows = (row for batch in file.iter_batches(_BATCH) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            record = {key: _from_arrow(value, kinds[key], types) for key, value in row.items()}
            yield f"{path}, row {number}", record
