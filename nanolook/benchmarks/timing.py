"""Ways to measure. Rivals take turns, so that a busy moment slows them all alike."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import torch

from nanolook.hardware import pick_device

Call = Callable[[], object]
MIB = 1 << 20


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def take_turns(
    calls: Mapping[str, Call], repeats: int, device: torch.device
) -> dict[str, list[float]]:
    """Each call's seconds in every round, after one round to warm up."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + repeats):
        for name, call in calls.items():
            started = now(device)
            call()
            samples[name].append(now(device) - started)
    return {name: seconds[1:] for name, seconds in samples.items()}


def ratio(above: list[float], below: list[float]) -> float:
    """The median over rounds."""
    return median(a / b for a, b in zip(above, below, strict=True))


def bandwidth(device: torch.device, copy: bool = False) -> float:
    """Bytes a second at best: reading, or reading and writing."""
    source = torch.ones((2048 if device.type == "cuda" else 256) * MIB // 4, device=device)
    target = torch.empty_like(source)
    call = (lambda: target.copy_(source)) if copy else source.sum
    return (1 + copy) * source.nbytes / min(take_turns({"": call}, 10, device)[""])


def on_this_gpu() -> dict[str, str]:
    """The environment for a program that takes no --device: it sees only the current GPU."""
    index = torch.cuda.current_device()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    own = visible.split(",")[index] if visible else str(index)
    return os.environ | {"CUDA_VISIBLE_DEVICES": own}


def measured(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    for device in args:
        if isinstance(device, torch.device):
            pick_device(device)  # a new process starts on the first GPU
    result = function(*args)
    if torch.cuda.is_initialized():
        return result, torch.cuda.max_memory_allocated() / MIB
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak / (MIB if sys.platform == "darwin" else 1024)


def alone(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The result of a call in a fresh process, and that process's peak memory in MiB."""
    # A fork server is small. A child of this process would inherit its peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(measured, function, *args).result()
