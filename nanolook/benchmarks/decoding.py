"""bench.py decode, sweep and switches."""

import itertools
import shutil
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from statistics import median
from typing import Any

import torch

from nanolook.benchmarks import peers
from nanolook.benchmarks.race import Peer, Rounds, race, rates, shared, standings, without_loops
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import alone, bandwidth, ratio
from nanolook.cli import drafting, options
from nanolook.cli.inputs import read_requests, template_for
from nanolook.cli.summary import count_parameters
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Sampling
from nanolook.decoding.tuning import weight_dtype
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.drafters.draft_model import DraftModel
from nanolook.drafters.tables_file import load_tables
from nanolook.errors import notice, require
from nanolook.hardware import pick_dtype
from nanolook.lookahead import FifoPool, FrequentPool, Lookahead
from nanolook.storage.hub import find_folder

Drafters = Mapping[str, Callable[[], Drafter]]
MODES: Drafters = {
    "plain": Drafter,
    "lookahead": Lookahead,
    "auto": Adaptive,
    "auto, empty tables": partial(Adaptive, keep=False),
}
WARM = "auto, warm tables"
DRAFTED = "auto, draft model"
LOOKUPS = {"transformers": None, "transformers, prompt lookup": 10}
LLAMA = "llama.cpp"
QUANTIZED = "llama.cpp, quantized"
PLOTTED = ["tokens/s", "tokens/step"]


class Contest:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        lines = read_requests(args.prompts)
        self.model, self.tokenizer, eos = options.load(args, decoding=True)
        args.dtype = str(weight_dtype(self.model)).removeprefix("torch.")  # for the peers too
        self.settings = Sampling(args.max_new_tokens, args.temperature, eos=eos)
        template = template_for(lines, self.tokenizer, args.chat)
        encode = self.decoder(Drafter).encode
        self.groups = [line.category for line in lines]
        self.prompts = [encode(line.wrapped(template, args.chat)) for line in lines]

    def decoder(self, drafter: Callable[[], Drafter]) -> Decoder:
        return Decoder(self.model, self.tokenizer, drafter(), self.args.batch_size)

    def warm(self, rows: int | None = None) -> Drafter:
        """It reads the file anew, so that no round has seen the prompts that it is timed on."""
        path = self.args.tables
        require(path.exists(), f"{path}: no such file; make it with generate.py --tables")
        vocabulary = drafting.vocabulary_of(self.args.ckpt, self.model, self.tokenizer)
        return Adaptive(rows, evidence=load_tables(path, vocabulary))

    def run(
        self, drafters: Drafters, rivals: Mapping[str, Peer] | None = None
    ) -> dict[str, Rounds]:
        ours = {"plain": Drafter} | dict(drafters)
        makers = {name: partial(self.decoder, drafter) for name, drafter in ours.items()}
        return race(makers, self.prompts, self.settings, self.args.repeats, rivals)

    @cached_property
    def reference(self) -> Any:
        return load_reference(self.args, self.model.device)

    def transformers(self, lookup: int | None, prompt: list[int], _: Completion) -> Completion:
        return peers.generate(self.reference, prompt, self.settings, lookup)

    def llama_cpp(self, prompt: list[int], plain: Completion) -> Completion:
        args = self.args
        gpu = self.model.device.type == "cuda"
        done = peers.llama_bench(args.llama_bench, args.gguf, len(prompt), len(plain.ids), gpu)
        if not getattr(args, "no_llama_prefill", False):
            done.prefill_s = peers.llama_prefill(args.llama_bench, args.gguf, len(prompt), gpu)
        return done

    def _quantized(self, prompt: list[int], plain: Completion) -> Completion:
        gguf = self.args.quantized_gguf
        gpu = self.model.device.type == "cuda"
        return peers.llama_bench(self.args.llama_bench, gguf, len(prompt), len(plain.ids), gpu)

    @torch.inference_mode()
    def flips(self, results: dict[str, Rounds]) -> list[Row]:
        """Where greedy texts part from plain decoding's, and how near a tie that was."""
        rows = []
        runner = self.decoder(Drafter).runner
        for name in results.keys() - {LLAMA, QUANTIZED}:
            pairs = zip(self.prompts, results["plain"][0], results[name][0], strict=True)
            gaps = []
            compared = 0
            for prompt, plain, other in pairs:
                at = shared(plain, other)
                compared += at
                if at < min(len(plain.ids), len(other.ids)):
                    runner.reserve(1, len(prompt) + at, len(prompt) + at)
                    runner.cache.rewind(0, 0)
                    logits = runner.prefill(0, prompt + plain.ids[:at])[0].float()
                    gaps.append(abs(float(logits[plain.ids[at]] - logits[other.ids[at]])))
            row = {"system": name, "flips": len(gaps), "in tokens": compared + len(gaps)}
            rows.append(row | {"largest logit gap": max(gaps, default=None)})
        return sorted(rows, key=lambda row: str(row["system"]))


def load_reference(args: Namespace, device: torch.device) -> Any:
    load = peers.transformers().AutoModelForCausalLM.from_pretrained
    return load(find_folder(args.ckpt), dtype=pick_dtype(args.dtype, device)).to(device)


def run_once(
    name: str, args: Namespace, device: torch.device, prompts: list[list[int]], settings: Sampling
) -> None:
    if name in LOOKUPS:
        peers.generate(load_reference(args, device), prompts[0], settings, LOOKUPS[name])
    else:
        Decoder(*options.load(args)[:2], MODES[name](), len(prompts)).generate(prompts, settings)


