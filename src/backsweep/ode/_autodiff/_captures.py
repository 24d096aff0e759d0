"""The tensors that the user's functions capture, and their gradients.

Every call's graph is followed back to what existed before the call. So a tensor is found even if
only a late branch uses it, or only TorchScript or a custom function sees it.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from backsweep import _torch
from backsweep._torch import Edge, edge_of, frontier, walk
from backsweep.ode._autodiff._row_derivatives import Substitution
from backsweep.ode._indexing import RowFunction
from backsweep.recurrence import without_autocast

HIDDEN = (
    "f or a callback gives a computed or hooked tensor straight to TorchScript or a custom "
    "autograd function, where an adjoint cannot follow it. Pass tensor.clone() there, or use "
    "sensitivity=bs.ode.Backprop()."
)


def _is_leaf(node: Node) -> bool:
    return _torch.leaf_of(node) is not None


def _computed_among(edges: set[Edge]) -> set[Edge]:
    return {edge for edge in edges if not _is_leaf(edge[0])}


def _shared_edges(result: Tensor, other: Tensor) -> set[Edge]:
    """Return the edges from the graph of `result` to leaves, and to the graph of `other`."""
    nodes = walk([other.grad_fn])
    return frontier(result, lambda node: node in nodes or _is_leaf(node))


class Captures:
    """Notes the tensors that need a gradient, in the calls that go through `observe`."""

    def __init__(self) -> None:
        # A leaf that a call makes for its own use of autograd is gone by the end of the solve.
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._computed: dict[Edge, Tensor | None] = {}
        self._older: set[Node] = set()  # the nodes of those edges
        self._makes_leaves = False

    def observe(self, function: RowFunction, *arguments: Tensor) -> Tensor:
        """Call `function` for its value alone."""

        def call() -> Tensor:
            return function(*[argument.detach() for argument in arguments])

        result, edges = self._traced(call)
        if not all(map(self._is_expected, edges)):
            edges = self._confirmed(result, edges, call)
        elif not self._makes_leaves:
            return result.detach()
        unknown = set()
        for edge in edges:
            if (leaf := _torch.leaf_of(edge[0])) is not None:
                self._leaves[id(leaf)] = leaf
            elif edge not in self._computed:
                unknown.add(edge)
        if unknown:
            self._identify(unknown, call)
        return result.detach()

    def _traced(self, call: Callable[[], Tensor]) -> tuple[Tensor, set[Edge]]:
        """Return the result of a call, and the edges from its graph to what seems to be older.

        Each thread numbers its own nodes, so the number of another thread's node can mislead.
        """
        number, older = _torch.serial_number, self._older
        first = number()
        # Otherwise a device's thread would build the graph of any autograd.grad in the call.
        with torch.autograd.set_multithreading_enabled(False):
            result = call()
        if not result.requires_grad:
            return result, set()
        own = range(first, number())
        return result, frontier(result, lambda x: number(x) not in own or x in older)

    def _is_expected(self, edge: Edge) -> bool:
        leaf = _torch.leaf_of(edge[0])
        return edge in self._computed if leaf is None else self._makes_leaves or self.has(leaf)

    def _confirmed(self, result: Tensor, edges: set[Edge], call: Callable[[], Tensor]) -> set[Edge]:
        """Call again: whatever its thread, a node is older if the graphs of both calls have it."""
        again, others = self._traced(call)
        if _computed_among(edges) != _computed_among(others):
            return _shared_edges(result, again)
        self._makes_leaves |= edges != others
        return edges

    def _identify(self, edges: set[Edge], call: Callable[[], Tensor]) -> None:
        """A graph does not name its inner tensors, so call again and watch for them."""
        self._computed |= dict.fromkeys(edges)
        self._older |= {node for node, _ in edges}

        def watch(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None and edge_of(tensor) in edges:
                self._computed[edge_of(tensor)] = tensor
            return tensor

        with Substitution(watch):
            watch(call())

    def has(self, leaf: Tensor) -> bool:
        return id(leaf) in self._leaves

    def knows(self, tensors: Sequence[Tensor]) -> bool:
        """Whether all of `tensors` that need a gradient have been noted."""
        return all(
            id(each) in self._leaves if each.is_leaf else edge_of(each) in self._computed
            for each in tensors
            if each.requires_grad
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._leaves.values(), *(t for t in self._computed.values() if t is not None)]

    @property
    def is_complete(self) -> bool:
        return all(tensor is not None for tensor in self._computed.values())


def is_hooked(tensor: Tensor) -> bool:
    return _torch.has_gradient_hooks(tensor) or tensor.retains_grad


class CaptureVjp:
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
            if not (tensor.is_leaf and tensor.requires_grad) or is_hooked(tensor)
        }
        self._targets = [self._swap(tensor) for tensor in captured]
        self._swapped = {
            edge_of(tensor): index
            for index, tensor in enumerate(captured)
            if id(tensor) in self._aliases and tensor.requires_grad
        }
        self._older = {each.grad_fn for each in captured}
        self._unswappable: list[int] = []

    def _swap(self, tensor: Tensor) -> Tensor:
        return self._aliases.get(id(tensor), tensor)

    def call(self, function: RowFunction, *arguments: Tensor) -> Tensor:
        if not self._aliases:
            return function(*arguments)
        with Substitution(self._swap):
            result = self._swap(function(*arguments))
        if result.requires_grad:
            # The arguments' own graph is that of earlier calls, which have been through this.
            older = self._older | {each.grad_fn for each in arguments}
            edges = frontier(result, lambda x: x in older or _is_leaf(x))
            for index in [self._swapped.pop(edge) for edge in edges if edge in self._swapped]:
                self._target_directly(index)
        return result

    def _target_directly(self, index: int) -> None:
        """Stop at a tensor that escaped the swap, if nothing would then count twice."""
        tensor = self.captured[index]
        others = {edge_of(each)[0] for each in self._targets if each is not tensor}
        others |= {each.grad_fn for each in self.captured if each.grad_fn and each is not tensor}
        others.discard(tensor.grad_fn)
        if is_hooked(tensor) or frontier(tensor, others.__contains__):
            raise RuntimeError(HIDDEN)
        self._unswappable.append(index)

    def reached_by(self, result: Tensor) -> set[int]:
        """Return the places in `captured` of the tensors that the result of a call depends on."""
        if not result.requires_grad:
            return set()
        places = {edge_of(target): place for place, target in enumerate(self._targets)}
        places |= {edge_of(self.captured[place]): place for place in self._unswappable}
        nodes = {node for node, _ in places}
        return {places.get(edge, -1) for edge in frontier(result, nodes.__contains__)}

    def vjp(
        self, pairs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[Sequence[Tensor], list[Tensor]]:
        """Return the gradients of `inputs` and of `captured`, from outputs and their cotangents."""
        found, captured = self.vjp_of_used(pairs, inputs, keep)
        return found, list(map(self._or_zeros, captured, self.captured))

    def vjp_of_used(
        self, pairs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[Sequence[Tensor], list[Tensor | None]]:
        """`vjp`, but a captured tensor that the outputs do not depend on may get None."""
        targets = [*inputs, *self._targets, *(self.captured[i] for i in self._unswappable)]
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        outputs, cotangents = [pair[0] for pair in pairs], [pair[1] for pair in pairs]

        def gradients(cotangents: Sequence[Tensor]) -> Sequence[Any]:
            fills = bool(self.tail)  # vmap returns only tensors
            found = torch.autograd.grad(
                outputs, targets, cotangents, keep, allow_unused=True, materialize_grads=fills
            )
            return [x.to_dense() if x is not None and x.is_sparse else x for x in found]

        def mapped(cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
            # With out_dims=-1, vmap reads out of bounds for a result that is not batched.
            return [each.movedim(0, -1) for each in torch.vmap(gradients, -1)(cotangents)]

        found: Sequence[Tensor | None] = [None] * len(targets)
        if pairs:
            with without_autocast(outputs[0].device):
                found = (mapped if self.tail else gradients)(cotangents)
        end = len(inputs) + len(self.captured)
        captured = list(found[len(inputs) : end])
        for index, direct in zip(self._unswappable, found[end:], strict=True):
            if direct is not None:
                captured[index] = self._or_zeros(captured[index], self.captured[index]) + direct
        return list(map(self._or_zeros, found, inputs)), captured

    def _or_zeros(self, gradient: Tensor | None, of: Tensor) -> Tensor:
        return of.new_zeros((*of.shape, *self.tail)) if gradient is None else gradient
