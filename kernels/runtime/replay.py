"""Decode steps on a CPU, recorded once for each shape and then replayed as one call into C.

model.py stays the definition. If it does anything that a replay would drop, such as calling an
operator with no C kernel, running a hook or counting, then it runs at every step.
"""

import signal
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from nanolook.errors import notice_once
from nanolook.kernels.runtime import launch, watch
from nanolook.kernels.runtime.executor import Executor, Prepare, run_parts
from nanolook.kernels.runtime.recorder import CHANGES_A_VALUE, Arena, Recorder, Recording

MAX_RECORDINGS = 256  # the oldest is dropped; each takes about 6 KB a layer


class Replays(Executor):
    """The cache is among a step's inputs, so recordings stay valid when it is replaced."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.recordings: dict[Hashable, Recording] = {}
        self.arena = Arena()
        self.obstacle: str | None = None  # what the model does that rules out a replay
        self.has_run_whole = False  # every layer has run once under the recorder
        self.state: watch.State | None = None
        self.marks: tuple[object, ...] = ()
        self.recorder: Recorder | None = None  # while a call is recorded

    def check_model(self) -> None:
        self.marks = watch.change_marks(self.model)
        state = watch.State(self.model)
        if not state.same_as(self.state):
            self.recordings.clear()
            self.obstacle = None
            self.has_run_whole = False
        self.state = state
        if name := state.side_effect():
            self.obstacle = f"uses {name}"
        if watch.has_hooks(self.model.modules()):
            self.obstacle = "has hooks"

    def run(
        self, prepare: Prepare, packed: Tensor, shape: Hashable, keep_recording: bool
    ) -> Tensor:
        if self.marks != watch.change_marks(self.model):
            self.check_model()
        if self.obstacle:
            notice_once(
                f"note: the model {self.obstacle}, so its steps run call by call, and slower"
            )
            return self.run_directly(prepare, packed)
        call = prepare(packed)
        inputs = call.inputs()
        indices = {id(tensor): index for index, tensor in enumerate(inputs)}
        # Two inputs that are one tensor in this step may be two in another.
        key = shape, *map(indices.get, map(id, inputs))
        if recording := self.recordings.get(key):
            run_parts(recording.bind(inputs), self.again)
            return recording.logits
        # The kernels' own time is no part of what recording costs.
        started = time.perf_counter() - launch.threads.total_s
        with _ctrl_c_delayed():
            logits, recording = self._record(call.run, inputs, keep_recording)
        self.setup_s += time.perf_counter() - launch.threads.total_s - started
        if recording and keep_recording and not self.obstacle:
            if len(self.recordings) == MAX_RECORDINGS:
                del self.recordings[next(iter(self.recordings))]
            self.recordings[key] = recording
        return logits

    def repeat(self) -> Iterator[int]:
        return self.recorder.repeat(self.again, self.model) if self.recorder else super().repeat()

    def _record(
        self, call: Callable[[], Tensor], inputs: Sequence[Tensor], keep_recording: bool
    ) -> tuple[Tensor, Recording | None]:
        # Looking for changed values is slow, so it ends with the first kept step that has logits.
        looked = any(each.logits.numel() for each in self.recordings.values())
        before = watch.State(self.model) if keep_recording and not looked else None
        # The first step defers nothing, since a C++ extension would read its tensors unseen.
        recorder = self.recorder = Recorder(inputs, self.arena, defers=self.has_run_whole)
        try:
            logits, recording = recorder.record(call)
        finally:
            self.recorder = None
        self.obstacle = recorder.obstacle
        if before and not before.same_as(watch.State(self.model)):
            self.obstacle = self.obstacle or CHANGES_A_VALUE
        self.has_run_whole = self.has_run_whole or bool(logits.numel())
        return logits, recording


@contextmanager
def _ctrl_c_delayed() -> Iterator[None]:
    """Ctrl-C takes effect at the end of this block, or at once if it is pressed again.

    In a recording, it could be lost in a weak reference's callback, or leave PyTorch's stack of
    modes with one too many or too few.
    """
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield  # it raises nothing here
        return
    was_pressed = False

    def note(*_: object) -> None:
        nonlocal was_pressed
        was_pressed = True
        signal.signal(signal.SIGINT, previous)

    try:
        signal.signal(signal.SIGINT, note)
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if was_pressed:
            signal.raise_signal(signal.SIGINT)
