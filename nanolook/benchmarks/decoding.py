"""bench.py decode, sweep and switches. Each is a list of systems for Workload.compare."""

import itertools
from argparse import Namespace
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from nanolook.benchmarks import llama_cpp, peers
from nanolook.benchmarks.limits import weight_bytes
from nanolook.benchmarks.llama_cpp import scorer_beside
from nanolook.benchmarks.quality import Reference
from nanolook.benchmarks.race import Peer
from nanolook.benchmarks.report import Result, Row, Tables
from nanolook.benchmarks.timing import bandwidth, in_new_process
from nanolook.benchmarks.workload import WITH_NGRAMS, Drafters, Workload
from nanolook.cli import drafting, options
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Sampling
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.drafters.draft_model import DraftModel
from nanolook.errors import notice, require
from nanolook.hardware import pick_dtype
from nanolook.lookahead import FifoPool, FrequentPool, Lookahead
from nanolook.storage.files import read_json
from nanolook.storage.folder import config_path
from nanolook.storage.hf_config import EDITED
from nanolook.storage.hub import find_folder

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
    """One race for each of --weights, and then each system's speed beside its KL."""
    chosen = _chosen_systems(args)
    for gguf in filter(None, (*args.gguf, args.quantized_gguf)):
        llama_cpp.require_installed(gguf, args.llama_server, scorer_beside(args.llama_server))
        require(args.batch_size == 1, "llama.cpp is timed at batch 1; drop --gguf or --batch-size")
    is_rounded = args.weights != ["float"] or args.cache != "float"
    wants_kl = is_rounded or args.gguf or args.quantized_gguf or args.text
    tables: Tables = {}
    quality = []
    reference = None
    for weights, gguf in itertools.zip_longest(args.weights, args.gguf):
        workload = Workload(Namespace(**vars(args) | {"weights": weights}))
        if wants_kl:
            reference = reference or Reference(args, workload.prompts)
        ggufs = {llama_cpp.NAME: gguf, QUANTIZED: args.quantized_gguf}
        ggufs = {name: path for name, path in ggufs.items() if path}
        result = _race(workload, chosen, ggufs, device)
        suffix = f", {weights}" if len(args.weights) > 1 else ""
        tables |= {title + suffix: rows for title, rows in result.tables.items()}
        if reference:
            quality += _quality(result.tables["all prompts"], workload, ggufs, reference)
    args.dtype = workload.args.dtype
    if not reference:
        return result
    return Result({"speed and KL": quality} | tables, ["tokens/s"], x_axis="KL", scatters=True)


def _race(
    workload: Workload, chosen: list[str], ggufs: Mapping[str, Path], device: torch.device
) -> Result:
    args = workload.args
    drafters = {name: make for name, make in MODES.items() if name in chosen}
    if args.drafter is not None:
        drafters[args.drafter] = drafting.find_drafter(args.drafter)
    if args.tables:
        drafters[WARM] = workload.warm_drafter
    if args.draft is not None:
        small = drafting.load_draft(args, workload.model, workload.tokenizer)
        drafters[DRAFTED] = partial(DraftModel, small)
    others = _transformers_peers(workload, chosen, device) if args.weights == "float" else {}
    longest = sorted(workload.prompts, key=len)[-args.batch_size :]
    gpu = device.type == "cuda"
    with ExitStack() as servers:
        for name, gguf in ggufs.items():
            job = args.llama_server, gguf, gpu, len(longest[-1]), workload.settings
            for way, flags in {name: "", name + WITH_NGRAMS: llama_cpp.NGRAMS}.items():
                others[way] = servers.enter_context(llama_cpp.serving(*job, flags))
        result = workload.compare("all prompts", drafters, others)

    bytes_a_second = bandwidth(device)
    for row in result.tables["all prompts"]:
        name = row["system"]
        file = ggufs.get(name.removesuffix(WITH_NGRAMS))
        step_bytes = file.stat().st_size if file else weight_bytes(workload.model)
        steps_per_s = row["tokens/s"] / row["tokens/step"] / args.batch_size
        row["% of bandwidth"] = 100 * steps_per_s * step_bytes / bytes_a_second
        if name in MODES or name in TRANSFORMERS:
            measured = name, args, device, longest, workload.settings
            _, row["peak MiB"] = in_new_process(_load_and_generate, *measured)
    return result


