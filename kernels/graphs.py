"""Decode steps in a few fixed shapes, each captured once as a CUDA graph and then replayed."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from nanolook.errors import first_line, notice_once
from nanolook.kernels import watch

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)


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

    def follow(self, model: nn.Module) -> None:
        """Before a run: drops the graphs if anything about the model has changed."""
        self.modules = list(model.modules())
        state = watch.State(model)
        if not state.same_as(self.model_state):
            self.captured.clear()
            self.pool = None
        self.model_state = state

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
            inputs = packed.to(device)
            logits = call(inputs, plan)  # compiles the kernels; it only stages, so it may run twice
            graph = torch.cuda.CUDAGraph()
            try:  # a failed capture does not give the stream back itself
                stream = torch.cuda.stream(torch.cuda.current_stream())
                with stream, torch.cuda.graph(graph, pool=self.pool):
                    output = call(inputs, plan)
            except RuntimeError as error:  # an edit that waits for the GPU, such as .item()
                notice_once(f"note: steps run without CUDA graphs ({first_line(error)})")
                self.capturable = False
                return logits
            self.captured[key] = graph, inputs, output
            self.pool = graph.pool()
        graph, inputs, logits = self.captured[key]
        inputs.copy_(packed, non_blocking=True)
        graph.replay()
        return logits
