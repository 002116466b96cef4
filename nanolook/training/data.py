"""Token files: written once, memory-mapped, and cut into rows for training."""

import hashlib
import json
import math
import shutil
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nanolook.config import FORMAT_VERSION, DataConfig
from nanolook.errors import notice_once, require
from nanolook.storage.files import locked, replacing, sync, write_json
from nanolook.storage.records import TABLES, format_of
from nanolook.storage.typed import Count, read_typed
from nanolook.text import declared
from nanolook.text.chat import Sample
from nanolook.text.tokenizer import Tokenizer
from nanolook.training.corpus import file_identity, file_parts, find_files, standard_library

SHARD_TOKENS = 1 << 28
_ANSWERS = "answers.bin"  # for each answer: its conversation's start, its own, and its stop


class _Index(TypedDict):
    format_version: int
    dtype: Literal["<u2", "<u4"]
    sha256: str
    shards: dict[str, Count]  # each one's tokens
    answers: NotRequired[Count]  # only in a corpus with conversations


class Tokens:
    """A folder of shards, read as one long array."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = read_typed(folder / "index.json", _Index)
        self.digest = index["sha256"]
        dtype = np.dtype(index["dtype"])
        wanted = {name: count * dtype.itemsize for name, count in index["shards"].items()}
        shards = sorted(wanted)
        if "answers" in index:
            wanted[_ANSWERS] = index["answers"] * 3 * np.int64().itemsize
        present = [*folder.glob("[0-9]*.bin"), *folder.glob(_ANSWERS)]
        found = {path.name: path.stat().st_size for path in present}
        for name in sorted(wanted.keys() | found.keys()) or ["00000.bin"]:
            require(
                found.get(name) and found[name] == wanted.get(name),
                f"{folder / name} is truncated or missing, or index.json is wrong; "
                f"delete {folder} to make it again",
            )
        self.shards = [np.memmap(folder / name, dtype, "r") for name in shards]
        self.answers: np.ndarray | None = None  # [answers, 3]
        if "answers" in index:
            stored = np.fromfile(folder / _ANSWERS, "<i8").reshape(-1, 3)
            self.answers = np.asfortranarray(stored)  # its first column is searched
        self.starts = np.cumsum([0, *map(len, self.shards)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        first, last = np.searchsorted(self.starts, [start, stop - 1], "right") - 1
        parts = [
            self.shards[i][max(start - self.starts[i], 0) : stop - self.starts[i]]
            for i in range(first, last + 1)
        ]
        return np.concatenate(parts).astype(np.int64)


def tokenize(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    text_key: str | None,
    cache: Path,
    in_use: Collection[str] = (),
) -> Tokens:
    """The folder is named for its inputs, so it is made again when any of them changes.

    The first release had fewer inputs. Its folders still serve a run that has them `in_use`.
    """
    stamps = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    inputs = [tokenizer.fingerprint, tokenizer.bos_id, tokenizer.eos_id, text_key, stamps]
    rules = [*tokenizer.rules, *sorted({format_of(file) for file in files} & {*TABLES})]
    stored = partial(declared.stored_template, tokenizer.folder, tokenizer.settings)
    chat = [stored(), stored("tool_use"), tokenizer.spelling("pad"), tokenizer.marking]
    oldest, plain, with_chats = (
        cache / hashlib.sha256(json.dumps(inputs + more).encode()).hexdigest()[:16]
        for more in ([], rules, rules + chat)
    )
    with locked(cache, wait=True):  # runs may share a cache
        has_older = oldest != plain and (oldest / "index.json").exists()
        if has_older and (found := Tokens(oldest)).digest in in_use:
            return found
        for folder in (plain, with_chats):
            if (folder / "index.json").exists():
                return Tokens(folder)
            shutil.rmtree(folder, ignore_errors=True)
        with_chats.mkdir()
        try:
            write_shards(files, tokenizer, text_key, with_chats)
        except BaseException:
            shutil.rmtree(with_chats)
            raise
        return Tokens(with_chats if (with_chats / _ANSWERS).exists() else with_chats.rename(plain))


def write_shards(
    files: Sequence[Path], tokenizer: Tokenizer, text_key: str | None, folder: Path
) -> None:
    dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    shards: dict[str, int] = {}
    digest = hashlib.sha256()
    total = 0
    answers = array("q")
    with tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, disable=None) as progress:
        for number, path in enumerate(files, 1):
            progress.set_postfix_str(f"file {number} of {len(files)}", refresh=False)
            for part in file_parts(path, tokenizer, text_key):
                ids = part.ids if isinstance(part, Sample) else part
                for answer in part.answers if isinstance(part, Sample) else ():
                    answers.extend([total, total + answer.start, total + answer.stop])
                name = f"{total // SHARD_TOKENS:05}.bin"
                content = np.array(ids, dtype).tobytes()
                if ids:
                    with open(folder / name, "ab") as shard:
                        shard.write(content)
                    shards[name] = shards.get(name, 0) + len(ids)
                digest.update(content)
                total += len(ids)
                progress.update(len(ids))
    require(total, f"the corpus is empty ({files[0]}); point data.train at some text")
    for name in shards:
        sync(folder / name)
    index = {"format_version": FORMAT_VERSION, "dtype": dtype, "shards": shards}
    if answers:
        content = np.array(answers, "<i8").tobytes()
        with replacing(folder / _ANSWERS) as scratch:
            scratch.write_bytes(content)
        digest.update(content)
        index["answers"] = len(answers) // 3
    index["sha256"] = digest.hexdigest()
    write_json(folder / "index.json", index)  # last: it marks the folder whole


@lru_cache(maxsize=2)
def epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    generator = np.random.RandomState([seed % 2**32, epoch % 2**32])  # numpy has frozen this one
    return generator.permutation(rows)


@dataclass
class Split:
    """Tokens start .. stop, as rows of `block` inputs. Every token is a target once an epoch."""

    tokens: Tokens
    start: int
    stop: int
    block: int
    bos: int | None  # if set, every row opens with it
    vocab_size: float = math.inf

    def __len__(self) -> int:
        return max(self.stop - self.start - (self.bos is None), 0) // self.block

    def divide(self, share: float) -> tuple["Split", "Split"]:
        """The rest, and that share from the end: at least one row, unless it is 0."""
        end = self.stop - (max(int(self.stop * share), self.block + 1) if share else 0)
        return replace(self, stop=end), replace(self, start=end)

    def describe(self, rows: int) -> str:
        """Equal for two splits only if that many of their rows are the same rows."""
        return f"{self.tokens.digest} {self.start} {self.block} {self.bos} {min(rows, len(self))}"

    def batch(self, rows: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """Inputs and targets, each [rows, block]."""
        starts = [self.start + row * self.block for row in rows]
        ids = np.stack([self.tokens.read(s, s + self.block + (self.bos is None)) for s in starts])
        self._check(ids)
        if self.bos is not None:
            ids = np.insert(ids, 0, self.bos, axis=1)
        both = torch.from_numpy(ids).to(device, non_blocking=True)
        return both[:, :-1], both[:, 1:]

    def _check(self, ids: np.ndarray) -> None:
        damaged = f"{self.tokens.folder} holds ids that are no tokens; delete it to make it again"
        require(ids.max() < self.vocab_size, damaged)

    def shuffled(self, first: int, count: int, seed: int) -> list[int]:
        """Rows of an endless shuffled order that depends on the seed alone, so runs resume."""
        places = (divmod(i, len(self)) for i in range(first, first + count))
        return [int(epoch_order(len(self), seed, epoch)[place]) for epoch, place in places]


def training_files(config: DataConfig) -> list[Path]:
    """Less the validation files, unless it was asked to validate on all that it trains on."""
    files = find_files(config.train) if config.train else standard_library()
    held = set(map(file_identity, find_files(config.validation)))
    kept = [file for file in files if file_identity(file) not in held]
    if not kept:
        notice_once("note: data.validation holds all of data.train, so nothing is held out")
    elif len(kept) < len(files):
        notice_once(f"note: {len(files) - len(kept)} of data.train's files only validate")
    return kept or files
