"""Speed and memory, side by side in one run. Run nothing else beside it."""

import importlib
import json
from pathlib import Path
from typing import Any

from nanolook.cli import drafting, options
from nanolook.config import MAX_SIZE, at_least, at_most
from nanolook.errors import Parser, command
from nanolook.measuring.plots import require_plotting
from nanolook.storage.files import write_json
from nanolook.storage.paths import output_file, user_path

PROMPTS = Path(__file__).parent / "benchmarks" / "prompts.jsonl"
LAYOUTS = "names, or entries in the index notation; default: standard, CLA-2, YOCO and LCKV"


def make_parser() -> Parser:
    parser = Parser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def subcommand(name: str, module: str, help: str, repeats: int = 3) -> Any:
        sub = commands.add_parser(name, help=help, description=help)
        sub.set_defaults(module=module)
        sub.add_argument("--json", action="store_true", help="print JSON in place of tables")
        sub.add_argument("--out", type=output_file, metavar="FILE.json", help="save the JSON too")
        sub.add_argument("--plot", type=output_file, metavar="FILE.png")
        sub.add_argument("--repeats", type=int, default=repeats)
        options.add_device_flags(sub)
        return sub.add_argument

    def decoding(name: str, help: str, repeats: int) -> Any:
        add = subcommand(name, "decoding", help, repeats)
        add("--ckpt", help="a folder or a hub id; default: the newest run under out/")
        add("--prompts", type=user_path, default=PROMPTS, metavar="FILE.jsonl")
        add("--chat", action="store_true", help="wrap each prompt as a user's turn")
        add("--max-new-tokens", type=int, default=128)
        add("--temperature", type=float, default=0.0)
        add("--batch-size", type=int, default=1)
        return add

    add = decoding("decode", "our three modes beside transformers and llama.cpp", 3)
    add("--only", nargs="+", metavar="SYSTEM", help="time only these rows beside plain decoding")
    add("--tables", type=user_path, metavar="FILE", help="time auto from these too; only read")
    drafting.add_flags(add)
    add("--gguf", type=user_path, help="the same model for llama.cpp, at the same precision")
    add("--quantized-gguf", type=user_path, help="and a smaller one, such as Q8_0")
    add("--no-llama-prefill", action="store_true", help="save the time that timing it takes")
    add("--llama-bench", default="llama-bench", metavar="PATH", help="a native build")
    add = decoding("sweep", "lookahead over W, N and G, and auto over fixed tree sizes", 1)
    add("--tables", type=user_path, metavar="FILE", help="time each --rows from these too")
    for name, default in {"W": [1, 5, 15], "N": [3, 5], "G": [1, 5], "rows": []}.items():
        add(f"--{name}", type=int, nargs="*", default=default)
    decoding("switches", "what each of lookahead's research switches does", 1)

    def shapes(name: str, module: str, help: str, repeats: int, prompt: int) -> Any:
        add = subcommand(name, module, help, repeats)
        add("--config", default="50m", help="a shape, filled with random weights")
        add("--layouts", nargs="+", help=LAYOUTS)
        add("--prompt-length", type=int, default=prompt)
        options.add_prefill_flags(commands.choices[name])
        return add

    def serving(name: str, help: str, repeats: int, length: int, memory: float | None) -> Any:
        add = shapes(name, "serving", help, repeats, length)
        add("--ckpt", nargs="+", default=[], help="checkpoints, in place of --config and --layouts")
        add("--max-new-tokens", type=int, default=length)
        add("--memory", type=float, default=memory, metavar="MiB",
            help="the largest batch whose cache fits in this")  # fmt: skip
        return add

    def trained(name: str, help: str, repeats: int) -> Any:
        add = subcommand(name, "layouts", help, repeats)
        add("--ckpt", required=True, type=user_path, help="a cyclic run's out_dir")
        add("--prompt-length", type=int, default=1024)
        return add

    add = serving("throughput", "latency and tokens/s of each layout, EOS ignored", 3, 128, None)
    add("--batch-size", type=int, default=1)
    add("--gguf", type=user_path, help="the first --ckpt for llama.cpp, at the same precision")
    add("--llama-batched-bench", default="llama-batched-bench", metavar="PATH", help="its program")
    serving("batches", "tokens/s and latency against the batch size, up to --memory", 1, 512, 50)
    add = shapes("layouts", "layouts", "prefill and training time against the standard", 7, 1024)
    add(
        "overrides",
        nargs="*",
        metavar="model.key=value",
        help="as model.pass_groups=4; put it first",
    )
    add = trained("passes", "a prompt's time and error, by its groups and passes", 3)
    add("--groups", dest="group_counts", type=int, nargs="+", default=[1, 4, 8, 16], metavar="G")
    add("--passes", dest="pass_counts", type=int, nargs="+", default=[2, 3, 4], metavar="P")
    add = trained("tolerance", "what --tolerance saves and costs on a trained run", 7)
    add("--tolerances", type=float, nargs="+", default=[0.01, 0.03, 0.1])

    add = subcommand("train", "training", "a training step beside transformers; tokenizing", 7)
    add("--config", default="50m")
    add("--batch-size", type=int, default=2)
    add("--block", type=int, default=1024)
    add("--corpus-mib", type=float, default=4, help="tokenize this much text, then ten times it")
    add = subcommand("study", "study", "train five layouts at equal tokens and compare; resumes")
    add("overrides", nargs="*", metavar="section.key=value")
    add("--config", default="study")
    add("--dir", type=user_path, default=Path("out/study"))
    add("--memory", type=float, default=32, metavar="MiB", help="the cache's budget")
    add("--prompt-count", type=int, default=24)
    add = subcommand("gpu", "gpu", "the whole GPU check, with no network and no weights", 10)
    add("--small", action="store_true", help="tiny sizes; on a CPU, in Triton's interpreter")
    return parser


@command
def main(argv: list[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    least = {"max_new_tokens": 2, "block": 2, "corpus_mib": 0.001, "memory": 0.001}
    least |= dict.fromkeys(["repeats", "batch_size", "prompt_length", "prompt_count"], 1)
    for name in least.keys() & vars(args).keys():
        at_least(least[name], args, name)
        at_most(MAX_SIZE, args, name)
    require_plotting(args.plot)

    from nanolook.benchmarks.report import machine, markdown, plot, plot_curves
    from nanolook.hardware import pick_device

    device = pick_device(args.device)
    module = importlib.import_module(f"nanolook.benchmarks.{args.module}")
    tables, columns = getattr(module, args.command)(args, device)
    settings = json.loads(json.dumps(vars(args), default=str))
    report = {"machine": machine(device), "settings": settings, "tables": tables}
    print(json.dumps(report) if args.json else markdown(report["machine"], tables))
    if args.out:
        write_json(args.out, report)
    if args.plot and args.command == "batches":
        plot_curves(args.plot, tables["batches"], columns, against="batch")
    elif args.plot:
        plot(args.plot, next(iter(tables.values())), columns)


if __name__ == "__main__":
    main()
