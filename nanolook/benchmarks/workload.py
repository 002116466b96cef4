"""A checkpoint and its prompts, and the tables that compare systems on them."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

from nanolook.benchmarks import llama_cpp, race
from nanolook.benchmarks.model_calls import prefiller
from nanolook.benchmarks.race import Peer, Rounds
from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.timing import ratio
from nanolook.cli import drafting, options
from nanolook.cli.inputs import read_prompts, template_for
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefixes import common_length
from nanolook.decoding.tuning import weight_dtype
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.drafters.tables_file import load_tables
from nanolook.errors import notice, require

Drafters = dict[str, Callable[[], Drafter]]
WITH_NGRAMS = ", N-grams"  # ends the name of a llama.cpp that speculates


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
        rivals = _rivals(results)
        tables = {title: race.speed_table(results, rivals)}
        if self.args.batch_size == 1:  # in a larger batch, a prompt has no time of its own
            # Small models repeat themselves, which makes drafting look better than it is.
            varied = [i for i, done in enumerate(results["plain"][0]) if not race.loops(done.ids)]
            if varied:
                without_loops = race.subset(results, varied)
                tables["without looping outputs"] = race.speed_table(without_loops, rivals)
            tables["prefill"] = self._prefill_speeds(results)
            tables["tokens/s by group"] = self._by_category(results)
        if not self.args.temperature:
            alike = [name for name in results if name.removesuffix(WITH_NGRAMS) not in rivals]
            tables["near ties"] = [self._near_ties(results, name) for name in alike]
        return Result(tables, ["tokens/s", "tokens/step"])

    def _prefill_speeds(self, results: dict[str, Rounds]) -> list[Row]:
        tokens = sum(map(len, self.prompts))
        speeds = {
            name: [tokens / sum(each.prefill_s for each in done) for done in rounds]
            for name, rounds in results.items()
        }
        rows: list[Row] = [{"system": name, "tokens/s": median(speeds[name])} for name in speeds]
        if theirs := speeds.get(llama_cpp.NAME):
            for row in rows:
                row[f"x {llama_cpp.NAME}"] = ratio(speeds[row["system"]], theirs)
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
            at = common_length(plain.ids, other.ids)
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


def _rivals(results: dict[str, Rounds]) -> dict[str, str]:
    """For each llama.cpp, the faster of its two ways."""
    return {
        name: max(name, name + WITH_NGRAMS, key=lambda way: median(race.speeds(results[way])))
        for name in results
        if name + WITH_NGRAMS in results
    }
