"""Checkpoints: folders in Hugging Face's layout, read and written with no conversion step."""

import re
import shutil
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nanolook.config import LAYOUT_KEYS, ModelConfig
from nanolook.edits.signature import Signature, require_same_model, signature_of
from nanolook.errors import UserError, naming, notice_once, require
from nanolook.hardware import pick_device
from nanolook.kernels.quantized_weight import Quantized
from nanolook.kernels.runtime.packed import Packed
from nanolook.meta import meta_model
from nanolook.model import Llama
from nanolook.new_weights import standard_names
from nanolook.storage.files import read_json, replacing, write_json
from nanolook.storage.folder import VALUE_HEAD, config_path, read_folder, stored_config
from nanolook.storage.generation_config import GENERATION_CONFIG
from nanolook.storage.hf_config import (
    EDITED,
    MODELING_FILE,
    as_edited,
    for_transformers,
    to_hugging_face,
)
from nanolook.storage.hub import find_folder
from nanolook.storage.paths import as_path
from nanolook.storage.weights import (
    ADAPTER_FILES,
    EMBEDDING,
    HEAD,
    Weights,
    adapter_file,
    has_adapter,
    has_weights,
    require_finite,
    weight_source,
)
from nanolook.text.tokenizer import Tokenizer

KV_WEIGHT = re.compile(r"model\.layers\.(\d+)\.self_attn\.([kv]_proj|k_norm)\.(weight|bias)")
_KV_PARTS = ("k_proj.weight", "v_proj.weight", "k_proj.bias", "v_proj.bias", "k_norm.weight")
_VOCABULARY = "embed_tokens|lm_head"  # the weights that have a row for each token
NOT_FINITE = "use another checkpoint, or a wider dtype"
_TRAIN_NEW_WEIGHTS = (
    "train the weights that model.py adds, with this checkpoint as train.init_from, "
    "or put them behind a config key that is off by default"
)
_KEEP_THE_NAME = (
    "model.py has renamed or removed that weight, so keep its name, as a subclass of Linear does"
)


def read_config(folder: str | Path) -> ModelConfig:
    """The config of the model that loading gives. It reads no more weights than can change that."""
    folder = find_folder(folder, weights=False)
    config = stored_config(folder)
    is_adapted = any((folder / name).exists() for name in ADAPTER_FILES)
    if is_adapted or (config.tie_word_embeddings and has_weights(folder)):
        config, _, _ = read_folder(folder, config, None, "cpu", only=_VOCABULARY)
    return config


def read_checkpoint(
    folder: Path,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = "cpu",
    *,
    allow_changed_model: bool = False,
) -> tuple[ModelConfig, Weights]:
    """The config and the weights, in memory of their own. With no dtype, they are as stored.

    With no device either, they stay in their files, and are read when they are used.
    """
    config = stored_config(folder)
    if not allow_changed_model:
        require_same_model(config_path(folder))
    config, weights, beside = read_folder(folder, config, dtype, device)
    if allow_changed_model and EDITED in read_json(config_path(folder)):
        weights = _without_extras(weights, config)
    return config, weights | _in_model(beside, config)


def _without_extras(weights: Weights, config: ModelConfig) -> Weights:
    """Leaves out the weights of an edit that model.py does not have."""
    extras = weights.keys() - meta_model(config).state_dict().keys()
    if extras:
        more = f" and {len(extras) - 1} more" if len(extras) > 1 else ""
        notice_once(f"note: left out, since model.py has no place for them: {min(extras)}{more}")
    return {name: weight for name, weight in weights.items() if name not in extras}


def _in_model(beside: Weights, config: ModelConfig) -> Weights:
    """Of the weights that were stored beside the model, those that model.py has a place for."""
    places = meta_model(config).state_dict() if beside else {}
    kept = {}
    for name, weight in beside.items():
        if place := next((each for each in places if f".{name}".endswith(f".{each}")), None):
            kept[place] = weight
        elif head := VALUE_HEAD.search(name):
            notice_once(f"note: the value head is left out, since model.py has no {head[2]}_head")
        else:
            notice_once(f"note: {name.split('.')[0]} is stored beside the model, and is left out")
    return kept


def naming_checkpoint(folder: Path) -> AbstractContextManager[None]:
    """Names both sides in an error of `build_model`, which cannot tell which one is at fault."""
    if has_adapter(folder):
        return naming(f"{adapter_file(folder)} and its base model")
    return naming(f"{folder / 'config.json'} and {weight_source(folder).name}")


