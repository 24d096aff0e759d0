"""One step of the adjoint equation `λ' = -λ ∂f/∂u`, and of the integrals `∫ λ ∂f/∂p`.

Each row has its own step, but the integrals are sums over rows. So the batch keeps a step only if
every row and every integral meets the tolerance. That is relative to the size of each row's λ, so
that the scale of the loss does not matter.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import BackwardPass
from backsweep.ode._autodiff._row_derivatives import row_jacobians
from backsweep.ode._indexing import select
from backsweep.ode._problem._step_options import AdjointOptions
from backsweep.ode._solvers._interface import AdjointMethod
from backsweep.ode._solvers._jacobians import DenseJacobian, Jacobian

_FEW, _ENTRY_SLACK = 32, 20  # So few numbers in a tensor also meet a looser tolerance one by one.


class FieldGraph(NamedTuple):
    """The field's graph at one point."""

    u: Tensor
    slope: Tensor


class AdjointStep(NamedTuple):
    adjoint: Tensor  # [B, D, ...]
    integrals: list[Tensor]  # the new totals
    ratio: Tensor  # [B]: the error over the tolerance
    end: FieldGraph | None  # if the last stage is there


def adjoint_tolerances(rtol: Tensor, atol: Tensor) -> tuple[Tensor, Tensor]:
    """From the state's smallest. The absolute one is a share of a row's largest λ."""
    least = 2 * torch.finfo(rtol.dtype).eps
    return (rtol := rtol.clamp(min=least)), atol.clamp(min=least).minimum(rtol)


def first_step_back(options: AdjointOptions, guess: Tensor) -> Tensor:
    h = guess if options.first_step is None else torch.full_like(guess, options.first_step)
    h = options.controller.floored(h, h)
    return h if options.max_step is None else h.clamp(max=options.max_step)


