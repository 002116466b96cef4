"""bench.py figures: every table of docs/benchmarks.md, from one run on one machine.

Each part is another subcommand. Its whole result is saved, and the columns that the manual shows
go into one page. A ratio there is always of two figures in its own table.
"""

import shlex
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch

from nanolook import bench
from nanolook.benchmarks import llama_cpp, peers
from nanolook.benchmarks.report import Result, Row, Tables, describe_machine, markdown
from nanolook.errors import notice, require
from nanolook.measuring.plots import require_plotting
from nanolook.storage.files import replacing
from nanolook.storage.hub import find_folder

PAGE = "figures.md"
PRECISIONS = {"float": "16 bits", "int8": "8 bits", "int4": "4 bits"}


class Part(NamedTuple):
    line: str  # the arguments of bench.py
    summary: Callable[[Tables], list[Row]]


def _columns(table: str, columns: list[str], tables: Tables) -> list[Row]:
    """Each row's name, and these columns."""
    return [{key: row[key] for key in [next(iter(row)), *columns]} for row in tables[table]]


def _ratios(rows: list[Row], column: str, name: str, baseline: float) -> list[Row]:
    return [row | {name: row[column] / baseline} for row in rows]


def _speeds(table: str, tables: Tables) -> list[Row]:
    """llama.cpp is timed with and without its speculation, and the faster way counts."""
    rows = _columns(table, ["tokens/step", "tokens/s"], tables)
    rows = _ratios(rows, "tokens/s", "x plain", rows[0]["tokens/s"])
    for peer in (llama_cpp.NAME, "transformers"):
        if speeds := [row["tokens/s"] for row in rows if row["system"].startswith(peer)]:
            rows = _ratios(rows, "tokens/s", f"x {peer}", max(speeds))
    return rows


def _with_quality(tables: Tables, suffix: str = "", first_point: int = 0) -> list[Row]:
    rows = _speeds(f"all prompts{suffix}", tables)
    points = tables["speed and KL"][first_point:]
    for row, prefill, point in zip(rows, tables[f"prefill{suffix}"], points, strict=False):
        row |= {"prefill tokens/s": prefill["tokens/s"], "KL": point["KL"]}
    return rows


def _each_precision(tables: Tables) -> list[Row]:
    rows: list[Row] = []
    for weights, bits in PRECISIONS.items():
        own = _with_quality(tables, f", {weights}", first_point=len(rows))
        rows += [{"weights": bits} | row for row in own]
    return rows


def _against_first(table: str, columns: Mapping[str, str | None], tables: Tables) -> list[Row]:
    """A column that has a name beside it is followed by its ratio to the first row's."""
    first = tables[table][0]
    rows = _columns(table, [], tables)
    for row, whole in zip(rows, tables[table], strict=True):
        for column, name in columns.items():
            row[column] = whole[column]
            row |= {name: whole[column] / first[column]} if name else {}
    return rows


def _parts(args: Namespace) -> dict[str, Part]:
    small, large = shlex.quote(args.ckpt), shlex.quote(args.large_ckpt)
    decode = f"decode --ckpt {small} --chat"
    ggufs = [shlex.quote(str(path)) for path in args.gguf]

    def beside(files: list[str], system: str = llama_cpp.NAME) -> str:
        return f"{system} --gguf {' '.join(files)}" if files else ""

    speeds = partial(_speeds, "all prompts")
    decoding = {"tokens/s": "x first", "decode tokens/s": "decode x first"}
    in_memory = "throughput --dtype bfloat16 --memory 50"
    batches = partial(_against_first, "throughput", {"batch": None, "tokens/s": "x standard"})
    costs = {"prefill s": "prefill x", "training s": "training x"}
    training = {"tokens/s": "x first", "peak MiB": "memory x first"}
    return {
        "decode": Part(
            f"{decode} --weights {' '.join(PRECISIONS)} --only lookahead auto {beside(ggufs[:3])}",
            _each_precision,
        ),
        "large": Part(
            f"decode --ckpt {large} --chat --weights int4 --draft {small} --draft-weights int4 "
            f"--max-new-tokens 64 --repeats 1 --only auto 'auto, draft model' {beside(ggufs[3:])}",
            _with_quality,
        ),
        "transformers": Part(
            f"{decode} --dtype float32 --repeats 1 "
            "--only auto transformers 'transformers, prompt lookup'",
            speeds,
        ),
        "sampling": Part(f"{decode} --temperature 0.8 --only auto", speeds),
        "switches": Part(
            f"switches --ckpt {small} --chat --max-new-tokens 48", partial(_speeds, "switches")
        ),
        "prefixes": Part(
            f"prefixes --ckpt {small} --max-new-tokens 32", lambda tables: tables["first token"]
        ),
        "batch": Part(
            f"throughput --ckpt {small} --dtype bfloat16 --batch-size 32 --prompt-length 64 "
            f"--max-new-tokens 64 {beside(ggufs[:1], system='')}",
            partial(_against_first, "throughput", decoding),
        ),
        "edits": Part(
            f"edits --ckpt {small} --chat --max-new-tokens 48",
            partial(_against_first, "edits", {"tokens/s": "x plain"}),
        ),
        "layouts": Part("layouts", partial(_against_first, "layouts", costs)),
        "long-prompts": Part(f"{in_memory} --prompt-length 512 --max-new-tokens 512", batches),
        "short-prompts": Part(f"{in_memory} --prompt-length 16 --max-new-tokens 1008", batches),
        "training": Part("train --repeats 5", partial(_against_first, "training step", training)),
    }


def _commands(args: Namespace) -> Iterator[tuple[str, Namespace, Part]]:
    """It checks all that the parts need, so that nothing is found missing after half an hour."""
    parts = _parts(args)
    require_plotting(args.dir / "any.png")
    for gguf in args.gguf:
        llama_cpp.require_installed(gguf, "llama-server", "llama-perplexity", "llama-batched-bench")
    for name in args.only or parts:
        require(name in parts, f"no part is called {name}; use {' or '.join(parts)}")
        line = [*shlex.split(parts[name].line), "--device", args.device, "--kernels", args.kernels]
        line += ["--allow-changed-model"] * args.allow_changed_model
        line += ["--repeats", str(args.repeats)] if args.repeats else []
        if name in ("transformers", "training"):
            peers.transformers()
        if name == "large":
            find_folder(args.large_ckpt)
        own = bench.parse(line)
        own.out, own.plot = args.dir / f"{name}.json", args.dir / f"{name}.png"
        yield name, own, parts[name]


def figures(args: Namespace, device: torch.device) -> Result:
    commands = list(_commands(args))
    args.dir.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    tables: Tables = {}
    for name, own, part in commands:
        notice(f"[{(time.monotonic() - started) / 60:.0f} min] bench.py {part.line}")
        result = bench.measure(own)
        bench.save(own, result)
        tables[name] = part.summary(result.tables)
        with replacing(args.dir / PAGE) as page:  # after each part, in case of Ctrl-C
            page.write_text(markdown(describe_machine(device), tables) + "\n", encoding="utf-8")
    notice(f"[{(time.monotonic() - started) / 60:.0f} min] the tables are in {args.dir / PAGE}")
    return Result(tables, plotted=[])
