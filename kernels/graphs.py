"""Decode steps in a few fixed shapes, each captured once as a CUDA graph and then replayed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanolook.rows import StepPlan

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)


def padded_size(rows: int) -> int:
    return next((size for size in SIZES if size >= rows), rows)


class Graphs:
    """Belongs to one cache, whose addresses the graphs hold."""

    def __init__(self) -> None:
        self.captured: dict[tuple[int, StepPlan], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self.pool: Any = None  # shared, since each step's logits are read before the next step

    def run(
        self,
        call: Callable[[Tensor, StepPlan], Tensor],
        packed: Tensor,
        plan: StepPlan,
        device: torch.device,
    ) -> Tensor:
        if device.type != "cuda":  # the same padded shapes, with nothing to capture
            return call(packed, plan)
        key = len(packed), plan
        if key not in self.captured:
            inputs, graph = packed.to(device), torch.cuda.CUDAGraph()
            call(inputs, plan)  # compiles the kernels; it only stages, so it may run twice
            with torch.cuda.graph(graph, pool=self.pool):
                logits = call(inputs, plan)
            self.captured[key], self.pool = (graph, inputs, logits), graph.pool()
        graph, inputs, logits = self.captured[key]
        inputs.copy_(packed, non_blocking=True)
        graph.replay()
        return logits
