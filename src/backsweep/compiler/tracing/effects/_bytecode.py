"""The names that a function's code mentions."""

import dis
import functools
import itertools
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import NamedTuple

_VARIABLE_LOADS = "LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "STORE_FAST_LOAD_FAST"
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_ATTRIBUTE_ACCESSES = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}
_PADDING = {"EXTENDED_ARG", "PRECALL", "PUSH_NULL"}
_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}

# What changes a container or an array in place. So does any name that ends in an underscore.
MUTATORS = frozenset({
    "append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove",
    "clear", "sort", "reverse", "rotate", "update", "setdefault", "move_to_end", "subtract", "add",
    "discard", "difference_update", "intersection_update", "symmetric_difference_update", "put",
    "heappush", "heappop", "heappushpop", "heapreplace", "insort", "shuffle", "fill",
    "fill_diagonal", "putmask", "place", "copyto", "partition", "at", "out", "setattr", "setitem",
    "iadd",
})  # fmt: skip
_GENERATORS = {"default_rng", "Random", "RandomState", "SystemRandom"}
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "get_submodule"}
_REFLECTION |= {"children", "named_children", "modules", "named_modules", "_modules"}


class Mentions(NamedTuple):
    """Each name maps to whether its value is *used*: called, indexed, iterated or passed on.

    Of a value that is not used, the code touches only attributes, which it names too.
    """

    variables: dict[str, bool]
    globals: dict[str, bool]
    attributes: dict[str, bool]
    imports: set[str]
    compared: set[str]  # by `is`, with anything but a constant
    sets_globals: bool
    may_write: bool  # into a container, an array or an object
    reflects: bool  # It may get at attributes that it does not name.
    uses_entropy: bool  # It makes a generator with no seed, or spawns one.


@functools.lru_cache(4096)
def mentions(code: CodeType) -> Mentions:
    """Read `code`, and the functions and comprehensions inside it."""
    variables, globals_, attributes = dict[str, bool](), dict[str, bool](), dict[str, bool]()
    imports, compared, keywords = set[str](), set[str](), set[object]()
    sets_globals = may_write = uses_entropy = False

    def note(names: dict[str, bool], name: str, is_used: bool) -> None:
        names[name] = is_used or names.get(name, False)

    codes = [code]
    while codes:
        constants = (current := codes.pop()).co_consts
        codes += [each for each in constants if isinstance(each, CodeType)]
        keywords.update(*(each for each in constants if isinstance(each, tuple)))
        listed = [each for each in dis.get_instructions(current) if each.opname not in _PADDING]
        for position, (instruction, following) in enumerate(itertools.pairwise(listed)):
            operation, name = instruction.opname, instruction.argval
            is_used = following.opname not in _ATTRIBUTE_ACCESSES
            if operation.startswith(_VARIABLE_LOADS):
                *others, last = name if isinstance(name, tuple) else [name]  # two at once, in 3.13
                variables.update(dict.fromkeys(others, True))
                note(variables, last, is_used)
            elif name == "getattr" and (
                constant := _constant_name(listed[position + 1 : position + 8])
            ):
                note(attributes, constant, True)
            elif operation in _GLOBAL_LOADS:
                note(globals_, name, is_used)
            elif operation in _ATTRIBUTE_LOADS:
                note(attributes, name, is_used)
            elif operation == "IMPORT_NAME":
                imports.add(name)
            if following.opname == "IS_OP" and operation != "LOAD_CONST":
                compared |= _operand_names(listed[: position + 1])
            sets_globals |= operation in ("STORE_GLOBAL", "DELETE_GLOBAL") or name == "globals"
            if (following.opname, following.arg) == ("CALL", 0) and isinstance(name, str):
                uses_entropy |= name in _GENERATORS
            is_augmented = operation == "BINARY_OP" and instruction.argrepr.endswith("=")
            is_nonlocal = operation == "STORE_DEREF" and name in code.co_freevars
            may_write |= operation in _STORES or is_augmented or is_nonlocal or sets_globals

    names = {*globals_, *attributes}
    may_write |= not MUTATORS.isdisjoint(names | keywords) or any(x.endswith("_") for x in names)
    reflects = not _REFLECTION.isdisjoint(names)
    uses_entropy |= "spawn" in attributes
    traits = sets_globals, may_write, reflects, uses_entropy
    return Mentions(variables, globals_, attributes, imports, compared, *traits)


def _operand_names(before: Sequence[dis.Instruction]) -> set[str]:
    """Return the last name in each of the two operands that these instructions end by loading."""
    names, operands, is_named = set[str](), 0, False
    for instruction in reversed(before):
        if instruction.opname == "BINARY_SUBSCR":  # The index is no operand.
            operands -= 1
        elif not instruction.opname.startswith("LOAD_"):
            break
        else:
            loaded = (
                instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
            )
            names.update(each for each in loaded if isinstance(each, str) and not is_named)
            is_named = instruction.opname == "LOAD_ATTR"
            operands += 0 if is_named else len(loaded)
        if operands >= 2:
            break
    return names


def _constant_name(arguments: Sequence[dis.Instruction]) -> str | None:
    """Return the name in `getattr(a.b, "name")` or `getattr(a.b, "name", constant)`."""
    rest = list(itertools.dropwhile(lambda each: each.opname == "LOAD_ATTR", arguments[1:]))
    given = list(itertools.takewhile(lambda each: each.opname == "LOAD_CONST", rest))
    is_call = given and [each.opname for each in rest[len(given) :]][:1] == ["CALL"]
    return given[0].argval if is_call and isinstance(given[0].argval, str) else None


def uses_self(method: object) -> bool:
    """Whether a method may do more with its object than to get at attributes by name."""
    if isinstance(method, staticmethod | classmethod):
        return False
    method = method.fget if isinstance(method, property) else method
    if not isinstance(method, FunctionType) or not method.__code__.co_argcount:
        return True
    found, first = mentions(method.__code__), method.__code__.co_varnames[0]
    return found.variables.get(first, False) or "super" in found.globals
