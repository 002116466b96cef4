"""Tensors that compute their numbers at each use, and so must refuse a write: it would be lost."""

from operator import is_
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nanolook.kernels.runtime.operators import written


def as_view_of(base: Tensor) -> torch.inference_mode:
    """PyTorch needs a view to be an inference tensor only if its base is one."""
    return torch.inference_mode(base.is_inference())


class ReadOnly(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    PARTS: tuple[str, ...] = ()  # the attributes that hold the tensors it computes them from

    @property
    def parts(self) -> list[Tensor]:
        return [vars(self)[name] for name in self.PARTS]

    def read(self) -> Tensor:
        """Its numbers, as a plain tensor."""
        raise NotImplementedError

    def refuse(self, what: str) -> NoReturn:
        """Raises an error which says that it cannot be `what`."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in written(func, args, kwargs or {}):
            if isinstance(each, ReadOnly):
                each.refuse("changed")
        plain, options = tree_map_only(ReadOnly, lambda each: each.read(), (args, kwargs or {}))
        result = func(*plain, **options)
        if func.is_view and isinstance(args[0], ReadOnly):
            with as_view_of(args[0]):
                return tree_map_only(Tensor, lambda view: _View(view, args[0]), result)
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Any) -> None:
        """Only its dtype can change in this way."""
        if not (type(new) is type(self) and self.PARTS and all(map(is_, new.parts, self.parts))):
            self.refuse("changed")
        vars(torch._C.TensorBase)["data"].__set__(self, new)

    # PyTorch would look for the numbers in its memory.
    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy(force=force)
        array.flags.writeable = False
        return array

    def share_memory_(self) -> NoReturn:
        self.refuse("shared")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse("shared")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.read()!r})"


class _View(ReadOnly):
    _numbers: Tensor
    _source: ReadOnly

    def __new__(cls, numbers: Tensor, source: ReadOnly) -> "_View":
        like: Any = {"dtype": numbers.dtype, "device": numbers.device}
        view = cls._make_wrapper_subclass(cls, numbers.shape, numbers.stride(), **like)
        view._numbers = numbers
        view._source = source
        return view

    def read(self) -> Tensor:
        return self._numbers

    def refuse(self, what: str) -> NoReturn:
        self._source.refuse(what)
