"""Which implementation of each operation a model runs: the meaning of `--kernels`."""

import importlib.util
import os
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.errors import require
from nanolook.kernels import attention, cross_entropy, linear, rmsnorm, rope, swiglu

TRITON_KERNELS = frozenset({"rmsnorm", "swiglu", "rope", "attention", "cross_entropy"})
# pack: fused and packed weights. graphs: static decode steps. chunked_loss: cross_entropy's
# chunks, in PyTorch. onednn: float32 products on a CPU, for weights that are not packed.
FAST_PATHS = TRITON_KERNELS | {"pack", "graphs", "chunked_loss", "onednn"}


def fast_paths(kernels: str, device: torch.device) -> frozenset[str]:
    """`auto`, `triton`, `torch`, or exactly the fast paths in a list such as `rmsnorm,pack`."""
    cuda, installed = device.type == "cuda", importlib.util.find_spec("triton") is not None
    if kernels == "torch":
        return frozenset()
    if kernels == "auto" and not (cuda and installed):
        return frozenset({"pack", "chunked_loss", "onednn"})
    if kernels in ("auto", "triton"):
        chosen = FAST_PATHS if cuda else FAST_PATHS - {"graphs"}
    else:
        chosen = frozenset(name.strip() for name in kernels.split(","))
    require(
        chosen <= FAST_PATHS,
        f"kernels {kernels!r} is unknown; use auto, triton, torch, or some of "
        + ",".join(sorted(FAST_PATHS)),
    )
    require(
        not chosen & TRITON_KERNELS
        or (installed and (cuda or os.environ.get("TRITON_INTERPRET") == "1")),
        "Triton kernels need triton and a GPU (or TRITON_INTERPRET=1); use --kernels auto",
    )
    return chosen


class Ops:
    """Shared by all the modules of one model."""

    def __init__(self) -> None:
        self.use(frozenset())

    def use(self, fast: frozenset[str]) -> None:
        self.fast = fast
        self.linear = linear.linear_onednn if "onednn" in fast else F.linear
        self.rms_norm = rmsnorm.rms_norm_triton if "rmsnorm" in fast else rmsnorm.rms_norm
        self.swiglu = swiglu.swiglu_triton if "swiglu" in fast else swiglu.swiglu
        self.rotation = rope.rotation
        self.rope: Callable[..., Tensor] = rope.rope_triton if "rope" in fast else rope.rope
        self.rope_store: Callable[..., None] = (
            rope.rope_store_triton if "rope" in fast else rope.rope_store
        )
        self.attention = (
            attention.tree_attention_triton if "attention" in fast else attention.tree_attention
        )
        self.cross_entropy = cross_entropy.cross_entropy
        if "cross_entropy" in fast:
            self.cross_entropy = cross_entropy.cross_entropy_triton
        elif "chunked_loss" in fast:
            self.cross_entropy = cross_entropy.cross_entropy_chunked

    def use_pairs(self) -> None:
        """For float32 queries and keys in the order of `rope.pair_up`."""
        self.rotation, self.rope = rope.rotation_paired, rope.rope_paired
        self.rope_store = partial(rope.rope_store, rope=rope.rope_paired)
