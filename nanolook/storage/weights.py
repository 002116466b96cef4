"""The files of a checkpoint, and reading the weights among them."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import torch
from safetensors import safe_open
from torch import Tensor

from nanolook.errors import UserError, notice_once, parsing, require
from nanolook.storage.tensor_file import read_tensors
from nanolook.storage.typed import read_typed
from nanolook.text.declared import MAIN_FILES, SIDE_FILES

WEIGHT_FILES = (  # the first that is there is read
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
SMALL_FILES = ["config.json", "generation_config.json", *MAIN_FILES, *SIDE_FILES]
_SAMPLES = 1024  # offsets in a file that its fingerprint reads
_SAMPLE_BYTES = 4096
# Older transformers stored RoPE's frequencies, which follow from the config. TRL adds a value head.
_IGNORED = re.compile(r"rotary_emb\.inv_freq$|\bv_head\.summary\.")
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_EMBEDDING = "embed_tokens.weight"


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


def read_weights(
    folder: Path, dtype: torch.dtype | None = None, device: torch.device | str = "cpu"
) -> dict[str, Tensor]:
    """Each is cast and moved as it is read, so that memory never holds the model twice."""
    weights = {
        name: weight.to(device, dtype if weight.is_floating_point() else None)
        for path in weight_files(folder)
        for name, weight in read_tensors(path)
        if not _IGNORED.search(name)
    }
    return _unwrapped(weights)


def _unwrapped(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Removes what torch.compile, DDP, FSDP or a trainer's own module added to the names."""
    weights = {_WRAPPERS.sub("", name): weight for name, weight in stored.items()}
    require(len(weights) == len(stored), "a weight is stored twice, once wrapped; save it again")
    stacks = [name.removesuffix(_EMBEDDING) for name in weights if name.endswith(_EMBEDDING)]
    if len(stacks) != 1:
        return weights
    stack = stacks[0]  # the prefix that stands for our `model.`
    outer = stack.removesuffix("model.") if f".{stack}".endswith(".model.") else stack
    renamed = {}
    for name, weight in weights.items():
        if name.startswith(stack) and not name.startswith(outer + "lm_head."):
            renamed["model." + name.removeprefix(stack)] = weight
        elif name.startswith(outer) or name.startswith("lm_head."):
            renamed[name.removeprefix(outer)] = weight
        else:
            notice_once(f"note: {name.split('.')[0]} is stored beside the model, and is left out")
    return renamed


def fingerprint(folder: Path) -> str:
    """A hash that tells one set of weights from another, without reading the whole of them."""
    digest = hashlib.sha256()
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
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
