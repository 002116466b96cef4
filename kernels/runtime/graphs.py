"""Decode steps in a few fixed shapes, each captured once as a CUDA graph and then replayed."""

import gc
import time
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from nanolook.errors import first_line, notice_once
from nanolook.kernels.runtime import watch
from nanolook.kernels.runtime.executor import Executor, Prepare

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_STREAMS = 32  # PyTorch has this many for a device, and hands them out in turn
_owners = WeakValueDictionary[torch.cuda.Stream, "Graphs"]()


def padded_size(nodes: int) -> int:
    return next((size for size in SIZES if size >= nodes), nodes)


class Graphs(Executor):
    """A graph runs no Python, so it is used only where that drops nothing that a user has added."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self.pool: Any = None  # shared, since each step's logits are read before the next step
        self.capturable = True
        self.modules: list[nn.Module] = []
        self.model_state: watch.State | None = None
        self._stream: torch.cuda.Stream | None = None

    def check_model(self) -> None:
        self.modules = list(self.model.modules())
        state = watch.State(self.model)
        if not state.same_as(self.model_state):
            self._clear()
        self.model_state = state

    def cache_replaced(self) -> None:
        self._clear()

    def _clear(self) -> None:
        """All graphs go together, since destroying one frees the cuBLAS workspace of its stream."""
        self.captured.clear()
        self.pool = None
        self.capturable = True

    def run(
        self, prepare: Prepare, packed: Tensor, shape: Hashable, keep_recording: bool
    ) -> Tensor:
        if not (keep_recording and self.capturable):
            return self.run_directly(prepare, packed)
        if watch.has_hooks(self.modules):
            notice_once("note: the model has hooks, so its steps run without CUDA graphs")
            return self.run_directly(prepare, packed)
        if shape not in self.captured:
            started = time.perf_counter()
            with torch.cuda.device(self.model.device):
                refusal = self._capture(shape, prepare, packed.to(self.model.device))
            self.setup_s += time.perf_counter() - started
            if refusal:
                notice_once(f"note: steps run without CUDA graphs ({refusal})")
                self._clear()
                self.capturable = False
                return self.run_directly(prepare, packed)
        graph, inputs, logits = self.captured[shape]
        inputs.copy_(packed, non_blocking=True)
        graph.replay()
        return logits

    def _own_stream(self, device: torch.device) -> torch.cuda.Stream | None:
        """A stream that no other graphs use: their end would free the workspace under these."""
        if self._stream is None:
            streams = (torch.cuda.Stream(device) for _ in range(_STREAMS))
            self._stream = next((each for each in streams if each not in _owners), None)
        if self._stream is not None:
            _owners[self._stream] = self
        return self._stream

    def _capture(self, shape: Hashable, prepare: Prepare, inputs: Tensor) -> str | None:
        """Returns the reason, if it cannot."""
        stream = self._own_stream(inputs.device)
        if stream is None:
            return f"{_STREAMS} other decoders hold every stream"
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # a failed capture does not give the stream back itself
            self.run_directly(prepare, inputs)  # builds the kernels; staging K/V twice is harmless
            graph = torch.cuda.CUDAGraph()
            collects = gc.isenabled()
            gc.disable()  # freeing a dropped decoder's graphs would spoil the capture
            try:
                with torch.cuda.graph(graph, pool=self.pool, stream=stream):
                    logits = self.run_directly(prepare, inputs)
            except RuntimeError as error:  # an edit that waits for the GPU, such as .item()
                return first_line(error)
            finally:
                if collects:
                    gc.enable()
        self.captured[shape] = graph, inputs, logits
        self.pool = graph.pool()
        return None
