"""A checkpoint and its prompts, and the comparison that decode, sweep and switches all run."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

from nanolook.benchmarks import race
from nanolook.benchmarks.model_calls import prefiller
from nanolook.benchmarks.peers import LLAMA_CPP
from nanolook.benchmarks.race import Peer, Rounds
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import ratio
from nanolook.cli import options
from nanolook.cli.inputs import read_prompts, template_for
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import weight_dtype
from nanolook.drafters.draft import Drafter
from nanolook.errors import notice

Drafters = dict[str, Callable[[], Drafter]]


class Workload:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        records = read_prompts(args.prompts)
        if any(record.settings for record in records):
            notice("note: the records' sampling settings: no effect here; use the flags")
        self.model, self.tokenizer, eos = options.load(args, decoding=True)
        # The peers and the draft model load with the dtype that "auto" turned out to mean.
        args.dtype = str(weight_dtype(self.model)).removeprefix("torch.")
        self.settings = Sampling(args.max_new_tokens, args.temperature, eos=eos)
        template = template_for(records, self.tokenizer, args.chat)
        encode = self._decoder(Drafter).encode
        self.prompts = [encode(each.wrapped(template, args.chat)) for each in records]
        self.categories = [each.category for each in records]

    def _decoder(self, make_drafter: Callable[[], Drafter]) -> Decoder:
        return Decoder(self.model, self.tokenizer, make_drafter(), self.args.batch_size)

    def compare(self, title: str, drafters: Drafters, peers: Mapping[str, Peer]) -> Result:
        """Times plain decoding, the drafters and the peers. `title` names the main table."""
        drafters = {"plain": Drafter, **drafters}
        makers = {name: partial(self._decoder, make) for name, make in drafters.items()}
        results = race.race(makers, self.prompts, self.settings, self.args.repeats, peers)
        tables = {title: race.speed_table(results)}
        if self.args.batch_size == 1:  # in a larger batch, a prompt has no time of its own
            tables["without looping outputs"] = self._without_loops(results)
            tables["prefill"] = self._prefill_speeds(results)
            tables["tokens/s by group"] = self._by_category(results)
        if not self.args.temperature:
            with_text = [name for name in results if race.has_text(results[name])]
            tables["near ties"] = [self._near_ties(results, name) for name in with_text]
        return Result(tables, ["tokens/s", "tokens/step"])

    def _without_loops(self, results: dict[str, Rounds]) -> list[Row]:
        """Small models repeat themselves, which makes drafting look better than it is."""
        varied = [i for i, done in enumerate(results["plain"][0]) if not race.loops(done.ids)]
        return race.speed_table(race.only_prompts(results, varied)) if varied else []

    def _prefill_speeds(self, results: dict[str, Rounds]) -> list[Row]:
        tokens = sum(map(len, self.prompts))
        speeds = {
            name: [tokens / sum(each.prefill_s for each in done) for done in rounds]
            for name, rounds in results.items()
            if rounds[0][0].prefill_s
        }
        rows: list[Row] = [{"system": name, "tokens/s": median(speeds[name])} for name in speeds]
        if LLAMA_CPP in speeds:
            for row in rows:
                row[f"x {LLAMA_CPP}"] = ratio(speeds[row["system"]], speeds[LLAMA_CPP])
        return rows

    def _by_category(self, results: dict[str, Rounds]) -> list[Row]:
        rows = []
        for category in dict.fromkeys(self.categories):
            indices = [i for i, each in enumerate(self.categories) if each == category]
            own = race.only_prompts(results, indices)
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
