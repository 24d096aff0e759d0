"""Batched cotangents, higher orders, and the rest of the library, through a solve."""

import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import backsweep as bs
from backsweep import ode
from tests.ode.test_faults import approx

pytestmark = pytest.mark.filterwarnings("ignore:backsweep is running")


class Hybrid(nn.Module):
    def __init__(self, sensitivity, solver=ode.Tsit5()):  # noqa: B008
        super().__init__()
        self.encode, self.head = nn.Linear(3, 2), nn.Linear(2, 3)
        self.field = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))
        self.dose, self.level = nn.Parameter(torch.randn(2)), nn.Parameter(torch.tensor(0.5))
        self.options = {"sensitivity": sensitivity, "solver": solver, "rtol": 1e-9, "atol": 1e-10}

    def forward(self, x):
        callbacks = [
            ode.PresetTimeCallback([0.2], lambda t, u: u + self.dose),
            ode.ContinuousCallback(
                lambda t, u: t + u[:, 0].tanh() / 4 - self.level, lambda t, u: u / 2 + 3
            ),
        ]
        u0, options = self.encode(x), {"saveat": [0.1, 1], "callbacks": callbacks}
        sol = ode.solve(lambda t, u: self.field(u), u0, (0, 1), **options, **self.options)
        return self.head(sol.ys.sum(0)) + sol.events.times[1, :, None] * x


@pytest.fixture
def model(sensitivity, device):
    return Hybrid(sensitivity).to(device, torch.float64)


@pytest.fixture
def x(device):
    return torch.randn(3, 3, device=device, dtype=torch.float64)


def looped(model, losses_of):
    """Return each loss's gradients, from plain autograd and a pass for each."""
    options, model.options = model.options, model.options | {"sensitivity": ode.Backprop()}
    rows = [
        torch.autograd.grad(each, [*model.parameters()], retain_graph=True) for each in losses_of()
    ]
    model.options = options
    return [torch.stack(each) for each in zip(*rows, strict=True)]


def assert_close(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=1e-5, atol=1e-6)


def test_batched_cotangents_share_one_sweep(model, x):
    expected = looped(model, lambda: model(x).flatten())
    out, calls = model(x).flatten(), []
    parameters, basis = list(model.parameters()), torch.eye(9).to(x)
    model.field.register_forward_hook(lambda *_: calls.append(1))

    def pull(cotangent, **options):
        return torch.autograd.grad(out, parameters, cotangent, retain_graph=True, **options)

    pull(basis.sum(0))
    alone = len(calls)
    assert_close(torch.vmap(pull)(basis), expected)
    assert len(calls) <= 3 * alone
    assert_close(pull(basis, is_grads_batched=True), expected)
    nested = torch.vmap(torch.vmap(pull))(basis[:6].view(2, 3, 9))
    assert_close((each.flatten(0, 1) for each in nested), (each[:6] for each in expected))


@pytest.mark.slow
@pytest.mark.unsampled
def test_batched_cotangents_with_the_stiff_solver(tensor):
    matrix = tensor([[-1.0, 2.0], [0.0, -300.0]], False)
    for sensitivity in ode.DiscreteAdjoint(), ode.InterpolatingAdjoint():
        options = {"solver": ode.Kvaerno5(), "sensitivity": sensitivity}

        def end(u0, options=options):
            return ode.solve(lambda t, u: u @ matrix.T, u0[None], (0, 1), **options).u_final[0]

        found = torch.autograd.functional.jacobian(end, tensor([1.0, 1.0]), vectorize=True)
        torch.testing.assert_close(found, matrix.matrix_exp(), rtol=1e-4, atol=1e-7)


def test_jacobian_descent(model, x):
    rows = torch.cat([each.reshape(3, -1) for each in looped(model, lambda: model(x).sum(0))], 1)
    weights = bs.descent.backward(model(x).sum(0), model.parameters(), bs.descent.UPGrad())
    assert_close([weights], [bs.descent.UPGrad()(rows @ rows.T)])
    assert_close([torch.cat([p.grad.flatten() for p in model.parameters()])], [weights @ rows])


