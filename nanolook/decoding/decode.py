"""The one decode loop:

propose trees -> stage them -> walk the accepted path -> commit it -> tell the drafter
"""

import copy
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from nanolook.decoding.approximate import warm_start
from nanolook.decoding.generation import Sampler, Sampling, likeliest
from nanolook.drafters.draft import Drafter, Prediction, Tree, pack, pack_chain
from nanolook.errors import UserError, require
from nanolook.kernels.graphs import Graphs, padded_size
from nanolook.kvcache import KVCache, Streaming
from nanolook.model import Llama
from nanolook.rows import Step, StepPlan
from nanolook.text.tokenizer import TextStream, Tokenizer

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Token:
    index: int  # of its prompt
    id: int
    text: str  # what became certain with it: "" in the middle of a character
    guessed: bool  # it was an accepted guess


@dataclass
class Completion:
    index: int
    ids: list[int] = field(default_factory=list)  # the new tokens, a final EOS included
    text: str = ""
    steps: int = 0  # model calls after the prefill
    passes: int = 0  # over cyclic spans, in those calls
    prefill_s: float = 0.0
    decode_s: float = 0.0  # of the steps that it took part in
    finish: str | None = None  # eos, stop, length or context


class Generation:
    """One sequence under way."""

    def __init__(
        self, decoder: "Decoder", index: int, prompt: list[int], settings: Sampling, repeat: int
    ) -> None:
        self.text, self.result = list(prompt), Completion(index)
        self.sampler = Sampler(settings, self.text, repeat)
        self.drafter = copy.copy(decoder.drafter)
        self.stream = decoder.tokenizer and TextStream(decoder.tokenizer, prompt, settings.stop)
        self.eos = decoder.model.config.eos_token_id if settings.eos is None else settings.eos
        self.end = decoder.last_length(prompt, settings)
        self.end_reason = (
            "length" if self.end == len(prompt) + settings.max_new_tokens else "context"
        )
        self.result.finish = None if settings.max_new_tokens else "length"

    def emit(self, token: int, guessed: bool) -> Token:
        self.text.append(token)
        self.result.ids.append(token)
        at_end = self.end_reason if len(self.text) == self.end else None
        finish, piece = "eos" if token in self.eos else at_end, ""
        if self.stream:
            piece = self.stream.push(None if finish == "eos" else token, last=bool(finish))
            finish = "stop" if self.stream.stopped else finish
        self.result.text += piece
        self.result.finish = finish
        return Token(self.result.index, token, piece, guessed)


@dataclass(frozen=True)
class Prefill:
    """How a prompt enters the cache. It changes the result on cyclic layouts only."""

    chunk: int = 256
    sequential: bool = False  # token by token, which is exact, in place of the m + b passes
    tolerance: float = 0.0  # end the passes once K/V move by less than this share

    def __post_init__(self) -> None:
        require(self.chunk >= 1, f"the prefill chunk is {self.chunk}; use 1 or more")
        require(0 <= self.tolerance < math.inf, f"the tolerance is {self.tolerance}; use 0 or more")


