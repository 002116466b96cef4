"""The meaning of `--kernels`: which fast paths are asked for, and which of them can run here."""

import importlib.util
import os
from functools import cache, partial

import torch

from nanolook.errors import notice_once, require
from nanolook.hardware import is_ampere
from nanolook.kernels import swiglu
from nanolook.kernels.runtime import build
from nanolook.kernels.runtime.jit import failure_of

TRITON_KERNELS = frozenset({"rmsnorm", "swiglu", "rope", "attention", "cross_entropy"})
# These have no backward pass, so they serve only decoding and scoring.
C_KERNELS = frozenset(
    {
        "pack",  # packed weights, and their matmuls
        "c",  # the model's other C kernels
        "replay",  # a step's C calls, recorded once and then run as one
        "tables",  # the default drafter's tables, which stay on the host beside a GPU too
        "cache16",  # K/V in the weights' 16-bit dtype
    }
)
_PYTORCH_PATHS = frozenset(
    {
        "graphs",  # decode steps in fixed shapes, captured as CUDA graphs
        "chunked_loss",  # the loss, a few tokens at a time
        "onednn",  # float32 matmuls on a CPU, for weights that are not packed
    }
)
FAST_PATHS = TRITON_KERNELS | C_KERNELS | _PYTORCH_PATHS


def fast_paths(kernels: str, device: torch.device) -> frozenset[str]:
    """`auto`, `triton`, `torch`, or exactly the fast paths in a list such as `rmsnorm,pack`."""
    cuda = device.type == "cuda"
    if kernels == "torch":
        return frozenset()
    if kernels == "auto" and not cuda:
        chosen = C_KERNELS | {"chunked_loss", "onednn"}
    elif kernels in ("auto", "triton"):
        chosen = FAST_PATHS - {"c", "replay"} - (set() if cuda else {"graphs"})
    else:
        chosen = frozenset(name.strip() for name in kernels.split(","))
    require(
        chosen <= FAST_PATHS,
        f"kernels {kernels!r} is unknown; use auto, triton, torch, or some of "
        + ",".join(sorted(FAST_PATHS)),
    )
    if chosen & TRITON_KERNELS and (why := _why_no_triton(device)):
        require(kernels == "auto", f"Triton kernels {why}; use --kernels auto")
        notice_once(f"note: Triton kernels {why}, so PyTorch's run in their place")
        chosen -= TRITON_KERNELS
    return chosen - (C_KERNELS - {"tables"}) if cuda else chosen


def _why_no_triton(device: torch.device) -> str | None:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not (importlib.util.find_spec("triton") and (device.type == "cuda" or interpreted)):
        return "need triton and a GPU (or TRITON_INTERPRET=1)"
    if device.type != "cuda":
        return None
    if not is_ampere(device):
        return f"need an Ampere GPU or newer, and this is a {torch.cuda.get_device_name(device)}"
    return _launch_failure(device)


@cache
def _launch_failure(device: torch.device) -> str | None:
    """Triton compiles its launcher from C at the first launch, so only a launch can tell."""
    one = torch.ones(1, device=device)
    failure = failure_of(partial(swiglu.swiglu_triton, one, one))
    return failure and f"cannot be built ({failure})"


def usable(fast: frozenset[str]) -> frozenset[str]:
    """Builds the C kernels if they are asked for, and leaves them out if that fails."""
    return fast - C_KERNELS if fast & C_KERNELS and not build.library() else fast
