"""Merges a PEFT LoRA adapter into its base model's weights. Nothing of PEFT is needed for it."""

import re
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from nanolook.errors import UserError, naming, require
from nanolook.storage.hub import at_revision, find_folder
from nanolook.storage.typed import read_typed
from nanolook.storage.weights import (
    ADAPTER_CONFIG,
    EMBEDDING,
    HEAD,
    WRAPPERS,
    adapter_file,
    has_adapter,
    is_lone_adapter,
    read_weights,
)

_HINT = "merge the adapter with PEFT's merge_and_unload(), and load the result"
# The values that are implemented. Other ways to initialise an adapter change its base's weights.
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}
# These matter only in training, or the stored tensors show their effect. Any other must be unset.
_IGNORED = (
    "auto_mapping bias ensure_weight_tying eva_config exclude_modules fan_in_fan_out "
    "inference_mode layers_pattern layers_to_transform lora_bias lora_dropout lora_dtype "
    "lorap_emb_lr lorap_lr_ratio megatron_core merge_weights peft_version qalora_group_size "
    "runtime_config target_modules"
).split()
_PART = re.compile(r"(.+)\.lora_(.+)")  # a module's name, and one of its adapter's tensors
_WRAPPED = re.compile(r"\b(base_layer|original_module|modules_to_save)\.")


class _Settings(TypedDict, total=False):
    base_model_name_or_path: str | None
    revision: str | None
    r: int
    lora_alpha: float
    rank_pattern: dict[str, int] | None
    alpha_pattern: dict[str, float] | None
    use_rslora: bool | None
    use_dora: bool | None
    modules_to_save: list[str] | None


def _read_settings(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG
    settings: dict[str, Any] = {"r": 8, "lora_alpha": 8} | dict(read_typed(path, _Settings))
    with naming(path):
        for key, values in _CHOICES.items():
            value = settings.get(key)
            require(value in values, f"{key}={value} is not implemented; {_HINT}")
        for key in sorted(settings.keys() - {*_Settings.__annotations__, *_CHOICES, *_IGNORED}):
            require(not settings[key], f"{key} is not implemented; {_HINT}")
    return settings


def base_folder(folder: Path, weights: bool = True) -> Path:
    """The model that a lone adapter names. Any other folder is its own base."""
    if not is_lone_adapter(folder):
        return folder
    settings = _read_settings(folder)
    name = settings.get("base_model_name_or_path")
    with naming(f"{folder / ADAPTER_CONFIG}: base_model_name_or_path"):
        require(name, "it is empty; set it to the folder or hub id of the adapter's base model")
        revision = None if Path(str(name)).exists() else settings.get("revision")
        base = find_folder(at_revision(name, revision), weights)
        require(not has_adapter(base), f"{name} has an adapter too; name a model without one")
    return base


def merge_adapter(
    folder: Path,
    weights: dict[str, Tensor],
    is_tied: bool,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
    only: str,
) -> None:
    """Changes `weights` to those that compute what the base model does with the adapter on it."""
    settings = _read_settings(folder)
    path = adapter_file(folder)
    parts: dict[str, dict[str, Tensor]] = {}  # by module
    base: dict[str, Tensor] = {}  # such as a resized embedding, or trained biases
    copies: dict[str, Tensor] = {}  # PEFT trains a copy of each of the modules_to_save
    for stored_name, tensor in read_weights([path], None, device, only).items():
        name = WRAPPERS.sub("", stored_name).removeprefix("base_model.model.")
        if part := _PART.fullmatch(name):
            parts.setdefault(part[1], {})[part[2]] = tensor
        else:
            group = copies if _is_copy(name, settings) else base
            group[_WRAPPED.sub("", name)] = tensor.to(dtype=dtype)
    require(only or parts, f"{path} holds no LoRA weights; save the adapter again")

    if is_tied:  # the base's two are one matrix, but a copy or a LoRA of one changes that one alone
        for group in (weights, base):
            if stored := [group[name] for name in (EMBEDDING, HEAD) if name in group]:
                group.setdefault(EMBEDDING, stored[0])
                group.setdefault(HEAD, stored[0])
    weights |= base | copies
    for module, own in parts.items():
        with naming(f"{path}: {module}"):
            _merge_module(weights, module, own, settings)


def _is_copy(name: str, settings: dict[str, Any]) -> bool:
    module = name.rpartition(".")[0].removesuffix(".modules_to_save")
    return module.endswith(tuple(settings.get("modules_to_save") or ()))


def _merge_module(
    weights: dict[str, Tensor], module: str, parts: dict[str, Tensor], settings: dict[str, Any]
) -> None:
    """Adds `scale` B A to the module's weight. A DoRA then sets each output's norm."""
    require(f"{module}.weight" in weights, "the base model has no such module; check the base")
    old = weights[f"{module}.weight"]
    is_embedding = f"{module}.weight" == EMBEDDING
    weight = old.T if is_embedding else old  # [outputs, inputs]
    rank = _setting_for(module, settings.get("rank_pattern"), settings["r"])
    alpha = _setting_for(module, settings.get("alpha_pattern"), settings["lora_alpha"])
    require(rank > 0, f"its rank is {rank}; restore {ADAPTER_CONFIG}")
    scale = alpha / (rank**0.5 if settings.get("use_rslora") else rank)

    def take(name: str, *shape: int) -> Tensor:
        require(name in parts, f"lora_{name} is missing; save the adapter again")
        found = list(parts[name].shape)
        require(
            found == list(shape),
            f"lora_{name} has shape {found}, but the rank and the base model give {list(shape)}",
        )
        return parts.pop(name).float()

    a = take("embedding_A" if is_embedding else "A.weight", rank, weight.shape[-1])
    b = take("embedding_B" if is_embedding else "B.weight", len(weight), rank)
    merged = torch.addmm(weight.float(), b, a, alpha=scale)
    if settings.get("use_dora"):
        merged *= (take("magnitude_vector", len(weight)) / merged.norm(dim=1))[:, None]
    weights[f"{module}.weight"] = (merged.T if is_embedding else merged).to(old.dtype).contiguous()
    if "B.bias" in parts and (bias := weights.get(f"{module}.bias")) is not None:
        weights[f"{module}.bias"] = (bias + scale * take("B.bias", len(bias))).to(bias.dtype)
    if parts:
        raise UserError(f"lora_{min(parts)} is not implemented for it; {_HINT}")


def _setting_for(module: str, patterns: dict[str, Any] | None, default: float) -> Any:
    """The value of the first regex that matches the end of the module's name."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise UserError(f"{pattern!r} in {ADAPTER_CONFIG} is no regex ({error})") from None
    return default
