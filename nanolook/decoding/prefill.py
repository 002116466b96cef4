"""How prompts become model calls: their chunks, their passes, and which of them go together.

A sequence's chunks, groups and passes depend only on its own tokens, so its batch cannot change its
result. A longer prompt in the same call may change them, but only where it is exact either way.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nanolook.config import ModelConfig, at_least
from nanolook.decoding.tuning import cache_dtype, matmul_unit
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
# docs/layouts.md has the times and errors behind these.
CPU_GROUPS = 8
TOLERANCE = 0.005
USUAL_PASSES = 4
MAX_PASSES = 16  # K/V that need more converge so slowly that a small change proves little
ROUNDING = 8  # times the activations' eps; rounding alone moves K/V by about half of this
INT8_EPS = 1 / 64  # an int8 cache's step, beside a number that is half of its head's largest


class PrefillCall(NamedTuple):
    slots: list[int]
    chains: list[Tree]  # a chunk of each slot's prompt
    plan: StepPlan
    is_full: bool  # its chunks have the full size, so its shape is likely to come again
    # For a plan that `converges`:
    max_passes: int = 0
    tolerances: Sequence[float] = ()  # for each chunk


@dataclass(frozen=True)
class Prefill:
    """How a prompt enters the cache. It changes the result only on cyclic layouts."""

    chunk: int = 256  # on a GPU, the default grows where that cannot change the result
    sequential: bool = False  # token by token, which is exact, in place of the passes
    tolerance: float | None = None  # passes end once no token's K or V moves by more than this
    groups: int | None = None  # that take turns in a pass; default: CPU_GROUPS, or 1 on a GPU
    passes: int | None = None  # a fixed count, or beside a tolerance, the most

    def __post_init__(self) -> None:
        require(self.chunk >= 1, f"the prefill chunk is {self.chunk}; use 1 or more")
        tolerance = self.tolerance or 0
        require(0 <= tolerance < math.inf, f"the tolerance is {tolerance}; use 0 or more")
        at_least(1, self, "groups passes")

    def makes_passes(self, config: ModelConfig) -> bool:
        return bool(config.layout.spans) and not (self.sequential or config.use_sequential)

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

    def calls(
        self,
        model: Llama,
        texts: Mapping[int, Sequence[int]],
        all_logits: bool,
        chunk: int,
        room: Callable[[int], int],
    ) -> Iterator[PrefillCall]:
        """The calls that read each slot's text, in chunks of at most `chunk` tokens.

        `room` gives the cells that a slot has left, which a chunk's padding must fit in too.
        """
        config = model.config
        limit, padding = self._call_limits(model, all_logits)
        size = max(min(chunk, limit), self.chunk)
        if config.layout.spans and not self.makes_passes(config):
            size = 1
        for start in range(0, max(map(len, texts.values())), size):
            chains = {}
            for slot, text in texts.items():
                if tokens := text[start : start + size]:
                    is_last = len(text) <= start + size
                    chains[slot] = Tree.chain(tokens, len(tokens) if all_logits else int(is_last))
            lengths = {slot: len(chain) for slot, chain in chains.items()}
            for slots in _batches(lengths, limit, padding, room):
                yield self._call(model, slots, [chains[slot] for slot in slots], size)

    def _call_limits(self, model: Llama, all_logits: bool) -> tuple[int, int]:
        """The most tokens in a call, and the most padding. All their logits take much memory."""
        if model.device.type == "cpu":
            return self.chunk if all_logits else CALL_TOKENS, PADDING_TOKENS
        limit = _GPU_CALL_TOKENS
        if all_logits:
            limit = max(self.chunk, min(limit, _GPU_LOGITS // model.config.vocab_size))
        return limit, _GPU_PADDING_TOKENS

    def _call(self, model: Llama, slots: list[int], chains: list[Tree], size: int) -> PrefillCall:
        nodes = max(map(len, chains))
        wanted = max(len(chain.wanted) for chain in chains)
        # Groups multiply the kernel calls, and only the CPU's replay makes those cheap.
        groups = self.groups or (CPU_GROUPS if model.device.type == "cpu" else 1)
        converges = self.tolerance is not None or self.passes is None
        passes = min(self.passes or MAX_PASSES, nodes)  # a count, or a limit if it converges
        # Chunks this short are always made exact, whether alone or beside a longer one.
        short = groups * (min(USUAL_PASSES, passes) if converges else passes)
        if not model.config.layout.spans:
            plan = StepPlan(nodes, wanted, wanted < nodes)
        elif groups > 1 and nodes <= short:  # a group for each token does that with least work
            plan = StepPlan(nodes, wanted, wanted < nodes, groups=nodes)
        elif converges and passes > 1:
            plan = StepPlan(nodes, wanted, wanted < nodes, groups=groups, converges=True)
        else:
            plan = StepPlan(nodes, wanted, wanted < nodes, passes=passes, groups=groups)
        if not plan.converges:
            return PrefillCall(slots, chains, plan, nodes == size)
        tolerance = self._tolerance(model)
        tolerances = [0.0 if len(chain) <= short else tolerance for chain in chains]
        return PrefillCall(slots, chains, plan, nodes == size, passes, tolerances)

    def _tolerance(self, model: Llama) -> float:
        if self.tolerance is not None:
            return self.tolerance
        rounds_inputs = matmul_unit(model) in ("pairs", "int8", "int4")  # to 8 significant bits
        rounding = ROUNDING * torch.finfo(torch.bfloat16 if rounds_inputs else model.dtype).eps
        cached = cache_dtype(model)
        cache_eps = INT8_EPS if cached == torch.int8 else torch.finfo(cached).eps
        return max(TOLERANCE, rounding, cache_eps)


def token_by_token(chains: Mapping[int, Tree]) -> Iterator[PrefillCall]:
    """The calls that read these slots' chunks one token at a time."""
    for node in range(max(map(len, chains.values()), default=0)):
        slots = [slot for slot, chain in chains.items() if node < len(chain)]
        singles = [
            Tree.chain([chains[slot].tokens[node]], int(node in chains[slot].wanted))
            for slot in slots
        ]
        wanted = max(len(single.wanted) for single in singles)
        yield PrefillCall(slots, singles, StepPlan(1, wanted, not wanted), is_full=True)


def _batches(
    lengths: dict[int, int], limit: int, padding: int, room: Callable[[int], int]
) -> Iterator[list[int]]:
    """The slots whose chunks share each call. Taking the longest first needs the least padding."""
    batch: list[int] = []
    for slot in sorted(lengths, key=lengths.__getitem__, reverse=True):
        joined = [lengths[each] for each in (*batch, slot)]
        padded = len(joined) * max(joined)
        if batch and (padded > limit or padded - sum(joined) > padding or max(joined) > room(slot)):
            yield sorted(batch)
            batch = []
        batch.append(slot)
    yield sorted(batch)
