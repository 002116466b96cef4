"""Token files: written once, memory-mapped, and cut into sequences for training."""

import hashlib
import json
import shutil
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nanolook.config import FORMAT_VERSION, STANDARD_LIBRARY, DataConfig
from nanolook.errors import notice_once, require
from nanolook.storage.files import replacing, sync, write_json
from nanolook.storage.locks import locked
from nanolook.storage.records import TABLES, format_of, holds_records
from nanolook.storage.scratch import scratch_folder
from nanolook.storage.typed import Count, read_typed
from nanolook.text import declared
from nanolook.text.tokenizer import Tokenizer
from nanolook.training.corpus import file_identity, file_parts, find_files, standard_library

SHARD_TOKENS = 1 << 28
_ANSWERS = "answers.bin"  # for each answer: where its sequence starts, and its own start and stop
_CONTINUED = "continued.bin"  # the start of each sequence that is not its conversation's first
# Raise this whenever a file gives other tokens than it did, so that new runs tokenize it again.
_RULES = 3


class _Index(TypedDict):
    format_version: int
    dtype: Literal["<u2", "<u4"]
    sha256: str
    shards: dict[str, Count]  # the number of tokens in each
    answers: NotRequired[Count]  # only in a corpus with conversations
    continued: NotRequired[Count]  # only if a conversation takes several sequences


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
        if "continued" in index:
            wanted[_CONTINUED] = index["continued"] * np.int64().itemsize
        present = [*folder.glob("[0-9]*.bin"), *folder.glob(_ANSWERS), *folder.glob(_CONTINUED)]
        found = {path.name: path.stat().st_size for path in present}
        for name in sorted(wanted.keys() | found.keys()) or ["00000.bin"]:
            require(
                found.get(name) and found[name] == wanted.get(name),
                f"{folder / name} is truncated or missing, or index.json is wrong; "
                f"delete {folder} to make it again",
            )
        self.shards = [np.memmap(folder / name, dtype, "r") for name in shards]
        stored = np.fromfile(folder / _ANSWERS, "<i8") if "answers" in index else np.empty(0)
        self.answers = np.asfortranarray(stored.reshape(-1, 3))  # its first column is searched
        self.continued = np.fromfile(folder / _CONTINUED, "<i8") if "continued" in index else ()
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
    variables: Mapping[str, Any] | None = None,
) -> Tokens:
    """The folder's name is a hash of its inputs, so it is made again when any of them changes.

    Earlier releases hashed fewer inputs. Such a folder is still used if its digest is `in_use`,
    that is, if the run that is being resumed trained or validated on it.
    """
    stamps = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    inputs = [tokenizer.fingerprint, tokenizer.bos_id, tokenizer.eos_id, text_key, stamps]
    rules = [*tokenizer.rules, *sorted({format_of(file) for file in files} & {*TABLES})]
    template = partial(declared.stored_template, tokenizer.settings)
    chat = [template(), template("tool_use"), tokenizer.spelling("pad"), tokenizer.marking]
    earlier = [cache / _folder_name(inputs + more) for more in ([], rules, rules + chat)]
    if any(map(holds_records, files)) or tokenizer.has_special_pieces:
        rules.append(_RULES)
    plain = cache / _folder_name(inputs + rules)
    # Only conversations depend on the template.
    with_chats = cache / _folder_name([*inputs, *rules, *chat, variables or {}])
    cache.mkdir(parents=True, exist_ok=True)
    with locked(cache, wait=True):  # runs may share a cache
        for folder in earlier if in_use else ():
            if (folder / "index.json").exists() and (tokens := Tokens(folder)).digest in in_use:
                return tokens
        for folder in (plain, with_chats):
            if (folder / "index.json").exists():
                return Tokens(folder)
            shutil.rmtree(folder, ignore_errors=True)
        with scratch_folder(cache, with_chats.name) as scratch:
            write_shards(files, tokenizer, text_key, variables, scratch)
            return Tokens(scratch.rename(with_chats if (scratch / _ANSWERS).exists() else plain))


def _folder_name(inputs: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]


