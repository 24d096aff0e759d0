"""Tell the user's code from a library's, and find it inside large containers."""

import collections
import functools
import gc
import itertools
import sys
from types import SimpleNamespace
from typing import Any

from backsweep.compiler.tracing.effects import _accessors

_HEAP_TYPE = 1 << 9

LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "scipy", "pandas", "einops", "backsweep"}
_PLAIN_HOLDERS = {dict, list, tuple, set, frozenset, collections.deque, SimpleNamespace}


def package(module: object) -> str:
    return str(module).partition(".")[0]


def is_library(kind: type) -> bool:
    is_from_exec = kind.__module__ == "builtins" and kind.__flags__ & _HEAP_TYPE
    return is_cython(kind) or (package(kind.__module__) in LIBRARIES and not is_from_exec)


def is_third_party(function: object) -> bool:
    """Whether a native function is of an imported module outside the libraries."""
    module = getattr(function, "__module__", None)
    return module in sys.modules and package(module) not in LIBRARIES


def is_cython(kind: type) -> bool:
    """Whether it is the class of Cython's functions, as some of NumPy's are."""
    return str(kind.__module__).startswith("_cython")


def one_of_each_kind(container: Any) -> list[Any]:
    """Return every callable in nested containers and records, and one object of each other class.

    That shows all the code that they hold, at a small part of the cost of visiting each.
    """
    found, seen, level = dict[object, Any](), {id(container)}, list(_accessors.items(container))
    while level:
        kinds = dict(zip(map(type, level), level, strict=True))
        others = {kind: x for kind, x in kinds.items() if kind not in _PLAIN_HOLDERS}
        found.update(others.items())
        if any(map(callable, others.values())):
            found |= {id(each): each for each in filter(callable, level)}
        opened = {kind for kind, x in kinds.items() if _is_holder(kind) and not callable(x)}
        holders = list(itertools.compress(level, map(opened.__contains__, map(type, level))))
        by_id = dict(zip(map(id, holders), holders, strict=True))
        level = gc.get_referents(*map(by_id.get, by_id.keys() - seen))
        if not opened <= _PLAIN_HOLDERS:  # An object refers to its class, but does not call it.
            level = [each for each in level if not (isinstance(each, type) and each in opened)]
        seen.update(by_id)
    return list(found.values())


@functools.lru_cache(1024)
def _is_holder(kind: type) -> bool:
    return issubclass(kind, tuple(_PLAIN_HOLDERS)) or not all(map(is_library, kind.__mro__))