def _quality(
    rows: list[Row], workload: Workload, ggufs: Mapping[str, Path], reference: Reference
) -> list[Row]:
    """All our decode modes have the same logits, and so the same KL."""
    args = workload.args
    scorer = scorer_beside(args.llama_server)
    gpu = workload.model.device.type == "cuda"
    theirs = {name: reference.kl_of_gguf(scorer, gguf, gpu) for name, gguf in ggufs.items()}
    ours = reference.kl_of(workload.model)
    found = []
    for row in rows:
        if row["system"] not in TRANSFORMERS:
            peer = row["system"].removesuffix(WITH_NGRAMS)
            own = args.dtype if args.weights == "float" else args.weights
            weights = ggufs[peer].name if peer in ggufs else own
            point = {"tokens/s": row["tokens/s"], "KL": theirs.get(peer, ours)}
            found.append({"system": row["system"], "weights": weights} | point)
    return found


def sweep(args: Namespace, device: torch.device) -> Result:
    workload = Workload(args)
    drafters: Drafters = {}
    for W, N, G in itertools.product(args.W, args.N, args.G):
        drafters[f"W={W} N={N} G={G}"] = partial(Lookahead, W, N, G)
        if args.both_windows:
            recomputed = partial(Lookahead, W, N, G, recompute_window=True)
            drafters[f"W={W} N={N} G={G}, recomputed"] = recomputed
    for nodes in args.rows:
        name = f"auto, {nodes} nodes"
        drafters[name] = partial(Adaptive, nodes)
        if args.tables:
            drafters[f"{name}, empty tables"] = partial(Adaptive, nodes, keep=False)
            drafters[f"{name}, warm tables"] = partial(workload.warm_drafter, nodes)
    return workload.compare("sweep", drafters, others={})


def switches(args: Namespace, device: torch.device) -> Result:
    workload = Workload(args)
    drafters: Drafters = {
        "--W 5 --N 4 --G 5": Lookahead,
        "--no-seed-pool": partial(Lookahead, seed_pool=False),
        "--pool fifo": partial(Lookahead, pool=FifoPool),
        "--pool frequent": partial(Lookahead, pool=FrequentPool),
        "--pool-size 2": partial(Lookahead, pool_size=2),
        "--pool frequent --pool-size 20": partial(Lookahead, pool=FrequentPool, pool_size=20),
        "--recompute-window": partial(Lookahead, recompute_window=True),
    }
    layers = workload.model.config.num_hidden_layers
    for trim in (layers // 6, layers // 2, layers):
        trimmed = partial(Lookahead, trim=trim, recompute_window=True)
        drafters[f"--recompute-window --trim {trim}"] = trimmed
    return workload.compare("switches", drafters, others={})


def _chosen_systems(args: Namespace) -> list[str]:
    """The systems that --only names, or else all. Checks that the other flags agree with it."""
    needs_flag = {
        WARM: ("--tables", args.tables),
        DRAFTED: ("--draft", args.draft),
        llama_cpp.NAME: ("--gguf", args.gguf),
        QUANTIZED: ("--quantized-gguf", args.quantized_gguf),
    }
    if args.drafter:
        needs_flag[args.drafter] = ("--drafter", args.drafter)
    names = [*MODES, *TRANSFORMERS, *needs_flag]
    if not args.only:
        return names
    for name in args.only:
        require(name in names, f"no system is called {name}; use {' or '.join(map(repr, names))}")
    timed = "float" in args.weights or TRANSFORMERS.keys().isdisjoint(args.only)
    require(timed, "transformers is timed only beside --weights float; leave it out of --only")
    for name, (flag, value) in needs_flag.items():
        require(value or name not in args.only, f"{name} needs {flag} too")
        require(name in args.only or not value, f"{flag} is for {name!r}, which --only leaves out")
    return args.only


def _transformers_peers(
    workload: Workload, chosen: list[str], device: torch.device
) -> dict[str, Peer]:
    args = workload.args
    names = [name for name in TRANSFORMERS if name in chosen]
    if not names:
        return {}
    is_edited = EDITED in read_json(config_path(find_folder(args.ckpt)))
    if args.batch_size > 1 or not workload.model.config.standard or is_edited:
        why = "transformers is timed only at batch 1, on a standard layout and an unedited model"
        require(not args.only, f"{why}; leave it out of --only")
        notice(f"note: {why}")
        return {}
    model = peers.pretrained(args.ckpt, pick_dtype(args.dtype, device), device)

    def generate(lookup: int | None, prompt: list[int], _: Completion) -> Completion:
        return peers.generate(model, prompt, workload.settings, lookup)

    return {name: partial(generate, TRANSFORMERS[name]) for name in names}


def _load_and_generate(
    name: str, args: Namespace, device: torch.device, prompts: list[list[int]], settings: Sampling
) -> None:
    if name in TRANSFORMERS:
        model = peers.pretrained(args.ckpt, pick_dtype(args.dtype, device), device)
        peers.generate(model, prompts[0], settings, TRANSFORMERS[name])
    else:
        model, tokenizer, _ = options.load(args)
        Decoder(model, tokenizer, MODES[name](), len(prompts)).generate(prompts, settings)
