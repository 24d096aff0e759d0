"""How to read and to put back the contents of each kind of mutable object."""

import array
import collections
import contextlib
import pickle
import random
from collections.abc import Callable
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

UNSET = object()
DRAWS = "draws random numbers from"


class Accessor(NamedTuple):
    """`read` gives objects, which count as unchanged if they are the same ones.

    Attributes:
        is_copied: `read` makes new objects, so they are compared by value.
    """

    read: Callable[[Any], list[Any]]
    write: Callable[[Any, list[Any]], object]
    is_copied: bool = False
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


def _write_items(container: Any, contents: list[Any]) -> None:
    if isinstance(container, array.array):  # It has no `clear` before Python 3.13.
        del container[:]
    else:
        container.clear()
    (container.update if isinstance(container, set) else container.extend)(contents)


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


def _generator(read: Callable[[Any], Any], write: Callable[[Any, Any], object]) -> Accessor:
    """States are pickled, since NumPy's hold arrays, which `==` cannot compare."""
    return Accessor(
        lambda generator: [pickle.dumps(read(generator))],
        lambda generator, contents: write(generator, pickle.loads(contents[0])),
        is_copied=True,
        verb=DRAWS,
    )


MAPPING = Accessor(_read_mapping, _write_mapping)
CLASS = Accessor(lambda kind: _read_mapping(vars(kind)), _write_class)
SLOTS = Accessor(_read_slots, _write_slots)
CELL = Accessor(_read_cell, _write_cell)
ITEMS = Accessor(list, _write_items)
NUMBERS = Accessor(list, _write_items, is_copied=True)
ARRAY = Accessor(lambda value: [value.tobytes()], _write_array, is_copied=True)
OBJECT_ARRAY = Accessor(lambda value: list(value.flat), _write_objects)
RANDOM = _generator(random.Random.getstate, random.Random.setstate)
BIT_GENERATOR = _generator(lambda bits: bits.state, lambda bits, old: setattr(bits, "state", old))
# of a `RandomState`, or of `numpy.random` itself
RANDOM_STATE = _generator(lambda x: x.get_state(legacy=False), lambda x, old: x.set_state(old))


def accessor_of(container: object) -> Accessor | None:
    if isinstance(container, np.ndarray):
        return OBJECT_ARRAY if container.dtype.hasobject else ARRAY
    if isinstance(container, list | set | collections.deque):
        return ITEMS
    if isinstance(container, bytearray | array.array):
        return NUMBERS
    return MAPPING if isinstance(container, dict) else None


def items(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.ravel() if container.dtype.hasobject else ()
    return container.values() if isinstance(container, dict) else container
