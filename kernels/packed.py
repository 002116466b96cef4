"""A weight kept only in the form that its product reads fastest.

It stays the parameter that it was, under the same name. Any use but that product first turns it
back into a plain one, so code that reads, changes or trains it is right, and only slower.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nanolook.errors import notice_once

# Questions that need none of the weight's numbers.
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "requires_grad", "grad")
_METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_METADATA |= {Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__, Tensor.requires_grad_}


class Packed(nn.Parameter):
    """It changes class in place, as PyTorch's lazy parameters do, so tied weights stay tied."""

    product: Callable[[Tensor], Tensor]
    restore: Callable[[], Tensor]
    table: Tensor | None  # the rows as they were, for a weight that is an embedding too

    @classmethod
    def convert(
        cls,
        weight: Tensor,
        product: Callable[[Tensor], Tensor],
        restore: Callable[[], Tensor],
        table: Tensor | None = None,
    ) -> None:
        # One number stands for them all. It is NaN, so that nothing can read it unnoticed.
        weight.data = torch.full((), math.nan, dtype=torch.float32).expand(weight.shape)
        weight.__class__ = cls
        packed = cast(Packed, weight)
        packed.product = product
        packed.restore = restore
        packed.table = table

    def unpack(self) -> nn.Parameter:
        notice_once(
            "note: a packed weight was used outside its product; it is unpacked, and slower"
        )
        with torch.inference_mode(False):
            values = self.restore()
        del self.product, self.restore, self.table
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.data = values
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and not torch.is_grad_enabled() and not kwargs.get("max_norm"):
            ids, weight = args
            if weight.table is not None:
                return F.embedding(ids, weight.table).float()
        if func not in _METADATA:
            for each in tree_leaves((args, kwargs)):
                if type(each) is cls:
                    each.unpack()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return copy.deepcopy(self.unpack(), memo)
