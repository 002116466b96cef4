"""bench.py throughput, layouts and tolerance: what each layout costs in time and memory."""

import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import MIB, Call, ratio, take_turns
from nanolook.checkpoint import load_model
from nanolook.cli.options import require_effect
from nanolook.config import DataConfig, ModelConfig, TrainConfig
from nanolook.decoding.decode import CACHE_GRAIN, Decoder, Prefill, Runner
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune
from nanolook.errors import UserError, naming, require
from nanolook.hardware import pick_dtype, require_memory
from nanolook.kernels.ops import C_KERNELS, fast_paths
from nanolook.kvcache import KVCache
from nanolook.measuring.scoring import perplexity, stream_losses
from nanolook.model import Llama
from nanolook.storage.config_file import load_config
from nanolook.storage.paths import user_path
from nanolook.storage.typed import read_typed
from nanolook.text.tokenizer import load_tokenizer
from nanolook.training.changes import stored_settings
from nanolook.training.data import Split, load_splits
from nanolook.training.optimize import accumulate, make_optimizer
from nanolook.training.out_dir import Record


def shape_of(config: str) -> ModelConfig:
    return ModelConfig(**load_config(config).model).with_layout()


def variants(shape: ModelConfig, names: Sequence[str] | None) -> dict[str, ModelConfig]:
    half = max(shape.num_hidden_layers // 2, 1)
    names = names or [f"lasagna-bottom-{half}", f"pizza-bottom-{half}", "sandwich-top-3"]
    shared = [name for name in names if name != "standard"]
    return {"standard": shape} | {
        n: shape.with_layout(sharing="index", layer_types=n) for n in shared
    }


def random_model(config: ModelConfig, dtype: torch.dtype, device: torch.device) -> Llama:
    torch.manual_seed(0)
    with device:
        return Llama(config).to(dtype)


def random_ids(config: ModelConfig, *shape: int) -> torch.Tensor:
    return torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))


def held_out(run: Path) -> Split:
    """The rows that a run kept for validation."""
    tokenizer = load_tokenizer(run)
    if tokenizer is None or not (run / "run.json").exists():
        raise UserError(f"{run} is not a run's out_dir; train one first")
    path = run / "run.json"
    settings = stored_settings(read_typed(path, Record), path)
    with naming(path):
        data = DataConfig(**{key.name: settings[f"data.{key.name}"] for key in fields(DataConfig)})
        return load_splits(data, tokenizer, user_path(data.cache_dir or run / "tokens"))[1]


def prefill_call(model: Llama, ids: list[int], tolerance: float = 0.0) -> Call:
    runner = Runner(model, prefill=Prefill(tolerance=tolerance))
    runner.reserve(1, len(ids), len(ids))

    @torch.inference_mode()
    def call() -> None:
        runner.cache.rewind(0, 0)
        runner.prefill(0, ids)

    return call


def training_call(model: Llama, batch: int, block: int, dtype: str, kernels: str) -> Call:
    """One whole optimizer step, as train.py takes it."""
    settings = TrainConfig(dtype=dtype)
    ids = random_ids(model.config, batch, block + 1)
    model.ops.use(fast_paths(kernels, model.device) - C_KERNELS)
    optimizer = make_optimizer(model, settings)
    ids = ids.to(model.device)

    def call() -> None:
        accumulate(model, [(ids[:, :-1], ids[:, 1:])], settings)
        optimizer.step()

    return call


