"""Reads files of records: JSON Lines, a JSON array, CSV and Parquet."""

import ast
import csv
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanolook.errors import UserError, parsing, require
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
TABLES = (".csv", ".tsv", ".parquet", ".pq")
_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITERS = ",\t;|"
_BATCH = 256  # rows of a Parquet file that are converted at a time
_PEEK = 4096  # characters that are read to tell a JSON array from JSON Lines
# NumPy writes an array with no commas. Quoted text is matched too, so that it is stepped over.
_GAPS = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<=\})\s+(?=\{)""")


def format_of(path: Path) -> str:
    name = path.name.lower()
    for suffix in COMPRESSED:
        name = name.removesuffix(suffix)
    return "." + name.rpartition(".")[2] if "." in name else ""


def holds_records(path: Path) -> bool:
    return format_of(path) in _JSON + TABLES


def read_records(path: Path) -> Records:
    """A file is JSON Lines, unless its name or its first character says otherwise."""
    kind = format_of(path)
    if kind in TABLES:
        return _csv(path) if kind.endswith("sv") else _parquet(path)
    if path.is_file():  # a pipe can be read only once
        with opened(path) as file:
            opening = file.read(_PEEK)
            if opening.lstrip().startswith("["):
                return _array(opening + file.read(), path)
    return _json_lines(path)


def _json_lines(path: Path) -> Records:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield where, parse_object(line, where)


def _array(text: str, path: Path) -> Records:
    require_readable(text, str(path))
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "expected one [...] array, or one {...} object a line"
        raise UserError(f"{path}: not valid JSON ({error}); {hint}") from None
    for number, record in enumerate(records, 1):
        where = f"{path}, record {number}"
        require(isinstance(record, dict), f"{where}: expected a JSON object, {{...}}")
        yield where, record


def _csv(path: Path) -> Records:
    """The first row names the columns. Its most frequent delimiter is taken as the real one."""
    lines = read_lines(path)
    opening = []
    for line in lines:
        opening.append(line)
        if line.strip():
            break
    delimiters = "\t" if format_of(path) == ".tsv" else _DELIMITERS
    header = "".join(opening)
    delimiter = max(delimiters, key=header.count)
    spaced = header.count(delimiter + " ") == header.count(delimiter) > 0  # as in "a, b"
    csv.field_size_limit(MAX_LINE)
    lines = itertools.chain(opening, lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    columns: list[str] = []
    where = f"{path}, line 1"
    try:
        for row in reader:
            if not columns and any(map(str.strip, row)):
                columns = [name.strip() for name in row]
                names = list(filter(None, columns))
                require(len(set(names)) == len(names), f"{where}: two columns have one name")
            elif any(map(str.strip, row)):
                require(
                    len(row) == len(columns),
                    f"{where}: {len(row)} cells under a header of {len(columns)}; the first row "
                    f"must name the columns, and a cell that holds {delimiter!r} needs quotes",
                )
                yield where, dict(zip(columns, map(_cell, row), strict=True))
            where = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(f'{where}: not valid CSV ({error}); inside quotes, write " as ""') from None


def _cell(text: str) -> Any:
    """A cell stays text, unless it spells a list of messages."""
    found = spelled_list(text) if text.startswith("[") else None
    is_chat = found and all(isinstance(m, dict) and m.keys() & {"role", "from"} for m in found)
    return found if is_chat else text


def spelled_list(text: str) -> list[Any] | None:
    """Parses a list that is written as JSON, or as pandas and datasets write one in a cell."""
    for parse in (
        json.loads,
        lambda text: ast.literal_eval(_GAPS.sub(lambda m: m[1] or ",", text)),
    ):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(found := parse(text), list):
                return found
    return None


def any_case(record: dict[str, Any]) -> dict[str, Any]:
    """The record, with each field under its lower-case name too."""
    return {key.strip().lower(): value for key, value in record.items()} | record


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parquet(path: Path) -> Records:
    require(path.exists(), f"{path}: no such file; check the path")
    library = import_pyarrow(path, "parquet")
    with parsing(path):
        batches = library.ParquetFile(path).iter_batches(_BATCH)
        records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, record in enumerate(records, 1):
            yield f"{path}, row {number}", {key: _without_nulls(v) for key, v in record.items()}
