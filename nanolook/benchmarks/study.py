"""bench.py study: five layouts trained at equal tokens, and what each costs and gives."""

import math
import subprocess
import sys
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from nanolook.benchmarks.layouts import costs, held_out
from nanolook.benchmarks.race import race, shared, standings
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.serving import largest_batch, throughputs
from nanolook.benchmarks.timing import MIB
from nanolook.checkpoint import load_model
from nanolook.cli.summary import cache_bytes_per_token
from nanolook.config import ModelConfig, TrainConfig
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import cache_dtype, tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.errors import require
from nanolook.hardware import pick_dtype
from nanolook.kvcache import KV
from nanolook.lookahead import Lookahead
from nanolook.model import Llama
from nanolook.rows import Text
from nanolook.storage.config_file import load_config
from nanolook.training.data import Split
from nanolook.training.optimize import validate

EVAL_ROWS = 1024
TEMPERATURES = (0.0, 0.8)  # greedy text from a tiny model loops, which flatters drafting


def train_all(args: Namespace) -> dict[str, Path]:
    """A finished run returns at once, and an unfinished one resumes."""
    config = load_config(args.config, args.overrides)
    half = ModelConfig(**config.model).num_hidden_layers // 2
    runs = {
        "standard": [],
        "standard-seed-1": [f"train.seed={config.train.seed + 1}"],
        "cla-2": [f"model.layer_types=lasagna-bottom-{half}"],
        "yoco": [f"model.layer_types=pizza-bottom-{half}"],
        "sandwich-middle": ["model.layer_types=sandwich-middle-3"],
        "lckv": ["model.layer_types=sandwich-top-3"],
    }
    script = [sys.executable, str(Path(__file__).parents[1] / "train.py"), args.config]
    for name, own in runs.items():
        places = [f"train.out_dir={args.dir / name}", f"data.cache_dir={args.dir / 'tokens'}"]
        line = [*script, f"train.device={args.device}", *args.overrides, *own, *places]
        require(subprocess.call(line) == 0, f"training {name} stopped; the same command resumes")
    return {name: args.dir / name for name in runs}


@torch.no_grad()
def convergence(model: Llama, split: Split) -> list[Row]:
    """How far the top producer's K/V are from the exact ones after each number of passes."""
    ids, targets = split.batch(range(min(32, len(split))), model.device)
    stack = model.model
    span = model.config.layout.spans[0]
    rows = []
    text = Text.at(torch.arange(ids.shape[1], device=ids.device)[None], model.config, model.ops)
    x = stack.embed_tokens(ids)
    below = dict[int, KV]()
    for i in range(span[0]):
        x = stack.layer(i, x, text, below)
    exact = dict(below)
    stack.token_by_token(span, x, text, exact)
    for passes in range(1, sum(model.config.passes) + 1):
        kv = stack.early_passes(span, x, replace(text, passes=passes + 1), dict(below))[span[-1]]
        row: Row = {"passes": passes}
        for name, near, true in zip("KV", kv, exact[span[-1]], strict=True):
            row[f"{name} error"] = float((near - true).norm() / true.norm())
        hidden = stack(ids, replace(text, passes=passes))[0]
        loss = F.cross_entropy(model(ids, hidden=hidden).mT, targets)
        rows.append(row | {"perplexity": float(loss.exp())})
    return rows


def drafting(name: str, model: Llama, split: Split, args: Namespace) -> list[Row]:
    """Each prompt is the first half of a held-out row. The model writes the second half."""
    count = min(args.prompt_count, len(split))
    half = split.block // 2
    rows = []
    ids = split.batch([i * len(split) // count for i in range(count)], model.device)[0]
    modes = {"plain": (Drafter, 0), "lookahead": (Lookahead, 0), "auto": (Adaptive, 0)}
    if model.config.layout.spans:
        modes |= {f"auto --approximate {passes}": (Adaptive, passes) for passes in (1, 2)}
        modes["lookahead --approximate 1"] = Lookahead, 1

    def decoder(drafter: type[Drafter], approximate: int) -> Decoder:
        return Decoder(model, None, drafter(), approximate=approximate)

    makers = {mode: partial(decoder, *how) for mode, how in modes.items()}
    for temperature in TEMPERATURES:
        settings = Sampling(half, temperature, eos=())
        results = race(makers, ids[:, :half].tolist(), settings, args.repeats)
        for row in standings(results)[1:]:
            alike = list(map(shared, results["plain"][0], results[row["system"]][0]))
            parted = sum(tokens < half for tokens in alike)
            rows.append(
                {"layout": name, "temperature": temperature}
                | {key: row[key] for key in ("system", "tokens/step", "x plain", "same text")}
                | {"% same tokens": 100 * sum(alike) / (sum(alike) + parted)}  # until they part
            )
    return rows


def study(args: Namespace, device: torch.device) -> Result:
    runs = train_all(args)
    rows = list[Row]()
    tables = dict[str, list[Row]]()
    split = held_out(runs["standard"])
    dtype = pick_dtype(args.dtype, device)
    require(len(split), "the study needs held-out text; set data.holdout above 0")
    models = {name: load_model(folder, device=device) for name, folder in runs.items()}
    tables["K/V convergence of lckv"] = convergence(models["lckv"], split)
    for name, model in models.items():
        losses = validate(model, split, TrainConfig(eval_rows=EVAL_ROWS, dtype="float32"), 64)
        exact = math.exp(losses.get("val_loss_sequential", losses["val_loss"]))
        tune(model.to(dtype), args.kernels)
        cache = cache_bytes_per_token(model.config, cache_dtype(model))
        rows.append({"layout": name, "perplexity": exact, "cache B/token": cache})

    step = load_config(args.config, args.overrides).train.batch_size, split.block
    timed = costs({name: m.config for name, m in models.items()}, split.block, step, args, device)
    prompt = max(split.block // 8, 1)
    budget = args.memory * MIB
    batches = {name: largest_batch(model, split.block, budget) for name, model in models.items()}
    served = throughputs(models, prompt, split.block - prompt, batches, args.repeats)
    for row, times, serving in zip(rows, timed, served, strict=True):
        row |= {key: times[key] for key in ("training x", "prefill x")}
        row |= {key: serving[key] for key in ("batch", "tokens/s")}
    del models["standard-seed-1"]
    tables["drafting"] = [row for n, m in models.items() for row in drafting(n, m, split, args)]
    return {"study": rows} | tables, ["perplexity", "cache B/token", "tokens/s"]
