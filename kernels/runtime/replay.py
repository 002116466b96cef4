"""The kernel calls that model.py makes for a step, recorded once a shape and replayed in C.

model.py stays the definition. If it does anything that a replay would drop, such as an operator
with no C kernel, a hook or a count, then it runs at every step, and calls its kernels one by one.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanolook.errors import notice_once
from nanolook.kernels.copies import STAND_INS
from nanolook.kernels.runtime import launch, watch
from nanolook.kernels.runtime.jit import cdiv
from nanolook.kernels.runtime.memory import big_zeros
from nanolook.kernels.runtime.packed import METADATA, embedding_c

CACHE_LINE = 64
MAX_RECORDINGS = 256  # the oldest makes way; each takes about 6 KB a layer
# They compute nothing, when they give back the memory that they were given.
_VIEW_NAMES = "view view_as reshape flatten unflatten squeeze unsqueeze transpose permute expand"
_VIEW_NAMES += " split chunk narrow __getitem__ contiguous detach float to type_as"
VIEWS = {F.dropout, *(getattr(Tensor, name) for name in _VIEW_NAMES.split())}


@dataclass(eq=False)
class _Buffer:
    """The memory of one activation."""

    nbytes: int
    last_stage: int = 0
    offset: int = 0  # in the arena


@dataclass
class _Stage:
    """Calls that need not wait for each other."""

    calls: list[bytes] = field(default_factory=list)
    made: list[_Buffer] = field(default_factory=list)
    read: set[object] = field(default_factory=set)
    written: set[object] = field(default_factory=set)


@dataclass
class _Recording:
    calls: bytes
    table: bytes  # of every tensor but the step's inputs and logits, which come before them
    logits_shape: Sequence[int]
    memory: list[object]  # all that the table points into

    def run(self, logits: Tensor | None, inputs: Sequence[Tensor]) -> None:
        entries = [launch.describe(logits), *map(_describe_input, inputs), self.table]
        launch.run(self.calls, b"".join(entries))


def _describe_input(tensor: Tensor) -> bytes:
    """Most are the cache's, which every step passes. A copy of one has another address."""
    address, entry = vars(tensor).get("_entry", (None, b""))
    if address != tensor.data_ptr():
        entry = launch.describe(tensor)
        vars(tensor)["_entry"] = tensor.data_ptr(), entry
    return entry


class _Arena:
    """The activations' memory. Recordings share it, since one step runs at a time."""

    def __init__(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8)

    def at_least(self, nbytes: int) -> Tensor:
        if nbytes > len(self.memory):  # twice that, so that it seldom grows
            self.memory = big_zeros([2 * nbytes], torch.uint8, "cpu")
        return self.memory


