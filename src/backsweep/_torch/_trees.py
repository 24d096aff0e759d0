"""Nested structures ("pytrees"), under one set of rules.

The containers are:

- tuples, lists and named tuples, such as `PackedSequence`;
- dicts, and mappings that keep their items in a dict, such as `UserDict`;
- whatever torch's pytree has registered, such as `deque`;
- dataclasses, whose children are their fields.

Anything else is a leaf: tensors, None, numbers, strings and any other object. A
container is rebuilt without its constructor, which may check or derive its fields. Several
structures match if their containers do; keys may come in any order. Dynamo traces all of this.
"""

import copy
import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

import torch
from torch import Tensor
from typing_extensions import TypeAliasType

from backsweep._torch._checks import require

Nested = TypeAliasType("Nested", Any)
"""A tensor, or tensors nested in tuples, lists, dicts, named tuples and dataclasses."""

_IsLeaf: TypeAlias = Callable[[Any], bool] | None
_LEAVES = Tensor, type(None), int, float, str
_DICTS = dict, OrderedDict, defaultdict


class StructureError(ValueError):
    """Two structures are not nested in the same way."""


def tree_map(
    function: Callable[..., Any],
    tree: Any,
    *others: Any,
    is_leaf: _IsLeaf = None,
    keep_attributes: bool = False,
) -> Any:
    """Return `tree` in new containers, with `function(leaf, *other_leaves)` for each leaf.

    Args:
        others: nested as `tree` is, or this raises `StructureError`. Where `tree` has a leaf
            they may have anything, which `function` gets whole.
        is_leaf: makes leaves of some containers.
        keep_attributes: whether a new dataclass shares the old one's attributes that are not
            fields. That suits a copy, but not new values, for which they would be stale.
    """
    if (children := _children(tree, is_leaf)) is None:
        return function(tree, *others)
    rows = zip(children, *[_matching(tree, other) for other in others], strict=True)
    results = [
        function(*row)
        if isinstance(row[0], Tensor)
        else tree_map(function, *row, is_leaf=is_leaf, keep_attributes=keep_attributes)
        for row in rows
    ]
    return _rebuilt(tree, results, keep_attributes)


def tree_leaves(tree: Any, *, is_leaf: _IsLeaf = None) -> list[Any]:
    """Return the leaves in the order that `tree_map` visits them."""
    if (children := _children(tree, is_leaf)) is None:
        return [tree]
    return [leaf for child in children for leaf in tree_leaves(child, is_leaf=is_leaf)]


def tree_flatten(like: Any, tree: Any) -> list[Any]:
    """Return what `tree` has at each leaf of `like`, in that order, or raise `StructureError`."""
    if (children := _children(like)) is None:
        return [tree]
    leaves: list[Any] = []
    for child, other in zip(children, _matching(like, tree), strict=True):
        leaves += [other] if isinstance(child, _LEAVES) else tree_flatten(child, other)
    return leaves


def tree_unflatten(like: Any, leaves: Iterable[Any]) -> Any:
    """Undo `tree_flatten`. A `like` that holds no memory is `tree_map(lambda _: 0, tree)`."""
    remaining = list(leaves)[::-1]
    return tree_map(lambda _: remaining.pop(), like)


def named_children(node: Any) -> list[tuple[str, Any]] | None:
    """Return one level of `node`, by names such as "[0]", "['x']" and ".x"; None for a leaf.

    This only reads, so it also opens any mapping, and any subclass of tuple or list.
    """
    if isinstance(node, Mapping):
        return [(f"[{key!r}]", child) for key, child in node.items()]
    if is_dataclass(node):
        return [(f".{name}", getattr(node, name)) for name in _keys(node)]
    children = node if isinstance(node, tuple | list) else _children(node)
    return None if children is None else [(f"[{i}]", child) for i, child in enumerate(children)]


def is_container(value: Any) -> bool:
    return _children(value) is not None


