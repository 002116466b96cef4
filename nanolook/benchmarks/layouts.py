"""bench.py layouts, passes and tolerance: what a layout costs in prompts and in training."""

import itertools
import math
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import Call, ratio, take_turns
from nanolook.checkpoint import load_model
from nanolook.cli.options import prefill_of, require_effect
from nanolook.config import DataConfig, ModelConfig, TrainConfig
from nanolook.decoding.decode import Runner
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import tune
from nanolook.errors import UserError, naming, require
from nanolook.hardware import pick_dtype
from nanolook.kernels.ops import C_KERNELS, fast_paths
from nanolook.kernels.runtime.jit import cdiv
from nanolook.model import Llama
from nanolook.storage.config_file import load_config
from nanolook.storage.paths import user_path
from nanolook.storage.typed import read_typed
from nanolook.text.tokenizer import load_tokenizer
from nanolook.training.changes import stored_settings
from nanolook.training.data import Split
from nanolook.training.optimize import accumulate, make_optimizer
from nanolook.training.out_dir import Record
from nanolook.training.splits import load_splits

_PASS_KEYS = "forward_passes", "backward_passes", "pass_groups"
_SCORED_TOKENS = 8192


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


def prefill_call(
    model: Llama, ids: list[int], tolerance: float = 0.0, prefill: Prefill | None = None
) -> Call:
    runner = Runner(model, prefill=prefill or Prefill(tolerance=tolerance))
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


def costs(
    configs: Mapping[str, ModelConfig], prompt: int, step: tuple[int, int], args: Namespace,
    device: torch.device,
) -> list[Row]:  # fmt: skip
    """Prefill and a training step of `step` (rows, tokens), against the first config's."""
    prefills = {}
    steps = {}
    prefill = prefill_of(args)
    dtype = pick_dtype(args.dtype, device)
    for name, config in configs.items():
        model = tune(random_model(config, dtype, device), args.kernels)
        prefills[name] = prefill_call(model, random_ids(config, prompt).tolist(), prefill=prefill)
        model = random_model(config, torch.float32, device)
        steps[name] = training_call(model, *step, args.dtype, args.kernels)
    rows: list[Row] = [{"layout": name} for name in configs]
    for what, calls in {"prefill": prefills, "training": steps}.items():
        samples = list(take_turns(calls, args.repeats, device).values())
        for row, seconds in zip(rows, samples, strict=True):
            row |= {f"{what} s": median(seconds), f"{what} x": ratio(seconds, samples[0])}
    return rows


def layouts(args: Namespace, device: torch.device) -> Result:
    overrides = getattr(args, "overrides", [])
    given = load_config(args.config, overrides).model
    keys = [each.partition("=")[0].removeprefix("model.") for each in overrides]
    require({*keys} <= {*_PASS_KEYS}, f"only these can be set: model.{', model.'.join(_PASS_KEYS)}")
    configs = variants(shape_of(args.config), args.layouts)
    cyclic = max(configs.values(), key=lambda config: len(config.layout.spans))
    require(cyclic.layout.spans or not keys, "passes are for cyclic layouts; add one to --layouts")
    require_effect(prefill_of(args), cyclic)
    configs = {name: replace(c, **{key: given[key] for key in keys}) for name, c in configs.items()}
    rows = costs(configs, args.prompt_length, (2, 256), args, device)
    return {"layouts": rows}, ["prefill x", "training x"]


def tolerance(args: Namespace, device: torch.device) -> Result:
    settings = {str(each): Prefill(groups=1, tolerance=each) for each in (0.0, *args.tolerances)}
    rows = _read_prompts("tolerance", settings, args, device)
    return {"tolerance": rows}, ["prefill x", "perplexity"]


def passes(args: Namespace, device: torch.device) -> Result:
    settings = {"token by token": Prefill(sequential=True), "default": Prefill()}
    for groups, count in itertools.product(args.group_counts, args.pass_counts):
        settings[f"--groups {groups} --passes {count}"] = Prefill(groups=groups, passes=count)
    return {"passes": _read_prompts("prompts", settings, args, device)}, ["prefill x", "KL"]


def _log_chances(runner: Runner, text: list[int]) -> torch.Tensor:
    """[tokens, V]: after each token but the last."""
    runner.reserve(1, len(text), len(text))
    runner.cache.rewind(0, 0)
    return torch.cat(list(runner.feed(0, text[:-1], all_logits=True))).float().log_softmax(1)


@torch.inference_mode()
def _errors(model: Llama, texts: list[list[int]], settings: Iterable[Prefill]) -> list[Row]:
    """Each setting's perplexity, and its distance from the token-by-token result."""
    runners = [Runner(model, prefill=each) for each in (Prefill(sequential=True), *settings)]
    means = torch.zeros(len(runners), 2, dtype=torch.float64)  # of the loss and the KL
    for text in texts:
        targets = torch.tensor(text[1:], device=model.device)
        exact = _log_chances(runners[0], text)
        for mean, runner in zip(means, runners, strict=True):
            found = exact if runner.settings.sequential else _log_chances(runner, text)
            kl = F.kl_div(found, exact, reduction="batchmean", log_target=True)
            mean += torch.stack([F.nll_loss(found, targets), kl]).cpu() / len(texts)
    (exact_loss, _), *others = means.tolist()
    return [
        {"perplexity": math.exp(loss), "% off": 100 * math.expm1(loss - exact_loss), "KL": kl}
        for loss, kl in others
    ]


def _read_prompts(
    heading: str, settings: Mapping[str, Prefill], args: Namespace, device: torch.device
) -> list[Row]:
    """Each setting's time against the standard layout's, and its distance from the exact result."""
    split = held_out(args.ckpt)
    dtype = pick_dtype(args.dtype, device)
    length = args.prompt_length
    require(length >= 2, "--prompt-length is 1, which leaves no token to score; use 2 or more")
    starts = range(split.start, split.stop - length + 1, length)[: cdiv(_SCORED_TOKENS, length)]
    texts = [split.tokens.read(start, start + length).tolist() for start in starts]
    require(texts, "the held-out text is shorter than --prompt-length; lower it")
    model = tune(load_model(args.ckpt, dtype, device), args.kernels)
    require_effect([*settings.values()][-1], model.config)
    standard = tune(random_model(model.config.with_layout(), dtype, device), args.kernels)
    calls = {name: prefill_call(model, texts[0], prefill=each) for name, each in settings.items()}
    samples = take_turns({"": prefill_call(standard, texts[0])} | calls, args.repeats, device)
    return [
        {heading: name, "prefill x": ratio(samples[name], samples[""])} | errors
        for name, errors in zip(settings, _errors(model, texts, settings.values()), strict=True)
    ]
