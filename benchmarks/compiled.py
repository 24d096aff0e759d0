"""`compile=True` beside jitted diffrax, and beside our own eager paths."""

import copy
import functools
import itertools
import runpy
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import backsweep as bs
from benchmarks import ode
from benchmarks.cells import LayerNormGRU, PeepholeLSTM
from benchmarks.measures import Job, milliseconds, ratio, relative_error, seconds
from benchmarks.tables import Table
from benchmarks.workloads import Shape

BALLS, FLIGHTS = 1024, 7
CELL_SHAPE = Shape(32, 100, 32, 64)
BATCHES = 100, 1_000, 10_000, 100_000
_RTOL = 1e-5
_ERRORS = 1e-5, 1e-7  # of the gradient, at which the work-precision curves are compared

Gradient = Callable[[float], Tensor]  # of rtol


def _first_call(job: Job) -> str:
    start = time.perf_counter()
    job()
    return f"{time.perf_counter() - start:.1f}"


def _beside(device: torch.device, exact: Tensor, ours: Gradient, *peers: Gradient) -> list[str]:
    """Return the cells for ours and for the fastest peer, at one tolerance."""
    jobs = [functools.partial(each, _RTOL) for each in (ours, *peers)]
    compiling, errors = list(map(_first_call, jobs)), [relative_error(job(), exact) for job in jobs]
    assert max(errors) < 1e-3, errors
    took = seconds(device, *jobs)
    best = min(range(1, len(took)), key=lambda place: statistics.median(took[place]))
    cells = ([milliseconds(took[n]), f"{errors[n]:.0e}", compiling[n]] for n in (0, best))
    return [*itertools.chain(*cells), str(ratio(took[best], took[0]))]


def _ours(field: ode.Field, u0: Tensor, times: Tensor, compile: bool = True) -> Gradient:
    return lambda rtol: ode.our_neural(field, u0, times, rtol=rtol, atol=rtol / 10, compile=compile)


def _neural_problem(batch: int, width: int) -> tuple[ode.Field, Tensor, Tensor]:
    return ode.Field(width), torch.randn(batch, 4), torch.linspace(0, ode.END, ode.SAVES)


def _in_float64(field: ode.Field, u0: Tensor, times: Tensor) -> tuple[ode.Field, Tensor, Tensor]:
    return copy.deepcopy(field).double(), u0.double(), times.double()


def against_diffrax(device: torch.device) -> Table:
    from benchmarks import diffrax_solves

    caption = (
        "A loss and its gradient in float32, at rtol 1e-5. The networks are those of the neural "
        "ODE with jumps, where the jumps and not the tolerance set the steps. The "
        f"{BALLS:,} balls fall from heights 2 to 10, for 4 seconds."
    )
    measures = ["ms", "error", "first call, s"]
    columns = ["problem", *measures, *(f"diffrax's {each}" for each in measures), "speed-up"]
    table = Table("Compiled solves and diffrax", caption, columns)
    for batch, width in ode.SIZES:
        problem = _neural_problem(batch, width)
        exact = _ours(*_in_float64(*problem), compile=False)(1e-10)
        peers = (diffrax_solves.neural(*problem, ode.END, is_mapped) for is_mapped in (False, True))
        cells = _beside(device, exact, _ours(*problem), *peers)
        table.rows.append([f"batch {batch}, W = {width}", *cells])

    inputs = torch.linspace(2, 10, BALLS, requires_grad=True), torch.tensor(0.8, requires_grad=True)

    def our_balls(rtol: float) -> Tensor:
        options = {"rtol": rtol, "atol": rtol / 10, "compile": True}
        return ode.ball_gradient(functools.partial(ode.our_balls, **options), *inputs)

    exact, peer = (
        ode.ball_gradient(ode.exact_balls, *inputs),
        diffrax_solves.balls(*inputs, 4.0, FLIGHTS),
    )
    table.rows.append([f"{BALLS:,} balls", *_beside(device, exact, our_balls, peer)])
    return table