@pytest.mark.filterwarnings("ignore:backsweep is taking the per-sample")
def test_per_sample_gradients_and_ewc(model, x):
    labels = torch.arange(3, device=x.device)

    def losses():
        return nn.functional.cross_entropy(model(x), labels, reduction="none")

    expected = looped(model, losses)
    with bs.record(model) as tape:
        recorded = losses()
    assert_close(tape.gradients(recorded).values(), expected)

    ewc = bs.continual.EWC(model, strength=2, kind="empirical")
    ewc.consolidate([(x, labels)])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1
    assert ewc.penalty().item() == approx(sum(g.square().sum().item() for g in expected) / 3, 1e-5)


def test_per_sample_gradients_of_a_network_take_one_sweep(x):
    """Any slower path would warn, and so fail."""
    field = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).to(x)

    def losses(x):
        halve = ode.PresetTimeCallback([0.5], lambda t, u: u / 2)
        return ode.solve(lambda t, u: field(u), x, (0, 1), callbacks=halve).u_final.square().sum(1)

    with bs.record(field) as tape:
        recorded = losses(x)
    rows = [torch.autograd.grad(losses(row[None]), list(field.parameters())) for row in x]
    assert_close(tape.gradients(recorded).values(), map(torch.stack, zip(*rows, strict=True)))


@pytest.mark.parametrize("sensitivity", [ode.InterpolatingAdjoint(), ode.BacksolveAdjoint()])
@pytest.mark.parametrize("rtol", [1e-3, 1e-5, 1e-8])
def test_close_saves_keep_the_tolerance(rtol, sensitivity, tensor):
    """Between close saves, the backward pass changes its method."""
    rate, times = tensor([0.5, 1.5]), torch.linspace(0, 3, 120).to(tensor(0.0))
    options = {"saveat": times, "sensitivity": sensitivity, "rtol": rtol, "atol": rtol / 100}
    sol = ode.solve(lambda t, y: rate * y * (2 * t).cos(), 1 + 0 * rate, (0, 3), **options)
    exact = (rate * (2 * times[:, None]).sin() / 2).exp()
    found, expected = (torch.autograd.grad(ys.square().sum(), rate)[0] for ys in (sol.ys, exact))
    torch.testing.assert_close(found, expected, rtol=20 * rtol, atol=0)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_scale_of_the_loss_does_not_matter(scale, model, x):
    expected = looped(model, lambda: [model(x).sum()])
    found = torch.autograd.grad(scale * model(x).sum(), list(model.parameters()))
    assert_close((each / scale for each in found), (each[0] for each in expected))


def test_infinite_cotangent_passes_through(model, x):
    (math.inf * model(x).sum()).backward()
    assert not model.dose.grad.isfinite().any()


@pytest.mark.parametrize("sensitivity", [ode.InterpolatingAdjoint(), ode.BacksolveAdjoint()])
def test_continuous_adjoints_see_what_the_solution_does_not(sensitivity, tensor):
    """The solution is zero, and its steps are far too long for either derivative."""
    y0, amplitude = tensor([0.0]), tensor(0.0)
    options = {"sensitivity": sensitivity, "rtol": 1e-7}
    ode.solve(lambda t, y: -y, y0, (0, 9), **options).u_final.backward()
    wave = ode.solve(lambda t, y: amplitude * (9 * t).cos(), 0 * y0, (0, 9), **options).u_final
    wave.backward()
    assert [y0.grad.item(), amplitude.grad.item()] == approx([math.exp(-9), math.sin(81) / 9], 1e-5)


