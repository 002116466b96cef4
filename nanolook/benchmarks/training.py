"""bench.py train: an optimizer step beside transformers' Llama, and tokenizing at two sizes."""

import itertools
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from statistics import median

import torch

from nanolook.benchmarks import peers
from nanolook.benchmarks.layouts import random_ids, random_model, shape_of, training_call
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import MIB, Call, alone, ratio, take_turns
from nanolook.config import ModelConfig, TrainConfig
from nanolook.storage.files import read_lines
from nanolook.text.tokenizer import PieceTokenizer
from nanolook.training.corpus import standard_library, tokenizer_sample
from nanolook.training.data import tokenize
from nanolook.training.optimize import autocast, make_optimizer
from nanolook.training.run_tokenizer import train_tokenizer

SYSTEMS = ("nanolook", "transformers")


def step_of(system: str, shape: ModelConfig, args: Namespace, device: torch.device) -> Call:
    """Both have float32 weights, the same autocast, clipping and fused AdamW, and no compiling."""
    if system == "nanolook":
        model = random_model(shape, torch.float32, device)
        return training_call(model, args.batch_size, args.block, args.dtype, args.kernels)
    peer = peers.random_llama(shape, torch.float32, device)
    settings = TrainConfig(dtype=args.dtype)
    optimizer = make_optimizer(peer.train(), settings)
    ids = random_ids(shape, args.batch_size, args.block).to(device)

    def call() -> None:
        peer.zero_grad()
        with autocast(settings, device):
            loss = peer(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), settings.grad_clip)
        optimizer.step()

    return call


def two_steps(system: str, shape: ModelConfig, args: Namespace, device: torch.device) -> None:
    take_turns({system: step_of(system, shape, args, device)}, 1, device)


def steps(shape: ModelConfig, args: Namespace, device: torch.device) -> list[Row]:
    samples = take_turns(
        {s: step_of(s, shape, args, device) for s in SYSTEMS}, args.repeats, device
    )
    tokens = args.batch_size * args.block
    return [
        {
            "system": system,
            "tokens/s": tokens / median(seconds),
            "slowest": tokens / max(seconds),
            "fastest": tokens / min(seconds),
            "x transformers": ratio(samples["transformers"], seconds),
        }
        for system, seconds in samples.items()
    ]


def prepare(folder: Path, mib: float) -> float:
    """Seconds to tokenize one file of this size: the standard library, over and over."""
    lines = (line for path in itertools.cycle(standard_library()) for line in read_lines(path))
    with open(folder / "corpus.txt", "wb") as file:
        while file.tell() < mib * MIB:
            file.write(next(lines).encode())
    tokenizer = PieceTokenizer(folder / "tokenizer.model")
    started = time.perf_counter()
    tokenize([folder / "corpus.txt"], tokenizer, "text", folder)
    return time.perf_counter() - started


def train(args: Namespace, device: torch.device) -> Result:
    shape = shape_of(args.config)
    preparing = []
    rows = steps(shape, args, device)
    for row in rows:
        row["peak MiB"] = alone(two_steps, row["system"], shape, args, device)[1]
    with tempfile.TemporaryDirectory() as name:
        train_tokenizer(iter(tokenizer_sample(standard_library()[:20], "text")), 2048, Path(name))
        for mib in (args.corpus_mib, 10 * args.corpus_mib):
            seconds, peak = alone(prepare, Path(name), mib)
            preparing.append({"corpus MiB": mib, "seconds": seconds, "peak MiB": peak})
    return {"training step": rows, "tokenizing": preparing}, ["tokens/s", "peak MiB"]
