"""The Python state within reach of some functions, at one moment."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backsweep import _torch
from backsweep.compiler.tracing.effects._accessors import DRAWS, MAPPING, UNSET, as_dict
from backsweep.compiler.tracing.effects._reachability import Location, ReachableState

_DEPTH = 6  # to which new values are searched and compared
_SCALARS = bool, int, float, complex, str, bytes, range, slice, np.generic, torch.device


class Change(NamedTuple):
    location: Location
    old: list[Any]
    new: list[Any]

    def __str__(self) -> str:
        """Return a clause that follows "because"."""
        return f"it {self.location.accessor.verb} {self.name}"

    @property
    def is_draw(self) -> bool:
        return self.location.accessor.verb == DRAWS

    @property
    def name(self) -> str:
        _, _, name, has_attributes = self.location
        if has_attributes:
            old, new = as_dict(self.old), as_dict(self.new)
            keys = [key for key in new | old if old.get(key, UNSET) is not new.get(key, UNSET)]
            keys.sort(key=lambda key: is_same(old.get(key, UNSET), new.get(key, UNSET)))
            name = ".".join(filter(None, [name, *keys[:1]]))
        return name

    def is_rewrite(self) -> bool:
        """Whether it has only put equal values in place of the old ones."""
        return not self.location.accessor.is_copied and is_same(self.old, self.new)


class Snapshot:
    """Raises `Unsupported` if the functions can reach state that could not be put back."""

    def __init__(self, functions: Iterable[object]) -> None:
        reachable = ReachableState(functions)
        self._tables, self._names = reachable.module_tables, reachable.module_names
        self._keys, self._values = list(map(tuple, self._tables)), list(_values_in(self._tables))
        self._locations = reachable.locations
        self._contents = [location.accessor.read(location.value) for location in self._locations]
        self.last_changes: list[Change] = []
        self.reads_grad_mode, self.queries = reachable.reads_grad_mode, reachable.queries

    def changes(self) -> list[Change]:
        found, pairs = [], list(zip(self._locations, self._contents, strict=True))
        if self._tables and not self._has_same_tables():
            values = iter(self._values)
            for table, name, keys in zip(self._tables, self._names, self._keys, strict=True):
                old = [*keys, *itertools.islice(values, len(keys))]
                pairs.append((Location(MAPPING, table, name, True), old))
        for location, old in pairs:
            new = location.accessor.read(location.value)
            compare = operator.eq if location.accessor.is_copied else operator.is_
            if len(old) != len(new) or (old and not all(map(compare, old, new))):
                found.append(Change(location, old, new))
        return found

    def _has_same_tables(self) -> bool:
        has_same_keys = self._keys == list(map(tuple, self._tables))
        return has_same_keys and all(map(operator.is_, self._values, _values_in(self._tables)))

    def find_leak(self, is_traced: Callable[[Tensor], bool]) -> Change | None:
        """Update `last_changes`, and return one that has stored a traced tensor."""
        self.last_changes = self.changes()
        for change in self.last_changes:
            known = set(map(id, change.old))
            if any(map(is_traced, _tensors_in(x for x in change.new if id(x) not in known))):
                return change
        return None

    def restore(self) -> None:
        for location, old, _ in self.changes():
            location.accessor.write(location.value, old)


def _values_in(tables: list[dict[str, Any]]) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(dict.values, tables))


def _parts(value: Any) -> list[Any] | None:
    """Return what a container or an object consists of, or None if that is not known.

    Unlike a pytree, this opens sets and any object's attributes: state can hide in them all.
    """
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, type) or callable(value) or not hasattr(value, "__dict__"):
        return None
    return [vars(value)]


def _tensors_in(values: Iterable[Any], depth: int = _DEPTH) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif depth:
            yield from _tensors_in(_parts(value) or (), depth - 1)


def is_same(old: Any, new: Any, depth: int = _DEPTH) -> bool:
    """Whether `new` can stand in for `old`."""
    if old is new:
        return True
    if type(old) is not type(new) or not depth:
        return False
    if isinstance(old, Tensor):
        kinds = [(x.shape, x.dtype, x.device, x.layout, x.requires_grad) for x in (old, new)]
        if kinds[0] != kinds[1] or old.is_meta or old.layout != torch.strided:
            return False
        is_equal = torch.equal(old, new) or torch.allclose(old, new, 0, 0, equal_nan=True)
        if not is_equal or old.grad_fn in (None, new.grad_fn):
            return is_equal
        # A sum that grows by zeros keeps its value, but not its gradient.
        return old.grad_fn not in _torch.walk([new.grad_fn])
    if isinstance(old, np.ndarray):
        return (old.shape, old.dtype, old.tobytes()) == (new.shape, new.dtype, new.tobytes())
    if isinstance(old, _SCALARS):
        return bool(old == new)
    before, after = _parts(old), _parts(new)
    if before is None or after is None or len(before) != len(after):
        return False
    return all(is_same(*pair, depth - 1) for pair in zip(before, after, strict=True))