def hybrid_outputs(p, solver, sensitivity=ode.Backprop()):  # noqa: B008
    """Decay at p[0] from 1, a reset to 1 + t at the level p[1], and a dose at p[2], saved there."""
    callbacks = [
        ode.ContinuousCallback(lambda t, y: y - p[1], lambda t, y: 1 + t),
        ode.PresetTimeCallback(p[2:], lambda t, y: y + t),
    ]
    options = {"solver": solver, "sensitivity": sensitivity, "rtol": 1e-10, "atol": 1e-10}
    options |= {"callbacks": callbacks, "saveat": [1], "save_side": "right"}
    sol = ode.solve(lambda t, y: -p[0] * y, p.new_ones(1), (0, 1), **options)
    return torch.cat([sol.events.times[0], sol.ys[0]])


def hybrid_exact(p):
    root = -p[1].log() / p[0]
    return torch.stack(
        [root, (1 + root) * (p[0] * (root - 1)).exp() + p[2] * (p[0] * (p[2] - 1)).exp()]
    )


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "solver", [ode.Tsit5(), pytest.param(ode.Kvaerno5(), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("modes", ["f", "rr", "fr", "rf", "ff"])
def test_second_order_and_forward_mode_through_events(modes, solver, tensor):
    """The dose is at the very end, so that the save follows it by a step of length zero."""
    found, expected = lambda p: hybrid_outputs(p, solver), hybrid_exact
    for mode in modes:
        transform = torch.func.jacfwd if mode == "f" else torch.func.jacrev
        found, expected = transform(found), transform(expected)
    p = tensor([0.3, 0.8, 1.0], False)
    torch.testing.assert_close(found(p), expected(p), rtol=1e-4, atol=1e-5)


def test_third_order_is_right_and_the_fourth_raises(tensor):
    p = tensor([0.3, 0.8, 0.9])
    pair = hybrid_outputs(p, ode.RK4(0.02)).sum(), hybrid_exact(p).sum()
    for _ in range(3):
        pair = [torch.autograd.grad(each, p, create_graph=True)[0].sum() for each in pair]
        assert pair[0].item() == approx(pair[1].item(), 1e-2)
    with pytest.raises(RuntimeError, match="above order 3"):
        pair[0].backward()


def test_other_sensitivities_are_right_or_name_backprop(sensitivity, tensor):
    p, direction = tensor([0.3, 0.8, 0.9]), tensor([1.0, -1.0, 0.5], False)

    def dual(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(p, direction))).tangent

    def twice(function):
        [first] = torch.autograd.grad(function(p).sum(), p, create_graph=True)
        return torch.autograd.grad(first @ direction, p)[0]

    for mode in dual, twice, lambda function: torch.func.jacrev(function)(p):
        try:
            found = mode(lambda p: hybrid_outputs(p, ode.Tsit5(), sensitivity))
        except RuntimeError as error:
            assert "sensitivity=bs.ode.Backprop()" in str(error)  # noqa: PT017
            assert not isinstance(sensitivity, ode.Backprop)
        else:
            torch.testing.assert_close(found, mode(hybrid_exact), rtol=1e-4, atol=1e-5)


def test_vmap_over_solves_with_their_own_events(tensor):
    p = tensor([[0.3, 0.8, 0.9], [0.5, 0.7, 0.95]], False)
    found = torch.vmap(torch.func.jacrev(lambda p: hybrid_outputs(p, ode.Tsit5())))(p)
    assert_close([found], [torch.vmap(torch.func.jacrev(hybrid_exact))(p)])


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own, at a graph break
def test_inside_a_compiled_model(x, device):
    model = Hybrid(ode.DiscreteAdjoint()).to(device, torch.float64)
    out = torch.compile(model, backend="aot_eager")(x)
    found = torch.autograd.grad(out.sum(), list(model.parameters()))
    assert_close(found, (each[0] for each in looped(model, lambda: [model(x).sum()])))


@pytest.mark.parametrize("checkpoints", [1, 2, 3, 7, 1000])
def test_checkpoints_change_no_bit(checkpoints, x, device):
    model, gradients = Hybrid(None).to(device, torch.float64), []
    for each in None, checkpoints:
        model.options["sensitivity"] = ode.DiscreteAdjoint(each)
        gradients.append(torch.autograd.grad(model(x).sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
