"""The one decode loop:

propose trees -> stage them -> walk the accepted path -> commit it -> tell the drafter
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanolook.decoding.approximate import warm_start
from nanolook.decoding.generation import Completion, Generation, Sampling, Token
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import cache_dtype
from nanolook.drafters.draft import Drafter, Prediction, Predictions, Tree
from nanolook.errors import UserError, require
from nanolook.hardware import free_memory
from nanolook.kernels.runtime.graphs import Graphs, padded_size
from nanolook.kernels.runtime.jit import cdiv, power_of_two
from nanolook.kernels.runtime.replay import Replays
from nanolook.kvcache import KVCache, Step, StepPlan, Streaming, bytes_per_slot, pack
from nanolook.model import Llama
from nanolook.text.tokenizer import Tokenizer

CACHE_GRAIN = 64  # tokens; a cache's length is rounded up, so that similar prompts reuse it
_FIRST_LENGTH = 4096  # tokens at least, of a cache that grows under graphs
_SPARE_SHARE = 0.2  # of the free memory, which such a cache may take before it is needed
Prompt = str | Sequence[int]


class Runner:
    """Runs the model on prompts and on trees, against one cache."""

    def __init__(
        self,
        model: Llama,
        max_rows: int = 1,
        streaming: Streaming | None = None,
        prefill: Prefill | None = None,
    ) -> None:
        self.model = model
        self.streaming = streaming
        self.settings = prefill or Prefill()
        self.cyclic = bool(model.config.layout.spans)
        self.static = "graphs" in model.ops.fast
        self.max_rows = padded_size(max_rows) if self.static else max_rows
        self.cache = KVCache.empty(model.config)
        self.graphs = Graphs()
        self.replays = Replays(model)
        self.spare_share = _SPARE_SHARE
        self.reservations = 0  # the cache belongs to whoever made the last one
        if streaming:
            sink, window = streaming.sink, streaming.window
            require(sink >= 0 and window >= 1, "use a sink of 0 or more and a window of 1 or more")
            require(
                sink + window < self.context,
                f"sink + window is {sink + window}; "
                f"keep it below the model's context of {self.context}",
            )

    @property
    def context(self) -> int:
        return self.model.config.context

    @property
    def setup_s(self) -> float:
        """Spent so far on the first step of each shape: its recording, or its capture."""
        return self.replays.recording_s + self.graphs.capture_s

    def reserve(self, batch: int, length: int, prompt: int, keep: bool = False) -> None:
        """Makes sure of a cache for `batch` sequences of `length`, with prompts up to `prompt`."""
        self.reservations += 1
        room = self.settings.chunk_for(self.model, self.streaming)
        # New room would reshape the rings under a kept sequence, and would cost the graphs.
        if not (keep or self.static):
            room = min(room, power_of_two(prompt))
        room = max(room, self.max_rows)
        cache = self.cache
        small = batch > len(cache.lengths) or length > cache.length or room > cache.room
        if small or cache.dtype != cache_dtype(self.model):
            grows = keep or 0 < cache.length < length  # and so is likely to grow again
            self._replace_cache(batch, length, room, keep and small and room == cache.room, grows)
        if self.static and self.model.device.type == "cuda":
            self.graphs.follow(self.model)
        if "replay" in self.model.ops.fast:
            self.replays.follow()

    def _replace_cache(self, batch: int, length: int, room: int, keep: bool, grows: bool) -> None:
        model = self.model
        self.graphs.clear()
        if not keep:  # free the old one first
            self.cache = KVCache.empty(model.config)
        old = self.cache
        if self.static and grows:
            length = self._with_headroom(batch, length)
        length = cdiv(length, CACHE_GRAIN) * CACHE_GRAIN
        self.cache = KVCache(
            model.config, batch, length, room, cache_dtype(model), model.device, self.streaming,
            spare=self.max_rows,
        )  # fmt: skip
        if keep:
            self.cache.copy(0, old, 0)

    def _with_headroom(self, batch: int, length: int) -> int:
        """Graphs end with their cache, so it grows in few leaps, where memory is to spare."""
        model = self.model
        wanted = max(4 * length, _FIRST_LENGTH) if model.ops.attends_in_triton else 2 * length
        per_token = len(model.config.layout.producers) * bytes_per_slot(model.config, model.dtype)
        affordable = int(self.spare_share * free_memory(model.device)) // (batch * per_token)
        return max(length, min(wanted, affordable, wanted if self.streaming else self.context))

    def call(self, packed: Tensor, plan: StepPlan, recurs: bool = True) -> Tensor:
        """The recording of a shape that `recurs` is kept."""
        packed = packed.to(self.model.device, non_blocking=True)
        step = Step(self.cache, self.model.ops, packed, plan)
        if "replay" not in self.model.ops.fast or plan.tolerance:  # that one decides as it goes
            return self.model.step(step)
        plan = replace(plan, first=0) if plan.first else plan
        shape = len(packed), plan, self.cache.streaming, *(r.pinned for r in self.cache.storage)
        return self.replays.run(partial(self.model.step, step), step.tensors(), shape, recurs)

    def feed(self, sequence: int, tokens: Sequence[int], all_logits: bool) -> Iterator[Tensor]:
        """Commits tokens a chunk at a time, and yields logits [rows, V]: all, or the last row's."""
        return (logits for _, logits in self.feed_batch(sequence, [tokens], all_logits))

    def feed_batch(
        self, first: int, texts: Sequence[Sequence[int]], all_logits: bool
    ) -> Iterator[tuple[int, Tensor]]:
        """`feed` for sequences `first` and on, which hold equally many tokens so far."""
        lengths = self.cache.lengths
        chunk = min(self.settings.chunk_for(self.model, self.streaming), self.cache.room)
        calls = self.settings.calls(self.model, first, texts, all_logits, chunk)
        for chains, plan, recurs in calls:
            packed = pack(chains, lengths[plan.first :][: len(chains)], plan.rows, plan.wanted)
            if self.static and self.cyclic and recurs and not plan.tolerance:  # many small launches
                plan = replace(plan, static=True)
                logits = self.graphs.run(self.call, packed, plan, self.model.device).clone()
            else:
                logits = self.call(packed, plan, recurs)
            self.cache.commit([range(len(chain)) for chain in chains], plan.first)
            for b, chain in enumerate(chains):
                if chain.wanted:
                    yield plan.first + b, logits[b, : len(chain.wanted)]

    def prefill(self, sequence: int, tokens: Sequence[int]) -> Tensor:
        """The logits [1, V] after the last token."""
        (logits,) = self.feed(sequence, tokens, all_logits=False)
        return logits

    def step(self, trees: Sequence[Tree], trim: int = 0, max_passes: int = 0) -> tuple[Tensor, int]:
        """Stages a tree on each of the first sequences. Returns logits [B, wanted, V], and the
        number of passes that cyclic spans took. `max_passes` belongs to approximate.py.
        """
        rows = max(max(len(tree), tree.padded) for tree in trees)
        wanted = max(max(len(tree.wanted), tree.padded) for tree in trees)
        if rows > self.max_rows:
            raise UserError(f"a tree has {rows} rows; raise the drafter's max_rows")
        if self.static:
            rows, wanted = padded_size(rows), padded_size(wanted)
        has_unread = any(len(tree.wanted) < len(tree) for tree in trees)
        passes = max(tree.passes for tree in trees) if self.cyclic else 1
        passes = min(passes, max_passes or passes)
        warm = bool(max_passes)
        plan = StepPlan(rows, wanted, has_unread, passes, trim=trim, static=self.static, warm=warm)
        packed = pack(trees, self.cache.lengths[: len(trees)], rows, wanted)
        if self.static:
            return self.graphs.run(self.call, packed, plan, self.model.device), passes
        return self.call(packed, plan), passes


