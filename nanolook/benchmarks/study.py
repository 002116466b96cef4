"""bench.py study: ranks layouts by their loss at equal tokens and at equal training time."""

import math
from argparse import Namespace
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
import torch.nn.functional as F

from nanolook.benchmarks.intervals import half_width
from nanolook.benchmarks.layouts import held_out
from nanolook.benchmarks.model_calls import prefiller
from nanolook.benchmarks.race import race, speed_table
from nanolook.benchmarks.random_models import random_ids
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.serving import largest_batch, throughput_table
from nanolook.benchmarks.study_runs import (
    TRAIN,
    Trial,
    Variant,
    tokens_per_second,
    train_all,
    variants_of,
)
from nanolook.benchmarks.timing import ratio, take_turns
from nanolook.checkpoint import load_model, read_config
from nanolook.cli.summary import cache_bytes_per_token
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefixes import common_length
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.hardware import pick_dtype
from nanolook.lookahead import Lookahead
from nanolook.model import Llama
from nanolook.rows import Text
from nanolook.storage.config_file import load_config
from nanolook.training.data import Split

SAME_SPEED = 0.1  # a model within this much of the standard speed counts as equally fast
CONVERGENCE_SEQUENCES = 32
TEMPERATURES = (0.0, 0.8)  # a tiny model's greedy text loops, which is too easy to guess

Runs = dict[str, list[Trial]]  # by the model's name, with one trial for each seed


def _trials(args: Namespace, variant: Variant, steps: int | None = None) -> list[Trial]:
    first = load_config(args.config, args.overrides).train.seed
    name = f"{variant.name}@{steps}" if steps else variant.name
    seeds = range(first, first + args.seeds)
    return [Trial(variant, seed, args.dir / f"seed-{seed}" / name, steps) for seed in seeds]


def _train(runs: Runs, args: Namespace, device: torch.device) -> None:
    """Seed by seed, so that a slow spell of the machine falls on every model alike."""
    train_all([each for seed in zip(*runs.values(), strict=True) for each in seed], args, device)


def _for_equal_time(runs: Runs, costs: dict[str, float], args: Namespace) -> Runs:
    """A model of another speed is trained again, with a whole schedule of its own length."""
    steps = runs["standard"][0].last_step
    return {
        name: _trials(args, runs[name][0].variant, max(round(steps / cost), 1))
        for name, cost in costs.items()
        if abs(cost - 1) > SAME_SPEED
    }


def loss_table(runs: Runs, costs: dict[str, float]) -> list[Row]:
    losses = {name: [trial.loss for trial in trials] for name, trials in runs.items()}
    interval = half_width(list(losses.values()))
    standard_steps = runs["standard"][0].last_step
    rows = []
    for name, (first, *_) in runs.items():
        steps = first.last_step
        loss = fmean(losses[name])
        row: Row = {"layout": name}
        row["cache B/token"] = cache_bytes_per_token(read_config(first.folder), torch.float32)
        row |= {"steps": steps, "training x": costs[name] * steps / standard_steps}
        row |= {"loss": loss, "loss ±": interval, "perplexity": math.exp(loss)}
        if name != "standard":
            row["difference"] = loss - fmean(losses["standard"])
            row["difference ±"] = interval * math.sqrt(2)
        rows.append(row | {"each seed": " ".join(f"{each:.3f}" for each in losses[name])})
    return rows


@torch.no_grad()
def convergence(model: Llama, split: Split) -> list[Row]:
    """How far the top producer's K/V are from the exact ones after each number of passes."""
    ids, targets = split.batch(range(min(CONVERGENCE_SEQUENCES, len(split))), model.device)
    top = model.model.layers[model.config.layout.spans[0][-1]]
    text = Text.of(ids, model.config, model.ops, sequential=False)
    latest: dict[str, torch.Tensor] = {}  # the K and V of the top producer's last call
    rows = []
    with top.register_forward_hook(lambda _, __, out: latest.update(K=out[1][0], V=out[1][1])):
        model(ids, sequential=True)
        exact = dict(latest)
        for passes in range(1, sum(model.config.passes) + 1):
            loss = F.cross_entropy(model(ids, rows=replace(text, passes=passes)).mT, targets)
            row: Row = {"passes": passes}
            for name, true in exact.items():
                row[f"{name} error"] = float((latest[name] - true).norm() / true.norm())
            rows.append(row | {"perplexity": float(loss.exp())})
    return rows


