"""A cell that no back end has heard of runs on all of them."""

import zlib
from pathlib import Path

import pytest
import torch
from torch import func

from backsweep.kernels import CELLS, Cell, Schedule, SweepInputs
from backsweep.recurrence import SweepConfig, run_recurrence
from tests.oracle import assert_matches

STEPS, BATCH, UNITS = 3, 2, 5
# The CPU's code is cached by name, and this file is not among the sources that its key covers.
VERSION = zlib.crc32(Path(__file__).read_bytes())


class Gated(Cell):
    """Five gates, more than any built-in cell has, and two hidden terms that stand apart."""

    name, hidden_blocks, carries = f"GATED{VERSION}", (0, 2, 3, 5, 6), True

    def step(self, inputs):
        a, b, d, e, f, g, h, c = inputs
        c_out = a.sigmoid() * c + b * d.sigmoid()
        return [c_out.tanh() + e * f - g * h.relu(), c_out]

    def vjp(self, inputs, cotangents):
        a, b, d, e, f, g, h, c = inputs
        (dm, dc), a, d = cotangents, a.sigmoid(), d.sigmoid()
        squashed = (a * c + b * d).tanh()
        dc = dc + dm * (1 - squashed * squashed)
        of_carry = dc * c * a * (1 - a), dc * d, dc * b * d * (1 - d)
        return [*of_carry, dm * f, dm * e, -dm * h.relu(), -dm * g * (h > 0), dc * a]

    @staticmethod
    def in_torch(from_x, from_h, c):
        (a, b, d, e, f), (ha, hd, he, g, h) = from_x.chunk(5, 1), from_h.chunk(5, 1)
        c = torch.sigmoid(a + ha) * c + b * torch.sigmoid(d + hd)
        return torch.tanh(c) + (e + he) * f - g * torch.relu(h), c


def loop(x, weight_ih, weight_hh, bias_ih, bias_hh, h, c):
    outputs = []
    for tokens in x.split(BATCH):
        h, c = Gated.in_torch(tokens @ weight_ih.T + bias_ih, h @ weight_hh.T + bias_hh, c)
        outputs.append(h)
    return torch.cat(outputs), h, c


@pytest.mark.parametrize(
    ("backend", "stepwise"),
    [("reference", None), ("cpu", None), ("triton", False), ("triton", True)],
    indirect=["backend"],
)
def test_values_and_derivatives_of_two_orders(backend, stepwise, device, monkeypatch):
    monkeypatch.setitem(CELLS, Gated.name, Gated())
    if backend == "triton" and device.type != "strict":
        monkeypatch.setattr("backsweep.kernels.triton._launch.is_stepwise", lambda *_: stepwise)
    config = SweepConfig(Gated.name, backend, torch.float64, BATCH, reverse=False)
    shapes = (STEPS * BATCH, 3), (5 * UNITS, 3), (5 * UNITS, UNITS), *[(5 * UNITS,)] * 2
    shapes += ((BATCH, UNITS),) * 2
    primals, direction = (
        tuple(torch.randn(shape, dtype=torch.float64, device=device) / 3 for shape in shapes)
        for _ in range(2)
    )

    def ours(*tensors):
        inputs = SweepInputs(*tensors[:5], None, *tensors[5:])
        return run_recurrence(config, Schedule(None, None, None), inputs)

    def everything(run):
        def loss(tensors):
            results = run(*tensors)
            return sum(result.sin().sum() for result in results), results

        values, tangents = func.jvp(func.grad(loss, has_aux=True), (primals,), (direction,))
        return [tensor for part in (*values, *tangents) for tensor in part]

    assert_matches(everything(ours), everything(loop))
