"""The model's config, from the `model` section, the tokenizer and any starting checkpoint."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from nanolook.config import Config, ModelConfig
from nanolook.errors import naming, notice_once, require
from nanolook.storage.hf_config import from_hugging_face
from nanolook.text.chat import ChatTemplate
from nanolook.text.tokenizer import Tokenizer
from nanolook.training.out_dir import OutDir


def resolve_model_config(
    config: Config, tokenizer: Tokenizer, base: ModelConfig | None, out_dir: OutDir
) -> ModelConfig:
    """`base` is the config of the checkpoint that the run starts from, if there is one."""
    defaults: dict[str, Any] = {}
    if base is None:
        defaults["vocab_size"] = tokenizer.size
        defaults["bos_token_id"] = tokenizer.bos_id
        defaults["eos_token_id"] = () if tokenizer.eos_id is None else (tokenizer.eos_id,)
    if out_dir.resumed:  # it keeps what the tokenizer and the data gave when it began
        saved = from_hugging_face(out_dir.resumed["model"], out_dir.path)
        defaults = {key: getattr(saved, key) for key in {*defaults, "eos_token_id"}}
    values = defaults | config.model

    # A resumed run's `base` comes from run.json, so that file may be the cause of an error.
    with naming(out_dir.path) if out_dir.resumed and base else nullcontext():
        if base is None:
            resolved = ModelConfig(**values)
        elif "layer_types" in values:
            resolved = base.with_layout(**values)
        else:
            resolved = replace(base, **values)
        tokenizer.require_fits(resolved.vocab_size)
        block = config.data.block_size
        context = resolved.context
        require(
            block <= context,
            f"data.block_size ({block}) is over model.max_position_embeddings ({context})",
        )
    return resolved


def with_end_tokens(config: ModelConfig, tokenizer: Tokenizer, has_chats: bool) -> ModelConfig:
    """A model must stop generating at the tokens that end its training texts and answers."""
    ends = [tokenizer.eos_id]
    if has_chats:
        ends.append(ChatTemplate(tokenizer, say=notice_once).end_id)
    return config.ending_at(*(i for i in ends if i is not None and i < config.vocab_size))
