"""Reads CSV and TSV files, as programs, spreadsheets and people write them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nanolook.errors import UserError, notice_once, require
from nanolook.storage.cells import decoded, is_chat
from nanolook.storage.files import MAX_LINE, read_lines

_DELIMITERS = ",\t;|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)  # it tells Excel the delimiter
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt|合计|总计", re.IGNORECASE)
_NUMBER = re.compile(r"\W*\d[\W\d]*")
_Row = tuple[str, list[str]]  # its position, for messages, and its cells


def read_delimited(path: Path, is_tsv: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """The first row names the columns."""
    rows = _rows(path, is_tsv)
    where, header = next(rows, ("", []))
    columns = [name.strip() for name in header]
    names = list(filter(None, columns))
    require(len(set(names)) == len(names), f"{where}: two columns have one name")
    for (where, row), following in itertools.pairwise(itertools.chain(rows, [("", [])])):
        require(
            following[1] or not _is_total(row),
            f"{where}: the last row looks like a spreadsheet's total, and no record; delete it",
        )
        if row != header or len(row) == 1:  # files that were joined repeat their header
            yield where, dict(zip(columns, map(_cell, row), strict=True))


def _cell(text: str) -> Any:
    """A cell stays text, unless it spells a list of messages."""
    found = decoded(text) if text.startswith("[") else text
    return found if is_chat(found) else text


def _is_total(row: list[str]) -> bool:
    label, *sums = filter(None, map(str.strip, row))
    return bool(_TOTAL.fullmatch(label) and len(row) > 1) and all(map(_NUMBER.fullmatch, sums))


def _rows(path: Path, is_tsv: bool) -> Iterator[_Row]:
    """The rows that are not empty. The header's most frequent delimiter is the real one."""
    csv.field_size_limit(MAX_LINE)
    lines = read_lines(path)
    delimiters = "\t" + _DELIMITERS if is_tsv else _DELIMITERS
    skipped = 0
    header = ""
    for header in lines:
        if named := _SEPARATOR_LINE.fullmatch(header):
            delimiters = named[1]
        elif header.strip():
            break
        skipped += 1
    delimiter = max(delimiters, key=header.count)
    spaced = header.count(delimiter + " ") == header.count(delimiter) > 0  # as in "a, b"
    is_quoted = True
    if delimiter == "\t":
        body: Iterator[str] = itertools.islice(read_lines(path), skipped + 1, None)
        if not path.is_file():  # a pipe can be read only once
            lines, body = itertools.tee(lines)
        is_quoted = header.startswith('"') or _has_quoted_cells(body, header.count("\t"), path)
    reader = csv.reader(
        itertools.chain([header], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    width = 0
    where = f"{path}, line {skipped + 1}"
    try:
        for row in reader:
            if any(map(str.strip, row)):
                width = width or len(row)
                require(
                    len(row) == width,
                    f"{where}: {len(row)} cells under a header of {width}; the first row "
                    f"must name the columns, and a cell that holds {delimiter!r} needs quotes",
                )
                yield where, row
            where = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(f'{where}: not valid CSV ({error}); inside quotes, write " as ""') from None


def _has_quoted_cells(body: Iterable[str], tabs: int, path: Path) -> bool:
    """Whether a TSV file's quotes enclose cells, as Excel's and pandas' do, or are only text.

    Those programs quote every cell that has a quote, and none that needs no quotes.
    """
    parsed, kept = itertools.tee(body)
    reader = csv.reader(parsed, delimiter="\t", strict=True)
    is_quoted = False
    spanning = None  # a quote that closes on a later line, though each line is a whole row
    done = 0
    try:
        for row in reader:
            lines = list(itertools.islice(kept, reader.line_num - done))
            done = reader.line_num
            text = "".join(lines)
            doubled = ['"' + cell.replace('"', '""') + '"' for cell in row if '"' in cell]
            if not all(cell in text for cell in doubled):
                return False
            is_indented = any(line.startswith("\t") for line in lines[1:])  # as code is
            are_rows = all(line.count("\t") == tabs for line in lines) and not is_indented
            if doubled or ('"' in text and not are_rows and len(row) == tabs + 1):
                is_quoted = True
            elif len(lines) > 1:
                spanning = spanning or lines[0].strip()[:40]
            else:  # Excel also quotes a cell that has a comma
                is_quoted |= any("," in cell and f'"{cell}"' in text for cell in row)
    except csv.Error:
        return False
    if spanning and not is_quoted:
        doubt = f"{path}: the quote in {spanning!r} closes on a later line"
        require(tabs, f"{doubt}, which may be one cell or several rows; save it as CSV or JSON")
        notice_once(f"note: {doubt}; it is read as text, since each line is a whole row")
    return is_quoted
