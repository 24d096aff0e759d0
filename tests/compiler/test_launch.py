"""`compile=True` on a device without kernels: eager at once, right, and with one warning."""

import pytest
import torch

import backsweep as bs
from benchmarks.cells import LayerNormGRU
from tests.models.cells import row_by_row
from tests.oracle import assert_matches, gradients
from tests.strict_device import counted

pytestmark = pytest.mark.accelerator_only


def warned_once(run, device):
    with pytest.warns(bs.SlowPathWarning, match=f"CPU only, .* on {device}") as caught:
        result = run()
    assert len(caught) == 1
    return result


def test_solve(device):
    rate, calls = torch.tensor(0.5, dtype=torch.float64, device=device, requires_grad=True), []

    def solve(compile):
        def field(t, u):
            calls.append(compile)
            return -rate * u

        dose = bs.ode.PresetTimeCallback([1.0], lambda t, u: u + 1)
        options = {"callbacks": dose, "rtol": 1e-9, "atol": 1e-9, "compile": compile}
        return bs.ode.solve(field, rate.new_ones(1), (0, 2), **options)

    solve(False), calls.clear()  # The first solve of a field inspects it.
    sol, _ = warned_once(lambda: solve(True), device), solve(False)
    assert not sol.stats.compiled
    assert calls.count(True) == calls.count(False)  # Nothing was traced.
    exact = ((-2 * rate).exp() + (-rate).exp()).view(1)
    found, expected = ([u, *torch.autograd.grad(u, rate)] for u in (sol.u_final, exact))
    torch.testing.assert_close(found, expected)


def test_cell(device):
    x = torch.randn(5, 3, 2, dtype=torch.float64, device=device, requires_grad=True)
    cell, calls = LayerNormGRU(2, 4).to(x), []
    layer = bs.nn.Recurrence(lambda *given: calls.append(1) or cell(*given), compile=True)
    found = warned_once(lambda: layer(x, lengths=[5, 2, 3]), device)
    assert len(calls) == len(x)
    expected, leaves = row_by_row(cell, x, [5, 2, 3]), [x, *cell.parameters()]
    assert_matches(*([*each, *gradients(each, leaves)] for each in (found, expected)))


@pytest.mark.strict_only
@pytest.mark.filterwarnings("ignore::backsweep.SlowPathWarning")
def test_solve_costs_what_an_eager_one_does(device):
    def cost(compile):
        with counted() as counts:
            bs.ode.solve(lambda t, u: -u, torch.ones(2, device=device), (0, 1), compile=compile)
        return counts

    cost(False)
    assert cost(True) == cost(False)
