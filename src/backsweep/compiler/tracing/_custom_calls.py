"""One application of a custom `autograd.Function`, and running its backward pass to see it."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._devices import fork_rng, without_autocast
from backsweep._tape_context import without_observers
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._operators import tensors_in
from backsweep.compiler.tracing.effects._snapshot import Snapshot

_LARGE = 2.0**30
_ONCE = torch.autograd.function.once_differentiable(print).__code__


class CustomCall(NamedTuple):
    function: Any
    needs_gradient: tuple[bool, ...]  # for each argument
    inputs: Sequence[Tensor]  # the arguments that do
    outputs: dict[int, Tensor]  # those that have a gradient, by their place among all

    def node_of(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        """Return the node of a call like this on other tensors, or None if there was none."""
        node: Any = outputs[0].grad_fn
        if _torch.function_of(node) is not self.function:
            return None
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        is_same = (
            node.needs_input_grad == self.needs_gradient
            and [(x.grad_fn, x.output_nr) for x in outputs] == [(node, n) for n in self.outputs]
            and all(map(is_at, inputs, edges))
        )
        return node if is_same else None


Applied: TypeAlias = tuple[Any, CustomCall]  # with its node first


def zero_cotangents(node: Any, device: torch.device) -> list[Tensor | None]:
    return [_zeros_like(each, device) for each in _torch.outputs_of(node)]


def _zeros_like(output: _torch.Output, device: torch.device) -> Tensor | None:
    try:
        return torch.zeros(list(output.shape), dtype=output.dtype, device=device)
    except RuntimeError:  # It was no tensor.
        return None


def is_at(tensor: Tensor, edge: _torch.Edge) -> bool:
    """Whether the gradient of `tensor` goes to `edge`."""
    return (tensor.grad_fn, tensor.output_nr) == edge or _torch.leaf_of(edge[0]) is tensor


def is_once_differentiable(function: Any) -> bool:
    return getattr(function.backward, "__code__", None) is _ONCE


def may_see_none(function: Any) -> bool:
    """Whether its backward pass may be given None for an unused output. Torch does not tell."""
    codes = (inspect.unwrap(each).__code__ for each in (function.forward, function.setup_context))
    return any("set_materialize_grads" in code.co_names for code in codes)


def check_linear(captures: Sequence[Tensor], first_node: int) -> None:
    """Raise `Unsupported` unless each Function that a cell has applied to its weights alone has a
    linear backward pass. That runs once, on the sum over the steps, and not at each.

    Args:
        first_node: the serial number of the first node that the cell has made.
    """
    roots = (each.grad_fn for each in captures)
    for node in _torch.walk(roots, stop=lambda node: _torch.serial_number(node) < first_node):
        if (
            _torch.function_of(node)
            and _torch.serial_number(node) >= first_node
            and not _is_linear(node)
        ):
            name = _torch.function_of(node).__name__  # type: ignore[union-attr]
            raise Unsupported(f"it applies {name}, whose backward pass is not linear, to a weight")


def _is_linear(node: Any) -> bool:
    def backward(cotangents: Iterable[Tensor]) -> list[Tensor]:
        return tensors_in(run_backward(node, list(cotangents)))

    def draw(like: _torch.Output) -> Tensor:
        values = torch.randn(list(like.shape), dtype=like.dtype, generator=generator, device="cpu")
        return values.to(like.device)

    generator, outputs = torch.Generator().manual_seed(0), _torch.outputs_of(node)
    try:
        with torch.no_grad(), fork_rng(x.device for x in outputs), without_observers():
            a, b = ([*map(draw, outputs)] for _ in "ab")
            of_both = backward(_LARGE * (x + y) for x, y in zip(a, b, strict=True))
            parts = zip(of_both, backward(a), backward(-y / _LARGE for y in b), strict=True)
            for both, first, second in parts:
                error = (both / _LARGE - first + second * _LARGE).nan_to_num().abs().max()
                if error > 64 * torch.finfo(error.dtype).eps * first.nan_to_num().abs().max():
                    return False
    except (RuntimeError, TypeError, ValueError):  # It may have outputs that are no tensors.
        return False
    return True


def run_backward(node: Any, cotangents: Sequence[Tensor | None]) -> list[Any]:
    """Return the gradients that are wanted. Any side effect is undone, and is `Unsupported`."""
    function: Any = _torch.function_of(node)
    snapshot = Snapshot([function.backward])
    try:
        builds_graph = torch.is_grad_enabled() and not is_once_differentiable(function)
        with without_autocast(), torch.set_grad_enabled(builds_graph):
            returned = node.apply(*cotangents)
    finally:
        if changes := snapshot.changes():
            snapshot.restore()
    if changes:
        raise Unsupported(f"in the backward pass of {function.__name__}, {changes[0]}")
    returned = returned if isinstance(returned, tuple) else (returned,)
    return [returned[place] for place, is_needed in enumerate(node.needs_input_grad) if is_needed]
