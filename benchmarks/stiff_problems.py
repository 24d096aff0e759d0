"""Standard stiff problems, for the benchmarks and for the tests of published values.

All but the Brusselator are from Mazzia and Magherini's "Test Set for IVP Solvers" (University of
Bari). Equations take and return one item for each state, so that the peers can trace them too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep import ode


class Problem(NamedTuple):
    """`M u' = equations(t, u, constants)`, from 0 to `end`."""

    equations: Callable[[Any, Sequence[Any], Sequence[Any]], list[Any]]
    u0: Sequence[float]
    end: float
    constants: Sequence[float]
    mass_matrix: Sequence[Sequence[float]] | None = None

    def field(self, constants: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """`constants` is [P], or [B, P] for a batch."""
        return lambda t, u: torch.stack(self.equations(t, u.unbind(-1), constants.unbind(-1)), -1)


def _robertson(t: Any, y: Sequence[Any], k: Sequence[Any]) -> list[Any]:
    slow, fast = k[0] * y[0] - k[1] * y[1] * y[2], k[2] * y[1] * y[1]
    return [-slow, slow - fast, fast]


def _robertson_conserved(t: Any, y: Sequence[Any], k: Sequence[Any]) -> list[Any]:
    return [*_robertson(t, y, k)[:2], y[0] + y[1] + y[2] - 1]


def _hires(t: Any, y: Sequence[Any], k: Sequence[Any]) -> list[Any]:
    k1, k2, k3, k4, k5, k6, k_plus, k_minus, k_star, source = k
    binding = k_plus * y[5] * y[7]
    bound = binding - (k2 + k_minus + k_star) * y[6]
    return [
        k2 * y[1] + k6 * y[2] - k1 * y[0] + source,
        k1 * y[0] - (k2 + k3) * y[1],
        k2 * y[3] + k5 * y[4] - (k1 + k6) * y[2],
        k3 * y[1] + k1 * y[2] - (k2 + k4) * y[3],
        k2 * (y[5] + y[6]) - (k1 + k5) * y[4],
        k4 * y[3] + k1 * y[4] + k_minus * y[6] - k2 * y[5] - binding,
        bound,
        -bound,
    ]


def _van_der_pol(t: Any, y: Sequence[Any], k: Sequence[Any]) -> list[Any]:
    return [y[1], ((1 - y[0] * y[0]) * y[1] - y[0]) / k[0]]


def _oregonator(t: Any, y: Sequence[Any], k: Sequence[Any]) -> list[Any]:
    s, q, w = k
    return [
        s * (y[1] + y[0] * (1 - y[1] - q * y[0])),
        (y[2] - (1 + y[0]) * y[1]) / s,
        w * (y[0] - y[2]),
    ]


def _amplifier(t: Tensor, y: Sequence[Tensor], k: Sequence[Tensor]) -> list[Tensor]:
    """Kirchhoff's current law at the eight nodes of two transistor stages."""
    supply, thermal, alpha, beta, r0, r = k
    currents = [(0.1 * torch.sin(200 * math.pi * t) - y[0]) / r0]
    for base, emitter, collector in y[1:4], y[4:7]:
        diode = beta * (torch.exp((base - emitter) / thermal) - 1)
        currents += [
            (supply - 2 * base) / r - (1 - alpha) * diode,
            diode - emitter / r,
            (supply - collector) / r - alpha * diode,
        ]
    return [*currents, -y[7] / r]


# Three of the five capacitors join two nodes, so the rank is 5.
_MICROFARADS = [
    [1, -1, 0, 0, 0, 0, 0, 0],
    [-1, 1, 0, 0, 0, 0, 0, 0],
    [0, 0, 2, 0, 0, 0, 0, 0],
    [0, 0, 0, 3, -3, 0, 0, 0],
    [0, 0, 0, -3, 3, 0, 0, 0],
    [0, 0, 0, 0, 0, 4, 0, 0],
    [0, 0, 0, 0, 0, 0, 5, -5],
    [0, 0, 0, 0, 0, 0, -5, 5],
]

