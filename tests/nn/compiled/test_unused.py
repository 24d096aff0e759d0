"""What the loss does not reach gives a compiled cell no NaN, however steep it is."""

import pytest
import torch

import backsweep as bs

pytestmark = pytest.mark.on_default_device


def root(value):
    """Its slope is infinite at zero."""
    return value.square().sum(1, keepdim=True).sqrt()


@pytest.fixture
def x(device):
    return torch.randn(5, 3, 2, dtype=torch.float64, device=device)


@pytest.fixture
def linear(x):
    return torch.nn.Linear(2, 2).to(x)


def compare(cell, x, linear, loss, create_graph=False, **options):
    x = x.clone().requires_grad_()

    def gradients(compile):
        value = loss(*bs.nn.Recurrence(cell, compile=compile)(x, **options))
        inputs = [x, *linear.parameters()]
        return torch.autograd.grad(value, inputs, create_graph=create_graph, allow_unused=True)

    torch.testing.assert_close(gradients(True), gradients(False))  # Neither may be NaN.


@pytest.mark.parametrize("lengths", [None, [5, 2, 4]])
def test_state_that_no_later_step_reads(lengths, x, linear):
    def cell(x, h):
        return linear(x) + (0 if h is None else h), linear(x * linear.bias * root(x * linear.bias))

    x[-1] = 0
    compare(cell, x, linear, lambda out, _: out.sin().sum(), lengths=lengths)


@pytest.mark.parametrize("steps", [2, 3, 4, 5])
def test_parts_that_the_loss_reaches_at_every_other_step(steps, x, linear):
    def cell(x, state):
        a, b = (x, x) if state is None else state
        return linear(x * root(x)), (b * linear.bias + root(x * linear.bias), a.sin())

    x[(steps - 1) % 2 :: 2] = 0
    compare(cell, x[:steps], linear, lambda _, state: state[1].sum())


def test_infinite_value_that_is_not_used_stays_out_of_a_weights_gradient(x, linear):
    def cell(x, h):
        return linear(x) + (0 if h is None else h.tanh()), linear(1 / x)

    x[-1] = 0
    compare(cell, x, linear, lambda out, _: out.sin().sum())


@pytest.mark.parametrize("create_graph", [False, True])
def test_start_is_not_differentiated_at_steps_without_a_reset(create_graph, x, linear):
    def cell(x, h):
        h = linear(x) + linear(root(x * linear.bias + (0 if h is None else h)).expand_as(x))
        return h, h

    x[3] = 0
    reset = torch.zeros(5, 3, dtype=torch.bool, device=x.device)
    reset[2, 1] = True
    options = {"reset": reset, "lengths": [5, 4, 5]}
    compare(cell, x, linear, lambda out, _: out.sin().sum(), create_graph, **options)


def test_zero_cotangent_at_an_infinite_slope_is_still_nan(x, linear):
    def cell(x, h):
        return linear(x) + (0 if h is None else h.square()), (x * linear.bias).sqrt()

    x[2] = 0
    with torch.no_grad():
        linear.bias.abs_()
    x = x.abs().requires_grad_()
    found, expected = (
        torch.autograd.grad(bs.nn.Recurrence(cell, compile=c)(x)[0].sum(), x)[0]
        for c in (True, False)
    )
    assert expected[2].isnan().all()
    torch.testing.assert_close(found, expected, equal_nan=True)
