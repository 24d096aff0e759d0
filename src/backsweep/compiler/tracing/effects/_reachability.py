"""The mutable Python objects that some functions can reach.

The search follows closures, globals and attributes, but only by names that the code which it has
met mentions. So a dataset or a model that a function merely sits beside costs nothing. It errs
towards too much: a name counts for every object, and in every branch.

The code of torch, the standard library and the like is not read. Of their objects it follows
everything, and of their modules the children and hooks.
"""

import array
import collections
import contextvars
import ctypes
import datetime
import functools
import gc
import logging
import os
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from backsweep import _torch
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.tracing.effects import _accessors
from backsweep.compiler.tracing.effects._accessors import Accessor
from backsweep.compiler.tracing.effects._bytecode import MUTATORS, mentions, uses_self
from backsweep.compiler.tracing.effects._refusals import (
    DATES,
    ENTROPY,
    PATH_WRITES,
    REFUSED,
    SET_CONTEXT,
    WRITES_FILE,
    Refusal,
    native_code,
)
from backsweep.compiler.tracing.effects._user_code import (
    LIBRARIES,
    is_cython,
    is_library,
    is_third_party,
    one_of_each_kind,
    package,
)

# Past this many items in all, containers are copied only if some code may write to one.
FEW_ITEMS = 128
# Past this many, code that writes is refused, unless the items are plain numbers or text.
MOST_ITEMS = 20_000
_BYTES_PER_ITEM = 1024

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, slice}
_ATOMS |= {torch.dtype, torch.device, torch.Size}
_TENSORS = {Tensor, nn.Parameter}
# What a tensor being traced answers in its own way, and not as the loop's tensor would.
TENSOR_QUERIES = {"requires_grad", "is_leaf", "is_meta", "storage", "untyped_storage"}
_ON_ACCESS = {"__getattr__", "__getattribute__", "__setattr__", "__get__", "__set__"}
_NOT_ON_USE = {"__init__", "__post_init__", "__new__", "__setstate__", "__getstate__", "__repr__"}


class Location(NamedTuple):
    accessor: Accessor
    value: Any
    name: str
    has_attributes: bool = False  # Its keys are attributes of what `name` names, or else globals.


class _ClassInfo(NamedTuple):
    """What the search needs to know of a class."""

    visit: Callable[..., None] | None
    own_classes: tuple[type, ...]  # the bases whose code is read
    has_library_base: bool  # of a module. Its code may call any child or attribute.
    keeps_state: bool  # That base is not torch.nn's, and may change any attribute's contents.
    has_slots: bool
    on_access: tuple[str, ...]  # the methods that Python calls without their being named
    on_use: tuple[str, ...]


