"""Samples may share constants and nothing else, whatever the sizes."""

import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from tests.models.parts import per_row
from tests.per_sample.quantities import check_clipping

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:backsweep is")

D = 4


class Towers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.rnn = function, bs.nn.GRU(D, D)
        self.left, self.right, self.table = nn.Linear(D, D), nn.Linear(D, D), nn.Embedding(20, D)
        self.frozen, self.gain = nn.Linear(D, D).requires_grad_(False), nn.Parameter(torch.randn(D))
        self.register_buffer("fixed", torch.randn(D, D))

    def forward(self, x, ids):
        return self.function(self, x, ids)


def setting(function, count, device):
    model = Towers(function).to(device, torch.float64)
    x = torch.randn(count, D, dtype=torch.float64, device=device)
    return model, x, torch.randperm(20, device=device)[:count]


def scored(items):
    return lambda m, x, ids: (m.left(x) @ items(m, x, ids).T).logsumexp(1)


def written(target, rows):
    target[: len(rows), :2].copy_(rows[:, :2])
    return target


def written_by_numpy(target, rows):
    target.numpy()[: len(rows)] = rows.cpu().numpy()
    return target.to(rows)


def steps(x):
    return torch.arange(D).to(x)


def solved(m, start, rate):
    return bs.ode.solve(lambda t, u: rate * m.right(u).tanh(), start, (0, 0.1)).ys[-1]


def time_grid(x):
    return torch.tensor([0.0, 0.1]).to(x)


CONSTANTS = {
    "flipped": lambda m, x, _: m.right(m.fixed[:3].flip(0)),
    "normalised": lambda m, x, _: m.right(F.normalize(m.fixed)),
    "sinusoids": lambda m, x, _: m.right((steps(x)[:, None] * steps(x).exp()).sin()),
    "frozen encoder": lambda m, x, _: m.right(m.frozen(m.fixed)),
    "recurrent": lambda m, x, _: m.rnn(m.fixed.expand(2, D, D) * 2)[1][0],
    "sized by data": lambda m, x, _: m.right(torch.ones_like(x) + x.new_zeros(D)),
    "filled in": lambda m, x, _: m.right(written(x.new_zeros(D, D), m.fixed)),
    "drawn": lambda m, x, _: m.right(torch.randn(D, D).to(x)),
    "counted": lambda m, x, _: m.table(torch.tensor(list(range(D)), device=x.device)),
    "indexed": lambda m, x, _: m.right(m.table.weight)[torch.arange(D).flip(0)],
    "literal": lambda m, x, _: m.right(x.new_tensor([[0.5, -1, 2, 7], [3, 1, 0, 0.5]])),
    "literal indices": lambda m, x, _: m.table.weight[[7, 2]],
    "solved": lambda m, x, _: solved(m, m.fixed, 1),
    "integrated": lambda m, x, _: bs.ode.odeint(lambda t, u: m.right(u), m.fixed, steps(x) / 9)[1],
    "sparse": lambda m, x, _: m.right(m.fixed.to_sparse() @ m.fixed),
}
DATA = {
    "twice the rows": lambda m, x, _: m.right(torch.cat([x, x.flip(1)])),
    "one row": lambda m, x, _: m.right(x.mean(0, keepdim=True)),
    "frozen encoder": lambda m, x, _: m.right(m.frozen(x.repeat(3, 1))),
    "recurrent": lambda m, x, _: m.rnn(x.repeat(2, 3, 1))[1][0],
    "unique ids": lambda m, x, ids: m.table((ids % 2).unique()),
    "consecutive ids": lambda m, x, ids: m.table(ids.sort()[1].sort()[0]),
    "tokens": lambda m, x, ids: m.table(ids.repeat(6).view(-1, 3)).mean(1),
    "listed ids": lambda m, x, ids: m.table(torch.tensor((ids + 1).tolist()).to(ids) - 1),
    "stacked ids": lambda m, x, ids: m.table(torch.stack([*ids])),
    "indexed": lambda m, x, ids: m.table.weight[ids.repeat(20)[:20]],
    "indexed by a list": lambda m, x, ids: m.table.weight[[19, *ids.tolist()]],
    "indexed constants": lambda m, x, ids: m.right(m.table.weight)[ids],
    "written to a view": lambda m, x, _: m.right(written(x.new_zeros(9, D), x)),
    "written to a buffer": lambda m, x, _: m.right(written(m.fixed, x[:1])),
    "written by NumPy": lambda m, x, _: m.right(written_by_numpy(torch.zeros(9, D), x)),
    "a loop": lambda m, x, _: m.right(torch.stack([row + m.gain for row in x])),
    "solved": lambda m, x, _: solved(m, x.repeat(2, 1), 1),
    "in a field": lambda m, x, _: solved(m, m.fixed, x.mean(0)),
    "scaled": lambda m, x, _: x.repeat(2, 1) * m.gain,
}
REPEATED = {
    "rolled": lambda m, x, _: per_row(m.left(x) - m.left(x).roll(1, 0)),
    "two towers": lambda m, x, _: per_row(m.left(x) * m.right(x).flip(0)),
    "copies": lambda m, x, _: per_row(m.left(m.frozen(x)) * m.left(m.frozen(x)).roll(1, 0)),
    "ids": lambda m, x, ids: per_row(m.table(ids) * m.table(ids).roll(1, 0)),
    "recurrent": lambda m, x, _: per_row(m.rnn(x[None])[1] - m.rnn(x[None])[1].roll(1, 1), 1),
    "added scores": lambda m, x, ids: per_row(
        m.left(x)[:, None] + m.table(ids.sort()[1].sort()[0])
    ),
}