def is_opaque_to_torch(value: Any) -> bool:
    """The `is_leaf` for a torch function's arguments, where a dataclass must keep its identity."""
    return not _is_named_tuple(value) and _registered(type(value)) is None


def _children(node: Any, is_leaf: _IsLeaf = None) -> Any:
    """Return a container's children in order, or None for a leaf."""
    if isinstance(node, _LEAVES) or (is_leaf is not None and is_leaf(node)):
        return None
    kind = type(node)
    if kind is tuple or kind is list or _is_named_tuple(node):
        return node
    if kind in _DICTS:
        return list(node.values())
    if (rule := _registered(kind)) is not None:
        return rule.flatten_fn(node)[0]
    if is_dataclass(node):
        return [getattr(node, name) for name in _keys(node)]
    items = _items(node)
    return None if items is None else list(items.values())


def _rebuilt(node: Any, children: list[Any], keep_attributes: bool) -> Any:
    kind = type(node)
    if kind is tuple or kind is list:
        return kind(children)
    if kind is dict:
        return dict(zip(node.keys(), children, strict=True))
    if _is_named_tuple(node):
        return kind._make(children)
    if (rule := _registered(kind)) is not None:
        return rule.unflatten_fn(children, rule.flatten_fn(node)[1])
    pairs = zip(_keys(node), children, strict=True)
    if is_dataclass(node):
        result = copy.copy(node) if keep_attributes else object.__new__(kind)
        for name, child in pairs:
            object.__setattr__(result, name, child)
        return result
    if kind is MappingProxyType:
        return kind(dict(pairs))
    result = copy.copy(node)
    if not isinstance(node, dict):  # The copy may share the dict that has its items.
        items = _items(node)
        vars(result).update({k: copy.copy(v) for k, v in vars(node).items() if v is items})
    for key, child in pairs:
        _items(result)[key] = child
    return result


def _matching(node: Any, other: Any) -> Any:
    """Return the children of `other`, in the order of those of the container `node`."""
    kind = type(node)
    if kind is tuple or kind is list or kind is deque or _is_named_tuple(node):
        if type(other) is kind and len(other) == len(node):
            return other
    elif kind not in _DICTS and (rule := _registered(kind)) is not None:
        if type(other) is kind:
            ours, theirs = rule.flatten_fn(node), rule.flatten_fn(other)
            if len(ours[0]) == len(theirs[0]) and ours[1] == theirs[1]:
                return theirs[0]
    elif is_dataclass(node):
        if is_dataclass(other) and _keys(other) == _keys(node):
            return [getattr(other, name) for name in _keys(node)]
    elif (items := _items(other)) is not None and set(items.keys()) == set(node.keys()):
        return [items[key] for key in _keys(node)]
    raise StructureError(f"Expected {_described(node)}, but found {_described(other)}.")


def _described(node: Any) -> str:
    children = named_children(node)
    names = "" if children is None else f" of {', '.join(dict(children)) or 'nothing'}"
    return f"a {type(node).__name__}{names}"


def _registered(kind: type) -> Any:
    require("torch.utils._pytree.SUPPORTED_NODES")
    return torch.utils._pytree.SUPPORTED_NODES.get(kind)


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(type(node), "_make")


def is_dataclass(node: Any) -> bool:
    # Constants come first, since the compiler of torch 2.11 cannot ask them this.
    return not isinstance(node, (*_LEAVES, type)) and dataclasses.is_dataclass(node)


def _keys(node: Any) -> list[Any]:
    if is_dataclass(node):  # A field with init=False may not be set.
        return [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    return list(_items(node).keys())


def _items(node: Any) -> Any:
    """Return the dict that a mapping is, or keeps its items in; None if there is none."""
    if isinstance(node, (dict, MappingProxyType)):
        return node
    attributes = getattr(node, "__dict__", {}).values() if isinstance(node, Mapping) else ()
    return next((x for x in attributes if isinstance(x, dict) and x.keys() == set(node)), None)
