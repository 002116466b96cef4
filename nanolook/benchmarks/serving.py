"""bench.py throughput and batches: the tokens a second that a smaller cache buys."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from statistics import median

import torch

from nanolook.benchmarks import peers
from nanolook.benchmarks.layouts import random_ids, random_model, shape_of, variants
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import MIB, now, ratio
from nanolook.checkpoint import load_model
from nanolook.cli.options import prefill_of, require_effect
from nanolook.decoding.decode import CACHE_GRAIN, Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import cache_dtype, tune
from nanolook.errors import require
from nanolook.hardware import pick_dtype, require_memory
from nanolook.kernels.runtime.jit import cdiv
from nanolook.kvcache import KVCache
from nanolook.model import Llama

Serve = Callable[[], tuple[float, float]]  # a batch's seconds: in all, and for one decoding step


def largest_batch(model: Llama, length: int, budget: float) -> int:
    length = cdiv(length, CACHE_GRAIN) * CACHE_GRAIN
    one = KVCache(model.config, batch=1, length=length, room=1, dtype=cache_dtype(model)).nbytes
    require(budget >= one, f"one sequence's cache needs {one / MIB:.1f} MiB; raise --memory")
    require_memory(int(budget), model.device, "the cache's budget", "lower --memory")
    return int(budget // one)


def _serve(decoder: Decoder, prompt: int, new: int) -> tuple[float, float]:
    model = decoder.model
    prompts = random_ids(model.config, decoder.batch_size, prompt).tolist()
    decoder.decode_s = 0.0
    started = now(model.device)
    decoder.generate(prompts, Sampling(new, eos=()))
    return now(model.device) - started, decoder.decode_s / max(new - 1, 1)


def throughputs(
    models: Mapping[str, Llama], prompt: int, new: int, batches: Mapping[str, int], repeats: int,
    prefill: Prefill | None = None, llama: Serve | None = None,
) -> list[Row]:  # fmt: skip
    """Plain decoding: random weights would say nothing true about drafting.
    `llama` is llama.cpp, at the first model's batch.
    """
    decoders = {n: Decoder(m, batch_size=batches[n], prefill=prefill) for n, m in models.items()}
    for name, decoder in decoders.items():
        require(prompt + new <= decoder.runner.context, f"{name}: the lengths exceed its context")
    calls: dict[str, Serve] = {n: partial(_serve, d, prompt, new) for n, d in decoders.items()}
    first = next(iter(calls))
    if llama:
        calls["llama.cpp"] = llama
    _, *rounds = ({name: call() for name, call in calls.items()} for _ in range(1 + repeats))
    rows = []
    rates = {}
    for name in calls:
        batch = batches.get(name, batches[first])
        seconds, step_seconds = zip(*(each[name] for each in rounds), strict=True)
        rates[name] = [batch * new / each for each in seconds]
        rows.append(
            {
                "layout": name,
                "batch": batch,
                "cache MiB": decoders[name].runner.cache.nbytes / MIB if name in models else None,
                "latency s": median(seconds),
                "tokens/s": median(rates[name]),
                "x first": ratio(rates[name], rates[first]),
                "decode tokens/s": batch / max(median(step_seconds), 1e-9),
            }
        )
    return rows


def _models(args: Namespace, device: torch.device) -> dict[str, Llama]:
    dtype = pick_dtype(args.dtype, device)
    require(not (args.ckpt and args.layouts), "--ckpt takes the place of --layouts; drop one")
    models = {name: load_model(name, dtype, device) for name in args.ckpt}
    if not models:
        length = args.prompt_length + args.max_new_tokens
        shape = replace(shape_of(args.config), max_position_embeddings=length)
        configs = variants(shape, args.layouts)
        models = {name: random_model(config, dtype, device) for name, config in configs.items()}
    cyclic = max(models.values(), key=lambda model: len(model.config.layout.spans))
    require_effect(prefill_of(args), cyclic.config)
    return {name: tune(model, args.kernels) for name, model in models.items()}


def _largest_batches(models: Mapping[str, Llama], args: Namespace) -> dict[str, int]:
    length = args.prompt_length + args.max_new_tokens
    return {name: largest_batch(model, length, args.memory * MIB) for name, model in models.items()}


def throughput(args: Namespace, device: torch.device) -> Result:
    require(args.batch_size == 1 or not args.memory, "--memory picks the batch size; drop one")
    gguf = getattr(args, "gguf", None)
    require(args.ckpt or not gguf, "--gguf needs the same model as --ckpt too")
    prefill = prefill_of(args)
    lengths = args.prompt_length, args.max_new_tokens
    models = _models(args, device)
    sizes = dict.fromkeys(models, args.batch_size)
    if args.memory:
        sizes = _largest_batches(models, args)
    llama = None
    if gguf:
        shape = *lengths, sizes[args.ckpt[0]], device.type == "cuda"
        llama = partial(peers.llama_batch, args.llama_batched_bench, gguf, *shape)
    rows = throughputs(models, *lengths, sizes, args.repeats, prefill, llama)
    return {"throughput": rows}, ["tokens/s", "batch"]


def batches(args: Namespace, device: torch.device) -> Result:
    """The batch doubles until it is the largest that fits. Layouts take turns at each size."""
    prefill = prefill_of(args)
    lengths = args.prompt_length, args.max_new_tokens
    models = _models(args, device)
    largest = _largest_batches(models, args)
    rows = []
    size = 1
    while models:
        sizes = {name: min(size, largest[name]) for name in models}
        rows += throughputs(models, *lengths, sizes, args.repeats, prefill)
        models = {name: model for name, model in models.items() if size < largest[name]}
        size *= 2
    for row in rows:
        del row["x first"]  # which layout that is changes as they drop out
    rows.sort(key=lambda row: list(largest).index(row["layout"]))
    return {"batches": rows}, ["tokens/s", "latency s"]
