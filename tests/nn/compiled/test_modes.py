"""Mode x compiled cell x setting, each against a float64 loop over single rows.

A fall to the Python loop warns, and so fails.
"""

import warnings

import pytest
import torch

import backsweep as bs
from backsweep.compiler import Unsupported, backend_for
from backsweep.recurrence.traced._rules import ScanSweep
from tests.models.cells import row_by_row
from tests.models.own_cells import CELLS, in_float64
from tests.modes import MODES
from tests.per_sample.quantities import check_tape
from tests.problems import cell_problem, compare
from tests.schedules import force_schedule

pytestmark = pytest.mark.on_default_device

# The loop cannot take their custom functions through torch.func.
REVERSE_ONLY = "LIF", "custom"


@pytest.mark.quick_cases(len(MODES) // 3)
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(mode, is_ragged, device):
    compare(mode, cell_problem(CELLS["MinGRU" if is_ragged else "blocks"](), is_ragged))


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("mode", ["backward", "double_backward", "jvp", "ensemble_gradients"])
def test_every_cell(name, mode, device):
    is_slow = (name, mode) == ("complex", "double_backward")  # The LRU has that mode.
    if is_slow or (name in REVERSE_ONLY and "backward" not in mode):
        mode = "is_grads_batched"
    compare(mode, cell_problem(CELLS[name](), is_ragged=True))


@pytest.mark.parametrize("mode", ["backward", "double_backward", "jvp"])
def test_rows_in_the_lanes(mode, device, monkeypatch):
    force_schedule("rows", monkeypatch)
    compare(mode, cell_problem(CELLS["MinGRU"](), is_ragged=True))


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("options", [{"reverse": True}, {"checkpoint": 2}], ids=str)
@pytest.mark.parametrize("name", ["MinGRU", "nested"])
@pytest.mark.parametrize("mode", ["backward", "double_backward", "is_grads_batched", "jacfwd"])
def test_options(mode, name, options, device):
    compare(mode, cell_problem(CELLS[name](), is_ragged=True, **options))


def test_a_derivative_without_a_kernel_is_right_and_says_so(device, monkeypatch):
    backend = backend_for(device)

    def refuse_adjoints(scan, *rest, launch=backend.launch_wide):
        if scan.reverse:
            raise Unsupported("it needs this, which has no kernel")
        launch(scan, *rest)

    monkeypatch.setattr(backend, "launch_wide", refuse_adjoints)
    with pytest.warns(bs.SlowPathWarning, match="derivative .* Python loop, because it needs this"):
        compare("backward_of_is_grads_batched", cell_problem(CELLS["indexed"](), is_ragged=True))


def losses_of(output):
    return output.sin().transpose(0, 1).flatten(1).sum(1)


@pytest.fixture
def sweeps(monkeypatch):
    """Collects the direction of each scan that runs."""
    found, forward = [], ScanSweep.forward

    def counted(config, *tensors):
        found.append("adjoint" if config.scan.reverse else "forward")
        return forward(config, *tensors)

    monkeypatch.setattr(ScanSweep, "forward", staticmethod(counted))
    return found


@pytest.mark.parametrize("name", CELLS)
def test_the_tape_takes_one_sweep(name, device, sweeps):
    cell, x = in_float64(CELLS[name]()), 2 * torch.randn(5, 4, 2, dtype=torch.float64)
    layer, lengths = bs.nn.Recurrence(cell, compile=True), [5, 2, 3, 4]
    check_tape(
        layer,
        lambda: losses_of(layer(x, lengths=lengths)[0]),
        oracle=lambda: losses_of(row_by_row(cell, x, lengths)[0]),
    )
    assert sweeps == ["forward", *["adjoint"] * 5]  # one for each quantity


def test_the_tape_sees_coupling_around_a_cell_and_in_what_it_captures(device):
    model = torch.nn.ModuleList([torch.nn.Linear(2, 2), CELLS["MinGRU"]()]).double()
    x = torch.randn(5, 4, 2, dtype=torch.float64)

    def captured():
        shared = model[0](x).mean((0, 1))
        layer = bs.nn.Recurrence(lambda x, h: model[1](x * shared, h), compile=True)
        return losses_of(layer(x)[0])

    def after():
        output = bs.nn.Recurrence(model[1], compile=True)(model[0](x))[0]
        return losses_of(output - output.mean(1, keepdim=True) ** 2)

    for forward in captured, after:
        with pytest.warns(bs.SlowPathWarning):
            check_tape(model, forward, coupled=True)


class Classifier(torch.nn.Module):
    def __init__(self, name, compile):
        super().__init__()
        torch.manual_seed(0)
        self.first = torch.nn.Linear(2, 2)
        self.layers = torch.nn.ModuleList(
            bs.nn.Recurrence(CELLS[name](), batch_first=True, compile=compile) for _ in range(2)
        )

    def forward(self, x):
        return self.layers[1](self.layers[0](self.first(x))[0][..., :2])[0][:, -1]


@pytest.mark.parametrize("name", ["SLSTM", "LRU"])
def test_the_fisher_and_descent_take_one_sweep_a_layer(name, device, sweeps):
    x, labels = torch.randn(6, 5, 2, dtype=torch.float64), torch.randint(4, (6,))

    def quantities(model):
        fisher = bs.continual.fisher(model, [(x, labels)], kind="exact")
        sweeps.clear()
        bs.descent.backward(model(x).square().mean(0), model.parameters(), bs.descent.UPGrad())
        return fisher, [each.grad for each in model.parameters()]

    found = quantities(in_float64(Classifier(name, True)))
    assert sweeps == ["forward"] * 2 + ["adjoint"] * 2
    with warnings.catch_warnings(action="ignore", category=bs.SlowPathWarning):
        torch.testing.assert_close(found, quantities(in_float64(Classifier(name, False))))