class ReachableState:
    """Raises `Unsupported` at state that could not be put back, such as a generator's.

    Attributes:
        module_tables: the attributes of modules, which `module_names` name. They are most of a
            usual function's state, and are kept apart from `locations` to be compared all at once.
        reads_grad_mode: whether some code mentions `is_grad_enabled`.
        queries: those of `TENSOR_QUERIES` that some code mentions.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.locations: list[Location] = []
        self.module_tables, self.module_names = list[dict[str, Any]](), list[str]()
        self._queue: list[tuple[Any, str, bool]] = [(each, "it", True) for each in roots]
        self._seen: dict[int, bool] = {}  # whether as a used value
        self._kept: list[object] = []  # so that no id is used twice
        self._watched: set[int] = set()
        self._names: dict[str, bool] = {}
        self._new_names: dict[str, bool] = {}
        self._namespaces: list[tuple[Mapping[str, Any], object]] = []  # and whose methods they are
        self._instances: list[Mapping[str, Any]] = []  # the attributes of each
        self._large: list[tuple[Any, str]] = []
        self._tensors: list[tuple[Tensor, str]] = []  # that have no attributes as yet
        self._tensor_names, self._compared = set[str](), set[str]()
        self._members: list[dict[str, Any]] = []  # the parameters and buffers of modules
        self._items, self._may_write, self._reflects = 0, False, False
        self.reads_grad_mode = False
        try:
            self._follow_hooks(_torch.global_forward_hook_tables())
            self._search()
            self.queries = TENSOR_QUERIES & self._names.keys()
        except Unsupported:
            raise
        except Exception as error:  # an odd object, or a torch that keeps its hooks elsewhere
            raise Unsupported(f"the search for its side effects raised {error!r}") from error

    def _search(self) -> None:
        queue, seen = self._queue, self._seen
        while queue:
            while queue:
                value, name, is_used = queue.pop()
                if type(value) in _TENSORS:
                    self._tensor(value, name)
                    continue
                if type(value) in _ATOMS or (before := seen.get(id(value))) in (True, is_used):
                    continue
                seen[id(value)] = is_used
                self._kept.append(value)
                kind = _class_info(type(value))
                if kind.visit is not None:
                    kind.visit(self, value, name)
                if kind.own_classes:
                    self._instance(value, kind, is_used, is_new=before is None)
            self._revisit()
        if compared := self._compared & self._tensor_names:
            raise Unsupported(f"it asks whether a tensor is {min(compared)}, by identity")

    def _revisit(self) -> None:
        """Apply what the latest code has shown to the objects that were met before it."""
        if names := self._new_names:
            self._new_names = {}
            self._names.update(names)
            for namespace, owner in self._namespaces:
                self._follow_names(namespace, owner, names)
        while self._reflects and self._instances:
            self._queue += [(x, name, True) for name, x in self._instances.pop().items()]
        while self._may_write and self._large:
            self._open(*self._large.pop())
        while (self._may_write or self._compared) and self._members:
            self._add_namespace(self._members.pop())
        while self._may_write and self._tensors:
            self._attributes(*self._tensors.pop())

    def _watch(
        self, accessor: Accessor, value: Any, name: str, has_attributes: bool = False
    ) -> None:
        if id(value) not in self._watched:
            self._watched.add(id(value))
            self.locations.append(Location(accessor, value, name, has_attributes))

    def _follow(self, values: Iterable[Any], name: str) -> None:
        self._queue += [(each, name, True) for each in values if type(each) not in _ATOMS]

    def _follow_names(
        self, namespace: Mapping[str, Any], owner: object, names: Mapping[str, bool]
    ) -> None:
        for name in namespace.keys() & names.keys():
            self._follow_member(namespace[name], name, names[name], owner)

    def _follow_member(self, value: Any, name: str, is_used: bool, owner: object) -> None:
        self._queue.append((value, name, is_used))
        if owner is not None and hasattr(type(value), "__get__") and uses_self(value):
            self._queue.append((owner, type(owner).__name__, True))

    def _add_namespace(self, namespace: Mapping[str, Any], owner: object = None) -> None:
        self._namespaces.append((namespace, owner))
        if self._names:
            self._follow_names(namespace, owner, self._names)

    def _add_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._instances.append(attributes)
        self._add_namespace(attributes)

    def _follow_hooks(self, tables: Iterable[dict[int, Any]]) -> None:
        for table in filter(None, tables):
            self._watch(_accessors.MAPPING, table, "a module's hooks")
            self._follow(table.values(), "a hook")

    def _note_library(self, module: object) -> None:
        """Watch the global state of a library's module, such as the generator that it uses."""
        if module == "random":
            self._watch(_accessors.RANDOM, random.random.__self__, "random")  # type: ignore[attr-defined]
        elif module == "numpy":
            self._add_namespace({"random": np.random})
        elif str(module).startswith(("numpy.random", "scipy", "pandas")):
            self._watch(_accessors.RANDOM_STATE, np.random, "numpy.random")
        elif module == "os":
            self._add_namespace({"environ": os.environ})
        elif package(module) == "pathlib":
            self._add_namespace(PATH_WRITES)
        elif module == "secrets":
            raise Unsupported(ENTROPY.reason)

    def _refuse_member(self, module: object, name: str) -> None:
        if name in REFUSED.get(module, ()):
            self._refusal(REFUSED[module][name], name)

    def _refusal(self, refusal: Refusal, _: str) -> None:
        raise Unsupported(refusal.reason)

    def _tensor(self, tensor: Tensor, name: str) -> None:
        self._tensor_names.add(name)
        if not vars(tensor):
            self._tensors.append((tensor, name))
        elif id(vars(tensor)) not in self._watched:
            self._add_attributes(self._attributes(tensor, name))

    def _context_variable(self, variable: contextvars.ContextVar[Any], name: str) -> None:
        self._add_namespace(SET_CONTEXT)  # One that had no value could not be put back.
        self._follow([variable.get(None)], name)

    def _instance(self, value: Any, kind: _ClassInfo, is_used: bool, is_new: bool) -> None:
        """Visit an object whose class has code to read."""
        if is_new and not isinstance(value, nn.Module | type):
            name = type(value).__name__
            if attributes := self._attributes(value, name):
                self._add_attributes(attributes)
            if kind.has_slots:
                self.locations.append(Location(_accessors.SLOTS, value, name, True))
                self._add_attributes(_accessors.as_dict(_accessors.SLOTS.read(value)))
        for base in kind.own_classes:
            members = vars(base)
            if is_new:
                self._watch(_accessors.CLASS, base, base.__name__, True)
                self._add_namespace(members, value)
            for name in kind.on_use if is_used else kind.on_access:
                if name in members:
                    self._follow_member(members[name], name, True, value)

    def _class(self, value: type, name: str) -> None:
        kind = _class_info(value)
        self._note_library(value.__module__)
        if issubclass(value, datetime.date):
            self._add_namespace(DATES)
        for base in kind.own_classes:
            self._watch(_accessors.CLASS, base, base.__name__, True)
            self._add_namespace(members := vars(base))
            if self._seen[id(value)]:
                names = members.keys() & {*kind.on_use, *_NOT_ON_USE}
                self._follow([members[each] for each in names], name)

    def _module(self, module: nn.Module, _: str) -> None:
        if id(attributes := vars(module)) in self._watched:
            return
        self._watched.add(id(attributes))
        kind, name = _class_info(type(module)), type(module).__name__
        if any(hooks := _torch.forward_hook_tables(attributes)):
            self._follow_hooks(hooks)
        parameters, buffers, children = _torch.member_tables(attributes)
        if not isinstance(children, dict):  # TorchScript
            return
        self.module_tables += attributes, parameters, buffers, children
        self.module_names += [name] * 4
        self._members += filter(None, (parameters, buffers))
        self._add_attributes(attributes)
        if kind.has_library_base:
            own = attributes.values() if kind.keeps_state else filter(callable, attributes.values())
            self._follow((*children.values(), *own), name)
        else:
            self._add_attributes(children)
            self._queue.append((attributes.get("forward"), name, True))

    def _python_module(self, module: ModuleType, _: str) -> None:
        if package(module.__name__) in LIBRARIES:
            self._note_library(module.__name__)
            if refused := REFUSED.get(module.__name__):
                self._add_namespace(refused)
        else:
            self._watch(_accessors.MAPPING, vars(module), module.__name__, True)
            self._add_namespace(vars(module))

    def _function(self, function: FunctionType, _: str) -> None:
        code, globals_, queue = function.__code__, function.__globals__, self._queue
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if package(module := globals_.get("__name__")) in LIBRARIES:  # It may be a decorator's.
            self._note_library(module)
            self._refuse_member(module, function.__name__)
            for name, cell in cells:
                self._follow(filter(callable, _accessors.CELL.read(cell)), name)
            return
        if (found := mentions(code)).uses_entropy:
            raise Unsupported(
                f"{code.co_name} may draw from a spawned generator or one with no seed"
            )
        if "open" in found.globals and "open" not in globals_:
            self._refusal(WRITES_FILE, "open")
        for name, cell in cells:
            self._watch(_accessors.CELL, cell, name)
            is_used = found.variables.get(name, False)
            queue += [(each, name, is_used) for each in _accessors.CELL.read(cell)]
        queue += [(globals_.get(name), name, is_used) for name, is_used in found.globals.items()]
        queue += [(sys.modules.get(name), name, True) for name in found.imports]
        if function.__defaults__ or function.__kwdefaults__:
            defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
            self._follow(defaults, f"a default argument of {function.__name__}")
        if attributes := self._attributes(function, function.__name__):
            self._add_attributes(attributes)
        if found.sets_globals:
            self._watch(_accessors.MAPPING, globals_, "", True)
        for name, is_used in found.attributes.items():
            if self._names.get(name) not in (True, is_used):
                self._new_names[name] = is_used or self._new_names.get(name, False)
        self._compared |= found.compared
        self._may_write |= found.may_write
        self._reflects |= found.reflects
        self.reads_grad_mode |= "is_grad_enabled" in found.attributes

    def _method(self, method: MethodType, name: str) -> None:
        function, owner = method.__func__, method.__self__
        self._queue += [(function, name, True), (owner, name, uses_self(function))]

    def _builtin(self, function: BuiltinFunctionType, name: str) -> None:
        self._may_write |= function.__name__ in MUTATORS or function.__name__.startswith("__")
        self.reads_grad_mode |= function is torch.is_grad_enabled
        self._note_library(function.__module__)
        self._refuse_member(function.__module__, function.__name__)
        if is_third_party(function):
            self._native(function, name)
        if isinstance(function.__self__, contextvars.ContextVar) and function.__name__ == "set":
            self._refusal(SET_CONTEXT["set"], name)
        self._follow([function.__self__], name)

    def _native(self, _: object, name: str) -> None:
        self._refusal(native_code(name), name)

    def _container(self, value: Any, name: str) -> None:
        if isinstance(value, collections.defaultdict):  # A read may add to it.
            self._follow([value.default_factory], name)
        size = value.nbytes // _BYTES_PER_ITEM if isinstance(value, np.ndarray) else len(value)
        if self._may_write or self._items + size <= FEW_ITEMS:
            self._open(value, name)
        else:
            self._large.append((value, name))
            self._follow(one_of_each_kind(value), name)

    def _open(self, value: Any, name: str) -> None:
        if (accessor := _accessors.accessor_of(value)) is not None:
            self._watch(accessor, value, name)
        if accessor is None or not accessor.is_copied:
            items = _accessors.items(value)
            if self._items + len(items) <= MOST_ITEMS:
                self._items += len(items)
                self._follow(items, name)
            elif not _ATOMS.issuperset(map(type, items)):
                raise Unsupported(
                    f"it writes in place, and {name} holds too many objects to check for changes, "
                    f"with over {MOST_ITEMS:,} in all"
                )

    def _generator(self, value: Any, name: str) -> None:
        self._may_write = True  # It may be one of a long list.
        if isinstance(value, random.SystemRandom):
            raise Unsupported(f"it may draw random numbers from {name}")
        if isinstance(value, random.Random):
            self._watch(_accessors.RANDOM, value, name)
        elif isinstance(value, np.random.RandomState):
            self._watch(_accessors.RANDOM_STATE, value, name)
        else:
            self._watch(_accessors.BIT_GENERATOR, getattr(value, "bit_generator", value), name)

    def _iterator(self, value: Any, name: str) -> None:
        if getattr(value, "gi_frame", True) is not None and not getattr(value, "closed", False):
            raise Unsupported(
                f"it may advance {name}, an iterator or a holder of one ({type(value).__name__})"
            )

    def _reference(self, value: Any, name: str) -> None:
        is_proxy = type(value) in weakref.ProxyTypes
        self._follow([value.__repr__.__self__ if is_proxy else value()], name)

    def _library_object(self, value: Any, name: str) -> None:
        self._note_library(getattr(value, "__module__", None))
        if is_cython(type(value)) and is_third_party(value):
            self._native(value, name)
        if hasattr(type(value), "cache_info"):  # Its links must stay as they are.
            self._follow([value.__wrapped__], name)
            return
        attributes = self._attributes(value, type(value).__name__)
        self._tensor_names.update(key for key, x in attributes.items() if type(x) in _TENSORS)
        parts = (each for each in gc.get_referents(value) if not isinstance(each, type))
        if not _class_info(type(value)).own_classes:
            self._follow([*attributes.values(), *parts], name)
        elif callable(value):
            self._follow(parts, name)

    def _attributes(self, value: object, name: str) -> dict[str, Any]:
        if not (type(value).__dictoffset__ or isinstance(value, threading.local)):
            return {}
        self._watch(_accessors.MAPPING, attributes := vars(value), name, True)
        return attributes