class Runner:
    def __init__(
        self,
        model: Llama,
        max_rows: int = 1,
        streaming: Streaming | None = None,
        prefill: Prefill | None = None,
    ) -> None:
        self.model, self.streaming, self.settings = model, streaming, prefill or Prefill()
        self.cyclic, self.static = bool(model.config.layout.spans), "graphs" in model.ops.fast
        self.max_rows = padded_size(max_rows) if self.static else max_rows
        self.cache = KVCache(model.config, 0, 0, 1, model.dtype, model.device, streaming)
        if streaming:
            sink, window, context = streaming.sink, streaming.window, self.context
            require(sink >= 0 and window >= 1, "use a sink of 0 or more and a window of 1 or more")
            require(
                sink + window < context,
                f"sink + window is {sink + window}; keep it below the model's context of {context}",
            )

    @property
    def context(self) -> int:
        return self.model.config.max_position_embeddings

    def reserve(self, batch: int, length: int, prompt: int, keep: bool = False) -> None:
        """Makes sure of a cache for `batch` sequences of `length`, with prompts up to `prompt`."""
        old, model = self.cache, self.model
        room = max(self.max_rows, min(self.settings.chunk, 1 << (prompt - 1).bit_length()))
        if keep:  # the room may never grow under a kept sequence: that would reshape the rings
            room = max(room, self.settings.chunk)
        if batch <= len(old.lengths) and length <= old.length and room <= old.room:
            return
        keep = keep and room == old.room
        if not keep:
            del old  # free it first
            self.cache = KVCache(model.config, 0, 0, 1, model.dtype, model.device)
        length = math.ceil(length / 64) * 64
        place = model.dtype, model.device
        self.cache = KVCache(
            model.config, batch, length, room, *place, self.streaming, self.max_rows
        )
        self.graphs = Graphs()
        if keep:
            self.cache.copy(0, old, 0)

    def call(self, packed: Tensor, plan: StepPlan) -> Tensor:
        packed = packed.to(self.model.device, non_blocking=True)
        return self.model.step(Step(self.cache, self.model.ops, packed, plan))

    def feed(self, sequence: int, tokens: Sequence[int], all_logits: bool) -> Iterator[Tensor]:
        """Commits tokens a chunk at a time, and yields logits [rows, V]: all, or the last row's.

        A sequence goes alone, so that its batch can have no effect on its chunks or its passes.
        """
        config, settings = self.model.config, self.settings
        one_by_one = self.cyclic and (settings.sequential or config.use_sequential)
        size = 1 if one_by_one else settings.chunk
        for start in range(0, len(tokens), size):
            chunk = tokens[start : start + size]
            wanted = len(chunk) if all_logits else int(start + size >= len(tokens))
            passes = min(sum(config.passes), len(chunk))  # T passes make T tokens exact
            plan = StepPlan(
                len(chunk), wanted, wanted < len(chunk), passes, sequence, settings.tolerance
            )
            logits = self.call(pack_chain(chunk, self.cache.lengths[sequence], wanted), plan)
            self.cache.commit([range(len(chunk))], sequence)
            if wanted:
                yield logits[0]

    def prefill(self, sequence: int, tokens: Sequence[int]) -> Tensor:
        """The logits [1, V] after the last token."""
        (logits,) = self.feed(sequence, tokens, all_logits=False)
        return logits

    def step(self, trees: Sequence[Tree], trim: int = 0, max_passes: int = 0) -> tuple[Tensor, int]:
        """Stages a tree on each of the first sequences. Returns logits [B, wanted, V], and the
        number of passes that cyclic spans took. `max_passes` belongs to approximate.py.
        """
        rows, wanted = max(map(len, trees)), max(len(tree.wanted) for tree in trees)
        require(rows <= self.max_rows, f"a tree has {rows} rows; raise the drafter's max_rows")
        if self.static:
            rows, wanted = padded_size(rows), padded_size(wanted)
        has_unread = any(len(tree.wanted) < len(tree) for tree in trees)
        passes = max(tree.passes for tree in trees) if self.cyclic else 1
        passes, warm = min(passes, max_passes or passes), bool(max_passes)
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
        self.model, self.tokenizer, self.drafter = model, tokenizer, drafter or Drafter()
        self.batch_size, self.keep_cache = batch_size, keep_cache
        self.runner = Runner(model, self.drafter.max_rows, streaming, prefill)
        self.approximate, self.drafter.cyclic = approximate, self.runner.cyclic and not approximate
        self.last_text: list[int] = []
        self.decode_s = 0.0  # in all steps so far
        self.on_step: Callable[[Tree], None] | None = None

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
        self.reserve(encoded, settings)
        waiting, repeats = deque(enumerate(encoded)), Counter[tuple[int, ...]]()
        active: list[Generation] = []  # active[b] owns sequence b of the cache
        while waiting or active:
            if waiting and len(active) < self.batch_size:
                index, prompt = waiting.popleft()
                active.append(Generation(self, index, prompt, settings, repeats[tuple(prompt)]))
                repeats[tuple(prompt)] += 1
                if not active[-1].result.finish:
                    yield self.prefill(active[-1], len(active) - 1)
            else:
                yield from self.step(active)
            for b in reversed(range(len(active))):
                if active[b].result.finish:
                    yield active[b].result
                    last = active.pop()
                    if b < len(active):  # close the gap, so that no step computes an empty place
                        active[b] = last
                        self.runner.cache.copy(b, self.runner.cache, len(active))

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
        batch, length = min(self.batch_size, len(prompts)), self.last_length(longest, settings)
        self.runner.reserve(batch, length, len(longest), self.keep_cache)

    def last_length(self, prompt: list[int], settings: Sampling) -> int:
        length = len(prompt) + settings.max_new_tokens
        return length if self.runner.streaming else min(length, self.runner.context)

    def prefill(self, generation: Generation, sequence: int) -> Token:
        started, text, shared = time.perf_counter(), generation.text, 0
        if self.keep_cache:  # the last token always runs again, for its logits
            most = min(len(self.last_text), len(text) - 1)
            shared = next((i for i in range(most) if text[i] != self.last_text[i]), most)
        kept = self.runner.cache.rewind(sequence, shared)
        self.last_text = text
        top_k, predicted = self.drafter.prompt_top_k, list[Prediction]()
        for logits in self.runner.feed(sequence, text[kept:], all_logits=bool(top_k)):
            if top_k:
                predicted += map(Prediction, *(each.tolist() for each in likeliest(logits, top_k)))
        token = generation.emit(int(generation.sampler.choose(logits[-1:], [[]])), guessed=False)
        generation.drafter.start(text)
        generation.drafter.observe_prompt(text, predicted)
        generation.result.prefill_s = time.perf_counter() - started
        return token

    def step(self, active: list[Generation]) -> list[Token]:
        started = time.perf_counter()
        trees = self.drafter.propose_batch(
            [each.drafter for each in active],
            [each.text for each in active],
            [each.end - len(each.text) - 1 for each in active],  # deeper rows could emit nothing
        )
        if self.approximate:
            warm_start(self.runner.cache, self.model.ops, trees, [each.text for each in active])
        logits, passes = self.runner.step(trees, self.drafter.trim, self.approximate)
        choices, predictions = self.read(logits, active, trees)

        emitted, paths = [], []
        for generation, tree, choose in zip(active, trees, choices, strict=True):
            rows, tokens = walk(tree, choose)
            for count, token in enumerate(tokens, 1):
                emitted.append(generation.emit(token, guessed=count < len(tokens)))
                if generation.result.finish:
                    break
            paths.append(rows[:count])  # nothing past a stop is kept
        self.runner.cache.commit(paths)
        for generation, tree, predicted in zip(active, trees, predictions, strict=True):
            generation.drafter.observe(generation.text, tree, predicted)

        seconds = time.perf_counter() - started
        self.drafter.timed(seconds, len(emitted))
        self.decode_s += seconds
        for generation, tree in zip(active, trees, strict=True):
            generation.result.steps += 1
            generation.result.passes += passes
            generation.result.decode_s += seconds
            if self.on_step:
                self.on_step(tree)
        return emitted

    def read(
        self, logits: Tensor, active: list[Generation], trees: list[Tree]
    ) -> tuple[list[Callable[[int], int]], list[dict[int, Prediction]]]:
        """For each sequence: its next token after any candidate row, and what was predicted."""
        best = likeliest(logits, self.drafter.top_k) if self.drafter.top_k else ()
        top = [tensor.to("cpu", non_blocking=True) for tensor in best]

        def choose(b: int, rows: list[int]) -> Tensor:
            places = [trees[b].wanted.index(row) for row in rows]
            chosen = logits[b, places[0] : places[-1] + 1]
            if len(chosen) > len(places):
                chosen = logits[b, torch.tensor(places).to(logits.device, non_blocking=True)]
            return active[b].sampler.choose(chosen, [trees[b].path(row) for row in rows])

        choices: list[Callable[[int], int]]
        if logits.is_cuda or self.runner.static:  # every candidate now, for the step's one sync
            every = [choose(b, list(tree.candidates)) for b, tree in enumerate(trees)]
            tokens = iter(torch.cat(every).tolist())
            choices = [{row: next(tokens) for row in tree.candidates}.__getitem__ for tree in trees]
        else:  # only the rows that the walk reaches
            choices = [partial(lambda b, row: int(choose(b, [row])), b) for b in range(len(trees))]
        predictions: list[dict[int, Prediction]] = [{} for _ in trees]
        for b, (ids, shares) in enumerate(zip(*(tensor.tolist() for tensor in top), strict=True)):
            predictions[b] = dict(zip(trees[b].wanted, map(Prediction, ids, shares), strict=False))
        return choices, predictions


def walk(tree: Tree, choose: Callable[[int], int]) -> tuple[list[int], list[int]]:
    """Follows candidates while they are the model's own choice. Returns the rows reached, and the
    token chosen after each. No choice looks at the guesses, which is why the output is exact.
    """
    rows, tokens = [0], [choose(0)]
    while tokens[-1] in tree.candidates[rows[-1]]:
        rows.append(tree.candidates[rows[-1]][tokens[-1]])
        tokens.append(choose(rows[-1]))
    return rows, tokens
