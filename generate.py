"""Generate text. Every decode mode gives the same output; they differ only in speed."""

from __future__ import annotations

import itertools
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from nanolook.cli import decoders, inputs, options
from nanolook.cli.record_settings import MAX_SAMPLES, Settings
from nanolook.config import at_least, at_most
from nanolook.errors import Parser, command, naming, notice, require
from nanolook.storage.config_file import parse_variables
from nanolook.storage.files import require_text
from nanolook.storage.paths import output_file, user_path

# Whatever needs torch is imported after parsing, so that --help answers at once.
if TYPE_CHECKING:
    from nanolook.decoding.decode import Decoder
    from nanolook.decoding.generation import StepRecord
    from nanolook.tracing.page import TracePage


def make_parser() -> Parser:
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
    add("--chat-template-kwargs", type=parse_variables, metavar="JSON",
        help='variables such as {"enable_thinking": false}; implies --chat')  # fmt: skip
    add("--batch-size", type=int, default=1)
    add("--json", action="store_true", help="print one JSON line a prompt")
    add("--logprobs", type=int, nargs="?", const=0, metavar="K",
        help="with --json: each token's log-probability, and the K likeliest tokens'")  # fmt: skip

    add = parser.add_argument_group("sampling (a record of --prompts may set its own)").add_argument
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

    decoders.add_flags(parser)
    add = parser.add_argument_group("watching the steps").add_argument
    add("--show-step", type=int, metavar="I", help="print the tree and mask of step I, from 1")
    add("--trace", type=output_file, metavar="FILE.html", help="write a page that shows each step")
    return parser


def parse(argv: list[str] | None) -> Namespace:
    parser = make_parser()
    args = parser.parse_args(argv)
    flags = vars(args)
    args.sampling = {name: flags[name] for name in Settings.__annotations__}
    decoders.settle_flags(parser, args)
    for text in (args.prompt, args.system or "", *args.stop):
        require_text(text, "the command line")
    at_least(1, args, "show_step num_samples")
    at_most(MAX_SAMPLES, args, "num_samples")
    if args.interactive:
        require(sys.stdin, "--interactive needs standard input, which is closed")
        parser.refuse_unused(args, "--num-samples", "not for --interactive")
        parser.note_unused(args, "--batch-size", "with --interactive")
    if not args.json:
        parser.refuse_unused(args, "--logprobs", "needs --json too")
    if args.trace:
        page = args.trace.resolve()  # a link may lead to another kind of file
        require(page.suffix.lower() in (".html", ".htm"), f"--trace {page}: it must end in .html")
        others = [path.resolve() for path in (args.tables, args.prompts) if path]
        require(page not in others, f"--trace {page}: another flag names that file too")

    args.records = read_input(args)
    if not (args.temperature or any(each.settings.get("temperature") for each in args.records)):
        parser.note_unused(args, "--top-k --top-p --min-p --num-samples", "at --temperature 0")
    return args


def read_input(args: Namespace) -> list[inputs.PromptRecord]:
    if args.prompts:
        return inputs.read_prompts(args.prompts)
    if args.interactive:
        return []
    if not args.prompt and inputs.is_piped():
        notice("note: standard input: no effect without --prompt -")
    text = inputs.read_standard_input() if args.prompt == "-" else args.prompt
    return [inputs.PromptRecord("--prompt", text)]


def watch_steps(decoder: Decoder, shown: int | None, trace: TracePage | None) -> None:
    steps = itertools.count(1)

    def on_step(step: StepRecord) -> None:
        if next(steps) == shown:
            notice("\n" + step.tree.picture())
        if trace:
            trace.add(step)

    decoder.on_step = on_step


@command
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)

    from nanolook.cli.answers import Job, answer, converse, jobs_of, sampling_of
    from nanolook.tracing.page import TracePage

    sampling_of(args.sampling, eos=())  # a mistake fails before any download
    decoder = decoders.load(args, batch_size=1 if args.interactive else args.batch_size)
    variables = args.chat_template_kwargs
    chat = args.chat or args.interactive or args.system is not None or variables is not None
    template = inputs.template_for(args.records, decoder.tokenizer, chat, args.system, variables)
    eos = template.ending(decoder.eos) if template else decoder.eos
    trace = TracePage(decoder) if args.trace else None
    if args.show_step or trace:
        watch_steps(decoder, args.show_step, trace)

    def jobs_for(records: list[inputs.PromptRecord]) -> list[Job]:
        jobs = []
        for record in records:
            with naming(record.where):
                require(args.json or "logprobs" not in record.settings, "logprobs needs --json too")
                jobs += jobs_of(record, record.wrapped(template, chat), args.sampling, decoder, eos)
        return jobs

    jobs = jobs_for(args.records)
    decoders.announce(args, decoder)
    try:
        if args.interactive and template:
            converse(decoder, template, sampling_of(args.sampling, eos), args.json)
        while jobs:  # a record with several turns is asked again, after each answer
            answered = zip(jobs, answer(decoder, jobs, args.json), strict=True)
            jobs = jobs_for([each for job, text in answered for each in job.follow_up(text)])
    finally:  # after Ctrl-C too
        decoders.save_tables(args, decoder)
        if trace and trace.steps:
            trace.save(args.trace)
        elif trace:
            notice(f"note: there was no decode step to show, so {args.trace} was not written")


if __name__ == "__main__":
    main()