def largest_batch(model: Llama, length: int, budget: float) -> int:
    length = math.ceil(length / CACHE_GRAIN) * CACHE_GRAIN
    one = KVCache(model.config, batch=1, length=length, room=1, dtype=model.dtype).nbytes
    require(budget >= one, f"one sequence's cache needs {one / MIB:.1f} MiB; raise --memory")
    require_memory(int(budget), model.device, "the cache's budget", "lower --memory")
    return int(budget // one)


def throughputs(
    models: Mapping[str, Llama], prompt: int, new: int, batches: Mapping[str, int], repeats: int
) -> list[Row]:
    """Plain decoding: random weights would say nothing true about drafting."""
    decoders = {name: Decoder(model, batch_size=batches[name]) for name, model in models.items()}
    decoding: dict[str, list[float]] = {name: [] for name in models}

    def generate(name: str) -> None:
        decoder = decoders[name]
        require(prompt + new <= decoder.runner.context, f"{name}: the lengths exceed its context")
        prompts = random_ids(decoder.model.config, batches[name], prompt)
        decoder.decode_s = 0.0
        decoder.generate(prompts.tolist(), Sampling(new, eos=()))
        decoding[name].append(decoder.decode_s)

    device = next(iter(models.values())).device
    samples = take_turns({name: partial(generate, name) for name in models}, repeats, device)
    return [
        {
            "layout": name,
            "batch": batches[name],
            "cache MiB": decoders[name].runner.cache.nbytes / MIB,
            "latency s": median(seconds),
            "tokens/s": batches[name] * new / median(seconds),
            "decode tokens/s": batches[name] * (new - 1) / median(decoding[name][1:]),
        }
        for name, seconds in samples.items()
    ]


def throughput(args: Namespace, device: torch.device) -> Result:
    dtype = pick_dtype(args.dtype, device)
    length = args.prompt_length + args.max_new_tokens
    require(not (args.ckpt and args.layouts), "--ckpt takes the place of --layouts; drop one")
    require(args.batch_size == 1 or not args.memory, "--memory picks the batch size; drop one")
    models = {name: load_model(name, dtype, device) for name in args.ckpt}
    if not models:
        shape = replace(shape_of(args.config), max_position_embeddings=length)
        models = {
            n: random_model(c, dtype, device) for n, c in variants(shape, args.layouts).items()
        }
    batches = {}
    for name, model in models.items():
        tune(model, args.kernels)
        batches[name] = (
            largest_batch(model, length, args.memory * MIB) if args.memory else args.batch_size
        )
    rows = throughputs(models, args.prompt_length, args.max_new_tokens, batches, args.repeats)
    return {"throughput": rows}, ["tokens/s", "batch"]


def costs(
    configs: Mapping[str, ModelConfig], prompt: int, step: tuple[int, int], args: Namespace,
    device: torch.device,
) -> list[Row]:  # fmt: skip
    """Prefill and a training step of `step` (rows, tokens), against the first config's."""
    prefills = {}
    steps = {}
    dtype = pick_dtype(args.dtype, device)
    for name, config in configs.items():
        model = tune(random_model(config, dtype, device), args.kernels)
        prefills[name] = prefill_call(model, random_ids(config, prompt).tolist())
        model = random_model(config, torch.float32, device)
        steps[name] = training_call(model, *step, args.dtype, args.kernels)
    rows: list[Row] = [{"layout": name} for name in configs]
    for what, calls in {"prefill": prefills, "training": steps}.items():
        samples = list(take_turns(calls, args.repeats, device).values())
        for row, seconds in zip(rows, samples, strict=True):
            row |= {f"{what} s": median(seconds), f"{what} x": ratio(seconds, samples[0])}
    return rows


def layouts(args: Namespace, device: torch.device) -> Result:
    configs = variants(shape_of(args.config), args.layouts)
    rows = costs(configs, args.prompt_length, (2, 256), args, device)
    return {"layouts": rows}, ["prefill x", "training x"]


def tolerance(args: Namespace, device: torch.device) -> Result:
    split = held_out(args.ckpt)
    dtype = pick_dtype(args.dtype, device)
    length = args.prompt_length
    starts = range(split.start, split.stop - length + 1, length)[:8]
    texts = [split.tokens.read(start, start + length).tolist() for start in starts]
    require(texts, "the held-out text is shorter than --prompt-length; lower it")
    model = tune(load_model(args.ckpt, dtype, device), args.kernels)
    for each in args.tolerances:
        require_effect(Prefill(tolerance=each), model.config)
    standard = tune(random_model(model.config.with_layout(), dtype, device), args.kernels)
    calls = {str(each): prefill_call(model, texts[0], each) for each in (0.0, *args.tolerances)}
    samples = take_turns({"": prefill_call(standard, texts[0])} | calls, args.repeats, device)
    rows = []
    for name in calls:
        runner = Runner(model, prefill=Prefill(tolerance=float(name)))
        score = perplexity(torch.cat([stream_losses(runner, text) for text in texts]))
        rows.append(
            {"tolerance": name, "prefill x": ratio(samples[name], samples[""]), "perplexity": score}
        )
    return {"tolerance": rows}, ["prefill x", "perplexity"]
