"""The files of a checkpoint, and reading the weights among them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import torch
from safetensors import safe_open
from torch import Tensor

from nanolook.errors import UserError, parsing, require
from nanolook.storage.generation_config import GENERATION_CONFIG
from nanolook.storage.tensor_file import read_tensors
from nanolook.storage.typed import read_typed
from nanolook.text.declared import MAIN_FILES, SIDE_FILES, model_settings

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
WEIGHT_FILES = (  # the first that is there is read
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")  # LLaMA-Factory's
SMALL_FILES = ["config.json", GENERATION_CONFIG, ADAPTER_CONFIG, *MAIN_FILES, *SIDE_FILES]
WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_IGNORED = "rotary_emb.inv_freq"  # older transformers stored it, but it follows from the config
_EMBEDDING = EMBEDDING.removeprefix("model.")

Weights = dict[str, Tensor]


class _Index(TypedDict):
    weight_map: dict[str, str]


def named_weights(folder: Path) -> str | None:
    """The file that config.json names in place of the usual ones."""
    name = model_settings(folder).get("transformers_weights")
    is_plain = re.fullmatch(r"[^/\0]+\.safetensors(\.index\.json)?", str(name))
    require(
        name is None or is_plain,
        f"{folder / 'config.json'}: transformers_weights is {name!r}; "
        "name a safetensors file or index in the same folder",
    )
    return name


def has_weights(folder: Path) -> bool:
    names = [named] if (named := named_weights(folder)) else WEIGHT_FILES
    return any((folder / name).exists() for name in names)


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def is_lone_adapter(folder: Path) -> bool:
    """Whether the folder holds an adapter, but not the model that it belongs on."""
    return has_adapter(folder) and not ((folder / "config.json").exists() and has_weights(folder))


def _first_of(folder: Path, *names: str) -> Path:
    for name in names:
        if (folder / name).exists():
            return folder / name
    files = " or ".join([name for name in names if not name.endswith(".json")] or names)
    raise UserError(f"{folder} has no {files}; fetch or save it again")


def adapter_file(folder: Path) -> Path:
    return _first_of(folder, *ADAPTER_FILES)


def weight_source(folder: Path) -> Path:
    """The one file of weights, or the index of several."""
    named = named_weights(folder)
    return _first_of(folder, named) if named else _first_of(folder, *WEIGHT_FILES)


def weight_files(folder: Path) -> list[Path]:
    source = weight_source(folder)
    if source.suffix != ".json":
        return [source]
    names = sorted(set(read_typed(source, _Index)["weight_map"].values()))
    for shard in names:
        require(Path(shard).name == shard, f"{source}: shard {shard} is outside the folder")
        require((folder / shard).is_file(), f"{source}: shard {shard} is missing; fetch it again")
    return [folder / shard for shard in names]


def own_files(folder: Path) -> list[Path]:
    """The files in this folder that make up the model's weights, an adapter's included."""
    files = [] if is_lone_adapter(folder) else weight_files(folder)
    return [*files, adapter_file(folder)] if has_adapter(folder) else files


def value_head_files(folder: Path) -> list[Path]:
    """Beside a lone adapter, TRL saves the value head as if it were the whole model."""
    names = [*VALUE_HEAD_FILES, *(["pytorch_model.bin"] if is_lone_adapter(folder) else [])]
    return [folder / name for name in names if (folder / name).exists()]


def read_weights(
    files: list[Path], dtype: torch.dtype | None, device: torch.device | str | None, only: str = ""
) -> Weights:
    """Each is cast and moved as it is read, so that memory never holds the model twice."""
    return {
        name: weight.to(device, dtype if weight.is_floating_point() else None)
        for path in files
        for name, weight in read_tensors(path, only, in_place=device is None)
        if not name.endswith(_IGNORED)
    }


def unwrapped(stored: Weights) -> tuple[Weights, Weights]:
    """Removes what torch.compile, DDP, FSDP or a trainer's own module added to the names.

    Returns the model's weights, and those of the trainer's other modules.
    """
    weights = {WRAPPERS.sub("", name): weight for name, weight in stored.items()}
    require(len(weights) == len(stored), "a weight is stored twice, once wrapped; save it again")
    stacks = [name.removesuffix(_EMBEDDING) for name in weights if name.endswith(_EMBEDDING)]
    if len(stacks) != 1:
        return weights, {}
    stack = stacks[0]  # the prefix that stands for our `model.`
    outer = stack.removesuffix("model.") if f".{stack}".endswith(".model.") else stack
    renamed = {}
    beside = {}
    for name, weight in weights.items():
        if name.startswith(stack) and not name.startswith(outer + "lm_head."):
            renamed["model." + name.removeprefix(stack)] = weight
        elif name.startswith(outer) or name.startswith("lm_head."):
            renamed[name.removeprefix(outer)] = weight
        else:
            beside[name] = weight
    return renamed, beside


def read_notes(path: Path, hint: str) -> dict[str, str]:
    """What `save_checkpoint` put in a safetensors file's header."""
    with parsing(path, hint), safe_open(path, "pt") as file:
        return file.metadata() or {}


def require_finite(weights: Mapping[str, Tensor], hint: str) -> None:
    for name, weight in weights.items():
        finite = weight.sum().isfinite() or weight.isfinite().all()  # a sum is fast, but overflows
        require(finite, f"{name} is not finite in {weight.dtype}; {hint}")
