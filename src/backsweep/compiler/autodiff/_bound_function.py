"""A traced function inside a kernel: its value, vjp and jvp, each as a routine.

Torch's autograd runs above the symbolic tensors, so there are no derivative rules here but that of
a shared matrix. The gradients of the captured tensors are accumulated over all calls.
"""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.compiler.ir._builder import Buffer, KernelBuilder, Routine, SharedMatrix
from backsweep.compiler.ir._graph import RowGraph, SharedMatmul

# Passed to a custom function, it makes autograd call that even if only captures want a gradient.
_anchor = functools.partial(torch.empty, 0, requires_grad=True)


def where_rows(rows: Tensor, value: Tensor) -> Tensor:
    """Return `value` [B, ...] in `rows` [B], and zero elsewhere."""
    return torch.where(rows.view(-1, *[1] * (value.ndim - 1)), value, value.new_zeros(()))


def vjp(
    pairs: Iterable[tuple[Tensor, Tensor]], inputs: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor]:
    """Return the gradient of each input, or zeros, from outputs and their cotangents."""
    used = [(y, grad) for y, grad in pairs if y.requires_grad]
    if not (used and (wanted := [each for each in inputs if each.requires_grad])):
        return list(map(torch.zeros_like, inputs))
    ys, grads = zip(*used, strict=True)
    found = iter(torch.autograd.grad(ys, wanted, grads, None, create_graph, allow_unused=True))
    gradients = ((x, next(found) if x.requires_grad else None) for x in inputs)
    return [torch.zeros_like(x) if gradient is None else gradient for x, gradient in gradients]


def leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


class CaptureTangents(NamedTuple):
    """Of the tensors that a function captures, by their positions. Each is [B, n]."""

    arguments: Mapping[int, Tensor]
    weights: Mapping[int, tuple[Tensor, Tensor]]  # of rank one, which needs no second product


class BoundFunction:
    """Rows whose cotangent is zero add nothing to any gradient, even if their values are NaN.

    Args:
        gradients: where the gradient of an argument goes, by its position, if it is wanted.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        graph: RowGraph,
        arguments: Sequence[Buffer],
        gradients: Mapping[int, Buffer],
        weights: Sequence[SharedMatrix],
    ) -> None:
        self._builder, self.graph, self._weights = builder, graph, weights
        self._arguments, self._gradients = [buffer.load() for buffer in arguments], gradients
        self._sums = {i: builder.variable(torch.zeros_like(self._arguments[i])) for i in gradients}
        self.mask = builder.variable(builder.full(True, torch.bool))  # No other row's counts.
        self._forward = builder.routine(self.evaluate)
        self._backward = builder.routine(self._differentiate)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the results, each [B, n]."""
        return _RoutineCall.apply(self._forward, self.vjp, *inputs, _anchor())  # type: ignore[no-any-return]

    def vjp(self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the gradients of `inputs`, and add to those of the captures."""
        rows = torch.cat([each != 0 for each in cotangents], 1).any(1) & self.mask.get()
        gradients = self._builder.variable([torch.zeros_like(each) for each in inputs])
        self._builder.if_any(
            rows, lambda: gradients.set(list(self._backward(rows, *inputs, *cotangents)))
        )
        return gradients.get()

    def make_jvp(self, tangents: CaptureTangents) -> Routine:
        """Return the function from a tangent of the second input, and the inputs, to the first
        result and its derivative. Neither has a graph."""
        return self._builder.routine(functools.partial(self._jvp, tangents))

    def store_gradients(self) -> None:
        for position, buffer in self._gradients.items():
            buffer.store(self._sums[position].get().double(), add=True)

    def evaluate(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the results, in line and without a graph."""

        def matmul(x: Tensor, node: SharedMatmul) -> Tensor:
            return self._weights[node.position].multiply(x, node.is_transposed)

        return self.graph(inputs, self._arguments, matmul)

    def _arguments_with_leaves(self, positions: Container[int]) -> list[Tensor]:
        return [leaf(each) if i in positions else each for i, each in enumerate(self._arguments)]

    def _jvp(self, captures: CaptureTangents, tangent: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        """Transpose the backward pass, which is linear in a cotangent that is never computed."""
        t, u, *rest = inputs
        u, arguments = leaf(u), self._arguments_with_leaves(captures.arguments)
        pairs = [(u, tangent)]
        pairs += [(arguments[position], each) for position, each in captures.arguments.items()]

        def matmul(x: Tensor, node: SharedMatmul) -> Tensor:
            weight = node.position
            product: Tensor = _MatrixProduct.apply(self._weights[weight], False, None, x, _anchor())
            if weight in captures.weights:
                outputs, inputs = (each.unsqueeze(1) for each in captures.weights[weight])
                pairs.append((product, (x.detach() * inputs).sum(-1, keepdim=True) * outputs))
            return product

        with torch.enable_grad():
            result = self.graph([t, u, *rest], arguments, matmul)[0]
            cotangent = leaf(torch.zeros_like(result))
            targets, tangents = zip(*pairs, strict=True)
            gradients = vjp([(result, cotangent)], targets, create_graph=True)
            [change] = vjp(zip(gradients, tangents, strict=True), [cotangent])
        return result.detach(), change

    def _differentiate(self, rows: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        def matmul(x: Tensor, node: SharedMatmul) -> Tensor:
            return _MatrixProduct.apply(self._weights[node.position], False, rows, x, anchor)  # type: ignore[no-any-return]

        split, anchor = len(tensors) - len(self.graph.outputs), _anchor()
        inputs, arguments = [*map(leaf, tensors[:split])], self._arguments_with_leaves(self._sums)
        with torch.enable_grad():
            outputs, cotangents = self.graph(inputs, arguments, matmul), tensors[split:]
            found = vjp(zip(outputs, cotangents, strict=True), [*inputs, *arguments, anchor])
        for position, total in self._sums.items():
            total.add(where_rows(rows, found[split + position]))
        return [where_rows(rows, each) for each in found[:split]]


class _RoutineCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Routine, backward: Callable[..., Any], *inputs: Tensor) -> Any:
        ctx.vjp, ctx.inputs = backward, [each.detach() for each in inputs[:-1]]
        return tuple(each.clone() for each in forward(*ctx.inputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return None, None, *ctx.vjp(ctx.inputs, cotangents), None


class _MatrixProduct(torch.autograd.Function):
    """Only the rows in `mask` add to the matrix's gradient, and none without one."""

    @staticmethod
    def forward(
        ctx: Any, weight: SharedMatrix, transposed: bool, mask: Tensor | None, x: Tensor, _: Any
    ) -> Tensor:
        ctx.weight, ctx.transposed, ctx.mask, ctx.x = weight, transposed, mask, x.detach()
        return weight.multiply(x, transposed)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        if ctx.mask is not None and ctx.weight.is_trained:
            ctx.weight.add_gradient(where_rows(ctx.mask, cotangent), where_rows(ctx.mask, ctx.x))
        gradient = _MatrixProduct.apply(ctx.weight, not ctx.transposed, None, cotangent, None)
        return None, None, None, gradient, None
