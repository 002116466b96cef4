"""bench.py gpu: tests and times the GPU path. Each part has its own process and time limit."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from nanolook.benchmarks import operations, peers, serving, training
from nanolook.benchmarks.model_calls import step_calls
from nanolook.benchmarks.random_models import in_layouts, random_ids, random_model, shape_of
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import MIB, Call, bandwidth, current_gpu_env, take_turns
from nanolook.cli.summary import count_parameters
from nanolook.config import ModelConfig
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune
from nanolook.errors import first_line, notice, require
from nanolook.hardware import pick_device, pick_dtype
from nanolook.kvcache import bytes_per_cell

SMALL = ModelConfig(
    vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=4,
    num_attention_heads=2, num_key_value_heads=1,
)  # fmt: skip
CACHE_FRACTION = 0.8  # of a GPU's free memory
SMALL_CACHE_MIB = 0.04
MAX_TEXT_ROUNDS = 3  # a whole text takes transformers a second, so few are timed


def tests(args: Namespace, device: torch.device) -> Iterator[Row]:
    line = [sys.executable, "-m", "pytest", "-q", "--tb=line", "tests/test_kernels.py"]
    line += ["-k", "swiglu" if args.small else "bfloat16 or graph"]
    line += [] if args.small else ["-n", "8"]
    env = current_gpu_env() if device.type == "cuda" else None
    root = Path(__file__).parents[2]
    done = subprocess.run(line, cwd=root, env=env, capture_output=True, text=True)
    yield {"passed": done.returncode == 0, "output": (done.stdout + done.stderr)[-2000:]}


def _shape(name: str, args: Namespace) -> ModelConfig:
    if args.small:
        return SMALL
    return ModelConfig() if name == "7b" else shape_of(name)


@torch.inference_mode()
def steps(name: str, args: Namespace, device: torch.device) -> Iterator[Row]:
    config = replace(_shape(name, args), max_position_embeddings=8192, eos_token_id=())
    dtype = pick_dtype(args.dtype, device)
    prefix = 8 if args.small else 512
    sizes = (1, 3) if args.small else (1, 2, 4, 8, 16, 30, 64, 128)
    # A step reads the cache and all weights, except an embedding table that is not tied.
    table = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    weight_bytes = (count_parameters(config) - table) * dtype.itemsize
    cache_bytes = prefix * config.num_hidden_layers * bytes_per_cell(config, dtype)
    min_ms = 1000 * (weight_bytes + cache_bytes) / bandwidth(device)
    model = tune(random_model(config, dtype, device), args.kernels)
    peer = peers.random_llama(config, dtype, device)
    ids = torch.zeros(1, prefix, dtype=torch.long, device=device)
    cache = peer(ids).past_key_values

    def peer_step(nodes: int) -> None:
        peer(ids[:, :nodes], past_key_values=cache).logits.argmax(-1).tolist()
        cache.crop(-nodes)

    for nodes, step in step_calls(model, 1, prefix, sizes).items():
        calls: dict[str, Call] = {"nanolook ms": step, "transformers ms": partial(peer_step, nodes)}
        samples = take_turns(calls, args.repeats, device)
        ms = {who: 1000 * median(seconds) for who, seconds in samples.items()}
        yield {"nodes": nodes} | ms | {"% of bandwidth": 100 * min_ms / ms["nanolook ms"]}

    decoder = Decoder(model)
    for prompt_length, new_tokens in ((prefix, prefix // 8 + 1), (8 * prefix, 1)):
        prompt = random_ids(config, prompt_length).tolist()
        settings = Sampling(new_tokens, eos=())
        ours = []
        theirs = []
        for _ in range(1 + min(args.repeats, MAX_TEXT_ROUNDS)):  # the first round warms up
            decoder.forget_prefixes()
            ours += decoder.generate([prompt], settings)
            theirs.append(peers.generate(peer, prompt, settings, None))
        texts = {"nanolook ms": ours[1:], "transformers ms": theirs[1:]}
        ms = {who: 1000 * median(c.prefill_s for c in texts[who]) for who in texts}
        yield {"nodes": f"a prompt of {prompt_length}"} | ms
        if new_tokens > 1:
            ms = {who: 1000 * median(c.decode_s / c.steps for c in texts[who]) for who in texts}
            percent = 100 * min_ms / ms["nanolook ms"]
            yield {"nodes": "plain decoding"} | ms | {"% of bandwidth": percent}


def train(args: Namespace, device: torch.device) -> Iterator[Row]:
    batch = (1, 4) if args.small else (2, 2048)
    yield from training.step_table(_shape("1b", args), batch, args, device)


@torch.inference_mode()
def batches(args: Namespace, device: torch.device) -> Iterator[Row]:
    length = 64 if args.small else 2048
    shape = replace(_shape("1b", args), max_position_embeddings=length)
    for name, config in in_layouts(shape, None).items():
        model = tune(random_model(config, pick_dtype(args.dtype, device), device), args.kernels)
        torch.cuda.empty_cache()
        mib = SMALL_CACHE_MIB
        if not args.small:
            mib = CACHE_FRACTION * torch.cuda.mem_get_info(device)[0] / MIB
        batch = serving.largest_batch(model, length, mib)
        calls = {name: step_calls(model, batch, length - 1, sizes=[1])[1]}
        seconds = median(take_turns(calls, args.repeats, device)[name])
        del calls  # its cache must be freed before the next layout measures the free memory
        yield {"layout": name, "largest batch": batch, "tokens/s": batch / seconds}


# Each part has a time limit in seconds. Together they are under eight minutes.
PARTS: dict[str, tuple[Callable[..., Iterator[Row]], int]] = {
    "kernels": (operations.kernels, 80),
    "attention": (operations.attention, 60),
    "tests": (tests, 90),
    "1.1B steps": (partial(steps, "1b"), 60),
    "7B steps": (partial(steps, "7b"), 70),
    "training": (train, 50),
    "layouts": (batches, 55),
}


def run_part(name: str, args: Namespace, device: torch.device, path: Path) -> None:
    """Rows are saved as they come, so that a crash or the time limit loses none."""
    os.setpgrp()  # so that its own children can be stopped with it
    with open(path, "w", buffering=1, encoding="utf-8") as file:
        try:
            pick_device(device)  # a new process starts on the first GPU
            for row in PARTS[name][0](args, device):
                file.write(json.dumps(row) + "\n")
        except Exception as error:
            file.write(json.dumps({"error": f"{type(error).__name__}: {first_line(error)}"}) + "\n")


def gpu(args: Namespace, device: torch.device) -> Result:
    require(args.small or device.type == "cuda", "there is no GPU; add --small to try the check")
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    tables = {}
    for name, (_, limit) in PARTS.items():
        notice(f"{name}...")
        with tempfile.NamedTemporaryFile() as file:
            job = (name, args, device, Path(file.name))
            process = multiprocessing.get_context("spawn").Process(target=run_part, args=job)
            process.start()
            try:
                process.join(None if args.small else limit)
            finally:
                code = process.exitcode
                if code is None and process.pid:
                    os.killpg(process.pid, signal.SIGKILL)
            tables[name] = [json.loads(line) for line in file if line.endswith(b"\n")]
        if code != 0:
            tables[name].append({"error": f"exit code {code}" if code else f"over {limit} s"})
    return Result(tables, ["triton us", "eager us", "compiled us"])
