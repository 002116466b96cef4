"""Which requests wait, and which run in which slot of the cache. They start in order of arrival."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence

from nanolook.decoding.request import Request
from nanolook.kernels.runtime.jit import power_of_two


class Scheduler:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.waiting = OrderedDict[int, Request]()  # by index
        self.running: dict[int, Request] = {}
        self._ends = Counter[int]()  # how many of them may reach each length
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def can_admit(self) -> bool:
        return bool(self.waiting) and len(self.running) < self.batch_size

    def cache_needed(self, more: Sequence[Request] = ()) -> tuple[int, int]:
        """The slots and the length of a cache for all these requests, and for some more."""
        # The slots are rounded up, since a cache that grows under running requests is copied.
        slots = min(power_of_two(len(self) + len(more)), self.batch_size)
        slots = max([slots, *(request.slot + 1 for request in self.running.values())])
        length = max([0, *self._ends, *(request.end for request in more)])
        return slots, length

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        self._ends[request.end] += 1
        self.waiting[request.index] = request

    def remove(self, index: int) -> Request | None:
        """Its slot is then free. No other request moves."""
        request = self.waiting.pop(index, None) or self.running.pop(index, None)
        if request:
            self._ends -= Counter([request.end])
        return request

    def admit(self, slots: int, best_slot: Callable[[list[int], list[int]], int]) -> list[Request]:
        """Moves waiting requests into free slots, and returns them.

        `best_slot` picks among the free ones for a prompt.
        """
        taken = {request.slot for request in self.running.values()}
        free = [slot for slot in range(slots) if slot not in taken]
        admitted = []
        while self.can_admit:
            index, request = self.waiting.popitem(last=False)
            request.slot = best_slot(request.text, free)
            free.remove(request.slot)
            self.running[index] = request
            admitted.append(request)
        return admitted

    def unfinished(self) -> list[Request]:
        """The running requests that need more tokens, in the order of their slots."""
        batch = [request for request in self.running.values() if not request.finished]
        return sorted(batch, key=lambda request: request.slot)
