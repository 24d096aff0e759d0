"""A traced function inside a kernel: its value, vjp and jvp, each as a routine.

Torch's autograd runs above the symbolic tensors, so there are no derivative rules here but that of
a weight's product. The gradients of the captured tensors are accumulated over all calls.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep.compiler.autodiff._tables import KernelTable
from backsweep.compiler.ir._builder import Buffer, KernelBuilder, Matrix, Routine
from backsweep.compiler.ir._graph import RowGraph, SharedMatmul
from backsweep.compiler.ir._symbolic_tensor import is_nonzero

Evaluation: TypeAlias = Callable[..., Sequence[Tensor]]  # in line, and with a graph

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


def jvp(
    function: Evaluation, primals: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Return the results and their tangents, both with graphs.

    It transposes the backward pass, which is linear in a cotangent that is never computed.
    """
    with torch.enable_grad(), primals[0].program.exact_zeros():  # type: ignore[attr-defined]
        own = [each.view_as(each) if each.requires_grad else leaf(each) for each in primals]
        results = function(*own)
        cotangents = [leaf(torch.zeros_like(each)) for each in results]
        gradients = vjp(zip(results, cotangents, strict=True), own, create_graph=True)
        return results, vjp(zip(gradients, tangents, strict=True), cotangents, create_graph=True)


def leaf(tensor: Tensor) -> Tensor:
    return torch.detach(tensor).requires_grad_(tensor.is_floating_point())


class Direction(NamedTuple):
    """In the tensors that a function captures, by their positions. Each is [B, n].

    All the entries of a table move alike.
    """

    arguments: Mapping[int, Tensor]
    weights: Mapping[int, tuple[Tensor, Tensor]]  # of rank one, which needs no second product