def assert_refused(model, forward):
    with bs.record(model) as tape:
        losses = forward()
    with pytest.raises(ValueError, match="samples are coupled"):
        tape.clipped_sum(losses, 1.0)


@pytest.mark.parametrize("count", [3, D])
@pytest.mark.parametrize("case", CONSTANTS)
def test_constants_may_be_shared(case, count, device):
    if (case, device.type) == ("sparse", "strict"):
        pytest.skip("The strict device has no sparse tensors.")
    model, *inputs = setting(scored(CONSTANTS[case]), count, device)
    check_clipping(model, lambda: model(*inputs))


@pytest.mark.parametrize("count", [3, D])
@pytest.mark.parametrize("case", DATA)
def test_data_may_not(case, count, device):
    model, *inputs = setting(scored(DATA[case]), count, device)
    assert_refused(model, lambda: model(*inputs))


@pytest.mark.parametrize("case", REPEATED)
def test_a_row_of_data_has_one_owner_in_all_calls(case, device):
    model, *inputs = setting(REPEATED[case], 5, device)
    assert_refused(model, lambda: model(*inputs))


def test_samples_may_have_equal_data(device):
    model, x, _ = setting(None, 2, device)
    rows = x[:1].repeat(4, 1)
    check_clipping(model, lambda: per_row(torch.cat([*map(model.left, rows.chunk(2))])))
    zeros = torch.zeros(3, 3, D).to(x)
    check_clipping(model, lambda: per_row(model.left(zeros) * model.right(zeros).transpose(0, 1)))


def test_a_batch_that_is_drawn_inside_the_block_is_data(device):
    model, x, ids = setting(scored(lambda m, x, ids: m.table(ids)), 3, device)
    assert_refused(model, lambda: model(x, torch.randint_like(ids, 20)))
    assert_refused(model, lambda: model(x, torch.randint(20, (6,), device=device)))


def test_a_shared_input_is_refused_until_it_is_a_buffer(device):
    model, x, _ = setting(None, 3, device)
    positions = torch.randn(6, D).to(x)

    def forward():
        return per_row(x[:, None] + model.left(positions))

    assert_refused(model, forward)
    model.register_buffer("positions", positions)
    check_clipping(model, forward)


def test_a_mask_from_outside_may_change_a_weight(device):
    model, x, _ = setting(None, D, device)
    mask = torch.rand(D, D, device=device) < 0.7
    check_clipping(model, lambda: per_row(x @ model.right(F.normalize(model.left.weight * mask))))


def test_times_from_a_grid_may_be_shared(device):
    model, x, _ = setting(None, 3, device)
    times = torch.rand(3).to(x)
    check_clipping(model, lambda: per_row(x + sum(model.left(t * steps(x)) for t in times)))


@pytest.mark.parametrize("interface", ["solve", "odeint"])
def test_the_field_of_a_solve_is_followed(interface, device):
    model, x, _ = setting(None, 3, device)
    norm, times = nn.BatchNorm1d(D, affine=False).to(x), time_grid(x)

    def losses(f):
        if interface == "solve":
            return per_row(bs.ode.solve(f, x, (0, 0.1)).ys[-1])
        return per_row(bs.ode.odeint(f, x, times, method="rk4")[-1])

    def field(t, u):
        shift = model.left(t[..., None] * steps(u))
        return (u @ model.right(F.normalize(model.fixed)) + shift).tanh()

    check_clipping(model, lambda: losses(field))
    assert_refused(model, lambda: losses(lambda t, u: model.left(u) + 0 * norm(x).detach()))


@pytest.mark.parametrize("is_coupled", [False, True])
def test_complex_values_between_real_parameters(is_coupled, device):
    def spectral(m, x, _):
        h = x.to(torch.cdouble) @ torch.complex(m.left.weight, m.right.weight)
        h = (h + is_coupled * h.mean(0)).conj() * (1j * m.gain).exp()
        return per_row(h.real)

    model, *inputs = setting(spectral, D, device)
    (assert_refused if is_coupled else check_clipping)(model, lambda: model(*inputs))


@pytest.mark.parametrize("is_coupled", [False, True])
@pytest.mark.parametrize("advance", [lambda m, h: m.gain * h, lambda m, h: m.left(h)])
def test_data_added_to_a_constant_state_is_no_noise_on_a_weight(advance, is_coupled, device):
    def step(m, x, _):
        h = (advance(m, torch.ones_like(x)) + x).tanh()
        return per_row(m.right(h - h.mean(0) if is_coupled else h))

    model, *inputs = setting(step, 3, device)
    (assert_refused if is_coupled else check_clipping)(model, lambda: model(*inputs))


@pytest.mark.parametrize("cancels", [True, False])
def test_a_global_maximum_couples_samples_unless_it_cancels(cancels, device):
    def attend(m, x, _):
        a = m.right(m.left(x))[..., 0]
        a = (a - a.max()).exp()
        return per_row((a / (a.sum(1, keepdim=True) if cancels else 1))[..., None] * x)

    for _ in range(10):
        model, x = Towers(attend).to(device), torch.randn(24, 24, D, device=device)
        if cancels:
            check_clipping(model, lambda: model(x, None), 1e-4)  # noqa: B023
        else:
            assert_refused(model, lambda: model(x, None))  # noqa: B023


def test_the_tape_keeps_no_tensor_alive():
    model = nn.Linear(2, 2)
    with bs.record(model) as tape:
        memory = weakref.ref((model.weight * 2).untyped_storage())
    assert tape is not None
    assert memory() is None
