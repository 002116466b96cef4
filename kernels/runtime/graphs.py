"""Decode steps in a few fixed shapes, each captured once as a CUDA graph and then replayed."""

import gc
import time
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from nanolook.errors import first_line, notice_once
from nanolook.kernels.runtime import watch

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_STREAMS = 32  # that PyTorch has for a device, and hands out in turn
_owners = WeakValueDictionary[torch.cuda.Stream, "Graphs"]()


def padded_size(rows: int) -> int:
    return next((size for size in SIZES if size >= rows), rows)


class Graphs:
    """Belongs to one cache, whose addresses the graphs hold. A replay runs no Python, so it is
    used only where that would drop nothing that a user has done to the model.
    """

    def __init__(self) -> None:
        self.captured: dict[tuple[int, Hashable], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self.pool: Any = None  # shared, since each step's logits are read before the next step
        self.capturable = True
        self.modules: list[nn.Module] = []
        self.model_state: watch.State | None = None
        self.capture_s = 0.0  # in all captures so far, with the kernels' builds
        self._stream: torch.cuda.Stream | None = None

    def clear(self) -> None:
        """All go together: destroying one frees the cuBLAS workspace of its stream."""
        self.captured.clear()
        self.pool = None
        self.capturable = True

    def follow(self, model: nn.Module) -> None:
        """Before a run: drops the graphs if anything about the model has changed."""
        self.modules = list(model.modules())
        state = watch.State(model)
        if not state.same_as(self.model_state):
            self.clear()
        self.model_state = state
        self._own_stream(next(model.parameters()).device)  # before a draft model takes them all

    def run(
        self, call: Callable[[Tensor, Any], Tensor], packed: Tensor, plan: Any, device: torch.device
    ) -> Tensor:
        if device.type != "cuda" or not self.capturable:  # the same padded shapes, call by call
            return call(packed, plan)
        if watch.has_hooks(self.modules):
            notice_once("note: the model has hooks, so its steps run without CUDA graphs")
            return call(packed, plan)
        key = len(packed), plan
        if key not in self.captured:
            started = time.perf_counter()
            with torch.cuda.device(device):
                refusal = self._capture(key, call, packed.to(device), plan)
            self.capture_s += time.perf_counter() - started
            if refusal:
                notice_once(f"note: steps run without CUDA graphs ({refusal})")
                self.clear()
                self.capturable = False
                return call(packed, plan)
        graph, inputs, logits = self.captured[key]
        inputs.copy_(packed, non_blocking=True)
        graph.replay()
        return logits

    def _own_stream(self, device: torch.device) -> torch.cuda.Stream | None:
        """One that no other set of graphs has, whose end would free the workspace under these."""
        if self._stream is None:
            streams = (torch.cuda.Stream(device) for _ in range(_STREAMS))
            self._stream = next((each for each in streams if each not in _owners), None)
        if self._stream is not None:
            _owners[self._stream] = self
        return self._stream

    def _capture(
        self, key: Any, call: Callable[[Tensor, Any], Tensor], inputs: Tensor, plan: Any
    ) -> str | None:
        """Returns the reason, if it cannot."""
        stream = self._own_stream(inputs.device)
        if stream is None:
            return f"{_STREAMS} other decoders hold every stream"
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # a failed capture does not give the stream back itself
            call(inputs, plan)  # builds the kernels; it only stages, so it may run twice
            graph = torch.cuda.CUDAGraph()
            collects = gc.isenabled()
            gc.disable()  # freeing a dropped decoder's graphs would spoil the capture
            try:
                with torch.cuda.graph(graph, pool=self.pool, stream=stream):
                    logits = call(inputs, plan)
            except RuntimeError as error:  # an edit that waits for the GPU, such as .item()
                return first_line(error)
            finally:
                if collects:
                    gc.enable()
        self.captured[key] = graph, inputs, logits
        self.pool = graph.pool()
        return None
