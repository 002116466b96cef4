"""bench.py gpu: the whole check. Each part has a process and a time limit of its own."""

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

from nanolook.benchmarks import layouts, operations, peers, serving, training
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import MIB, Call, bandwidth, on_this_gpu, take_turns
from nanolook.cli.summary import count_parameters
from nanolook.config import ModelConfig
from nanolook.decoding.decode import Decoder, Runner
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune
from nanolook.drafters.draft import Tree
from nanolook.errors import first_line, notice, require
from nanolook.hardware import pick_device, pick_dtype
from nanolook.kvcache import bytes_per_slot
from nanolook.model import Llama

Part = Callable[[Namespace, torch.device], Iterator[Row]]
SMALL = ModelConfig(
    vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=4,
    num_attention_heads=2, num_key_value_heads=1,
)  # fmt: skip
CACHE_SHARE = 0.8  # of a GPU's free memory
_PEER_ROUNDS = 3  # of whole texts, which take transformers a second each


def tests(args: Namespace, device: torch.device) -> Iterator[Row]:
    line = [sys.executable, "-m", "pytest", "-q", "--tb=line", "tests/test_kernels.py"]
    line += ["-k", "swiglu" if args.small else "bfloat16 or graph"]
    line += [] if args.small else ["-n", "8"]
    env = on_this_gpu() if device.type == "cuda" else None
    root = Path(__file__).parents[2]
    done = subprocess.run(line, cwd=root, env=env, capture_output=True, text=True)
    yield {"passed": done.returncode == 0, "output": (done.stdout + done.stderr)[-2000:]}


def shape_of(name: str, args: Namespace) -> ModelConfig:
    return SMALL if args.small else ModelConfig() if name == "7b" else layouts.shape_of(name)


def tuned(config: ModelConfig, args: Namespace, device: torch.device) -> Llama:
    return tune(layouts.random_model(config, pick_dtype(args.dtype, device), device), "triton")


def step_call(runner: Runner, batch: int, prefix: int, rows: int) -> Call:
    """A step and its one synchronisation, over a cache of zeros."""
    tree = Tree(0)
    tree.guess(range(1, rows))
    runner.reserve(batch, prefix, 1)
    runner.cache.lengths[:batch] = [prefix] * batch
    return lambda: runner.step([tree] * batch)[0].argmax(-1).tolist()


def _bytes_read(config: ModelConfig, dtype: torch.dtype, prefix: int) -> int:
    """By a step: the cache, and every weight but an embedding table that is not the head too."""
    table = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    cache = prefix * config.num_hidden_layers * bytes_per_slot(config, dtype)
    return (count_parameters(config) - table) * dtype.itemsize + cache


@torch.inference_mode()
def steps(name: str, args: Namespace, device: torch.device) -> Iterator[Row]:
    config = replace(shape_of(name, args), max_position_embeddings=8192, eos_token_id=())
    dtype = pick_dtype(args.dtype, device)
    prefix, sizes = (8, (1, 3)) if args.small else (512, (1, 2, 4, 8, 16, 30, 64, 128))
    limit = _bytes_read(config, dtype, prefix) / bandwidth(device)
    model = tuned(config, args, device)
    runner = Runner(model, max_rows=128)
    peer = peers.random_llama(config, dtype, device)
    ids = torch.zeros(1, prefix, dtype=torch.long, device=device)
    cache = peer(ids).past_key_values

    def peer_step(rows: int) -> None:
        peer(ids[:, :rows], past_key_values=cache).logits.argmax(-1).tolist()
        cache.crop(-rows)

    for rows in sizes:
        calls: dict[str, Call] = {
            "nanolook": step_call(runner, 1, prefix, rows),
            "transformers": partial(peer_step, rows),
        }
        seconds = {who: median(s) for who, s in take_turns(calls, args.repeats, device).items()}
        row = {"rows": rows} | {f"{who} ms": 1000 * each for who, each in seconds.items()}
        yield row | {"% of bandwidth": 100 * limit / seconds["nanolook"]}

    decoder = Decoder(model)
    for length, new in ((prefix, prefix // 8 + 1), (8 * prefix, 1)):
        prompt = layouts.random_ids(config, length).tolist()
        settings = Sampling(new, eos=())
        ours = []
        theirs = []
        for _ in range(1 + min(args.repeats, _PEER_ROUNDS)):  # the first round warms up
            ours += decoder.generate([prompt], settings)
            theirs.append(peers.generate(peer, prompt, settings, None))
        texts = {"nanolook ms": ours[1:], "transformers ms": theirs[1:]}
        ms = {who: 1000 * median(c.prefill_s for c in own) for who, own in texts.items()}
        yield {"rows": f"a prompt of {length}"} | ms
        if new > 1:
            ms = {who: 1000 * median(c.decode_s / c.steps for c in texts[who]) for who in texts}
            share = limit / (ms["nanolook ms"] / 1000)
            yield {"rows": "plain decoding"} | ms | {"% of bandwidth": 100 * share}


def train(args: Namespace, device: torch.device) -> Iterator[Row]:
    args.batch_size = 1 if args.small else 2
    args.block = 4 if args.small else 2048
    args.kernels = "triton"
    yield from training.steps(shape_of("1b", args), args, device)


@torch.inference_mode()
def batches(args: Namespace, device: torch.device) -> Iterator[Row]:
    length = 64 if args.small else 2048
    shape = replace(shape_of("1b", args), max_position_embeddings=length)
    for name, config in layouts.variants(shape, None).items():
        model = tuned(config, args, device)
        torch.cuda.empty_cache()
        budget = MIB / 25 if args.small else CACHE_SHARE * torch.cuda.mem_get_info(device)[0]
        batch = serving.largest_batch(model, length, budget)
        seconds = take_turns(
            {"": step_call(Runner(model), batch, length - 1, 1)}, args.repeats, device
        )
        yield {"layout": name, "largest batch": batch, "tokens/s": batch / median(seconds[""])}


# With each part's seconds at most: under eight minutes in all.
PARTS: dict[str, tuple[Part, int]] = {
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
            job = name, args, device, Path(file.name)
            process = multiprocessing.get_context("spawn").Process(target=run_part, args=job)
            process.start()
            try:
                process.join(None if args.small else limit)
            finally:
                ending = process.exitcode
                if ending is None and process.pid:
                    os.killpg(process.pid, signal.SIGKILL)
            tables[name] = [json.loads(line) for line in file if line.endswith(b"\n")]
        if ending != 0:
            tables[name].append({"error": f"exit code {ending}" if ending else f"over {limit} s"})
    return tables, ["triton us", "eager us", "compiled us"]
