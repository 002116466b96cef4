"""bench.py throughput and batches: the tokens a second that a smaller cache buys."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from nanolook.benchmarks import llama_cpp
from nanolook.benchmarks.limits import limits
from nanolook.benchmarks.random_models import in_layouts, random_ids, random_model, shape_of
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import MIB, MIN_SECONDS, bandwidth, now, ratio
from nanolook.checkpoint import load_model
from nanolook.cli.options import prefill_of, require_effect
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.runner import Runner
from nanolook.decoding.tuning import tune
from nanolook.errors import require
from nanolook.hardware import pick_dtype, require_memory
from nanolook.model import Llama
from nanolook.quantizing import quantize


def throughput(args: Namespace, device: torch.device) -> Result:
    if args.gguf:
        require(args.ckpt, "--gguf needs the same model as --ckpt too")
        clash = f"--ckpt {llama_cpp.NAME} has the peer's name; write ./{llama_cpp.NAME}"
        require(llama_cpp.NAME not in args.ckpt, clash)
        llama_cpp.require_installed(args.gguf, args.llama_batched_bench)
    lengths = (args.prompt_length, args.max_new_tokens)
    models = _models(args, device)
    sizes = dict.fromkeys(models, args.batch_size)
    if args.memory:
        sizes = {name: largest_batch(models[name], sum(lengths), args.memory) for name in models}
    peer = (args.llama_batched_bench, args.gguf) if args.gguf else None
    rows = throughput_table(models, sizes, *lengths, args.repeats, prefill_of(args), peer)
    mean_length = args.prompt_length + args.max_new_tokens / 2
    bytes_a_second = bandwidth(device)
    for row, (name, model) in zip(rows, models.items(), strict=False):  # the peer's row is last
        row |= limits(model, sizes[name], mean_length, bytes_a_second)
    return Result({"throughput": rows}, ["tokens/s", "batch"])


def batches(args: Namespace, device: torch.device) -> Result:
    lengths = (args.prompt_length, args.max_new_tokens)
    models = _models(args, device)
    largest = {name: largest_batch(models[name], sum(lengths), args.memory) for name in models}
    rows = []
    size = 1
    while largest:  # a layout drops out once it has run its largest batch
        sizes = {name: min(size, limit) for name, limit in largest.items()}
        rows += throughput_table(models, sizes, *lengths, args.repeats, prefill_of(args))
        largest = {name: limit for name, limit in largest.items() if limit > size}
        size *= 2
    for row in rows:
        del row["x first"]  # the first layout changes as layouts drop out
    rows.sort(key=lambda row: list(models).index(row["layout"]))
    return Result({"batches": rows}, ["tokens/s", "latency s"], x_axis="batch")


def _models(args: Namespace, device: torch.device) -> dict[str, Llama]:
    prefill = prefill_of(args)
    dtype = pick_dtype(args.dtype, device)
    if args.ckpt:
        allowed = args.allow_changed_model
        models = {
            name: load_model(name, dtype, device, allow_changed_model=allowed) for name in args.ckpt
        }
    else:
        length = args.prompt_length + args.max_new_tokens
        shape = replace(shape_of(args.config), max_position_embeddings=length)
        configs = in_layouts(shape, args.layouts)
        models = {name: random_model(config, dtype, device) for name, config in configs.items()}
    most_cyclic = max(models.values(), key=lambda model: len(model.config.layout.spans))
    require_effect(prefill, most_cyclic.config)
    if args.weights != "float":  # no tokenizer is needed, since rounding does not change speed
        for model in models.values():
            quantize(model, args.weights, kernels=args.kernels)
    return {name: tune(model, args.kernels, args.cache) for name, model in models.items()}


def largest_batch(model: Llama, length: int, mib: float) -> int:
    """How many sequences of `length` tokens fit in a cache of `mib` MiB."""
    budget = int(mib * MIB)
    one = Runner(model).cache_shape(1, length).nbytes
    require(budget >= one, f"one sequence's cache needs {one / MIB:.1f} MiB; raise --memory")
    require_memory(budget, model.device, "the cache's budget", "lower --memory")
    return budget // one


def throughput_table(
    models: Mapping[str, Llama],
    sizes: Mapping[str, int],
    prompt_length: int,
    new_tokens: int,
    repeats: int,
    prefill: Prefill | None = None,
    peer: tuple[str, Path] | None = None,  # llama.cpp's program, and its model
) -> list[Row]:
    """Times each model in `sizes` at its batch size, and llama.cpp at the first's.

    Decoding is plain, because random weights would say nothing about drafting.
    """
    first = next(iter(sizes))
    decoders = {}
    calls = {}  # each runs a batch, and returns its seconds and those of a step
    for name, size in sizes.items():
        fits = prompt_length + new_tokens <= models[name].config.context
        require(fits, f"{name}: the lengths exceed its context")
        decoders[name] = Decoder(models[name], batch_size=size, prefill=prefill)
        calls[name] = partial(_serve, decoders[name], prompt_length, new_tokens)
    if peer:
        gpu = models[first].device.type == "cuda"
        job = (*peer, gpu, prompt_length, new_tokens, sizes[first])
        calls[llama_cpp.NAME] = partial(llama_cpp.time_batch, *job)
    rounds = [{name: call() for name, call in calls.items()} for _ in range(1 + repeats)]
    del rounds[0]  # it was the warm-up

    cache_mib = {name: each.runner.cache.shape.nbytes / MIB for name, each in decoders.items()}
    speeds = {}
    rows = []
    for name in calls:
        batch = sizes.get(name, sizes[first])
        seconds, step_seconds = zip(*(each[name] for each in rounds), strict=True)
        speeds[name] = [batch * new_tokens / each for each in seconds]
        row = {
            "layout": name,
            "batch": batch,
            "cache MiB": cache_mib.get(name),
            "latency s": median(seconds),
            "tokens/s": median(speeds[name]),
            "x first": ratio(speeds[name], speeds[first]),
            "decode tokens/s": batch / max(median(step_seconds), MIN_SECONDS),
        }
        rows.append(row)
    return rows


def _serve(decoder: Decoder, prompt_length: int, new_tokens: int) -> tuple[float, float]:
    model = decoder.model
    prompts = random_ids(model.config, decoder.batch_size, prompt_length).tolist()
    decoder.decode_s = 0.0
    decoder.forget_prefixes()  # every round has the same prompts
    started = now(model.device)
    decoder.generate(prompts, Sampling(new_tokens, eos=()))
    return now(model.device) - started, decoder.decode_s / max(new_tokens - 1, 1)
