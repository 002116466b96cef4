"""A weight kept only in the form that its matmul reads fastest: the panels of linear.c.

It stays the parameter that it was, under the same name. Any use but a matmul or a lookup first
turns it back into a plain one, so code that reads, changes or trains it is right, and only slower.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nanolook.errors import notice_once
from nanolook.kernels.runtime import build
from nanolook.kernels.runtime.jit import cdiv
from nanolook.kernels.runtime.launch import FLOATS, is_supported, run_kernel
from nanolook.kernels.runtime.memory import big_zeros

# Questions that need none of a tensor's numbers.
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "requires_grad", "grad")
METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
METADATA |= {Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__, Tensor.requires_grad_}


class Packed(nn.Parameter):
    """It changes class in place, as PyTorch's lazy parameters do, so tied weights stay tied."""

    unpacked = 0  # how many have been, in this process
    panels: Tensor

    @classmethod
    def convert(cls, weight: Tensor, panels: Tensor) -> None:
        # One number stands for them all. It is NaN, so that nothing can read it unnoticed.
        weight.data = torch.full((), math.nan, dtype=torch.float32).expand(weight.shape)
        weight.__class__ = cls
        cast(Packed, weight).panels = panels

    def unpack(self) -> nn.Parameter:
        notice_once("note: a packed weight was used outside its matmul; it is unpacked, and slower")
        Packed.unpacked += 1
        values = _unpacked(self.panels, self.shape)
        del self.panels
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.data = values
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and (rows := embedding_c(*args, **kwargs)) is not NotImplemented:
            return rows
        if func not in METADATA:
            for each in tree_leaves((args, kwargs)):
                if type(each) is cls:
                    each.unpack()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        rebuild, parts = self.__reduce_ex__(0)
        return rebuild(*parts)

    def __reduce_ex__(self, protocol: object) -> Any:
        """A copy is packed too, so that it computes the same, and this one stays packed."""
        with torch.inference_mode(False):
            # A view would take the memory of all the model's panels with it.
            panels = big_zeros(self.panels.shape, self.panels.dtype, "cpu").copy_(self.panels)
        return _from_panels, (panels, self.shape, self.requires_grad)


@torch.inference_mode(False)
def _unpacked(panels: Tensor, shape: torch.Size) -> Tensor:
    outputs, inputs = shape
    padded = panels.transpose(1, 2).flatten(2).flatten(0, 1)
    return panels.new_empty(shape, dtype=torch.float32).copy_(padded[:outputs, :inputs])


@torch.inference_mode(False)
def _from_panels(panels: Tensor, shape: torch.Size, requires_grad: bool) -> nn.Parameter:
    """A pickle may be opened on a GPU, or on a CPU whose kernels read other panels."""
    has_kernels = panels.is_cpu and build.library()
    if not (has_kernels and panels.shape == _panels_shape(shape, panels.dtype)):
        return nn.Parameter(_unpacked(panels, shape), requires_grad)
    weight = nn.Parameter(torch.zeros((), dtype=torch.float32).expand(shape), requires_grad)
    Packed.convert(weight, nn.Parameter(panels, requires_grad=False))
    return weight


def embedding_c(ids: Tensor, weight: Tensor, max_norm: float | None = None, **_: Any) -> Any:
    """F.embedding, or NotImplemented. Its other options only shape the gradient."""
    if type(weight) is not Packed or max_norm or torch.is_grad_enabled():
        return NotImplemented
    if not is_supported(ids, dtype=torch.int64) or ids.dim() > 2:
        return NotImplemented
    tokens, width = weight.shape
    out = torch.empty(*ids.shape, width, dtype=torch.float32, device="cpu")
    run_kernel("embedding", [out], [ids, weight.panels], tokens)
    return out


def _panels_shape(shape: torch.Size, dtype: torch.dtype) -> tuple[int, int, int, int]:
    library: Any = build.library()
    panel = ctypes.c_long.in_dll(library, "panel_outputs").value
    chunk = ctypes.c_long.in_dll(library, "chunk_inputs").value
    together = 2 if dtype == torch.bfloat16 else 1
    outputs, inputs = shape
    return cdiv(outputs, panel), cdiv(inputs, chunk) * chunk // together, panel, together


def matmul_unit(weight: Tensor) -> str:
    """What multiplies by it: a CPU's bfloat16 "matrices" or "pairs", or else its kind of device."""
    if isinstance(weight, Packed) and weight.panels.dtype == torch.bfloat16:
        library: Any = build.library()
        for unit in ("matrices", "pairs"):
            if ctypes.c_bool.in_dll(library, f"has_{unit}").value:
                return unit
    return weight.device.type


def can_pack(weights: Sequence[Tensor]) -> bool:
    return all(each.dtype in FLOATS and is_supported(each, dtype=each.dtype) for each in weights)


def pack_all(weights: Sequence[Tensor]) -> None:
    """One at a time, so that each frees its old memory before the next is read."""
    sizes = [math.prod(_panels_shape(w.shape, w.dtype)) * w.itemsize for w in weights]
    with torch.inference_mode(False):
        parts = big_zeros([sum(sizes)], torch.uint8, "cpu").split(sizes)
        for weight, part in zip(weights, parts, strict=True):
            panels = part.view(weight.dtype).view(_panels_shape(weight.shape, weight.dtype))
            run_kernel("pack", [panels], [weight.data.contiguous()])
            Packed.convert(weight, nn.Parameter(panels, requires_grad=False))
