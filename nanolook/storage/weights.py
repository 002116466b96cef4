"""The files of a checkpoint, and reading the weights among them."""

import hashlib
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import torch
from safetensors import safe_open
from torch import Tensor

from nanolook.errors import UserError, parsing, require
from nanolook.storage.mapped import map_tensors
from nanolook.storage.typed import read_typed
from nanolook.text.tokenizer import MAIN_FILES, SIDE_FILES

WEIGHT_FILES = (  # the first that is there is read
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
SMALL_FILES = ["config.json", "generation_config.json", *MAIN_FILES, *SIDE_FILES]
_SAMPLES = 1024  # places in a file that its fingerprint reads
_SAMPLE_BYTES = 4096
_OLD_ROPE = "rotary_emb.inv_freq"  # older transformers stored these; they follow from the config


class _Index(TypedDict):
    weight_map: dict[str, str]


def weight_source(folder: Path) -> Path:
    """The one file of weights, or the index of several."""
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return folder / name
    raise UserError(
        f"{folder} has no model.safetensors or pytorch_model.bin; fetch or save it again"
    )


def weight_files(folder: Path) -> list[Path]:
    source = weight_source(folder)
    if source.suffix != ".json":
        return [source]
    names = sorted(set(read_typed(source, _Index)["weight_map"].values()))
    for shard in names:
        require(Path(shard).name == shard, f"{source}: shard {shard} is outside the folder")
        require((folder / shard).is_file(), f"{source}: shard {shard} is missing; fetch it again")
    return [folder / shard for shard in names]


def read_weights(folder: Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in weight_files(folder):
        weights |= map_tensors(path) if path.suffix == ".safetensors" else _unpickle(path)
    return {name: weight for name, weight in weights.items() if not name.endswith(_OLD_ROPE)}


def _unpickle(path: Path) -> dict[str, Tensor]:
    with parsing(path), warnings.catch_warnings(action="ignore"):
        try:
            shard = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # its message advises running the file's code
            shard = None
    if isinstance(shard, dict) and all(
        isinstance(name, str) and isinstance(weight, Tensor) for name, weight in shard.items()
    ):
        return shard
    raise UserError(f"{path} is not a plain set of tensors; fetch it again, or use safetensors")


def fingerprint(folder: Path) -> str:
    """Tells one training's weights from another's, wherever they lie, without reading them all."""
    digest = hashlib.sha256()
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for place in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(place)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def read_notes(path: Path, hint: str) -> dict[str, str]:
    """What `save_checkpoint` put in a safetensors file's header."""
    with parsing(path, hint), safe_open(path, "pt") as file:
        return file.metadata() or {}


def require_finite(weights: Mapping[str, Tensor], hint: str) -> None:
    for name, weight in weights.items():
        finite = weight.sum().isfinite() or weight.isfinite().all()  # a sum is fast, but overflows
        require(finite, f"{name} is not finite in {weight.dtype}; {hint}")
