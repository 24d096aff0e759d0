"""A field together with its derivative along a tangent, in one eager call.

The direction in the tensors that the field captures is applied as they are used, so none has to be
known beforehand. Forward mode is the cheapest. What it cannot follow gets two backward passes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from backsweep import _torch
from backsweep._dynamo import force_eager
from backsweep.ode._autodiff import _perturbation
from backsweep.ode._autodiff._captures import Captures
from backsweep.ode._autodiff._directions import Scales, direction, factors
from backsweep.ode._autodiff._perturbation import DualPerturbation, Perturbation, is_differentiated
from backsweep.ode._indexing import RowFunction


class NoForwardMode(Exception):
    """The field does something that forward mode cannot follow."""


def transform_order() -> int:
    """Return how often the running `torch.func` transforms differentiate: 0, 1, or 2 for more."""
    return min(2, sum(kind in ("Grad", "Jvp") for kind in _torch.func_transforms()))


class Linearisation:
    """`linearisation(field, t, both, *rest)` returns the slopes of a state and its tangents.

    Args:
        order: 1 or 2. The state and its tangents are `2^order` blocks of columns.
        is_transposed: use backward passes, and with them the transposed Jacobian.
        captures: told of what the field captures. Without it, the state's slope keeps its graph.
        scales: of the direction in those tensors.
        is_exact: let the backward passes give the true tangent, by differentiating `f` twice.
    """

    def __init__(
        self,
        order: int,
        is_transposed: bool,
        captures: Captures | None,
        scales: Scales,
        is_exact: bool = False,
    ) -> None:
        self._order, self._captures, self._scales = order, captures, scales
        self._directions: dict[tuple[Any, ...], Tensor] = {}
        self._duals = list[tuple[Tensor, Tensor, Tensor]]()  # captured, its primal, its direction
        self._apply: Callable[..., list[Tensor]] = self._by_duals
        if is_transposed:
            self._apply = self._by_double_backward if is_exact else self._by_backward_passes
        elif order > 1 or _torch.in_func_transform():
            self._apply = self._by_transforms

    def __call__(self, field: RowFunction, t: Tensor, both: Tensor, *rest: Tensor) -> Tensor:
        blocks = [each.contiguous() for each in both.chunk(2**self._order, 1)]
        with force_eager():
            slope, *others = self._apply(lambda t, u: field(t, u, *rest), t, *blocks)
        return torch.cat([slope, *(each.detach().nan_to_num(0, 0, 0) for each in others)], 1)

    def with_graph(self, field: RowFunction, t: Tensor, both: Tensor, *rest: Tensor) -> Tensor:
        """The same, but differentiable in `t` and the state, for the tangents' Jacobian."""
        blocks = [each.contiguous() for each in both.chunk(2**self._order, 1)]
        is_forward = self._apply != self._by_double_backward
        with force_eager():
            along = self._nested_jvp if is_forward else self._double_backward
            return torch.cat(along(lambda t, u: field(t, u, *rest), t, *blocks), 1)

    def _direction(self, tensor: Tensor, place: int, order: int = 0) -> Tensor:
        key = place, order, tensor.shape, tensor.dtype, tensor.device
        if key not in self._directions:
            seed = place + 1000 * order
            with _torch.outside_func_transforms():
                if _perturbation.is_matrix(tensor):
                    pair = factors(len(tensor), tensor.shape[1:].numel(), seed, tensor)
                    self._directions[key] = torch.outer(*pair).view(tensor.shape)
                else:
                    self._directions[key] = direction(tensor.shape, seed, tensor)
        found, scaled = self._directions[key], self._scales.get(id(tensor))
        return found if scaled is None else found * scaled[1]

    def _is_wanted(self, tensor: Tensor) -> bool:
        """A tensor that was frozen since counts too, so that a repeated step comes out the same."""
        return is_differentiated(tensor) or bool(self._captures and self._captures.has(tensor))

    def _observe(self, field: RowFunction, t: Tensor, u: Tensor) -> None:
        if self._captures is not None and not _torch.in_func_transform():
            self._captures.observe(field, t, u)

    def _displaced(self, field: RowFunction, t: Tensor, u: Tensor, *amounts: Tensor) -> Tensor:
        """Call `field` with each captured tensor moved along its direction of each order."""

        def swap(tensor: Tensor, place: int) -> Tensor:
            moved = tensor if self._captures is None else tensor.detach()
            for order, amount in enumerate(amounts):
                moved = moved + amount.to(tensor) * self._direction(tensor, place, order)
            return moved

        with Perturbation(swap, [t, u], self._is_wanted):
            return field(t, u)

    def _by_duals(self, field: RowFunction, t: Tensor, u: Tensor, tangent: Tensor) -> list[Tensor]:
        new, make_dual = [], _torch.make_dual

        def swap(tensor: Tensor, place: int) -> Tensor:
            primal = tensor if self._captures is None else tensor.detach()
            new.append((tensor, primal, self._direction(tensor, place)))
            return make_dual(*new[-1][1:])

        try:
            with _torch.shared_dual_level(), _torch.forward_ad_enabled():
                dual = make_dual(u, tangent.detach())
                earlier = [(x, make_dual(primal, change)) for x, primal, change in self._duals]
                with DualPerturbation(swap, [t, dual], self._is_wanted, earlier):
                    result = field(t, dual)
                slope, change = _torch.unpack_dual(result)
        except RuntimeError as error:
            raise NoForwardMode from error
        if self._captures is not None:
            if slope.requires_grad:  # A tensor got past the mode.
                raise NoForwardMode
            if new and not self._captures.knows(found := [each[0] for each in new]):
                self._observe(field, t, u)
            if new and self._captures.knows(found):  # They outlive the call, so keep them ready.
                self._duals += new
        return [slope, torch.zeros_like(slope) if change is None else change]

    def _by_transforms(self, field: RowFunction, t: Tensor, *blocks: Tensor) -> list[Tensor]:
        slope, *others = self._nested_jvp(field, t, *blocks)
        self._observe(field, t, blocks[0])
        return [slope if self._captures is None else slope.detach(), *others]

    def _nested_jvp(self, field: RowFunction, t: Tensor, *blocks: Tensor) -> list[Tensor]:
        zero = blocks[0].new_zeros(())

        def along(blocks: Sequence[Tensor], *amounts: Tensor) -> list[Tensor]:
            if not (half := len(blocks) // 2):
                return [self._displaced(field, t, blocks[0], *amounts)]
            primals, tangents = (blocks[:half], zero), (blocks[half:], zero + 1)
            pair = torch.func.jvp(lambda x, new: along(x, *amounts, new), primals, tangents)
            return [*pair[0], *pair[1]]

        _torch.load_forward_mode()
        try:
            return along(blocks)
        except RuntimeError as error:
            raise NoForwardMode from error

    def _by_double_backward(self, field: RowFunction, t: Tensor, *blocks: Tensor) -> list[Tensor]:
        self._observe(field, t, blocks[0])
        return [each.detach() for each in self._double_backward(field, t, *blocks)]

    def _double_backward(
        self, field: RowFunction, t: Tensor, u: Tensor, tangent: Tensor
    ) -> list[Tensor]:
        """A backward pass is linear in its cotangent, and its transpose gives the tangent."""
        if _torch.in_func_transform():
            displaced, zero = functools.partial(self._displaced, field, t), u.new_zeros(())
            slope, vjp = torch.func.vjp(displaced, u, zero)[:2]
            return [slope, *torch.func.vjp(vjp, torch.zeros_like(slope))[1]((tangent, zero + 1))]
        with torch.enable_grad():
            slope, aliases, directions, _ = self._on_aliases(field, t, u)
            cotangent = torch.zeros_like(slope, requires_grad=True)
            pairs = zip(_vjp(slope, cotangent, aliases, True), [tangent, *directions], strict=True)
            total = sum(((a * b).real.sum().to(u) for a, b in pairs), u.new_zeros(()))
            return [slope, *_vjp(total, torch.ones_like(total), [cotangent], True)]

    def _by_backward_passes(
        self, field: RowFunction, t: Tensor, u: Tensor, tangent: Tensor
    ) -> list[Tensor]:
        """Return `∂f/∂uᵀ δ + c (cᵀ ∂f/∂p v)`, for a fixed `c`. It varies as the tangent would."""
        weights = self._direction(u[0], 0).expand_as(u)
        if _torch.in_func_transform():
            displaced = functools.partial(self._displaced, field, t)
            slope, vjp = torch.func.vjp(displaced, u, u.new_zeros(()))[:2]
            change, forcing = vjp(tangent)[0], vjp(weights)[1]
        else:
            slope, change, forcing = self._plain_passes(field, t, u, tangent, weights)
        self._observe(field, t, u)
        change = change + weights * (forcing.nan_to_num(0, 0, 0) * u.numel() ** -0.5)
        return [slope if self._captures is None else slope.detach(), change]

    def _plain_passes(
        self, field: RowFunction, t: Tensor, u: Tensor, tangent: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        had_graph = u.requires_grad or t.requires_grad
        with torch.enable_grad():
            slope, aliases, directions, captured = self._on_aliases(field, t, u)
            [change] = _vjp(slope, tangent.detach(), aliases[:1])
            of_captured = _vjp(slope, weights, aliases[1:])
        terms = ((a * b).real.sum().to(u) for a, b in zip(of_captured, directions, strict=True))
        forcing = sum(terms, u.new_zeros(()))
        needs_graph = had_graph or any(each.requires_grad for each in captured)
        if not (needs_graph and torch.is_grad_enabled()):
            slope = _without_graph(slope)
        return slope, change, forcing

    def _on_aliases(
        self, field: RowFunction, t: Tensor, u: Tensor
    ) -> tuple[Tensor, list[Tensor], list[Tensor], list[Tensor]]:
        """Return the slope; views of `u` and the captures; the captures' directions; and those.

        Passes that end at such views run no hook and enter no older graph.
        """
        aliases, directions, was_custom = list[Tensor](), list[Tensor](), _torch.in_custom_forward()

        def alias(tensor: Tensor, place: int = 0) -> Tensor:
            directions.extend([self._direction(tensor, place)] if place else [])
            # A custom function's node already points at the tensor itself.
            is_bound = tensor.requires_grad and _torch.in_custom_forward() and not was_custom
            with _torch.outside_func_transforms(), torch.enable_grad():
                anchor = aliases[0] if aliases else u.new_zeros(0).requires_grad_()
                aliases.append(tensor if is_bound else _Alias.apply(tensor, anchor))
            return aliases[-1]

        with Perturbation(alias, [t, own := alias(u)], self._is_wanted) as mode:
            return field(t, own), aliases, directions, mode.captured


class _Alias(torch.autograd.Function):
    """A view that comes after `anchor`. A pass that ends at it then skips all that is older."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return cotangent, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor) -> Tensor:
        return tangent.clone()


def _vjp(
    slope: Tensor, cotangent: Tensor, inputs: Sequence[Tensor], keeps_graph: bool = False
) -> Sequence[Tensor]:
    if not (inputs and slope.requires_grad):
        return [torch.zeros_like(each) for each in inputs]
    try:
        found = torch.autograd.grad(
            slope, inputs, cotangent, True, keeps_graph, materialize_grads=True
        )
    except RuntimeError as error:
        error.add_note(
            "An adaptive solver differentiates the field to choose its steps. If the field "
            "uses a checkpoint, pass use_reentrant=False; or else take fixed steps."
        )
        raise
    dense = (each if each.layout == torch.strided else each.to_dense() for each in found)
    return [each if keeps_graph else each.detach() for each in dense]


def _without_graph(tensor: Tensor) -> Tensor:
    if not (_torch.in_dual_level() and _perturbation.has_tangent(tensor)):
        return tensor.detach()
    return _torch.make_dual(*(each.detach() for each in forward_ad.unpack_dual(tensor)))
