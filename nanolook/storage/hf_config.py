"""Hugging Face's config.json, to a ModelConfig and back."""

from dataclasses import asdict
from typing import Any, get_type_hints

from nanolook.config import FORMAT_VERSION, LAYOUT_KEYS, ModelConfig, require_format
from nanolook.errors import naming, notice, require
from nanolook.storage.config_file import convert
from nanolook.storage.typed import typed

NOTATIONS = {"llama": None, "opt-llama": "lckv", "cla-llama": "cla", "lckv-llama": "index"}
MODELING_FILE = "modeling_shared_kv.py"
_SHARED_VERSION = 2  # of a config.json with `kv_layout`
# As hidden_act. Without the modeling file a `llama` would load, with random K/V in the gaps.
_GUARD = "silu, with trust_remote_code=True"
# Settings that change the computation, with the values at which they do not.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_qk_norm": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "num_local_experts": (),
    "is_causal": (True,),
}


def from_hugging_face(stored: dict[str, Any], where: object = "config.json") -> ModelConfig:
    if "kv_layout" in stored:
        require_format(stored.get("format_version", _SHARED_VERSION), where, _SHARED_VERSION)
        with naming(where):
            return _model_config(_as_lckv(stored))
    require_format(stored.get("format_version", 1), where)
    with naming(where):
        return _model_config(stored)


def _as_lckv(stored: dict[str, Any]) -> dict[str, Any]:
    """Undoes `for_transformers`."""
    layout = typed(stored["kv_layout"], str, "kv_layout")
    kind = stored.get("model_type")
    require(kind == "llama", f"kv_layout belongs to model_type llama, not {kind}")
    stored = stored | {"model_type": "lckv-llama", "layer_types": layout}
    for key, ours in (("hidden_act", _GUARD), ("architectures", ["SharedKVForCausalLM"])):
        if stored.get(key) == ours:
            del stored[key]
    return stored


def _model_config(stored: dict[str, Any]) -> ModelConfig:
    kind = str(stored.get("model_type"))
    require(kind in NOTATIONS, f"model_type {kind} is not implemented; {', '.join(NOTATIONS)} are")
    for name in typed(stored.get("architectures") or [], tuple[str, ...], "architectures"):
        known = name.lower().endswith("llamaforcausallm")
        require(known, f"architecture {name} is not implemented; LlamaForCausalLM is")

    key = "rope_scaling" if stored.get("rope_scaling") else "rope_parameters"
    rope = typed(stored.get(key) or {}, dict[str, Any], key)
    stored = stored | {k: rope[k] for k in ("rope_theta", "partial_rotary_factor") if k in rope}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    factors = {k: v for k, v in rope.items() if k.endswith(("factor", "max_position_embeddings"))}
    factors = {k: v for k, v in factors.items() if isinstance(v, int | float)}
    stored["rope_scaling"] = None if rope_type == "default" else {"rope_type": rope_type} | factors

    neutral = NEUTRAL
    if kind == "llama":
        layers = typed(stored.get("layer_types") or [], tuple[Any, ...], "layer_types")
        full = ["full_attention"] * len(layers)
        neutral = NEUTRAL | {"sliding_window": (), "layer_types": (full,)}
    implemented = get_type_hints(ModelConfig).keys() - set(LAYOUT_KEYS)  # a user may add to them
    for key, values in neutral.items():
        value = None if key in implemented else stored.get(key)
        require(value in (None, *values), f"{key}={value} is not implemented")
    if stored.get("attention_dropout"):
        notice("note: attention_dropout is ignored; nanolook trains without dropout")
    require(kind != "opt-llama" or stored.get("layer_types"), "opt-llama needs layer_types")

    settings: dict[str, Any] = {
        key: convert(stored[key], hint, key)
        for key, hint in get_type_hints(ModelConfig).items()
        if key in stored
        and (stored[key] is not None or key.endswith("token_id"))
        and (kind != "llama" or key not in LAYOUT_KEYS)
    }
    settings["sharing"] = NOTATIONS[kind]
    return ModelConfig(**settings)


def to_hugging_face(config: ModelConfig) -> dict[str, Any]:
    """A standard layout is a plain `llama`; any other is `lckv-llama`, in the index notation."""
    layout = config.layout
    eos = list(config.eos_token_id)
    stored = {
        "format_version": FORMAT_VERSION,
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_act": "silu",
        **{key: value for key, value in asdict(config).items() if key not in LAYOUT_KEYS},
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "eos_token_id": eos[0] if len(eos) == 1 else eos or None,
    }
    if layout.standard:
        return stored
    if config.pass_groups > 1:  # runs from before this key are compared with what they stored
        stored["pass_groups"] = config.pass_groups
    return stored | {
        "model_type": "lckv-llama",
        "architectures": ["LCKVLlamaForCausalLM"],
        "layer_types": str(layout),
        "sliding_window": config.sliding_window,
        "force_nodiag": layout.force_nodiag,
        "forward_passes": config.passes[0],
        "backward_passes": config.passes[1],
        "use_sequential": config.use_sequential,
        "train_kv": config.train_kv,
    }


def for_transformers(config: ModelConfig) -> dict[str, Any]:
    """What a checkpoint stores. A shared layout is a `llama` too, with a modeling file: under any
    other model_type, loading just the tokenizer would stop to ask whether to run that file.
    """
    stored = to_hugging_face(config)
    layout = config.layout
    if layout.standard:
        return stored
    # transformers builds its cache from layer_types. The producers fill its first layers.
    growing = {role.source for role in layout.roles if role.window is None}
    caches = ["full_attention" if i in growing else "sliding_attention" for i in layout.producers]
    unused = ["full_attention"] * (len(layout.roles) - len(caches))
    module = MODELING_FILE.removesuffix(".py")
    return stored | {
        "format_version": _SHARED_VERSION,
        "model_type": "llama",
        "architectures": ["SharedKVForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{module}.SharedKVConfig",
            "AutoModel": f"{module}.SharedKVModel",
            "AutoModelForCausalLM": f"{module}.SharedKVForCausalLM",
        },
        "hidden_act": _GUARD,
        "kv_layout": str(layout),
        "layer_types": caches + unused,
    }
