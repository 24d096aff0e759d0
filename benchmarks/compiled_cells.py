"""`Recurrence(cell, compile=True)` beside the built-in layer, its own loop, JAX and specialists."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import backsweep as bs
from benchmarks.cells import MANUAL, LSTMEquations, manual
from benchmarks.measures import Job, milliseconds, ratio, seconds
from benchmarks.tables import Table
from benchmarks.workloads import SHAPES, Shape, assert_agree

CELL_SHAPES = [*SHAPES, Shape(1, 100, 128, 512)]
_IMAGE = 4  # pixels a side, of which a ConvLSTM's features are the channels


def _training(model: nn.Module, forward: Callable[[], Tensor]) -> Job:
    """Return a step that gives the gradient of the first parameter."""

    def step() -> Tensor | None:
        model.zero_grad()
        forward().square().sum().backward()
        return next(model.parameters()).grad

    return step


def _recurrence(cell: nn.Module, x: Tensor, compile: bool = True) -> Job:
    layer = bs.nn.Recurrence(cell, compile=compile)
    return _training(cell, lambda: layer(x)[0])


def _problem(name: str, shape: Shape) -> tuple[nn.Module, Tensor]:
    batch, steps, inputs, hidden = shape
    if name == "ConvLSTM":
        inputs, hidden = inputs // _IMAGE**2, hidden // _IMAGE**2
        return manual()[name](inputs, hidden), torch.randn(steps, batch, inputs, _IMAGE, _IMAGE)
    kind = LSTMEquations if name == "LSTM" else manual()[name]
    return kind(inputs, hidden), torch.randn(steps, batch, inputs)


def lstm_equations(device: torch.device) -> Table:
    caption = "Milliseconds for a training step. Shapes are batch, steps, inputs and hidden."
    columns = ["shape", "`bs.nn.LSTM`", "compiled cell", "times as long"]
    table = Table("LSTM equations as a cell", caption, columns)
    for shape in CELL_SHAPES:
        (cell, x), layer = _problem("LSTM", shape), bs.nn.LSTM(*shape[2:])
        weight_ih, bias_ih, weight_hh, bias_hh = cell.parameters()
        values = weight_ih, weight_hh, bias_ih, bias_hh
        layer.load_state_dict(dict(zip(layer.state_dict(), values, strict=True)))
        jobs = _training(layer, lambda layer=layer, x=x: layer(x)[0]), _recurrence(cell, x)  # type: ignore[misc]
        assert_agree(jobs[1](), jobs[0]())
        took = seconds(device, *jobs)
        table.rows.append([str(shape), *map(milliseconds, took), str(ratio(*took[::-1]))])
    return table


def manual_cells(device: torch.device) -> Table:
    from benchmarks import jax_cells

    caption = (
        "A training step of each cell of [the manual](../cells.md), beside the same layer with "
        "`compile=False`, and beside a jitted `lax.scan` whose input and output products are "
        f"hoisted. ConvLSTM's features are channels of {_IMAGE} x {_IMAGE} pixels. The first call "
        "includes what earlier rows have not compiled."
    )
    columns = ["cell", "shape", "ms", "first call, s", "over the loop", "over `lax.scan`"]
    table, speedups = Table("Cells of the manual", caption, columns), []
    for name, shape in itertools.product(MANUAL, CELL_SHAPES):
        cell, x = _problem(name, shape)
        jobs = _recurrence(cell, x), _recurrence(cell, x, False), jax_cells.training_job(cell, x)
        start, ours = time.perf_counter(), jobs[0]()
        first = f"{time.perf_counter() - start:.1f}"
        for peer in jobs[1:]:
            assert_agree(ours, peer())
        own, *peers = seconds(device, *jobs, rounds=5)
        speedups.append([ratio(each, own) for each in peers])
        table.rows.append([name, str(shape), milliseconds(own), first, *map(str, speedups[-1])])
    means = (
        statistics.geometric_mean(x.median for x in each) for each in zip(*speedups, strict=True)
    )
    table.rows.append(["geometric mean", "", "", "", *(f"{mean:.2f}" for mean in means)])
    return table


def _mode_jobs(cell: nn.Module, x: Tensor) -> list[Job]:
    layer, parameters = bs.nn.Recurrence(cell, compile=True), list(cell.parameters())
    directions = list(map(torch.randn_like, parameters))

    def clipped_sum() -> object:
        with bs.record(layer) as tape:
            losses = layer(x)[0].square().sum(0).flatten(1).sum(1)
        return tape.clipped_sum(losses, 1.0)

    def upgrad() -> object:
        layer.zero_grad()
        losses = [each.square().sum() for each in layer(x)[0].chunk(4)]
        return bs.descent.backward(losses, parameters, bs.descent.UPGrad())

    def hessian_vector() -> object:
        gradients = torch.autograd.grad(layer(x)[0].square().sum(), parameters, create_graph=True)
        return torch.autograd.grad(gradients, parameters, directions)

    return [_training(cell, lambda: layer(x)[0]), clipped_sum, upgrad, hessian_vector]


def gradient_modes(device: torch.device) -> Table:
    caption = (
        "The cost of each, forward pass included, in ordinary steps of the same compiled cell."
    )
    columns = ["cell", "shape", "`clipped_sum`", "UPGrad on four losses", "Hessian-vector product"]
    table = Table("Gradient modes of compiled cells", caption, columns)
    cases = [("LSTM", shape) for shape in CELL_SHAPES] + [(name, SHAPES[2]) for name in MANUAL]
    for name, shape in cases:
        ordinary, *others = seconds(device, *_mode_jobs(*_problem(name, shape)), rounds=7)
        table.rows.append([name, str(shape), *(str(ratio(each, ordinary)) for each in others)])
    return table


class _PositiveMinGRU(nn.Module):
    """The paper's variant whose candidate is positive, as its scan of logarithms needs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 2 * width)

    def forward(self, x: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor]:
        gate, candidate = self.linear(x).chunk(2, 1)
        candidate = torch.where(candidate >= 0, candidate + 0.5, candidate.sigmoid())
        h = x.new_zeros(gate.shape) if h is None else h
        h = h + gate.sigmoid() * (candidate - h)
        return h, h

    def in_log_space(self, x: Tensor) -> Tensor:
        """`x` is [B, T, width]."""
        gate, candidate = self.linear(x).chunk(2, 2)
        negative = -functional.softplus(-candidate)
        logs = torch.where(candidate >= 0, (candidate.relu() + 0.5).log(), negative)
        decay = (-functional.softplus(gate)).cumsum(1)
        return (decay + (logs - functional.softplus(-gate) - decay).logcumsumexp(1)).exp()


