"""The threads that C kernels run on: PyTorch's own, less any that another process is crowding.

Threads wait for each other hundreds of times a step, so one that shares its core holds up all.
The number of threads never changes a result.
"""

import ctypes
import math
import time
from functools import cache

import torch

WINDOW = 0.1  # seconds of running, to judge by
MIN_STALL = 2.5e-4  # seconds a thread; a call that lost less has only waited for them to wake
CROWDED = 0.25  # cores lost
FIRST_PAUSE = 0.25  # seconds with fewer threads; it doubles while the crowding lasts
LONGEST_PAUSE = 4.0


@cache
def openmp() -> ctypes.Array[ctypes.c_void_p] | None:
    """`OpenMP` in run.c. LLVM's and Intel's runtimes answer to GNU's name too.

    A preloaded runtime runs PyTorch's operators in place of the one that PyTorch is linked to.
    Whichever of the two pins the main thread first leaves the other with that one core.
    """
    names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
    # A lookup in the first searches the whole process, and in the second, what PyTorch links to.
    scopes = ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__)
    runtimes = [scope for scope in scopes if all(hasattr(scope, name) for name in names)]
    if not runtimes:
        return None
    loaded = max(runtimes, key=lambda runtime: runtime.omp_get_num_procs())
    return (ctypes.c_void_p * 3)(*(ctypes.cast(loaded[name], ctypes.c_void_p) for name in names))


class Threads:
    def __init__(self) -> None:
        self.limit = 1
        self.limited_until = 0.0
        self.pause = FIRST_PAUSE
        self.used = 1
        self.seconds = 0.0
        self.lost = 0.0  # core seconds
        self.total_s = 0.0  # in kernels

    def count(self) -> int:
        allowed = torch.get_num_threads() if openmp() else 1
        return min(allowed, self.limit) if time.monotonic() < self.limited_until else allowed

    def record(self, threads: int, seconds: float, core_seconds: float) -> None:
        """One call: how long it took, and how much time on a core its threads got."""
        self.total_s += seconds
        if threads != self.used:  # a window judges one number of threads
            self.used = threads
            self.seconds = self.lost = 0.0
        if threads == 1:
            return
        lost = threads * seconds - core_seconds
        self.lost += lost if lost > MIN_STALL * threads else 0.0
        self.seconds += seconds
        if self.seconds < WINDOW:
            return
        cores = self.lost / self.seconds
        self.seconds = self.lost = 0.0
        if cores > CROWDED:
            self.limit = max(threads - math.ceil(cores - CROWDED), 1)
            self.limited_until = time.monotonic() + self.pause
            self.pause = min(2 * self.pause, LONGEST_PAUSE)
        elif threads > self.limit:
            self.pause = FIRST_PAUSE
