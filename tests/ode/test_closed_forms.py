"""Linear and switched systems, drawn with many zeros and equilibria, under default settings."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backsweep import ode

pytestmark = pytest.mark.usefixtures("either_path")

END = 6.0


def numbers(low, high):
    return st.integers(round(20 * low), round(20 * high)).map(lambda n: n / 20)


def or_zero(low, high):
    return st.one_of(st.just(0.0), numbers(low, high))


def pair(strategy):
    return st.tuples(strategy, strategy)


def compare(solved, exact, values, device):
    """Solve in float32, beside the closed form in float64. Compare each input's gradient."""
    results = []
    for function, dtype in (solved, torch.float32), (exact, torch.float64):
        inputs = [torch.tensor(x, dtype=dtype, device=device, requires_grad=True) for x in values]
        end = function(*inputs)
        loss = (end * torch.arange(1, len(end) + 1, device=device)).sum()
        results.append([end, *torch.autograd.grad(loss, inputs, materialize_grads=True)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() <= 1e-3 * expected.abs().max() + 2e-5, results


def flow(matrix, inflow, u, time):
    """Return the solution of u' = matrix u + inflow."""
    whole = torch.nn.functional.pad(torch.cat([matrix, inflow[:, None]], 1), (0, 0, 0, 1))
    return ((whole * time).matrix_exp() @ torch.cat([u, u.new_ones(1)]))[:-1]


@settings(max_examples=25)
@given(
    rates=pair(numbers(0.1, 1.5)),
    transfer=pair(or_zero(-1, 1)),
    inflow=pair(or_zero(-2, 2)),
    offset=st.one_of(st.just((0.0, 0.0)), pair(or_zero(-2, 2))),
    dose=pair(or_zero(0, 5)),  # One dose for both would have a gradient whose terms can cancel.
    dose_time=numbers(0.5, 5),
)
def test_linear_system_with_a_dose(rates, transfer, inflow, offset, dose, dose_time, device):
    matrix = [[-rates[0], transfer[0]], [transfer[1] * (transfer[0] * transfer[1] <= 0), -rates[1]]]
    rest = -torch.linalg.solve(torch.tensor(matrix), torch.tensor(inflow))
    u0 = (rest + torch.tensor(offset)).tolist()

    def solved(matrix, inflow, u0, dose, time):
        bolus = ode.PresetTimeCallback(time[None], lambda t, u, d: u + d, dose[None])
        options = {"callbacks": bolus, "batched": False}
        return ode.solve(lambda t, u: matrix @ u + inflow, u0, (0, END), **options).u_final

    def exact(matrix, inflow, u0, dose, time):
        return flow(matrix, inflow, flow(matrix, inflow, u0, time) + dose, END - time)

    compare(solved, exact, [matrix, inflow, u0, dose, dose_time], device)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    rate=numbers(0.1, 1.5),
    u0=pair(or_zero(0, 5)),
    amount=pair(or_zero(0, 10)),
    lag=pair(numbers(0.05, 3)),
    duration=pair(numbers(0.05, 2.5)),
)
def test_infusions_of_two_subjects(rate, u0, amount, lag, duration, device):
    def solved(rate, u0, amount, lag, duration):
        def field(t, u):
            return amount / duration * ((t >= lag) & (t < lag + duration)) - rate * u

        return ode.solve(field, u0, (0, END)).u_final

    def exact(rate, u0, amount, lag, duration):
        left = (rate * (lag - END)).exp() * (rate * duration).expm1()
        return u0 * (-rate * END).exp() + amount / (duration * rate) * left

    compare(solved, exact, [rate, u0, amount, lag, duration], device)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    u0=or_zero(-1, 0.5),
    level=numbers(0.6, 2),
    speed=numbers(0.6, 3),
    inflow=or_zero(0, 2),
    growth=or_zero(0, 0.3),
)
def test_switch_on_the_state(u0, level, speed, inflow, growth, device):
    """It climbs to `level`, and then follows another law, which may hold it still."""

    def solved(u0, level, speed, inflow, growth):
        field = lambda t, u: torch.where(u < level, speed, inflow + growth * u)  # noqa: E731
        return ode.solve(field, u0[None], (0, END)).u_final

    def exact(u0, level, speed, inflow, growth):
        return flow(growth[None, None], inflow[None], level[None], END - (level - u0) / speed)

    compare(solved, exact, [u0, level, speed, inflow, growth], device)
