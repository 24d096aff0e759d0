"""What a step costs a GPU: its launches, and the times that the host waits for the device."""

import pytest
import torch
from torch import nn

from backsweep import ode
from tests.strict_device import counted

pytestmark = pytest.mark.strict_only

torchdiffeq = pytest.importorskip("torchdiffeq")

DT = 1 / 16
SOLVERS = {"euler": ode.Euler(DT), "heun2": ode.Heun(DT), "rk4": ode.RK4(DT)}


class Field(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, t, u):
        return super().forward(u)


@pytest.fixture(params=[False, True], ids=["values", "gradient"])
def cost(request, device):
    """Return the launches and waits that each further step adds to `solve(f, u0, steps)`."""
    field, u0 = Field().to(device), torch.randn(3, 2, device=device)

    def total(solve, steps):
        with counted() as counts, torch.set_grad_enabled(request.param):
            ys = solve(field, u0, steps)
            if request.param:
                torch.autograd.grad(ys.sum(), list(field.parameters()))
        return counts.launches, counts.waits.total()

    def measure(solve, few=3, many=9):
        total(solve, 1)  # It fills the caches.
        pairs = zip(total(solve, few), total(solve, many), strict=True)
        return [(more - less) / (many - few) for less, more in pairs]

    return measure


def times(u0, steps, saves):
    count = {"end": 2, "every step": steps + 1, "between steps": steps // 3 + 2}[saves]
    return torch.linspace(0, steps * DT, count, device=u0.device)


def by_odeint(odeint, method, saves):
    options = {} if saves == "every step" else {"step_size": DT}
    return lambda f, u0, n: odeint(f, u0, times(u0, n, saves), method=method, options=options)


def assert_beside(theirs, ours):
    launches, waits = ours
    assert waits == 0
    assert launches <= 1.3 * theirs[0]


@pytest.mark.parametrize(
    ("method", "saves"),
    [("euler", "end"), ("euler", "between steps"), ("heun2", "every step"), ("rk4", "end")],
)
def test_fixed_step_of_solve(method, saves, cost):
    def solve(f, u0, steps):
        options = {"saveat": times(u0, steps, saves), "solver": SOLVERS[method]}
        return ode.solve(f, u0, (0, steps * DT), **options).ys

    many = 67 if method == "euler" else 9  # The former begins a second window.
    assert_beside(cost(by_odeint(torchdiffeq.odeint, method, saves)), cost(solve, many=many))


@pytest.mark.parametrize(
    ("method", "saves"), [("euler", "end"), ("midpoint", "between steps"), ("rk4", "every step")]
)
@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
def test_fixed_step_of_odeint(name, method, saves, cost):
    theirs, ours = (by_odeint(getattr(each, name), method, saves) for each in (torchdiffeq, ode))
    steps = (16, 48) if (name, method) == ("odeint_adjoint", "euler") else ()  # with checkpoints
    assert_beside(cost(theirs), cost(ours, *steps))


@pytest.mark.parametrize("is_own", [False, True], ids=["shared times", "each row's times"])
def test_fixed_step_with_a_dose_after_each_third(is_own, cost):
    def solve(f, u0, steps):
        doses, end = torch.arange(0, steps, 3) * DT + 3 * DT, steps * DT
        if is_own:
            doses, end = doses[:, None].expand(-1, 3), [end, end, end / 2]
        callback = ode.PresetTimeCallback(doses, lambda t, u: u + 1)
        return ode.solve(f, u0, (0, end), callbacks=callback, solver=ode.RK4(DT)).u_final

    assert_beside(cost(by_odeint(torchdiffeq.odeint, "rk4", "end")), cost(solve, 6, 18))


@pytest.mark.parametrize(("is_watched", "most"), [(False, (150, 476)), (True, (415, 790))])
def test_adaptive_step(is_watched, most, cost, request):
    idle = [ode.ContinuousCallback(lambda t, u: u[:, 0] - 100)] * is_watched

    def solve(f, u0, steps):
        options = {"first_step": DT, "max_step": DT, "rtol": 1e-2, "atol": 1e-2}
        sol = ode.solve(f, u0, (0, steps * DT), callbacks=idle, **options)
        assert sol.stats.steps.tolist() == [steps] * 3
        return sol.u_final

    launches, waits = cost(solve, 2, 4)
    assert waits == 1
    assert launches <= most[request.node.callspec.params["cost"]]
