"""Perplexity on a text, lm-evaluation-harness tasks, or several runs' losses side by side."""

from __future__ import annotations

import importlib.util
import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from nanolook.cli import options
from nanolook.config import MAX_SIZE, at_least, at_most
from nanolook.errors import Parser, command, require
from nanolook.measuring.plots import require_plotting
from nanolook.storage.paths import output_file, user_path

if TYPE_CHECKING:  # each job imports what it needs, so that --help does not wait for torch
    from nanolook.decoding.decode import Decoder

BLOCK = 512  # tokens


def make_parser() -> Parser:
    parser = Parser(description=__doc__)
    options.add_model_flags(parser)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--text", type=user_path, metavar="FILE", help="measure the perplexity of this text")
    add("--tasks", help="run these tasks, such as hellaswag,piqa")
    add("--runs", type=user_path, nargs="+", metavar="RUN", help="compare these runs' losses")
    add = parser.add_argument
    add("--block", type=int,
        help=f"tokens in a block, default {BLOCK}; with --tasks, the longest input")  # fmt: skip
    add("--max-blocks", type=int, help="score only this many blocks")
    add("--documents", action="store_true", help="read FILE as training does, with BOS and EOS")
    add("--text-key", default="text", help="with --documents: the field that holds a record's text")
    add("--batch-size", type=int, default=4)
    add("--plot", type=output_file, metavar="FILE.png", help="perplexity by block, or the losses")
    add("--include-path", type=user_path, help="a folder of your own task files")
    add("--limit", type=int, help="run only this many examples of each task")
    add("--num-fewshot", type=int)
    add("--json", action="store_true")
    return parser


def parse(argv: list[str] | None) -> Namespace:
    parser = make_parser()
    args = parser.parse_args(argv)
    at_least(2, args, "block")
    at_least(1, args, "max_blocks batch_size limit")
    at_least(0, args, "num_fewshot")
    at_most(MAX_SIZE, args, "block batch_size")
    require_plotting(args.plot)
    if args.runs:
        _check_runs(parser, args)
    elif args.text:
        _check_text(parser, args)
    else:
        _check_tasks(parser, args)
    return args


def _check_runs(parser: Parser, args: Namespace) -> None:
    names = [name for name in vars(args) if name not in ("runs", "plot", "json")]
    flags = " ".join("--" + name.replace("_", "-") for name in names)
    parser.refuse_unused(args, flags, "not for --runs, which loads no model")


def _check_text(parser: Parser, args: Namespace) -> None:
    require(args.text.exists(), f"{args.text}: no such file; check the path")
    task_flags = "--include-path --limit --num-fewshot"
    parser.refuse_unused(args, task_flags, "only for --tasks, not --text")
    if not args.documents:
        parser.refuse_unused(args, "--text-key", "needs --documents too")


def _check_tasks(parser: Parser, args: Namespace) -> None:
    require(all(args.tasks.split(",")), "--tasks has an empty name; write hellaswag,piqa")
    require(importlib.util.find_spec("lm_eval"), "--tasks needs: pip install lm-eval")
    text_flags = f"--window --plot --documents --text-key {options.PASS_FLAGS}"
    parser.refuse_unused(args, text_flags, "only for --text, not --tasks")
    folder = args.include_path
    require(not folder or folder.is_dir(), f"{folder}: no such folder; check --include-path")
    parser.note_unused(args, "--max-blocks", "with --tasks; use --limit to shorten them")


@command
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    if args.runs:
        compare_runs(args)
    elif args.text:
        evaluate_text(args)
    else:
        evaluate_tasks(args)


def compare_runs(args: Namespace) -> None:
    from nanolook.benchmarks.report import markdown
    from nanolook.measuring.runs import plot_runs, read_runs, tabulate

    runs = read_runs(args.runs)
    rows = tabulate(runs)
    _print(args, rows, markdown("", {"": rows}).strip())
    if args.plot:
        plot_runs(args.plot, runs)


def evaluate_text(args: Namespace) -> None:
    from nanolook.measuring.perplexity import score_text

    decoder, _ = _load(args)
    block = args.block or min(BLOCK, decoder.runner.context)
    found = score_text(args, decoder, block)
    _print(args, found, f"perplexity {found['perplexity']:.3f} over {found['tokens']:,} tokens")


def evaluate_tasks(args: Namespace) -> None:
    decoder, eos = _load(args)
    with redirect_stdout(sys.stderr):  # the harness prints as it works
        from nanolook.measuring.harness import run_tasks

        found = run_tasks(args, decoder, eos)
    lines = [f"{task} {key} {value}" for task in found for key, value in found[task].items()]
    _print(args, found, "\n".join(lines))


def _load(args: Namespace) -> tuple[Decoder, tuple[int, ...]]:
    """A decoder for the checkpoint, and the ids that end a text."""
    from nanolook.decoding.decode import Decoder
    from nanolook.drafters.adaptive import Adaptive

    streaming = options.streaming_of(args)
    prefill = options.prefill_of(args)
    model, tokenizer, eos = options.load(args)
    options.require_effect(prefill, model.config)
    return Decoder(model, tokenizer, Adaptive(), args.batch_size, streaming, prefill), eos


def _print(args: Namespace, results: Any, as_text: str) -> None:
    # Python writes NaN and Infinity, which are not JSON, so they become null.
    results = json.loads(json.dumps(results), parse_constant=lambda _: None)
    print(json.dumps(results) if args.json else as_text)


if __name__ == "__main__":
    main()
