"""A snapshot of all that some Python code can read, quick enough to compare before every step.

From some roots and the globals of the code that ran, it follows each attribute that this code
names, and every item of a container.
"""

import array
import ctypes
import dis
import gc
import io
import pickle
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import is_dataclass
from functools import cache, cached_property, partial
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanolook.kernels.runtime import packed
from nanolook.kernels.runtime.hooks import GLOBAL_HOOKS
from nanolook.kernels.runtime.observer import Ran, is_library
from nanolook.kernels.runtime.packed import Packed
from nanolook.kernels.runtime.read_only import ReadOnly
from nanolook.kernels.runtime.slots import References, Slot, Slots, attributes_of

ATOMS = {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device}
SEQUENCES = list, deque, set
_REGISTRIES = "_modules", "_parameters", "_buffers"
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}  # watch.py sees to a module's hooks
_LEFT_OUT = set(map(id, [sys.modules, *GLOBAL_HOOKS]))
_COMPUTES_NAMES = {"getattr", "vars", "attrgetter", "__dict__"}
_NUMPYS = np.ndarray, np.random.Generator, np.random.RandomState, np.random.BitGenerator
_BUFFERS = array.array, bytearray, ctypes._SimpleCData, ctypes.Array
_UNREADABLE = Iterator, torch.jit.ScriptModule
_CALL_DEPTH = 3  # a name alone leads to ever more code that is never called
_CACHED = type(cache(id))
_IMPORT = dis.opmap["IMPORT_NAME"]
# Only where a tensor lies counts, since a recording reads its numbers anew at every step.
_PLACE: Any = Tensor.data_ptr, Tensor.numel, Tensor.stride


class Values:
    def __init__(
        self, roots: Iterable[object], ran: Collection[Ran], without: Container[Slot] = ()
    ) -> None:
        self.reached: dict[int, Any] = {}  # by id
        self.slots = Slots()
        self.tensors: list[Tensor] = []  # plain ones; a packed weight's numbers never change
        self._packed: list[tuple[Packed, list[Any]]] = []  # with their states
        self._packed_assignments = packed.assignments
        self._parts: list[Tensor] = []  # of quantized weights, which never change either
        self._instances: list[object] = []  # whose class may change
        self._functions: list[types.FunctionType] = []  # that have run
        self._holders: list[object] = []  # of references that only the garbage collector can list
        self._sequences: list[Any] = []
        self._opaque: list[Any] = []  # whose state is numbers, and not references
        self._codes = {id(each.code) for each in ran}
        self._names = {name for each in ran for name in _names_in(each.code)}
        own = [each.code for each in ran if not each.is_library]
        self._takes_any_name = any(_COMPUTES_NAMES.intersection(code.co_names) for code in own)
        # As in `getattr(flags, "gain", 1)`, these may name what does not exist yet.
        self._strings = {name for code in own for name in _strings_in(code)}
        self._without = without
        self._waiting = list(roots)
        for code, names in ran:
            owner = code.co_qualname.partition(".")[0]
            classes = [owner] if isinstance(names.get(owner), type) else []
            self._watch(names, names.keys() & {*code.co_names, *classes})
            if "globals" in code.co_names:
                self._watch(names, _strings_in(code))
            if _IMPORT in code.co_code[::2]:
                self._waiting += map(sys.modules.get, code.co_names)
        with torch._C.DisableTorchFunction():
            self._walk()
            # A CUDA graph copies a number from the host only once, as it is captured.
            if any(tensor.is_cuda for tensor in self.tensors):
                self._opaque += [each for each in self.tensors if each.is_cpu and not each.dim()]
        self._classes = self._find_classes()
        self._references = References(self._functions, self._holders)
        self._numbers = self._find_numbers()

    def changed(self) -> bool:
        """The numbers come last, since a tensor that has been packed has no address."""
        if self.slots.changed() or self._find_classes() != self._classes:
            return True
        if self._references.changed() or self._packed_changed():
            return True
        return self._find_numbers() != self._numbers

    @cached_property
    def storages(self) -> set[object]:
        """Of all the tensors that were reached."""
        panels = [state[0] for _, state in self._packed]
        return {each.untyped_storage() for each in (*self.tensors, *panels, *self._parts)}

    def _find_classes(self) -> list[type]:
        return list(map(type, self._instances.copy()))  # `Slots.changed` says why it copies

    def _packed_changed(self) -> bool:
        assignments = packed.assignments
        if assignments == self._packed_assignments:
            return False
        for weight, old in self._packed:
            new = _state_of_packed(weight)
            if len(new) != len(old) or any(map(is_not, new, old)):
                return True
        self._packed_assignments = assignments
        return False

    def _find_numbers(self) -> list[Any]:
        """What is compared by equality."""
        with torch._C.DisableTorchFunction():
            places = [list(map(measure, self.tensors)) for measure in _PLACE]
            states = list(map(_state, self._opaque))
        return [places, states, list(map(len, self._sequences))]

    # Finding the values.

    def _walk(self) -> None:
        while self._waiting:
            value = self._waiting.pop()
            if type(value) not in ATOMS and id(value) not in self.reached:
                self.reached[id(value)] = value
                self._visit(value)

    def _watch(self, items: dict[Any, Any], keys: Collection[Any], new_keys: bool = False) -> None:
        if self._without:
            keys = [key for key in keys if (id(items), key) not in self._without]
        if keys or new_keys:
            self._waiting += self.slots.add(items, keys, new_keys)

    def _watch_named(self, items: dict[str, Any], module: object, new_keys: bool = False) -> None:
        """The attributes of a Python module, a class or a function, which `module` defines."""
        keys = self._names & items.keys()
        if not is_library(module):
            keys |= set() if new_keys else self._strings
            keys |= set(filter(partial(_is_data, items), items)) if self._takes_any_name else set()
        self._watch(items, keys, new_keys)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            self._watch_named(vars(value), vars(value).get("__name__"))
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind is Packed:
            self._packed.append((value, _state_of_packed(value)))
            self._waiting += self._packed[-1][1][2:]
        elif issubclass(kind, ReadOnly):
            self._parts += value.parts
            self._watch(vars(value), vars(value).keys() - value.PARTS, new_keys=True)
        elif issubclass(kind, torch.jit.ScriptModule):
            self._opaque.append(value)
        elif not (id(value) in _LEFT_OUT or issubclass(kind, types.CodeType | io.IOBase)):
            self._visit_instance(value)

    def _visit_class(self, kind: type) -> None:
        if kind.__module__ != "builtins":
            self._watch_named(attributes_of(kind), kind.__module__, new_keys=True)
            self._waiting += kind.__bases__

    def _visit_function(self, function: types.FunctionType) -> None:
        if id(function.__code__) in self._codes:
            self._functions.append(function)
            self._waiting += function.__closure__, function.__defaults__, function.__kwdefaults__
            self._watch_named(vars(function), function.__module__)
        else:
            self._watch(vars(function), self._names & vars(function).keys())

    def _visit_instance(self, value: Any) -> None:
        kind = type(value)
        attributes = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
        self._waiting.append(kind)
        if issubclass(kind, nn.Module):
            self._instances.append(value)
            for registry in map(vars(value).__getitem__, _REGISTRIES):
                self._watch(registry, registry, new_keys=True)
        elif issubclass(kind, Tensor):
            self._instances.append(value)
            self.tensors += [value] if _has_memory(value) else []
        elif issubclass(kind, dict):
            self._watch(value, dict.keys(value), new_keys=True)
            self._holders += [value] if issubclass(kind, OrderedDict) else []  # for its order
        elif issubclass(kind, weakref.ref):
            self._waiting.append(value())
        elif kind in weakref.ProxyTypes:
            self._waiting.append(value.__repr__.__self__)
        elif _is_opaque(kind):
            self._opaque.append(value)
        else:  # a list, a cell, a bound method, an instance with slots, and so on
            self._hold(value, attributes)
        if attributes is not None:
            names = attributes.keys() if self._takes_any_name else self._names & attributes.keys()
            names = names - _BOOKKEEPING if issubclass(kind, nn.Module) else names
            self._watch(attributes, names, new_keys=True)

    def _hold(self, value: Any, attributes: object) -> None:
        held = [each for each in gc.get_referents(value) if each is not attributes]
        self._waiting += held
        if is_dataclass(value) and attributes is not None and len(held) == 1:
            self._instances.append(value)  # it holds only its class, and this is quicker
        elif not _has_fixed_references(value):
            self._holders.append(value)
        if isinstance(value, SEQUENCES):
            self._sequences.append(value)


