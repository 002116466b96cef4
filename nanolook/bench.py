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

    add = subcommand("throughput", "layouts", "latency and tokens/s of each layout, EOS ignored")
    add("--config", default="50m", help="a shape, filled with random weights")
    add("--layouts", nargs="+", help=LAYOUTS)
    add("--ckpt", nargs="+", default=[], help="checkpoints, in place of --config and --layouts")
    add("--prompt-length", type=int, default=128)
    add("--max-new-tokens", type=int, default=128)
    add("--batch-size", type=int, default=1)
    add("--memory", type=float, metavar="MiB", help="the largest batch whose cache fits in this")
    add = subcommand("layouts", "layouts", "prefill and training time against the standard", 7)
    add("--config", default="50m", help="a shape, filled with random weights")
    add("--layouts", nargs="+", help=LAYOUTS)
    add("--prompt-length", type=int, default=1024)
    add = subcommand("tolerance", "layouts", "what --tolerance saves and costs on a trained run", 7)
    add("--ckpt", required=True, type=user_path, help="a cyclic run's out_dir")
    add("--tolerances", type=float, nargs="+", default=[0.01, 0.03, 0.1])
    add("--prompt-length", type=int, default=1024)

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

    from nanolook.benchmarks.report import machine, markdown, plot
    from nanolook.hardware import pick_device

    device = pick_device(args.device)
    module = importlib.import_module(f"nanolook.benchmarks.{args.module}")
    tables, columns = getattr(module, args.command)(args, device)
    settings = json.loads(json.dumps(vars(args), default=str))
    report = {"machine": machine(device), "settings": settings, "tables": tables}
    print(json.dumps(report) if args.json else markdown(report["machine"], tables))
    if args.out:
        write_json(args.out, report)
    if args.plot:
        plot(args.plot, next(iter(tables.values())), columns)


if __name__ == "__main__":
    main()
