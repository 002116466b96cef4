"""bench.py decode, sweep and switches. Each is a list of systems for Workload.compare."""

import itertools
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

import torch

from nanolook.benchmarks import peers, race
from nanolook.benchmarks.model_calls import prefiller
from nanolook.benchmarks.peers import LLAMA_CPP
from nanolook.benchmarks.race import Peer, Rounds
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import bandwidth, in_new_process, ratio
from nanolook.cli import drafting, options
from nanolook.cli.inputs import read_prompts, template_for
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
from nanolook.storage.files import read_json
from nanolook.storage.folder import config_path
from nanolook.storage.hf_config import EDITED
from nanolook.storage.hub import find_folder

Drafters = dict[str, Callable[[], Drafter]]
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


class Workload:
    """A checkpoint and the prompts to time it on."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.records = read_prompts(args.prompts)
        if any("turn" in each.label for each in self.records):
            notice("note: only the first of a record's turns is timed")
        if any(record.settings for record in self.records):
            notice("note: the records' sampling settings: no effect here; use the flags")
        self.model, self.tokenizer, eos = options.load(args, decoding=True)
        # The peers and the draft model load with the dtype that "auto" turned out to mean.
        args.dtype = str(weight_dtype(self.model)).removeprefix("torch.")
        self.settings = Sampling(args.max_new_tokens, args.temperature, eos=eos)
        template = template_for(self.records, self.tokenizer, args.chat)
        encode = self._decoder(Drafter).encode
        self.prompts = [encode(each.wrapped(template, args.chat)) for each in self.records]

    def _decoder(self, make_drafter: Callable[[], Drafter]) -> Decoder:
        return Decoder(self.model, self.tokenizer, make_drafter(), self.args.batch_size)

    def warm_drafter(self, nodes: int | None = None) -> Drafter:
        """Each drafter reads the file again, so that it has not seen the prompts that are timed."""
        path = self.args.tables
        require(path.exists(), f"{path}: no such file; make it with generate.py --tables")
        vocabulary = drafting.vocabulary_of(self.args.ckpt, self.model, self.tokenizer)
        return Adaptive(nodes, evidence=load_tables(path, vocabulary))

    def compare(self, title: str, drafters: Drafters, others: Mapping[str, Peer]) -> Result:
        """Times plain decoding, the drafters and the other programs, in a table named `title`."""
        drafters = {"plain": Drafter, **drafters}
        makers = {name: partial(self._decoder, make) for name, make in drafters.items()}
        results = race.race(makers, self.prompts, self.settings, self.args.repeats, others)
        tables = {title: race.speed_table(results)}
        if self.args.batch_size == 1:  # in a larger batch, a prompt has no time of its own
            # Small models repeat themselves, which makes drafting look better than it is.
            varied = [i for i, done in enumerate(results["plain"][0]) if not race.loops(done.ids)]
            if varied:
                tables["without looping outputs"] = race.speed_table(race.subset(results, varied))
            tables["prefill"] = self._prefill_speeds(results)
            tables["tokens/s by group"] = self._by_category(results)
        if not self.args.temperature:
            with_text = [name for name in results if race.has_text(results[name])]
            tables["near ties"] = [self._near_ties(results, name) for name in with_text]
        return Result(tables, ["tokens/s", "tokens/step"])

    def _prefill_speeds(self, results: dict[str, Rounds]) -> list[Row]:
        tokens = sum(map(len, self.prompts))
        speeds = {
            name: [tokens / sum(each.prefill_s for each in done) for done in rounds]
            for name, rounds in results.items()
        }
        rows: list[Row] = [{"system": name, "tokens/s": median(speeds[name])} for name in speeds]
        if LLAMA_CPP in speeds:
            for row in rows:
                row[f"x {LLAMA_CPP}"] = ratio(speeds[row["system"]], speeds[LLAMA_CPP])
        return rows

    def _by_category(self, results: dict[str, Rounds]) -> list[Row]:
        rows = []
        for category in dict.fromkeys(each.category for each in self.records):
            indices = [i for i, each in enumerate(self.records) if each.category == category]
            own = race.subset(results, indices)
            rows.append({"group": category} | {n: median(race.speeds(own[n])) for n in own})
        return rows

    def _near_ties(self, results: dict[str, Rounds], name: str) -> Row:
        """How many greedy texts differ from plain decoding's, and how close those choices were."""
        gaps = []
        compared = 0
        texts = zip(self.prompts, results["plain"][0], results[name][0], strict=True)
        for prompt, plain, other in texts:
            at = race.common_prefix(plain, other)
            compared += at
            if at < min(len(plain.ids), len(other.ids)):
                ids = prompt + plain.ids[:at]
                logits = prefiller(self.model, len(ids))(ids)[0].float()  # [V]
                gaps.append(abs(float(logits[plain.ids[at]] - logits[other.ids[at]])))
        return {
            "system": name,
            "flips": len(gaps),
            "in tokens": compared + len(gaps),
            "largest logit gap": max(gaps, default=None),
        }


def decode(args: Namespace, device: torch.device) -> Result:
    chosen = _chosen_systems(args)
    others: dict[str, Peer] = {}
    for name, gguf in {LLAMA_CPP: args.gguf, QUANTIZED: args.quantized_gguf}.items():
        if gguf:
            peers.require_llama_cpp(args.llama_bench, gguf)
            why = "llama.cpp is timed at batch 1; drop --gguf or --batch-size"
            require(args.batch_size == 1, why)
            others[name] = partial(peers.llama_bench, args.llama_bench, gguf, device.type == "cuda")
    drafters = {name: make for name, make in MODES.items() if name in chosen}
    if args.drafter is not None:
        drafters[args.drafter] = drafting.find_drafter(args.drafter)
    workload = Workload(args)
    if args.tables:
        drafters[WARM] = workload.warm_drafter
    if args.draft is not None:
        small = drafting.load_draft(args, workload.model, workload.tokenizer)
        drafters[DRAFTED] = partial(DraftModel, small)
    others = _transformers_peers(workload, chosen, device) | others
    result = workload.compare("all prompts", drafters, others)

    weight_bytes = count_parameters(workload.model.config) * weight_dtype(workload.model).itemsize
    max_steps_per_s = bandwidth(device) / weight_bytes  # a step reads every weight once
    longest = sorted(workload.prompts, key=len)[-args.batch_size :]
    for row in result.tables["all prompts"]:
        name = row["system"]
        if name != QUANTIZED:
            steps_per_s = row["tokens/s"] / row["tokens/step"] / args.batch_size
            row["% of bandwidth"] = 100 * steps_per_s / max_steps_per_s
        if name in MODES or name in TRANSFORMERS:
            job = (name, args, device, longest, workload.settings)
            _, row["peak MiB"] = in_new_process(_load_and_generate, *job)
    return result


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
