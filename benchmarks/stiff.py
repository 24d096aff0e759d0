"""Compiled stiff solves beside CVODES, diffsol, diffrax and SciPy, at matched error."""

import itertools
import warnings
from pathlib import Path

import torch
from torch import Tensor

import backsweep as bs
from benchmarks.compiled import Gradient, measure_curves, time_at
from benchmarks.stiff_problems import FITS, Brusselator, Fit
from benchmarks.tables import Table

SETS, POINTS = 256, 100
_RTOLS = [10.0**-power for power in range(2, 12)]
_ERRORS = 1e-5, 1e-7  # at which the work-precision curves are compared

Curves = dict[str, list[tuple[float, float]]]


def _ours(fit: Fit, factors: Tensor, solver: bs.ode.Solver) -> Gradient:
    loss, leaf = fit.loss(solver), factors.clone().requires_grad_()
    return lambda rtol: torch.autograd.grad(loss(leaf, rtol), leaf)[0]


def _curves(device: torch.device, solvers: dict[str, Gradient], exact: Tensor) -> Curves:
    """Every solver must converge to `exact`, which also checks that reference."""
    with warnings.catch_warnings(action="error", category=bs.SlowPathWarning):
        curves = measure_curves(device, solvers, exact, _RTOLS, enough=min(_ERRORS))
    assert all(points[-1][0] <= min(_ERRORS) for points in curves.values()), curves
    return curves


def _table(title: str, caption: str, panels: dict[str, Curves], peers: list[str]) -> Table:
    """Speed-ups are those of the first curve."""
    names = list(next(iter(panels.values())))
    columns = ["problem", "error", *names, *(f"speed-up over {peer}" for peer in peers)]
    table = Table(title, caption, columns)
    for (problem, curves), error in itertools.product(panels.items(), _ERRORS):
        took = {name: time_at(error, points) for name, points in curves.items()}
        cells = *took.values(), *(took[peer] / took[names[0]] for peer in peers)
        table.rows.append([problem, f"{error:.0e}", *(f"{each:.2f}" for each in cells)])
    return table


def one_system(device: torch.device, path: Path) -> Table:
    import jax

    from benchmarks import stiff_peers
    from benchmarks.plot import plot_work_precision

    panels = {}
    with jax.enable_x64(True):
        for name, fit in FITS.items():
            factors = torch.ones(1, len(fit.problem.constants), dtype=torch.float64)
            solvers = {
                "our Rodas5P": _ours(fit, factors[0], bs.ode.Rodas5P()),
                "our Kvaerno5": _ours(fit, factors[0], bs.ode.Kvaerno5()),
                "CVODES": stiff_peers.cvodes(fit, factors),
                "diffrax": stiff_peers.kvaerno5(fit, factors),
                "diffsol": stiff_peers.diffsol(fit, factors),
            }
            panels[name] = _curves(device, solvers, solvers["CVODES"](1e-12))
    plot_work_precision(panels, path)
    caption = (
        "Milliseconds for a loss on 13 saves and its gradient in the logarithms of the rate "
        "constants, 3 for Robertson and 10 for HIRES. They are in float64, at the same relative "
        f"error of the gradient, read off [the work-precision curves]({path.name}). Ours are "
        "compiled, and the speed-ups are Rodas5P's. The reference is CVODES at rtol 1e-12."
    )
    return _table("One stiff system", caption, panels, ["CVODES", "diffrax", "diffsol"])


def parameter_sets(device: torch.device) -> Table:
    from benchmarks import stiff_peers

    fit, factors = FITS["Robertson"], 2 ** torch.empty(SETS, 3, dtype=torch.float64).uniform_(-1, 1)
    solvers = {
        "our Rodas5P": _ours(fit, factors, bs.ode.Rodas5P()),
        "diffsol": stiff_peers.diffsol(fit, factors),
    }
    curves = _curves(device, solvers, stiff_peers.cvodes(fit, factors)(1e-11))
    caption = (
        "Milliseconds for Robertson's loss and its gradient at matched error, with each rate "
        "constant between half and twice its usual value. Ours is one compiled solve on torch's "
        "threads, and diffsol is a loop on one. The reference is CVODES at rtol 1e-11."
    )
    return _table("A batch of stiff systems", caption, {f"{SETS} sets": curves}, ["diffsol"])


def brusselator(device: torch.device) -> Table:
    from benchmarks import stiff_peers

    problem = Brusselator(POINTS)
    field, u0 = problem.field(), problem.u0()

    def ours(rtol: float) -> Tensor:
        options = {"solver": bs.ode.Rodas5P(), "rtol": rtol, "atol": rtol, "compile": True}
        return bs.ode.solve(field, u0, (0, problem.end), batched=False, **options).u_final

    peers = {name: stiff_peers.scipy(problem, name) for name in ("BDF", "LSODA")}
    exact = stiff_peers.scipy(problem, "Radau")(1e-12)
    curves = _curves(device, {"our Rodas5P": ours, **peers}, exact)
    caption = (
        "Milliseconds for the 1-D Brusselator with no gradient, at the same relative error of its "
        "last state. Ours is compiled. SciPy's BDF is given an analytic sparse Jacobian, and its "
        "LSODA an analytic banded one. The reference is SciPy's Radau at rtol 1e-12."
    )
    return _table("A large stiff system", caption, {f"{2 * POINTS} states": curves}, list(peers))
