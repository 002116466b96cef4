"""Which K/V of earlier requests a new prompt can start from, so that a prefix is read only once.

A slot keeps its K/V when its request ends. A new request copies the longest prefix that any slot
holds, but only as far as its own prefill would have computed the same numbers.
"""

import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nanolook.decoding.runner import Runner

WORTH_WAITING = 16  # tokens; reading fewer again costs less than one more model call


class _Held(NamedTuple):
    tokens: list[int]  # the cache's own list, which grows as the request decodes
    prompt: int  # how many of them the prefill has read
    epoch: object  # of the model that computed them


class Prefixes:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._held: dict[int, _Held] = {}  # by slot, the least recently used first

    def remember(self, slot: int) -> None:
        """Call it once a slot's prompt has been read, and has given finite logits."""
        tokens = self.runner.cache.tokens[slot]
        self._held.pop(slot, None)
        self._held[slot] = _Held(tokens, len(tokens), self.runner.checks.epoch)

    def forget(self) -> None:
        self._held.clear()

    def usable(self) -> dict[int, _Held]:
        """Without the slots that were cleared or taken since, and those of a model that changed."""
        lists = dict(enumerate(self.runner.cache.tokens))
        return {
            slot: held
            for slot, held in self._held.items()
            if lists.get(slot) is held.tokens and held.epoch is self.runner.checks.epoch
        }

    def best_slot(self, prompt: list[int], free: Collection[int]) -> int:
        """The free slot whose loss costs least: one that the prompt continues, or the oldest."""
        usable = self.usable()
        used = [slot for slot in usable if slot in free]
        continued = [
            slot for slot in used if _agree(usable[slot].tokens, prompt, usable[slot].prompt)
        ]
        empty = [slot for slot in free if slot not in usable]
        return (continued or empty or used)[0]

    def to_read_first(self, prompts: Mapping[int, list[int]]) -> list[int]:
        """Of some prompts by slot, those that would gain little by waiting to copy from another."""
        if len(prompts) == 1 or not self.runner.checks.may_reuse:
            return list(prompts)
        first: list[int] = []
        for slot, prompt in prompts.items():
            if not self._gains_from(prompt, [prompts[each] for each in first]):
                first.append(slot)
        return first

    def _gains_from(self, prompt: list[int], others: list[list[int]]) -> bool:
        """Whether a prompt could reuse much more than now, once those others have been read."""
        _, now = self._longest(prompt)
        enough = now + WORTH_WAITING
        alike = (other for other in others if _agree(other, prompt, enough))
        return any(self._reusable(other, len(other), prompt) >= enough for other in alike)

    def start(self, prompts: Mapping[int, list[int]]) -> dict[int, int]:
        """Fills each slot with as much of its prompt as can be reused. Returns those lengths."""
        lengths: dict[int, int] = {}
        sources = {slot: self._longest(prompt)[0] for slot, prompt in prompts.items()}
        while sources:
            # A slot that another has yet to copy from is overwritten last.
            needed = {source for slot, source in sources.items() if source != slot}
            slot = min(sources, key=needed.__contains__)
            del sources[slot]
            source, lengths[slot] = self._longest(prompts[slot])  # two may need each other's
            self.runner.copy_prefix(source, slot, lengths[slot])
        return lengths

    def _longest(self, prompt: list[int]) -> tuple[int, int]:
        """The slot with the most to reuse, and how many tokens that is."""
        source = longest = 0
        for slot, held in self.usable().items():
            if _agree(held.tokens, prompt, longest + 1):
                length = self._reusable(held.tokens, held.prompt, prompt)
                longest, source = max((longest, source), (length, slot))
        return source, longest

    def _reusable(self, tokens: list[int], prefilled: int, prompt: list[int]) -> int:
        """How much of a prompt a slot can give, whose first tokens were read by a prefill."""
        decodes_alike = self._grain == 1 and not self.runner.approximate
        exact = len(tokens) if decodes_alike else prefilled
        # The prompt's last token is always read, since its logits are needed.
        length = min(common_length(tokens, prompt), exact, len(prompt) - 1)
        length -= length % self._grain
        has_evicted = len(tokens) > self.runner.cache.shape.intact_length
        return 0 if has_evicted and length < len(tokens) else length

    @property
    def _grain(self) -> int:
        """Passes end when a whole chunk has converged, so its K/V depend on all its tokens."""
        prefill = self.runner.prefill
        return prefill.chunk if prefill.makes_passes(self.runner.model.config) else 1


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, a, b))
    return next(differences, min(len(a), len(b)))


def _agree(a: list[int], b: list[int], length: int) -> bool:
    """Whether both start with the same `length` tokens. The last of those is the quickest test."""
    last = length - 1
    return last < min(len(a), len(b)) and a[last] == b[last] and a[:last] == b[:last]