def write_shards(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    text_key: str | None,
    variables: Mapping[str, Any] | None,
    folder: Path,
) -> None:
    dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    shards: dict[str, int] = {}
    digest = hashlib.sha256()
    total = 0
    answers = array("q")
    continued = array("q")
    with tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, disable=None) as progress:
        for number, path in enumerate(files, 1):
            progress.set_postfix_str(f"file {number} of {len(files)}", refresh=False)
            for part in file_parts(path, tokenizer, text_key, variables):
                ids = part if isinstance(part, list) else []
                for sample in part if isinstance(part, tuple) else ():
                    start = total + len(ids)
                    continued.extend([start] if ids else [])
                    for answer in sample.answers:
                        answers.extend([start, start + answer.start, start + answer.stop])
                    ids += sample.ids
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
    for name, positions, width in ((_ANSWERS, answers, 3), (_CONTINUED, continued, 1)):
        if positions:
            content = np.array(positions, "<i8").tobytes()
            with replacing(folder / name) as scratch:
                scratch.write_bytes(content)
            digest.update(content)
            index[name.removesuffix(".bin")] = len(positions) // width
    index["sha256"] = digest.hexdigest()
    write_json(folder / "index.json", index)  # written last, since it marks the folder complete


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    # numpy promises that RandomState's numbers never change, so a run resumes after an upgrade.
    return np.random.RandomState([seed % 2**32, epoch % 2**32]).permutation(count)


class MicroBatch(NamedTuple):
    ids: Tensor  # [B, T]
    targets: Tensor  # [B, T], with IGNORE where a token is not scored
    weight: float = 1.0  # its scored tokens, over the mean number in the step's micro-batches


@dataclass
class Split:
    """Tokens start .. stop, as sequences of `block` inputs. An epoch predicts each token once."""

    tokens: Tokens
    start: int
    stop: int
    block: int
    bos: int | None  # if set, every sequence starts with it
    vocab_size: int

    def __len__(self) -> int:
        return max(self.stop - self.start - (self.bos is None), 0) // self.block

    @property
    def token_count(self) -> int:
        """The tokens in its sequences, without any that are cut off or left out."""
        return len(self) * self.block

    def at_once(self, indices: Sequence[int], wanted: int) -> int:
        """How many of those sequences to put in one batch, if `wanted` is the most."""
        return wanted

    def divide(self, fraction: float) -> tuple["Split", "Split"]:
        """Cuts that fraction off the end, as a second split. Unless it is 0, that is not empty."""
        held_out = max(int(self.stop * fraction), self.block + 1) if fraction else 0
        end = self.stop - held_out
        return replace(self, stop=end), replace(self, start=end)

    def fingerprint(self, count: int) -> str:
        """It is equal for two splits only if validating on `count` sequences reads the same."""
        return f"{self.tokens.digest} {self.start} {self.block} {self.bos} {min(count, len(self))}"

    def batch(self, indices: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """The inputs and the targets of those sequences, each [B, block]."""
        starts = [self.start + index * self.block for index in indices]
        length = self.block + 1 if self.bos is None else self.block
        ids = np.stack([self._read(start, start + length) for start in starts])
        if self.bos is not None:
            ids = np.insert(ids, 0, self.bos, axis=1)
        both = torch.from_numpy(ids).to(device, non_blocking=True)
        return both[:, :-1], both[:, 1:]

    def _read(self, start: int, stop: int) -> np.ndarray:
        ids = self.tokens.read(start, stop)
        damaged = f"{self.tokens.folder} holds invalid token ids; delete it to make it again"
        require(ids.max() < self.vocab_size, damaged)
        return ids

    def shuffled(self, first: int, count: int, seed: int) -> list[int]:
        """`count` indices of an endless shuffled order. It depends only on the seed."""
        positions = (divmod(i, len(self)) for i in range(first, first + count))
        return [int(epoch_order(len(self), seed, epoch)[i]) for epoch, i in positions]


def training_files(config: DataConfig) -> list[Path]:
    """data.train's files without data.validation's, unless that would leave none."""
    names = config.train or (STANDARD_LIBRARY,)
    files = standard_library() if STANDARD_LIBRARY in names else []
    files += find_files([name for name in names if name != STANDARD_LIBRARY])
    held = set(map(file_identity, find_files(config.validation)))
    kept = [file for file in files if file_identity(file) not in held]
    if not kept:
        notice_once("note: data.validation holds all of data.train, so nothing is held out")
    elif len(kept) < len(files):
        count = len(files) - len(kept)
        notice_once(f"note: {count} of data.train's files are used only for validation")
    return kept or files
