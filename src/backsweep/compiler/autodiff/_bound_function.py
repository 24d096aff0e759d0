"""A traced function as a driver sees it: differentiable, and adding up its captures' gradients."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.compiler.autodiff._activity import Demand
from backsweep.compiler.ir._builder import Buffer, KernelBuilder, Routine, Weight
from backsweep.compiler.ir._graph import RowGraph


def vjp(
    pairs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor]:
    """Return the gradients of `inputs` from outputs and their cotangents, with zeros for none."""
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    wanted = [each for each in inputs if each.requires_grad]
    found: dict[int, Tensor | None] = {}
    if pairs and wanted:
        outputs, cotangents = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(
            outputs, wanted, cotangents, create_graph=create_graph, allow_unused=True
        )
        found = dict(zip(map(id, wanted), gradients, strict=True))
    return [torch.zeros_like(x) if (g := found.get(id(x))) is None else g for x in inputs]


def leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


class CaptureTangents(NamedTuple):
    """Of the tensors that a function captures, by their places. Each is [B, n]."""

    arguments: Mapping[int, Tensor]
    weights: Mapping[int, tuple[Tensor, Tensor]]  # of rank one, which needs no second product


class BoundFunction:
    """Rows whose cotangent is zero add nothing to any gradient, even if their values are NaN.

    Args:
        totals: where the gradient of each argument goes, if it is wanted.
        trained: whether that of each weight is.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        graph: RowGraph,
        arguments: Sequence[Buffer],
        weights: Sequence[Weight],
        totals: Sequence[Buffer | None],
        trained: Sequence[bool],
    ) -> None:
        self._builder, self._graph, self._weights, self._trained = builder, graph, weights, trained
        self._arguments, self._totals = [table.load() for table in arguments], totals
        self._sums = {
            place: builder.variable(torch.zeros_like(self._arguments[place]))
            for place, total in enumerate(totals)
            if total is not None
        }
        self.mask = builder.variable(builder.full(True, torch.bool))  # No other row's counts.
        self._forward = builder.routine(self._evaluate)
        self._backward = builder.routine(functools.partial(self._differentiate, False))
        self._gated_backward = builder.routine(functools.partial(self._differentiate, True))

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the results, each [B, n]."""
        # The last input makes autograd call us even if only the captures want a gradient.
        anchor = torch.empty(0, requires_grad=True)
        return _Call.apply(self._forward, self.vjp, *inputs, anchor)  # type: ignore[no-any-return]

    def vjp(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], present: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """Return the gradients of `inputs`, and add to those of the captures.

        Args:
            present: the rows in which each cotangent is there, and not a zero that stands for none.
                By default all are.
        """
        rows = torch.cat([each != 0 for each in cotangents], 1).any(1) & self.mask.get()
        gradients = self._builder.variable([torch.zeros_like(each) for each in inputs])
        backward = self._gated_backward if present else self._backward
        self._builder.shortcut(
            rows, lambda: gradients.set(list(backward(rows, *inputs, *cotangents, *present)))
        )
        return gradients.get()

    def active_inputs(self, inputs: Sequence[Tensor], present: Sequence[Tensor]) -> list[Tensor]:
        """Return the rows in which `vjp` gives each input a gradient."""
        return Demand(self._graph, present, inputs).of_inputs()

    def make_jvp(self, tangents: CaptureTangents) -> Routine:
        """Return the function from a tangent of the second input, and the inputs, to the first
        result and its derivative. Neither has a graph."""
        return self._builder.routine(functools.partial(self._jvp, tangents))

    def finish(self) -> None:
        for place, total in enumerate(self._totals):
            if total is not None:
                total.store(self._sums[place].get().double(), add=True)

    def _evaluate(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._graph(inputs, self._arguments, lambda x, at, _: self._weights[at].multiply(x))

    def _jvp(self, moves: CaptureTangents, tangent: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        """Transpose the backward pass, which is linear in a cotangent that is never computed."""
        (t, u, *rest), anchor = inputs, torch.empty(0, requires_grad=True)
        with torch.enable_grad():
            arguments = [
                leaf(each) if place in moves.arguments else each
                for place, each in enumerate(self._arguments)
            ]
            pairs = [(u := leaf(u), tangent)]
            pairs += [(arguments[place], each) for place, each in moves.arguments.items()]

            def multiply(x: Tensor, place: int, _: Tensor | None) -> Tensor:
                product: Tensor = _Multiply.apply(self._weights[place], False, None, x, anchor)
                if place in moves.weights:
                    outputs, inputs = (each.unsqueeze(1) for each in moves.weights[place])
                    pairs.append((product, (x.detach() * inputs).sum(-1, keepdim=True) * outputs))
                return product

            result = self._graph([t, u, *rest], arguments, multiply)[0]
            cotangent = leaf(torch.zeros_like(result))
            targets, tangents = zip(*pairs, strict=True)
            gradients = vjp([(result, cotangent)], targets, create_graph=True)
            [change] = vjp(list(zip(gradients, tangents, strict=True)), [cotangent])
        return result.detach(), change

    def _differentiate(self, is_gated: bool, rows: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        def masked(value: Tensor, rows: Tensor = rows) -> Tensor:
            return torch.where(rows.view(-1, *[1] * (value.ndim - 1)), value, value.new_zeros(()))

        def multiply(x: Tensor, place: int, demanded: Tensor | None) -> Tensor:
            own = rows if demanded is None else rows & demanded
            mask = functools.partial(masked, rows=own) if self._trained[place] else None
            return _Multiply.apply(self._weights[place], False, mask, x, anchor)  # type: ignore[no-any-return]

        count, anchor = len(self._graph.outputs), torch.empty(0, requires_grad=True)
        split = len(tensors) - count * (1 + is_gated)
        cotangents, present = tensors[split : split + count], tensors[split + count :]
        gates = Demand(self._graph, present, tensors[:split]) if is_gated else None
        with torch.enable_grad():
            inputs = [leaf(each) for each in tensors[:split]]
            arguments = [
                leaf(each) if place in self._sums else each
                for place, each in enumerate(self._arguments)
            ]
            pairs = zip(self._graph(inputs, arguments, multiply, gates), cotangents, strict=True)
            found = vjp(list(pairs), [*inputs, *arguments, anchor])
        for place, total in self._sums.items():
            total.add(masked(found[split + place]))
        return [masked(each) for each in found[:split]]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *inputs: Tensor) -> Any:
        ctx.vjp, ctx.inputs = backward, [each.detach() for each in inputs[:-1]]
        return tuple(each.clone() for each in forward(*ctx.inputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return None, None, *ctx.vjp(ctx.inputs, cotangents), None


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Weight,
        transposed: bool,
        mask: Callable[[Tensor], Tensor] | None,
        x: Tensor,
        anchor: Tensor | None,
    ) -> Tensor:
        ctx.weight, ctx.transposed, ctx.mask, ctx.x = weight, transposed, mask, x.detach()
        return weight.multiply(x, transposed)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        if ctx.mask is not None:
            ctx.weight.add_gradient(ctx.mask(cotangent), ctx.mask(ctx.x))
        return (
            None,
            None,
            None,
            _Multiply.apply(ctx.weight, not ctx.transposed, None, cotangent, None),
            None,
        )