class Decoder:
    def __init__(
        self,
        model: Llama,
        tokenizer: Tokenizer | None = None,
        drafter: Drafter | None = None,
        batch_size: int = 1,
        streaming: Streaming | None = None,
        prefill: Prefill | None = None,
        keep_cache: bool = False,
        approximate: int = 0,
    ) -> None:
        """With `keep_cache`, a prompt reuses the K/V of as much of the last text as it repeats.
        `approximate` limits a step's passes over a cyclic span, and so CHANGES the output.
        """
        require(approximate >= 0, f"approximate is {approximate}; use 1 or more passes")
        require(
            not approximate or model.config.layout.spans,
            "approximate decoding is for cyclic layouts; this one is exact in one pass, so drop it",
        )
        require(batch_size >= 1, f"the batch size is {batch_size}; use 1 or more")
        require(batch_size == 1 or not keep_cache, "a kept cache needs a batch size of 1")
        if tokenizer:
            tokenizer.require_fits(model.config.vocab_size)
        self.model = model
        self.tokenizer = tokenizer
        self.drafter = drafter or Drafter()
        self.batch_size = batch_size
        self.keep_cache = keep_cache
        self.runner = Runner(model, self.drafter.max_rows, streaming, prefill)
        self.approximate = approximate
        self.drafter.cyclic = self.runner.cyclic and not approximate
        self.last_text: list[int] = []
        self.decode_s = 0.0  # in all steps so far
        self.capture_s = 0.0  # of that, in capturing graphs
        self.on_step: Callable[[Tree], None] | None = None
        self._busy = False

    @property
    def eos(self) -> tuple[int, ...]:
        return ending_ids(self.model, self.tokenizer)

    def stream(self, prompt: Prompt, settings: Sampling | None = None) -> Iterator[Token]:
        """Yields one prompt's tokens as they come."""
        return (event for event in self.run([prompt], settings) if isinstance(event, Token))

    def generate(
        self, prompts: Sequence[Prompt], settings: Sampling | None = None
    ) -> list[Completion]:
        """One completion a prompt, in the prompts' order."""
        done = [event for event in self.run(prompts, settings) if isinstance(event, Completion)]
        return sorted(done, key=lambda completion: completion.index)

    @torch.inference_mode()
    def run(
        self, prompts: Sequence[Prompt], settings: Sampling | None = None
    ) -> Iterator[Token | Completion]:
        """Yields every token, and each completion when it ends. A freed place is filled at once."""
        settings = settings or Sampling()
        require(not isinstance(prompts, str), "give a list of prompts, or call stream() for one")
        require(self.tokenizer or not settings.stop, "stop strings need a tokenizer")
        encoded = [self.encode(prompt) for prompt in prompts]
        if not encoded:
            return
        with self._turn(None):
            self.reserve(encoded, settings)
            reservation = self.runner.reservations
        waiting = deque(enumerate(encoded))
        repeats = Counter[tuple[int, ...]]()
        active: list[Generation] = []  # active[b] owns sequence b of the cache
        while waiting or active:
            tokens = []
            with self._turn(reservation):
                new = list[Generation]()
                while waiting and len(active) + len(new) < self.batch_size:
                    index, prompt = waiting.popleft()
                    new.append(Generation(self, index, prompt, settings, repeats[tuple(prompt)]))
                    repeats[tuple(prompt)] += 1
                new.sort(key=lambda each: -len(each.text))  # neighbours then need little padding
                if not new:
                    tokens = self.step(active)
                elif settings.max_new_tokens:
                    tokens = self._prefill_batch(new, len(active))
                active += new
                completions = self._retire(active)
            yield from tokens
            yield from completions

    @contextmanager
    def _turn(self, reservation: int | None) -> Iterator[None]:
        """All use of the cache is inside a turn, and nothing is yielded there. A new run may
        take over between turns, as when a stream is dropped; the old one then cannot go on.
        """
        if self._busy or reservation not in (None, self.runner.reservations):
            raise UserError(
                "a Decoder does one run at a time, and another has its cache; make a Decoder for "
                "each (they can share the model), or give run() the prompts together"
            )
        self._busy = True
        try:
            yield
        except Exception:  # it may have left NaN there, which no mask hides from the next run
            self.runner.cache = KVCache.empty(self.model.config)
            raise
        finally:
            self._busy = False

    def _retire(self, active: list[Generation]) -> list[Completion]:
        completions = []
        for b in reversed(range(len(active))):
            if active[b].result.finish:
                completions.append(active[b].result)
                last = active.pop()
                if b < len(active):  # close the gap, so that no step computes an empty place
                    active[b] = last
                    self.runner.cache.copy(b, self.runner.cache, len(active))
        return completions

    def encode(self, prompt: Prompt) -> list[int]:
        config = self.model.config
        if isinstance(prompt, str) and prompt:
            if self.tokenizer is None:
                raise UserError("the checkpoint has no tokenizer; give the prompt as token ids")
            prompt = self.tokenizer.encode(prompt)
        ids = [int(token) for token in prompt]
        if not ids:
            bos = config.bos_token_id
            bos = self.tokenizer.bos_id if bos is None and self.tokenizer else bos
            if bos is None:
                raise UserError("the prompt is empty and the model has no BOS; give a prompt")
            ids = [bos]
        if self.tokenizer:
            self.tokenizer.require_embedded(max(ids), config.vocab_size)
        for token in (min(ids), max(ids)):
            in_range = 0 <= token < config.vocab_size
            require(in_range, f"token id {token} is out of range; use 0 to {config.vocab_size - 1}")
        require(
            self.runner.streaming or len(ids) < self.runner.context,
            f"the prompt has {len(ids)} tokens, which leaves no room in the model's context of "
            f"{self.runner.context}; shorten it or set --window",
        )
        return ids

    def reserve(self, prompts: Sequence[list[int]], settings: Sampling) -> None:
        longest = max(prompts, key=len)
        batch = min(self.batch_size, len(prompts))
        length = self.last_length(longest, settings)
        self.runner.reserve(batch, length, len(longest), self.keep_cache)

    def last_length(self, prompt: list[int], settings: Sampling) -> int:
        length = len(prompt) + settings.max_new_tokens
        return length if self.runner.streaming else min(length, self.runner.context)

    def prefill(self, generation: Generation, sequence: int) -> Token:
        started = time.perf_counter()
        text = generation.text
        shared = 0
        if self.keep_cache:  # the last token always runs again, for its logits
            most = min(len(self.last_text), len(text) - 1)
            shared = next((i for i in range(most) if text[i] != self.last_text[i]), most)
        kept = self.runner.cache.rewind(sequence, shared)
        self.last_text = text
        fed = self.runner.feed(sequence, text[kept:], all_logits=bool(self.drafter.prompt_top_k))
        return self._start({sequence: generation}, ((sequence, each) for each in fed), started)[0]

    def _prefill_batch(self, generations: list[Generation], first: int) -> list[Token]:
        sequences = dict(enumerate(generations, first))
        singly = [getattr(method, "__func__", None) for method in (self.prefill, self.runner.feed)]
        if len(sequences) == 1 or singly != [Decoder.prefill, Runner.feed]:  # a user's own must run
            return [self.prefill(each, sequence) for sequence, each in sequences.items()]
        started = time.perf_counter()
        for sequence in sequences:
            self.runner.cache.rewind(sequence, 0)
        texts = [each.text for each in generations]
        fed = self.runner.feed_batch(first, texts, bool(self.drafter.prompt_top_k))
        return self._start(sequences, fed, started)

    def _start(
        self, sequences: dict[int, Generation], fed: Iterable[tuple[int, Tensor]], started: float
    ) -> list[Token]:
        """From the prompts' logits: each one's first token, and a guesser that is ready."""
        predicted = {sequence: list[Prediction]() for sequence in sequences}
        last = {}
        for sequence, logits in fed:
            last[sequence] = logits[-1:].clone()  # a view would keep all the call's logits
            if top_k := self.drafter.prompt_top_k:
                likeliest, shares = self.model.ops.likeliest(logits, top_k)
                predicted[sequence] += map(Prediction, likeliest.tolist(), shares.tolist())
        tokens = []
        for sequence, each in sorted(sequences.items(), key=lambda pair: pair[1].result.index):
            tokens.append(each.emit(int(each.sampler.choose(last[sequence], [[]])), guessed=False))
            if each.sampler.settings.logprobs is not None:
                tokens[-1] = each.scored(tokens[-1], last[sequence][0])
            each.guesser.on_generation(self, each)
            each.guesser.start(each.text)
            each.guesser.observe_prompt(each.text, predicted[sequence])
        seconds = time.perf_counter() - started
        all_tokens = sum(len(each.text) for each in sequences.values())
        for each in sequences.values():
            each.result.prefill_s = seconds * len(each.text) / all_tokens
        return tokens

    def step(self, active: list[Generation]) -> list[Token]:
        started = time.perf_counter()
        setup_s = self.runner.setup_s
        trees = self.drafter.propose_batch(
            [each.guesser for each in active],
            [each.text for each in active],
            [each.end - len(each.text) - 1 for each in active],  # deeper rows could emit nothing
        )
        if self.approximate:
            warm_start(self.runner.cache, self.model.ops, trees, [each.text for each in active])
        logits, passes = self.runner.step(trees, self.drafter.trim, self.approximate)
        choices, predictions = self.read(logits, active, trees)

        emitted, paths = [], []
        for b, (generation, tree, choose) in enumerate(zip(active, trees, choices, strict=True)):
            rows, tokens = walk(tree, choose)
            for count, token in enumerate(tokens, 1):
                emitted.append(generation.emit(token, guessed=count < len(tokens)))
                if generation.sampler.settings.logprobs is not None:
                    place = tree.wanted.index(rows[count - 1])
                    emitted[-1] = generation.scored(emitted[-1], logits[b, place])
                if generation.result.finish:
                    break
            paths.append(rows[:count])  # nothing past a stop is kept
        self.runner.cache.commit(paths)
        for generation, tree, predicted in zip(active, trees, predictions, strict=True):
            generation.guesser.observe(generation.text, tree, predicted)

        seconds = time.perf_counter() - started
        once = self.runner.setup_s - setup_s  # it says nothing of what this shape will cost
        if once:
            self.drafter.on_setup(once)
        self.drafter.timed(max(seconds - once, 0.0), len(emitted))
        self.decode_s += seconds
        self.capture_s += once if self.runner.static else 0.0
        for generation, tree in zip(active, trees, strict=True):
            generation.result.steps += 1
            generation.result.passes += passes
            generation.result.decode_s += seconds
            if self.on_step:
                self.on_step(tree)
        return emitted

    def read(
        self, logits: Tensor, active: list[Generation], trees: list[Tree]
    ) -> tuple[list[Callable[[int], int]], Sequence[Mapping[int, Prediction]]]:
        """For each sequence: its next token after any candidate row, and what was predicted."""
        predictions: list[Any] = [{} for _ in trees]
        top_k = self.drafter.top_k  # they are on their way to the host while tokens are drawn
        likeliest = self.model.ops.send_likeliest(logits, top_k) if top_k else None
        drawn = _draw_all(logits, active, trees) if logits.is_cuda or self.runner.static else None
        if likeliest:
            predictions = list(map(Predictions.of, [tree.wanted for tree in trees], *likeliest))
        if drawn:
            return drawn, predictions
        known = predictions
        greedy_batch = len(active) > 1 and active[0].sampler.takes_likeliest
        if greedy_batch and not top_k and "c" in self.model.ops.fast:  # one call, on all threads
            best_two = self.model.ops.send_likeliest(logits, 2)
            known = list(map(Predictions.of, [tree.wanted for tree in trees], *best_two))
        sequences = enumerate(zip(active, trees, known, strict=True))
        return [partial(_draw, logits, b, *sequence) for b, sequence in sequences], predictions


