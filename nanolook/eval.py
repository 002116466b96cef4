"""Perplexity on a text, lm-evaluation-harness tasks, or several runs' losses side by side."""

import importlib.util
import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from nanolook.cli import options
from nanolook.config import MAX_SIZE, at_least, at_most
from nanolook.errors import Parser, command, require
from nanolook.escaping import one_line
from nanolook.measuring.plots import require_plotting
from nanolook.storage.paths import output_file, user_path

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
    add("--chat", action="store_true", help="with --tasks: ask through the chat template")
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
        names = [name for name in vars(args) if name not in ("runs", "plot", "json")]
        flags = " ".join("--" + name.replace("_", "-") for name in names)
        parser.refuse_unused(args, flags, "not for --runs, which loads no model")
    elif args.text:
        require(args.text.exists(), f"{args.text}: no such file; check the path")
        flags = "--include-path --limit --num-fewshot --chat"
        parser.refuse_unused(args, flags, "only for --tasks, not --text")
        if not args.documents:
            parser.refuse_unused(args, "--text-key", "needs --documents too")
    else:
        require(all(args.tasks.split(",")), "--tasks has an empty name; write hellaswag,piqa")
        require(importlib.util.find_spec("lm_eval"), "--tasks needs: pip install lm-eval")
        flags = "--window --plot --documents --text-key"
        parser.refuse_unused(args, flags, "only for --text, not --tasks")
        folder = args.include_path
        require(not folder or folder.is_dir(), f"{folder}: no such folder; check --include-path")
        parser.note_unused(args, "--max-blocks", "with --tasks; use --limit to shorten them")
    return args


@command
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    results, as_text = compare_runs(args) if args.runs else evaluate(args)
    # Python writes NaN and Infinity, which are not JSON, so they become null.
    results = json.loads(json.dumps(results), parse_constant=lambda _: None)
    print(json.dumps(results) if args.json else as_text)


# Each job imports what it needs, so that --help does not wait for torch.


def compare_runs(args: Namespace) -> tuple[Any, str]:
    from nanolook.benchmarks.report import markdown
    from nanolook.measuring.runs import plot_runs, read_runs, tabulate

    runs = read_runs(args.runs)
    if args.plot:
        plot_runs(args.plot, runs)
    rows = tabulate(runs)
    return rows, markdown("", {"": rows}).strip()


def evaluate(args: Namespace) -> tuple[Any, str]:
    from nanolook.decoding.decode import Decoder
    from nanolook.drafters.adaptive import Adaptive
    from nanolook.measuring.perplexity import score_text

    streaming = options.streaming_of(args)
    prefill = options.prefill_of(args)
    model, tokenizer, eos = options.load(args)
    options.require_effect(prefill, model.config)
    decoder = Decoder(model, tokenizer, Adaptive(), args.batch_size, streaming, prefill)
    if args.text:
        found = score_text(args, decoder, args.block or min(BLOCK, model.config.context))
        return found, f"perplexity {found['perplexity']:.3f} over {found['tokens']:,} tokens"

    with redirect_stdout(sys.stderr):  # the harness prints as it works
        from nanolook.measuring.harness import run_tasks

        found = run_tasks(args, decoder, eos)
    lines = [f"{task} {key} {value}" for task in found for key, value in found[task].items()]
    return found, "\n".join(map(one_line, lines))


if __name__ == "__main__":
    main()
