"""Generate text. Every decode mode gives the same output; they differ only in speed."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nanolook.cli import drafting, inputs, options
from nanolook.config import at_least, at_most
from nanolook.errors import Parser, UserError, command, naming, notice, require
from nanolook.storage.files import require_text
from nanolook.storage.paths import output_file, user_path

if TYPE_CHECKING:  # the real imports come after parsing, so that --help answers at once
    from nanolook.decoding.decode import Decoder
    from nanolook.decoding.generation import Sampling
    from nanolook.drafters.draft import Drafter, Tree
    from nanolook.drafters.evidence import Evidence
    from nanolook.model import Llama
    from nanolook.text.chat import ChatTemplate

LOOKAHEAD_FLAGS = ("W", "N", "G", "pool_size", "pool", "seed_pool", "trim")
MAX_SAMPLES = 1 << 16


def parse(argv: list[str] | None) -> Namespace:
    parser = Parser(description=__doc__)
    options.add_model_flags(parser)
    group = parser.add_argument_group("input and output")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompt", default="", help="- reads standard input; default: start from BOS")
    add("--prompts", type=user_path, metavar="FILE.jsonl", help="prompt, ids or messages a line")
    add("--interactive", action="store_true", help="chat; Ctrl-C stops an answer, Ctrl-D ends")
    add = group.add_argument
    add("--chat", action="store_true", help="wrap each prompt as a user's turn")
    add("--system", metavar="TEXT", help="the system message; implies --chat")
    add("--batch-size", type=int, default=1)
    add("--json", action="store_true", help="print one JSON line a prompt")
    add("--logprobs", type=int, nargs="?", const=0, metavar="K",
        help="with --json: each token's log-probability, and the K likeliest tokens'")  # fmt: skip

    add = parser.add_argument_group("sampling").add_argument
    add("--max-new-tokens", type=int, default=128)
    add("--temperature", type=float, default=0.0, help="default 0: greedy")
    add("--top-k", type=int, default=0)
    add("--top-p", type=float, default=1.0)
    add("--min-p", type=float, default=0.0)
    add("--num-samples", type=int, default=1, help="of each prompt")
    add("--repetition-penalty", type=float, default=1.0)
    add("--stop", action="extend", nargs="+", default=[], metavar="TEXT")
    add("--ignore-eos", action="store_true")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group("drafting (a lookahead flag selects lookahead)").add_argument
    add("--decode", choices=("auto", "lookahead", "plain"), help="default: auto")
    add("--W", type=int, help="lookahead: the window's width; default 5")
    add("--N", type=int, help="lookahead: the N-grams' length; default 4")
    add("--G", type=int, help="lookahead: candidates a step; default 5")
    add("--pool-size", type=int, help="lookahead: N-grams kept for each token; default G")
    add("--pool", choices=("recent", "fifo", "frequent"), help="lookahead: the pool's policy")
    add("--no-seed-pool", dest="seed_pool", action="store_false", default=None,
        help="lookahead: keep the text's own N-grams out of the pool")  # fmt: skip
    add("--trim", type=int, metavar="K", help="lookahead: skip window attention in K last layers")
    add("--rows", type=int, help="auto: fix the tree at this many rows")
    add("--tables", type=output_file, metavar="FILE",
        help="auto: start from these, and save them again; they hold your text")  # fmt: skip
    drafting.add_flags(add)
    add("--approximate", type=int, default=0, metavar="P",
        help="cyclic layouts: at most P passes a step; this CHANGES the output")  # fmt: skip
    add("--show-step", type=int, metavar="I", help="print the tree and mask of step I, from 1")
    args = parser.parse_args(argv)

    args.lookahead = {k: getattr(args, k) for k in LOOKAHEAD_FLAGS if getattr(args, k) is not None}
    if args.drafter is not None:
        require(not (args.decode or args.lookahead), "--drafter replaces --decode and its flags")
        args.decode = "drafter"
    args.decode = args.decode or ("lookahead" if args.lookahead else "auto")
    require(
        args.decode != "auto" or not args.lookahead,
        "--decode auto picks its own sizes; drop it or the lookahead flags",
    )
    for name in ("rows", "tables", "draft"):
        is_given = getattr(args, name) is not None
        require(args.decode == "auto" or not is_given, f"--{name} belongs to --decode auto")
    for text in (args.prompt, args.system or "", *args.stop):
        require_text(text, "the command line")
    require(
        sys.stdin or not args.interactive, "--interactive needs standard input, which is closed"
    )
    at_least(1, args, "show_step num_samples")
    at_most(MAX_SAMPLES, args, "num_samples")
    require(args.json or args.logprobs is None, "--logprobs needs --json too")
    require(args.num_samples == 1 or not args.interactive, "--interactive takes no --num-samples")
    drawing = "--top-k --top-p --min-p --num-samples"
    has_prompt = args.prompt or args.prompts or args.interactive
    # The text is still the one that was asked for, so these are no errors.
    for unused, flags, why in (
        (not args.temperature, parser.given(args, drawing), "at --temperature 0"),
        (not has_prompt and inputs.is_piped(), "standard input", "without --prompt -"),
        (args.decode == "plain", args.lookahead and "lookahead's flags", "with --decode plain"),
        (args.rows == 1, parser.given(args, "--draft"), "at --rows 1"),
        (args.interactive, parser.given(args, "--batch-size"), "with --interactive"),
    ):
        if unused and flags:
            notice(f"note: {flags}: no effect {why}")
    return args


def make_drafter(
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


@command
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    if args.prompts:
        requests = inputs.read_requests(args.prompts)
    else:
        text = inputs.read_standard_input() if args.prompt == "-" else args.prompt
        requests = [] if args.interactive else [inputs.Request("--prompt", text)]

    from nanolook.cli.summary import describe
    from nanolook.decoding.decode import Decoder
    from nanolook.decoding.generation import Sampling
    from nanolook.decoding.tuning import cache_dtype
    from nanolook.drafters.tables_file import load_tables, save_tables

    drafter = make_drafter(args)  # a mistake fails before any download
    streaming = options.streaming_of(args)
    prefill = options.prefill_of(args)
    settings = Sampling(
        args.max_new_tokens, args.temperature, args.top_k, args.top_p, args.repetition_penalty,
        args.seed, args.stop, min_p=args.min_p, logprobs=args.logprobs,
    )  # fmt: skip
    model, tokenizer, eos = options.load(args, decoding=True)
    options.require_effect(prefill, model.config)
    chat = args.chat or args.interactive or args.system is not None
    template = inputs.template_for(requests, tokenizer, chat, args.system)
    eos = template.ending(eos) if template else eos
    settings = replace(settings, eos=() if args.ignore_eos else eos)
    evidence = None
    if args.tables:
        vocabulary = drafting.vocabulary_of(args.ckpt, model, tokenizer)
        evidence = load_tables(args.tables, vocabulary)
    draft = None if args.draft is None else drafting.load_draft(args, model, tokenizer)
    if draft or evidence:
        drafter = make_drafter(args, draft, evidence)
    batch_size = 1 if args.interactive else args.batch_size
    decoder = Decoder(
        model,
        tokenizer,
        drafter,
        batch_size,
        streaming,
        prefill,
        keep_cache=args.interactive,
        approximate=args.approximate,
    )
    if args.show_step:
        steps = iter(range(1, sys.maxsize))

        def show(tree: Tree) -> None:
            if next(steps) == args.show_step:
                notice("\n" + tree.picture())

        decoder.on_step = show

    encoded = []
    echoes = []
    labels = []
    for request in requests:
        with naming(request.where):
            prompt = request.wrapped(template, chat)
            ids = decoder.encode(prompt)
        for sample in range(args.num_samples):  # equal prompts get different draws
            encoded.append(ids)
            echoes.append(prompt if isinstance(prompt, str) else "")
            labels.append(request.label | ({"sample": sample} if args.num_samples > 1 else {}))
    if encoded:
        decoder.reserve(encoded, settings)  # a cache that cannot fit fails here

    notice(describe(model.config, cache_dtype(model)))
    if args.approximate:
        notice("note: APPROXIMATE decoding; the text may differ from plain decoding's")
    elif model.config.layout.spans and args.decode == "lookahead":
        notice("note: on a cyclic layout each guess costs a pass; --decode auto is likely faster")
    try:
        if args.interactive and template:
            converse(decoder, template, settings, args.json)
        else:
            answer(decoder, encoded, settings, args.json, echoes, [], labels)
    finally:  # after Ctrl-C too
        if evidence:
            save_tables(args.tables, evidence, vocabulary)


def answer(
    decoder: Decoder,
    prompts: Sequence[list[int]],
    settings: Sampling,
    as_json: bool,
    echoes: list[str],
    said: list[str],
    labels: Sequence[dict[str, Any]] = (),
) -> None:
    """Prints as it goes. `said` gathers the text, so that an interrupted answer is kept too."""
    from nanolook.cli.terminal import Printer
    from nanolook.decoding.generation import Token

    printer = Printer(as_json, decoder.tokenizer is None, echoes, labels)
    before = decoder.decode_s
    for event in decoder.run(prompts, settings):
        if isinstance(event, Token) and decoder.keep_cache:
            said.append(event.text)
        printer.show(event)
    printer.statistics(decoder, decoder.decode_s - before)


def converse(decoder: Decoder, template: ChatTemplate, settings: Sampling, as_json: bool) -> None:
    messages: list[dict[str, str]] = []
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline().decode("utf-8-sig", "surrogateescape")):
            return
        if not line.strip():
            continue
        asked = [*messages, {"role": "user", "content": line.rstrip("\r\n")}]
        said = list[str]()
        try:
            require_text(line, "that line")
            answer(decoder, [template.encode(asked)], settings, as_json, [""], said)
        except KeyboardInterrupt:
            notice("\n[stopped]")
        except UserError as error:  # the conversation so far is kept
            notice(f"error: {error}")
            continue
        messages = [*asked, {"role": "assistant", "content": "".join(said)}]


if __name__ == "__main__":
    main()
