"""How a captured tensor was made of a call's arguments, so that it can be made again of others.

`F.linear` captures its weight's transpose, `einsum` a permutation, and autocast a narrower copy.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep.compiler.ir._operators import tensors_in

Recipe: TypeAlias = Callable[[Sequence[Tensor]], Any]

# The next tensor may have other strides.
_FOR_ANY_STRIDES = dict.fromkeys(
    [torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default], torch.reshape
) | {torch.ops.aten.t.default: torch.t}


class UnknownOrigin(Exception):
    """A tensor comes from none of those that were offered."""


class _Origin(NamedTuple):
    tensor: Tensor  # kept alive, so that its id stays its own
    operation: Any
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    place: int  # among the results


class Provenance:
    """The operations that made the tensors which do not depend on a function's inputs."""

    def __init__(self) -> None:
        self._origins: dict[int, _Origin] = {}

    def note(self, operation: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Return `result`."""
        for place, tensor in enumerate(tensors_in([result])):
            if not any(tensor is each for each in args):
                self._origins[id(tensor)] = _Origin(tensor, operation, args, kwargs, place)
        return result

    def recipe(
        self, value: Any, places: Mapping[int, int], read: set[int], or_as_is: bool = False
    ) -> Recipe:
        """Return the function that makes `value` of a list of tensors.

        Args:
            places: in that list, by the ids of the tensors that were there this time.
            read: is given the places that the recipe uses.
            or_as_is: whether the recipe may hold on to other tensors.

        Raises:
            UnknownOrigin: if `value` is not made of any of them, or is made of others too.
        """
        used = set[int]()
        recipe = self._recipe(value, places, used, or_as_is)
        if not used:
            raise UnknownOrigin
        read |= used
        return recipe

    def _recipe(
        self, value: Any, places: Mapping[int, int], used: set[int], or_as_is: bool
    ) -> Recipe:
        if isinstance(value, list | tuple) and tensors_in(value):
            parts = [self._recipe(each, places, used, or_as_is) for each in value]
            return lambda tensors: [part(tensors) for part in parts]
        if not isinstance(value, Tensor):
            return lambda _: value
        if id(value) in places:
            used.add(place := places[id(value)])
            return operator.itemgetter(place)
        if (origin := self._origins.get(id(value))) is None and or_as_is:
            return lambda _: value
        # The places that `as_strided` reads depend on strides, which no guard checks.
        if origin is None or (origin.operation is torch.ops.aten.as_strided.default) > or_as_is:
            raise UnknownOrigin
        call, index = _FOR_ANY_STRIDES.get(origin.operation, origin.operation), origin.place
        arguments = [self._recipe(each, places, used, or_as_is) for each in origin.arguments]
        named = {k: self._recipe(x, places, used, or_as_is) for k, x in origin.keywords.items()}
        if call is torch.t:  # as for each linear layer
            return lambda tensors: arguments[0](tensors).t()

        def make(tensors: Sequence[Tensor]) -> Any:
            keywords = {name: each(tensors) for name, each in named.items()}
            result = call(*(each(tensors) for each in arguments), **keywords)
            return result if isinstance(result, Tensor) else result[index]

        return make
