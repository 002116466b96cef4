"""Ways to measure time, memory bandwidth and peak memory."""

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
MIN_SECONDS = 1e-9  # keeps a speed finite when no step was timed


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def take_turns(
    calls: Mapping[str, Call], repeats: int, device: torch.device
) -> dict[str, list[float]]:
    """Each call's seconds in every round, after one round to warm up.

    The calls alternate, so that a busy moment on the machine slows them all alike.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + repeats):
        for name, call in calls.items():
            started = now(device)
            call()
            samples[name].append(now(device) - started)
    return {name: seconds[1:] for name, seconds in samples.items()}


def ratio(above: list[float], below: list[float]) -> float:
    """The median of the rounds' ratios."""
    return median(a / b for a, b in zip(above, below, strict=True))


def bandwidth(device: torch.device, copy: bool = False) -> float:
    """The most bytes a second that the device reads, or with `copy` reads and writes."""
    mib = 2048 if device.type == "cuda" else 256  # too large for the chip's caches
    source = torch.ones(mib * MIB // 4, device=device)
    target = torch.empty_like(source)
    call = (lambda: target.copy_(source)) if copy else source.sum
    moved = 2 * source.nbytes if copy else source.nbytes
    return moved / min(take_turns({"": call}, 10, device)[""])


def current_gpu_env() -> dict[str, str]:
    """The environment for a program that takes no --device: it sees only the current GPU."""
    index = torch.cuda.current_device()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    own = visible.split(",")[index] if visible else str(index)
    return os.environ | {"CUDA_VISIBLE_DEVICES": own}


def measured(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The result of a call, and this process's peak memory in MiB."""
    for device in args:
        if isinstance(device, torch.device):
            pick_device(device)  # a new process starts on the first GPU
    result = function(*args)
    if torch.cuda.is_initialized():
        return result, torch.cuda.max_memory_allocated() / MIB
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak / (MIB if sys.platform == "darwin" else 1024)


def in_new_process(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """`measured` in a child of a small fork server. Our own child would inherit our peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(measured, function, *args).result()
