"""Finds the Python state that a forward pass can read, without running it. Weights are excluded: each call reads them.

A function reaches its globals, closure and defaults. An object reaches the attributes, its class's included, whose
names occur in a reached function. A container reaches all its elements.
"""

import array
import dis
import logging
import os
import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial, partialmethod
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ..core._compat import get_global_hooks, get_hooks
from .snapshot import SCALAR_TYPES, Snapshot
from .tracer import UnsupportedModel

# The code of these packages and of the standard library is assumed to depend only on its arguments.
_LIBRARIES = {"torch", "numpy", "fe_fast"}
_NONDETERMINISTIC_MODULES = {"random", "secrets", "time", "datetime", "numpy.random"}
# Code that uses one of these can read any attribute.
_REFLECTION_NAMES = {"getattr", "attrgetter", "vars", "__dict__", "asdict", "astuple"}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# Special methods that no expression in a forward pass calls on an existing object.
_LIFECYCLE_METHODS = {*_CONSTRUCTORS, "__init_subclass__", "__del__", "__repr__", "__str__"}
_LIFECYCLE_METHODS |= {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__"}
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_STATELESS_BASES = {"object", "ABC", "Generic", "Module"}
_MODULE_ATTRIBUTES = vars(nn.Module())
# The dictionaries of Parameters, buffers and children. Those of hooks are ordered dictionaries.
_MODULE_REGISTRIES = [name for name, value in _MODULE_ATTRIBUTES.items() if type(value) is dict]
# The attributes through which each kind of wrapper holds its target.
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    staticmethod | classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    partial | partialmethod: ("func", "args", "keywords"),
}


class _CodeNames(NamedTuple):
    attributes: frozenset[str]  # all names and string constants
    globals: frozenset[str]
    imports: frozenset[str]


def take_snapshot(modules: Iterable[nn.Module], method_name: str = "forward") -> Snapshot:
    """Records what `method_name` of the modules can read.

    Raises:
        UnsupportedModel: If that includes state which cannot be recorded, such as a random number generator.
    """
    return _Search(list(modules), method_name).run()


