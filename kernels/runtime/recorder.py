"""Records the kernel calls that model.py makes for one step, and plans their memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanolook.kernels.copies import STAND_INS
from nanolook.kernels.runtime import launch, watch
from nanolook.kernels.runtime.executor import FIRST_PASS, LATER_PASS, Again
from nanolook.kernels.runtime.jit import cdiv
from nanolook.kernels.runtime.memory import big_zeros
from nanolook.kernels.runtime.packed import METADATA, embedding_c

CACHE_LINE = 64
CHANGES_A_VALUE = "changes a Python value as it runs"
# These compute nothing, provided that they return the memory that they were given.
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
class Recording:
    parts: list[bytes]  # the calls, cut where the body of a loop starts and ends
    table: bytes  # of every tensor but the step's inputs, which come before them
    memory: list[object]  # all that the table points into
    logits: Tensor = field(default_factory=Tensor)  # where a run leaves them

    def bind(self, inputs: Sequence[Tensor]) -> list[Callable[[], None]]:
        """Each part, ready to run on these inputs."""
        table = b"".join([*map(_describe_input, inputs), self.table])
        return [partial(launch.run, calls, table) for calls in self.parts]


def _describe_input(tensor: Tensor) -> bytes:
    """Most are the cache's, which every step passes. A copy of one has another address."""
    address, entry = vars(tensor).get("_entry", (None, b""))
    if address != tensor.data_ptr():
        entry = launch.describe(tensor)
        vars(tensor)["_entry"] = tensor.data_ptr(), entry
    return entry


class Arena:
    """The activations' memory. Recordings share it, since one step runs at a time."""

    def __init__(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8)

    def at_least(self, nbytes: int) -> Tensor:
        if nbytes > len(self.memory):  # twice that, so that it seldom grows
            self.memory = big_zeros([2 * nbytes], torch.uint8, "cpu")
        return self.memory


