"""How to read and to put back the contents of each kind of mutable object."""

import array
import collections
import contextlib
import itertools
import random
from collections.abc import Callable
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

UNSET = object()


class Store(NamedTuple):
    """`read` gives objects, which count as unchanged if they are the same ones.

    Attributes:
        is_copied: `read` makes new objects, so they are compared by value.
        is_keyed: `read` gives keys and then their values.
    """

    read: Callable[[Any], list[Any]]
    write: Callable[[Any, list[Any]], object]
    is_copied: bool = False
    is_keyed: bool = False
    verb: str = "changes"


def as_dict(contents: list[Any]) -> dict[Any, Any]:
    half = len(contents) // 2
    return dict(zip(contents[:half], contents[half:], strict=True))


def _read_mapping(mapping: Any) -> list[Any]:
    return [*mapping, *mapping.values()]


def _write_mapping(mapping: Any, contents: list[Any]) -> None:
    """Never empty it for a moment: it may be a module's globals."""
    old = as_dict(contents)
    for key in [key for key in mapping if key not in old]:
        del mapping[key]
    is_in_order = list(mapping) == list(old)[: len(mapping)]
    for key, value in old.items():
        if not is_in_order:
            mapping.pop(key, None)
        if mapping.get(key, UNSET) is not value:
            mapping[key] = value


def _write_class(kind: type, contents: list[Any]) -> None:
    old = as_dict(contents)
    for name in vars(kind).keys() - old.keys():
        delattr(kind, name)
    for name, value in old.items():
        if vars(kind).get(name, UNSET) is not value:
            setattr(kind, name, value)


def _write_sequence(sequence: Any, contents: list[Any]) -> None:
    del sequence[:]
    sequence.extend(contents)


def _write_collection(collection: Any, contents: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(contents)


def _read_cell(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _write_cell(cell: CellType, contents: list[Any]) -> None:
    if contents:
        [cell.cell_contents] = contents
    else:
        del cell.cell_contents


def _slots(value: object) -> dict[str, MemberDescriptorType]:
    classes = (vars(each) for each in type(value).__mro__ if "__slots__" in vars(each))
    members = (member for each in classes for member in each.items())
    return {name: each for name, each in members if isinstance(each, MemberDescriptorType)}


def _read_slots(value: object) -> list[Any]:
    found = {}
    for name, slot in _slots(value).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return _read_mapping(found)


def _write_slots(value: object, contents: list[Any]) -> None:
    old = as_dict(contents)
    for name, slot in _slots(value).items():
        if name in old:
            slot.__set__(value, old[name])
        else:
            with contextlib.suppress(AttributeError):
                slot.__delete__(value)


def _write_array(value: Any, contents: list[Any]) -> None:
    if value.flags.writeable:  # If not, it is a view of one that is put back too.
        value[...] = np.frombuffer(contents[0], value.dtype).reshape(value.shape)


def _write_objects(value: Any, contents: list[Any]) -> None:
    for index, item in zip(np.ndindex(value.shape), contents, strict=True):
        value[index] = item


def _flattened(state: Any) -> Any:
    """Make the state of a NumPy generator comparable."""
    if isinstance(state, dict):
        return {name: _flattened(each) for name, each in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state


class _NumpyState(NamedTuple):
    state: Any

    def __eq__(self, other: Any) -> bool:
        return bool(_flattened(self.state) == _flattened(other.state))


def _generator(read: Callable[[Any], Any], write: Callable[[Any, Any], object]) -> Store:
    return Store(
        lambda generator: [read(generator)],
        lambda generator, contents: write(generator, contents[0]),
        is_copied=True,
        verb="draws random numbers from",
    )


MAPPING = Store(_read_mapping, _write_mapping, is_keyed=True)
CLASS = Store(lambda kind: _read_mapping(vars(kind)), _write_class, is_keyed=True)
SLOTS = Store(_read_slots, _write_slots, is_keyed=True)
CELL = Store(_read_cell, _write_cell)
LIST = Store(list, _write_sequence)
COLLECTION = Store(list, _write_collection)  # a set or a deque
NUMBERS = Store(list, _write_sequence, is_copied=True)  # a bytearray or an array.array
ARRAY = Store(lambda value: [value.tobytes()], _write_array, is_copied=True)
OBJECT_ARRAY = Store(lambda value: list(value.flat), _write_objects)
RANDOM = _generator(random.Random.getstate, random.Random.setstate)
BIT_GENERATOR = _generator(
    lambda bits: _NumpyState(bits.state), lambda bits, old: setattr(bits, "state", old.state)
)
RANDOM_STATE = _generator(  # or `numpy.random` itself
    lambda source: _NumpyState(source.get_state(legacy=False)),
    lambda source, old: source.set_state(old.state),
)


def store_of(container: object) -> Store | None:
    if isinstance(container, np.ndarray):
        return OBJECT_ARRAY if container.dtype.hasobject else ARRAY
    for kinds, store in (
        (dict, MAPPING),
        (list, LIST),
        (set | collections.deque, COLLECTION),
        (bytearray | array.array, NUMBERS),
    ):
        if isinstance(container, kinds):
            return store
    return None


def items(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.ravel() if container.dtype.hasobject else ()
    return container.values() if isinstance(container, dict) else container


def ends(container: Any) -> list[Any]:
    found = items(container)
    last = () if isinstance(found, set | frozenset) else itertools.islice(reversed(found), 2)
    return [*itertools.islice(found, 2), *last]
