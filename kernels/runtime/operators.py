"""How PyTorch's operators are seen, told apart and called again by a recording."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from nanolook.kernels.runtime.activations import Place, Resolve
from nanolook.kernels.runtime.observer import unobserved
from nanolook.kernels.runtime.recording import Diverged, Replay, fits, leaves, mapped

aten = torch.ops.aten
RESHAPES = {aten.view.default, aten.unflatten.int, aten.flatten.using_ints, aten.to.dtype}
CONSTANT = aten.lift_fresh.default  # `torch.tensor` passes what it has made through this
# PyTorch's own tag is missing on these.
_DYNAMIC_SHAPES = {
    aten.where.default,
    aten.nonzero_numpy.default,
    aten.repeat_interleave.self_Tensor,
}
_SWAPS_MEMORY = "aten::set_", "aten::resize_", "aten::resize_as_"
# These get at a tensor's memory without calling an operator.
_READ_NAMES = "tolist numpy data_ptr untyped_storage storage apply_ map_ __array__ __dlpack__"
_READ_NAMES += " __repr__ __format__ __reduce_ex__ __deepcopy__"
_READS = {getattr(Tensor, name) for name in _READ_NAMES.split()}
_READS.add(vars(torch._C.TensorBase)["data"].__set__)
_READ_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_INDEXES = {Tensor.__getitem__, Tensor.__setitem__}
_TO_NUMBER = {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__}
# Every layer calls these. They are only views of a contiguous tensor, and quicker if not seen.
_HEAD_VIEWS = {Tensor.unflatten, Tensor.flatten}


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, on_operator: Callable[..., Any]) -> None:
        super().__init__()
        self.on_operator = on_operator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch imports its compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return unobserved(self.on_operator, func, args, kwargs or {})


class _Reads(TorchFunctionMode):
    def __init__(self, on_read: Callable[[str], None]) -> None:
        self.on_read = on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _reads(func, args, kwargs or {}):
            self.on_read(func.__name__)
        if func in _HEAD_VIEWS and type(args[0]) is Tensor and args[0].is_contiguous():
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _reads(func: Any, args: Any, kwargs: Any) -> bool:
    if func in _READ_LISTS:
        return _lists_tensors([*args, *kwargs.values()])
    if func in _INDEXES:
        return _lists_tensors(args[1] if isinstance(args[1], tuple) else args[1:2])
    if func in _TO_NUMBER:  # no operator is seen if PyTorch itself asks, as in `FloatTensor([x])`
        return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    return func in _READS


def _lists_tensors(arguments: Any) -> bool:
    lists = [each for each in arguments if isinstance(each, tuple | list)]
    return any(isinstance(each, Tensor) for each in leaves(lists))


@contextmanager
def seeing(on_operator: Callable[..., Any], on_read: Callable[[str], None]) -> Iterator[None]:
    """`on_operator(operator, args, kwargs)` runs in place of each. `on_read(name)` runs first."""
    with _Reads(on_read), _Operators(on_operator):
        yield


@contextmanager
def unseen() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextmanager
def without_modes() -> Iterator[None]:
    """As `unseen`, for a user's code, in which a packed or a quantized weight must still work."""
    C: Any = torch._C
    functions = [C._pop_torch_function_stack() for _ in range(C._len_torch_function_stack())]
    operators = [C._pop_torch_dispatch_stack(None) for _ in range(C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(operators):
            C._push_on_torch_dispatch_stack(mode)
        for mode in reversed(functions):
            C._push_on_torch_function_stack(mode)


@contextmanager
def noting_dynamic_shapes() -> Iterator[list[Any]]:
    """Lists the operators whose results have a shape that depends on numbers."""
    found = []

    def note(operator: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(operator, torch._ops.OpOverload) and has_dynamic_shape(operator, args):
            found.append(operator)
        return operator(*args, **kwargs)

    with _Operators(note):
        yield found


def as_view(operator: Any, args: Any, kwargs: Any) -> Any:
    """What the operator gives, if that is a view whose place depends on no tensor's numbers."""
    if (
        not getattr(operator, "is_view", False)
        or not is_plain(args[0])
        or _is_placed(operator, args)
    ):
        return None
    result = operator(*args, **kwargs)
    storage = args[0].untyped_storage()
    return result if all(each.untyped_storage() is storage for each in leaves(result)) else None


def _is_placed(operator: Any, args: Any) -> bool:
    """Whether a tensor says where a view starts, as it can in `narrow`."""
    takes_its_like = operator.overloadpacket.__name__.endswith("_as") or operator is aten.to.other
    return not takes_its_like and any(isinstance(each, Tensor) for each in args[1:])


def is_plain(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return bool(tensor.is_cpu) and is_dense and not is_lazy


def is_recordable(operator: Any, args: Any, kwargs: Any, result: Any) -> bool:
    if not isinstance(operator, torch._ops.OpOverload) or operator._schema.name in _SWAPS_MEMORY:
        return False
    if not all(isinstance(each, Tensor | Number | None) for each in leaves(result)):
        return False
    tensors = [each for each in leaves([args, kwargs, result]) if isinstance(each, Tensor)]
    return all(map(is_plain, tensors)) and not (operator.is_view and _is_placed(operator, args))


def written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments whose numbers it changes."""
    if torch.Tag.inplace_view in operator.tags:
        return []
    arguments = operator._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    names = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    return [each for each in leaves([*map(given.get, names)]) if isinstance(each, Tensor)]


def has_dynamic_shape(operator: Any, args: Any) -> bool:
    if operator is aten.index.Tensor:
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    return torch.Tag.dynamic_output_shape in operator.tags or operator in _DYNAMIC_SHAPES


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


@cache
def _with_out(operator: Any) -> Any:
    """The same operator with an argument `out`, if it is pointwise and there is one."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments]

    packet = operator.overloadpacket
    overloads = [getattr(packet, name) for name in packet.overloads()]
    wanted = [*signature(operator), ("out", "Tensor")]
    found = (each._op for each in overloads if signature(each) == wanted)
    return next(found, None) if torch.Tag.pointwise in operator.tags else None


def instruction(
    operator: Any, arguments: Any, results: list[Any], resolve: Resolve
) -> Callable[[Replay], None]:
    """Calls an operator.

    Each of `results` is a place to copy a tensor to, or None to ignore one. Or it is a Python
    number that the model went on with, and that must therefore be the same again.
    """
    args, kwargs = mapped(resolve, Place, arguments)
    wanted = mapped(resolve, Place, results)
    if len(wanted) == 1 and isinstance(wanted[0], Tensor) and (into := _with_out(operator)):
        return lambda _: into(*args, **kwargs, out=wanted[0])
    call = partial(operator._op, *args, **kwargs)

    def run(_: Replay) -> None:
        found = leaves(call())
        if len(found) != len(wanted):
            raise Diverged
        for result, place in zip(found, wanted, strict=True):
            if isinstance(place, Tensor) and fits(result, place):
                place.copy_(result)
            elif place is not None and (isinstance(place, Tensor) or result != place):
                raise Diverged

    return run