class _Recorder(TorchFunctionMode):
    """Hears of each launch, and sees each PyTorch call that the model makes outside its kernels.

    If it `defers`, kernels run together at the end, or as soon as anything needs their numbers.
    That halves a recording's cost, since no kernel sweeps Python out of the chip's cache.
    """

    def __init__(self, inputs: Sequence[Tensor], arena: _Arena, defers: bool) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.inputs = inputs
        self.arena = arena
        self.defers = defers
        self.places = {id(tensor): place for place, tensor in enumerate(inputs, 1)}
        self.entries: list[tuple[bytes, _Buffer | None]] = []  # a buffer's address is added later
        self.buffers: WeakKeyDictionary[Any, _Buffer] = WeakKeyDictionary()  # of living storages
        self.weights: list[object] = []
        self.stages = [_Stage()]

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        self.catch_up()

    def catch_up(self) -> None:
        if self.defers:
            self.defers = False
            with torch._C.DisableTorchFunction():
                self.finish().run(None, self.inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle or func in METADATA or func is torch._C._set_grad_enabled:
            return func(*args, **kwargs)
        stand_in = embedding_c if func is F.embedding else STAND_INS.get(func)
        if stand_in and (result := stand_in(*args, **kwargs)) is not NotImplemented:
            return result
        if func in VIEWS and (view := _view(func, args, kwargs)) is not None:
            parts = [view] if isinstance(view, Tensor) else view
            if not all(part.is_contiguous() for part in parts):
                self.catch_up()  # a kernel's caller may copy it, unseen
            return view
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        self.refuse(f"calls {name}, which has no C kernel")
        return func(*args, **kwargs)

    def on_launch(
        self, kernel: str, written: launch.Operands, read: launch.Operands, numbers: Any
    ) -> bool:
        if self.obstacle:
            return False
        made = []
        for tensor in written:
            if tensor is not None and id(tensor) not in self.places:
                storage = tensor.untyped_storage()
                if storage not in self.buffers:
                    self.buffers[storage] = _Buffer(cdiv(storage.nbytes(), CACHE_LINE) * CACHE_LINE)
                    made.append(self.buffers[storage])
        places, memories = zip(*map(self._enter, [*written, *read]), strict=True)
        writes = set(memories[: len(written)]) - {None}
        reads = set(memories[len(written) :]) - {None}

        stage = self.stages[-1]
        waits = bool(stage.written & (reads | writes) or stage.read & writes)
        if waits:
            stage = _Stage()
            self.stages.append(stage)
        stage.calls.append(launch.encode(kernel, places, numbers, waits))
        stage.made += made
        stage.read |= reads
        stage.written |= writes
        for memory in memories:
            if isinstance(memory, _Buffer):
                memory.last_stage = len(self.stages) - 1
        return self.defers

    def _enter(self, tensor: Tensor | None) -> tuple[int, object]:
        """Its place in the table, and its memory if a call might write that."""
        buffer = None
        if tensor is None:
            entry = launch.ABSENT
        elif id(tensor) in self.places:
            return self.places[id(tensor)], "inputs"
        elif buffer := self.buffers.get(tensor.untyped_storage()):
            entry = launch.describe(tensor, int(tensor.storage_offset()) * tensor.itemsize)
        else:
            if not isinstance(tensor, nn.Parameter):
                self.refuse("hands a kernel a tensor that no kernel made")
            self.weights.append(tensor.untyped_storage())
            entry = launch.describe(tensor)
        self.entries.append((entry, buffer))
        return len(self.inputs) + len(self.entries), buffer

    def record(self, call: Callable[[], Tensor]) -> tuple[Tensor, _Recording | None]:
        """Makes the call. The last thing recorded copies its result to place 0 of the table."""
        listening = launch.listener.set(self.on_launch)
        try:
            with self:
                result = call()
            if not (launch.is_supported(result) and result.is_contiguous()):
                self.refuse("gives logits that no kernel made")
            if self.obstacle:
                return result, None
            logits = torch.empty_like(result)
            self.places[id(logits)] = 0
            launch.run_kernel("add", [logits], [result, None])
        finally:
            launch.listener.reset(listening)
        del result
        recording = self.finish(logits.shape)
        if self.defers:
            recording.run(logits, self.inputs)
        if self.buffers:
            self.obstacle = "keeps a tensor from a step"
        return logits, recording

    def place_buffers(self) -> int:
        """Returns the bytes needed. Memory is reused soon, so that it stays in the chip's cache."""
        end = 0
        free = defaultdict[int, list[int]](list)  # offsets, by size
        dying = defaultdict[int, list[_Buffer]](list)
        for number, stage in enumerate(self.stages):
            for buffer in stage.made:
                if not free[buffer.nbytes]:
                    free[buffer.nbytes].append(end)
                    end += buffer.nbytes
                buffer.offset = free[buffer.nbytes].pop()
                dying[buffer.last_stage].append(buffer)
            for buffer in dying[number]:
                free[buffer.nbytes].append(buffer.offset)
        return end

    def finish(self, logits_shape: Sequence[int] = ()) -> _Recording:
        """Tensors that still live keep their own memory, and the others get the arena's."""
        arena = self.arena.at_least(self.place_buffers())
        start = arena.data_ptr()
        living = {buffer: storage.data_ptr() for storage, buffer in self.buffers.items()}
        table = []
        for entry, buffer in self.entries:
            if buffer:
                offset, *rest = launch.TENSOR.unpack(entry)
                address = living.get(buffer, start + buffer.offset) + offset
                entry = launch.TENSOR.pack(address, *rest)
            table.append(entry)
        calls = b"".join(call for stage in self.stages for call in stage.calls)
        return _Recording(calls, b"".join(table), logits_shape, [arena, *self.weights])


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    """What one of VIEWS gives, or None if it had to read numbers."""
    indices = args[1] if len(args) > 1 and isinstance(args[1], tuple) else args[1:]
    if not args or kwargs.get("inplace") or any(isinstance(each, Tensor) for each in indices):
        return None
    result = func(*args, **kwargs)
    first = result if isinstance(result, Tensor) else result[0]
    return result if first.untyped_storage() is args[0].untyped_storage() else None


class Replays:
    """One decoder's recordings. The cache is among a step's inputs, so they outlive it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.recordings: dict[Hashable, _Recording] = {}
        self.arena = _Arena()
        self.obstacle: str | None = None
        self.vetted = False
        self.state: watch.State | None = None
        self.marks: tuple[object, ...] = ()
        self.recording_s = 0.0  # what the first step of each shape has cost beyond its kernels

    def follow(self) -> None:
        """Before a run: forgets all that it knew, if anything about the model has changed."""
        self.marks = watch.change_marks(self.model)
        state = watch.State(self.model)
        if not state.same_as(self.state):
            self.recordings.clear()
            self.obstacle = None
            self.vetted = False
        self.state = state
        if name := state.side_effect():
            self.obstacle = f"uses {name}"
        if watch.has_hooks(self.model.modules()):
            self.obstacle = "has hooks"

    def run(
        self, call: Callable[[], Tensor], inputs: Sequence[Tensor], shape: Hashable, keep: bool
    ) -> Tensor:
        """What `call()` gives. Calls of one `shape` may differ in nothing but their `inputs`."""
        if self.marks != watch.change_marks(self.model):
            self.follow()
        if self.obstacle:
            notice_once(
                f"note: the model {self.obstacle}, so its steps run call by call, and slower"
            )
            return call()
        places = {id(tensor): place for place, tensor in enumerate(inputs)}
        # Two inputs that are one tensor in this step may be two in another.
        key = shape, *map(places.get, map(id, inputs))
        if recording := self.recordings.get(key):
            logits = torch.empty(recording.logits_shape, dtype=torch.float32, device="cpu")
            recording.run(logits, inputs)
            return logits
        started = time.perf_counter() - launch.threads.total_s
        logits, recording = self._record(call, inputs, keep)
        self.recording_s += time.perf_counter() - launch.threads.total_s - started
        if recording and keep and not self.obstacle:
            if len(self.recordings) == MAX_RECORDINGS:
                del self.recordings[next(iter(self.recordings))]
            self.recordings[key] = recording
        return logits

    def _record(
        self, call: Callable[[], Tensor], inputs: Sequence[Tensor], keep: bool
    ) -> tuple[Tensor, _Recording | None]:
        # Looking for changed values is slow, so it ends with the first kept step that has logits.
        looked = any(all(each.logits_shape) for each in self.recordings.values())
        before = watch.State(self.model) if keep and not looked else None
        # The first defers nothing, since a C++ extension would read its tensors unseen.
        recorder = _Recorder(inputs, self.arena, defers=self.vetted)
        logits, recording = recorder.record(call)
        self.obstacle = recorder.obstacle
        if before and not before.same_as(watch.State(self.model)):
            self.obstacle = self.obstacle or "changes a Python value as it runs"
        self.vetted = self.vetted or bool(logits.numel())  # or the last layers did not run
        return logits, recording
