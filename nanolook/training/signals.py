"""Ctrl-C and SIGTERM ask a run to stop, so that it can finish its step and save first."""

import signal
from typing import Self

from nanolook.errors import KILLED_BY
from nanolook.training.parallel import World


class StopSignal:
    def __init__(self, world: World) -> None:
        self.world = world
        self.number: int | None = None  # the first signal that this process got

    def __enter__(self) -> Self:
        caught = (signal.SIGINT, signal.SIGTERM)
        self._previous = {number: signal.signal(number, self._remember) for number in caught}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _remember(self, number: int, frame: object) -> None:
        self.number = self.number or number

    def received(self) -> bool:
        """Whether any process got a signal. All of them must ask at the same point."""
        return self.world.anyone(self.number is not None)

    @property
    def exit_code(self) -> int:
        return KILLED_BY + (self.number or signal.SIGTERM)
