import pytest
import torch

from backsweep import compiler


def run_once(function, *inputs):
    """Return `function(*inputs)` as a kernel computes it, with its graph."""
    step = compiler.trace(lambda *given: [function(*given)], function, *inputs)
    return compiler.scan(step, [each.unsqueeze(0) for each in inputs], [])[0][0]


@pytest.fixture
def compiled():
    return run_once


@pytest.fixture
def agree():
    """Compare a kernel's values and gradients with those of eager torch."""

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
