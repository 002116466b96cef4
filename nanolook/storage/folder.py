"""Reads a checkpoint's folder as transformers would, where several files have a say."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nanolook.config import FAMILIES, ModelConfig
from nanolook.errors import notice_once, require
from nanolook.storage.files import read_json
from nanolook.storage.generation_config import GENERATION_CONFIG, read_generation_config, token_ids
from nanolook.storage.hf_config import from_hugging_face
from nanolook.storage.lora import base_folder, merge_adapter
from nanolook.storage.weights import (
    ADAPTER_CONFIG,
    EMBEDDING,
    HEAD,
    Weights,
    has_adapter,
    own_files,
    read_weights,
    unwrapped,
    value_head_files,
    weight_files,
)

VALUE_HEAD = re.compile(r"(model\.)?(v|value)_head\.")
_SAMPLES = 1024  # offsets in a file that its fingerprint reads
_SAMPLE_BYTES = 4096


def generation_settings(folder: Path) -> dict[str, Any]:
    return read_generation_config(_folder_with(GENERATION_CONFIG, folder))


def _folder_with(name: str, folder: Path) -> Path:
    """An adapter takes the files that it lacks from its base model."""
    return folder if (folder / name).exists() else base_folder(folder, weights=False)


def config_path(folder: Path) -> Path:
    path = _folder_with("config.json", folder) / "config.json"
    require(path.exists(), f"{path.parent} has no config.json; give a checkpoint's folder")
    return path


def stored_config(folder: Path) -> ModelConfig:
    """Reads config.json, and adds the EOS ids that chat models list in generation_config.json."""
    path = config_path(folder)
    stored = read_json(path)
    config = from_hugging_face(stored, path)
    _note_own_code(path.parent, stored)
    bos, eos = token_ids(generation_settings(folder))
    if config.bos_token_id is None:
        config = replace(config, bos_token_id=bos)
    return config.ending_at(*eos)


def _note_own_code(folder: Path, stored: dict[str, Any]) -> None:
    """transformers leaves it out too, unless it is told to trust it."""
    has_own_model = stored.get("auto_map") and "kv_layout" not in stored
    for name, is_there in (
        ("auto_map in config.json", has_own_model and stored["model_type"] in FAMILIES),
        ("custom_generate/", (folder / "custom_generate").exists()),
    ):
        if is_there:
            notice_once(f"note: {name} is left out, since nanolook runs no code of a checkpoint")


def read_folder(
    folder: Path,
    config: ModelConfig,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
    only: str = "",
) -> tuple[ModelConfig, Weights, Weights]:
    """The config, the model's weights with any adapter merged, and those stored beside the model.

    The weights decide whether the head is tied and, with an adapter, the size of the vocabulary.
    """
    if has_adapter(folder):
        dtype = dtype or torch.float32  # 16 bits would round much of a small update away
    files = weight_files(base_folder(folder))
    weights, beside = unwrapped(read_weights(files, dtype, device, only))
    if has_adapter(folder):
        merge_adapter(folder, weights, _is_tied(config, weights), dtype, device, only)
        if EMBEDDING in weights and weights[EMBEDDING].dim() == 2:
            config = replace(config, vocab_size=len(weights[EMBEDDING]))
    config = replace(config, tie_word_embeddings=_is_tied(config, weights))
    beside |= {name: weights.pop(name) for name in list(weights) if VALUE_HEAD.match(name)}
    beside |= read_weights(value_head_files(folder), dtype, device, only)
    return config, weights, beside


def _is_tied(config: ModelConfig, weights: Weights) -> bool:
    has_both = {EMBEDDING, HEAD} <= weights.keys()
    return config.tie_word_embeddings and (not has_both or weights[HEAD].equal(weights[EMBEDDING]))


def model_files(folder: Path) -> list[Path]:
    """The files that decide the model's weights. Some of a lone adapter's are in its base."""
    base = base_folder(folder)
    from_base = [] if base == folder else weight_files(base)
    return [*from_base, *own_files(folder), *folder.glob(ADAPTER_CONFIG)]


def fingerprint(folder: Path) -> str:
    """A hash that tells one set of weights from another, without reading the whole of them."""
    digest = hashlib.sha256()
    for path in model_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
