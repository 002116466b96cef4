"""From files, folders and globs to documents, read in bounded memory.

A text file is one document, and so is each record in a file of records. A document becomes BOS,
its text, EOS. A special token that is spelled out in a text, such as `</s>`, stays plain text.
A record with no text may hold a conversation, or `token_ids`, which are used as they are.
"""

import glob
import itertools
import math
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nanolook.errors import UserError, naming, notice_once, require
from nanolook.storage.files import read_lines, require_text
from nanolook.storage.paths import user_path
from nanolook.storage.records import any_case, holds_records, read_records
from nanolook.text.chat import ChatTemplate, Sample
from nanolook.text.conversations import CHAT_KEYS, LIST_KEYS, SHAPES, Conversation, conversation_in
from nanolook.text.long_text import encode_long
from nanolook.text.tokenizer import Tokenizer

IDS_KEY = "token_ids"
PIECE = 1 << 16  # a document is tokenized in pieces of about this many characters
TOKENIZER_SAMPLE = 4 << 20  # characters
PASSAGE = 1024  # characters in each passage of that sample
_SHOWN_FIELDS = 8
_Document = Iterator[str] | list[int] | Conversation
_LINE = re.compile(r".+\n?|\n")
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def standard_library() -> list[Path]:
    """The running Python's own source, without its tests and encoding tables."""
    root = Path(sysconfig.get_path("stdlib"))
    folders = [path for path in root.iterdir() if path.is_dir() and path.name not in NOT_LIBRARY]
    files = [*root.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))]
    return sorted(file for file in files if not NOT_LIBRARY & set(file.relative_to(root).parts))


def find_files(patterns: Sequence[str]) -> list[Path]:
    files = []
    for pattern in patterns:
        path = user_path(pattern)
        matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
        found = [file for match in sorted(matches) for file in files_in(match)]
        require(found, f"{pattern} matches no file; check the path")
        files += found
    unique: dict[tuple[int, int], Path] = {}
    for file in files:
        unique.setdefault(file_identity(file), file)
    return list(unique.values())


def file_identity(path: Path) -> tuple[int, int]:
    """The same for every spelling of a file, and every link to it."""
    status = path.stat()
    return status.st_dev, status.st_ino


def files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if path.is_symlink() and path.resolve() in map(Path.resolve, path.parents):  # a loop
        return []
    children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
    return [file for child in children for file in files_in(child)]


def _texts(path: Path, text_key: str | None) -> Iterator[str]:
    """All the text in a file, in pieces. That includes the messages of conversations."""
    for _, document in _documents(path, text_key):
        if isinstance(document, Conversation):
            yield from (message["content"] for message in document.messages)
        elif not isinstance(document, list):
            yield from document


def _documents(
    path: Path, text_key: str | None, vocab_size: float = math.inf
) -> Iterator[tuple[str, _Document]]:
    if not holds_records(path):
        yield str(path), pieces(trimmed(read_lines(path)))
        return
    for where, record in read_records(path):
        with naming(where):
            document = _document_in(record, text_key, vocab_size)
        yield where, document


def _document_in(stored: dict[str, Any], text_key: str | None, vocab_size: float) -> _Document:
    record = any_case(stored)
    text = None if text_key is None else record.get(text_key)
    if text is None and (ids := record.get(IDS_KEY)) is not None:
        valid = isinstance(ids, list) and all(type(i) is int for i in ids)
        require(valid, f"{IDS_KEY} must be a list of whole numbers")
        known = all(0 <= i < vocab_size for i in ids)
        require(known, f"{IDS_KEY} are not all in the tokenizer; use the one that made them")
        return ids
    if isinstance(text, str) and text and text_key not in LIST_KEYS:
        if record.keys() & CHAT_KEYS:
            notice_once(
                f"note: a record's {text_key!r} is read, and not its conversation; "
                "for that, set data.text_key=null"
            )
        return pieces(line[0] for line in _LINE.finditer(require_text(text, str(text_key))))
    is_listed = isinstance(text, list) or (text and text_key in LIST_KEYS)
    if conversation := conversation_in(record | {"messages": text} if is_listed else record):
        return conversation
    if text == "":
        return iter(())
    fields = ", ".join(map(repr, list(stored)[:_SHOWN_FIELDS]))
    raise UserError(
        f"no text under {text_key!r}, among its fields ({fields}); set data.text_key, or "
        f"--text-key, or give it {SHAPES}"
    )


def trimmed(lines: Iterable[str]) -> Iterator[str]:
    """Without empty lines at either end, and with a final newline, however the file was saved."""
    empty = 0
    for line in itertools.dropwhile(lambda line: line == "\n", lines):
        if line == "\n":
            empty += 1
        else:
            while empty > PIECE:
                yield "\n" * PIECE
                empty -= PIECE
            yield "\n" * empty + (line if line.endswith("\n") else line + "\n")
            empty = 0


def pieces(lines: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for line in lines:
        # No token spans a line break before unindented text, so prefer to cut there.
        if size >= PIECE and (not line[0].isspace() or size >= 2 * PIECE):
            yield "".join(held)
            held = []
            size = 0
        held.append(line)
        size += len(line)
    if held:
        yield "".join(held)


def file_tokens(
    path: Path, tokenizer: Tokenizer, text_key: str | None = "text"
) -> Iterator[list[int]]:
    parts = file_parts(path, tokenizer, text_key)
    return (part.ids if isinstance(part, Sample) else part for part in parts)


def file_parts(
    path: Path, tokenizer: Tokenizer, text_key: str | None
) -> Iterator[list[int] | Sample]:
    """Yields the ids of plain text a part at a time, and each conversation whole."""
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    eos = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    template = None
    unanswered = []
    for where, document in _documents(path, text_key, tokenizer.size):
        if isinstance(document, list):
            yield document
        elif isinstance(document, Conversation):
            template = template or ChatTemplate(tokenizer)
            with naming(where):
                samples = list(
                    template.samples(document.messages, document.tools, document.variables)
                )
            if not samples:
                unanswered.append(where)
            yield from samples
        elif (first := next(document, None)) is not None:
            parts = encode_long(tokenizer.encode_plain, [first])
            yield bos + next(parts)  # joined, since each part costs a write to disk
            yield from parts
            for piece in document:
                yield from encode_long(tokenizer.encode_plain, [piece], context="\n")
            yield eos
    if unanswered:
        count = f"{len(unanswered):,} conversations"
        notice_once(f"note: {count} have no answer and are left out, first {unanswered[0]}")


def tokenizer_sample(files: Sequence[Path], text_key: str | None) -> list[str]:
    """Short passages, spread evenly over the corpus and bounded in total."""
    sample: list[str] = []
    stride = 1
    count = 0
    for path in files:
        for piece in _texts(path, text_key):
            for start in range(0, len(piece), PASSAGE):
                if count % stride == 0:
                    sample.append(piece[start : start + PASSAGE])
                count += 1
                if len(sample) * PASSAGE > 2 * TOKENIZER_SAMPLE:
                    sample = sample[::2]
                    stride = 2 * stride
    require(any(map(str.strip, sample)), "the corpus is empty; point data.train at some text")
    return sample