def build_model(
    config: ModelConfig, weights: dict[str, Tensor], dtype: torch.dtype | None, device: torch.device
) -> Llama:
    """A model in eval mode that holds these weights, once they are checked against the config."""
    model = assemble(config, weights, dtype, device)
    # Checking the logits is not enough, since PyTorch's attention can turn a NaN query into zeros.
    require_finite(dict(model.named_parameters()), NOT_FINITE)
    return model


def assemble(
    config: ModelConfig, weights: dict[str, Tensor], dtype: torch.dtype | None, device: torch.device
) -> Llama:
    """`build_model`, as far as it needs only the weights' names and shapes."""
    model = meta_model(config)
    if config.tie_word_embeddings and (EMBEDDING in weights or HEAD in weights):
        tied = weights[EMBEDDING if EMBEDDING in weights else HEAD]
        require(
            weights.get(HEAD, tied) is tied or torch.equal(weights[HEAD], tied),
            f"tie_word_embeddings is true, but {HEAD} differs from the embedding; set it to false",
        )
        weights = weights | {EMBEDDING: tied, HEAD: tied}
    elif {EMBEDDING, HEAD} <= weights.keys() and weights[HEAD].is_set_to(weights[EMBEDDING]):
        weights = weights | {HEAD: weights[HEAD].clone()}  # a pickle can share their memory
    expected = model.state_dict()
    is_adapted = any(".base_layer." in name for name in weights.keys() - expected.keys())
    require(not is_adapted, "the checkpoint holds a PEFT adapter; save it after merge_and_unload()")
    missing = expected.keys() - weights.keys()
    unexpected = weights.keys() - expected.keys()
    standard = standard_names(config, config.layout)
    for problem, names, hint in (
        ("lacks", missing & standard, "check its config"),
        ("has", unexpected & standard, _KEEP_THE_NAME),
        ("has an unexpected", unexpected, "check its config"),
        ("lacks", missing, _TRAIN_NEW_WEIGHTS),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(f"the checkpoint {problem} {min(names)}{more}; {hint}")
    for name, weight in weights.items():
        found = list(weight.shape)
        wanted = list(expected[name].shape)
        require(found == wanted, f"{name} has shape {found}, but the config gives {wanted}")
        require(
            weight.is_floating_point() or not expected[name].is_floating_point(),
            f"{name} is {weight.dtype}; give a checkpoint of floats, and quantize with --weights",
        )
    dtypes = {k: dtype if w.is_floating_point() else w.dtype for k, w in expected.items()}
    model.load_state_dict({k: w.to(device, dtypes[k]) for k, w in weights.items()}, assign=True)
    model.tie_weights()
    return model.to(device, dtype).eval()


def kept_dtype(weights: Weights) -> torch.dtype:
    """The one 16-bit dtype that they are all stored in, or else float32."""
    stored = {weight.dtype for weight in weights.values() if weight.is_floating_point()}
    return stored.pop() if stored in ({torch.bfloat16}, {torch.float16}) else torch.float32


def load_model(
    path: str | Path,
    dtype: torch.dtype | None = torch.float32,
    device: torch.device | str = "cpu",
    *,
    allow_changed_model: bool = False,
) -> Llama:
    """A trainable model in eval mode, from a folder, a run's out_dir or a hub id.

    A dtype of None keeps weights that are all stored in one 16-bit dtype, and else means float32.
    What an edited model.py saved is refused under other code, unless you allow a changed model.
    """
    device = pick_device(device)
    folder = find_folder(path)
    config, weights = read_checkpoint(
        folder, dtype, device, allow_changed_model=allow_changed_model
    )
    if dtype is None and kept_dtype(weights) == torch.float32:
        dtype = torch.float32
        for name in weights:  # one at a time, so that memory never holds the model twice
            if weights[name].is_floating_point():
                weights[name] = weights[name].float()
    with naming_checkpoint(folder):
        model = build_model(config, weights, dtype, device)
    model.register_state_dict_post_hook(_copy_tied_head)
    return model


def _copy_tied_head(_: Llama, state: dict[str, Tensor], prefix: str, __: object) -> None:
    """safetensors refuses shared memory, and by then its caller may have emptied the old file."""
    head: Any = state.get(prefix + HEAD)
    embedding: Any = state.get(prefix + EMBEDDING)
    is_plain = type(head) is Tensor and type(embedding) is Tensor  # not sharded, nor `keep_vars`
    is_packed = type(head) is type(embedding) is Packed and head is not embedding
    is_packed = is_packed and head.panels is embedding.panels
    if (is_plain and head.data_ptr() == embedding.data_ptr()) or is_packed:
        state[prefix + HEAD] = head.clone()


def rewire(
    weights: dict[str, Tensor], old: ModelConfig, new: ModelConfig, kv: str
) -> dict[str, Tensor]:
    """Weights for a new layout. Each producer takes the K/V weights that it read before (`copy`),
    or the mean of those that all its readers read before (`average`).
    """
    if str(old.layout) == str(new.layout) or old.num_hidden_layers != new.num_hidden_layers:
        return weights
    # An edit may give producers weights of its own, which a layer loses when it becomes a reader.
    relaid = replace(old, **{key: getattr(new, key) for key in LAYOUT_KEYS})
    gone = meta_model(old).state_dict().keys() - meta_model(relaid).state_dict().keys()
    gone |= set(filter(KV_WEIGHT.fullmatch, weights))
    rewired = {name: weight for name, weight in weights.items() if name not in gone}
    for producer in new.layout.producers:
        readers = [role.index for role in new.layout.roles if role.source == producer]
        sources = [old.layout.roles[i].source for i in (readers if kv == "average" else [producer])]
        for part in _KV_PARTS:
            names = [f"model.layers.{i}.self_attn.{part}" for i in sources]
            if all(name in weights for name in names):
                alike = len({(weights[name].shape, weights[name].dtype) for name in names}) == 1
                require(alike, f"the layers' {part} differ in shape or dtype; fetch them again")
                stacked = torch.stack([weights[name] for name in names])
                mean = stacked.float().mean(0).to(stacked.dtype)
                rewired[f"model.layers.{producer}.self_attn.{part}"] = mean
    return rewired


def with_more_tokens(weights: dict[str, Tensor], added: int) -> dict[str, Tensor]:
    """New tokens start as the mean of the old, so the old ones' probabilities hardly change."""
    grown = {}
    for name in (EMBEDDING, HEAD):
        if added > 0 and name in weights:
            mean = weights[name].float().mean(0, keepdim=True).to(weights[name].dtype)
            grown[name] = torch.cat([weights[name], mean.repeat_interleave(added, 0)])
    return weights | grown


def save_checkpoint(
    folder: str | Path,
    config: ModelConfig,
    weights: dict[str, Tensor],
    tokenizer: Tokenizer | None = None,
    notes: dict[str, str] | None = None,
    lckv: bool = False,
    generation: dict[str, Any] | None = None,
    signature: Signature | None = None,
) -> None:
    """Each file is replaced atomically, the weights last. `notes` go into the weights' header.

    A shared layout is written for transformers or, with `lckv`, for whyNLP/LCKV.
    `generation` becomes generation_config.json. `signature` is by default a new model's.
    """
    for weight in weights.values():
        if isinstance(weight, Quantized):
            weight.refuse("saved")
    folder = as_path(folder)
    dtype = str(weights[EMBEDDING].dtype).removeprefix("torch.")
    stored = to_hugging_face(config) if lckv else for_transformers(config)
    if signature is None:
        signature = signature_of(config)
    if signature:
        stored = as_edited(stored, signature)
    if "auto_map" in stored:
        with replacing(folder / MODELING_FILE) as partial:
            shutil.copyfile(Path(__file__).parent / "storage" / MODELING_FILE, partial)
    write_json(folder / "config.json", stored | {"dtype": dtype})
    if generation:
        write_json(folder / GENERATION_CONFIG, generation)
    if tokenizer:  # after config.json, since the model type changes what the tokenizer saves
        tokenizer.save(folder)
    skipped = HEAD if config.tie_word_embeddings else None
    tensors = {name: w.detach().contiguous() for name, w in weights.items() if name != skipped}
    users = Counter(w.untyped_storage().data_ptr() for w in tensors.values())
    for name, weight in tensors.items():
        if users[weight.untyped_storage().data_ptr()] > 1:  # safetensors refuses shared memory
            tensors[name] = weight.clone()
    with replacing(folder / "model.safetensors") as partial:
        try:
            save_file(tensors, partial, {"format": "pt"} | (notes or {}))
        except SafetensorError as error:
            raise UserError(f"cannot save to {folder} ({error}); free some disk space") from None
        shutil.copymode(folder / "config.json", partial)  # safetensors makes its file private
