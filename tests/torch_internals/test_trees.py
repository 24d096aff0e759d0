"""The one set of rules for nested structures."""

import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils import _pytree

from backsweep._torch import (
    StructureError,
    is_container,
    is_opaque_to_torch,
    named_children,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)

pytestmark = pytest.mark.cpu_only


class Pair(NamedTuple):
    a: object
    b: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object


@dataclasses.dataclass
class Derived:
    a: object
    b: object = dataclasses.field(init=False)
    unset: object = dataclasses.field(init=False)

    def __post_init__(self):
        self.a, self.b = self.a
        self.note = "not a field"


class Registered:
    def __init__(self, a, b, label="x"):
        self.a, self.b, self.label = a, b, label


_pytree.register_pytree_node(
    Registered, lambda x: ([x.a, x.b], x.label), lambda values, label: Registered(*values, label)
)


class ReadOnly(Mapping):
    def __init__(self, a, b):
        self._items = {"a": a, "b": b}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Attributes(dict):
    pass


TRACED = {
    "tuple": lambda a, b: (a, b),
    "list": lambda a, b: [a, b],
    "dict": lambda a, b: {"a": a, "b": b},
    "ordered dict": lambda a, b: OrderedDict(a=a, b=b),
    "deque": lambda a, b: deque([a, b]),
    "named tuple": Pair,
    "frozen dataclass": Frozen,
    "init=False": lambda a, b: Derived((a, b)),
    "registered": Registered,
}
CONTAINERS = TRACED | {
    "defaultdict": lambda a, b: defaultdict(list, a=a, b=b),
    "dict subclass": lambda a, b: Attributes(a=a, b=b),
    "UserDict": lambda a, b: UserDict(a=a, b=b),
    "proxy": lambda a, b: MappingProxyType({"a": a, "b": b}),
    "mapping": ReadOnly,
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_every_container_is_mapped_into_a_new_one(kind):
    make = CONTAINERS[kind]
    tree, other = make(1, [2, make(3, 4)]), make(10, [20, make(30, 40)])
    result = tree_map(lambda a, b: a + b, tree, other)
    assert type(result) is type(tree)
    assert is_container(result)
    assert tree_leaves(result) == [11, 22, 33, 44]
    assert tree_leaves(tree) == [1, 2, 3, 4]
    assert tree_flatten(tree, tree_unflatten(tree, "wxyz")) == [*"wxyz"]
    assert next(child for _, child in named_children(result)) == 11
    for unlike in 5, {"a": 1, "c": 2}, (1, 2, 3):
        with pytest.raises(StructureError, match=f"Expected a {type(tree).__name__} of"):
            tree_map(max, tree, unlike)


@pytest.mark.parametrize("leaf", [None, 1.5, True, "ab", torch.ones(2), Frozen, object(), {1}])
def test_leaves(leaf):
    assert not is_container(leaf)
    assert tree_map(lambda x: x, [leaf])[0] is tree_leaves({"a": leaf})[0] is leaf


def test_keys_match_in_any_order_and_a_leaf_matches_anything():
    assert tree_flatten({"a": 0, "b": 0}, OrderedDict(b=[2], a=1)) == [1, [2]]


@pytest.mark.parametrize(
    ("tree", "other"),
    [((1, 2), [1, 2]), (Pair(1, 2), (1, 2)), (Registered(1, 2), Registered(1, 2, "y"))],
)
def test_other_kinds_do_not_match(tree, other):
    with pytest.raises(StructureError):
        tree_flatten(tree, other)


def test_attributes_that_are_not_fields_stay_only_on_request():
    assert not hasattr(tree_map(str, Derived((1, 2))), "note")
    (kept,) = tree_map(str, [Derived((1, 2))], keep_attributes=True)
    assert vars(kept) == {"a": "1", "b": "2", "note": "not a field"}


def test_a_packed_sequence_is_a_named_tuple_unless_it_is_made_a_leaf():
    packed = pack_sequence([torch.ones(2)])
    assert tree_map(lambda x: x is None, packed) == (False, False, True, True)
    assert tree_leaves([packed], is_leaf=lambda x: isinstance(x, PackedSequence))[0] is packed


def test_arguments_are_walked_as_torch_walks_them():
    arguments = [make(1, (2, None)) for make in CONTAINERS.values()]
    found = tree_leaves(arguments, is_leaf=is_opaque_to_torch)
    assert list(map(id, found)) == list(map(id, _pytree.tree_leaves(arguments)))


def test_children_have_names():
    assert named_children({"a": 1}) == [("['a']", 1)]
    assert named_children(Frozen(1, 2)) == [(".a", 1), (".b", 2)]
    assert named_children(torch.Size([3])) == [("[0]", 3)]
    assert named_children("text") is named_children(torch.ones(1)) is None


def test_dynamo_traces_it():
    def function(tree):
        doubled = tree_map(lambda a, b: a if a is None else a + b, tree, tree)
        return tree_leaves(tree_unflatten(tree, tree_flatten(tree, doubled)))

    tree = [make(torch.ones(()), (None, 3)) for make in TRACED.values()]
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    assert compiled(tree) == [2, None, 6] * len(TRACED)
