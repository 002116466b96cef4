"""bench.py decode, sweep and switches. Each is a list of systems for Workload.compare."""

import itertools
import shutil
from argparse import Namespace
from functools import partial

import torch

from nanolook.benchmarks import peers
from nanolook.benchmarks.peers import LLAMA_CPP
from nanolook.benchmarks.race import Peer
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import bandwidth, in_new_process
from nanolook.benchmarks.workload import Drafters, Workload
from nanolook.cli import drafting, options
from nanolook.cli.summary import count_parameters
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Sampling
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.drafters.draft_model import DraftModel
from nanolook.drafters.tables_file import load_tables
from nanolook.errors import notice, require
from nanolook.hardware import pick_dtype
from nanolook.lookahead import FifoPool, FrequentPool, Lookahead

MODES: Drafters = {
    "plain": Drafter,
    "lookahead": Lookahead,
    "auto": Adaptive,
    "auto, empty tables": partial(Adaptive, keep=False),
}
WARM = "auto, warm tables"
DRAFTED = "auto, draft model"
TRANSFORMERS = {"transformers": None, "transformers, prompt lookup": 10}  # tokens to look up
QUANTIZED = "llama.cpp, quantized"


def decode(args: Namespace, device: torch.device) -> Result:
    for gguf in filter(None, [args.gguf, args.quantized_gguf]):
        require(gguf.exists(), f"{gguf}: no such file; check the path")
        require(shutil.which(args.llama_bench), "llama-bench is not found; give --llama-bench")
        require(args.batch_size == 1, "llama.cpp is timed at batch 1; drop --gguf or --batch-size")
    chosen = _chosen_systems(args)
    drafters = {name: make for name, make in MODES.items() if name in chosen}
    if args.drafter is not None:
        drafters[args.drafter] = drafting.find_drafter(args.drafter)
    workload = Workload(args)
    if args.tables:
        drafters[WARM] = partial(_warm_drafter, workload)
    if args.draft is not None:
        small = drafting.load_draft(args, workload.model, workload.tokenizer)
        drafters[DRAFTED] = partial(DraftModel, small)
    result = workload.compare("all prompts", drafters, _peers(workload, chosen, device))
    _add_bandwidth_and_memory(result.tables["all prompts"], workload, device)
    return result


def sweep(args: Namespace, device: torch.device) -> Result:
    workload = Workload(args)
    drafters: Drafters = {}
    for W, N, G in itertools.product(args.W, args.N, args.G):
        drafters[f"W={W} N={N} G={G}"] = partial(Lookahead, W, N, G)
    for nodes in args.rows:
        name = f"auto, {nodes} nodes"
        drafters[name] = partial(Adaptive, nodes)
        if args.tables:
            drafters[f"{name}, empty tables"] = partial(Adaptive, nodes, keep=False)
            drafters[f"{name}, warm tables"] = partial(_warm_drafter, workload, nodes)
    return workload.compare("sweep", drafters, peers={})


