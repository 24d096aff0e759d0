"""A model's arguments and results, however they are nested."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep._torch import named_children
from backsweep.diagnosis.harness._isolation import copied


def leaves_of(value: Any, path: str = "", depth: int = 8) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and the lists of integers, such as lengths, each with the way to it."""
    if isinstance(value, Tensor) or (type(value) is list and {*map(type, value)} == {int}):
        yield path, value
    elif depth:
        children = named_children(value)
        if children is None and hasattr(value, "__dict__") and not callable(value):
            children = [(f".{name}", each) for name, each in vars(value).items()]
        for name, child in children or ():
            yield from leaves_of(child, path + name, depth - 1)


def is_differentiable(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout in (torch.strided, torch.jagged)
    return is_dense and (value.is_floating_point() or value.is_complex())


def as_real(tensor: Tensor) -> Tensor:
    """Torch's gradient for a complex number is that for its real and imaginary parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class CallInputs(NamedTuple):
    """The arguments of a call, with `leaves` in place of the tensors that `given` has."""

    given: tuple[tuple[Any, ...], dict[str, Any]]
    names: Sequence[str]
    originals: Sequence[Any]
    leaves: Sequence[Any]

    @classmethod
    def of(cls, positional: tuple[Any, ...], keywords: dict[str, Any]) -> "CallInputs":
        found = [*leaves_of(positional, "inputs")]
        found += (pair for name, each in keywords.items() for pair in leaves_of(each, name))
        distinct = list({id(leaf): (name, leaf) for name, leaf in found}.values())
        leaves = [leaf for _, leaf in distinct]
        return cls((positional, keywords), [name for name, _ in distinct], leaves, leaves)

    def map(self, function: Callable[[Tensor], Tensor]) -> "CallInputs":
        return self._replace(
            leaves=[function(each) if isinstance(each, Tensor) else each for each in self.leaves]
        )

    def build(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return arguments that the model is free to change."""
        copies = (each.clone() if isinstance(each, Tensor) else [*each] for each in self.leaves)
        memo = dict(zip(map(id, self.originals), copies, strict=True))
        return copied(self.given, memo)  # type: ignore[no-any-return]
