"""Wide cells in Triton: each route, what CUDA computes in its own way, and what they cost."""

import pytest
import torch
from torch import nn

import backsweep as bs
from benchmarks.cells import LayerNormGRU, manual
from tests.models.cells import leaves, row_by_row
from tests.models.own_cells import CELLS, in_float64, joined
from tests.modes import MODES
from tests.oracle import assert_matches, gradients
from tests.problems import cell_problem, compare
from tests.schedules import force_schedule
from tests.strict_device import counted

pytestmark = [pytest.mark.accelerator_only, pytest.mark.generates_kernels]

LENGTHS = [3, 1]


@pytest.fixture
def wide():
    from backsweep.compiler.backends.gpu.wide import _launch

    return _launch


@pytest.fixture
def grids(monkeypatch):
    """Collects that of each kernel, for a step or for all of them."""
    from backsweep.kernels.triton import _runtime

    found, repeated = [], _runtime.repeated
    monkeypatch.setattr(_runtime, "repeated", lambda x: found.append(x.grid) or repeated(x))
    return found


def assert_as_the_loop(cell, device, inputs=2, **options):
    """No default device is set here, so a tensor that is made without one shows."""
    cell = in_float64(cell).to(device)
    x = torch.randn(3, 2, inputs, dtype=torch.float64, device=device, requires_grad=True)
    output, state = bs.nn.Recurrence(cell, compile=True, **options)(x, lengths=LENGTHS)
    pairs = [joined(output, *leaves(state))], [joined(*row_by_row(cell, x, LENGTHS, **options))]
    assert_matches(*([*each, *gradients(each, [x, *cell.parameters()])] for each in pairs))


@pytest.mark.on_default_device
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(mode):
    """It is small, as the interpreter takes each row of each direction in turn."""
    problem = cell_problem(manual()["MinGRU"](2, 2), is_ragged=False)
    compare(mode, problem._replace(x=problem.x[:, :2].clone()))


@pytest.mark.parametrize("name", ["SLSTM", "LIF", "indexed", "blocks"])
def test_persistent_route(name, device):
    assert_as_the_loop(CELLS[name](), device)


def test_tiny_cell(device, monkeypatch, grids):
    force_schedule("rows", monkeypatch)
    assert_as_the_loop(LayerNormGRU(2, 3), device)
    assert not grids


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("in_blocks", [False, True])
def test_stepwise_route(reverse, in_blocks, device, wide, monkeypatch):
    monkeypatch.setattr(wide._Block, "_is_stepwise", lambda _: True)
    monkeypatch.setattr(wide, "_BLOCK_BYTES", 1 if in_blocks else wide._BLOCK_BYTES)
    assert_as_the_loop(LayerNormGRU(2, 5), device, reverse=reverse)


@pytest.mark.on_default_device
@pytest.mark.parametrize("is_stepwise", [False, True])
def test_groups_with_weights_of_their_own(is_stepwise, wide, monkeypatch):
    monkeypatch.setattr(wide._Block, "_is_stepwise", lambda _: is_stepwise)
    compare("ensemble_gradients", cell_problem(CELLS["blocks"](), is_ragged=False))


def test_more_features_than_threads(device):
    assert_as_the_loop(LayerNormGRU(2, 90), device)


class Rolled(nn.Module):
    """It has no product in its recurrence, but each feature reads its neighbour."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.linear = nn.Linear(inputs, hidden)

    def forward(self, x, h):
        z = self.linear(x)
        h = z.new_zeros(z.shape) if h is None else h
        h = (z + torch.cat([h[:, 1:], h[:, :1]], 1)).tanh()
        return h, h


@pytest.mark.parametrize(
    ("name", "tiles"), [("MinGRU", 3), ("LRU", 3), ("SelectiveScan", 2), ("rolled", 1)]
)
def test_a_linear_recurrence_is_parallel_over_features(name, tiles, device, grids):
    cell = (manual() | {"rolled": Rolled})[name]
    assert_as_the_loop(cell(2, 20) if name == "SelectiveScan" else cell(2, 600), device)
    assert [grid for grid in grids if grid[1] > 1] == [(2, tiles, 1)] * 2 * (tiles > 1)


@pytest.mark.strict_only
@pytest.mark.parametrize(("hidden", "per_step"), [(4, 0), (256, 6)])
def test_launches_and_waits(hidden, per_step, device):
    layer = bs.nn.Recurrence(LayerNormGRU(2, hidden).to(device), compile=True)

    def launches(steps):
        x = torch.randn(steps, 1, 2, device=device)
        with counted() as counts:
            torch.autograd.grad(layer(x)[0].sum(), list(layer.parameters()))
        return counts

    launches(2)
    short, long = launches(2), launches(3)
    assert not long.waits
    assert long.launches - short.launches == per_step  # a kernel on each side of a product


class Fused(nn.Module):
    """CUDA has a kernel of its own for each part."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.norm = nn.LSTMCell(2, 3), nn.GRUCell(3, 3), nn.RMSNorm(3)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x, state):
        h, c = self.lstm(x, state or (x.new_zeros(len(x), 3),) * 2)
        h = self.gru(self.dropout(self.norm(h)), c)
        return h, (h, c)


def test_fused_operators_with_the_loops_random_numbers(device):
    cell, x = Fused().to(device, torch.float64), torch.randn(3, 2, 2).to(device, torch.float64)

    def results(compile):
        torch.manual_seed(1)
        output = bs.nn.Recurrence(cell, compile=compile)(x)[0]
        return output, *gradients([output], list(cell.parameters())), torch.rand(1, device=device)

    assert_matches(results(True), results(False))


def test_autocast(device):
    cell, x = LayerNormGRU(2, 4).to(device), torch.randn(3, 2, 2, device=device)
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast(device.type, dtype):
            found, expected = (bs.nn.Recurrence(cell, compile=on)(x)[0] for on in (True, False))
        torch.testing.assert_close(found, expected, rtol=0, atol=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("launches", [0, 4], ids=["forward", "backward"])
def test_a_failure_in_triton_runs_the_loop(launches, device, monkeypatch):
    from backsweep.kernels.triton import _runtime

    def run(launch, run=_runtime.run, left=iter(range(launches))):  # noqa: B008
        if next(left, None) is None:
            raise RuntimeError("out of resources")
        return run(launch)

    monkeypatch.setattr(_runtime, "run", run)
    with pytest.warns(bs.SlowPathWarning, match="because Triton .*out of resources") as caught:
        assert_as_the_loop(LayerNormGRU(2, 3), device)
    assert ("derivative" in str(caught[0].message)) == bool(launches)


def test_random_numbers_from_the_host_run_the_loop(device):
    def cell(x, h):
        h = x + torch.randn(x.shape).to(device) + (0 if h is None else h)
        return h, h

    def output(compile):
        torch.manual_seed(1)
        return bs.nn.Recurrence(cell, compile=compile)(torch.zeros(3, 2, 2, device=device))[0]

    with pytest.warns(bs.SlowPathWarning, match="draws random numbers on cpu"):
        assert torch.equal(output(True), output(False))
