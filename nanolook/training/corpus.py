"""From files, folders and globs to documents, read in bounded memory.

The rule for documents: a text file is one, and so is each record of a JSON Lines file. Each
becomes BOS, its text, EOS. Text is always text: `</s>` in a corpus is four characters.
A record with no text may hold `token_ids`, which are taken as they are.
"""

import glob
import itertools
import math
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nanolook.errors import require
from nanolook.storage.files import read_json_lines, read_lines, require_text
from nanolook.storage.paths import user_path
from nanolook.text.long_text import encode_long
from nanolook.text.tokenizer import Tokenizer

IDS_KEY = "token_ids"
PIECE = 1 << 16  # a document is tokenized in pieces of about this many characters
TOKENIZER_SAMPLE = 4 << 20  # characters
PASSAGE = 1024  # characters, of each part of that sample
_LINE = re.compile(r".+\n?|\n")
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def standard_library() -> list[Path]:
    """The running Python's own source, less tests and tables."""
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
    once: dict[tuple[int, int], Path] = {}
    for file in files:
        once.setdefault(file_identity(file), file)
    return list(once.values())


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


def documents(path: Path, text_key: str) -> Iterator[Iterator[str]]:
    """Each document that is text, in pieces."""
    return (each for each in _documents(path, text_key) if not isinstance(each, list))


def _documents(
    path: Path, text_key: str, vocab_size: float = math.inf
) -> Iterator[Iterator[str] | list[int]]:
    if not path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
        yield pieces(trimmed(read_lines(path)))
        return
    for where, record in read_json_lines(path):
        text = record.get(text_key)
        if text is None and (ids := record.get(IDS_KEY)) is not None:
            valid = isinstance(ids, list) and all(type(i) is int for i in ids)
            require(valid, f"{where}: {IDS_KEY} must be a list of whole numbers")
            known = all(0 <= i < vocab_size for i in ids)
            require(
                known, f"{where}: {IDS_KEY} are not all in the tokenizer; use the one they suit"
            )
            yield ids
            continue
        hint = "set data.text_key, or --text-key"
        require(isinstance(text, str), f"{where}: no text under {text_key!r}; {hint}")
        yield pieces(line[0] for line in _LINE.finditer(require_text(str(text), where)))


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
        # No token spans a line break before unindented text, so wait a while for such a place.
        if size >= PIECE and (not line[0].isspace() or size >= 2 * PIECE):
            yield "".join(held)
            held = []
            size = 0
        held.append(line)
        size += len(line)
    if held:
        yield "".join(held)


def file_tokens(path: Path, tokenizer: Tokenizer, text_key: str = "text") -> Iterator[list[int]]:
    bos, eos = ([] if i is None else [i] for i in (tokenizer.bos_id, tokenizer.eos_id))
    for document in _documents(path, text_key, tokenizer.size):
        if isinstance(document, list):
            yield document
        elif (first := next(document, None)) is not None:
            parts = encode_long(tokenizer.encode_plain, [first])
            yield bos + next(parts)  # each part costs a write
            yield from parts
            for piece in document:
                yield from encode_long(tokenizer.encode_plain, [piece], context="\n")
            yield eos


def tokenizer_sample(files: Sequence[Path], text_key: str) -> list[str]:
    """Short passages, spread evenly over the corpus and bounded in total."""
    sample: list[str] = []
    stride = 1
    count = 0
    for path in files:
        for piece in itertools.chain.from_iterable(documents(path, text_key)):
            for start in range(0, len(piece), PASSAGE):
                if count % stride == 0:
                    sample.append(piece[start : start + PASSAGE])
                count += 1
                if len(sample) * PASSAGE > 2 * TOKENIZER_SAMPLE:
                    sample = sample[::2]
                    stride = 2 * stride
    require(any(map(str.strip, sample)), "the corpus is empty; point data.train at some text")
    return sample