def end_of_step_back(
    options: AdjointOptions, t: Tensor, h: Tensor, horizon: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    """Return where a step back from `t` ends, and whether the next may reuse its last stage."""
    t_to = torch.maximum(options.controller.end_of(t, -h), horizon)
    t_to = torch.where(t_to - target < 0.01 * h, target, t_to).minimum(t)
    if options.stops is None:
        return t_to, t_to < t
    stop = options.stops[torch.searchsorted(options.stops, t) - 1]
    return torch.maximum(t_to, stop), (stop < t_to) & (t_to < t)


def _scaled_error(
    adjoint: Tensor, end: Tensor, error: Tensor, rtol: Tensor, atol: Tensor
) -> tuple[Tensor, Tensor]:
    size = torch.maximum(adjoint.abs(), end.abs())
    peak = size.amax(1, keepdim=True)
    return error / (rtol * size + (atol * peak + torch.finfo(size.dtype).tiny)), peak


def error_ratio(
    adjoint: Tensor, end: Tensor, error: Tensor, rtol: Tensor, atol: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a step's error over the tolerance, [B], and each row's largest λ."""
    scaled, peak = _scaled_error(adjoint, end, error, rtol, atol)
    ratio = scaled.square().mean(1).sqrt()
    # A cotangent that is not finite, as under a gradient scaler, passes through.
    return torch.where(adjoint.isfinite().all(1), ratio, 0).reshape(len(end), -1).amax(1), peak


class AdjointStepper:
    """Steps by one method, to which it is the `AdjointEquation`."""

    def __init__(self, backward: BackwardPass, method: AdjointMethod) -> None:
        self.backward, self.method = backward, method
        (rtol, atol, _), (b, error) = backward.problem.tolerance, method.quadrature
        self._rtol, self._atol = adjoint_tolerances(rtol.amin(), atol.amin())
        # For each integral, [2, 1 + s, 1, ...]: the weights in its new total and in its error.
        table = torch.tensor([[1, *b], [0, *error]], dtype=torch.float64, device=rtol.device)
        self._weights = [table.to(x).view(2, -1, *[1] * x.ndim) for x in backward.of_captured]
        self._options = options = backward.problem.adjoint_options
        captured = backward.record.captured
        self._parameters = captured if options.parameters is None else options.parameters
        self._in_norm = set(map(id, self._parameters))

    def vjp(self, stage: int, adjoint: Tensor) -> Tensor:
        (t, u), (here, *later) = self._points[stage], self.method.fractions[stage:]
        if here not in self._graphs:  # Stages at the same point share the field's graph.
            leaf = u.detach().requires_grad_()
            self._graphs.clear()
            self._graphs[here] = FieldGraph(
                leaf, self.backward.problem.differentiable_slope(t, leaf)
            )
        leaf, slope = self._graphs[here]
        pair = slope, (adjoint.flatten(1) * self.h).reshape(adjoint.shape)
        keep = here == 1 or later[:1] == [here]
        [change], captured = self.backward.capture_vjp.vjp([pair], [leaf], keep)
        self._integrands.append(captured)
        return change

    def jacobian(self, stage: int) -> Jacobian:
        (t, u), slope = self._points[stage], self.backward.problem.differentiable_slope
        return DenseJacobian(row_jacobians(lambda x: slope(t, x), u))

    def step(
        self, adjoint: Tensor, h: Tensor, times: Tensor, states: Tensor, start: FieldGraph | None
    ) -> AdjointStep:
        """Step back by `h` [B], through the stages at `times` [B, s] and `states` [B, s, D].

        Args:
            start: the end of the previous step, if every row that moves goes on from there.
        """
        backward, rtol, atol, moves = self.backward, self._rtol, self._atol, h > 0
        times = select(moves, times, backward.idle.t[:, None])
        states = select(moves, states, backward.idle.u[:, None])
        self._points = list(zip(times.unbind(1), states.unbind(1), strict=True))
        self._graphs: dict[float, FieldGraph] = {} if start is None else {0.0: start}
        self.h, self._integrands = h.to(adjoint.dtype).unsqueeze(1), list[list[Tensor]]()
        stages = self.method.adjoint_step(self, adjoint)
        end, error = stages.end.reshape(adjoint.shape), stages.error.reshape(adjoint.shape)

        ratio, peak = error_ratio(adjoint, end, error, rtol, atol)

        integrands, self._integrands = self._integrands, []  # They are as large as the model.
        integrals, norms, entries, for_norm = [], [], [], {}
        columns = backward.record.captured, self._weights, backward.of_captured, *integrands
        for captured, weights, *terms in zip(*columns, strict=True):
            both = (weights * torch.stack(terms)).sum(1)
            integrals.append(both[0])
            if id(captured) in self._in_norm:
                for_norm[id(captured)] = both
            if id(captured) in self._in_norm or self._options.is_seminorm:
                continue
            both = both.reshape(2, -1, *backward.tail)
            norms.append(torch.linalg.vector_norm(both, dim=1, keepdim=True).to(peak))
            if 1 < both.shape[1] <= _FEW:  # Among a model's constants, none may hide another.
                entries.append(both.abs().to(peak))
        if self._options.norm is not None:
            scaled, _ = _scaled_error(adjoint, end, error, rtol, atol)
            own = self._user_norm(scaled, for_norm, atol * peak.amax((0, 1)))
            ratio = torch.where(adjoint.isfinite().all(), own, 0).expand(1)
        if entries:
            totals, errors = torch.cat(entries, 1)
            norms.append(torch.stack([_ENTRY_SLACK * totals, errors]))
        if norms:
            totals, errors = torch.cat(norms, 1)
            shares = errors / (rtol * totals + atol * peak.amax((0, 1)))
            ratio = torch.maximum(ratio, shares.nan_to_num(0, 0).amax())
        ratio = torch.where(moves, ratio.double(), 0)
        return AdjointStep(end, integrals, ratio, self._graphs.pop(1, None))

    def _user_norm(self, scaled: Tensor, integrals: dict[int, Tensor], floor: Tensor) -> Tensor:
        """Return the largest for any cotangent. `integrals` are totals and errors, by `id`."""
        norm, tail = self._options.norm, self.backward.tail
        assert norm is not None

        def share(parameter: Tensor) -> Tensor:
            if (both := integrals.get(id(parameter))) is None:
                return parameter.new_zeros((*parameter.shape, *tail))
            total, error = both.to(scaled.device).unbind()
            return (error / (self._rtol * total.abs() + floor)).nan_to_num(0, 0, 0)

        parts = [scaled, *map(share, self._parameters)]
        columns = zip(*(each.unbind(-1) for each in parts), strict=True) if tail else [parts]
        return torch.stack([norm(first, rest) for first, *rest in columns]).amax()