class BoundFunction:
    """Rows whose cotangent is zero add nothing to any gradient, even if their values are NaN.

    Args:
        gradients: where a gradient goes, by the place among the arguments and then the weights.
            A weight that is trained and has none is summed over the rows as it is computed.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        graph: RowGraph,
        arguments: Sequence[Tensor | KernelTable],
        weights: Sequence[Matrix],
        gradients: Mapping[int, Buffer],
    ) -> None:
        self._builder, self.graph, self._gradients = builder, graph, gradients
        self._arguments, count = list[Any](arguments), len(arguments)
        self._sums = {
            place: builder.variable(torch.zeros_like(self._arguments[place]))
            for place in gradients
            if place < count
        }
        self._weights = [
            weight._replace(total=builder.variable(torch.zeros_like(weight.own)))
            if place in gradients and weight.own is not None
            else weight
            for place, weight in enumerate(weights, count)
        ]
        self.mask = builder.variable(builder.full(True, torch.bool))  # No other row's counts.
        self._define(lambda evaluate, *inputs: evaluate(*inputs))

    def derived(self, transform: Evaluation) -> "BoundFunction":
        """Return `transform(evaluate, *inputs)`, as a function of the same captures."""
        function = copy.copy(self)
        function._define(transform)
        return function

    def _define(self, transform: Evaluation) -> None:
        self._transform = transform
        self._forward = self._builder.routine(self.evaluate)
        self._backward = self._builder.routine(self._differentiate)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the results, each [B, n]."""
        return _RoutineCall.apply(self._forward, self.vjp, *inputs, _anchor())  # type: ignore[no-any-return]

    def evaluate(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the results, in line and without a graph."""
        return [
            *map(torch.detach, self._evaluate(inputs, self._arguments, _Products(self._weights)))
        ]

    def vjp(self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the gradients of `inputs`, and add to those of the captures."""
        rows = torch.cat([*map(is_nonzero, cotangents)], 1).any(1) & self.mask.get()
        gradients = self._builder.variable([torch.zeros_like(each) for each in inputs])
        self._builder.if_any(
            rows, lambda: gradients.set(list(self._backward(rows, *inputs, *cotangents)))
        )
        return gradients.get()

    def make_jvp(self, directions: Sequence[Direction]) -> Routine:
        """Return the first result and its derivatives along each set of `directions`.

        The routine takes the inputs, with the second one's derivatives beside it, in the order of
        those sets as binary numbers. Its results are in that order, and have no graph.
        """

        def along(t: Tensor, both: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            zero = torch.zeros_like(both[:, :1])

            def nested(blocks: Sequence[Tensor], *amounts: Tensor) -> list[Tensor]:
                if not (half := len(blocks) // 2):
                    return [self._displaced(directions, amounts, t, blocks[0], *rest)]
                primals, tangents = [*blocks[:half], zero], [*blocks[half:], zero + 1]
                values, changes = jvp(lambda *x: nested(x[:-1], *amounts, x[-1]), primals, tangents)
                return [*values, *changes]

            return [*map(torch.detach, nested(both.chunk(2 ** len(directions), 1)))]

        return self._builder.routine(along)

    def make_vjp(self, direction: Direction) -> Routine:
        """Return the routine from a cotangent and the inputs to the second input's gradient, and
        the captures' along `direction`. It adds to no gradient."""

        def pull_back(cotangent: Tensor, t: Tensor, u: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            u, amount = leaf(u), leaf(torch.zeros_like(u[:, :1]))
            with torch.enable_grad(), self._builder.program.exact_zeros():
                result = self._displaced([direction], [amount], t, u, *rest)
                return vjp([(result, cotangent)], [u, amount])

        return self._builder.routine(pull_back)

    def store_gradients(self) -> None:
        totals = [weight.total for weight in self._weights]
        for place, buffer in self._gradients.items():
            total = self._sums.get(place) or totals[place - len(self._arguments)]
            assert total is not None
            buffer.store(total.get().double(), add=True)

    def _evaluate(
        self, inputs: Sequence[Tensor], arguments: Sequence[Any], matmul: Callable[..., Tensor]
    ) -> Sequence[Tensor]:
        return self._transform(lambda *inputs: self.graph(inputs, arguments, matmul), *inputs)

    def _displaced(
        self, directions: Sequence[Direction], amounts: Sequence[Tensor], *inputs: Tensor
    ) -> Tensor:
        """Move the captures by `amounts`, [1, 1], which are zero but have derivatives."""
        arguments, products = list(self._arguments), _Products(self._weights)
        moves = list(zip(directions, amounts, strict=True))
        for direction, amount in moves:
            for place, change in direction.arguments.items():
                own, shift = arguments[place], amount.to(change.dtype) * change
                if isinstance(own, KernelTable):
                    arguments[place] = own._replace(
                        shift=shift if own.shift is None else own.shift + shift
                    )
                else:
                    arguments[place] = own + shift

        def matmul(x: Tensor, node: SharedMatmul) -> Tensor:
            product = products(x, node)
            for direction, amount in moves:
                if node.position in direction.weights:
                    outputs, inputs = direction.weights[node.position]
                    size = (x * inputs).sum(-1, keepdim=True) * amount.to(x.dtype)
                    product = product + size * outputs
            return product

        return self._evaluate(inputs, arguments, matmul)[0]

    def _differentiate(self, rows: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        program, products = self._builder.program, _Products(self._weights)
        split = len(tensors) - len(self.graph.outputs)
        inputs, cotangents = [*map(leaf, tensors[:split])], tensors[split:]
        leaves = {place: leaf(self._arguments[place]) for place in self._sums}
        arguments = [
            x._replace(rows=lambda: products.rows, anchor=products.anchor)
            if isinstance(x, KernelTable)
            else leaves.get(place, x)
            for place, x in enumerate(self._arguments)
        ]
        with torch.enable_grad():
            outputs = self._evaluate(inputs, arguments, products)
            products.rows = rows  # Only now: the function may run backward passes of its own.
            with program.exact_zeros():
                pairs, targets = zip(outputs, cotangents, strict=True), [*inputs, *leaves.values()]
                # Some operations have a formula that can be differentiated only for create_graph.
                found = vjp(pairs, [*targets, products.anchor], program.is_differentiable)
        for total, gradient in zip(self._sums.values(), found[split:], strict=False):
            total.add(where_rows(rows, gradient))
        return [where_rows(rows, torch.detach(each)) for each in found[:split]]


class _RoutineCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Routine, backward: Callable[..., Any], *inputs: Tensor) -> Any:
        ctx.vjp, ctx.inputs = backward, [*map(torch.detach, inputs[:-1])]
        return tuple(each.clone() for each in forward(*ctx.inputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return None, None, *ctx.vjp(ctx.inputs, cotangents), None


class _Products:
    """The products of one evaluation. Once `rows` is set, they add to the weights' gradients."""

    def __init__(self, weights: Sequence[Matrix]) -> None:
        self._weights, self.anchor = weights, _anchor()
        self.rows: Tensor | None = None

    def __call__(self, x: Tensor, node: SharedMatmul) -> Tensor:
        weight = self._weights[node.position]
        if not (torch.is_grad_enabled() and (x.requires_grad or weight.is_trained)):
            return weight.multiply(x, node.is_transposed)
        return _MatrixProduct.apply(self, weight, node.is_transposed, x, self.anchor)  # type: ignore[no-any-return]


class _MatrixProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, products: _Products, weight: Matrix, transposed: bool, x: Tensor, _: Tensor
    ) -> Tensor:
        ctx.given, ctx.x = (products, weight, transposed), torch.detach(x)
        return weight.multiply(x, transposed)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        products, weight, transposed = ctx.given
        if products.rows is not None and weight.is_trained:
            sides = [where_rows(products.rows, torch.detach(each)) for each in (cotangent, ctx.x)]
            weight.add_gradient(*(sides[::-1] if transposed else sides))
        back = _MatrixProduct.apply(products, weight, not transposed, cotangent, products.anchor)
        return None, None, None, back, None
