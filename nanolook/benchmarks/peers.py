"""Runs the peers that we compare with: transformers and llama.cpp."""

import importlib.util
import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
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


def require_llama_cpp(program: str, gguf: Path) -> None:
    require(gguf.exists(), f"{gguf}: no such file; check the path")
    require(shutil.which(program), f"{program} is not found; add llama.cpp's programs to PATH")


def llama_bench(
    program: str, gguf: Path, gpu: bool, prompt: list[int], plain: Completion
) -> Completion:
    """llama.cpp's own timing at the lengths of plain decoding's text. It feeds random tokens."""
    steps = max(len(plain.ids) - 1, 1)
    (prefill,) = _run(program, gguf, gpu, f"-o json -r 1 -p {len(prompt)} -n 0")
    (decode,) = _run(program, gguf, gpu, f"-o json -r 1 -p 0 -n {steps} -d {len(prompt)}")
    prefill_s = prefill["avg_ns"] / 1e9
    decode_s = decode["avg_ns"] / 1e9
    return Completion(0, [-1] * (steps + 1), steps=steps, prefill_s=prefill_s, decode_s=decode_s)


def llama_batch(
    program: str, gguf: Path, gpu: bool, prompt: int, new: int, batch: int
) -> tuple[float, float]:
    """The seconds of a batch and of one of its steps, by llama.cpp's own clock."""
    sizes = f"-npp {prompt} -ntg {new - 1} -npl {batch} -c {batch * (prompt + new)}"
    result = _run(program, gguf, gpu, f"--output-format jsonl {sizes}")
    return result["t"], result["t_tg"] / (new - 1)


def _cores_in_use() -> set[int]:
    """By all our threads, on Linux. OpenMP may pin this one, and a program would inherit that."""
    cores = set()
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(ProcessLookupError):
            cores |= os.sched_getaffinity(int(thread.name))
    return cores


def _run(program: str, gguf: Path, gpu: bool, flags: str) -> Any:
    hardware = f"-t {torch.get_num_threads()} -ngl {ALL_LAYERS if gpu else 0}"
    line = [program, "-m", str(gguf), *hardware.split(), *flags.split()]
    env = current_gpu_env() if gpu else None
    cores = _cores_in_use()
    unpin = partial(os.sched_setaffinity, 0, cores) if cores else None
    done = subprocess.run(line, capture_output=True, text=True, env=env, preexec_fn=unpin)
    require(done.returncode == 0, f"{program} could not run {gguf}; try it alone to see why")
    return json.loads(done.stdout)