def decode(args: Namespace, device: torch.device) -> Result:
    quantized = getattr(args, "quantized_gguf", None)
    for gguf in filter(None, [args.gguf, quantized]):
        require(gguf.exists(), f"{gguf}: no such file; check the path")
        require(shutil.which(args.llama_bench), "llama-bench is not found; give --llama-bench")
        require(args.batch_size == 1, "llama.cpp is timed at batch 1; drop --gguf or --batch-size")
    tables_file, draft, own = (getattr(args, name, None) for name in ("tables", "draft", "drafter"))
    modes = dict(MODES) | ({} if own is None else {own: drafting.find_drafter(own)})
    names = [*modes, WARM, DRAFTED, *LOOKUPS, LLAMA, QUANTIZED]
    chosen = args.only or names
    for name in chosen:
        require(name in names, f"no system is called {name}; use {' or '.join(map(repr, names))}")
    for name, given, flag in (
        (WARM, tables_file, "--tables"),
        (DRAFTED, draft, "--draft"),
        (own, own, "--drafter"),
        (LLAMA, args.gguf, "--gguf"),
        (QUANTIZED, quantized, "--quantized-gguf"),
    ):
        require(given or name not in (args.only or ()), f"{name} needs {flag} too")
        require(name in chosen or not given, f"{flag} is for {name!r}, which --only leaves out")
    contest = Contest(args)
    if tables_file:
        modes[WARM] = contest.warm
    if draft is not None:
        small = drafting.load_draft(args, contest.model, contest.tokenizer)
        modes[DRAFTED] = partial(DraftModel, small)
    rivals: dict[str, Peer] = {
        name: partial(contest.transformers, n) for name, n in LOOKUPS.items() if name in chosen
    }
    if rivals and not (args.batch_size == 1 and contest.model.config.standard):
        why = "transformers is timed only at batch 1, on a standard layout"
        require(not args.only, f"{why}; leave it out of --only")
        notice(f"note: {why}")
        rivals.clear()
    if args.gguf:
        rivals[LLAMA] = contest.llama_cpp
    if quantized:
        rivals[QUANTIZED] = contest._quantized
    results = contest.run({name: mode for name, mode in modes.items() if name in chosen}, rivals)
    config = contest.model.config

    rows = standings(results)
    limit = bandwidth(device) / (count_parameters(config) * pick_dtype(args.dtype, device).itemsize)
    longest = sorted(contest.prompts, key=len)[-args.batch_size :]
    for row in rows:
        steps_a_second = row["tokens/s"] / row["tokens/step"] / args.batch_size
        if row["system"] != QUANTIZED:
            row["% of bandwidth"] = 100 * steps_a_second / limit
        if row["system"] in (*MODES, *LOOKUPS):
            row["peak MiB"] = alone(
                run_once, row["system"], args, device, longest, contest.settings
            )[1]
    tables = {"all prompts": rows}
    if args.batch_size == 1:
        tables["without looping outputs"] = without_loops(results)
        tables["prefill"] = _prefill_speeds(results, sum(map(len, contest.prompts)))
        tables["tokens/s by group"] = [
            {"group": group} | {name: median(rates(results[name], members)) for name in results}
            for group in dict.fromkeys(contest.groups)
            for members in [[i for i, each in enumerate(contest.groups) if each == group]]
        ]
    if not args.temperature:
        tables["near ties"] = contest.flips(results)
    return tables, PLOTTED


def _prefill_speeds(results: dict[str, Rounds], tokens: int) -> list[Row]:
    speeds = {
        name: [tokens / sum(each.prefill_s for each in done) for done in rounds]
        for name, rounds in results.items()
        if rounds[0][0].prefill_s
    }
    rows: list[Row] = [{"system": name, "tokens/s": median(own)} for name, own in speeds.items()]
    for row in rows if LLAMA in speeds else []:
        row[f"x {LLAMA}"] = ratio(speeds[row["system"]], speeds[LLAMA])
    return rows


def sweep(args: Namespace, device: torch.device) -> Result:
    sizes = itertools.product(args.W, args.N, args.G)
    drafters: dict[str, Any] = {
        f"W={W} N={N} G={G}": partial(Lookahead, W, N, G) for W, N, G in sizes
    }
    tables_file = getattr(args, "tables", None)
    require(args.rows or not tables_file, "--tables is for auto at a fixed size; give --rows too")
    contest = Contest(args)
    for rows in args.rows:
        drafters[f"auto, {rows} rows"] = partial(Adaptive, rows)
        if tables_file:
            drafters[f"auto, {rows} rows, empty tables"] = partial(Adaptive, rows, keep=False)
            drafters[f"auto, {rows} rows, warm tables"] = partial(contest.warm, rows)
    results = contest.run(drafters)
    return {"sweep": standings(results), "without looping outputs": without_loops(results)}, PLOTTED


def switches(args: Namespace, device: torch.device) -> Result:
    contest = Contest(args)
    layers = contest.model.config.num_hidden_layers
    variants: dict[str, dict[str, Any]] = {
        "--W 5 --N 4 --G 5": {},
        "--no-seed-pool": {"seed_pool": False},
        "--pool fifo": {"pool": FifoPool},
        "--pool frequent": {"pool": FrequentPool},
        "--pool-size 2": {"pool_size": 2},
        "--pool frequent --pool-size 20": {"pool": FrequentPool, "pool_size": 20},
        **{f"--trim {k}": {"trim": k} for k in (layers // 6, layers // 2, layers)},
    }
    drafters = {name: partial(Lookahead, **settings) for name, settings in variants.items()}
    return {"switches": standings(contest.run(drafters))}, PLOTTED
