"""A weight kept only in the form that its matmul reads fastest: the panels of linear.c.

It stays the parameter that it was, under the same name. A use that needs its numbers, other than a
matmul or a lookup, first turns it back into a plain one. So code that reads, changes or trains it
is right, and decoding/tuning.py packs it again afterwards.
"""

import copy
import ctypes
import math
import traceback
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves

from nanolook.errors import notice_once
from nanolook.kernels.runtime import build
from nanolook.kernels.runtime.jit import cdiv
from nanolook.kernels.runtime.launch import FLOATS, empty, is_supported, run_kernel
from nanolook.kernels.runtime.memory import big_zeros
from nanolook.kernels.runtime.placeholder import make_placeholder, unnoticed

# Calls that need none of a tensor's numbers.
_PROPERTIES = "shape ndim dtype itemsize device is_cpu is_cuda layout requires_grad grad is_leaf"
_METHODS = "dim size numel nelement __len__ element_size is_floating_point requires_grad_"
METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
METADATA |= {getattr(Tensor, name).__set__ for name in ("requires_grad", "grad")}
METADATA |= {getattr(Tensor, name) for name in _METHODS.split()}
_GET_DATA = vars(torch._C.TensorBase)["data"].__get__


@dataclass
class _History:
    """What is known about the memory that a weight was unpacked into."""

    aliases: list[weakref.ref[Tensor]]  # they can be packed again along with the weight
    is_read_by_model: bool  # and so the next step would unpack it again


# How often any packed weight has had an attribute set. While it stands still, none has changed.
assignments = 0
_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()  # by storage


class Packed(nn.Parameter):
    """It changes class in place, as PyTorch's lazy parameters do, so tied weights stay tied.

    What `detach` gives is a packed alias, so that `state_dict()` unpacks nothing. A weight and its
    aliases are unpacked together, into the same memory.
    """

    panels: Tensor  # they are never written again
    _plain_class: type[Tensor]
    _source: Tensor | None  # the weight, if this is an alias
    _aliases: list[weakref.ref[Tensor]]

    @classmethod
    def convert(cls, tensor: Any, panels: Tensor, source: Any = None) -> Any:
        make_placeholder(tensor, tensor.shape)
        tensor._plain_class = type(tensor)
        tensor.__class__ = cls
        tensor.panels = panels
        tensor._source = source
        tensor._aliases = []
        if source is not None:
            source._aliases = [ref for ref in source._aliases if ref() is not None]
            source._aliases.append(weakref.ref(tensor))
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        global assignments
        super().__setattr__(name, value)
        assignments += 1

    def __delattr__(self, name: str) -> None:
        global assignments
        super().__delattr__(name)
        assignments += 1

    def unpack(self) -> Tensor:
        weight = self._weight
        history = _History(weight._aliases, not torch.is_grad_enabled() and _is_in_forward())
        if history.is_read_by_model:
            notice_once("note: the model uses a packed weight outside its matmul, which is slower")
        with torch._C._DisableFuncTorch():  # under `torch.func`, the values must outlive the call
            values = _unpacked(self.panels, self.shape)
            _histories[values.untyped_storage()] = history
            for each in (weight, self, *(ref() for ref in history.aliases)):
                if type(each) is Packed:
                    each._become(values)
        return self

    @property
    def _weight(self) -> "Packed":
        """`swap_tensors` may have put another tensor where the source was."""
        source = self._source
        return source if type(source) is Packed and source.panels is self.panels else self

    def _become(self, values: Tensor) -> None:
        self.__class__ = self._plain_class  # type: ignore[assignment]
        del self.panels, self._plain_class, self._source, self._aliases
        with unnoticed():
            self.data = values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        if func is F.embedding:
            if (rows := embedding_c(*args, **kwargs)) is not NotImplemented:
                return rows
            if not kwargs.get("max_norm"):  # that option writes to the weight
                args = first, readable(args[1]), *args[2:]
        if func in METADATA:
            if func is Tensor.requires_grad_:  # PyTorch calls this when it adopts a parameter
                first._plain_class = nn.Parameter
            with torch._C.DisableTorchFunctionSubclass(), unnoticed():
                return func(*args, **kwargs)
        if func is Tensor.detach:
            with torch._C.DisableTorchFunctionSubclass(), unnoticed():
                return cls.convert(func(first), first.panels, first._weight)
        if func is Tensor.clone and not (kwargs or first.requires_grad):
            return cls.convert(_blank(first.shape), first.panels)
        for each in tree_leaves((args, kwargs)):
            if type(each) is cls:
                each.unpack()
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        if func == _GET_DATA:
            _histories[result.untyped_storage()].aliases.append(weakref.ref(result))
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        values = _unpacked(self.panels, self.shape)
        return repr(values.as_subclass(self._plain_class).requires_grad_(self.requires_grad))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self._plain_class is Tensor:
            return copy.deepcopy(self.unpack(), memo)
        rebuild, parts = self.__reduce_ex__(0)
        return rebuild(*parts)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A parameter's copy is packed too, so that it computes the same, and this stays packed."""
        if self._plain_class is Tensor:  # a saved state_dict must open without this class
            return self.unpack().__reduce_ex__(protocol)
        with torch.inference_mode(False):
            # A view would take the memory of all the model's panels with it.
            panels = big_zeros(self.panels.shape, self.panels.dtype, "cpu").copy_(self.panels)
        return _from_panels, (panels, self.shape, self.requires_grad)


