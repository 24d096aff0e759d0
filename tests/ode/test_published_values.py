"""Stiff problems against values that others published: the Bari test set's, and SUNDIALS's.

`published_values.json` has each value's source, and its accuracy, which is the tolerance here.
"""

import functools
import json
from pathlib import Path

import pytest
import torch

from backsweep import ode
from benchmarks import stiff_problems

pytestmark = pytest.mark.cpu_only

PUBLISHED = json.loads(Path(__file__).with_name("published_values.json").read_text())
JACOBIANS = {
    "reverse": functools.partial(torch.autograd.functional.jacobian, vectorize=True),
    "jacfwd": lambda function, x: torch.func.jacfwd(function)(x),
}
# The size below which a state does not matter. Robertson's third is a difference from 1 in the DAE.
FLOORS = dict.fromkeys(["robertson", "robertson_dae"], (1e-8, 1e-13, 1e-2))

double = functools.partial(torch.tensor, dtype=torch.float64)


def compiled(name, solver):
    return pytest.param(name, solver, True, marks=pytest.mark.slow)


ROBERTSON = [
    compiled("robertson", "Rodas5P"),
    compiled("robertson", "Kvaerno5"),
    compiled("robertson_dae", "Rodas5P"),
]


def problem_of(name):
    return getattr(stiff_problems, name.upper())


def solve(problem, solver, compile, rtol, floor, constants=None, **options):
    if problem.mass_matrix is not None:
        options["mass_matrix"] = torch.as_tensor(problem.mass_matrix, dtype=torch.float64)
    sol = ode.solve(
        problem.field(double(problem.constants) if constants is None else constants),
        torch.as_tensor(problem.u0, dtype=torch.float64),
        (0, problem.end),
        solver=getattr(ode, solver)(),
        rtol=rtol,
        atol=rtol * double(floor),
        compile=compile,
        batched=False,
        **options,
    )
    assert sol.stats.compiled == compile
    return sol


def assert_matches(found, published, accuracy):
    torch.testing.assert_close(found, double(published), rtol=accuracy, atol=0)


@pytest.mark.parametrize(
    ("name", "solver", "compile"),
    [
        *(
            compiled(name, solver)
            for name in ("hires", "van_der_pol", "oregonator")
            for solver in ("Rodas5P", "Kvaerno5")
        ),
        *ROBERTSON,
        compiled("robertson_dae", "Kvaerno5"),
        compiled("amplifier", "Rodas5P"),
        ("hires", "Rodas5P", False),
    ],
)
def test_last_states_of_the_test_set(name, solver, compile):
    """These have more digits than a solve reaches, so our own tolerance sets the bound."""
    published = PUBLISHED["last states"][name.removesuffix("_dae")]
    rtol, floor = 1e-11 if compile else 1e-6, FLOORS.get(name, 1e-3)
    if name == "amplifier":  # Its gain lifts rounding errors above the others' tolerances.
        rtol, floor = 1e-9, 1
    sol = solve(problem_of(name), solver, compile, rtol, floor, max_steps=10**6)
    assert_matches(sol.u_final, published["y"], published["accuracy"] + 100 * rtol)


@pytest.mark.slow
@pytest.mark.parametrize("mode", JACOBIANS)
@pytest.mark.parametrize(
    ("name", "solver", "compile"), [*ROBERTSON, ("robertson_dae", "Rodas5P", False)]
)
def test_forward_sensitivities_of_sundials(name, solver, compile, mode):
    rows = PUBLISHED["sensitivities"][name]["rows"][: None if compile else 1]
    times, rtol = [row["t"] for row in rows], 1e-8 if compile else 1e-6
    problem, floor = problem_of(name)._replace(end=times[-1]), FLOORS[name] if compile else 1e-4

    def states(constants):
        return solve(problem, solver, compile, rtol, floor, constants, saveat=times).ys

    constants = double(problem.constants)
    for row, y, dy in zip(rows, states(constants), JACOBIANS[mode](states, constants), strict=True):
        assert_matches(y, row["y"], row["accuracy"])
        assert_matches(dy.T, row["dy/dp"], row["accuracy"])


@pytest.mark.parametrize(("name", "solver", "compile"), ROBERTSON)
def test_adjoint_sensitivities_of_sundials(name, solver, compile):
    """G is the integral of the third species, which a fourth state accumulates."""
    given = problem_of(name)
    constants, y0 = (double(x, requires_grad=True) for x in (given.constants, given.u0))
    mass = given.mass_matrix and torch.block_diag(double(given.mass_matrix), double(1))

    def equations(t, y, k):
        return [*given.equations(t, y, k), y[2]]

    for row in PUBLISHED["adjoints"][name]["rows"]:
        u0 = torch.cat([y0, double([0])])
        problem = given._replace(equations=equations, u0=u0, end=row["t"], mass_matrix=mass)
        sol = solve(problem, solver, compile, 1e-9, (*FLOORS[name], 1), constants)
        by_constants, by_y0 = torch.autograd.grad(sol.u_final[3], (constants, y0))
        assert_matches(by_constants, row["dG/dp"], row["accuracy"])
        if mass is None:  # The multipliers that IDAS prints are not this gradient.
            assert_matches(by_y0, row["dG/dy0"], row["accuracy"])


@pytest.mark.parametrize(
    ("name", "solver", "compile"),
    [*ROBERTSON, ("robertson", "Kvaerno5", False), ("robertson_dae", "Rodas5P", False)],
)
def test_roots_of_sundials(name, solver, compile):
    rows = PUBLISHED["roots"][name]["rows"][: None if compile else 1]
    callbacks = [
        ode.ContinuousCallback(lambda t, y: y[2] - 0.01, lambda t, y: y),
        ode.ContinuousCallback(lambda t, y: y[0] - 1e-4, lambda t, y: y),
    ]
    problem = problem_of(name)._replace(end=4e10 if compile else 0.4)
    rtol, floor = (1e-8, FLOORS[name]) if compile else (1e-6, 1e-4)
    events = solve(problem, solver, compile, rtol, floor, callbacks=callbacks).events
    assert events.callback[events.valid].tolist() == list(range(len(rows)))
    for row, time in zip(rows, events.times[events.valid], strict=True):
        assert_matches(time, row["t"], row["accuracy"])
