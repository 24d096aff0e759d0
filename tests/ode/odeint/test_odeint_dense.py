"""`odeint_dense`, against closed forms."""

import math

import pytest
import torch

from backsweep import ode
from tests.ode.test_faults import approx, decay, grad


def assert_same(found, exact, inputs, tolerance):
    results = [[x, *torch.autograd.grad(x.abs().square().sum(), inputs)] for x in (found, exact)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "dopri8", "rtol": 1e-9},
        {"method": "rodas5p"},
        {"method": "rk4", "options": {"step_size": 0.02, "interp": "cubic"}},
    ],
)
@pytest.mark.parametrize("span", [(0.0, 1.5), (1.5, 0.0)])
def test_values_and_gradients(options, span, tensor):
    k, y0, t0 = tensor([0.5, -0.3]), tensor([1.0, 2.0]), tensor(span[0])
    solution = ode.odeint_dense(lambda t, y: k * y * t.cos(), y0, t0, span[1], **options)
    t = tensor([[1.5, 0.3], [0.0, 0.77]])
    exact = y0 * (k * (t.sin() - t0.sin())[..., None]).exp()
    assert_same(solution(t), exact, [k, y0, t0, t], 2e-5)


def test_it_is_what_odeint_saves_and_torchdiffeq_gives(tensor):
    y0, t = tensor([1.0, 2.0]), tensor([0.0, 0.4, 1.3, 2.0], False)
    solution = ode.odeint_dense(decay, y0, t[0], t[-1])
    torch.testing.assert_close(solution(t), ode.odeint(decay, y0, t), rtol=1e-14, atol=0)
    theirs = pytest.importorskip("torchdiffeq").odeint_dense(decay, y0.cpu(), *t[[0, -1]].cpu())
    torch.testing.assert_close(solution(t[1]).cpu(), theirs(t[1].cpu()), rtol=1e-6, atol=0)


def test_a_tuple_with_a_complex_tensor(tensor):
    w, y0 = tensor(2.0), (tensor([1.0, 2.0]) + 0j, tensor(0.0))
    solution = ode.odeint_dense(lambda t, y: (1j * w * y[0], y[0][0].real), y0, 0, 1)
    z, x = solution(0.6)
    exact = y0[0].detach() * (0.6j * w).exp() + (0.6 * w).sin() / w
    assert_same(z + x, exact, [w], 1e-5)
    assert [list(each.shape) for each in solution([])] == [[0, 2], [0]]


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_a_jump_whose_time_moves(needs_gradient, tensor):
    level, t = tensor(0.5, needs_gradient), tensor([0.3, 0.69, 0.7, 2.0], False)
    field = lambda t, y: torch.where(y > level, -y, -3 * y)  # noqa: E731
    found = ode.odeint_dense(field, tensor(1.0, False), 0, 2)(t)
    exact = torch.minimum((-t).exp(), (-3 * t).exp() / level**2)
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=0)
    if needs_gradient:
        assert_same(found, exact, [level], 1e-5)


def test_transforms_and_second_derivatives(tensor):
    def state(k, t):
        return ode.odeint_dense(lambda t, y: -k * y, torch.ones_like(k), 0, 1, rtol=1e-6)(t)

    k, t = tensor(2.0, False), tensor([0.25, 0.5], False)
    by_k = torch.func.jacfwd(state)(k, t)
    by_t = torch.vmap(torch.func.grad(state, 1), (None, 0))(k, t)
    torch.testing.assert_close(
        [by_k, by_t], [-x * (-k * t).exp() for x in (t, k)], rtol=1e-4, atol=0
    )

    k, t = tensor(2.0), tensor(0.5)
    [of_k, of_t] = torch.autograd.grad(state(k, t), [k, t], create_graph=True)
    assert grad(of_k, k) == approx([0.25 / math.e], 1e-4)
    with pytest.raises(RuntimeError, match="Differentiate func"):
        grad(of_t, t)


def test_the_span_is_all_that_it_covers(tensor, device):
    solution = ode.odeint_dense(decay, tensor(1.0), 0.3, -0.1)
    ends = solution(torch.tensor([0.3, -0.1], device=device))  # Both round to just outside.
    assert ends.tolist() == approx([1, math.exp(0.4)], 1e-6)
    for t in 0.3001, [0, -0.2], math.nan, math.inf:
        with pytest.raises(ValueError, match=r"span that was solved, from 0\.3 to -0\.1"):
            solution(t)
    assert ode.odeint_dense(decay, tensor(3.0), 1, 1)(1).item() == 3
    with pytest.raises(ValueError, match="must be finite"):
        ode.odeint_dense(decay, tensor(1.0), 0, math.inf)
    with pytest.raises(ValueError, match="t1 must be one real number"):
        ode.odeint_dense(decay, tensor(1.0), 0, [1, 2])


def test_mapped_samples_that_end_after_different_numbers_of_steps(tensor):
    def end(k):
        options = {"method": "rodas5p", "rtol": 1e-5}
        return ode.odeint_dense(lambda t, y: -k * y, torch.ones_like(k), 0, 1, **options)(1)

    k = tensor([0.1, 3.0], False)
    found = torch.vmap(torch.func.grad_and_value(end))(k)
    torch.testing.assert_close(found, (-(-k).exp(), (-k).exp()), rtol=1e-4, atol=0)


def test_straight_lines_refuse_a_second_derivative_in_the_start(tensor):
    t0, fixed = tensor(0.0), {"method": "rk4", "options": {"step_size": 0.25}}
    state = ode.odeint_dense(decay, tensor(1.0), t0, 1, **fixed)(0.6)
    [slope] = torch.autograd.grad(state, t0, create_graph=True)
    with pytest.raises(RuntimeError, match="above order 1"):
        grad(slope, t0)
