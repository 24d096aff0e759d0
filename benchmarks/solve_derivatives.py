"""Other derivatives of a compiled solve, in units of its loss and gradient."""

import functools
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.autograd import grad

import backsweep as bs
from benchmarks import failures, ode
from benchmarks.measures import milliseconds, ratio, relative_error, seconds
from benchmarks.stiff_problems import FITS
from benchmarks.tables import Table

BATCH, WIDTH, COTANGENTS = 64, 16, 16
_RTOL = 1e-6

Loss = Callable[[Tensor, float], Tensor]  # of a factor on each of three constants, and rtol


def _dosed(factors: Tensor, rtol: float) -> Tensor:
    """Six doses into the gut, and a clearance from the blood that saturates."""
    absorption, capacity, half = factors * factors.new_tensor([1, 2, 5])

    def field(t: Tensor, u: Tensor) -> Tensor:
        gut, blood = u.unbind(1)
        cleared = capacity * blood / (half + blood)
        return torch.stack([-absorption * gut, absorption * gut - cleared], 1)

    dose = torch.linspace(5, 15, BATCH, dtype=factors.dtype).outer(factors.new_tensor([1, 0]))
    doses = bs.ode.PresetTimeCallback(range(8, 48, 8), lambda t, u: u + dose)
    options = {"callbacks": doses, "rtol": rtol, "atol": rtol / 10, "compile": True}
    return bs.ode.solve(field, dose, (0, 48), saveat=range(1, 49), **options).ys.square().mean()


def _bouncing(factors: Tensor, rtol: float) -> Tensor:
    gravity, drag, restitution = factors * factors.new_tensor([9.81, 0.1, 0.8])

    def field(t: Tensor, u: Tensor) -> Tensor:
        return torch.stack([u[:, 1], -gravity - drag * u[:, 1]], 1)

    def bounce(t: Tensor, u: Tensor) -> Tensor:
        return torch.stack([u[:, 0], -restitution * u[:, 1]], 1)

    u0 = torch.linspace(2, 10, BATCH, dtype=factors.dtype).outer(factors.new_tensor([1, 0]))
    floor = bs.ode.ContinuousCallback(lambda t, u: u[:, 0], bounce, direction=-1)
    options = {"callbacks": floor, "rtol": rtol, "atol": rtol / 10, "compile": True}
    return bs.ode.solve(field, u0, (0, 4), **options).u_final[:, 0].square().mean()


def _gradient(loss: Loss, factors: Tensor, rtol: float) -> Tensor:
    leaf = factors.clone().requires_grad_()
    return grad(loss(leaf, rtol), leaf)[0]


def _flat(gradients: Iterable[Tensor], start: int = 0) -> Tensor:
    return torch.cat([each.flatten(start) for each in gradients], -1)


def _check(job: Callable[[], Tensor], expected: Tensor, tolerance: float) -> None:
    """A fall to a slow path fails too, since the tables would call its time a compiled one."""
    with warnings.catch_warnings(action="error", category=bs.SlowPathWarning):
        error = relative_error(job(), expected)
    assert error < tolerance, (job, error)


def few_parameters(device: torch.device) -> Table:
    caption = (
        "Derivatives of a loss in three parameters, as multiples of the time of the loss and its "
        f"gradient. All are compiled, in float64 at rtol {_RTOL:.0e}. Hessians are checked against "
        "differences of the gradient."
    )
    modes = ["func.jacfwd", "func.hessian", "functional.hessian, vectorized"]
    table = Table("Derivatives of a compiled solve", caption, ["problem", "gradient, ms", *modes])
    losses = {
        "Robertson, Rodas5P": FITS["Robertson"].loss(bs.ode.Rodas5P()),
        f"{BATCH} dosed patients": _dosed,
        f"{BATCH} bouncing balls": _bouncing,
    }
    ones, step = torch.ones(3, dtype=torch.float64), 1e-5
    for name, loss in losses.items():
        precise = functools.partial(_gradient, loss, rtol=1e-11)
        differences = [precise(ones + each) - precise(ones - each) for each in (step * ones).diag()]
        gradient, hessian = precise(ones), torch.stack(differences) / (2 * step)
        function = functools.partial(loss, rtol=_RTOL)
        jobs = [
            functools.partial(_gradient, loss, ones, _RTOL),
            functools.partial(torch.func.jacfwd(function), ones),
            functools.partial(torch.func.hessian(function), ones),
            functools.partial(torch.autograd.functional.hessian, function, ones, vectorize=True),
        ]
        for job, expected in zip(jobs, (gradient, gradient, hessian, hessian), strict=True):
            _check(job, expected, 1e-3)
        unit, *took = seconds(device, *jobs, rounds=9)
        table.rows.append([name, milliseconds(unit), *(str(ratio(own, unit)) for own in took)])
    return table


