"""The Python state within reach of some functions, at one moment."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backsweep.compiler.tracing.effects._accessors import MAPPING, UNSET, as_dict
from backsweep.compiler.tracing.effects._reachability import Place, Reach

_DEPTH = 6  # to which new values are searched and compared
_SCALARS = bool, int, float, complex, str, bytes, range, slice, np.generic, torch.device


class Change(NamedTuple):
    place: Place
    old: list[Any]
    new: list[Any]

    def __str__(self) -> str:
        """Return a clause that follows "because"."""
        store, _, name, has_attributes = self.place
        if has_attributes:
            old, new = as_dict(self.old), as_dict(self.new)
            keys = [key for key in new | old if old.get(key, UNSET) is not new.get(key, UNSET)]
            keys.sort(key=lambda key: is_same(old.get(key, UNSET), new.get(key, UNSET)))
            name = ".".join(filter(None, [name, *keys[:1]]))
        return f"it {store.verb} {name}"

    def keeps(self, is_meant: Callable[[Tensor], bool]) -> bool:
        """Whether any of the tensors that it has stored is one of those meant."""
        known = set(map(id, self.old))
        return any(map(is_meant, _tensors_in(x for x in self.new if id(x) not in known)))

    def is_rewrite(self) -> bool:
        """Whether it has only put equal values in place of the old ones."""
        return not self.place.store.is_copied and is_same(self.old, self.new)


class Snapshot:
    """Raises `Unsupported` if the functions can reach state that could not be put back."""

    def __init__(self, functions: Iterable[object]) -> None:
        reach = Reach(functions)
        self._tables, self._names = reach.module_tables, reach.module_names
        self._copies, self._places = [each.copy() for each in self._tables], reach.places
        self._contents = [place.store.read(place.value) for place in self._places]

    def changes(self) -> list[Change]:
        found, pairs = [], list(zip(self._places, self._contents, strict=True))
        if not _are_identical(self._tables, self._copies):
            for table, name, copy in zip(self._tables, self._names, self._copies, strict=True):
                pairs.append((Place(MAPPING, table, name, True), MAPPING.read(copy)))
        for place, old in pairs:
            new = place.store.read(place.value)
            compare = operator.eq if place.store.is_copied else operator.is_
            if len(old) != len(new) or (old and not all(map(compare, old, new))):
                found.append(Change(place, old, new))
        return found

    def restore(self) -> None:
        for place, old, _ in self.changes():
            place.store.write(place.value, old)


def _are_identical(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> bool:
    values = (itertools.chain.from_iterable(map(dict.values, x)) for x in (first, second))
    has_same_keys = list(map(tuple, first)) == list(map(tuple, second))
    return has_same_keys and all(map(operator.is_, *values))


def _parts(value: Any) -> list[Any] | None:
    """Return what a container or an object consists of, or None if that is not known."""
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
        return is_equal and not _is_computed_from(new, old)
    if isinstance(old, np.ndarray):
        return (old.shape, old.dtype, old.tobytes()) == (new.shape, new.dtype, new.tobytes())
    if isinstance(old, _SCALARS):
        return bool(old == new)
    before, after = _parts(old), _parts(new)
    if before is None or after is None or len(before) != len(after):
        return False
    return all(is_same(*pair, depth - 1) for pair in zip(before, after, strict=True))


def _is_computed_from(new: Tensor, old: Tensor) -> bool:
    """A sum that grows by zeros keeps its value, but not its gradient."""
    nodes, seen = [new.grad_fn] if old.grad_fn else [], set[object]()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [edge[0] for edge in node.next_functions]
    return old.grad_fn in seen and old.grad_fn is not new.grad_fn
