"""Which implementation of each operation a model runs.

An operation is defined by its PyTorch reference implementation. A kernel stands in for it only
while the two give the same results (runtime/agreement.py), so after an edit the reference runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import isbuiltin
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from nanolook.errors import require
from nanolook.kernels import (
    attention,
    copies,
    cross_entropy,
    linear,
    probes,
    quantized,
    rmsnorm,
    rope,
    rounding,
    store,
    swiglu,
    top_k,
)
from nanolook.kernels.fast_paths import C_KERNELS, TRITON_KERNELS, usable
from nanolook.kernels.kv import KV, CachedKV
from nanolook.kernels.mask import Mask, RingBuffer, Rule, TextMask, TreeMask
from nanolook.kernels.quantized_weight import Quantized
from nanolook.kernels.runtime import agreement
from nanolook.kernels.runtime.agreement import Definition, Probe, Site
from nanolook.kernels.runtime.launch import is_supported
from nanolook.kernels.runtime.reach import reach

Function = Callable[..., Any]


class Operation(NamedTuple):
    reference: Function
    kernels: dict[str, Function]  # by fast path; the first that is turned on runs
    probe: Probe | None = None  # with none, the kernels are trusted
    classes: tuple[type, ...] = ()  # of the arguments whose methods the reference calls


def _operations() -> dict[str, Operation]:
    """This is a function so that it sees a reference that was replaced at run time."""
    matmuls: dict[str, Function] = {"pack": linear.linear_c, "onednn": linear.linear_onednn}
    loss_chunked = cross_entropy.head_loss_chunked
    kl_chunked = cross_entropy.head_kl_chunked
    return {
        "float_linear": Operation(F.linear, matmuls if isbuiltin(F.linear) else {}),
        "quantize": Operation(rounding.quantize, {"pack": rounding.quantize_c}, probes.quantize),
        "quantized_linear": Operation(
            quantized.quantized_linear,
            {"pack": quantized.quantized_linear_c},
            probes.quantized_linear,
            classes=(Quantized,),
        ),
        "quantized_embedding": Operation(
            quantized.quantized_embedding,
            {"pack": quantized.quantized_embedding_c},
            probes.quantized_embedding,
        ),
        "rms_norm": Operation(
            rmsnorm.rms_norm,
            {"rmsnorm": rmsnorm.rms_norm_triton, "c": rmsnorm.rms_norm_c},
            probes.rms_norm,
        ),
        "swiglu": Operation(
            swiglu.swiglu, {"swiglu": swiglu.swiglu_triton, "c": swiglu.swiglu_c}, probes.swiglu
        ),
        "rotation": Operation(rope.rotation, {}),
        "rope": Operation(rope.rope, {"rope": rope.rope_triton, "c": rope.rope_c}, probes.rope),
        "store": Operation(
            store.store, {"rope": store.store_triton, "c": store.store_c}, probes.store
        ),
        "attention": Operation(
            attention.tree_attention,
            {"attention": attention.tree_attention_triton, "c": attention.tree_attention_c},
            probes.attention,
            classes=(CachedKV, RingBuffer, Rule, TextMask, TreeMask),
        ),
        "pick": Operation(copies.pick, {"c": copies.pick_c}, probes.pick),
        "scatter": Operation(copies.scatter, {"c": copies.scatter_c}, probes.scatter),
        "interleave": Operation(copies.interleave, {"c": copies.interleave_c}, probes.interleave),
        "top_k": Operation(top_k.top_k, {"c": top_k.top_k_c}, probes.top_k),
        "head_loss": Operation(
            cross_entropy.head_loss,
            {"cross_entropy": cross_entropy.head_loss_triton, "chunked_loss": loss_chunked},
            probes.head_loss,
        ),
        "head_kl": Operation(
            cross_entropy.head_kl,
            {"cross_entropy": kl_chunked, "chunked_loss": kl_chunked},
            probes.head_kl,
        ),
    }


def _choose(name: str, operation: Operation, fast: frozenset[str]) -> Function:
    reference, kernels, probe, classes = operation
    path = next((path for path in kernels if path in fast), None)
    if path is None or probe is None:
        return kernels[path] if path else reference
    site = agreement.triton_site() if path in TRITON_KERNELS else Site(is_c=path in C_KERNELS)
    definition = Definition(reference, probe, classes)
    agrees = agreement.may_stand_in(name, kernels[path], definition, site)
    return kernels[path] if agrees else reference


def _choose_for_text(operation: Operation) -> Function:
    """Whole texts take causal.py's shortcuts under every `--kernels`, if those still agree."""
    definition = Definition(operation.reference, probes.attention, operation.classes)
    shortcut = attention.tree_attention_causal
    # Both sides call PyTorch's attention, so a patch to that reaches them alike.
    why = agreement.objection(shortcut, definition, Site(), watches_libraries=False)
    if not why:
        return shortcut
    require(
        agreement.objection(probes.textbook_attention, definition, Site(), watches_libraries=False),
        "an edit to attention in kernels/causal.py applies only to whole texts, so decoding would "
        "differ from training; make it in tree_attention too, or for every call of sdpa",
    )
    agreement.report("attention", why)
    return operation.reference


