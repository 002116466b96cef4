"""How prompts become model calls: their chunks, their passes, and which of them go together.

A sequence's chunks and groups depend only on its own tokens, so its batch cannot change its result.
A longer prompt in the same call may change them, but only where the tokens are exact either way.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nanolook.config import ModelConfig, at_least
from nanolook.errors import require
from nanolook.kvcache import Streaming
from nanolook.model import Llama
from nanolook.step import StepPlan
from nanolook.tree import Tree

CALL_TOKENS = 1024  # at most, over all the prompts of one call
PADDING_TOKENS = 64  # of those, at most; more would cost more than another call
# A GPU waits for the host's launches unless a call is this large.
_GPU_CALL_TOKENS = 8192
_GPU_PADDING_TOKENS = 1024
_GPU_LOGITS = 1 << 27  # in one call, at most
CPU_GROUPS = 8  # docs/benchmarks.md has the times and errors behind it


class PrefillCall(NamedTuple):
    slots: list[int]
    chains: list[Tree]  # a chunk of each slot's prompt
    plan: StepPlan
    is_full: bool  # its chunks have the full size, so its shape is likely to come again


@dataclass(frozen=True)
class Prefill:
    """How a prompt enters the cache. It changes the result only on cyclic layouts."""

    chunk: int = 256  # on a GPU, the default grows where that cannot change the result
    sequential: bool = False  # token by token, which is exact, in place of the passes
    tolerance: float = 0.0  # end the passes once K/V move by less than this fraction
    groups: int | None = None  # that take turns in a pass; default: CPU_GROUPS, where that pays
    passes: int | None = None  # default: as many as are worth the model's own

    def __post_init__(self) -> None:
        require(self.chunk >= 1, f"the prefill chunk is {self.chunk}; use 1 or more")
        require(0 <= self.tolerance < math.inf, f"the tolerance is {self.tolerance}; use 0 or more")
        at_least(1, self, "groups passes")

    def chunk_for(self, model: Llama, streaming: Streaming | None = None) -> int:
        """The most tokens of one sequence in a call."""
        layout = model.config.layout
        if model.device.type == "cpu" or layout.spans or self.chunk != Prefill.chunk:
            return self.chunk
        # A ring buffer holds a chunk beside the tokens that are seen, and should at most double.
        reaches = [role.window for role in layout.roles if role.window]
        reaches += [streaming.window] if streaming else []
        most = _GPU_CALL_TOKENS if model.ops.attends_in_triton else CALL_TOKENS
        return max(self.chunk, min([most, *reaches]))

    def schedule(self, model: Llama, tokens: int) -> tuple[int, int]:
        """The groups and the passes for a chunk of so many tokens."""
        if not model.config.layout.spans:
            return 1, 1
        groups = self.groups or self._default_groups(model)
        passes = self.passes or _equal_passes(model.config, 1 if self.tolerance else groups)
        if groups > 1 and tokens <= groups * passes:  # all would end up exact; this is less work
            return tokens, 1
        return groups, min(passes, tokens)

    def _default_groups(self, model: Llama) -> int:
        # Groups multiply the kernel calls, and only the CPU's replay makes those cheap.
        if self.tolerance or model.device.type != "cpu":
            return 1
        saves_passes = _equal_passes(model.config, CPU_GROUPS) < sum(model.config.passes)
        return CPU_GROUPS if saves_passes or self.passes else model.config.pass_groups

    def calls(
        self, model: Llama, texts: Mapping[int, Sequence[int]], all_logits: bool, chunk: int
    ) -> Iterator[PrefillCall]:
        """The calls that read each slot's text, in chunks of at most `chunk` tokens."""
        config = model.config
        limit, padding = self._call_limits(model, all_logits)
        size = max(min(chunk, limit), self.chunk)
        if config.layout.spans and (self.sequential or config.use_sequential):
            size = 1
        if self.tolerance:  # each sequence stops at its own pass, so each has a call to itself
            limit = 1
        for start in range(0, max(map(len, texts.values())), size):
            chains = {}
            for slot, text in texts.items():
                if tokens := text[start : start + size]:
                    is_last = len(text) <= start + size
                    chains[slot] = Tree.chain(tokens, len(tokens) if all_logits else int(is_last))
            for slots in _batches({slot: len(chains[slot]) for slot in chains}, limit, padding):
                together = [chains[slot] for slot in slots]
                plan = self._plan(model, together)
                yield PrefillCall(slots, together, plan, is_full=plan.nodes == size)

    def _call_limits(self, model: Llama, all_logits: bool) -> tuple[int, int]:
        """The most tokens in a call, and the most padding. All their logits take much memory."""
        if model.device.type == "cpu":
            return self.chunk if all_logits else CALL_TOKENS, PADDING_TOKENS
        limit = _GPU_CALL_TOKENS
        if all_logits:
            limit = max(self.chunk, min(limit, _GPU_LOGITS // model.config.vocab_size))
        return limit, _GPU_PADDING_TOKENS

    def _plan(self, model: Llama, chains: list[Tree]) -> StepPlan:
        nodes = max(map(len, chains))
        wanted = max(len(chain.wanted) for chain in chains)
        groups, passes = self.schedule(model, nodes)
        return StepPlan(nodes, wanted, wanted < nodes, passes, groups, self.tolerance)


def _equal_passes(config: ModelConfig, groups: int) -> int:
    """A pass after the first is worth about 1 + log2(groups) passes in one group."""
    worth = (1 + math.log2(config.pass_groups)) / (1 + math.log2(groups))
    return 1 + math.ceil((sum(config.passes) - 1) * worth)


def _batches(lengths: dict[int, int], limit: int, padding: int) -> Iterator[list[int]]:
    """The slots whose chunks share each call. Taking the longest first needs the least padding."""
    batch: list[int] = []
    for slot in sorted(lengths, key=lengths.__getitem__, reverse=True):
        joined = [lengths[each] for each in (*batch, slot)]
        padded = len(joined) * max(joined)
        if batch and (padded > limit or padded - sum(joined) > padding):
            yield sorted(batch)
            batch = []
        batch.append(slot)
    yield sorted(batch)
