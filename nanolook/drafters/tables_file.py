"""`--tables FILE`: what `auto` has learned, between runs. docs/drafting.md has the format."""

import hashlib
import json
from pathlib import Path
from typing import TypedDict

import numpy as np
import safetensors.numpy
from numpy import ndarray

from nanolook.drafters.evidence import Evidence
from nanolook.errors import UserError, naming, parsing, require
from nanolook.kernels.tables import KEPT_WAYS, WIDTH
from nanolook.storage.files import parse_object, replacing
from nanolook.storage.new_outputs import creating
from nanolook.storage.paths import as_path
from nanolook.storage.typed import typed

VERSION = 1
MAX_BYTES = 256 << 20  # several times what full tables take
_HINT = "it is left as it is, so delete it or name another file"
# Each array's dtype, and its shape after the first axis.
_ENTRIES = {
    "keys": ("uint64", ()),
    "counts": ("uint32", (2,)),
    "tokens": ("int32", (WIDTH,)),
    "shares": ("float32", (WIDTH,)),
}
_FIELDS = {"keys": "keys", "counts": "counts", "tokens": "tokens", "shares": "probs"}  # of Tables
_WEIGHTS = {"seeds": ("int64", ()), "weights": ("float32", (2, 2, 3))}
_CLOCK = {"clock": ("uint32", ())}


class Vocabulary(TypedDict):
    """Whose token ids a file holds."""

    name: str  # for messages
    fingerprint: str


class _Header(TypedDict):
    vocabulary: Vocabulary
    sha256: str


def _checksum(arrays: dict[str, ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].ravel().data)
    return digest.hexdigest()


def _seeds(evidence: Evidence) -> list[int]:
    """Of each row of weights. The last belongs to no source."""
    return [*(source.seed for source in evidence.sources), -1]


def save_tables(path: str | Path, evidence: Evidence, vocabulary: Vocabulary) -> None:
    """Only the entries that outlive a sequence."""
    path = as_path(path)
    tables = evidence.tables
    used = tables.counts[:, :KEPT_WAYS, 0].nonzero()  # Ctrl-C may leave a key with no count
    arrays = {name: getattr(tables, field)[used] for name, field in _FIELDS.items()}
    arrays["tokens"] *= arrays["shares"] > 0  # a free entry may still hold an evicted token
    arrays["clock"] = np.array([tables.clock % 2**32], np.uint32)
    arrays["seeds"] = np.array(_seeds(evidence), np.int64)
    arrays["weights"] = evidence.weights.swapaxes(0, 1).copy()
    header = {"vocabulary": vocabulary, "sha256": _checksum(arrays)}
    metadata = {"nanolook_tables": str(VERSION), "header": json.dumps(header)}
    writing = replacing if _may_replace(path, vocabulary) else creating
    with writing(path.resolve(), private=True) as partial:  # it holds the user's text
        partial.write_bytes(safetensors.numpy.save(arrays, metadata))


def _may_replace(path: Path, vocabulary: Vocabulary) -> bool:
    """A file that loading would refuse may have been put there since."""
    try:
        if path.exists() and path.stat().st_size:
            _read(path, vocabulary)
    except UserError:
        return False
    return True


def load_tables(path: str | Path, vocabulary: Vocabulary) -> Evidence:
    """Empty ones if there is no such file."""
    path = as_path(path)
    evidence = Evidence()
    if not path.exists():
        return evidence
    arrays = _read(path, vocabulary)
    tables = evidence.tables
    tables.clock = int(arrays["clock"].max(initial=1))
    # As kernels/tables.py places them. If BUCKETS has shrunk, the newest of each bucket stay.
    buckets = (arrays["keys"] >> 32).astype(np.int64) % len(tables.keys)
    order = np.lexsort((~arrays["counts"][:, 1], buckets))
    buckets = buckets[order]
    ways = np.arange(len(order)) - np.searchsorted(buckets, buckets)
    fits = ways < KEPT_WAYS
    for name, field in _FIELDS.items():
        getattr(tables, field)[buckets[fits], ways[fits]] = arrays[name][order[fits]]
    stored = dict(zip(arrays["seeds"].tolist(), arrays["weights"], strict=True))
    for row, seed in enumerate(_seeds(evidence)):
        evidence.weights[:, row] = stored.get(seed, evidence.weights[:, row])
    return evidence


def _read(path: Path, vocabulary: Vocabulary) -> dict[str, ndarray]:
    require(path.is_file(), f"{path} is not a file; name a file of tables")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is too large to hold tables; {_HINT}")
    with parsing(path, _HINT):
        file = safetensors.safe_open(path, "numpy")
        metadata = file.metadata() or {}
    require("nanolook_tables" in metadata, f"{path} holds no tables; {_HINT}")
    require(
        metadata["nanolook_tables"] == str(VERSION),
        f"{path} has format version {metadata['nanolook_tables']!r}, and this nanolook reads "
        f"version {VERSION}; upgrade nanolook",
    )
    with parsing(path, _HINT):
        arrays = {name: file.get_tensor(name) for name in _ENTRIES | _WEIGHTS | _CLOCK}
    with naming(f"{path} is damaged"):
        header = typed(parse_object(metadata.get("header", ""), "its header"), _Header, "")
        require(header["sha256"] == _checksum(arrays), f"its checksum is wrong; {_HINT}")
        for group in (_ENTRIES, _WEIGHTS, _CLOCK):
            length = arrays[next(iter(group))].size
            for name, (dtype, shape) in group.items():
                array = arrays[name]
                sound = array.dtype == dtype and array.shape == (length, *shape)
                require(sound and np.isfinite(array).all(), f"its {name} are wrong; {_HINT}")
        require(arrays["counts"][:, 0].all(), f"its counts are wrong; {_HINT}")
    theirs = header["vocabulary"]
    require(
        theirs["fingerprint"] == vocabulary["fingerprint"],
        f"{path} was made for the tokenizer of {theirs['name']!r}, and {vocabulary['name']!r} has "
        "another; name another file",
    )
    return arrays
