"""The inner products of one batch's gradients with another's."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from backsweep.per_sample import _losses
from backsweep.per_sample.jacobian import _blocks, _jacobian
from backsweep.per_sample.jacobian._factored import FactoredBlock, OuterBlock
from tests.models.complex import LRU
from tests.models.fast import FAST
from tests.models.own_cells import CELLS
from tests.models.parts import as_matrix, build, jacobian_by_loop, parts, per_row
from tests.models.slow import SLOW
from tests.oracle import loop
from tests.per_sample.test_complex import ONE_SWEEP, setting
from tests.strict_device import counted

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
may_be_slow = pytest.mark.filterwarnings("ignore:backsweep is")


@pytest.fixture
def unpacked(monkeypatch):
    """A GPU would write out gradients as small as these."""
    monkeypatch.setattr(_jacobian, "tile_size", lambda device: 0)


@pytest.fixture(params=["whole", "in pieces"])
def tiles(request, monkeypatch):
    if request.param == "in pieces":
        for module in _blocks, _jacobian:
            monkeypatch.setattr(module, "tile_size", lambda device: 10)
        monkeypatch.setattr(_blocks, "_FEWEST_ROWS", 2)
        monkeypatch.setattr(_jacobian, "MAX_DENSE_BYTES", 600)


def recorded(model, forward, *inputs):
    with bs.record(model) as tape:
        return tape, forward(*inputs)


def rows_of(model, losses):
    return as_matrix(jacobian_by_loop(losses, [p for p in model.parameters() if p.requires_grad]))


def assert_products(actual, rows, columns, tolerance=1e-10):
    """Each entry is held to the norms of its own two gradients, however small they are."""
    assert actual.shape == (len(rows), len(columns))
    bounds = tolerance * rows.norm(dim=1)[:, None] * columns.norm(dim=1)
    errors = (actual.double() - rows @ columns.T).abs()
    assert (errors <= bounds).all(), (errors / bounds).nan_to_num().max()


def check(model, first, second, tolerance=1e-10, oracles=None):
    """Compare both orders with a loop over the losses of `oracles`, or over the recorded ones."""
    (tape, losses), (other, others) = recorded(model, first), recorded(model, second)
    rows, columns = (rows_of(model, each) for each in oracles or (losses, others))
    assert_products(tape.gramian(losses, others, other_tape=other), rows, columns, tolerance)
    assert_products(other.gramian(others, losses, other_tape=tape), columns, rows, tolerance)
    assert all(parameter.grad is None for parameter in model.parameters())


def draw(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).to(device)


@pytest.mark.parametrize(("count", "other_count"), [(5, 3), (4, 1), (1, 1)])
def test_a_tagger_against_a_plain_loop(count, other_count, device):
    model = parts(
        table=nn.Embedding(30, 3), rnn=bs.nn.LSTM(3, 4, bidirectional=True), head=nn.Linear(8, 2)
    ).to(device, torch.float64)
    batches = [
        (torch.randint(30, (steps, n)).to(device), torch.randint(1, steps + 1, (n,)))
        for steps, n in [(6, count), (2, other_count)]
    ]

    def losses(words, lengths):
        return per_row(model.head(model.rnn(model.table(words), lengths=lengths)[0].sum(0)))

    def alone(words, lengths):
        samples = (model.table.weight[words[:n, i, None]] for i, n in enumerate(lengths.tolist()))
        return [per_row(model.head(loop(model.rnn, x)[0].sum(0)))[0] for x in samples]

    first, second = (lambda batch=batch: losses(*batch) for batch in batches)
    check(model, first, second, oracles=[alone(*batch) for batch in batches])


@may_be_slow
@pytest.mark.quick_cases(8)
@pytest.mark.parametrize("case", [*FAST, *SLOW])
def test_every_way_of_writing_a_model(case, tiles, device):
    model, forward = build(FAST.get(case) or SLOW[case][0], device)

    def second():
        return torch.stack([*forward()]).sin().flip(0)[:3]

    check(model, forward, second)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("case", ["perceptron", "packed", "embedding_options", "convolutions"])
def test_losses_of_one_forward_pass_need_no_second_tape(case, count, tiles, device):
    model, forward = build(FAST[case], device)
    tape, losses = recorded(model, forward)
    rows = rows_of(model, losses)
    assert_products(tape.gramian(losses[1:], losses[:count]), rows[1:], rows[:count])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("case", ["tied", "one part", "product", "table", "scalar"])
def test_parts_of_complex_parameters(case, count, unpacked, device):
    (model, x), other = setting(device), draw(device, count, 2, 3)
    for second in case, "parts":
        check(
            model,
            lambda: per_row(ONE_SWEEP[case](model, x)),
            lambda second=second: per_row(ONE_SWEEP[second](model, other)),
        )


@may_be_slow
def test_complex_operations(device):
    model, x, other = LRU(device), draw(device, 4, 3, 3), draw(device, 2, 5, 3)
    check(model, lambda: per_row(model(x)), lambda: per_row(model(other)))


USES = {
    "product": lambda m, x: F.linear(x, m.W.real),
    "imaginary part": lambda m, x: F.linear(x, m.W.imag),
    "lookup": lambda m, x: F.embedding(x.argmax(-1), m.W.real),
    "other rows": lambda m, x: F.embedding(x.argmax(-1) // 2 + 4, m.W.real),
    "tied": lambda m, x: F.linear(F.embedding(x.argmax(-1), m.W.real), m.W.real),
    "computed": lambda m, x: F.linear(x, m.W.abs()),
    "coupled": lambda m, x: F.linear(x, m.W.real).cumsum(0),
    "unused": lambda m, x: x * m.gain,
}


@may_be_slow
@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("first", USES)
def test_a_parameter_that_the_tapes_use_in_different_ways(first, tiles, device):
    model = parts(W=draw(device, 9, 9, dtype=torch.cdouble), gain=draw(device, 9))
    x, other = draw(device, 4, 1, 9), draw(device, 3, 2, 9)
    for second in USES.values():
        check(
            model,
            lambda: per_row(USES[first](model, x)),
            lambda second=second: per_row(second(model, other)),
        )


@pytest.mark.on_default_device
@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["blocks", "indexed"])
def test_a_traced_cell(name, device):
    layer = bs.nn.Recurrence(CELLS[name]().double(), compile=True)
    eager = bs.nn.Recurrence(layer.cell, compile=False)
    batches = draw(device, 5, 3, 2), draw(device, 2, 4, 2)
    first, second = (lambda x=x: per_row(layer(x)[0], 1) for x in batches)
    check(layer, first, second, oracles=[per_row(eager(x)[0], 1) for x in batches])


def test_a_solve(device):
    field = nn.Linear(3, 3, bias=False).to(device, torch.float64)
    batches = (draw(device, 4, 3), 1.0), (draw(device, 2, 3), 0.5)

    def solved(x, end):
        options = {"rtol": 1e-10, "atol": 1e-10}
        return per_row(bs.ode.solve(lambda t, u: field(u), x, (0, end), **options).u_final)

    first, second = (lambda batch=batch: solved(*batch) for batch in batches)
    exact = [per_row(x @ (end * field.weight.T).matrix_exp()) for x, end in batches]
    check(field, first, second, 1e-7, exact)


@pytest.mark.parametrize("count", [1, 3])
def test_wide_layers_are_never_written_out(count, unpacked, device, monkeypatch):
    model = nn.Sequential(nn.Embedding(500, 40), nn.Linear(40, 40)).to(device, torch.float64)
    words, others = torch.randint(9, (4, 3)).to(device), torch.randint(9, (count, 2)).to(device)

    def tile(block, *args):
        assert not isinstance(block, OuterBlock)
        assert block.rows <= 9  # the words that both batches have
        return _blocks.JacobianBlock.tile(block, *args)

    monkeypatch.setattr(FactoredBlock, "tile", tile)
    check(model, lambda: per_row(model(words)), lambda: per_row(model(others)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", ["perceptron", "packed", "language_model_with_tied_weights"])
def test_sixteen_bits(case, dtype, tiles, device):
    model, forward = build(FAST[case], device, dtype)
    check(model, lambda: forward() * 300, lambda: forward()[1:] * 300, 4 * torch.finfo(dtype).eps)
    tape, losses = recorded(model, forward)
    assert tape.gramian(losses, losses).dtype == torch.float32


def linear_case(device, *factors):
    """Return the cross Gramian of a float32 layer, given inputs and cotangents, and its rows."""
    model = nn.Linear(24, 24, bias=False, device=device)
    (tape, losses), (other, others) = (
        recorded(model, lambda x, a: (model(x) * a).sum((1, 2)), *pair) for pair in factors
    )
    rows = ((a.double().mT @ x.double()).flatten(1) for x, a in factors)
    return tape.gramian(losses, others, other_tape=other), *rows


@pytest.mark.parametrize("size", [1, 1e-24])
@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_tokens_that_cancel(order, both, size, unpacked, device):
    """Pairs of tokens would lose twice the digits that the gradients do."""
    gap, factors = 1e-3, []
    for count, cancels, scale in (8, True, size), (6, both, 1e4):
        x, a, step = torch.randn(3, count, 1, 24, device=device)
        x = torch.cat([x, x + step * (gap if cancels else 1)], 1)
        factors.append((x * scale, torch.cat([a, -a], 1)))
    actual, rows, columns = linear_case(device, *factors[::order])
    assert_products(actual, rows, columns, torch.finfo().eps / gap)


@pytest.mark.parametrize(("count", "tokens"), [(5, 1), (5, 2), (1, 2)])
@pytest.mark.parametrize(
    ("size", "slope"), [(1e18, 1e-24), (1e25, 1e-25), (1e-24, 1e18), (1e-22, 1e5), (1e5, 1e-22)]
)
def test_factors_whose_products_leave_the_range(size, slope, count, tokens, unpacked, device):
    factors = [torch.randn(2, n, tokens, 24, device=device) for n in (6, count)]
    for x, a in factors:
        x[0] *= size
        a[0] *= slope
    assert_products(*linear_case(device, *factors), 1e-6)


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device, torch.float64)


@pytest.fixture
def batch(model, device):
    """Return a function that records a new batch."""
    return lambda count=3, m=model: recorded(m, lambda: m(draw(device, count, 3)).sum(1))


def test_one_test_batch_serves_many_training_batches(model, batch):
    other, others = batch()
    for count in 5, 1, 2:
        tape, losses = batch(count)
        found = tape.gramian(losses, others, other_tape=other)
        assert_products(found, rows_of(model, losses), rows_of(model, others))
        assert found.is_contiguous()
        assert not found.requires_grad
        losses.sum().backward()


def test_another_module_with_the_same_parameters(model, batch, device):
    tape, losses = batch()
    other, others = recorded(model[::-1], lambda: per_row(model(draw(device, 2, 3))))
    found = tape.gramian(losses, others, other_tape=other)
    assert_products(found, rows_of(model, losses), rows_of(model, others))


def test_a_table_that_renormalises_itself_has_not_changed(device):
    model = nn.Embedding(9, 3, max_norm=1.0).to(device, torch.float64)
    words = torch.randint(9, (4, 3)).to(device)
    check(model, lambda: per_row(model(words)), lambda: per_row(model(words[1:].flip(1))))


def test_an_empty_batch(batch):
    (tape, losses), (other, others) = batch(), batch(0)
    assert tape.gramian(losses, others, other_tape=other).shape == (3, 0)
    assert other.gramian(others, losses, other_tape=tape).shape == (0, 3)


def test_bad_arguments(model, batch):
    (tape, losses), (other, others) = batch(), batch()
    with pytest.raises(ValueError, match=r"In other_losses: .*outside the rec.*other_tape=other"):
        tape.gramian(losses, others)
    with pytest.raises(ValueError, match=r"^The losses come from outside the recording"):
        tape.gramian(others, losses, other_tape=other)
    with pytest.raises(ValueError, match=r"In other_losses: .*outside the recording"):
        tape.gramian(losses, losses, other_tape=other)
    with pytest.raises(ValueError, match=r"In other_losses: .*not finite"):
        tape.gramian(losses, others / 0, other_tape=other)
    with pytest.raises(TypeError, match=r"In other_losses: .*is a Tape.*other_tape=other"):
        tape.gramian(losses, other)
    with pytest.raises(TypeError, match="without other_losses"):
        tape.gramian(losses, other_tape=other)
    with pytest.raises(TypeError, match="other_tape is a Sequential"):
        tape.gramian(losses, others, other_tape=model)
    for stranger in copy.deepcopy(model), model[0]:
        foreign, theirs = batch(m=stranger)
        with pytest.raises(ValueError, match=r"another model.*same model"):
            tape.gramian(losses, theirs, other_tape=foreign)
    found = tape.gramian(losses, others, other_tape=other)
    assert_products(found, rows_of(model, losses), rows_of(model, others))
    others.sum().backward()
    with pytest.raises(RuntimeError, match=r"In other_losses: .*freed.*retain_graph=True"):
        tape.gramian(losses, others, other_tape=other)


def test_too_many_entries(batch, monkeypatch):
    monkeypatch.setattr(_losses, "MAX_GRAMIAN", 4)
    tape, losses = batch(8)
    assert tape.gramian(losses, losses[:2]).shape == (8, 2)
    with pytest.raises(ValueError, match=r"at most 16 entries.*smaller batches"):
        tape.gramian(losses, losses[:3])


def step(model):
    model[0].bias.grad = torch.ones_like(model[0].bias)
    torch.optim.SGD(model.parameters(), 0.1).step()


def fused_step(model):
    model[0].bias.grad = torch.ones_like(model[0].bias)
    torch.optim.Adam([model[0].bias], fused=True).step()


def assign(model):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach() + 1, model.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (step, "0.bias was changed in place"),
        (lambda model: model.load_state_dict(model.state_dict()), "0.weight was changed in place"),
        (lambda model: model[0].bias.data.add_(1e-3), "0.bias was changed in place"),
        pytest.param(fused_step, "0.bias was changed in place", marks=pytest.mark.cpu_only),
        (assign, "0.weight was replaced"),
        (lambda model: model.requires_grad_(), "2.bias was unfrozen"),
        (lambda model: model.append(nn.PReLU().to(model[0].bias)), "3.weight was added"),
    ],
)
@may_be_slow
def test_parameters_that_change_in_between(change, message, model, batch, device):
    """A checkpoint saves no weight, so autograd itself would recompute with the new ones."""
    model[2].bias.requires_grad_(False)
    x = draw(device, 2, 3)
    other, others = recorded(model, lambda: per_row(checkpoint(model, x, use_reentrant=False)))
    change(model)
    tape, losses = batch()
    with pytest.raises(ValueError, match=f"{message}.* after other_tape began.*Record both again"):
        tape.gramian(losses, others, other_tape=other)
    with pytest.raises(ValueError, match=f"{message}.* after this tape began"):
        other.gramian(others, losses, other_tape=tape)


@pytest.mark.strict_only
@pytest.mark.parametrize("depth", [2, 12])
def test_waits_do_not_grow_with_depth(depth, tiles, device):
    layers = (nn.Linear(8, 8) for _ in range(depth))
    model = nn.Sequential(nn.Embedding(20, 8), *layers).to(device)
    (tape, losses), (other, others) = (
        recorded(model, lambda words: per_row(model(words)), torch.randint(20, (n, 2)).to(device))
        for n in (6, 4)
    )
    with counted() as counts:
        tape.gramian(losses, others, other_tape=other)
    assert counts.waits.total() <= 5, counts.waits
