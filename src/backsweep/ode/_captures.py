"""The tensors that the user's functions capture, and their gradients.

Every call's graph is followed back to what existed before the call. So a tensor is found even if
only a late branch uses it, or only TorchScript or a custom function sees it.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from backsweep import _torch_private
from backsweep.ode._derivatives import Substitution
from backsweep.ode._system import Function

_Edge = tuple[Node, int]

HIDDEN = (
    "f or a callback gives a computed or hooked tensor straight to TorchScript or a custom "
    "autograd function, where an adjoint cannot follow it. Pass tensor.clone() there, or use "
    "sensitivity=bs.ode.Backprop()."
)


def _edge_of(tensor: Tensor) -> _Edge:
    node = tensor.grad_fn or get_gradient_edge(tensor).node
    return node, tensor.output_nr


def _frontier(result: Tensor, is_inner: Callable[[Node], bool]) -> Iterator[_Edge]:
    """Yield the edges by which the graph of `result` leaves its inner nodes."""
    edges, seen = [_edge_of(result)], set()
    while edges:
        edge = edges.pop()
        node = edge[0]
        if node is None or node in seen:
            continue
        if is_inner(node):
            seen.add(node)
            edges += node.next_functions  # type: ignore[arg-type]
        else:
            yield edge


def _traced(function: Function, inputs: Sequence[Tensor]) -> tuple[Tensor, Iterator[_Edge]]:
    """Return the result of a call, and the edges from its graph to what is older."""
    number = _torch_private.serial_number
    first = number()
    result = function(*inputs)
    if not result.requires_grad:
        return result, iter(())
    last = number()
    return result, _frontier(result, lambda node: first <= number(node) < last)


class Captures:
    """Notes the tensors that need a gradient, in the calls that go through `observe`."""

    def __init__(self) -> None:
        # A leaf that a call makes for its own use of autograd is gone by the end of the solve.
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._computed: dict[_Edge, Tensor | None] = {}

    def observe(self, function: Function, *arguments: Tensor) -> Tensor:
        """Call `function` for its value alone."""
        result, edges = _traced(function, [argument.detach() for argument in arguments])
        unknown = set()
        for edge in edges:
            if (leaf := _torch_private.leaf_of(edge[0])) is not None:
                if id(leaf) not in self._leaves:
                    self._leaves[id(leaf)] = leaf
            elif edge not in self._computed:
                unknown.add(edge)
        if unknown:
            self._identify(unknown, function, arguments)
        return result.detach()

    def _identify(self, edges: set[_Edge], function: Function, arguments: Sequence[Tensor]) -> None:
        """A graph does not name its inner tensors, so call again and watch for them."""
        self._computed |= dict.fromkeys(edges)

        def watch(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None and _edge_of(tensor) in edges:
                self._computed[_edge_of(tensor)] = tensor
            return tensor

        with Substitution(watch):
            watch(function(*[argument.detach() for argument in arguments]))

    def has(self, leaf: Tensor) -> bool:
        return id(leaf) in self._leaves

    def knows(self, tensors: Sequence[Tensor]) -> bool:
        """Whether all of `tensors` that need a gradient have been noted."""
        return all(
            id(each) in self._leaves if each.is_leaf else _edge_of(each) in self._computed
            for each in tensors
            if each.requires_grad
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._leaves.values(), *(t for t in self._computed.values() if t is not None)]

    @property
    def is_complete(self) -> bool:
        return all(tensor is not None for tensor in self._computed.values())


def _is_watched(tensor: Tensor) -> bool:
    return _torch_private.has_gradient_hooks(tensor) or tensor.retains_grad


class Puller:
    """Differentiates the calls that go through `call`, in their inputs and in `captured`.

    Only a tensor's direct use counts: the outer backward pass takes it from there, and runs its
    hooks. So all but plain leaves are swapped for leaves of our own.

    Args:
        tail: the last axis of every cotangent and gradient, if they come in a batch.
    """

    def __init__(self, captured: Sequence[Tensor], tail: tuple[int, ...]) -> None:
        self.captured, self.tail = captured, tail
        self._aliases = {
            id(tensor): tensor.detach().requires_grad_()
            for tensor in captured
            if not (tensor.is_leaf and tensor.requires_grad) or _is_watched(tensor)
        }
        self._targets = [self._swap(tensor) for tensor in captured]
        self._swapped = {
            _edge_of(tensor): index
            for index, tensor in enumerate(captured)
            if id(tensor) in self._aliases and tensor.requires_grad
        }
        self._unswappable: list[int] = []

    def _swap(self, tensor: Tensor) -> Tensor:
        return self._aliases.get(id(tensor), tensor)

    def call(self, function: Function, *arguments: Tensor) -> Tensor:
        if not self._aliases:
            return function(*arguments)

        def swapped(*arguments: Tensor) -> Tensor:
            with Substitution(self._swap):
                return self._swap(function(*arguments))

        result, edges = _traced(swapped, arguments)
        for index in [self._swapped.pop(edge) for edge in set(edges) if edge in self._swapped]:
            self._target_directly(index)
        return result

    def _target_directly(self, index: int) -> None:
        """Stop at a tensor that escaped the swap, if nothing would then count twice."""
        tensor = self.captured[index]
        others = {_edge_of(each)[0] for each in self._targets if each is not tensor}
        others |= {each.grad_fn for each in self.captured if each.grad_fn and each is not tensor}
        others.discard(tensor.grad_fn)
        if _is_watched(tensor) or any(_frontier(tensor, lambda node: node not in others)):
            raise RuntimeError(HIDDEN)
        self._unswappable.append(index)

    def reached_by(self, result: Tensor) -> set[int]:
        """Return the places in `captured` of the tensors that the result of a call depends on."""
        if not result.requires_grad:
            return set()
        places = {_edge_of(target): place for place, target in enumerate(self._targets)}
        places |= {_edge_of(self.captured[place]): place for place in self._unswappable}
        nodes = {node for node, _ in places}
        return {places.get(edge, -1) for edge in _frontier(result, lambda node: node not in nodes)}

    def pull(
        self, pairs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[Sequence[Tensor], list[Tensor]]:
        """Return the gradients of `inputs` and of `captured`, from outputs and their cotangents."""
        targets = [*inputs, *self._targets, *(self.captured[i] for i in self._unswappable)]
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        outputs, cotangents = [pair[0] for pair in pairs], [pair[1] for pair in pairs]

        def gradients(cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
            found = torch.autograd.grad(outputs, targets, cotangents, keep, materialize_grads=True)
            return [each.to_dense() if each.is_sparse else each for each in found]

        def mapped(cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
            # With out_dims=-1, vmap reads out of bounds for a result that is not batched.
            return [each.movedim(0, -1) for each in torch.vmap(gradients, -1)(cotangents)]

        if not pairs:
            found: Sequence[Tensor] = [t.new_zeros((*t.shape, *self.tail)) for t in targets]
        else:
            with _without_autocast(outputs[0].device.type):
                found = (mapped if self.tail else gradients)(cotangents)
        end = len(inputs) + len(self.captured)
        captured = list(found[len(inputs) : end])
        for index, direct in zip(self._unswappable, found[end:], strict=True):
            captured[index] = captured[index] + direct
        return found[: len(inputs)], captured


def _without_autocast(device: str) -> contextlib.AbstractContextManager[object]:
    is_on = torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()