def work_precision(device: torch.device, path: Path) -> Table:
    import jax

    from benchmarks import diffrax_solves
    from benchmarks.plot import plot_work_precision

    rtols, panels = [10.0**-power for power in range(3, 10)], {}
    with jax.enable_x64(True):
        for batch, width in ode.SIZES:
            problem = _in_float64(*_neural_problem(batch, width))
            with torch.no_grad():  # Otherwise the jumps set the steps, at any tolerance.
                for parameter in problem[0].parameters():
                    parameter *= 3
            exact = _ours(*problem, compile=False)(1e-13)
            solvers = {
                "backsweep, compiled": _ours(*problem),
                "backsweep, eager": _ours(*problem, compile=False),
                "diffrax, jitted": diffrax_solves.neural(*problem, ode.END, False, most_steps=64),
            }
            panels[f"batch {batch}, W = {width}"] = measure_curves(device, solvers, exact, rtols)
    plot_work_precision(panels, path)

    caption = (
        "Milliseconds for a loss and its gradient in float64, at the same relative error of the "
        "gradient, read off [the work-precision curves](work_precision.png)."
    )
    columns = ["problem", "error", "compiled", "eager", "diffrax", "compiled speed-up"]
    table = Table("Work and precision", caption, columns)
    for (title, curves), error in itertools.product(panels.items(), _ERRORS):
        took = [time_at(error, points) for points in curves.values()]
        cells = [f"{each:.2f}" for each in (*took, took[-1] / took[0])]
        table.rows.append([title, f"{error:.0e}", *cells])
    return table


def measure_curves(
    device: torch.device,
    solvers: dict[str, Gradient],
    exact: Tensor,
    rtols: Sequence[float],
    enough: float = 0,
) -> dict[str, list[tuple[float, float]]]:
    """Return each solver's (error, milliseconds) at each `rtol`, until its error is `enough`."""
    curves = {name: [] for name in solvers}
    for rtol in rtols:
        left = [name for name, points in curves.items() if not points or points[-1][0] > enough]
        jobs = [functools.partial(solvers[name], rtol) for name in left]
        errors = [relative_error(job(), exact) for job in jobs]
        for name, error, took in zip(left, errors, seconds(device, *jobs, rounds=3), strict=True):
            curves[name].append((error, 1e3 * statistics.median(took)))
    return curves


def time_at(error: float, points: Sequence[tuple[float, float]]) -> float:
    """Interpolate on logarithmic axes. A curve that is always better gives its least time."""
    errors, times = np.log(sorted(points)).T
    assert errors[0] <= np.log(error), points
    return float(np.exp(np.interp(np.log(error), errors, times)))


def _gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, parameters)])


def against_eager(device: torch.device) -> Table:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "phenobarbital.py"))
    batch, steps, inputs, hidden = CELL_SHAPE
    caption = (
        "Milliseconds for a loss and its gradient. Phenobarbital is the example's model with its "
        f"network, on all 59 infants. The cells run at batch {batch}, {steps} steps, {inputs} "
        f"inputs and {hidden} units."
    )
    columns = ["job", "eager", "compiled", "first call, s", "speed-up"]
    table, model = (
        Table("Compiled and eager", caption, columns),
        example["Compartment"]().to(device),
    )
    infants = example["Infants"](*(each.to(device) for each in example["read_infants"]()))
    x = torch.randn(steps, batch, inputs, device=device)

    def dosing(compile: bool) -> Tensor:
        model.compiles = compile
        return _gradient(model.errors(infants).square().mean(), list(model.parameters()))

    def recurring(cell: nn.Module, compile: bool) -> Tensor:
        output, _ = bs.nn.Recurrence(cell, compile=compile)(x)
        return _gradient(output.square().sum(), list(cell.parameters()))

    jobs = {"phenobarbital": dosing}
    for name, cell in ("layer-norm GRU", LayerNormGRU), ("peephole LSTM", PeepholeLSTM):
        jobs[name] = functools.partial(recurring, cell(inputs, hidden).to(device))
    for name, job in jobs.items():
        eager, compiled = (functools.partial(job, compile) for compile in (False, True))
        compiling = _first_call(compiled)
        assert relative_error(compiled(), eager()) < 1e-3
        took = seconds(device, eager, compiled, rounds=9)
        table.rows.append([name, *map(milliseconds, took), compiling, str(ratio(*took))])
    return table


def scaling(device: torch.device) -> Table:
    caption = "The neural ODE with jumps at W = 16: a loss and its gradient."
    table = Table("Compiled solves by batch", caption, ["batch", "ms", "µs a trajectory"])
    field, _, times = (each.to(device) for each in _neural_problem(1, 16))
    solvers = (_ours(field, torch.randn(batch, 4, device=device), times) for batch in BATCHES)
    took = seconds(device, *(functools.partial(each, 1e-5) for each in solvers), rounds=3)
    for batch, own in zip(BATCHES, took, strict=True):
        each = 1e6 * statistics.median(own) / batch
        table.rows.append([f"{batch:,}", milliseconds(own), f"{each:.1f}"])
    return table
