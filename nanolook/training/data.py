"""Token files: written once, memory-mapped, and cut into rows for training."""

import hashlib
import json
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nanolook.config import FORMAT_VERSION, DataConfig
from nanolook.errors import notice_once, require
from nanolook.storage.files import locked, sync, write_json
from nanolook.storage.typed import Count, read_typed
from nanolook.text.tokenizer import Tokenizer
from nanolook.training.corpus import file_identity, file_tokens, find_files, standard_library

SHARD_TOKENS = 1 << 28


class _Index(TypedDict):
    format_version: int
    dtype: Literal["<u2", "<u4"]
    sha256: str
    shards: dict[str, Count]  # each one's tokens


class Tokens:
    """A folder of shards, read as one long array."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = read_typed(folder / "index.json", _Index)
        self.digest = index["sha256"]
        dtype = np.dtype(index["dtype"])
        wanted = {name: count * dtype.itemsize for name, count in index["shards"].items()}
        found = {path.name: path.stat().st_size for path in folder.glob("[0-9]*.bin")}
        for name in sorted(wanted.keys() | found.keys()) or ["00000.bin"]:
            require(
                found.get(name) and found[name] == wanted.get(name),
                f"{folder / name} is truncated or missing, or index.json is wrong; "
                f"delete {folder} to make it again",
            )
        self.shards = [np.memmap(folder / name, dtype, "r") for name in sorted(wanted)]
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


def tokenize(files: Sequence[Path], tokenizer: Tokenizer, text_key: str, cache: Path) -> Tokens:
    """The folder is named for its inputs, so it is made again when any of them changes."""
    stamps = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    inputs = [tokenizer.fingerprint, tokenizer.bos_id, tokenizer.eos_id, text_key, stamps]
    folder = cache / hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]
    with locked(cache, wait=True):  # runs may share a cache
        if not (folder / "index.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                write_shards(files, tokenizer, text_key, folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
    return Tokens(folder)


def write_shards(files: Sequence[Path], tokenizer: Tokenizer, text_key: str, folder: Path) -> None:
    dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    shards: dict[str, int] = {}
    digest = hashlib.sha256()
    total = 0
    with tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, disable=None) as progress:
        for number, path in enumerate(files, 1):
            progress.set_postfix_str(f"file {number} of {len(files)}", refresh=False)
            for ids in file_tokens(path, tokenizer, text_key):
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
    index = {"format_version": FORMAT_VERSION, "dtype": dtype, "sha256": digest.hexdigest()}
    write_json(folder / "index.json", index | {"shards": shards})  # last: it marks the folder whole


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

    def describe(self, rows: int) -> str:
        """Equal for two splits only if that many of their rows are the same rows."""
        return f"{self.tokens.digest} {self.start} {self.block} {self.bos} {min(rows, len(self))}"

    def batch(self, rows: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """Inputs and targets, each [rows, block]."""
        starts = [self.start + row * self.block for row in rows]
        ids = np.stack([self.tokens.read(s, s + self.block + (self.bos is None)) for s in starts])
        damaged = f"{self.tokens.folder} holds ids that are no tokens; delete it to make it again"
        require(ids.max() < self.vocab_size, damaged)
        if self.bos is not None:
            ids = np.insert(ids, 0, self.bos, axis=1)
        both = torch.from_numpy(ids).to(device, non_blocking=True)
        return both[:, :-1], both[:, 1:]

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


def load_splits(config: DataConfig, tokenizer: Tokenizer, cache: Path) -> tuple[Split, Split]:
    """Training and validation rows. There may be none of the latter."""
    block = config.block_size
    bos = tokenizer.bos_id if config.bos_each_row else None
    require(bos is not None or not config.bos_each_row, "bos_each_row: the tokenizer has no BOS")
    tokens = tokenize(training_files(config), tokenizer, config.text_key, cache)
    end = len(tokens)
    if config.validation:
        held = tokenize(find_files(config.validation), tokenizer, config.text_key, cache)
        validation = Split(held, 0, len(held), block, bos, tokenizer.size)
        require(len(validation), f"data.validation has under {block + 1} tokens; give it more")
    else:
        end -= max(int(end * config.holdout), block + 1) if config.holdout else 0
        validation = Split(tokens, end, len(tokens), block, bos, tokenizer.size)
    training = Split(tokens, 0, end, block, bos, tokenizer.size)
    require(
        len(training),
        f"the corpus has {len(tokens)} tokens, too few for rows of {block} and validation; "
        "add text or lower data.block_size",
    )
    return training, validation