_CONTAINERS = dict, list, tuple, set, frozenset, collections.deque, bytearray, array.array
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
_VISITS: list[tuple[Any, Callable[..., None] | None]] = [
    (Refusal, ReachableState._refusal),
    (contextvars.ContextVar, ReachableState._context_variable),
    ((ctypes.CDLL, ctypes._CFuncPtr), ReachableState._native),  # type: ignore[attr-defined]
    (nn.Module, ReachableState._module),
    (FunctionType, ReachableState._function),
    (MethodType, ReachableState._method),
    (BuiltinFunctionType, ReachableState._builtin),
    (ModuleType, ReachableState._python_module),
    (type, ReachableState._class),
    ((*_CONTAINERS, np.ndarray), ReachableState._container),
    (_GENERATORS, ReachableState._generator),
    ((weakref.ref, *weakref.ProxyTypes), ReachableState._reference),
    ((Tensor, np.generic, np.dtype, np.ufunc, logging.Logger, str, int, float), None),
]


def _classify(kind: type) -> _ClassInfo:
    own = tuple(each for each in kind.__mro__ if not is_library(each))
    bases = [each for each in kind.__mro__ if each not in (*own, object, nn.Module)]
    is_open = bases and not kind.__module__.startswith("torch._")  # not the compiler's own state
    visit: Callable[..., None] | None = ReachableState._library_object if is_open else None
    if any("__next__" in vars(each) for each in bases if each.__module__ != "collections.abc"):
        visit = ReachableState._iterator
    visit = next((each for kinds, each in _VISITS if issubclass(kind, kinds)), visit)
    if any(package(each.__module__) == "numba" for each in own):
        visit = ReachableState._native
    methods = {name for each in own for name, member in vars(each).items() if callable(member)}
    special = {name for name in methods if name.startswith("__") or name == "forward"}
    modules = [each for each in bases if issubclass(each, nn.Module)]
    return _ClassInfo(
        visit,
        own,
        bool(modules),
        any(not each.__module__.startswith("torch.nn.") for each in modules),
        any(vars(each).get("__slots__") for each in own),
        tuple(special & _ON_ACCESS),
        tuple(special - _NOT_ON_USE),
    )


_class_info: Callable[[type], _ClassInfo] = functools.lru_cache(1024)(_classify)
