"""Reading the text files that users bring, and writing files atomically."""

import bz2
import gzip
import importlib.util
import io
import json
import lzma
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from nanolook.errors import UserError, require
from nanolook.storage.scratch import removed_if_killed, scratch_folder

MAX_LINE = 16 << 20  # characters
COMPRESSED = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
NOT_TEXT = re.compile("[\ud800-\udfff]")  # undecodable bytes, and lone surrogates from JSON


def require_text(text: str, where: str) -> str:
    require(not NOT_TEXT.search(text), f"{where}: not valid UTF-8; save or type it as UTF-8")
    return text


def import_pyarrow(path: Path, module: str = "lib") -> Any:
    require(importlib.util.find_spec("pyarrow"), f"{path} needs a reader: pip install pyarrow")
    return importlib.import_module(f"pyarrow.{module}")


def _open_bytes(path: Path) -> Any:
    suffix = path.suffix.lower()
    if COMPRESSED.get(suffix) == "zstd":
        return import_pyarrow(path).CompressedInputStream(open(path, "rb"), "zstd")
    return _OPENERS.get(suffix, open)(path, "rb")


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """Opens a UTF-8 file, compressed or not. It skips a byte-order mark and reads CRLF as LF."""
    require(path.exists(), f"{path}: no such file; check the path")
    # Bad bytes are escaped, not raised, so that the message can name their line.
    with io.TextIOWrapper(_open_bytes(path), "utf-8-sig", "surrogateescape") as file:
        try:
            yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not (kind := COMPRESSED.get(path.suffix.lower())):
                raise
            raise UserError(f"{path}: damaged {kind} file ({error}); fetch it again") from error


def read_lines(path: Path) -> Iterator[str]:
    with opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE or "\0" in line or not line.isascii():
                where = f"{path}, line {number}"
                require(len(line) <= MAX_LINE, f"{where}: over {MAX_LINE:,} characters; split it")
                require_readable(line, where)
            yield line


def require_readable(text: str, where: str) -> None:
    require(
        "\0" not in text,
        f"{where}: NUL bytes, so it is UTF-16 or not text at all; save it as UTF-8, "
        "or name it for its format, as in .parquet or .jsonl.zst",
    )
    require_text(text, where)


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def parse_object(text: str, where: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        # For one line of a file, the parser's own "line 1" would mislead.
        cause = error if "\n" in text.strip() else getattr(error, "msg", error)
        raise UserError(f"{where}: not valid JSON ({cause}); expected one {{...}} object") from None
    require(isinstance(value, dict), f"{where}: expected a JSON object, {{...}}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), str(path))


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def scratch_file(path: Path, private: bool) -> Iterator[Path]:
    """Where to write `path`. A `private` file is for its owner alone, and no kill leaves it."""
    with (
        scratch_folder(path.parent, path.name) as scratch,
        removed_if_killed(scratch) if private else nullcontext(),
    ):
        partial = scratch / path.name
        partial.touch(0o600 if private else 0o666)
        yield partial


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yields a scratch path, which replaces `path` once it is complete, and takes over its mode.

    Of several writers, the last one wins.
    """
    with scratch_file(path, private) as partial:
        yield partial
        sync(partial)
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
