"""Reading the text files that users bring, and writing files that are never seen half done."""

import fcntl
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanolook.errors import UserError, require

MAX_LINE = 16 << 20  # characters
NOT_TEXT = re.compile("[\ud800-\udfff]")  # undecodable bytes, and lone surrogates from JSON


def require_text(text: str, where: str) -> str:
    require(not NOT_TEXT.search(text), f"{where}: not valid UTF-8; save or type it as UTF-8")
    return text


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, gzipped or not, with no byte-order mark and CRLF read as LF."""
    require(path.exists(), f"{path}: no such file; check the path")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    # Bad bytes are escaped, not raised, so that the message can name their line.
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE or "\0" in line or not line.isascii():
                    _require_line(line, f"{path}, line {number}")
                yield line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{path}: damaged gzip file ({error}); fetch it again") from error


def _require_line(line: str, where: str) -> None:
    require(len(line) <= MAX_LINE, f"{where}: over {MAX_LINE:,} characters; split it")
    require("\0" not in line, f"{where}: NUL bytes (UTF-16?); save it as UTF-8")
    require_text(line, where)


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def parse_object(text: str, where: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = error if "\n" in text.strip() else getattr(error, "msg", error)  # no "line 1"
        raise UserError(f"{where}: not valid JSON ({cause}); expected one {{...}} object") from None
    require(isinstance(value, dict), f"{where}: expected a JSON object, {{...}}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), str(path))


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, with its place in the file for messages."""
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield where, parse_object(line, where)


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, shared: bool = False) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only once it is whole.
    If the file is `shared`, other processes may be writing it too, and the last one wins.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + f".{os.getpid()}" * shared + ".partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """One process at a time. The system frees the lock when its holder dies, however it dies."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise UserError(f"another process is using {folder}; stop it or use another") from None
        yield