ROBERTSON = Problem(_robertson, [1, 0, 0], 1e11, [0.04, 1e4, 3e7])
ROBERTSON_DAE = ROBERTSON._replace(
    equations=_robertson_conserved, mass_matrix=[[1, 0, 0], [0, 1, 0], [0, 0, 0]]
)
HIRES = Problem(
    _hires,
    [1, 0, 0, 0, 0, 0, 0, 0.0057],
    321.8122,
    [1.71, 0.43, 8.32, 0.69, 0.035, 8.32, 280, 0.69, 0.69, 0.0007],
)
VAN_DER_POL = Problem(_van_der_pol, [2, 0], 2, [1e-6])
OREGONATOR = Problem(_oregonator, [1, 2, 3], 360, [77.27, 8.375e-6, 0.161])
AMPLIFIER = Problem(
    _amplifier,
    [0, 3, 3, 6, 3, 3, 6, 0],
    0.2,
    [6, 0.026, 0.99, 1e-6, 1000, 9000],
    [[1e-6 * each for each in row] for row in _MICROFARADS],
)


class Fit(NamedTuple):
    """The loss `sum((weights * u(times)) ** 2)`, as a function of a factor on each constant.

    Rates differ by nine orders of magnitude. In the factors, no one of them hides the others.
    """

    problem: Problem
    times: Sequence[float]
    weights: Sequence[float]

    def tolerances(self, rtol: Any) -> tuple[Any, Any]:
        """Return `rtol` and `atol`. The latter is one number, since diffsol takes no more."""
        return rtol, 1e-4 * rtol

    def loss(
        self, solver: ode.Solver, device: torch.device | str = "cpu"
    ) -> Callable[[Tensor, float], Tensor]:
        """Return our compiled loss, of factors [P] or [B, P] and `rtol`."""
        given = self.problem.u0, self.problem.constants, self.times, self.weights
        u0, constants, times, weights = (torch.tensor(x, dtype=torch.float64) for x in given)
        u0, constants, weights = (each.to(device) for each in (u0, constants, weights))

        def loss(factors: Tensor, rtol: float) -> Tensor:
            rtol, atol = self.tolerances(rtol)
            sol = ode.solve(
                self.problem.field(factors * constants), u0.expand(*factors.shape[:-1], -1),
                (0, self.times[-1]), saveat=times, solver=solver, rtol=rtol, atol=atol,
                compile=True, batched=factors.ndim > 1,
            )  # fmt: skip
            return (weights * sol.ys).square().sum()

        return loss


FITS = {
    "Robertson": Fit(ROBERTSON, [10 ** (n / 2) for n in range(-2, 11)], [1, 1e4, 1]),
    "HIRES": Fit(HIRES, [HIRES.end * n / 13 for n in range(1, 14)], [1] * 8),
}


class Brusselator(NamedTuple):
    """BRUSS of Hairer and Wanner's "Solving ODEs II": reaction and diffusion on a line."""

    points: int
    end: float = 10
    boundary: tuple[float, float] = 1, 3

    @property
    def diffusion(self) -> float:
        return (self.points + 1) ** 2 / 50

    def u0(self) -> Tensor:
        """Return [points, 2]. With the species side by side, the Jacobian has five diagonals."""
        x = torch.linspace(0, 1, self.points + 2, dtype=torch.float64)[1:-1]
        return torch.stack([1 + torch.sin(2 * math.pi * x), torch.full_like(x, 3)], 1)

    def field(self) -> Callable[[Tensor, Tensor], Tensor]:
        edge, diffusion = torch.tensor([self.boundary], dtype=torch.float64), self.diffusion

        def field(t: Tensor, y: Tensor) -> Tensor:
            (u, v), padded = y.unbind(1), torch.cat([edge, y, edge])
            reaction = torch.stack([1 + u * u * v - 4 * u, 3 * u - u * u * v], 1)
            return reaction + diffusion * (padded[:-2] - 2 * y + padded[2:])

        return field
