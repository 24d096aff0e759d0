"""What a weighting or an aggregator takes and gives.

A function takes the Gramian and gives weights. TorchJD has four more kinds: aggregators, which take
the Jacobian and give the update, with or without weights, and weightings of either matrix. Given
the wrong matrix, most return something of the right shape, so the kind is read from the class.

TorchJD is never imported here: whoever holds one of its objects has imported it.
"""

import contextlib
import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from backsweep import _torch
from backsweep.descent._weighting import Weighting
from backsweep.per_sample._losses import check_gramian_size
from backsweep.per_sample.jacobian._real_view import real_numel

_TORCHJD = "torchjd.aggregation"
_JACOBIAN_NUMBERS = 2**31
# These are declared to take any matrix. The first four read only its number of rows. The other two
# take `J1 @ J2.T` for two batches, which for one batch is the Gramian.
_READ_NO_ENTRIES = "MeanWeighting", "SumWeighting", "ConstantWeighting", "RandomWeighting"
_TAKE_PRODUCTS = "MoDoWeighting", "SDMGradWeighting"


class Aggregation(NamedTuple):
    function: Any
    takes_jacobian: bool = False  # and not the Gramian
    gives_update: bool = False
    gives_weights: bool = True

    def __call__(self, matrix: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return the weights [m], on the CPU, and the update [n].

        Each is None if it is not given, and both are if `matrix` is not finite.
        """
        if type(self.function).__call__ is Weighting.__call__:  # Ours wait for the device once.
            return self.function._on_host(matrix), None
        if not matrix.isfinite().all():
            return None, None
        if not self.gives_update:
            with _refusing_jacobian_methods(self.function, matrix, self.takes_jacobian):
                return self._read_weights(self.function(matrix), matrix), None
        if not self.gives_weights:
            return None, _read_update(self.function(matrix), matrix)
        found: list[object] = []
        with self.function.weighting.register_forward_hook(lambda *call: found.append(call[-1])):
            update = _read_update(self.function(matrix), matrix)
        return self._read_weights(found[-1], matrix) if found else None, update

    def check_size(self, count: int, parameters: Sequence[Tensor]) -> None:
        """Raise if `count` losses are too many."""
        if not self.takes_jacobian:
            check_gramian_size(count)
        elif count * (columns := sum(map(real_numel, parameters))) > _JACOBIAN_NUMBERS:
            raise ValueError(
                f"This weighting takes the whole Jacobian, which for {count:,} losses and "
                f"{columns:,} parameters has more than {_JACOBIAN_NUMBERS:,} numbers. Use fewer "
                "losses, or a weighting of the Gramian, such as bs.descent.UPGrad()."
            )
        if isinstance(self.function, Weighting):
            self.function._check_count(count)

    def _read_weights(self, weights: object, matrix: Tensor) -> Tensor:
        if not isinstance(weights, Tensor) or weights.is_complex():
            raise TypeError(
                f"The weighting returned a {type(weights).__name__}, but must return a real tensor."
            )
        if weights.shape != matrix.shape[:1]:
            raise ValueError(
                f"The weighting returned weights of shape {list(weights.shape)}, but there are "
                f"{len(matrix)} losses. It must return one weight for each: shape [{len(matrix)}]."
            )
        weights = weights.detach().to("cpu", copy=True)  # They may be the weighting's own state.
        if not weights.isfinite().all():
            raise ValueError(
                "The weighting returned weights that are not finite, from a finite "
                f"{'Jacobian' if self.takes_jacobian else 'Gramian'}. "
                "Have it handle zero gradients, or use one of bs.descent's."
            )
        return weights.to(matrix.dtype)


def _refusing_jacobian_methods(
    function: object, matrix: Tensor, is_jacobian: bool
) -> contextlib.AbstractContextManager[object]:
    """Raise if `function` hands the Gramian on to what takes the Jacobian, as a lambda might."""
    if is_jacobian or _TORCHJD not in sys.modules or isinstance(function, _classes("Weighting")):
        return contextlib.nullcontext()

    def check(module: nn.Module, given: tuple[object, ...]) -> None:
        if not (given and given[0] is matrix) or type(module) in _classes(*_READ_NO_ENTRIES):
            return
        is_weighting = isinstance(module, _classes("Weighting"))
        if isinstance(module, _classes("Aggregator")) or (is_weighting and _takes_jacobian(module)):
            raise TypeError(
                "weighting is a function, and so gets the Gramian, but it passed that to TorchJD's "
                f"{type(module).__name__}, which takes the Jacobian. Pass that object itself."
            )

    return nn.modules.module.register_module_forward_pre_hook(check)


def _read_update(update: object, jacobian: Tensor) -> Tensor:
    if not (isinstance(update, Tensor) and update.shape == jacobian.shape[1:]):
        found = f"shape {list(update.shape)}" if isinstance(update, Tensor) else repr(update)
        raise ValueError(
            f"The aggregator returned {found} for a Jacobian of shape {list(jacobian.shape)}. "
            f"It must return a tensor of shape [{jacobian.shape[1]}]."
        )
    if not update.isfinite().all():
        raise ValueError(
            "The aggregator returned an update that is not finite, from a finite Jacobian. "
            "Have it handle zero gradients, or use one of bs.descent's weightings."
        )
    return update.detach().to(jacobian).contiguous()


def read_weighting(weighting: object) -> Aggregation:
    if isinstance(weighting, type):
        name = weighting.__name__
        raise TypeError(f"weighting is the class {name}. Pass an instance: {name}().")
    if not callable(weighting):
        raise TypeError(
            f"weighting is a {type(weighting).__name__}, but must be a function from the Gramian "
            "to the weights, such as bs.descent.UPGrad(), or a TorchJD aggregator."
        )
    if (torchjd := sys.modules.get(_TORCHJD)) is None:
        return Aggregation(weighting)
    owner = weighting
    if inspect.ismethod(weighting) and weighting.__name__ in ("forward", "__call__"):
        owner = weighting.__self__
    if isinstance(owner, torchjd.Aggregator):
        return _read_aggregator(owner)
    if not isinstance(owner, torchjd.Weighting):
        return Aggregation(weighting)
    if (takes_jacobian := _takes_jacobian(owner)) is None:
        raise TypeError(
            f"weighting is a {type(owner).__name__}, a TorchJD Weighting that does not say which "
            "matrix it takes. Pass torchjd.aggregation.GramianWeightedAggregator(weighting) if it "
            "takes the Gramian, or torchjd.aggregation.WeightedAggregator(weighting) if it takes "
            "the Jacobian."
        )
    return _of_jacobian(owner) if takes_jacobian else Aggregation(weighting)


def _read_aggregator(aggregator: Any) -> Aggregation:
    weighted = sys.modules[_TORCHJD].WeightedAggregator
    if not isinstance(aggregator, weighted):
        return Aggregation(aggregator, takes_jacobian=True, gives_update=True, gives_weights=False)
    # If nothing of the user's stands between the two, its update is `weighting(J) @ J`.
    is_inherited = getattr(aggregator.forward, "__func__", None) is weighted.forward
    if is_inherited and _is_torchjds(type(aggregator)) and not _torch.has_hooks(aggregator):
        return _of_jacobian(aggregator.weighting)
    return Aggregation(aggregator, takes_jacobian=True, gives_update=True)


def _of_jacobian(weighting: Any) -> Aggregation:
    """Return the way to `weighting(J)`, without writing out `J` if the Gramian gives the same."""
    if not _torch.has_hooks(weighting):
        if type(weighting) in _classes(*_READ_NO_ENTRIES):
            return Aggregation(weighting)
        if _starts_with_gramian(weighting):
            return Aggregation(weighting.weighting)
    return Aggregation(weighting, takes_jacobian=True)


def _takes_jacobian(weighting: Any) -> bool | None:
    """Return whether a `Weighting` takes the Jacobian or the Gramian; None if it does not say."""
    if isinstance(weighting, _classes(*_TAKE_PRODUCTS)):
        return False
    if isinstance(weighting, _classes("CRMOGMWeighting")):  # It smooths another's weights.
        inner = weighting.weighting  # type: ignore[attr-defined]
        if not isinstance(inner, _classes("Weighting")):
            return False
        takes_jacobian = _takes_jacobian(inner)
        is_indifferent = type(inner) in _classes(*_READ_NO_ENTRIES)
        return takes_jacobian and not is_indifferent
    if _starts_with_gramian(weighting):
        return True
    hints = [  # `Weighting[Matrix]` among its bases
        getattr(argument, "__name__", None)
        for kind in type(weighting).__mro__
        for base in vars(kind).get("__orig_bases__", ())
        for argument in typing.get_args(base)
    ]
    first: Callable[..., Any] = weighting.fn if _is_composition(weighting) else weighting.forward
    if inspect.isfunction(first) or inspect.ismethod(first):
        for parameter in list(inspect.signature(first).parameters.values())[:1]:
            hints += getattr(parameter.annotation, "__name__", parameter.annotation), parameter.name
    meanings = {"Matrix": True, "jacobian": True, "PSDMatrix": False, "gramian": False}
    return next((meanings[hint] for hint in map(str, hints) if hint in meanings), None)


def _classes(*names: str) -> tuple[type, ...]:
    torchjd = sys.modules[_TORCHJD]
    return tuple(getattr(torchjd, name) for name in names if hasattr(torchjd, name))


def _is_torchjds(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("torchjd.")


def _is_composition(weighting: object) -> bool:
    """Whether it is `weighting.weighting << weighting.fn`."""
    return _is_torchjds(type(weighting)) and type(weighting).__name__ == "_Composition"


def _starts_with_gramian(weighting: Any) -> bool:
    return (
        _is_composition(weighting)
        and _is_torchjds(weighting.fn)
        and getattr(weighting.fn, "__name__", None) == "compute_gramian"
    )
