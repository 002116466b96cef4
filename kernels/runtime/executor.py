"""How a step's model call is run: directly, from a recording (replay.py) or a graph (graphs.py)."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """A model call that is ready to run."""

    run: Callable[[], Tensor]  # gives the logits
    inputs: Callable[[], Sequence[Tensor]]  # every tensor but the weights that a kernel may get


Prepare = Callable[[Tensor], Call]  # from a step's integers, packed into one tensor
Again = Callable[[], bool]  # after each pass of a loop: whether to make another
# What a loop counts down: it knows only that its first pass is not the last.
FIRST_PASS = 2
LATER_PASS = 1


def _never() -> bool:
    return False


def run_parts(parts: Sequence[Callable[[], object]], again: Again) -> None:
    """Runs a call that was recorded in parts. Every second part is the body of a loop."""
    for number, part in enumerate(parts):
        if number % 2 == 0:
            part()
        else:
            while again():
                part()


class Executor:
    """Runs model.py at every step. Its subclasses run it once for each shape of step."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.setup_s = 0.0  # spent so far on recording or capturing
        self.again: Again = _never

    def check_model(self) -> None:
        """Before a request starts: drops what was recorded, if the model has changed."""

    def cache_replaced(self) -> None:
        """Drops whatever holds the addresses of the old cache."""

    def run(
        self, prepare: Prepare, packed: Tensor, shape: Hashable, keep_recording: bool
    ) -> Tensor:
        """The call's logits, which the next call may overwrite.

        Calls of one `shape` may differ in nothing but their inputs.
        """
        return self.run_directly(prepare, packed)

    def run_directly(self, prepare: Prepare, packed: Tensor) -> Tensor:
        return prepare(packed.to(self.model.device, non_blocking=True)).run()

    @contextmanager
    def looping(self, again: Again) -> Iterator[None]:
        """Goes around a call that uses `repeat`."""
        self.again = again
        try:
            yield
        finally:
            self.again = _never

    def repeat(self) -> Iterator[int]:
        """A loop of two passes or more inside a call, as `Rows.countdown` gives it.

        Its length depends on the numbers, so what is recorded is its first pass, and its second as
        the body that runs for as long as `again` says.
        """
        yield FIRST_PASS
        while self.again():
            yield LATER_PASS
