"""Which implementation of each operation a model runs: the meaning of `--kernels`.

An operation is defined by its PyTorch twin. A kernel only stands in for the twin that it was
written to match: once that twin is edited, the twin runs.
"""

import hashlib
import importlib.util
import inspect
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from nanolook.errors import notice_once, require
from nanolook.hardware import is_ampere
from nanolook.kernels import (
    attention,
    copies,
    cross_entropy,
    linear,
    rmsnorm,
    rope,
    store,
    swiglu,
    tables,
    top_k,
)
from nanolook.kernels.causal import causal_attention
from nanolook.kernels.mask import Mask, TextMask, TreeMask
from nanolook.kernels.runtime import build
from nanolook.kernels.runtime.jit import failure_of
from nanolook.kernels.runtime.launch import is_supported

TRITON_KERNELS = frozenset({"rmsnorm", "swiglu", "rope", "attention", "cross_entropy"})
# For decoding. pack: packed weights, and their products. c: the model's other C kernels.
# tables: the drafter's, which run on the host beside a GPU too. cache16: K/V in the weights' dtype.
C_KERNELS = frozenset({"pack", "c", "replay", "tables", "cache16"})
# graphs: static decode steps. chunked_loss: cross_entropy's chunks, in PyTorch.
# onednn: float32 products on a CPU, for weights that are not packed.
FAST_PATHS = TRITON_KERNELS | C_KERNELS | {"graphs", "chunked_loss", "onednn"}
# Of the source that the kernels match. After editing a twin and its kernels alike, renew its entry.
FINGERPRINTS = {
    "rms_norm": "71cc4a88",
    "swiglu": "8a7190d4",
    "rope": "46eadbe2",
    "store": "555dfebd",
    "tree_attention": "ce32aeca",
    "head_loss": "638d8742",
    "head_kl": "a2c78697",
    "pick": "196b8cb9",
    "interleave": "990021b6",
    "likeliest": "11864f67",
    "attend": "71f9b4c8",
    "greedy": "8b9e643a",
    "tables": "57dd5cd9",
}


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


@cache
def _fingerprint(*definitions: Any) -> str:
    try:  # given a function, getsource would look through a user's wrapper
        source = "".join(inspect.getsource(getattr(d, "__code__", d)) for d in definitions)
    except (OSError, TypeError):  # put there at run time
        return "unknown"
    return hashlib.sha256(source.encode()).hexdigest()[:8]


def matches(name: str, *definitions: Any) -> bool:
    return _fingerprint(*definitions) == FINGERPRINTS[name]


def _unedited(name: str, *definitions: Any) -> bool:
    found = _fingerprint(*definitions)
    if found != FINGERPRINTS[name]:
        notice_once(
            f"note: {name} in kernels/ was edited, so it runs in place of its fast kernel; once "
            f"the two agree again, set its fingerprint to {found} in kernels/ops.py"
        )
    return found == FINGERPRINTS[name]


def leaves_kv_to_kernels(*methods: Any) -> bool:
    """Whether these are Attention's own `forward` and `attend`, which only hand K/V on."""
    found = _fingerprint(*methods)
    if found != FINGERPRINTS["attend"]:
        notice_once(
            "note: Attention was edited, so the cache stays float32, like its queries; if your "
            f"code never reads K/V, set the fingerprint of attend to {found} in kernels/ops.py"
        )
    return found == FINGERPRINTS["attend"]


