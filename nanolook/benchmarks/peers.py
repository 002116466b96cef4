"""Runs transformers, as a peer to compare with."""

import importlib.util
import time
from types import SimpleNamespace
from typing import Any

import torch

from nanolook.config import ModelConfig
from nanolook.decoding.generation import Completion, Sampling
from nanolook.errors import require
from nanolook.storage.hf_config import to_hugging_face
from nanolook.storage.hub import find_folder


def transformers() -> Any:
    require(importlib.util.find_spec("transformers"), "this needs: pip install transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def pretrained(ckpt: str | None, dtype: torch.dtype, device: torch.device) -> Any:
    load = transformers().AutoModelForCausalLM.from_pretrained
    return load(find_folder(ckpt), dtype=dtype).to(device)


def random_llama(config: ModelConfig, dtype: torch.dtype, device: torch.device) -> Any:
    library = transformers()
    with device:
        shape = library.AutoConfig.for_model(**to_hugging_face(config.with_layout()))
        return library.AutoModelForCausalLM.from_config(shape, dtype=dtype)


def generate(model: Any, prompt: list[int], settings: Sampling, lookup: int | None) -> Completion:
    """Decodes with transformers. With `lookup`, it guesses so many tokens by prompt lookup."""
    times: list[float] = []  # a streamer is given the prompt, and then the tokens of every step
    streamer = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    ids = torch.tensor([prompt], device=model.device)
    sampling = {"temperature": settings.temperature, "top_k": 0} if settings.temperature else {}
    text = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=settings.max_new_tokens,
        do_sample=bool(sampling), prompt_lookup_num_tokens=lookup, streamer=streamer, **sampling,
    )  # fmt: skip
    new = text[0, len(prompt) :].tolist()
    prefill_s = times[1] - times[0]
    decode_s = times[-1] - times[1]
    return Completion(0, new, steps=len(times) - 2, prefill_s=prefill_s, decode_s=decode_s)
