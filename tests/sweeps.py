"""All three sweeps of a layer, against the float64 loop."""

import torch
from torch import func

from tests.oracle import as_hx, flatten, gradients, loop, random_state

TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12}


def assert_sweeps_match(layer, steps, batch, ragged=False, tolerance=None):
    like = layer.weight_ih_l0
    x = torch.randn(steps, batch, layer.input_size, dtype=like.dtype, device=like.device)
    states, masks = random_state(layer, batch), {}
    if ragged:
        lengths = torch.randint(steps + 1, (batch,), device=like.device)
        masks = {"lengths": lengths, "reset": x[..., 0] > 1}
    leaves = [x.requires_grad_(), *(s.requires_grad_() for s in states), *layer.parameters()]
    direction = torch.randn_like(x)

    def everything(run):
        results, tangents = func.jvp(run, (x,), (direction,))
        return [*results, *tangents, *gradients(results, leaves)]

    actual = everything(lambda x: flatten(layer(x, as_hx(states), **masks)))
    expected = everything(lambda x: loop(layer, x, states, **masks))
    for ours, exact in zip(actual, expected, strict=True):
        bound = (tolerance or TOLERANCE[like.dtype]) * max(1, exact.abs().max())
        assert (ours - exact).abs().max() <= bound
