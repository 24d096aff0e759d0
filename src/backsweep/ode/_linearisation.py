"""A field together with its derivative along a tangent, in one eager call.

The direction in the tensors that the field captures is applied as they are used, so none has to be
known beforehand. Forward mode is the cheapest. What it cannot follow gets two backward passes.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from backsweep import _torch_private
from backsweep._eager import uncompiled
from backsweep.ode._captures import Captures
from backsweep.ode._directions import direction, factors
from backsweep.ode._system import Function

# Given an operand without a tangent, these take thirty times as long as with a tangent of zero.
_ARITHMETIC = {"add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_", "__rdiv__"}
_NEED_TANGENTS = {"linear", "addmm", "addcmul", "maximum", "minimum", "max", "min", *_ARITHMETIC}

_METADATA = {Tensor.shape.__get__, Tensor.dtype.__get__}  # type: ignore[attr-defined]

_Swap = Callable[[Tensor, int], Tensor]  # of a tensor and its place among those captured
_Test = Callable[[Tensor], bool]


class NoForwardMode(Exception):
    """The field does something that forward mode cannot follow."""


def transform_order() -> int:
    """Return how often the running `torch.func` transforms differentiate: 0, 1, or 2 for more."""
    return min(2, sum(kind in ("Grad", "Jvp") for kind in _torch_private.func_transforms()))


class _Perturbation(TorchFunctionMode):
    """Give operations `swap(tensor, place)` for each older tensor that is being differentiated.

    Args:
        earlier: what such a mode has captured before, with its swaps. They keep their places.
    """

    def __init__(
        self,
        swap: _Swap,
        own: Sequence[Tensor],
        is_wanted: _Test,
        earlier: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        super().__init__()
        self._swap, self._is_wanted, self.captured = swap, is_wanted, [x for x, _ in earlier]
        self._depth = len(_torch_private.func_transforms())  # Any deeper ones are the field's own.
        # Every key is the id of its value or of a captured tensor, so none is used twice.
        self._known = {id(a): b for a, b in (*earlier, *zip(own, own, strict=True))}
        self.swaps = {id(swapped) for _, swapped in earlier}
        self._counts: collections.Counter[bool] | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(function, "__name__", "")) == "__set__":
            return function(*args)
        if function in _METADATA:
            return function(*args)
        known = self._known
        args = [known[id(each)] if id(each) in known else self._visit(each) for each in args]
        keywords = {key: self._visit(value) for key, value in kwargs.items()} if kwargs else {}
        result = function(*self.operands(name, args), **keywords)
        for each in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(each, Tensor):
                known.setdefault(id(each), each)
        return result

    def operands(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        return args

    def _visit(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._visit, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._known:
            swapped = value
            if _torch_private.transform_level(value) <= self._depth and self._is_wanted(value):
                self._counts = self._counts or collections.Counter(map(_is_matrix, self.captured))
                self._counts[kind := _is_matrix(value)] += 1
                self.captured.append(value)
                swapped = self._swap(value, self._counts[kind])
            self._known[id(value)] = swapped
        return self._known[id(value)]


class _DualPerturbation(_Perturbation):
    def operands(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        if name not in _NEED_TANGENTS:
            return args
        duals = [each for each in args if id(each) in self.swaps or _has_tangent(each)]
        if len(duals) in (0, len(args)):
            return args

        def dual(value: Any) -> Any:
            if name in _ARITHMETIC and type(value) in (float, int):
                # Beside a tensor with axes, this promotes and rounds just as the number does.
                dtype = torch.float64 if duals[0].ndim else duals[0].dtype
                value = torch.full((), value, dtype=dtype, device="cpu")
            if not isinstance(value, Tensor) or _has_tangent(value):
                return value
            if not (value.is_floating_point() or value.is_complex()):
                value = value.to(duals[0].dtype)
            return _torch_private.make_dual(value, torch.zeros_like(value))

        # The target of an operation in place must stay itself.
        kept = name.endswith("_") and not name.endswith("__")
        return [*args[:kept], *map(dual, args[kept:])]


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.numel() > 0


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and _torch_private.unpack_dual(value)[1] is not None


def _is_differentiated(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.layout == torch.strided):
        return False
    if _torch_private.is_transformed(tensor):
        return True
    return tensor.requires_grad or (_torch_private.in_dual_level() and _has_tangent(tensor))


class Linearisation:
    """`linearisation(field, t, both, *rest)` returns the slopes of a state and its tangents.

    Args:
        order: 1 or 2. The state and its tangents are `2^order` blocks of columns.
        is_transposed: use backward passes, and with them the transposed Jacobian.
        captures: told of what the field captures. Without it, the state's slope keeps its graph.
    """

    def __init__(self, order: int, is_transposed: bool, captures: Captures | None) -> None:
        self._order, self._captures = order, captures
        self._directions: dict[tuple[Any, ...], Tensor] = {}
        self._duals = list[tuple[Tensor, Tensor, Tensor]]()  # captured, its primal, its direction
        self._apply: Callable[..., list[Tensor]] = self._by_duals
        if is_transposed:
            self._apply = self._by_backward_passes
        elif order > 1 or _torch_private.in_func_transform():
            self._apply = self._by_transforms

    def __call__(self, field: Function, t: Tensor, both: Tensor, *rest: Tensor) -> Tensor:
        blocks = [each.contiguous() for each in both.chunk(2**self._order, 1)]
        with uncompiled():
            slope, *others = self._apply(lambda t, u: field(t, u, *rest), t, *blocks)
        return torch.cat([slope, *(each.detach().nan_to_num(0, 0, 0) for each in others)], 1)

    def _direction(self, tensor: Tensor, place: int, order: int = 0) -> Tensor:
        key = place, order, tensor.shape, tensor.dtype, tensor.device
        if key not in self._directions:
            seed = place + 1000 * order
            with _torch_private.outside_func_transforms():
                if _is_matrix(tensor):
                    pair = factors(len(tensor), tensor.shape[1:].numel(), seed, tensor)
                    self._directions[key] = torch.outer(*pair).view(tensor.shape)
                else:
                    self._directions[key] = direction(tensor.shape, seed, tensor)
        return self._directions[key]

    def _is_wanted(self, tensor: Tensor) -> bool:
        """A tensor that was frozen since counts too, so that a repeated step comes out the same."""
        return _is_differentiated(tensor) or bool(self._captures and self._captures.has(tensor))

    def _observe(self, field: Function, t: Tensor, u: Tensor) -> None:
        if self._captures is not None and not _torch_private.in_func_transform():
            self._captures.observe(field, t, u)

    def _by_duals(self, field: Function, t: Tensor, u: Tensor, tangent: Tensor) -> list[Tensor]:
        new, make_dual = [], _torch_private.make_dual

        def swap(tensor: Tensor, place: int) -> Tensor:
            primal = tensor if self._captures is None else tensor.detach()
            new.append((tensor, primal, self._direction(tensor, place)))
            return make_dual(*new[-1][1:])

        try:
            with _torch_private.shared_dual_level(), _torch_private.forward_ad_enabled():
                dual = make_dual(u, tangent.detach())
                earlier = [(x, make_dual(primal, change)) for x, primal, change in self._duals]
                with _DualPerturbation(swap, [t, dual], self._is_wanted, earlier):
                    result = field(t, dual)
                slope, change = _torch_private.unpack_dual(result)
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

    def _by_transforms(self, field: Function, t: Tensor, *blocks: Tensor) -> list[Tensor]:
        def displaced(u: Tensor, *amounts: Tensor) -> Tensor:
            def swap(tensor: Tensor, place: int) -> Tensor:
                moved = tensor if self._captures is None else tensor.detach()
                for order, amount in enumerate(amounts):
                    moved = moved + amount.to(tensor) * self._direction(tensor, place, order)
                return moved

            with _Perturbation(swap, [t, u], self._is_wanted):
                return field(t, u)

        zero = blocks[0].new_zeros(())

        def along(blocks: Sequence[Tensor], *amounts: Tensor) -> list[Tensor]:
            if not (half := len(blocks) // 2):
                return [displaced(blocks[0], *amounts)]
            primals, tangents = (blocks[:half], zero), (blocks[half:], zero + 1)
            pair = torch.func.jvp(lambda x, new: along(x, *amounts, new), primals, tangents)
            return [*pair[0], *pair[1]]

        try:
            slope, *others = along(blocks)
        except RuntimeError as error:
            raise NoForwardMode from error
        self._observe(field, t, blocks[0])
        return [slope if self._captures is None else slope.detach(), *others]

    def _by_backward_passes(
        self, field: Function, t: Tensor, u: Tensor, tangent: Tensor
    ) -> list[Tensor]:
        """Return `∂f/∂uᵀ δ + c (cᵀ ∂f/∂p v)`, for a fixed `c`. It varies as the tangent would."""
        weights = self._direction(u[0], 0).expand_as(u)
        passes = _transformed_passes if _torch_private.in_func_transform() else _plain_passes
        slope, change, forcing = passes(
            field, t, u, tangent, weights, self._direction, self._is_wanted
        )
        self._observe(field, t, u)
        change = change + weights * (forcing.nan_to_num(0, 0, 0) * u.numel() ** -0.5)
        return [slope if self._captures is None else slope.detach(), change]


_Passes = tuple[Tensor, Tensor, Tensor]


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


def _plain_passes(
    field: Function,
    t: Tensor,
    u: Tensor,
    tangent: Tensor,
    weights: Tensor,
    along: _Swap,
    is_wanted: _Test,
) -> _Passes:
    """The passes end at views of their own, so they run no hook and enter no older graph."""
    aliases, directions = list[Tensor](), list[Tensor]()
    had_graph, was_custom = u.requires_grad or t.requires_grad, _torch_private.in_custom_forward()

    def alias(tensor: Tensor, place: int = 0) -> Tensor:
        directions.extend([along(tensor, place)] if place else [])
        # A custom function's node already points at the tensor itself.
        is_bound = tensor.requires_grad and _torch_private.in_custom_forward() and not was_custom
        with _torch_private.outside_func_transforms(), torch.enable_grad():
            anchor = aliases[0] if aliases else u.new_zeros(0).requires_grad_()
            aliases.append(tensor if is_bound else _Alias.apply(tensor, anchor))
        return aliases[-1]

    def pull(cotangent: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not (inputs and slope.requires_grad):
            return [torch.zeros_like(each) for each in inputs]
        try:
            found = torch.autograd.grad(slope, inputs, cotangent, True, materialize_grads=True)
        except RuntimeError as error:
            error.add_note(
                "An adaptive solver differentiates the field to choose its steps. If the field "
                "uses a checkpoint, pass use_reentrant=False; or else take fixed steps."
            )
            raise
        return [each.detach().to_dense() for each in found]

    with torch.enable_grad():
        with _Perturbation(alias, [t, own := alias(u)], is_wanted) as mode:
            slope = field(t, own)
        [change], of_captured = pull(tangent.detach(), aliases[:1]), pull(weights, aliases[1:])
    terms = ((a * b).sum().to(u) for a, b in zip(of_captured, directions, strict=True))
    forcing = sum(terms, u.new_zeros(()))
    if not (torch.is_grad_enabled() and (had_graph or any(x.requires_grad for x in mode.captured))):
        slope = _without_graph(slope)
    return slope, change, forcing


def _without_graph(tensor: Tensor) -> Tensor:
    if not (_torch_private.in_dual_level() and _has_tangent(tensor)):
        return tensor.detach()
    return _torch_private.make_dual(*(each.detach() for each in forward_ad.unpack_dual(tensor)))


def _transformed_passes(
    field: Function,
    t: Tensor,
    u: Tensor,
    tangent: Tensor,
    weights: Tensor,
    along: _Swap,
    is_wanted: _Test,
) -> _Passes:
    def displaced(u: Tensor, amount: Tensor) -> Tensor:
        def swap(tensor: Tensor, place: int) -> Tensor:
            return tensor + amount.to(tensor) * along(tensor, place)

        with _Perturbation(swap, [t, u], is_wanted):
            return field(t, u)

    slope, pull = torch.func.vjp(displaced, u, u.new_zeros(()))[:2]
    return slope, pull(tangent)[0], pull(weights)[1]
