"""Perplexity on a text, lm-evaluation-harness tasks, or several runs' losses side by side."""

from __future__ import annotations

import importlib.util
import itertools
import json
import math
import sys
from argparse import Namespace
from array import array
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from nanolook.cli import options
from nanolook.config import MAX_SIZE, at_least, at_most
from nanolook.errors import Parser, UserError, command, first_line, notice, require
from nanolook.measuring.plots import figure, require_plotting
from nanolook.storage.files import read_lines
from nanolook.storage.paths import output_file, user_path

if TYPE_CHECKING:  # the real imports come after parsing, so that --help answers at once
    from torch import Tensor

    from nanolook.decoding.decode import Decoder
    from nanolook.text.tokenizer import Tokenizer

BLOCK = 512


@command
def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    options.add_model_flags(parser)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--text", type=user_path, metavar="FILE")
    add("--tasks", help="such as hellaswag,piqa")
    add("--runs", type=user_path, nargs="+", metavar="RUN", help="tabulate their metrics.jsonl")
    add = parser.add_argument
    add("--block", type=int, help=f"tokens a block, default {BLOCK}; for tasks, the longest input")
    add("--max-blocks", type=int)
    add("--documents", action="store_true", help="read FILE as training does, with BOS and EOS")
    add("--text-key", default="text", help="with --documents: the field of a record")
    add("--batch-size", type=int, default=4)
    add("--plot", type=output_file, metavar="FILE.png", help="perplexity by block, or the losses")
    add("--include-path", type=user_path, help="a folder of your own task files")
    add("--limit", type=int, help="examples a task")
    add("--num-fewshot", type=int)
    add("--json", action="store_true")
    args = parser.parse_args(argv)
    at_least(2, args, "block")
    at_least(1, args, "max_blocks batch_size limit")
    at_least(0, args, "num_fewshot")
    at_most(MAX_SIZE, args, "block batch_size")
    require_plotting(args.plot)
    if args.runs:
        others = [f"--{name}" for name in vars(args) if name not in ("runs", "plot", "json")]
        unused = parser.given(args, " ".join(others).replace("_", "-"))
        require(not unused, f"{unused}: not for --runs, which loads no model")
        _compare_runs(args)
        return
    if args.text:
        require(args.text.exists(), f"{args.text}: no such file; check the path")
        unused = parser.given(args, "--include-path --limit --num-fewshot")
        require(not unused, f"{unused}: only for --tasks, not --text")
        unused = "" if args.documents else parser.given(args, "--text-key")
        require(not unused, "--text-key needs --documents too")
    else:
        require(all(args.tasks.split(",")), "--tasks has an empty name; write hellaswag,piqa")
        require(importlib.util.find_spec("lm_eval"), "--tasks needs: pip install lm-eval")
        unused = parser.given(args, "--window --plot --documents --text-key")
        unused = unused or parser.given(args, "--tolerance --groups --passes")
        require(not unused, f"{unused}: only for --text, not --tasks")
        folder = args.include_path
        require(not folder or folder.is_dir(), f"{folder}: no such folder; check --include-path")
        if args.max_blocks:
            notice("note: --max-blocks: no effect with --tasks; --limit shortens those")

    from nanolook.decoding.decode import Decoder
    from nanolook.drafters.adaptive import Adaptive

    streaming = options.streaming_of(args)
    prefill = options.prefill_of(args)
    model, tokenizer, eos = options.load(args)
    options.require_effect(prefill, model.config)
    decoder = Decoder(model, tokenizer, Adaptive(), args.batch_size, streaming, prefill)
    if args.tasks:
        with redirect_stdout(sys.stderr):
            results = run_tasks(args, decoder, eos)
        lines = [
            f"{task} {key} {value}" for task in results for key, value in results[task].items()
        ]
    else:
        results = score_text(args, decoder)
        lines = [f"perplexity {results['perplexity']:.3f} over {results['tokens']:,} tokens"]
    results = json.loads(json.dumps(results), parse_constant=lambda _: None)  # JSON has no NaN
    print(json.dumps(results) if args.json else "\n".join(lines))