def drafting(name: str, model: Llama, split: Split, args: Namespace) -> list[Row]:
    """Each prompt is the first half of a held-out sequence. The model writes the second half."""
    count = min(args.prompt_count, len(split))
    half = split.block // 2
    ids = split.batch([i * len(split) // count for i in range(count)], model.device)[0]
    prompts = ids[:, :half].tolist()

    def decoder(drafter: type[Drafter], approximate: int = 0) -> Decoder:
        return Decoder(model, None, drafter(), approximate=approximate)

    makers = {
        "plain": partial(decoder, Drafter),
        "lookahead": partial(decoder, Lookahead),
        "auto": partial(decoder, Adaptive),
    }
    if model.config.layout.spans:
        makers["auto --approximate 1"] = partial(decoder, Adaptive, 1)
        makers["auto --approximate 2"] = partial(decoder, Adaptive, 2)
        makers["lookahead --approximate 1"] = partial(decoder, Lookahead, 1)

    rows = []
    for temperature in TEMPERATURES:
        results = race(makers, prompts, Sampling(half, temperature, eos=()), args.repeats, peers={})
        for speed in speed_table(results)[1:]:
            # A text is compared with plain decoding's up to and including its first other token.
            pairs = zip(results["plain"][0], results[speed["system"]][0], strict=True)
            same = [common_length(plain.ids, own.ids) for plain, own in pairs]
            different = sum(tokens < half for tokens in same)
            row: Row = {"layout": name, "temperature": temperature}
            row |= {key: speed[key] for key in ("system", "tokens/step", "x plain", "same text")}
            row["% same tokens"] = 100 * sum(same) / (sum(same) + different)
            rows.append(row)
    return rows


def add_speeds(
    rows: list[Row], models: dict[str, Llama], block: int, args: Namespace, device: torch.device
) -> None:
    """The time of a prefill, and the throughput at the largest batch that fits in --memory."""
    prompt = random_ids(models["standard"].config, block).tolist()
    prefills = {name: partial(prefiller(model, block), prompt) for name, model in models.items()}
    seconds = take_turns(prefills, args.repeats, device)
    sizes = {name: largest_batch(model, block, args.memory) for name, model in models.items()}
    length = max(block // 8, 1)
    throughputs = throughput_table(models, sizes, length, block - length, args.repeats)
    by_name = {row["layout"]: row for row in rows}
    for name, throughput in zip(models, throughputs, strict=True):
        by_name[name]["prefill x"] = ratio(seconds[name], seconds["standard"])
        by_name[name] |= {key: throughput[key] for key in ("batch", "tokens/s")}


def study(args: Namespace, device: torch.device) -> Result:
    runs = {variant.name: _trials(args, variant) for variant in variants_of(args)}
    _train(runs, args, device)
    speeds = {name: tokens_per_second(trials) for name, trials in runs.items()}
    costs = {name: speeds["standard"] / speed for name, speed in speeds.items()}
    rescheduled = _for_equal_time(runs, costs, args)
    _train(rescheduled, args, device)
    losses = {
        "study": loss_table(runs, costs),
        "equal training time": loss_table(runs | rescheduled, costs),
    }

    # The rest is measured on the first seed's models, where this source can run them.
    load = partial(load_model, device=device, allow_changed_model=args.allow_changed_model)
    firsts = {name: trials[0] for name, trials in runs.items()}
    models = {name: load(run.folder) for name, run in firsts.items() if run.variant.script == TRAIN}
    split = held_out(firsts["standard"].folder)
    converging = convergence(models["lckv"], split)  # in float32, before the tuning for speed
    for model in models.values():
        tune(model.to(pick_dtype(args.dtype, device)), args.kernels)
    add_speeds(losses["study"], models, split.block, args, device)
    tables = losses | {
        "K/V convergence of lckv": converging,
        "drafting": [row for name in models for row in drafting(name, models[name], split, args)],
    }
    panels = dict(zip(("equal tokens", "equal training time"), losses.values(), strict=True))
    return Result(tables, ["loss"], "cache B/token", panels=panels)
