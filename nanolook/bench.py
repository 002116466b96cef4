"""Measure speed and memory, side by side in one run. Run nothing else at the same time."""

from __future__ import annotations

import json
from argparse import Namespace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from nanolook.cli import drafting, options
from nanolook.config import MAX_SIZE, at_least, at_most
from nanolook.errors import Parser, command, require
from nanolook.measuring.plots import require_plotting
from nanolook.storage.files import write_json
from nanolook.storage.paths import output_file, user_path

if TYPE_CHECKING:
    from nanolook.benchmarks.report import Result

PROMPTS = Path(__file__).parent / "benchmarks" / "prompts.jsonl"
# Each subcommand is a function of that name. These are its module, its --repeats and its help.
COMMANDS = {
    "figures": ("figures", None, "every figure of docs/benchmarks.md, in under an hour"),
    "decode": ("decoding", 3, "the decode modes beside transformers and llama.cpp"),
    "sweep": ("decoding", 1, "lookahead at several W, N and G, and auto at fixed tree sizes"),
    "switches": ("decoding", 1, "lookahead with each of its research switches"),
    "edits": ("edits", 1, "plain decoding under common edits and hooks, beside the unedited model"),
    "prefixes": ("reuse", 3, "the time to the first token after a shared system prompt"),
    "throughput": ("serving", 3, "each layout's latency and tokens/s at one batch size"),
    "batches": ("serving", 1, "the same as throughput, at batch sizes that double up to --memory"),
    "layouts": ("layouts", 7, "each layout's prefill and training time, against the standard's"),
    "passes": ("layouts", 3, "a cyclic layout's prefill time and error, by its groups and passes"),
    "tolerance": ("layouts", 7, "the same as passes, by its --tolerance"),
    "train": ("training", 7, "a training step beside transformers, and tokenizing a corpus"),
    "study": ("study", 3, "rank layouts at equal tokens and at equal training time; it resumes"),
    "gpu": ("gpu", 10, "test and time the GPU path; it needs no network and no weights"),
}
MINIMUMS = {
    "repeats": 1,
    "batch_size": 1,
    "prompt_length": 1,
    "prompt_count": 1,
    "max_new_tokens": 2,  # the first token comes from the prefill, so one would time no step
    "block": 2,
    "corpus_mib": 0.001,
    "memory": 0.001,
    "seeds": 2,  # one would give no interval
    "jobs": 1,
}


