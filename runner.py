"""Runs the model on prompts and on trees, against one cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from nanolook.draft import Tree, pack, pack_chain
from nanolook.errors import require
from nanolook.graphs import Graphs, padded_size
from nanolook.kvcache import KVCache, Streaming
from nanolook.model import Llama
from nanolook.rows import Step, StepPlan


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
