"""The stiff benchmarks in CVODES, diffsol, diffrax and SciPy, each in its fastest setting.

Each returns a function from `rtol` to a result. `factors` and the gradient are [B, P], by a loop.
"""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import casadi
import jax
import jax.numpy as jnp
import numpy as np
import pydiffsol
import torch
from scipy import integrate, sparse
from torch import Tensor

from benchmarks.diffrax_solves import stiff_gradient
from benchmarks.stiff_problems import Brusselator, Fit

Peer = Callable[[float], Tensor]


@contextlib.contextmanager
def _in_temporary_folder() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def cvodes(fit: Fit, factors: Tensor) -> Peer:
    """Forward sensitivities: at these sizes the adjoint takes longer for one error."""
    problem, rows = fit.problem, [casadi.DM(row) for row in factors.tolist()]
    y, p = casadi.SX.sym("y", len(problem.u0)), casadi.SX.sym("p", factors.shape[1])
    rates = problem.equations(0, casadi.vertsplit(y), casadi.vertsplit(p * problem.constants))
    system = {"x": y, "p": p, "ode": casadi.vertcat(*rates)}
    # Each of these two, no correction and C in place of CasADi's interpreter, saves a third.
    options = {"expand": True, "max_num_steps": 10**5, "second_order_correction": False}
    if shutil.which("gcc"):
        shell = {"flags": ["-O2"], "cleanup": False}
        options |= {"jit": True, "compiler": "shell", "jit_options": shell, "jit_cleanup": False}

    @functools.cache  # An integrator's tolerances are fixed.
    @_in_temporary_folder()  # for its C files
    def build(rtol: float) -> casadi.Function:
        tolerances = dict(zip(("reltol", "abstol"), fit.tolerances(rtol), strict=True))
        solve = casadi.integrator("solve", "cvodes", system, 0, fit.times, options | tolerances)
        given = casadi.MX.sym("given", p.numel())
        loss = casadi.sumsqr(casadi.diag(fit.weights) @ solve(x0=problem.u0, p=given)["xf"])
        # Asking for the loss as well would solve twice, though this has the states for it.
        gradient = casadi.jtimes(loss, given, casadi.DM.eye(p.numel()))
        return casadi.Function("gradient", [given], [gradient])

    return lambda rtol: torch.from_numpy(np.concatenate([build(rtol)(row).full() for row in rows]))


class _DiffSL(str):
    """An expression in diffsol's language."""

    def __add__(self, other: Any) -> "_DiffSL":
        return _DiffSL(f"({self} + {other})")

    def __sub__(self, other: Any) -> "_DiffSL":
        return _DiffSL(f"({self} - {other})")

    def __mul__(self, other: Any) -> "_DiffSL":
        return _DiffSL(f"({self} * {other})")

    def __neg__(self) -> "_DiffSL":
        return _DiffSL(f"(-{self})")


def diffsol(fit: Fit, factors: Tensor) -> Peer:
    """BDF under LLVM, with forward sensitivities that stay out of the error control.

    For one error that beats controlling them, the adjoint, and ESDIRK34.
    """
    problem, times, weights = fit.problem, np.array(fit.times), np.c_[fit.weights]
    states = {_DiffSL(f"y{n}"): value for n, value in enumerate(problem.u0)}
    constants = [_DiffSL(f"p{n}") * value for n, value in enumerate(problem.constants)]
    tensors = {
        "in": [f"p{n} = 1" for n in range(len(constants))],
        "u": [f"{name} = {value}" for name, value in states.items()],
        "F": problem.equations(0, list(states), constants),
    }
    code = "\n".join(f"{name}_i {{ {', '.join(items)} }}" for name, items in tensors.items())
    solver = pydiffsol.Ode(code, pydiffsol.llvm, matrix_type=pydiffsol.nalgebra_dense)

    def gradient(rtol: float) -> Tensor:
        solver.rtol, solver.atol = fit.tolerances(rtol)
        solutions = [solver.solve_fwd_sens(row, times) for row in factors.numpy()]
        ys, tangents = [each.ys for each in solutions], [each.sens for each in solutions]
        return torch.from_numpy(np.einsum("bpnt,bnt->bp", tangents, 2 * weights**2 * ys))

    return gradient


def kvaerno5(fit: Fit, factors: Tensor) -> Peer:
    """diffrax's, jitted. It needs `jax.enable_x64`."""
    rows = list(jnp.asarray(factors.numpy()))
    gradient = jax.jit(stiff_gradient(fit))
    return lambda rtol: torch.from_numpy(np.stack([gradient(row, rtol) for row in rows]))


def scipy(problem: Brusselator, method: str) -> Peer:
    """Return the last state, with `atol = rtol` and an analytic sparse or banded Jacobian."""
    u0, edge, diffusion = problem.u0().numpy().ravel(), problem.boundary, problem.diffusion

    def field(t: float, y: np.ndarray) -> np.ndarray:
        u, padded = y[::2], np.concatenate([edge, y, edge])
        rates, conversion = diffusion * (padded[:-4] - 2 * y + padded[4:]), u * (u * y[1::2] - 3)
        rates[::2] += 1 - u + conversion
        rates[1::2] -= conversion
        return rates

    def bands(t: float, y: np.ndarray) -> np.ndarray:
        """Entry (i, j) of the Jacobian is at [2 + i - j, j]."""
        by_u, by_v, rows = 2 * y[::2] * y[1::2] - 3, y[::2] ** 2, np.zeros((5, len(y)))
        rows[0, 2:], rows[2], rows[4, :-2] = diffusion, -2 * diffusion, diffusion
        rows[1, 1::2], rows[3, ::2] = by_v, -by_u
        rows[2, ::2] += by_u - 1
        rows[2, 1::2] -= by_v
        return rows

    def matrix(t: float, y: np.ndarray) -> sparse.csc_array:
        return sparse.dia_array((bands(t, y), [2, 1, 0, -1, -2]), (len(y), len(y))).tocsc()

    options = {"jac": bands, "lband": 2, "uband": 2} if method == "LSODA" else {"jac": matrix}

    def last_state(rtol: float) -> Tensor:
        span = 0, problem.end
        sol = integrate.solve_ivp(field, span, u0, method, rtol=rtol, atol=rtol, **options)
        assert sol.success, sol.message
        return torch.from_numpy(sol.y[:, -1]).view(-1, 2)

    return last_state
