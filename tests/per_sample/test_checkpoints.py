"""A checkpoint recomputes the graph that was recorded: after the block, and in any thread."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from backsweep._torch import running_checkpoint
from tests.models.parts import as_matrix, grads, jacobian_by_loop, per_row
from tests.oracle import assert_matches


def layer():
    model = bs.nn.GRU(3, 3, batch_first=True)
    return model, lambda x: model(x)[0]


def solve():
    model = nn.Linear(3, 3)
    return model, lambda x: bs.ode.solve(lambda t, u: model(u).tanh(), x[:, 0], (0, 0.1)).u_final


def compiled():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    return model, torch.compile(model, backend="aot_eager")


def nested():
    model, run = layer()
    return model, lambda x: run(checkpoint(run, x, use_reentrant=False))


def vendor_route(device):
    return bs.backend("vendor" if device.type == "cpu" else "auto")


@pytest.mark.parametrize("inside", [False, True], ids=["after the block", "inside it"])
@pytest.mark.parametrize("case", [layer, solve, compiled, nested])
def test_every_call_and_an_ordinary_backward_pass(case, inside, device):
    model, run = case()
    parameters = list(model.to(device, torch.float64).parameters())
    x = torch.randn(3, 2, 3, dtype=torch.float64, device=device)
    with bs.record(model):
        rows = jacobian_by_loop(per_row(run(x)), parameters)
    matrix = as_matrix(rows)
    with vendor_route(device), contextlib.ExitStack() as block:
        tape = block.enter_context(bs.record(model))
        losses = per_row(checkpoint(run, x, use_reentrant=False))
        if not inside:
            block.close()
        assert_matches([*tape.gradients(losses).values()], rows)
        assert_matches(tape.gramian(losses), matrix @ matrix.T)
        assert_matches([*tape.clipped_sum(losses, 1e9).values()], [each.sum(0) for each in rows])
        losses.sum().backward()
    assert_matches(grads(model), [each.sum(0) for each in rows])


def test_a_checkpoint_around_the_block_is_left_alone(device):
    model, run = layer()
    x = torch.randn(3, 2, 3, dtype=torch.float64, device=device)
    model.to(x)

    def both(x):
        with bs.record(model):
            x = run(x)
        return run(x).sin().sum()

    with vendor_route(device):
        expected = torch.autograd.grad(both(x), [*model.parameters()])
        checkpoint(both, x, use_reentrant=False).backward()
    assert_matches(grads(model), list(expected))


@pytest.mark.cpu_only
def test_the_running_checkpoint_is_found():
    seen = []

    def function(x):
        seen.append(running_checkpoint())
        return x.sin()

    y = checkpoint(function, torch.ones((), requires_grad=True), use_reentrant=False)
    recompute = seen[0].recompute_fn
    seen[0].recompute_fn = lambda *args: seen.append("wrapped") or recompute(*args)
    y.backward()
    assert seen[1:] == ["wrapped", None]
    assert running_checkpoint() is None
