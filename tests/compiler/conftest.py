import pytest
import torch

from backsweep import compiler
from backsweep.recurrence import sweep_scan
from tests.schedules import SCHEDULES, force_schedule


def run_once(function, *inputs):
    """Return `function(*inputs)` as a kernel computes it, with its graph."""
    step = compiler.trace(lambda *given: [function(*given)], function, *inputs)
    ranks = tuple(weight.ndim for weight in step.weights)
    scan = compiler.Scan(step.graph, len(inputs), 0, len(step.arguments), ranks)
    xs = [each.reshape(1, len(each), -1) for each in inputs]
    return sweep_scan(scan, [*xs, *step.tensors])[0][0]


@pytest.fixture
def compiled(monkeypatch):
    force_schedule("rows", monkeypatch)
    return run_once


@pytest.fixture(params=SCHEDULES)
def agree(request, monkeypatch):
    """Compare a kernel's values and gradients with those of eager torch."""
    force_schedule(request.param, monkeypatch)

    def compare(function, inputs, captured=(), **tolerances):
        leaves = [each for each in (*inputs, *captured) if each.requires_grad]
        expected = function(*inputs)
        found = run_once(function, *inputs).view(expected.shape)
        torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
        if expected.requires_grad:
            cotangent = torch.rand_like(expected) + 0.5
            gradients = (
                torch.autograd.grad(each, leaves, cotangent, True, materialize_grads=True)
                for each in (found, expected)
            )
            torch.testing.assert_close(*gradients, equal_nan=True, **tolerances)

    return compare