def _compare_runs(args: Namespace) -> None:
    from nanolook.benchmarks.report import markdown
    from nanolook.measuring.runs import plot_runs, read_runs, tabulate

    runs = read_runs(args.runs)
    rows = tabulate(runs)
    print(json.dumps(rows) if args.json else markdown("", {"": rows}).strip())
    if args.plot:
        plot_runs(args.plot, runs)


def score_text(args: Namespace, decoder: Decoder) -> dict[str, Any]:
    from nanolook.measuring.scoring import perplexity

    if decoder.tokenizer is None:
        raise UserError("--text needs a tokenizer, and the checkpoint has none")
    size = args.block or min(BLOCK, decoder.runner.context)
    most = args.max_blocks and min(args.max_blocks * size, sys.maxsize)
    ids = array("i", itertools.islice(_read_ids(args, decoder.tokenizer), most))
    require(len(ids) >= 2, f"{args.text} has under two tokens; there is nothing to score")
    decoder.tokenizer.require_embedded(max(ids), decoder.model.config.vocab_size)
    by_block = []
    tokens = 0
    total = 0.0
    for losses in _block_losses(args, decoder, ids, size):
        by_block.append(perplexity(losses))
        tokens += len(losses)
        total += float(losses.double().sum())
    finite = all(map(math.isfinite, by_block))
    require(finite, "the perplexity is not finite; the model rules out some of this text")
    if args.plot:
        with figure(args.plot) as (axes,):
            axes.semilogy(range(size, size * len(by_block) + 1, size), by_block, marker="o")
            axes.set(xlabel="tokens read", ylabel=f"perplexity of the last {size}")
    return {"perplexity": math.exp(total / tokens), "tokens": tokens, "blocks": by_block}


def _read_ids(args: Namespace, tokenizer: Tokenizer) -> Iterator[int]:
    from nanolook.text.long_text import encode_long
    from nanolook.training.corpus import file_tokens

    if args.documents:
        parts = file_tokens(args.text, tokenizer, args.text_key)
    else:
        parts = encode_long(tokenizer.encode_plain, read_lines(args.text))
    return itertools.chain.from_iterable(parts)


def _block_losses(
    args: Namespace, decoder: Decoder, ids: array[int], size: int
) -> Iterator[Tensor]:
    from nanolook.measuring.scoring import block_scores, stream_losses

    runner = decoder.runner
    if runner.streaming:  # one text; blocks only group the report
        yield from stream_losses(runner, ids).split(size)
        return
    fits = size <= runner.context
    require(fits, f"--block {size} is over the context of {runner.context}; or set --window")
    starts = range(0, len(ids) - 1, size)
    for i in range(0, len(starts), args.batch_size):
        blocks = [ids[start : start + size] for start in starts[i : i + args.batch_size]]
        if args.tolerance or args.groups or args.passes:  # these belong to the cache's path
            yield from (stream_losses(runner, block) for block in blocks)
        else:
            scores = block_scores(decoder.model, blocks, args.batch_size, args.sequential or None)
            yield from (losses for losses, _ in scores)


def run_tasks(args: Namespace, decoder: Decoder, eos: tuple[int, ...]) -> dict[str, Any]:
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from nanolook.measuring.harness import HarnessModel

    manager = TaskManager(include_path=args.include_path and str(args.include_path))
    tasks = args.tasks.split(",")
    for task in tasks:
        require(task in manager.all_tasks, f"no task is called {task}; see `lm-eval ls tasks`")
    try:
        report = simple_evaluate(
            HarnessModel(decoder, eos, args.block),
            tasks=tasks,
            task_manager=manager,
            limit=args.limit,
            num_fewshot=args.num_fewshot,
        )
    except ConnectionError as error:
        raise UserError(f"cannot fetch a task's data ({first_line(error)}); go online") from None
    return report["results"]


if __name__ == "__main__":
    main()