def ending_ids(model: Llama, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """A checkpoint may declare its EOS in the tokenizer alone."""
    return model.config.ending_at(tokenizer.eos_id if tokenizer else None).eos_token_id


def _draw(
    logits: Tensor, b: int, generation: Generation, tree: Tree, predicted: object, row: int
) -> int:
    """Only where the walk goes. A greedy choice is at hand, if it is a clear one."""
    if generation.sampler.takes_likeliest and isinstance(predicted, Predictions):
        tokens, (first, *others) = predicted[row]
        if others and first > others[0]:
            return tokens[0]
    return generation.draw_one(tree, logits[b], row)


def _draw_all(
    logits: Tensor, active: list[Generation], trees: list[Tree]
) -> list[Callable[[int], int]]:
    """After every candidate at once, so that a step waits for the device once."""
    if all(each.sampler.takes_likeliest for each in active):  # one call then serves the batch
        flat = logits.flatten(0, 1)
        best = active[0].sampler.choose(flat, [[]] * len(flat)).view(logits.shape[:2]).tolist()
        pairs = zip(trees, best, strict=True)
        return [dict(zip(tree.wanted, own, strict=False)).__getitem__ for tree, own in pairs]
    sequences = zip(active, trees, logits, strict=True)
    drawn = [each.draw(tree, own, list(tree.candidates)) for each, tree, own in sequences]
    tokens = iter(torch.cat(drawn).tolist())
    tables = [{row: next(tokens) for row in tree.candidates} for tree in trees]
    return [table.__getitem__ for table in tables]


def walk(tree: Tree, choose: Callable[[int], int]) -> tuple[list[int], list[int]]:
    """Follows candidates while they are the model's own choice. Returns the rows reached, and the
    token chosen after each. No choice looks at the guesses, which is why the output is exact.
    """
    rows = [0]
    tokens = [choose(0)]
    while tokens[-1] in tree.candidates[rows[-1]]:
        rows.append(tree.candidates[rows[-1]][tokens[-1]])
        tokens.append(choose(rows[-1]))
    return rows, tokens