class Ops:
    """Shared by all the modules of one model, which reach every kernel through it."""

    def __init__(self) -> None:
        self._chosen: dict[str, Callable[..., Any]] = {}
        self.use(frozenset())

    def use(self, fast: frozenset[str]) -> None:
        """Picks these fast paths. An operation that a user has assigned stays theirs."""
        own = {name: op for name, op in self._operations() if op is not self._chosen.get(name)}
        self._choose(usable(fast))
        self._chosen = {name: op for name, op in self._operations() if name not in own}
        vars(self).update(own)

    def _operations(self) -> list[tuple[str, Callable[..., Any]]]:
        return [(name, op) for name, op in vars(self).items() if callable(op)]

    def _choose(self, fast: frozenset[str]) -> None:
        self.fast = fast
        self.linear: Callable[..., Tensor] = F.linear
        self.rms_norm: Callable[..., tuple[Tensor, Tensor]] = rmsnorm.rms_norm
        self.swiglu: Callable[..., Tensor] = swiglu.swiglu
        self.rotation = rope.rotation
        self.rope: Callable[..., Tensor] = rope.rope
        self.store: Callable[..., None] = store.store
        self.attention: Callable[..., Tensor] = attention.tree_attention
        self.pick: Callable[..., Tensor] = copies.pick
        self.interleave: Callable[..., Tensor] = copies.interleave
        self.likeliest: Callable[..., tuple[Tensor, Tensor]] = top_k.likeliest
        self.head_loss: Callable[..., Tensor] = cross_entropy.head_loss
        self.head_kl: Callable[..., Tensor] = cross_entropy.head_kl
        self.record: Callable[..., None] = tables.record
        self.grow: Callable[..., tables.Guesses] = tables.grow
        self.absorb: Callable[..., None] = tables.absorb

        if "onednn" in fast:
            self.linear = linear.linear_onednn
        if "pack" in fast:
            self.linear = linear.linear_c
        if fast & {"rmsnorm", "c"} and _unedited("rms_norm", self.rms_norm):
            self.rms_norm = rmsnorm.rms_norm_triton if "rmsnorm" in fast else rmsnorm.rms_norm_c
        if fast & {"swiglu", "c"} and _unedited("swiglu", self.swiglu):
            self.swiglu = swiglu.swiglu_triton if "swiglu" in fast else swiglu.swiglu_c
        if fast & {"rope", "c"} and _unedited("rope", self.rope):
            self.rope = rope.rope_triton if "rope" in fast else rope.rope_c
        if fast & {"rope", "c"} and _unedited("store", self.store):
            self.store = store.store_triton if "rope" in fast else store.store_c
        self.causal = _unedited("tree_attention", self.attention, inspect.getmodule(TreeMask))
        if "c" in fast and self.causal:
            self.attention = attention.tree_attention_c
        if "attention" in fast and self.causal:
            self.attention = attention.tree_attention_triton
        if "c" in fast and _unedited("pick", self.pick):
            self.pick = copies.pick_c
        if "c" in fast and _unedited("interleave", self.interleave):
            self.interleave = copies.interleave_c
        if "c" in fast and _unedited("likeliest", self.likeliest):
            self.likeliest = top_k.likeliest_c
        if "tables" in fast and _unedited("tables", tables):
            self.record = tables.record_c
            self.grow = tables.grow_c
            self.absorb = tables.absorb_c
        if fast & {"cross_entropy", "chunked_loss"} and _unedited("head_loss", self.head_loss):
            triton = "cross_entropy" in fast
            self.head_loss = partial(cross_entropy.head_loss_chunked, triton=triton)
        if fast & {"cross_entropy", "chunked_loss"} and _unedited("head_kl", self.head_kl):
            self.head_kl = cross_entropy.head_kl_chunked

    @property
    def _attention_is_ours(self) -> bool:
        """A user has neither edited nor assigned it."""
        return self.causal and self.attention is self._chosen.get("attention")

    @property
    def attends_in_triton(self) -> bool:
        """That kernel reads only the slots in use. Other code needs a mask of rows x all slots."""
        return "attention" in self.fast and self._attention_is_ours

    def send_likeliest(self, logits: Tensor, k: int) -> tuple[ndarray, ndarray]:
        """`likeliest`, on the host. From a GPU, they have arrived once it is next waited for."""
        if self.likeliest is top_k.likeliest_c and is_supported(logits) and logits.is_contiguous():
            return top_k.likeliest_arrays(logits, k)
        tokens, shares = (each.to("cpu", non_blocking=True) for each in self.likeliest(logits, k))
        return tokens.numpy(), shares.numpy()

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, mask: Mask, q_sink: Tensor | None = None
    ) -> Tensor:
        """`tree_attention`, by the fastest way that this mask allows."""
        if isinstance(mask, TextMask):
            if self._attention_is_ours:
                if mask.stride > 1:  # no flash kernel takes that without a mask
                    return attention.tree_attention(q, keys, values, mask)
                return causal_attention(q, keys, values, mask.start, mask.nodiag, mask.window)
            return self.attention(q, keys, values, mask, None)
        if mask.only is None or self.attention is attention.tree_attention_c:
            return self.attention(q, keys, values, mask, q_sink)
        only = torch.arange(len(q), device=q.device)[:, None], mask.only
        q_sink = None if q_sink is None else q_sink[only]
        out = self.attention(q[only], keys, values, mask.narrowed, q_sink)
        return torch.zeros_like(q).index_put_(only, out)