def _is_in_forward() -> bool:
    call = nn.Module._call_impl.__code__
    return any(frame.f_code is call for frame, _ in traceback.walk_stack(None))


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, panels: Any) -> Tensor:
        """Token by token, a graph would hold a copy for each token if they were not shared."""
        if hasattr(panels, "last_copy") and (storage := panels.last_copy()) is not None:
            return _blank([0]).set_(storage, 0, weight.shape, (weight.shape[1], 1))
        values = _unpacked(panels, weight.shape)
        panels.last_copy = weakref.ref(values.untyped_storage())
        return values

    @staticmethod
    def backward(ctx: Any, dvalues: Tensor) -> tuple[Tensor, None]:
        return dvalues, None


def readable(weight: Tensor) -> Tensor:
    """For a pass with gradients, a copy of a packed weight, which lives as long as the graph."""
    if type(weight) is not Packed or not torch.is_grad_enabled():
        return weight
    is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return weight if is_traced else _Copy.apply(weight, weight.panels)


@torch.inference_mode(False)
def _blank(shape: Sequence[int]) -> Tensor:
    return torch.empty_strided(shape, [0] * len(shape), dtype=torch.float32, device="cpu")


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
    weight = nn.Parameter(_blank(shape), requires_grad)
    return Packed.convert(weight, nn.Parameter(panels, requires_grad=False))


def embedding_c(ids: Tensor, weight: Tensor, max_norm: float | None = None, **_: Any) -> Any:
    """F.embedding, or NotImplemented. Its other options only shape the gradient."""
    if type(weight) is not Packed or max_norm or torch.is_grad_enabled():
        return NotImplemented
    if not is_supported(ids, dtype=torch.int64) or ids.dim() > 2:
        return NotImplemented
    tokens, width = weight.shape
    out = empty(*ids.shape, width)
    run_kernel("embedding", [out], [ids, weight.panels], tokens)
    return out


def _panels_shape(shape: torch.Size, dtype: torch.dtype) -> tuple[int, int, int, int]:
    library: Any = build.library()
    panel = ctypes.c_long.in_dll(library, "panel_outputs").value
    chunk = ctypes.c_long.in_dll(library, "chunk_inputs").value
    together = 2 if dtype == torch.bfloat16 else 1
    outputs, inputs = shape
    return cdiv(outputs, panel), cdiv(inputs, chunk) * chunk // together, panel, together


def unit_for(weight: Tensor) -> str:
    """What multiplies by it: a CPU's bfloat16 "matrices" or "pairs", or else its kind of device."""
    if isinstance(weight, Packed) and weight.panels.dtype == torch.bfloat16:
        library: Any = build.library()
        for unit in ("matrices", "pairs"):
            if ctypes.c_bool.in_dll(library, f"has_{unit}").value:
                return unit
    return weight.device.type


def can_pack(weights: Sequence[Tensor]) -> bool:
    return all(each.dtype in FLOATS and is_supported(each, dtype=each.dtype) for each in weights)


def was_unpacked(weight: Tensor) -> bool:
    return weight.untyped_storage() in _histories


def is_read_by_model(weight: Tensor) -> bool:
    return was_unpacked(weight) and _histories[weight.untyped_storage()].is_read_by_model


def _known_aliases(weight: Tensor) -> list[Tensor]:
    history = _histories.get(weight.untyped_storage())
    held = [ref() for ref in history.aliases] if history else []
    plain = [each for each in held if type(each) is Tensor and each is not weight]
    return [each for each in plain if each.dtype == weight.dtype and each.is_set_to(weight)]


def is_shared(weight: Tensor) -> bool:
    """Whether something could write to its memory, and would not follow it into panels."""
    storage = weight.untyped_storage()
    is_borrowed = not (storage.resizable() or was_unpacked(weight))  # as from a numpy array
    if is_borrowed or storage.is_shared():
        return True
    known = [weight, *_known_aliases(weight)]
    tensors = torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` counts too
    return tensors > len(known) or any(map(_is_lent, known))


@torch.inference_mode(False)
def _is_lent(tensor: Any) -> bool:
    """Whether C++ code holds this very tensor, as DLPack does. Autograd's accumulator may."""
    accumulators = [get_gradient_edge(tensor)] if tensor.requires_grad else []
    return tensor._use_count() > 1 + len(accumulators)


@torch.inference_mode(False)
def pack_all(weights: Sequence[Tensor], narrow: torch.dtype = torch.float32) -> None:
    """A float32 weight is stored in the dtype `narrow`, if that holds its values exactly.

    They are taken one at a time, so that each frees its old memory before the next is read.
    """
    dtypes = [narrow if _fits(weight.data, narrow) else weight.dtype for weight in weights]
    shapes = list(map(_panels_shape, (weight.shape for weight in weights), dtypes))
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
    parts = big_zeros([sum(sizes)], torch.uint8, "cpu").split(sizes)
    for weight, part, dtype, shape in zip(weights, parts, dtypes, shapes, strict=True):
        panels = nn.Parameter(part.view(dtype).view(shape), requires_grad=False)
        run_kernel("pack", [panels], [weight.data.to(dtype).contiguous()])
        aliases = _known_aliases(weight)
        Packed.convert(weight, panels)
        for alias in aliases:
            Packed.convert(alias, panels, source=weight)


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    return values.dtype == torch.float32 != dtype and values.to(dtype).float().equal(values)