def switches(args: Namespace, device: torch.device) -> Result:
    workload = Workload(args)
    drafters: Drafters = {
        "--W 5 --N 4 --G 5": Lookahead,
        "--no-seed-pool": partial(Lookahead, seed_pool=False),
        "--pool fifo": partial(Lookahead, pool=FifoPool),
        "--pool frequent": partial(Lookahead, pool=FrequentPool),
        "--pool-size 2": partial(Lookahead, pool_size=2),
        "--pool frequent --pool-size 20": partial(Lookahead, pool=FrequentPool, pool_size=20),
    }
    layers = workload.model.config.num_hidden_layers
    for trim in (layers // 6, layers // 2, layers):
        drafters[f"--trim {trim}"] = partial(Lookahead, trim=trim)
    return workload.compare("switches", drafters, peers={})


def _chosen_systems(args: Namespace) -> list[str]:
    """The systems that --only names, or else all. Checks that the other flags agree with it."""
    needs_flag = {
        WARM: ("--tables", args.tables),
        DRAFTED: ("--draft", args.draft),
        LLAMA_CPP: ("--gguf", args.gguf),
        QUANTIZED: ("--quantized-gguf", args.quantized_gguf),
    }
    if args.drafter:
        needs_flag[args.drafter] = ("--drafter", args.drafter)
    names = [*MODES, *TRANSFORMERS, *needs_flag]
    if not args.only:
        return names
    for name in args.only:
        require(name in names, f"no system is called {name}; use {' or '.join(map(repr, names))}")
    for name, (flag, value) in needs_flag.items():
        require(value or name not in args.only, f"{name} needs {flag} too")
        require(name in args.only or not value, f"{flag} is for {name!r}, which --only leaves out")
    return args.only


def _warm_drafter(workload: Workload, nodes: int | None = None) -> Drafter:
    """Each drafter reads the file again, so that it has not seen the prompts that are timed."""
    args = workload.args
    require(args.tables.exists(), f"{args.tables}: no such file; make it with generate.py --tables")
    vocabulary = drafting.vocabulary_of(args.ckpt, workload.model, workload.tokenizer)
    return Adaptive(nodes, evidence=load_tables(args.tables, vocabulary))


def _peers(workload: Workload, chosen: list[str], device: torch.device) -> dict[str, Peer]:
    args = workload.args
    gpu = device.type == "cuda"

    def transformers(lookup: int | None, prompt: list[int], _: Completion) -> Completion:
        return peers.generate(model, prompt, workload.settings, lookup)

    def llama_cpp(prompt: list[int], plain: Completion) -> Completion:
        done = peers.llama_bench(args.llama_bench, args.gguf, len(prompt), len(plain.ids), gpu)
        if not args.no_llama_prefill:
            done.prefill_s = peers.llama_prefill(args.llama_bench, args.gguf, len(prompt), gpu)
        return done

    def quantized(prompt: list[int], plain: Completion) -> Completion:
        gguf = args.quantized_gguf
        return peers.llama_bench(args.llama_bench, gguf, len(prompt), len(plain.ids), gpu)

    found: dict[str, Peer] = {}
    names = [name for name in TRANSFORMERS if name in chosen]
    if names and args.batch_size == 1 and workload.model.config.standard:
        model = peers.pretrained(args.ckpt, pick_dtype(args.dtype, device), device)
        found = {name: partial(transformers, TRANSFORMERS[name]) for name in names}
    elif names:
        why = "transformers is timed only at batch 1, on a standard layout"
        require(not args.only, f"{why}; leave it out of --only")
        notice(f"note: {why}")
    if args.gguf:
        found[LLAMA_CPP] = llama_cpp
    if args.quantized_gguf:
        found[QUANTIZED] = quantized
    return found


def _add_bandwidth_and_memory(rows: list[Row], workload: Workload, device: torch.device) -> None:
    args = workload.args
    weight_bytes = count_parameters(workload.model.config) * pick_dtype(args.dtype, device).itemsize
    max_steps_per_s = bandwidth(device) / weight_bytes  # a step reads every weight once
    longest = sorted(workload.prompts, key=len)[-args.batch_size :]
    for row in rows:
        name = row["system"]
        if name != QUANTIZED:
            steps_per_s = row["tokens/s"] / row["tokens/step"] / args.batch_size
            row["% of bandwidth"] = 100 * steps_per_s / max_steps_per_s
        if name in MODES or name in TRANSFORMERS:
            job = (name, args, device, longest, workload.settings)
            _, row["peak MiB"] = in_new_process(_load_and_generate, *job)


def _load_and_generate(
    name: str, args: Namespace, device: torch.device, prompts: list[list[int]], settings: Sampling
) -> None:
    if name in TRANSFORMERS:
        model = peers.pretrained(args.ckpt, pick_dtype(args.dtype, device), device)
        peers.generate(model, prompts[0], settings, TRANSFORMERS[name])
    else:
        model, tokenizer, _ = options.load(args)
        Decoder(model, tokenizer, MODES[name](), len(prompts)).generate(prompts, settings)