def with_callees(model: nn.Module, hooks: Iterable[object], ran: Iterable[Ran]) -> list[Ran]:
    """This code, less the libraries, and the user's functions that it could call by name."""
    roots = [*hooks, *set(map(type, model.modules()))]
    found = {id(each.code): each for each in ran if not each.is_library}
    for _ in range(_CALL_DEPTH):
        reached = Values(roots, found.values()).reached.values()
        functions = [each for each in reached if type(each) is types.FunctionType]
        # So many classes have these methods that the name says nothing.
        named = [each for each in functions if not each.__name__.startswith(("__", "forward"))]
        new = {id(each.code): each for each in map(Ran.of, named) if each.is_users}
        if new.keys() <= found.keys():
            break
        found |= new
    return list(found.values())


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield code.co_name  # as `__call__` is, it may be called without being named
    yield from code.co_names
    yield from _strings_in(code)


def _strings_in(code: types.CodeType) -> list[str]:
    return [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]


def _is_data(attributes: dict[str, Any], name: str) -> bool:
    return not name.startswith("__") and type(attributes[name]) in (*ATOMS, *SEQUENCES, dict, tuple)


def _state_of_packed(weight: Packed) -> list[Any]:
    """Its panels, its class, and the attributes that a user has given it."""
    added = [each for name, each in vars(weight).items() if name not in Packed.__annotations__]
    return [vars(weight).get("panels"), type(weight), *added]


def _has_fixed_references(value: Any) -> bool:
    """A function's cache keeps its entries in a dict too, and reorders the rest as it is read."""
    is_descriptor = hasattr(type(value), "__get__") and type(value).__module__ == "builtins"
    return is_descriptor or isinstance(value, tuple | types.BuiltinFunctionType | _CACHED)


def _is_opaque(kind: type) -> bool:
    return issubclass(kind, (*_NUMPYS, *_BUFFERS, *_UNREADABLE))


def _has_memory(tensor: Tensor) -> bool:
    """It is one block of numbers, and no subclass keeps those somewhere else."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def _state(value: Any) -> object:
    """One that cannot be read always counts as changed."""
    if isinstance(value, Tensor):
        return value.item()
    if isinstance(value, _BUFFERS):
        return bytes(value)
    return object() if isinstance(value, _UNREADABLE) else pickle.dumps(value)