def make_parser() -> Parser:
    parser = Parser(description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (module, repeats, about) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=about, description=about)
        subparser.set_defaults(module=module, parser=subparser)
        add = subparser.add_argument
        add("--json", action="store_true", help="print JSON in place of tables")
        add("--out", type=output_file, metavar="FILE.json", help="save the JSON too")
        add("--plot", type=output_file, metavar="FILE.png", help="plot the first table")
        add(
            "--repeats",
            type=int,
            default=repeats,
            help=f"timed rounds; default {repeats or 'a few'}",
        )
        options.add_device_flags(subparser)
        options.add_changed_model_flag(subparser)
    parsers = subparsers.choices

    add = parsers["figures"].add_argument
    add("--dir", type=user_path, default=Path("out/figures"), help="for the tables and the plots")
    add("--only", nargs="+", metavar="PART", help="measure only these parts")
    add("--ckpt", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--large-ckpt", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="--ckpt drafts for it")
    add("--gguf", type=user_path, nargs=4, default=[], metavar=("BF16", "Q8_0", "Q4_0", "LARGE"),
        help="for llama.cpp: --ckpt at three precisions, and --large-ckpt in Q4_0")  # fmt: skip

    parsers["prefixes"].add_argument("--prompt-length", type=int, default=400, help="shared tokens")

    for name in ("decode", "sweep", "switches", "edits", "prefixes"):
        parsers[name].set_defaults(revision=None)  # --ckpt takes owner/name@revision
        add = parsers[name].add_argument
        add("--ckpt", help="a folder or a hub id; default: the newest run under out/")
        add("--prompts", type=user_path, default=PROMPTS, metavar="FILE.jsonl")
        add("--chat", action="store_true", help="wrap each prompt as a user's turn")
        add("--max-new-tokens", type=int, default=128)
        add("--temperature", type=float, default=0.0)
        add("--batch-size", type=int, default=1)
        options.add_quantizing_flags(parsers[name], several=name == "decode")

    add = parsers["decode"].add_argument
    add("--only", nargs="+", metavar="SYSTEM", help="time only these systems and plain decoding")
    add("--tables", type=user_path, metavar="FILE", help="also time auto starting from this file")
    drafting.add_flags(add)
    add("--gguf", type=user_path, nargs="+", default=[],
        help="the same model for llama.cpp, at the precision of each of --weights")  # fmt: skip
    add("--quantized-gguf", type=user_path, help="a quantized one for llama.cpp, such as Q8_0")
    add("--llama-server", default="llama-server", metavar="PATH", help="llama.cpp's program")
    add("--text", type=user_path, metavar="FILE", help="measure KL on this; default: the prompts")

    add = parsers["sweep"].add_argument
    add("--W", type=int, nargs="*", default=[1, 5, 15], help="give none to leave lookahead out")
    add("--N", type=int, nargs="*", default=[3, 5])
    add("--G", type=int, nargs="*", default=[1, 5])
    add("--both-windows", action="store_true", help="time --recompute-window too, at each size")
    add("--rows", type=int, nargs="*", default=[], help="time auto with trees of so many nodes")
    add("--tables", type=user_path, metavar="FILE", help="also time each --rows from this file")

    for name, length in (("throughput", 128), ("batches", 512), ("layouts", 1024)):
        add = parsers[name].add_argument
        add("--config", default="50m", help="the model's shape; its weights are random")
        add("--layouts", nargs="+", help="layer_types strings; default: CLA-2, YOCO and LCKV")
        add("--prompt-length", type=int, default=length)
        options.add_prefill_flags(parsers[name])

    for name, length, memory in (("throughput", 128, None), ("batches", 512, 50)):
        add = parsers[name].add_argument
        add("--ckpt", nargs="+", default=[], help="checkpoints, in place of --config and --layouts")
        add("--max-new-tokens", type=int, default=length, help="EOS does not end a text")
        add("--memory", type=float, default=memory, metavar="MiB", help="the cache's budget")
        options.add_quantizing_flags(parsers[name])

    add = parsers["throughput"].add_argument
    add("--batch-size", type=int, default=1)
    add("--gguf", type=user_path, help="the first --ckpt for llama.cpp, at the same precision")
    add("--llama-batched-bench", default="llama-batched-bench", metavar="PATH", help="its program")

    add = parsers["layouts"].add_argument
    add("overrides", nargs="*", metavar="model.key=value", help="pass settings; give these first")

    for name in ("passes", "tolerance"):
        add = parsers[name].add_argument
        add("--ckpt", required=True, type=user_path, help="the out_dir of a cyclic layout's run")
        add("--prompt-length", type=int, default=1024)

    add = parsers["passes"].add_argument
    add("--groups", type=int, nargs="+", default=[1, 4, 8, 16])
    add("--passes", type=int, nargs="+", default=[2, 3, 4])

    add = parsers["tolerance"].add_argument
    add("--tolerances", type=float, nargs="+", default=[0.001, 0.03, 0.1])

    add = parsers["train"].add_argument
    add("--config", default="50m")
    add("--batch-size", type=int, default=2)
    add("--block", type=int, default=1024, help="the tokens of each sequence")
    add("--corpus-mib", type=float, default=4, help="tokenize this much text, then ten times it")

    add = parsers["study"].add_argument
    add("overrides", nargs="*", metavar="section.key=value")
    add("--config", default="study")
    add("--dir", type=user_path, default=Path("out/study"))
    add("--memory", type=float, default=32, metavar="MiB", help="the cache's budget")
    add("--prompt-count", type=int, default=24)
    add("--seeds", type=int, default=3, help="the runs of each model; default 3")
    add("--jobs", type=int, help="runs at a time; default: one for each core, or one on a GPU")
    add("--add", nargs="+", action="append", default=[], metavar=("NAME", "SETTING"),
        help="one more model: overrides, after the folder of an edited copy if any")  # fmt: skip

    parsers["gpu"].add_argument("--small", action="store_true", help="tiny sizes, for a CPU")
    parsers["gpu"].set_defaults(kernels="triton")
    return parser


def parse(argv: list[str] | None) -> Namespace:
    args = make_parser().parse_args(argv)
    parser = vars(args).pop("parser")  # only the subcommand's parser knows its flags' defaults
    for name, minimum in MINIMUMS.items():
        if name in args:
            at_least(minimum, args, name)
            at_most(MAX_SIZE, args, name)
    if args.command == "decode":
        _check_decode(parser, args)
    if args.command == "throughput" and not args.gguf:
        parser.refuse_unused(args, "--llama-batched-bench", "needs --gguf too")
    if args.command == "sweep" and not args.rows:
        parser.refuse_unused(args, "--tables", "only for auto at a fixed size; give --rows too")
    if args.command in ("throughput", "batches") and args.ckpt:
        parser.refuse_unused(args, "--config --layouts", "--ckpt gives the models; drop one")
    if args.command == "throughput" and args.memory:
        parser.refuse_unused(args, "--batch-size", "--memory picks the batch size; drop one")
    if args.command == "figures":
        parser.refuse_unused(args, "--dtype --plot", "each part has its own; drop it")
    if args.command == "prefixes":
        parser.refuse_unused(args, "--batch-size --chat", "its chats go one at a time; drop it")
    if args.command == "gpu":
        parser.refuse_unused(args, "--kernels", "the check is of the Triton kernels; drop it")
    require_plotting(args.plot)
    return args


def _check_decode(parser: Parser, args: Namespace) -> None:
    require(len(set(args.weights)) == len(args.weights), "--weights names a format twice")
    require(len(args.gguf) in (0, len(args.weights)), "give one --gguf file for each of --weights")
    require(not args.text or args.text.exists(), f"{args.text}: no such file; check the path")
    if not (args.gguf or args.quantized_gguf):
        parser.refuse_unused(args, "--llama-server", "needs --gguf too")
    if args.draft is None:
        parser.refuse_unused(args, "--draft-weights", "needs --draft too")


# These import torch only once they are called, so that --help answers at once.


def measure(args: Namespace) -> Result:
    from nanolook.hardware import pick_device

    benchmark = resolve_name(f"nanolook.benchmarks.{args.module}:{args.command}")
    return benchmark(args, pick_device(args.device))


def as_json(args: Namespace, result: Result) -> dict[str, Any]:
    from nanolook.benchmarks.report import describe_machine
    from nanolook.hardware import pick_device

    machine = describe_machine(pick_device(args.device))
    settings = json.loads(json.dumps(vars(args), default=str))  # paths become strings
    return {"machine": machine, "settings": settings, "tables": result.tables}


def save(args: Namespace, result: Result) -> None:
    from nanolook.benchmarks.report import plot

    if args.out:
        write_json(args.out.resolve(), as_json(args, result))
    if args.plot:
        plot(args.plot, result)


@command
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)

    from nanolook.benchmarks.report import markdown

    result = measure(args)
    report = as_json(args, result)
    print(json.dumps(report) if args.json else markdown(report["machine"], result.tables))
    save(args, result)


if __name__ == "__main__":
    main()