class _Search:
    def __init__(self, roots: list[nn.Module], method_name: str) -> None:
        self._snapshot = Snapshot()
        self._root_ids = set(map(id, roots))
        self._pending: list[Any] = list(roots)
        self._visited: dict[int, Any] = {}  # keeps each value alive, so that its id is not reused
        self._names = {"forward", "__wrapped__", method_name}
        self._uses_reflection = False
        # (object or class, its attributes that are not recorded yet)
        self._namespaces: list[tuple[Any, set[str]]] = []

    def run(self) -> Snapshot:
        for hooks in get_global_hooks():
            self._snapshot.record_key_count(hooks)
        while self._pending:
            while self._pending:
                value = self._pending.pop()
                if not isinstance(value, SCALAR_TYPES) and id(value) not in self._visited:
                    self._visited[id(value)] = value
                    self._visit_value(value)
            for owner, unrecorded in self._namespaces:
                names = unrecorded & self._names
                if self._uses_reflection and not isinstance(owner, ModuleType):
                    names |= {name for name in unrecorded if self._is_data_attribute(owner, name)}
                unrecorded -= names
                self._record_attributes(owner, names)
        return self._snapshot

    def _visit_value(self, value: Any) -> None:
        if isinstance(value, Tensor | logging.Logger) or _is_own_object(value):
            return  # the tracer refuses to read the value of a tensor
        if isinstance(value, Iterator | random.Random | np.random.Generator | np.random.RandomState):
            if not hasattr(value, "writelines"):  # a file is also an iterator
                _raise_nondeterministic(f"a {type(value).__name__}")
            return
        for wrapper_type, attributes in _WRAPPERS.items():
            if isinstance(value, wrapper_type):
                self._pending += [getattr(value, attribute) for attribute in attributes]
                return
        if isinstance(value, ModuleType):
            self._visit_python_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            if isinstance(value, FunctionType):
                self._visit_function(value)
            self._visit_contents(value)
            self._visit_attributes(value)

    def _visit_python_module(self, module: ModuleType) -> None:
        if module.__name__ in _NONDETERMINISTIC_MODULES:
            _raise_nondeterministic(f"the module {module.__name__}")
        if module is os:
            self._pending.append(os.environ)
        elif not _is_library(module):
            self._namespaces.append((module, set(vars(module))))

    def _visit_class(self, cls: type) -> None:
        self._pending += cls.__mro__[1:]
        if _is_library(cls):
            return
        attributes = vars(cls)
        self._snapshot.record_length(attributes)
        methods = {name for name in attributes if name.startswith("__") and isinstance(attributes[name], FunctionType)}
        self._record_attributes(cls, methods - _LIFECYCLE_METHODS)
        self._namespaces.append((cls, {name for name in attributes if not name.startswith("__")}))

    def _visit_function(self, function: FunctionType) -> None:
        if function is os.getenv:
            self._pending.append(os.environ)
        if _is_library_name(function.__globals__.get("__name__", ""), function.__code__.co_filename):
            return
        names = _collect_names(function.__code__)
        self._names |= names.attributes
        self._uses_reflection |= not names.attributes.isdisjoint(_REFLECTION_NAMES)
        scope = function.__globals__
        global_values = [self._snapshot.record_entry(scope, name) for name in names.globals]
        if "random" in names.attributes and any(value is np for value in global_values):
            _raise_nondeterministic("the module numpy.random")
        self._pending += global_values
        # The function may instantiate a class that it names.
        classes = [value for value in global_values if isinstance(value, type) and not issubclass(value, nn.Module)]
        self._pending += [getattr(cls, name, None) for cls in classes for name in _CONSTRUCTORS]
        for name in names.imports:
            self._pending += [sys.modules.get(name), sys.modules.get(f"{scope.get('__package__')}.{name}")]
        self._record_slot(function, "__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._record_slot(function, name)
        for cell in function.__closure__ or ():
            self._snapshot.record_result(partial(_read_cell, cell), partial(setattr, cell, "cell_contents"))
            self._pending.append(_read_cell(cell))

    def _visit_contents(self, value: Any) -> None:
        snapshot = self._snapshot
        if isinstance(value, dict):
            snapshot.record_elements(value)
            self._record_entries(value)
        elif isinstance(value, list | set | deque):
            snapshot.record_elements(value)
            self._pending += value
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, MappingProxyType):
            snapshot.record_length(value)
            self._pending += [snapshot.record_result(partial(value.get, key)) for key in value]
        elif isinstance(value, np.ndarray):
            snapshot.record_array(value)
            if value.dtype == object:
                self._pending += list(value.flat)
        elif isinstance(value, array.array | bytearray):
            snapshot.record_result(partial(bytes, value))
        elif isinstance(value, ContextVar):
            self._pending.append(snapshot.record_result(partial(value.get, None)))
        elif isinstance(value, weakref.ref):
            self._pending.append(value())

    def _visit_attributes(self, value: Any) -> None:
        cls = value.__class__  # of the target, if `value` is a weak proxy
        self._pending.append(cls)
        slots = [
            name
            for base in cls.__mro__
            if "__slots__" in vars(base)
            for name, attribute in vars(base).items()
            if isinstance(attribute, MemberDescriptorType)
        ]
        for name in slots:
            self._record_slot(value, name)
        if not cls.__dictoffset__ and not isinstance(value, threading.local):
            return
        if id(value) in self._root_ids:  # a cache may hold the snapshot under a weak reference to a root
            reference = weakref.ref(value)
            self._snapshot.record_result(lambda: type(reference()))
        else:
            self._snapshot.record_type(value)
        if isinstance(value, nn.Module):
            self._visit_torch_module(value)
        else:
            self._snapshot.record_result(partial(vars, value))  # each thread has its own for a threading.local
        self._snapshot.record_key_count(vars(value))

        # The methods of a library's class are not searched, so they may read any attribute.
        has_library_code = any(_is_library(base) and base.__name__ not in _STATELESS_BASES for base in cls.__mro__)
        names = {name for name in vars(value) if has_library_code and self._is_data_attribute(value, name)}
        self._record_attributes(value, names)
        self._namespaces.append((value, vars(value).keys() - names))

    def _visit_torch_module(self, module: nn.Module) -> None:
        for hooks in get_hooks(module):
            self._snapshot.record_key_count(hooks)
        for name in _MODULE_REGISTRIES:
            registry = vars(module)[name]
            if not isinstance(registry, dict):
                raise UnsupportedModel(f"{type(module).__name__} is compiled by TorchScript")
            self._visited[id(registry)] = registry
            self._record_entries(registry)
            if registry:  # deleting from a ModuleList replaces the dictionary
                self._snapshot.record_entry(vars(module), name)

    def _record_entries(self, mapping: dict[Any, Any]) -> None:
        self._snapshot.record_key_count(mapping)
        self._pending += [self._snapshot.record_entry(mapping, key) for key in mapping]

    def _record_attributes(self, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            if isinstance(owner, type):
                value = self._snapshot.record_result(partial(vars(owner).get, name), partial(setattr, owner, name))
            else:
                value = self._snapshot.record_entry(vars(owner), name)
            self._pending.append(value)

    def _record_slot(self, owner: Any, name: str) -> None:
        value = self._snapshot.record_result(partial(getattr, owner, name, None), partial(setattr, owner, name))
        self._pending.append(value)

    @staticmethod
    def _is_data_attribute(owner: Any, name: str) -> bool:
        """False for the methods of a class, and for the attributes that every `nn.Module` has."""
        if isinstance(owner, type):
            return not isinstance(vars(owner)[name], FunctionType)
        return not (isinstance(owner, nn.Module) and name in _MODULE_ATTRIBUTES)


def _raise_nondeterministic(source: str) -> None:
    raise UnsupportedModel(f"the model's code uses {source}, whose results can change with each call")


def _read_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned
        return None


def _is_own_object(value: Any) -> bool:
    """Whether `value` is an object such as an installed `FusedForward`, whose caches change with each call."""
    return str(type(value).__module__).startswith("fe_fast.") and not isinstance(value, nn.Module)


def _is_library(value: type | ModuleType) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    module = sys.modules.get(name)
    # A class that `exec` or a factory creates can have the name of a library's module, which does not define it.
    if (
        isinstance(value, type)
        and value.__flags__ & _HEAP_TYPE_FLAG
        and getattr(module, value.__name__, None) is not value
    ):
        return False
    return _is_library_name(name, getattr(module, "__file__", None))


def _is_library_name(module_name: str, file_name: str | None) -> bool:
    """A user's module can have the name of one in the standard library, such as `test` or `code`."""
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return not file_name or file_name.startswith(("<", sys.base_prefix, sys.base_exec_prefix))
    return package in _LIBRARIES


@lru_cache(maxsize=1024)
def _collect_names(code: CodeType) -> _CodeNames:
    """The names that `code` and its nested functions use."""
    instructions = list(dis.get_instructions(code))
    attributes = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    global_names = {instruction.argval for instruction in instructions if instruction.opname.endswith("_GLOBAL")}
    imports = {instruction.argval for instruction in instructions if instruction.opname.startswith("IMPORT_")}
    if "globals" in global_names:
        global_names |= attributes
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested = _collect_names(constant)
            attributes |= nested.attributes
            global_names |= nested.globals
            imports |= nested.imports
    return _CodeNames(frozenset(attributes), frozenset(global_names), frozenset(imports))
