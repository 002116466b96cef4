"""The one decode loop, which every decode mode and every batch size runs.

A request waits until a slot of the KV cache is free. Its prompt is then read into that slot (the
prefill), apart from any prefix that can be copied from an earlier request. That gives its first
token. From there on, each step does this for all running requests:

1. The drafter proposes a tree of guessed tokens, whose root is the request's latest token.
2. One model call computes the logits of all the trees, and stages their K/V in the cache.
3. Each request walks down its tree for as long as the guesses are the tokens that it samples.
4. The cache keeps the K/V of the nodes that were walked.
5. The drafter sees what the model predicted, so that it can guess better.

In plain decoding, a tree is only its root. The decoder has one drafter, which gives each request a
*guesser* to hold that request's own drafting state.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nanolook.decoding.generation import NOT_FINITE, Completion, Event, Sampling, StepRecord, Token
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.prefixes import Prefixes
from nanolook.decoding.prompts import Prompt, ending_ids, prompt_ids, sampling_for_each
from nanolook.decoding.request import Request, token_choosers
from nanolook.decoding.runner import Runner
from nanolook.decoding.scheduler import Scheduler
from nanolook.drafters.draft import Drafter, Prediction, Predictions, PromptPredictions
from nanolook.errors import UserError, first_line, notice_once, require
from nanolook.kvcache import Streaming
from nanolook.model import Llama
from nanolook.text.tokenizer import Tokenizer
from nanolook.tree import Tree

_NOTHING = np.empty((0, 0))
_ONE_RUN = "a Decoder does one run at a time; use add() and step(), or make a Decoder for each"


class Decoder:
    def __init__(
        self,
        model: Llama,
        tokenizer: Tokenizer | None = None,
        drafter: Drafter | None = None,
        batch_size: int = 1,
        streaming: Streaming | None = None,
        prefill: Prefill | None = None,
        approximate: int = 0,
    ) -> None:
        """Up to `batch_size` requests run at once. `prefill` says how prompts are cut into chunks.

        A nonzero `approximate` limits a step's passes over a span of layers, and changes the text.
        """
        require(batch_size >= 1, f"the batch size is {batch_size}; use 1 or more")
        if tokenizer:
            tokenizer.require_fits(model.config.vocab_size)
        self.model = model
        self.tokenizer = tokenizer
        self.drafter = drafter or Drafter()
        self.batch_size = batch_size
        self.scheduler = Scheduler(batch_size)
        self.runner = Runner(
            model, self.drafter.max_rows, streaming, prefill, approximate, self.drafter.state_layers
        )
        self.prefixes = Prefixes(self.runner)
        self.drafter.cyclic = self.runner.cyclic and not approximate
        self.on_step: Callable[[StepRecord], object] | None = None  # for each request in a step
        self.decode_s = 0.0  # spent in all decode steps so far
        self.setup_s = 0.0  # the part of that which went to recording replays and CUDA graphs
        self._indices = itertools.count()
        self._events: list[Event] = []  # that `step` has yet to return
        self._current_run: dict[int, int] = {}  # from an unfinished request to its prompt's number
        self._stepping = threading.Lock()  # refuses a step from inside another, or beside one

    # Requests that come and go.

    def add(self, prompt: Prompt, sampling: Sampling | None = None) -> int:
        """Queues a request, and returns the index that its tokens and its completion will have."""
        index = next(self._indices)
        self._submit([index], [self.encode(prompt)], [sampling or Sampling()], self._events)
        return index

    def step(self) -> list[Event]:
        """Advances every request that has a slot. Returns the new tokens and completions."""
        self._advance()
        return _take_all(self._events)

    def cancel(self, index: int) -> None:
        """Frees a request's slot. Nothing more is returned for it, not even a completion."""
        if request := self.scheduler.remove(index):
            request.events = []  # a step that is under way may still write there
        self._events[:] = [event for event in self._events if event.index != index]

    @property
    def busy(self) -> bool:
        return bool(len(self.scheduler) or self._events)

    @torch.inference_mode()
    def reserve(self, length: int) -> None:
        """Allocates the cache now, for a full batch of texts of up to `length` tokens."""
        _, under_way = self.scheduler.cache_needed()
        self._reserve(self.batch_size, max(length, under_way))
        for stored in self.runner.cache.storage.values():
            stored.mul_(1)  # or else the first requests would wait for its pages

    def forget_prefixes(self) -> None:
        """Later prompts reuse nothing of the requests that have started so far."""
        self.prefixes.forget()

    # Prompts from start to end.

    def stream(self, prompt: Prompt, sampling: Sampling | None = None) -> Iterator[Token]:
        return (event for event in self.run([prompt], sampling) if isinstance(event, Token))

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling | Sequence[Sampling] | None = None
    ) -> list[Completion]:
        """One completion for each prompt, in the prompts' order."""
        done = [event for event in self.run(prompts, sampling) if isinstance(event, Completion)]
        return sorted(done, key=lambda completion: completion.index)

    def run(
        self, prompts: Sequence[Prompt], sampling: Sampling | Sequence[Sampling] | None = None
    ) -> Iterator[Event]:
        """Yields tokens and completions as they come, with their prompt's number as the index.

        If a prompt fails, its error is raised once the others have finished. Starting a run
        cancels what is left of the previous one, which raises an error if it is read again.
        """
        require(not isinstance(prompts, str), "give a list of prompts, or call stream() for one")
        require(not self._stepping.locked(), _ONE_RUN)
        encoded = [self.encode(prompt) for prompt in prompts]
        events: list[Event] = []
        indices = [-1 - next(self._indices) for _ in encoded]  # apart from those that `add` returns
        self._submit(indices, encoded, sampling_for_each(encoded, sampling), events)
        for index in self._current_run:  # a stream that nobody reads would hold its slot for ever
            self.cancel(index)
        unfinished = self._current_run = {index: number for number, index in enumerate(indices)}
        error = None
        try:
            while unfinished:
                require(self._current_run is unfinished, _ONE_RUN)  # another thread may take over
                if not events:
                    self._advance()
                for event in _take_all(events):
                    number = unfinished[event.index]
                    if isinstance(event, Completion):
                        del unfinished[event.index]
                        error = error or event.error
                    yield replace(event, index=number)
                    was_replaced = self._current_run is not unfinished
                    require(not (was_replaced and unfinished), _ONE_RUN)
        finally:
            for index in unfinished:
                self.cancel(index)
        if error:
            raise error

    # Admission.

    @property
    def eos(self) -> tuple[int, ...]:
        return ending_ids(self.model.config, self.tokenizer)

    def encode(self, prompt: Prompt) -> list[int]:
        ids = prompt_ids(prompt, self.model.config, self.tokenizer)
        require(
            self.runner.streaming or len(ids) < self.runner.context,
            f"the prompt has {len(ids)} tokens, which leaves no room in the model's context of "
            f"{self.runner.context}; shorten it or set --window",
        )
        return ids

    def _submit(
        self,
        indices: list[int],
        prompts: list[list[int]],
        samplings: list[Sampling],
        events: list[Event],
    ) -> None:
        """Queues all of these requests, or none. Their output will go to `events`."""
        context = None if self.runner.streaming else self.runner.context
        eos = self.eos
        requests = []
        for index, prompt, sampling in zip(indices, prompts, samplings, strict=True):
            sampling = replace(sampling, eos=eos) if sampling.eos is None else sampling
            requests.append(Request(index, prompt, sampling, self.tokenizer, context, events))
        self.runner.require_fits(*self.scheduler.cache_needed(requests))
        for request in requests:
            if request.sampling.max_new_tokens:
                self.scheduler.add(request)
            else:
                events.append(Completion(request.index, finish="length"))

    # The loop.

    @torch.inference_mode()
    def _advance(self) -> None:
        require(not self._stepping.locked(), _ONE_RUN)
        with self._stepping:
            try:
                was_decoding = bool(self.scheduler.running)
                if self.scheduler.can_admit:
                    self._admit()
                # A first token is returned at once, unless that would hold up other requests.
                if was_decoding and (batch := self.scheduler.unfinished()):
                    self._isolate(self._decode, batch)
            except BaseException as interruption:  # after Ctrl-C, a text and its K/V may disagree
                for request in self.scheduler.unfinished():
                    request.fail(interruption)
                raise
            finally:
                self._retire()

    def _admit(self) -> None:
        """Starts the requests that get a slot. Those that can copy from another start after it."""
        slots = self.runner.slots_for(*self.scheduler.cache_needed())
        unread = {each.slot: each for each in self.scheduler.admit(slots, self.prefixes.best_slot)}
        if self.drafter.needs_whole_prompt:  # so none would gain by waiting
            self._isolate(self._prefill, list(unread.values()))
            return
        while unread:
            first = self.prefixes.to_read_first({slot: unread[slot].text for slot in unread})
            self._isolate(self._prefill, [unread.pop(slot) for slot in first])

    def _reserve(self, slots: int, length: int) -> None:
        in_use = [each.slot for each in self.scheduler.unfinished() if each.result.ids]
        slots = self.runner.slots_for(slots, length)
        self.runner.reserve(slots, length, keep=in_use, idle=self.prefixes.usable())

    def _isolate(self, work: Callable[[list[Request]], None], requests: list[Request]) -> None:
        """If the work fails on a batch, each request tries it alone, and ends if it fails again."""
        lengths = [len(request.text) for request in requests]
        try:
            work(requests)
        except Exception as error:
            for request, length in zip(requests, lengths, strict=True):
                # Until a token is emitted, the work has changed nothing that a retry depends on.
                if len(requests) > 1 and len(request.text) == length and not request.finished:
                    self._isolate(work, [request])
                else:
                    request.fail(error)
            if not any(request.result.error for request in requests):
                notice_once(f"note: a batch failed ({first_line(error)}), and ran one by one")

    def _prefill(self, requests: list[Request]) -> None:
        """Reads the prompts into their slots, and emits each one's first token."""
        self._reserve(*self.scheduler.cache_needed())
        started = time.perf_counter()
        if self.drafter.needs_whole_prompt:
            self.prefixes.forget()
        cached = self.prefixes.start({request.slot: request.text for request in requests})
        for request in requests:
            request.start()
            request.result.cached_tokens = cached[request.slot]
        counts = [len(each.text) - each.result.cached_tokens for each in requests]
        self._read_and_emit(requests)
        per_token_s = (time.perf_counter() - started) / sum(counts)
        for request, count in zip(requests, counts, strict=True):
            request.result.prefill_s = per_token_s * count
            if not request.result.error:
                self.prefixes.remember(request.slot)

    def _read_and_emit(self, requests: list[Request]) -> None:
        """Reads what the cache lacks of each text, emits one token, and starts a guesser there."""
        cache = self.runner.cache
        texts = {each.slot: each.text[cache.length(each.slot) :] for each in requests}
        last_logits, predicted = self._read_prompts(texts)
        logits = torch.stack([last_logits[request.slot] for request in requests])  # [B, 1, V]
        paths = self._accept(requests, [Tree(request.text[-1]) for request in requests], logits)
        for request, path in zip(requests, paths, strict=True):
            if not path:
                request.fail(request.result.error or UserError(NOT_FINITE))
                continue
            with request.failing_alone():
                request.cached = cache.tokens[request.slot]
                predicted[request.slot].states = self.runner.states.of_text(request.slot)
                request.guesser = self.drafter.guesser()
                request.guesser.on_generation(self, request)
                request.guesser.start(request.text)
                request.guesser.observe_prompt(request.text, predicted[request.slot])

    def _read_prompts(
        self, texts: dict[int, list[int]]
    ) -> tuple[dict[int, Tensor], dict[int, PromptPredictions]]:
        """By slot: the last token's logits [1, V], and any predictions that the drafter wants."""
        top_k = self.drafter.prompt_top_k
        last_logits = {}
        predicted = {slot: PromptPredictions() for slot in texts}
        for slot, logits in self.runner.feed(texts, all_logits=bool(top_k)):
            last_logits[slot] = logits[-1:].clone()  # a view would keep all the call's logits
            if top_k:
                tokens, probs = self.model.ops.top_k(logits, top_k)
                predicted[slot] += map(Prediction, tokens.tolist(), probs.tolist())
        return last_logits, predicted

    def _decode(self, requests: list[Request]) -> None:
        """One step: the five things at the top of this file."""
        started = time.perf_counter()
        setup_before = self.runner.executor.setup_s
        slots = [request.slot for request in requests]
        for request in requests:  # a slot gets a new list if other code, such as scoring, takes it
            require(self.runner.cache.tokens[request.slot] is request.cached, _ONE_RUN)
        lengths = [len(request.text) for request in requests]
        trees = self.drafter.propose_batch(
            [request.guesser for request in requests],
            [request.text for request in requests],
            [request.max_depth for request in requests],
        )
        logits, passes = self.runner.run(slots, trees, self.drafter.trim)
        predictions = self._predictions(trees, logits)
        paths = self._accept(requests, trees, logits)
        self.runner.commit(slots, trees, paths)
        for request, tree, predicted, path in zip(requests, trees, predictions, paths, strict=True):
            if path:
                predicted.path = path
                with request.failing_alone():
                    request.guesser.observe(request.text, tree, predicted)
            elif not request.finished:
                # A wrong guess that overflows spoils its whole tree, even from behind the mask.
                # So only the current token, run alone, can tell whether the text itself does.
                self.runner.cache.discard_staged(request.slot)
                self._isolate(self._read_and_emit, [request])

        seconds = time.perf_counter() - started
        setup_s = self.runner.executor.setup_s - setup_before
        self._record_time(seconds, setup_s, emitted=sum(map(len, paths)))
        done = zip(requests, trees, paths, lengths, strict=True)
        for request, tree, path, length in sorted(done, key=lambda each: each[0].arrival):
            request.result.steps += 1
            request.result.passes += passes
            request.result.decode_s += seconds
            if self.on_step:
                with request.failing_alone():
                    self.on_step(self._step_record(request, tree, path, length))

    def _step_record(
        self, request: Request, tree: Tree, path: list[int], length: int
    ) -> StepRecord:
        return StepRecord(
            index=self._current_run.get(request.index, request.index),
            number=request.result.steps,
            tree=tree,
            path=path,
            emitted=request.text[length:],
            details=request.guesser.details if path else None,
            sequence=request.text,
            length=length,
        )

    def _predictions(self, trees: list[Tree], logits: Tensor) -> list[Predictions]:
        """The likeliest tokens after each node and its hidden states, if the drafter wants them."""
        if self.drafter.top_k:
            tokens, probs = self.model.ops.top_k_on_host(logits, self.drafter.top_k)
            found = [Predictions(tree.wanted, tokens[b], probs[b]) for b, tree in enumerate(trees)]
        else:
            found = [Predictions([], _NOTHING, _NOTHING) for _ in trees]
        for b, tree in enumerate(trees):
            found[b].states = self.runner.states.of_tree(b, tree)
        return found

    def _accept(
        self, requests: list[Request], trees: list[Tree], logits: Tensor
    ) -> list[list[int]]:
        """Each request emits its tokens. Returns each one's path of accepted nodes."""
        each = logits.float().unbind()  # [wanted, V] for each request
        # Sampling node by node would sync a GPU at each node, so it samples all of them at once.
        all_at_once = logits.is_cuda or self.runner.static
        token_after = token_choosers(requests, trees, each, all_at_once)
        paths: list[list[int]] = [[] for _ in requests]
        for b, request in enumerate(requests):
            with request.failing_alone():
                paths[b] = request.accept(trees[b], each[b], token_after[b])
        return paths

    def _record_time(self, seconds: float, setup_s: float, emitted: int) -> None:
        """A drafter sizes its trees by what steps cost, so setup time is reported separately."""
        self.decode_s += seconds
        self.setup_s += setup_s
        if setup_s:
            self.drafter.on_setup(setup_s)
        self.drafter.timed(max(seconds - setup_s, 0.0), emitted)

    def _retire(self) -> None:
        """A finished request only gives up its slot. The others' K/V stay where they are."""
        cache = self.runner.cache
        for request in list(self.scheduler.running.values()):
            if request.finished:
                self.scheduler.remove(request.index)
                request.events.append(request.result)
            has_slot = request.slot < cache.shape.slots  # not if the cache itself has failed
            if has_slot and isinstance(request.result.error, Exception):
                cache.clear(request.slot)  # the failure may have left NaN there
            elif has_slot and request.result.error:  # after Ctrl-C, a chat keeps its K/V
                cache.discard_staged(request.slot)


def _take_all(events: list[Event]) -> list[Event]:
    taken = events.copy()
    events.clear()
    return taken
