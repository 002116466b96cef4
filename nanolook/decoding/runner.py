"""Runs the model against one cache, on prompts and on trees."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nanolook.decoding.approximate import warm_start
from nanolook.decoding.checks import Checks
from nanolook.decoding.convergence import Convergence
from nanolook.decoding.padding import Padding
from nanolook.decoding.prefill import Prefill, PrefillCall, token_by_token
from nanolook.decoding.states import HiddenStates
from nanolook.decoding.tuning import cache_dtype, repack
from nanolook.errors import require
from nanolook.hardware import free_memory, require_memory
from nanolook.kernels.kv import consecutive_runs
from nanolook.kernels.runtime.executor import Call, Executor
from nanolook.kernels.runtime.graphs import Graphs, padded_size
from nanolook.kernels.runtime.jit import cdiv, power_of_two
from nanolook.kernels.runtime.replay import Replays
from nanolook.kvcache import CacheShape, KVCache, Streaming, bytes_per_cell
from nanolook.model import Llama
from nanolook.rows import Layer
from nanolook.step import Step, StepPlan, pack
from nanolook.tree import Tree

LENGTH_MULTIPLE = 64  # a cache's length is rounded up to this, so that similar prompts reuse it
_MIN_FIXED_END = 128  # cells that a recording of PyTorch's attention reads, at least
_MIN_GROWN_LENGTH = 4096  # of a cache that grows under CUDA graphs
_HEADROOM_FRACTION = 0.2  # of the free memory, which such a cache may take before it is needed
_MEMORY_HINT = "lower --batch-size or --max-new-tokens, or set --window"


class Output(NamedTuple):
    logits: Tensor  # [B, wanted, V]; the next call may overwrite them
    passes: int  # over each cyclic span


def _executor_class(model: Llama) -> type[Executor]:
    if "graphs" in model.ops.fast and model.device.type == "cuda":
        return Graphs
    return Replays if "replay" in model.ops.fast else Executor


class Runner:
    def __init__(
        self,
        model: Llama,
        max_nodes: int = 1,
        streaming: Streaming | None = None,
        prefill: Prefill | None = None,
        approximate: int = 0,
        state_layers: Sequence[Layer] = (),
    ) -> None:
        """`approximate` limits a step's passes over a cyclic span, and so changes the output."""
        self.model = model
        self.streaming = streaming
        self.prefill = prefill or Prefill()
        self.approximate = approximate
        self.cyclic = bool(model.config.layout.spans)
        self.static = "graphs" in model.ops.fast  # steps are padded to a few fixed shapes
        self.max_nodes = padded_size(max_nodes) if self.static else max_nodes
        self.max_staged = max(self.max_nodes, self.prefill.chunk_for(model, streaming))
        self.cache = KVCache(self.cache_shape(slots=0, length=0))
        self.states = HiddenStates(model, state_layers)
        self.padding = Padding(model.config)
        self._pick_executor()
        require(approximate >= 0, f"approximate is {approximate}; use 1 or more passes")
        require(
            self.cyclic or not approximate,
            "approximate decoding is for cyclic layouts; this one is exact in one pass, so drop it",
        )
        if streaming:
            is_valid = streaming.sink >= 0 and streaming.window >= 1
            require(is_valid, "use a sink of 0 or more and a window of 1 or more")
            seen = streaming.sink + streaming.window
            require(
                seen < self.context,
                f"sink + window is {seen}; keep it below the model's context of {self.context}",
            )

    def _pick_executor(self) -> None:
        self.executor = _executor_class(self.model)(self.model)
        self.checks = Checks(self.executor, makes_trees=self.max_nodes > 1)

    @property
    def context(self) -> int:
        return self.model.config.context

    def cache_shape(self, slots: int, length: int) -> CacheShape:
        return CacheShape(
            self.model.config,
            cache_dtype(self.model),
            slots,
            max_length=cdiv(length, LENGTH_MULTIPLE) * LENGTH_MULTIPLE,
            max_nodes=self.max_nodes,
            max_staged=self.max_staged,
            streaming=self.streaming,
        )

    def require_fits(self, slots: int, length: int) -> None:
        """Refuses a cache that the device cannot hold, before any of it is allocated."""
        if not self._holds(slots, length):
            nbytes = self.cache_shape(slots, length).nbytes
            require_memory(nbytes, self.model.device, "the KV cache", _MEMORY_HINT)

    def _holds(self, slots: int, length: int) -> bool:
        return slots <= self.cache.shape.slots and length <= self.cache.shape.max_length

    def slots_for(self, slots: int, length: int) -> int:
        """A cache that grows longer keeps its spare slots, and their prefixes, if that is cheap."""
        most = max(slots, self.cache.shape.slots)
        if self._holds(slots, length):
            return most
        spare_memory = _HEADROOM_FRACTION * free_memory(self.model.device)
        return most if self.cache_shape(most, length).nbytes <= spare_memory else slots

    def reserve(
        self, slots: int, length: int, keep: Collection[int] = (), idle: Collection[int] = ()
    ) -> None:
        """Call this before new sequences start. It makes sure of `slots` slots of that `length`.

        If the cache must be replaced, the slots in `keep` keep their contents. The `idle` ones do
        so too, as far as there is room for them.
        """
        repack(self.model)
        self._follow_model()
        if type(self.executor) is not _executor_class(self.model):  # it has been tuned again
            self._pick_executor()
        if not self._holds(slots, length) or self.cache.shape.dtype != cache_dtype(self.model):
            self._replace_cache(slots, length, {*keep, *self._with_room(slots, length, idle)})
        self.checks.start_request()

    def _with_room(self, slots: int, length: int, idle: Collection[int]) -> list[int]:
        """The slots that a new cache can take over, for which both caches must fit in memory."""
        old = self.cache.shape
        new = self.cache_shape(slots, length)
        if new.dtype != old.dtype or old.nbytes + new.nbytes > free_memory(self.model.device) / 2:
            return []
        return [slot for slot in idle if self.cache.length(slot) <= new.max_length]

    def _replace_cache(self, slots: int, length: int, keep: Collection[int]) -> None:
        held = self.cache.shape
        if self.static and length > held.max_length and (keep or held.max_length):
            length = self._with_headroom(slots, length)
        self.executor.cache_replaced()
        kept = [slot for slot in keep if slot < min(slots, held.slots)]
        length = max([length, *map(self.cache.length, kept)])
        if not kept:  # this frees the old memory first
            self.cache = KVCache(self.cache_shape(slots=0, length=0))
        self.require_fits(slots, length)
        cache = KVCache(self.cache_shape(slots, length), self.model.device)
        cache.copy_from(self.cache, kept)
        self.cache = cache

    def _follow_model(self) -> None:
        """Its user may have assigned a reference implementation, or another config."""
        self.model.ops.refresh()
        held = self.cache.shape  # from which a step takes RoPE's angles and the windows
        if held.config is not self.model.config:
            self._replace_cache(held.slots, held.max_length, keep=range(held.slots))

    def _with_headroom(self, slots: int, length: int) -> int:
        """CUDA graphs are lost with their cache, so one that is likely to grow does so in leaps."""
        model = self.model
        wanted = max(4 * length, _MIN_GROWN_LENGTH) if model.ops.attends_in_triton else 2 * length
        if not self.streaming:
            wanted = min(wanted, self.context)
        per_cell = bytes_per_cell(model.config, cache_dtype(model))
        per_token = len(model.config.layout.producers) * per_cell
        affordable = int(_HEADROOM_FRACTION * free_memory(model.device)) // (slots * per_token)
        return max(length, min(wanted, affordable))

    def copy_prefix(self, source: int, slot: int, length: int) -> None:
        """Starts a slot with the K/V and the hidden states of another's first tokens."""
        self.cache.copy_prefix(source, slot, length)
        self.states.committed[slot] = self.states.committed[source][:length]

    def feed(
        self, texts: Mapping[int, Sequence[int]], all_logits: bool = False
    ) -> Iterator[tuple[int, Tensor]]:
        """Appends each slot's text to the cache, a chunk at a time.

        Yields a slot and logits [tokens, V]: after its last token, or after all those of a chunk.
        """
        self._follow_model()
        chunk = min(self.prefill.chunk_for(self.model, self.streaming), self.max_staged)
        for call in self.prefill.calls(self.model, texts, all_logits, chunk, self.cache.room):
            yield from self._feed_call(call)

    def _feed_call(self, call: PrefillCall) -> Iterator[tuple[int, Tensor]]:
        # Of a prompt's calls, only the many small launches of a cyclic span repay a graph.
        keep_recording = call.is_full and (self.cyclic or not self.static)
        run = partial(self._call, call.slots, call.chains, call.plan, keep_recording)
        failed: set[int] = set()
        if call.plan.converges:
            convergence = Convergence(self.cache, call)
            with self.executor.looping(convergence.again):
                logits = run().clone()
            if not self.prefill.passes:  # or else the user has set a limit
                failed = convergence.failed
        else:
            logits = run().clone()
        chains = dict(zip(call.slots, call.chains, strict=True))
        for b, (slot, chain) in enumerate(chains.items()):
            if slot in failed:
                self.cache.discard_staged(slot)
                continue
            self.states.commit(b, slot, self.cache.length(slot), range(len(chain)))
            self.cache.commit([slot], [chain], [range(len(chain))])
            if chain.wanted:
                yield slot, logits[b, : len(chain.wanted)]
        # Where passes do not converge, token by token is exact, and faster than more of them.
        for one_token in token_by_token({slot: chains[slot] for slot in sorted(failed)}):
            yield from self._feed_call(one_token)

    def read(self, text: Sequence[int], all_logits: bool = False) -> Iterator[Tensor]:
        """`feed` for one whole text in the first slot, on a runner that no decoder is using."""
        self.cache.clear(0)
        return (logits for _, logits in self.feed({0: text}, all_logits))

    def run(self, slots: Sequence[int], trees: Sequence[Tree], trim: int = 0) -> Output:
        """Stages a tree in each slot. It is for the caller to commit the accepted paths."""
        self._follow_model()
        nodes, wanted = self._sizes(trees)
        passes = max(tree.passes for tree in trees) if self.cyclic else 1
        if self.approximate:
            passes = min(passes, self.approximate)
            warm_start(self.cache, self.model.ops, slots, trees)
        plan = StepPlan(
            nodes,
            wanted,
            skips_logits=any(len(tree.wanted) < len(tree.computed) for tree in trees),
            # All the room that is left, so that the number of kept nodes makes no new shape.
            kept_room=self.max_nodes - nodes if any(tree.kept for tree in trees) else 0,
            passes=passes,
            warm_start=bool(self.approximate),
            trim=trim,
        )
        return Output(self._call(slots, trees, plan, keep_recording=True), passes)

    def _sizes(self, trees: Sequence[Tree]) -> tuple[int, int]:
        """How many nodes are computed for each tree, and how many get logits, after padding."""
        kept = max(tree.kept for tree in trees)
        nodes = max(max(len(tree.computed), tree.padded) for tree in trees)
        wanted = max(max(len(tree.wanted), tree.padded) for tree in trees)
        room = self.max_nodes - kept
        require(nodes <= room, f"a tree has {nodes + kept} nodes; raise the drafter's max_rows")
        if self.static:
            nodes = min(padded_size(nodes), room)
            return nodes, min(padded_size(wanted), nodes)
        executor = self.executor
        # A hook should get the same rows whether or not steps are replayed.
        if isinstance(executor, Replays) and not (executor.obstacle or executor.watch.hooks):
            may_pad_to = min(max(tree.may_pad_to for tree in trees), room)
            spare = self.padding.spare_nodes(len(trees), nodes, may_pad_to)
            return nodes + spare, wanted + spare
        return nodes, wanted

    def commit(
        self, slots: Sequence[int], trees: Sequence[Tree], paths: Sequence[Sequence[int]]
    ) -> None:
        """Keeps the K/V and the hidden states of a path through each tree that `run` has staged."""
        for b, (slot, tree, path) in enumerate(zip(slots, trees, paths, strict=True)):
            self.states.commit(b, slot, self.cache.length(slot), list(map(tree.row, path)))
        self.cache.commit(slots, trees, paths)

    def _call(
        self, slots: Sequence[int], trees: Sequence[Tree], plan: StepPlan, keep_recording: bool
    ) -> Tensor:
        if self.static and keep_recording:
            # The graph of a loop is checked by its logits, so it needs some.
            plan = replace(plan, static=True, wanted=max(plan.wanted, int(plan.converges)))
        if self.states.layers:
            plan = replace(plan, state_layers=self.states.layers)
            self.states.make_room(len(slots), plan.nodes, self.executor)
        lengths = [self.cache.length(slot) for slot in slots]
        packed = pack(trees, slots, lengths, plan)
        # PyTorch's attention copies nothing if it is told where the batch's K/V lie. A recording
        # of it can rely on that only where it holds again: for a batch that fills the cache.
        used = max(lengths) + plan.staged
        end: int | None = used
        runs = consecutive_runs(slots)
        pinned = [ring.pinned for ring in self.cache.storage]
        shape: tuple[object, ...] = len(slots), plan, *pinned
        if plan.static or self.executor.needs_fixed_sizes:
            end = None if plan.static else power_of_two(max(used, _MIN_FIXED_END))
            runs = runs if list(slots) == list(range(self.cache.shape.slots)) else []
            shape += end, len(runs)
        prepare = partial(self._prepare, plan, end, runs)
        with torch.no_grad(), self.model.evaluating():
            logits = self.executor.run(prepare, packed, shape, keep_recording)
            self.checks.after_call()
        return logits

    def _prepare(self, plan: StepPlan, end: int | None, runs: list[slice], packed: Tensor) -> Call:
        model = self.model
        repeat = self.executor.repeat
        states = self.states.staged if plan.state_layers else ()
        step = Step.of(self.cache, model.ops, plan, packed, model.dtype, end, runs, repeat, states)
        return Call(partial(model, step.batch.tokens, rows=step), step)
