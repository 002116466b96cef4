"""Runs model.py, and defers its launches of C kernels until something needs their numbers.

Many launches then go to C in one call, and no kernel evicts the interpreter from the CPU's cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from nanolook.kernels import copies, pointwise
from nanolook.kernels.runtime import launch, operators
from nanolook.kernels.runtime.executor import FIRST_PASS, LATER_PASS, Again, Inputs
from nanolook.kernels.runtime.jit import cdiv
from nanolook.kernels.runtime.launch import Launch
from nanolook.kernels.runtime.observer import hands_on, profiling, unobserved

MAX_ROWS = 1024  # in all the deferred launches' results, which cannot be freed until they have run


class Deferral:
    def __init__(self, inputs: Inputs) -> None:
        self._most = cdiv(MAX_ROWS, inputs.rows)  # launches
        self.is_edited = False  # an operator or a hook computes something between the kernels
        self._launches: list[Launch] = []

    @hands_on
    def run(self, call: Callable[[], Tensor]) -> Tensor:
        with launch.listening(self._on_launch), operators.seeing(self._on_operator, self.on_read):
            try:
                return call()
            finally:
                self.run_deferred()

    def run_deferred(self) -> None:
        launches = self._launches
        self._launches = []
        if launches:
            with operators.unseen():
                unobserved(self.run_launches, launches)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Goes around code that is not the model's, in the middle of its call."""
        self.run_deferred()
        with launch.listening(None), operators.without_modes(), profiling(None):
            yield

    def repeat(self, again: Again) -> Iterator[int]:
        """`Executor.repeat`."""
        yield FIRST_PASS
        yield from self.later_passes(again)

    def later_passes(self, again: Again) -> Iterator[int]:
        while True:
            with self.unseen():
                if not again():
                    return
            yield LATER_PASS

    def _on_launch(self, each: Launch) -> None:
        self._launches.append(each)
        if len(self._launches) == self._most:
            self.run_deferred()

    def _on_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if (result := _in_c(copies.STAND_INS, operator, args, kwargs)) is not NotImplemented:
            return result
        self.is_edited |= operator not in operators.RESHAPES
        is_in_place = operator in pointwise.IN_PLACE and self.may_overwrite(args[0])
        stand_ins = pointwise.IN_PLACE if is_in_place else pointwise.STAND_INS
        if (result := _in_c(stand_ins, operator, args, kwargs)) is not NotImplemented:
            return result
        if (view := operators.as_view(operator, args, kwargs)) is not None:
            self.on_view(operator, args[0])
            return view
        self.run_deferred()
        result = operator(*args, **kwargs)
        self.on_result(operator, args, kwargs, result)
        return result

    # What a recorder adds to.

    def run_launches(self, launches: list[Launch]) -> None:
        launch.run_all(launches)

    def may_overwrite(self, tensor: Tensor) -> bool:
        """Whether a kernel may write to it."""
        return False

    def on_read(self, name: str) -> None:
        self.run_deferred()

    def on_view(self, operator: Any, base: Tensor) -> None:
        pass

    def on_result(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        pass


def _in_c(stand_ins: dict[Any, Any], operator: Any, args: Any, kwargs: Any) -> Any:
    return stand_ins[operator](*args, **kwargs) if operator in stand_ins else NotImplemented