def _beside_log_space(x: Tensor) -> tuple[Job, Job]:
    cell, batch_first = _PositiveMinGRU(x.shape[2]), x.transpose(0, 1).contiguous()
    return _recurrence(cell, x), _training(cell, lambda: cell.in_log_space(batch_first))


def _beside_mambapy(x: Tensor) -> tuple[Job, Job]:
    from mambapy.mamba import MambaBlock, MambaConfig

    width, batch_first = x.shape[2], x.transpose(0, 1).contiguous()
    block = MambaBlock(MambaConfig(d_model=width, n_layers=1, expand_factor=1))
    cell = manual()["SelectiveScan"](width, width)
    cell.widen, cell.select, cell.step = nn.Identity(), block.x_proj, block.dt_proj
    cell.log_A, cell.D = block.A_log, block.D
    return _recurrence(cell, x), _training(cell, lambda: block.ssm(batch_first, None))


def _beside_snntorch(x: Tensor) -> tuple[Job, Job]:
    import snntorch
    from snntorch import surrogate

    cell = manual()["LIF"](x.shape[2], x.shape[2])
    neurons = snntorch.Leaky(cell.decay, spike_grad=surrogate.fast_sigmoid(25))

    def theirs() -> Tensor:
        v, spikes = torch.zeros_like(x[0]), []
        for current in cell.linear(x):
            fired, v = neurons(current, v)
            spikes.append(fired)
        return torch.stack(spikes)

    return _recurrence(cell, x), _training(cell, theirs)


def specialists(device: torch.device) -> Table:
    caption = (
        "Milliseconds for a training step at width 256, on the same weights. Mamba is the "
        "selective scan with its projections, and 16 states a channel. snnTorch's input product "
        "is hoisted."
    )
    columns = ["cell", "peer", "batch", "steps", "ours", "theirs", "speed-up"]
    table = Table("Cells beside libraries made for them", caption, columns)
    cases = [
        ("minGRU", "a log-space scan in torch", 512, _beside_log_space),
        ("Mamba", "mambapy", 512, _beside_mambapy),
        ("LIF", "snnTorch", 500, _beside_snntorch),
    ]
    for (name, peer, steps, make), batch in itertools.product(cases, (4, 16)):
        ours, theirs = make(torch.randn(steps, batch, 256))
        assert_agree(ours(), theirs())
        took = seconds(device, ours, theirs, rounds=5)
        cells = str(batch), str(steps), *map(milliseconds, took), str(ratio(*took[::-1]))
        table.rows.append([name, peer, *cells])
    return table
