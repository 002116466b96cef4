"""From the drafting flags to a Decoder, for generate.py and for scripts like it.

The imports inside functions keep `--help` from importing torch.
"""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from nanolook.cli import drafting, options
from nanolook.errors import Parser, notice, require
from nanolook.storage.paths import output_file

if TYPE_CHECKING:
    from nanolook.decoding.decode import Decoder
    from nanolook.drafters.draft import Drafter
    from nanolook.drafters.evidence import Evidence
    from nanolook.model import Llama

LOOKAHEAD_FLAGS = ("W", "N", "G", "pool_size", "pool", "seed_pool", "trim", "recompute_window")


def add_flags(parser: Parser) -> None:
    add = parser.add_argument_group("drafting (a lookahead flag selects lookahead)").add_argument
    add("--decode", choices=("auto", "lookahead", "plain"), help="default: auto")
    add("--W", type=int, help="lookahead: the window's width; default 5")
    add("--N", type=int, help="lookahead: the N-grams' length; default 4")
    add("--G", type=int, help="lookahead: candidates a step; default 5")
    add("--pool-size", type=int, help="lookahead: N-grams kept for each token; default G")
    add("--pool", choices=("recent", "fifo", "frequent"), help="lookahead: the pool's policy")
    add("--no-seed-pool", dest="seed_pool", action="store_false", default=None,
        help="lookahead: keep the text's own N-grams out of the pool")  # fmt: skip
    add("--recompute-window", action="store_true", default=None,
        help="lookahead: compute the whole window at every step, as published")  # fmt: skip
    add("--trim", type=int, metavar="K", help="lookahead: skip window attention in K last layers")
    add("--rows", type=int, help="auto: fix the tree at this many nodes")
    add("--tables", type=output_file, metavar="FILE",
        help="auto: start from these, and save them again; they hold your text")  # fmt: skip
    drafting.add_flags(add)
    add("--approximate", type=int, default=0, metavar="P",
        help="cyclic layouts: at most P passes a step; this CHANGES the output")  # fmt: skip


def settle_flags(parser: Parser, args: Namespace) -> None:
    """Sets `args.decode` and `args.lookahead`, and refuses flags that contradict each other."""
    flags = vars(args)
    args.lookahead = {name: flags[name] for name in LOOKAHEAD_FLAGS if flags[name] is not None}
    if args.drafter is not None:
        require(not (args.decode or args.lookahead), "--drafter replaces --decode and its flags")
        args.decode = "drafter"
    args.decode = args.decode or ("lookahead" if args.lookahead else "auto")
    if args.decode == "auto":
        require(
            not args.lookahead, "--decode auto picks its own sizes; drop it or lookahead's flags"
        )
    else:
        parser.refuse_unused(args, "--rows --tables --draft", "only for --decode auto")
    if args.draft is None:
        parser.refuse_unused(args, "--draft-weights", "needs --draft too")
    if args.decode == "plain" and args.lookahead:
        notice("note: lookahead's flags: no effect with --decode plain")
    elif not args.recompute_window:
        parser.note_unused(args, "--trim", "after the first step, without --recompute-window")
    if args.rows == 1:
        parser.note_unused(args, "--draft", "at --rows 1")


def _make_drafter(
    args: Namespace, draft: Llama | None = None, evidence: Evidence | None = None
) -> Drafter:
    from nanolook.drafters.adaptive import Adaptive
    from nanolook.drafters.draft import Drafter
    from nanolook.drafters.draft_model import DraftModel
    from nanolook.lookahead import POOLS, Lookahead

    if args.decode == "lookahead":
        return Lookahead(**args.lookahead | {"pool": POOLS[args.pool or "recent"]})
    if args.decode == "drafter":
        return drafting.find_drafter(args.drafter)()
    if draft:
        return DraftModel(draft, args.rows, evidence=evidence)
    return Adaptive(args.rows, evidence=evidence) if args.decode == "auto" else Drafter()


def load(args: Namespace, batch_size: int) -> Decoder:
    from nanolook.decoding.decode import Decoder
    from nanolook.drafters import tables_file

    # These come first, so that a mistake in them fails before any download.
    drafter = _make_drafter(args)
    streaming = options.streaming_of(args)
    prefill = options.prefill_of(args)

    model, tokenizer, _ = options.load(args, decoding=True)
    options.require_effect(prefill, model.config)
    evidence = None
    if args.tables:
        vocabulary = drafting.vocabulary_of(args.ckpt, model, tokenizer)
        evidence = tables_file.load_tables(args.tables, vocabulary)
    draft = None if args.draft is None else drafting.load_draft(args, model, tokenizer)
    if draft or evidence:
        drafter = _make_drafter(args, draft, evidence)
    return Decoder(model, tokenizer, drafter, batch_size, streaming, prefill, args.approximate)


def announce(args: Namespace, decoder: Decoder) -> None:
    """The start-up message."""
    from nanolook.cli.summary import describe

    notice(describe(decoder.model.config, decoder.runner.cache.shape.dtype))
    if args.approximate:
        notice("note: APPROXIMATE decoding; the text may differ from plain decoding's")
    elif decoder.runner.cyclic and args.decode == "lookahead":
        notice("note: on a cyclic layout each guess costs a pass; --decode auto is likely faster")


def save_tables(args: Namespace, decoder: Decoder) -> None:
    from nanolook.drafters import tables_file
    from nanolook.drafters.adaptive import Adaptive

    if args.tables and isinstance(decoder.drafter, Adaptive):
        vocabulary = drafting.vocabulary_of(args.ckpt, decoder.model, decoder.tokenizer)
        tables_file.save_tables(args.tables, decoder.drafter.evidence, vocabulary)