def _code_version() -> object:
    """It is replaced whenever an implementation, or anything that one calls, is assigned."""
    return reach(_operations, _choose_for_text).version


class Ops:
    """Shared by all the modules of one model, which reach every kernel through it."""

    float_linear: Callable[..., Tensor]
    quantize: Callable[..., list[Tensor]]
    quantized_linear: Callable[..., Tensor]
    quantized_embedding: Callable[..., Tensor]
    rms_norm: Callable[..., tuple[Tensor, Tensor]]
    swiglu: Callable[..., Tensor]
    rotation: Callable[..., Tensor]
    rope: Callable[..., Tensor]
    store: Callable[..., None]
    attention: Callable[..., Tensor]
    pick: Callable[..., Tensor]
    scatter: Callable[..., None]
    interleave: Callable[..., Tensor]
    top_k: Callable[..., tuple[Tensor, Tensor]]
    head_loss: Callable[..., Tensor]
    head_kl: Callable[..., Tensor]

    def __init__(self) -> None:
        self.chosen: dict[str, Callable[..., Any]] = {}  # by `use`, and not by a user
        self.packed_dtype: torch.dtype | None = None  # of the weights, when `tune` packed them
        self.cache_format = "float"  # or "int8"
        self.use(frozenset())

    def use(self, fast: frozenset[str]) -> None:
        """Turns on these fast paths. An operation that a user has assigned is left as it is."""
        self.fast = usable(fast)
        operations = _operations()
        for name, operation in operations.items():
            if name not in self.chosen or getattr(self, name) is self.chosen[name]:
                self.chosen[name] = _choose(name, operation, self.fast)
                setattr(self, name, self.chosen[name])
        self._text_attention = _choose_for_text(operations["attention"])
        self._version = _code_version()

    def refresh(self) -> None:
        """Chooses again if a reference, a kernel or a helper of theirs has been assigned since."""
        if not torch.compiler.is_compiling() and self._version is not _code_version():
            self.use(self.fast)

    @contextmanager
    def without_triton(self) -> Iterator[None]:
        """For calls in shapes that will not come again, since Triton may build anew for each."""
        before = vars(self).copy()
        try:
            if self.fast & TRITON_KERNELS:
                self.chosen = self.chosen.copy()
                self.use(self.fast - TRITON_KERNELS)
            yield
        finally:
            vars(self).update(before)

    @property
    def attends_in_triton(self) -> bool:
        """That kernel reads only the cells in use. Other code needs a mask over all the cells."""
        is_kernel = self.attention is self.chosen["attention"] is not attention.tree_attention
        return "attention" in self.fast and is_kernel

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        multiply = self.quantized_linear if isinstance(weight, Quantized) else self.float_linear
        return multiply(x, weight, bias)

    def top_k_on_host(self, logits: Tensor, k: int) -> tuple[ndarray, ndarray]:
        """`top_k`, as arrays. From a GPU, their contents arrive with the next sync."""
        if self.top_k is top_k.top_k_c and is_supported(logits) and logits.is_contiguous():
            return top_k.top_k_arrays(logits, k)
        tokens, probs = (each.to("cpu", non_blocking=True) for each in self.top_k(logits, k))
        return tokens.numpy(), probs.numpy()

    def attend(self, q: Tensor, kv: KV, mask: Mask, q_sink: Tensor | None = None) -> Tensor:
        """`tree_attention`, by the fastest way that this mask allows."""
        if isinstance(mask, TextMask):
            is_assigned = self.attention is not self.chosen["attention"]
            return (self.attention if is_assigned else self._text_attention)(q, kv, mask, None)
        if mask.only is None or self.attention is attention.tree_attention_c:
            return self.attention(q, kv, mask, q_sink)
        only = torch.arange(len(q), device=q.device)[:, None], mask.only
        q_sink = None if q_sink is None else q_sink[only]
        out = self.attention(q[only], kv, mask.narrowed, q_sink)
        return torch.zeros_like(q).index_put_(only, out)