def _neural_problem() -> tuple[ode.Field, Tensor, Tensor]:
    return ode.Field(WIDTH), torch.randn(BATCH, 4), torch.linspace(0, ode.END, ode.SAVES)


def many_gradients(device: torch.device) -> Table:
    field, u0, times = _neural_problem()
    parameters, cotangents = list(field.parameters()), torch.randn(COTANGENTS, BATCH)

    def losses() -> Tensor:
        return ode.our_states(field, u0, times, compile=True).square().mean((0, 2))

    def batched() -> Tensor:
        return _flat(grad(losses(), parameters, cotangents, is_grads_batched=True), 1)

    def per_sample() -> Tensor:
        with bs.record(field) as tape:
            each = losses()
        return _flat(tape.gradients(each).values(), 1)

    rows = torch.stack([_flat(grad(each, parameters, retain_graph=True)) for each in losses()])
    jobs = {
        "one gradient": (lambda: _flat(grad(losses().sum(), parameters)), rows.sum(0)),
        f"{COTANGENTS} batched cotangents": (batched, cotangents @ rows),
        f"{BATCH} per-sample gradients, by bs.record": (per_sample, rows),
    }
    for job, expected in jobs.values():
        _check(job, expected, 1e-3)
    caption = (
        f"The neural ODE with jumps at batch {BATCH} and W = {WIDTH}, compiled. Each time includes "
        "the forward pass."
    )
    table = Table("Many gradients of a compiled solve", caption, ["job", "ms", "in gradients"])
    took = seconds(device, *(job for job, _ in jobs.values()), rounds=9)
    for name, own in zip(jobs, took, strict=True):
        table.rows.append([name, milliseconds(own), str(ratio(own, took[0]))])
    return table


def interpolating_adjoint(device: torch.device) -> Table:
    caption = (
        "Milliseconds for a loss and its gradient by `InterpolatingAdjoint(checkpointing=True)`, "
        "in float32. The default is `DiscreteAdjoint()`, compiled. The SciML user's call is a "
        "2-50-2 network with two doses, at batch 3."
    )
    times = ["compiled", "default", "eager"]
    columns = ["problem", *times, "multiple of the default", "speed-up over eager"]
    table = Table("The compiled interpolating adjoint", caption, columns)
    reported = failures.example("neural ODE", device)
    problems = {
        "the SciML user's call": lambda **options: _flat(failures.dosed(*reported, **options)),
        f"jumps, batch {BATCH}, W = {WIDTH}": functools.partial(ode.our_neural, *_neural_problem()),
    }
    adjoint = bs.ode.InterpolatingAdjoint(checkpointing=True)
    for name, gradient in problems.items():
        jobs = [
            functools.partial(gradient, sensitivity=adjoint, compile=True),
            functools.partial(gradient, sensitivity=bs.ode.DiscreteAdjoint(), compile=True),
            functools.partial(gradient, sensitivity=adjoint),
        ]
        expected = jobs[-1]()
        for job in jobs[:-1]:
            _check(job, expected, 1e-3)
        compiled, default, eager = took = seconds(device, *jobs, rounds=9)
        ratios = ratio(compiled, default), ratio(eager, compiled)
        table.rows.append([name, *map(milliseconds, took), *map(str, ratios)])
    return table
