"""Perplexity on a text, in blocks or as a stream (--window), or lm-evaluation-harness tasks."""

from __future__ import annotations

import importlib.util
import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanolook.cli import options
from nanolook.config import at_least
from nanolook.errors import Parser, UserError, command, first_line, require
from nanolook.measuring.plots import figure, require_plotting
from nanolook.storage.files import read_text

if TYPE_CHECKING:  # the real imports come after parsing, so that --help answers at once
    from nanolook.decoding.decode import Decoder

BLOCK = 512


@command
def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    options.add_model_flags(parser)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--text", type=Path, metavar="FILE")
    add("--tasks", help="such as hellaswag,piqa")
    add = parser.add_argument
    add("--block", type=int, help=f"tokens a block, default {BLOCK}; for tasks, the longest input")
    add("--max-blocks", type=int)
    add("--documents", action="store_true", help="read FILE as training does, with BOS and EOS")
    add("--text-key", default="text", help="with --documents: the field of a JSON Lines record")
    add("--batch-size", type=int, default=4)
    add("--plot", type=Path, metavar="FILE.png", help="perplexity block by block")
    add("--include-path", help="a folder of your own task files")
    add("--limit", type=int, help="examples a task")
    add("--num-fewshot", type=int)
    add("--json", action="store_true")
    args = parser.parse_args(argv)
    at_least(2, args, "block")
    at_least(1, args, "max_blocks batch_size limit")
    require_plotting(args.plot)
    if args.tasks:
        require(importlib.util.find_spec("lm_eval"), "--tasks needs: pip install lm-eval")
        plain = args.window is None and not args.tolerance and not args.plot
        require(plain, "--window, --tolerance and --plot go with --text, not --tasks")
    else:
        require(args.text.exists(), f"{args.text}: no such file; check the path")

    from nanolook.decoding.decode import Decoder
    from nanolook.drafters.adaptive import Adaptive

    streaming = options.streaming_of(args)
    prefill = options.prefill_of(args)
    model, tokenizer, eos = options.load(args)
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
    print(json.dumps(results) if args.json else "\n".join(lines))


def score_text(args: Namespace, decoder: Decoder) -> dict[str, Any]:
    import torch

    from nanolook.measuring.scoring import block_scores, perplexity, stream_losses
    from nanolook.training.corpus import file_tokens

    tokenizer, runner = decoder.tokenizer, decoder.runner
    if tokenizer is None:
        raise UserError("--text needs a tokenizer, and the checkpoint has none")
    if args.documents:
        ids = [token for part in file_tokens(args.text, tokenizer, args.text_key) for token in part]
    else:
        ids = tokenizer.encode_plain(read_text(args.text))
    size = args.block or min(BLOCK, runner.context)
    ids = ids[: args.max_blocks and args.max_blocks * size]
    require(len(ids) >= 2, f"{args.text} has under two tokens; there is nothing to score")

    if runner.streaming:  # one text; blocks only group the report
        losses = list(stream_losses(runner, ids).split(size))
    else:
        fits = size <= runner.context
        require(fits, f"--block {size} is over the context of {runner.context}; or set --window")
        blocks = [ids[start : start + size] for start in range(0, len(ids) - 1, size)]
        if args.tolerance:  # a setting of prefill, so it takes the cache's path
            losses = [stream_losses(runner, block) for block in blocks]
        else:
            scores = block_scores(decoder.model, blocks, args.batch_size, args.sequential or None)
            losses = [loss for loss, _ in scores]
    by_block = list(map(perplexity, losses))
    whole = torch.cat(losses)
    if args.plot:
        with figure(args.plot) as (axes,):
            axes.semilogy(range(size, size * len(losses) + 1, size), by_block, marker="o")
            axes.set(xlabel="tokens read", ylabel=f"perplexity of the last {size}")
    return {"perplexity": perplexity(whole), "tokens": len(whole), "blocks": by_block}


def run_tasks(args: Namespace, decoder: Decoder, eos: tuple[int, ...]) -> dict[str, Any]:
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from nanolook.measuring.harness import HarnessModel

    manager = TaskManager(include_path=args.include_path)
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