class Recorder(TorchFunctionMode):
    """Sees each kernel launch, and each PyTorch call that the model makes outside its kernels.

    If it `defers`, kernels run together at the end, or as soon as anything needs their numbers.
    That halves a recording's cost, since no kernel evicts the interpreter from the CPU's cache.
    """

    def __init__(self, inputs: Sequence[Tensor], arena: Arena, defers: bool) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.inputs = inputs
        self.arena = arena
        self.defers = defers
        self.indices = {id(tensor): index for index, tensor in enumerate(inputs)}
        self.entries: list[tuple[bytes, _Buffer | None]] = []  # a buffer's address is added later
        self.buffers: WeakKeyDictionary[Any, _Buffer] = WeakKeyDictionary()  # of living storages
        self.weights: list[object] = []
        self.stages = [_Stage()]
        self.cuts = [0]  # the first stage of each part

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        self.run_deferred()

    def run_deferred(self) -> None:
        if self.defers:
            self.defers = False
            with torch._C.DisableTorchFunction():
                self.finish().bind(self.inputs)[0]()

    def repeat(self, again: Again, model: nn.Module) -> Iterator[int]:
        """`Executor.repeat`. From the third pass on, it replays the body that it has recorded."""
        again = partial(_unseen, again)
        before_loop = set(self.buffers.values())
        yield FIRST_PASS
        self.run_deferred()
        again()  # it sees the first pass, and always says yes

        before_body = set(self.buffers.values())
        state = watch.State(model)
        body = self._cut()
        yield LATER_PASS
        # A replayed body reads the same memory each time, so that must outlast the whole loop.
        lasting = before_loop & set(self.buffers.values())
        if any(buffer.last_stage >= body for buffer in before_body - lasting):
            self.refuse("carries a tensor from one pass to the next")
        if not state.same_as(watch.State(model)):
            self.refuse(CHANGES_A_VALUE)
        if self.obstacle:
            while again():
                yield LATER_PASS
            return

        replay_body = _unseen(lambda: self.finish().bind(self.inputs)[-1])
        while again():
            replay_body()
        after = self._cut()
        for buffer in self.buffers.values():  # the next pass reads them again
            buffer.last_stage = after

    def _cut(self) -> int:
        """Starts a new part, and returns the number of its first stage."""
        self.cuts.append(len(self.stages))
        self.stages.append(_Stage())
        return self.cuts[-1]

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
                self.run_deferred()  # a kernel's caller may copy it, unseen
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
            if tensor is not None and id(tensor) not in self.indices:
                storage = tensor.untyped_storage()
                if storage not in self.buffers:
                    self.buffers[storage] = _Buffer(cdiv(storage.nbytes(), CACHE_LINE) * CACHE_LINE)
                    made.append(self.buffers[storage])
        indices, memories = zip(*map(self._enter, [*written, *read]), strict=True)
        writes = set(memories[: len(written)]) - {None}
        reads = set(memories[len(written) :]) - {None}

        stage = self.stages[-1]
        waits = bool(stage.written & (reads | writes) or stage.read & writes)
        if waits:
            stage = _Stage()
            self.stages.append(stage)
        stage.calls.append(launch.encode(kernel, indices, numbers, waits))
        stage.made += made
        stage.read |= reads
        stage.written |= writes
        for memory in memories:
            if isinstance(memory, _Buffer):
                memory.last_stage = len(self.stages) - 1
        return self.defers

    def _enter(self, tensor: Tensor | None) -> tuple[int, object]:
        """Its index in the table, and its memory if a call might write that."""
        buffer = None
        if tensor is None:
            entry = launch.ABSENT
        elif id(tensor) in self.indices:
            return self.indices[id(tensor)], "inputs"
        elif buffer := self.buffers.get(tensor.untyped_storage()):
            entry = launch.describe(tensor, int(tensor.storage_offset()) * tensor.itemsize)
        else:
            if not isinstance(tensor, nn.Parameter):
                self.refuse("hands a kernel a tensor that no kernel made")
            self.weights.append(tensor.untyped_storage())
            entry = launch.describe(tensor)
        self.entries.append((entry, buffer))
        return len(self.inputs) + len(self.entries) - 1, buffer

    def record(self, call: Callable[[], Tensor]) -> tuple[Tensor, Recording | None]:
        """Makes the call, and returns its logits and, if nothing prevents one, a recording."""
        listening = launch.listener.set(self.on_launch)
        try:
            with self:
                logits = call()
        finally:
            launch.listener.reset(listening)
        buffer = self.buffers.get(logits.untyped_storage())
        if not (buffer and launch.is_supported(logits) and logits.is_contiguous()):
            self.refuse("gives logits that no kernel made")
        if self.obstacle or not buffer:
            return logits, None
        buffer.last_stage = len(self.stages)  # nothing may reuse their memory
        layout = int(logits.storage_offset()), logits.shape
        logits = torch.empty(0) if self.defers else logits.clone()  # the original may now be freed
        recording = self.finish()
        recording.logits = self._tensor_in(buffer, *layout)
        if self.defers:
            recording.bind(self.inputs)[0]()  # a loop would have ended the deferring
            logits = recording.logits
        if self.buffers:
            self.obstacle = "keeps a tensor from a step"
        return logits, recording

    def _tensor_in(self, buffer: _Buffer, offset: int, shape: Sequence[int]) -> Tensor:
        """A float32 view of a buffer, wherever `finish` has put it."""
        living = [storage for storage, each in self.buffers.items() if each is buffer]
        storage = living[0] if living else self.arena.memory.untyped_storage()
        start = 0 if living else buffer.offset // torch.float32.itemsize
        floats = torch.empty(0, dtype=torch.float32, device="cpu").set_(storage)
        return floats.narrow(0, start + offset, math.prod(shape)).view(shape)

    def assign_offsets(self) -> int:
        """Returns the bytes needed. Memory is reused soon, so that it stays in the CPU's cache."""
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

    def finish(self) -> Recording:
        """Tensors that still live keep their own memory, and the others get the arena's."""
        arena = self.arena.at_least(self.assign_offsets())
        start = arena.data_ptr()
        living = {buffer: storage.data_ptr() for storage, buffer in self.buffers.items()}
        table = []
        for entry, buffer in self.entries:
            if buffer:
                offset, *rest = launch.TENSOR.unpack(entry)
                address = living.get(buffer, start + buffer.offset) + offset
                entry = launch.TENSOR.pack(address, *rest)
            table.append(entry)
        parts = [
            b"".join(call for stage in self.stages[start:stop] for call in stage.calls)
            for start, stop in pairwise([*self.cuts, len(self.stages)])
        ]
        return Recording(parts, b"".join(table), [arena, *self.weights])


def _unseen(call: Callable[[], Any]) -> Any:
    """Keeps PyTorch calls that are not the model's from the recorder."""
    with torch._C.DisableTorchFunction():
        return call()


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    """What one of VIEWS gives, or None if it had to read numbers."""
    indices = args[1] if len(args) > 1 and isinstance(args[1], tuple) else args[1:]
    if not args or kwargs.get("inplace") or any(isinstance(each, Tensor) for each in indices):
        return None
    result = func(*args, **kwargs)
    first = result if isinstance(result, Tensor) else result[0]
    return result if first.untyped_storage() is args[0].untyped_storage() else None
