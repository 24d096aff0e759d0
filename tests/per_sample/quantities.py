"""All that a tape gives, beside what the written-out Jacobian gives."""

import pytest
import torch

import backsweep as bs
from tests.models.parts import as_matrix, as_pairs, jacobian_by_loop
from tests.oracle import assert_matches


def squared(values):
    if values.is_complex():
        return torch.complex(values.real.square(), values.imag.square())
    return values.square()


def check_tape(model, forward, tolerance=1e-10, oracle=None, coupled=False):
    """Compare with a loop over the losses of `oracle`; by default, over the recorded ones."""
    with bs.record(model) as tape:
        losses = forward()
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = jacobian_by_loop(oracle() if oracle else losses, named.values())
    expected = dict(zip(named, rows, strict=True))
    matrix = as_matrix(expected.values())
    norms = matrix.norm(dim=1)
    scales = (norms.median().item() / norms).clamp(max=1)

    def check(actual, expected):
        values = expected.values() if isinstance(expected, dict) else [expected]
        bound = tolerance * max(value.abs().max().item() for value in values)
        torch.testing.assert_close(actual, expected, rtol=0, atol=bound, check_dtype=False)

    gradients = tape.gradients(losses)
    check(gradients, expected)
    check(tape.norms(losses), norms)
    check(tape.gramian(losses), matrix @ matrix.T)
    check(tape.second_moment(losses), {n: squared(g).mean(0) for n, g in expected.items()})
    if coupled:
        with pytest.raises(ValueError, match="samples are coupled"):
            tape.clipped_sum(losses, 1.0)
    else:
        clipped = {name: torch.tensordot(scales.to(g), g, 1) for name, g in expected.items()}
        check(tape.clipped_sum(losses, norms.median().item()), clipped)
    assert [(n, g.dtype) for n, g in gradients.items()] == [(n, p.dtype) for n, p in named.items()]
    assert len({g.untyped_storage().data_ptr() for g in gradients.values()}) == len(gradients)
    assert all(parameter.grad is None for parameter in model.parameters())


def check_clipping(model, forward, tolerance=1e-10):
    """Compare the clipped sum and its norms alone."""
    with bs.record(model) as tape:
        losses = forward()
    rows = as_matrix(jacobian_by_loop(losses, [p for p in model.parameters() if p.requires_grad]))
    expected = rows.norm(dim=1)
    bound = expected.median().item()
    sums, norms = tape.clipped_sum(losses, bound, return_norms=True)
    assert_matches(norms, expected, tolerance)
    total = torch.cat([as_pairs(each).flatten() for each in sums.values()])
    assert_matches(total, (bound / expected).clamp(max=1) @ rows, tolerance)
