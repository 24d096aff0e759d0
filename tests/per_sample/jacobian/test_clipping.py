"""The options of `clipped_sum`, its edge cases, and hooks on the way to a weight."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from tests.models.parts import jacobian_by_loop, parts, per_row
from tests.oracle import assert_matches
from tests.per_sample.quantities import check_tape

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.fixture
def model(device):
    model = parts(
        first=nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
        rnn=bs.nn.GRU(3, 4),
        idle=nn.Linear(1, 1),
    )
    model.first.bias.requires_grad_(False)
    return model.to(device, torch.float64)


def record(model, count):
    x = torch.randn(2, count, 3).to(model.idle.weight)
    with bs.record(model) as tape:
        return tape, model.rnn(model.first(x))[0].square().sum((0, 2))


@pytest.mark.parametrize("form", [dict, list, torch.tensor])
def test_a_bound_for_each_parameter(form, model):
    tape, losses = record(model, 7)
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = dict(zip(named, jacobian_by_loop(losses, named.values()), strict=True))
    norms = {name: each.flatten(1).norm(dim=1) for name, each in rows.items()}
    bounds = {name: each.float().median().item() or 1.0 for name, each in norms.items()}
    given = (
        {"first.bias": 1.0, **dict(reversed(bounds.items()))}
        if form is dict
        else form([*bounds.values()])
    )
    sums, used = tape.clipped_sum(losses, given, return_norms=True)
    assert list(sums) == list(used) == list(named)
    for name in named:
        scales = (bounds[name] / norms[name]).clamp(max=1)
        assert_matches(sums[name], torch.tensordot(scales, rows[name], 1))
        assert_matches(used[name], norms[name])


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"rnn.weight": 1.0}, "'rnn.weight', which names no parameter"),
        ({"idle.bias": 1.0}, "no bound for 'first."),
        ([1.0], "1 bounds, but 8 parameters"),
        ([1.0] * 7 + [0], r"max_norm\[7\] must be a number above zero"),
        ("1", "must be a number"),
    ],
)
def test_bad_bounds(bounds, message, model):
    tape, losses = record(model, 2)
    with pytest.raises(ValueError, match=message):
        tape.clipped_sum(losses, bounds)


@pytest.mark.parametrize("as_list", [False, True])
def test_an_empty_batch(as_list, model):
    tape, losses = record(model, 0)
    losses = [] if as_list else losses
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    sums, norms = tape.clipped_sum(losses, 1.0, return_norms=True)
    torch.testing.assert_close(sums, {name: torch.zeros_like(p) for name, p in named.items()})
    assert norms.shape == tape.norms(losses).shape == (0,)
    assert tape.clipped_sum(losses, [1.0] * 8, return_norms=True)[1]["idle.bias"].shape == (0,)
    assert tape.gramian(losses).shape == (0, 0)
    assert tape.gradients(losses)["rnn.weight_hh_l0"].shape == (0, 12, 4)
    with pytest.raises(ValueError, match="empty"):
        tape.second_moment(losses)


@pytest.mark.filterwarnings("ignore:backsweep is")
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("fault", ["root", "input", "masked input", "weight", "hook"])
def test_a_gradient_that_is_not_finite_is_refused(fault, count, device):
    model, x = nn.Linear(3, 2).to(device), torch.randn(count, 5, 3, device=device)
    x[0, 1:, 0] = {"input": torch.inf, "masked input": torch.nan}.get(fault, 0)
    if fault == "hook":
        model.bias.register_hook(lambda gradient: gradient / 0)
    with bs.record(model) as tape:
        weight = model.weight
        if fault == "weight":
            weight = weight + (weight - weight.detach()).sqrt()
        y = F.linear(x, weight, model.bias)
        y = (y - y.detach()).sqrt() if fault == "root" else y
        losses = per_row(y[:, 0] if fault == "masked input" else y.tanh())
    with pytest.raises(ValueError, match="not finite, so it cannot be clipped"):
        tape.clipped_sum(losses, 1.0)


def test_a_sum_that_overflows_float16_is_refused(device):
    model = nn.Linear(1, 1, device=device, dtype=torch.float16)
    with bs.record(model) as tape:
        losses = 1e4 * model(torch.ones(8, 1).to(model.weight))[:, 0]
    assert tape.clipped_sum(losses, [1.0, 2.0])["bias"].item() == 16
    with pytest.raises(ValueError, match="overflow in float16"):
        tape.clipped_sum(losses, 1e5)


HOOKS = {
    "zero": lambda t: t.register_hook(lambda g: g * 0),
    "clamp": lambda t: t.register_hook(lambda g: g.clamp(-0.1, 0.1)),
    "if large": lambda t: t.register_hook(lambda g: g / 2 if g.norm() > 0.1 else None),
    "before the node": lambda t: t.grad_fn.register_prehook(lambda g: (2 * g[0],)),
    "after the node": lambda t: t.grad_fn.register_hook(lambda g, _: (g[0].tril(),)),
}


@pytest.mark.filterwarnings("ignore:backsweep is")
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("place", ["transpose", "cast", "slice", "before the block"])
def test_hooks_on_the_way_to_a_weight_see_each_sample(place, hook, device):
    model = nn.Linear(5, 3, device=device)
    x = torch.randn(6, 5, dtype=torch.float64, device=device)
    early = model.weight.double()
    HOOKS[hook](early)

    def forward():
        if place == "before the block":
            return per_row(F.linear(x, early) + model.bias)
        cast = model.weight.double()
        rows = cast[:] if place == "slice" else cast
        weight = rows.t()
        HOOKS[hook]({"transpose": weight, "cast": cast, "slice": rows}[place])
        return per_row(x @ weight + model.bias)

    check_tape(model, forward, 1e-6)


def test_a_hook_that_is_added_between_two_calls(device):
    model = nn.Linear(5, 3, bias=False, device=device)
    with bs.record(model) as tape:
        weight = model.weight.t()
        losses = per_row(torch.randn(6, 5, device=device) @ weight)
    before = tape.norms(losses)
    weight.register_hook(lambda gradient: 3 * gradient)
    assert_matches(tape.norms(losses), 3 * before, 1e-6)


@pytest.mark.filterwarnings("ignore:backsweep is")
def test_a_hook_on_the_output_of_a_layer_without_a_rule_runs_once(device):
    model = nn.Bilinear(3, 3, 2, bias=False).to(device, torch.float64)

    def forward():
        x = torch.randn(4, 3, dtype=torch.float64, device=device)
        y = model(x, x)
        y.register_hook(lambda gradient: 2 * gradient)
        return per_row(y)

    check_tape(model, forward)
