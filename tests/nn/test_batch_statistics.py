"""A cell's batch statistics never count padding, or a row twice."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from backsweep.nn import _batch_statistics
from tests.oracle import assert_matches


class Cell(nn.Module):
    def __init__(self, normalise, from_second_step=False):
        super().__init__()
        self.linear, self.normalise, self.waits = nn.Linear(2, 4), normalise, from_second_step

    def forward(self, x, h):
        z = self.linear(x) + (0 if h is None else h)
        h = (z if h is None and self.waits else self.normalise(z)).tanh()
        return h, h


def by_hand(cell, x):
    h, outputs = None, []
    for x_t in x:
        y, h = cell(x_t, h)
        outputs.append(y)
    return torch.stack(outputs)


OVER_THE_BATCH = {
    "module": lambda: nn.BatchNorm1d(4),
    "no running statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False).eval(),
    "function": lambda: lambda z: F.batch_norm(z, None, None, training=True),
    "mean": lambda: lambda z: z - z.mean(0),
    "variance": lambda: lambda z: z / torch.var(z.detach(), dim=(0,), keepdim=True),
    "whole": lambda: lambda z: z / z.std(),
    "transposed": lambda: lambda z: z - z.t().mean(1),
    "largest": lambda: lambda z: z / z.abs().max(),
    "softmax": lambda: lambda z: z.softmax(0),
    "weak": lambda: lambda z: z + 1e-5 * z.mean(0),
    "neighbour": lambda: lambda z: z + z.roll(1, 0),
}
WITHIN_A_ROW = {
    "eval mode": lambda: nn.BatchNorm1d(4).eval(),
    "layer norm": lambda: lambda z: (z - z.mean(-1, keepdim=True)) / z.std(1, keepdim=True),
    "stack of the batch's size": lambda: lambda z: torch.stack([z, z, z, 2 * z]).mean(0),
    "transpose": lambda: lambda z: (z.T - z.T.mean(0)).T,
    "shift that cancels": lambda: lambda z: (z - z.max()).softmax(1),
    "logged only": lambda: lambda z: z + torch.zeros_like(z.mean(0)),
}
RAGGED = {
    "lengths": lambda layer, x: layer(x, lengths=[5, 5, 5, 4]),
    "packed": lambda layer, x: layer(pack_padded_sequence(x, [5, 5, 5, 4])),
    "reset": lambda layer, x: layer(x, reset=(torch.arange(20) == 18).view(5, 4)),
}


@pytest.fixture
def x(device):
    return torch.randn(5, 4, 2, dtype=torch.float64, device=device)


@pytest.mark.filterwarnings("ignore::backsweep.SlowPathWarning")
@pytest.mark.parametrize("kind", OVER_THE_BATCH)
@pytest.mark.parametrize("ragged", RAGGED)
@pytest.mark.parametrize(("waits", "compile"), [(False, False), (True, False), (False, True)])
def test_refused_before_anything_changes(kind, ragged, waits, compile, x):
    layer = bs.nn.Recurrence(Cell(OVER_THE_BATCH[kind](), waits), compile=compile).to(x)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="would count padding"):
        RAGGED[ragged](layer, x)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", OVER_THE_BATCH)
def test_right_when_all_rows_start_and_end_together(kind, x):
    cell = Cell(OVER_THE_BATCH[kind]()).to(x)
    twin, starts = copy.deepcopy(cell), torch.arange(20).view(5, 4) < 2
    assert_matches(bs.nn.Recurrence(cell)(x, lengths=[5] * 4, reset=starts)[0], by_hand(twin, x))
    torch.testing.assert_close(cell.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", WITHIN_A_ROW)
def test_statistics_within_a_row_are_not_refused(kind, x):
    cell = Cell(WITHIN_A_ROW[kind]()).to(x)
    output = bs.nn.Recurrence(cell)(x, lengths=[5, 5, 5, 0])[0]
    assert_matches(output[:, :3], by_hand(cell, x[:, :3]))


def energy(z):
    return z.sin().sum()


INNER_DERIVATIVES = {
    "autograd.grad": lambda z: torch.autograd.grad(energy(z), z, create_graph=True)[0],
    "func.grad": torch.func.grad(energy),
    "vmap": torch.vmap(torch.func.grad(energy)),
}


@pytest.mark.parametrize("inner", INNER_DERIVATIVES)
def test_a_call_that_cannot_run_again_does_not_hide_mixing(inner, x):
    force = INNER_DERIVATIVES[inner]
    within, over = (Cell(lambda z, d=d: z.softmax(d) + force(z)).to(x) for d in (1, 0))
    output = bs.nn.Recurrence(within)(x, lengths=[5, 5, 5, 2])[0]
    assert_matches(output[:, :3], by_hand(within, x[:, :3]))
    with pytest.raises(ValueError, match="would count padding"):
        bs.nn.Recurrence(over)(x, lengths=[5, 5, 5, 2])


def test_watching_draws_no_random_numbers(x):
    generator = torch.Generator(x.device)
    cell = Cell(
        lambda z: (
            F.dropout(z) + torch.poisson(z.exp()) + torch.empty_like(z).normal_(generator=generator)
        )
    ).to(x)
    results = []
    for run in lambda: bs.nn.Recurrence(cell)(x, lengths=[5] * 4)[0], lambda: by_hand(cell, x):
        torch.manual_seed(1), generator.manual_seed(2)
        results.append(run())
    assert_matches(*results)
    assert not bs.nn.Recurrence(cell)(x, lengths=[5, 5, 5, 1])[0][1:, 3].any()


def test_refused_after_a_reset_of_some_rows(x):
    rnn = bs.nn.Stateful(bs.nn.Recurrence(Cell(nn.BatchNorm1d(4)))).to(x)
    rnn(x)
    bs.reset(rnn, [0])
    with pytest.raises(ValueError, match="batch norm in train mode"):
        rnn.step(x[0])


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's, at a graph break
def test_refused_under_the_compiler(x):
    layer = bs.nn.Recurrence(Cell(nn.BatchNorm1d(4))).to(x)
    with pytest.raises((RuntimeError, ValueError), match="would count padding"):
        torch.compile(layer, backend="eager")(x, lengths=[5, 5, 5, 4])


def compiled(layer, x, lengths):
    torch.compiler.reset()
    return torch.compile(layer, backend="eager", fullgraph=True, dynamic=True)(x, lengths=lengths)


def with_a_graph_break(layer, x, lengths):
    torch.compiler.reset()
    layer.cell.linear.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    return torch.compile(layer, backend="eager")(x, lengths=lengths)


def exported(layer, x, lengths):
    return torch.export.export(layer, (x,), {"lengths": lengths}).module()(x, lengths=lengths)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("run", [compiled, with_a_graph_break, exported])
def test_mixing_by_hand_is_refused_under_a_tracer(run, x):
    rows, x, lengths = torch.arange(4), x[:2].detach(), torch.tensor([2, 2, 2, 1])
    mixing = bs.nn.Recurrence(Cell(lambda z: z - z.t().mean(1), from_second_step=True)).to(x)
    with pytest.raises((RuntimeError, ValueError), match="would count padding"):
        run(mixing, x, lengths)
    cell = Cell(lambda z: (z - z.max()).softmax(1) + z[rows, z.argmax(1), None]).to(x)
    output = run(bs.nn.Recurrence(cell), x, lengths)[0]
    assert_matches(output[:, :3], by_hand(cell, x[:, [0, 1, 2, 2]])[:, :3])


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, function):
        return function(z)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


SUBGRAPHS = {
    "in a custom function": lambda f: lambda z: Custom.apply(z, f),
    "before a custom function": lambda f: lambda z: Custom.apply(f(z), torch.sin),
    "in a checkpoint": lambda f: lambda z: checkpoint(f, z, use_reentrant=False),
    "in a region": torch.compiler.nested_compile_region,
    "after a cond": lambda f: lambda z: f(torch.cond(torch.tensor(True), F.silu, F.gelu, (z,))),
}


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from `torch.cond` outside the compiler
@pytest.mark.parametrize("place", SUBGRAPHS)
def test_the_compilers_subgraphs_do_not_hide_mixing(place, x):
    x, lengths = x[:2].detach(), torch.tensor([2, 2, 2, 1])
    within, over = (Cell(SUBGRAPHS[place](lambda z, d=d: z.softmax(d))).to(x) for d in (1, 0))
    output = compiled(bs.nn.Recurrence(within), x, lengths)[0]
    assert_matches(output[:, :3], by_hand(within, x[:, :3]))
    with pytest.raises((RuntimeError, ValueError), match="would count padding"):
        compiled(bs.nn.Recurrence(over), x, lengths)


class Late(nn.Module):
    """It counts its steps, and from the fourth on applies `late`."""

    def __init__(self, switch, late):
        super().__init__()
        self.linear, self.switch, self.late, self.calls = nn.Linear(2, 4), switch, late, 0

    def forward(self, x, state):
        h, t = (0, x.new_zeros(len(x), 1)) if state is None else state
        z = self.linear(x) + h
        if self.switch == "attribute":
            self.calls = 0 if state is None else self.calls + 1
            z = self.late(z) if self.calls > 2 else z
        elif self.switch == "if":
            z = self.late(z) if t.max() > 2 else z
        elif self.switch == "where":
            z = torch.where(t > 2, self.late(z), z)
        else:
            z = z + (t == 3) * self.late(z)
        return z.tanh(), (z.tanh(), t + 1)


@pytest.mark.parametrize("switch", ["attribute", "if", "where", "product"])
@pytest.mark.parametrize("kind", ["mean", "softmax", "neighbour", "function"])
def test_mixing_that_begins_late_is_refused(kind, switch, x):
    cell = Late(switch, OVER_THE_BATCH[kind]()).to(x)
    with pytest.raises(ValueError, match="would count padding"):
        bs.nn.Recurrence(cell)(x, lengths=[5, 5, 5, 2])
    assert_matches(bs.nn.Recurrence(cell)(x, lengths=[5] * 4)[0], by_hand(cell, x))


@pytest.mark.parametrize("switch", ["attribute", "if", "where", "product"])
@pytest.mark.parametrize("kind", ["layer norm", "shift that cancels", "logged only"])
def test_a_late_change_within_a_row_is_right(kind, switch, x):
    cell = Late(switch, WITHIN_A_ROW[kind]()).to(x)
    output = bs.nn.Recurrence(cell)(x, lengths=[5, 5, 5, 2])[0]
    assert_matches(output[:, :3], by_hand(cell, x[:, :3]))


@pytest.mark.parametrize(
    "kind", ["eval mode", "layer norm", "stack of the batch's size", "transpose"]
)
def test_a_cell_that_cannot_change_is_watched_for_two_steps(kind, x, monkeypatch):
    traces = mock.Mock(wraps=_batch_statistics._CallTrace)
    monkeypatch.setattr(_batch_statistics, "_CallTrace", traces)
    bs.nn.Recurrence(Cell(WITHIN_A_ROW[kind]()).to(x))(x, lengths=[5, 5, 5, 2])
    assert traces.call_count == 2
