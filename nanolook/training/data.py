"""Token files: written once, memory-mapped, and cut into rows for training."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nanolook.config import FORMAT_VERSION, DataConfig, require_format
from nanolook.errors import require
from nanolook.storage.files import locked, read_json, sync, write_json
from nanolook.text.tokenizer import Tokenizer
from nanolook.training.corpus import file_tokens, find_files, standard_library

SHARD_TOKENS = 1 << 28


class Tokens:
    """A folder of shards, read as one long array."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / "index.json")
        require_format(index.get("format_version"), folder)
        self.digest: str = index["sha256"]
        self.shards = []
        for name, count in index["shards"].items():
            path = folder / name
            dtype = np.dtype(index["dtype"])
            whole = path.exists() and path.stat().st_size == count * dtype.itemsize
            require(whole, f"{path} is truncated or missing; delete {folder} to make it again")
            self.shards.append(np.memmap(path, dtype, "r"))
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
    return np.random.RandomState([seed % 2**32, epoch]).permutation(rows)  # a frozen generator


@dataclass
class Split:
    """Tokens start .. stop, as rows of `block` inputs. Every token is a target once an epoch."""

    tokens: Tokens
    start: int
    stop: int
    block: int
    bos: int | None  # if set, every row opens with it

    def __len__(self) -> int:
        return max(self.stop - self.start - (self.bos is None), 0) // self.block

    def batch(self, rows: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """Inputs and targets, each [rows, block]."""
        starts = [self.start + row * self.block for row in rows]
        ids = np.stack([self.tokens.read(s, s + self.block + (self.bos is None)) for s in starts])
        if self.bos is not None:
            ids = np.insert(ids, 0, self.bos, axis=1)
        both = torch.from_numpy(ids).to(device, non_blocking=True)
        return both[:, :-1], both[:, 1:]

    def shuffled(self, first: int, count: int, seed: int) -> list[int]:
        """Rows of an endless shuffled order that depends on the seed alone, so runs resume."""
        places = (divmod(i, len(self)) for i in range(first, first + count))
        return [int(epoch_order(len(self), seed, epoch)[place]) for epoch, place in places]


def training_files(config: DataConfig) -> list[Path]:
    return find_files(config.train) if config.train else standard_library()


def load_splits(config: DataConfig, tokenizer: Tokenizer, cache: Path) -> tuple[Split, Split]:
    """Training and validation rows. There may be none of the latter."""
    block = config.block_size
    bos = tokenizer.bos_id if config.bos_each_row else None
    require(bos is not None or not config.bos_each_row, "bos_each_row: the tokenizer has no BOS")
    tokens = tokenize(training_files(config), tokenizer, config.text_key, cache)
    end = len(tokens)
    if config.validation:
        held = tokenize(find_files(config.validation), tokenizer, config.text_key, cache)
        validation = Split(held, 0, len(held), block, bos)
        require(len(validation), f"data.validation has under {block + 1} tokens; give it more")
    else:
        end -= max(int(end * config.holdout), block + 1) if config.holdout else 0
        validation = Split(tokens, end, len(tokens), block, bos)
    training = Split(tokens, 0, end, block, bos)
    require(
        len(training),
        f"the corpus has {len(tokens)} tokens, too few for rows of {block} and validation; "
        "add text or lower data.block_size",
    )
    return training, validation
