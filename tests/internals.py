"""The tests' one way below the Decoder: to its runner, its recordings and graphs, and its pacer."""

from dataclasses import replace

import numpy as np
import torch

from nanolook.decoding.checks import Checks
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.runner import Runner
from nanolook.drafters.draft import Predictions
from nanolook.kernels.mask import TreeMask
from nanolook.kernels.tables import table_ops
from nanolook.measuring import scoring
from nanolook.step import Batch, StepPlan, pack


class Stepper:
    """Runs a model against a cache, one call at a time. Sequence b is in slot b."""

    def __init__(self, model=None, max_nodes=8, streaming=None, prefill=None, runner=None):
        self.runner = runner or Runner(model, max_nodes, streaming, prefill)
        self.model = self.runner.model
        self.staged = ()

    @classmethod
    def of(cls, decoder):
        return cls(runner=decoder.runner)

    @classmethod
    def of_draft_model(cls, decoder):
        return cls(runner=decoder.drafter.caches[decoder.runner].runner)

    @torch.inference_mode()
    def start(self, length=20, slots=1, keep=()):
        """As before a new request: the cache is large enough and empty, and edits are noticed."""
        self.runner.reserve(slots, length, keep)
        for slot in range(slots):
            self.cache.clear(slot)
        return self

    @torch.inference_mode()
    def feed(self, *texts, all_logits=False):
        """Appends a text to each sequence. Returns each one's logits [tokens or 1, V]."""
        found = [[] for _ in texts]
        for slot, logits in self.runner.feed(dict(enumerate(texts)), all_logits):
            found[slot].append(logits)
        return [torch.cat(each) for each in found]

    def read(self, text, all_logits=False, spare=10):
        """The logits of one text from its start, with room for `spare` tokens more."""
        return self.start(len(text) + spare).feed(text, all_logits=all_logits)[0]

    @torch.inference_mode()
    def step(self, *trees, trim=0):
        """Stages a tree on each sequence. Returns the logits [B, wanted, V]."""
        self.staged = trees
        return self.runner.run(range(len(trees)), trees, trim).logits.clone()

    @torch.inference_mode()
    def commit(self, *paths):
        self.cache.commit(range(len(paths)), self.staged, paths)

    def watch_steps(self, look):
        """Calls look(cached tokens, tree, logits) for each sequence, after each model call."""
        run = self.runner.run

        def watched(slots, trees, *how):
            out = run(slots, trees, *how)
            for slot, tree, logits in zip(slots, trees, out.logits, strict=True):
                look(self.cache.tokens[slot], tree, logits)
            return out

        self.runner.run = watched

    def watch_prompts(self):
        """Returns a list that gets the number of tokens that each prefill really reads."""
        feed, counts = self.runner.feed, []

        def watched(texts, *args, **how):
            counts.extend(map(len, texts.values()))
            return feed(texts, *args, **how)

        self.runner.feed = watched
        return counts

    @property
    def cache(self):
        return self.runner.cache

    @cache.setter
    def cache(self, cache):
        self.runner.cache = cache

    @property
    def lengths(self):
        return [len(tokens) for tokens in self.cache.tokens]

    @property
    def nbytes(self):
        return sum(stored.nbytes for stored in self.cache.storage.values())

    @property
    def recordings(self):
        return self.runner.executor.recordings

    @property
    def obstacle(self):
        """What keeps it from replaying, if anything."""
        executor = self.runner.executor
        return executor.obstacle or getattr(executor, "loop_obstacle", None)

    @property
    def graphs(self):
        return self.runner.executor.recordings


def block_scores(model, blocks, batch_size, sequential=False):
    runner = Runner(model, prefill=Prefill(sequential=sequential))
    return scoring.block_scores(runner, blocks, batch_size)


def tree_mask(rule, ring, trees, lengths, queries, device="cpu"):
    """The mask of equally large trees after prefixes of these lengths, for some of their nodes."""
    plan = StepPlan(len(trees[0]), wanted=1, skips_logits=True)
    batch = Batch(pack(trees, range(len(trees)), lengths, plan).to(device), plan)
    staged = batch.positions, batch.enter, batch.leave
    mask = TreeMask(rule, ring, batch.lengths, *staged, *staged[:2])
    return replace(mask, query_positions=staged[0][:, queries], query_enter=staged[1][:, queries])


def predictions(tokens):
    """What `observe` is given by a model that is sure of one token after each of these nodes."""
    return Predictions(
        list(tokens), np.array([*tokens.values()])[:, None], np.ones((len(tokens), 1))
    )


def simulate(drafter, answer, cost):
    """`auto` on a known text with no model. Returns the time for a token, and each tree's size."""
    text, seconds, sizes = answer[:20], 0.0, []
    drafter.ops = table_ops(frozenset({"tables"}))
    drafter.start(text)
    while len(text) < len(answer) - 50:
        (tree,) = drafter.propose_batch([drafter], [text], [40])
        after = [answer[len(text) + depth] for depth in tree.depths]
        tokens = tree.walk(after.__getitem__)[1]
        text += tokens
        drafter.observe(text, tree, predictions({node: after[node] for node in tree.wanted}))
        drafter.timed(cost(tree), len(tokens))
        seconds += cost(tree)
        sizes.append(max(len(tree), tree.padded))
    return seconds / (len(text) - 20), sizes


def calibration(drafter):
    return drafter.pacer.calibration


def setup_cost(drafter):
    return drafter.pacer.setup_s


def use_up_credit(drafter):
    """As if drafting had lost time for long enough to pause."""
    drafter.pacer.credit = -1.0


_TRIED = set()


def after_call_trying_once(checks, after_call=Checks.after_call):
    """For tests that make many decoders of one model, whose trials for mixing tokens are alike."""
    executor = checks.executor
    model = executor.model
    kind = repr(model.config), model.dtype, model.ops.fast, checks.makes_trees
    if not executor.may_mix_tokens or kind not in _TRIED:
        after_call(checks)
        _TRIED.update([kind] if executor.may_mix_tokens else [])
        return
    executor.may_mix_tokens = False
    after_call(checks)
    executor.may_mix_tokens = True
