"""Runs the peers that we compare with: transformers and llama.cpp."""

import importlib.util
import json
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from nanolook.benchmarks.timing import current_gpu_env
from nanolook.config import ModelConfig
from nanolook.decoding.generation import Completion, Sampling
from nanolook.errors import require
from nanolook.storage.hf_config import to_hugging_face
from nanolook.storage.hub import find_folder

LLAMA_CPP = "llama.cpp"
ALL_LAYERS = 999  # as llama.cpp's count of layers to put on the GPU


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


class Stopwatch:
    """A transformers streamer. `put` is called with the prompt, and then after every step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompt: list[int], settings: Sampling, lookup: int | None) -> Completion:
    """Decodes with transformers. With `lookup`, it guesses so many tokens by prompt lookup."""
    watch = Stopwatch()
    ids = torch.tensor([prompt], device=model.device)
    sampling = {"temperature": settings.temperature, "top_k": 0} if settings.temperature else {}
    text = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=settings.max_new_tokens,
        do_sample=bool(sampling), prompt_lookup_num_tokens=lookup, streamer=watch, **sampling,
    )  # fmt: skip
    started, first = watch.times[:2]
    last = watch.times[-1]
    new = text[0, len(prompt) :].tolist()
    steps = len(watch.times) - 2
    return Completion(0, new, steps=steps, prefill_s=first - started, decode_s=last - first)


def llama_bench(program: str, gguf: Path, prompt: int, new: int, gpu: bool) -> Completion:
    """llama.cpp's own timing at these lengths. It feeds random tokens and samples nothing."""
    steps = max(new - 1, 1)
    seconds = _llama_seconds(program, gguf, gpu, p=0, n=steps, d=prompt)
    return Completion(0, [-1] * (steps + 1), steps=steps, decode_s=seconds)


def llama_prefill(program: str, gguf: Path, prompt: int, gpu: bool) -> float:
    """The seconds that a prefill takes, after a warm-up of the same length."""
    return _llama_seconds(program, gguf, gpu, p=prompt, n=0)


def llama_batch(
    program: str, gguf: Path, prompt: int, new: int, batch: int, gpu: bool
) -> tuple[float, float]:
    """The seconds of a batch and of one of its steps, by `llama-batched-bench`'s own clock."""
    flags = {"npp": prompt, "ntg": new - 1, "npl": batch, "c": batch * (prompt + new)}
    result = _llama_json(program, gguf, gpu, flags | {"-output-format": "jsonl"})
    return result["t"], result["t_tg"] / (new - 1)


def _llama_seconds(program: str, gguf: Path, gpu: bool, **lengths: int) -> float:
    (result,) = _llama_json(program, gguf, gpu, {"r": 1, "o": "json"} | lengths)
    return result["avg_ns"] / 1e9


def _llama_json(program: str, gguf: Path, gpu: bool, flags: Mapping[str, object]) -> Any:
    line = [program, "-m", str(gguf), "-t", str(torch.get_num_threads())]
    for flag, value in {"ngl": ALL_LAYERS if gpu else 0, **flags}.items():
        line += [f"-{flag}", str(value)]
    env = current_gpu_env() if gpu else None
    done = subprocess.run(line, capture_output=True, text=True, env=env)
    require(done.returncode == 0, f"{program} could not run {gguf}; try it alone to see why")
    return json.loads(done.stdout)
