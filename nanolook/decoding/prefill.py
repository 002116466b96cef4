"""How prompts become model calls: their chunks, their passes, and which of them go together.

A sequence's chunks and groups follow from its own tokens alone, so its batch cannot change its
result. A longer neighbour may change them, but only where the tokens end up exact either way.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nanolook.config import ModelConfig, at_least
from nanolook.drafters.draft import Tree
from nanolook.errors import require
from nanolook.kvcache import StepPlan, Streaming
from nanolook.model import Llama

CALL_ROWS = 1024  # that the prompts of one call have between them, at most
PADDING_ROWS = 64  # of those, at most; more would cost more than another call
# A GPU waits for the host's launches unless a call is this large. Logits limit it, if all are made.
_GPU_ROWS = 8192
_GPU_PADDING_ROWS = 1024
_GPU_LOGITS = 1 << 27
CPU_GROUPS = 8  # docs/benchmarks.md has the times and errors behind it


@dataclass(frozen=True)
class Prefill:
    """How a prompt enters the cache. It changes the result on cyclic layouts only."""

    chunk: int = 256  # on a GPU, the default grows where that cannot change the result
    sequential: bool = False  # token by token, which is exact, in place of the passes
    tolerance: float = 0.0  # end the passes once K/V move by less than this share
    groups: int | None = None  # that take turns in a pass; default: CPU_GROUPS, where that pays
    passes: int | None = None  # default: as many as come close to the model's m + b

    def __post_init__(self) -> None:
        require(self.chunk >= 1, f"the prefill chunk is {self.chunk}; use 1 or more")
        require(0 <= self.tolerance < math.inf, f"the tolerance is {self.tolerance}; use 0 or more")
        at_least(1, self, "groups passes")

    def chunk_for(self, model: Llama, streaming: Streaming | None = None) -> int:
        """The most tokens of one sequence in a call."""
        layout = model.config.layout
        if model.device.type == "cpu" or layout.spans or self.chunk != Prefill.chunk:
            return self.chunk
        # A ring holds a chunk beside its window, and should at most double.
        windows = [role.window for role in layout.roles if role.window]
        windows += [streaming.window] if streaming else []
        most = _GPU_ROWS if model.ops.attends_in_triton else CALL_ROWS
        return max(self.chunk, min([most, *windows]))

    def schedule(self, model: Llama, rows: int) -> tuple[int, int]:
        """The groups and the passes for a chunk of so many rows."""
        if not model.config.layout.spans:
            return 1, 1
        groups = self.groups or self._default_groups(model)
        passes = self.passes or _equal_passes(model.config, 1 if self.tolerance else groups)
        if groups > 1 and rows <= groups * passes:  # they would all end up exact: this is less work
            return rows, 1
        return groups, min(passes, rows)

    def _default_groups(self, model: Llama) -> int:
        # Groups multiply the calls from Python, and only a replay hides those.
        if self.tolerance or model.device.type != "cpu":
            return 1
        saves_passes = _equal_passes(model.config, CPU_GROUPS) < sum(model.config.passes)
        return CPU_GROUPS if saves_passes or self.passes else model.config.pass_groups

    def calls(
        self, model: Llama, first: int, texts: Sequence[Sequence[int]], all_logits: bool,
        chunk: int = 0,
    ) -> Iterator[tuple[list[Tree], StepPlan, bool]]:  # fmt: skip
        """For each call: a chain for each of its sequences, its plan, and if that will recur."""
        config = model.config
        one_by_one = config.layout.spans and (self.sequential or config.use_sequential)
        on_cpu = model.device.type == "cpu"
        limit, padding = (CALL_ROWS, PADDING_ROWS) if on_cpu else (_GPU_ROWS, _GPU_PADDING_ROWS)
        if all_logits:  # they take much memory
            limit = max(self.chunk, 0 if on_cpu else min(limit, _GPU_LOGITS // config.vocab_size))
        size = 1 if one_by_one else max(min(chunk, limit), self.chunk)
        if self.tolerance:  # it stops each sequence at its own pass
            limit = 1
        for start in range(0, max(map(len, texts)), size):
            chunks = [text[start : start + size] for text in texts]
            for together in _neighbours([len(each) for each in chunks], limit, padding):
                chains = []
                for b in together:
                    last = int(len(texts[b]) <= start + size)  # only a text's end has logits
                    chains.append(Tree.chain(chunks[b], len(chunks[b]) if all_logits else last))
                rows = max(map(len, chains))
                wanted = max(len(chain.wanted) for chain in chains)
                groups, passes = self.schedule(model, rows)
                plan = StepPlan(
                    rows=rows,
                    wanted=wanted,
                    has_unread=wanted < rows,
                    passes=passes,
                    first=first + together[0],
                    tolerance=self.tolerance,
                    groups=groups,
                )
                yield chains, plan, rows == size


def _equal_passes(config: ModelConfig, groups: int) -> int:
    """A pass after the first is worth about 1 + log2(groups) plain ones."""
    worth = (1 + math.log2(config.pass_groups)) / (1 + math.log2(groups))
    return 1 + math.ceil((sum(config.passes) - 1) * worth)


def _neighbours(lengths: list[int], limit: int, padding: int) -> Iterator[range]:
    """Runs of chunks that share a call of up to `limit` rows, each padded to the longest."""
    start = 0
    while start < len(lengths):
        stop = start + 1
        while stop < len(lengths) and lengths[start] and lengths[stop]:
            joined = lengths[start : stop + 1]
            rows = len(joined) * max(joined)
            if rows > limit or rows - sum(joined) > padding:
                break
            stop += 1
        if lengths[start]:
            yield range(start, stop)
        start = stop
