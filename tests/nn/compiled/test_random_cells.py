"""Random cells, made of the supported operations, in every mode, against their loops."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.modes import MODES
from tests.problems import cell_problem, compare

pytestmark = pytest.mark.on_default_device

WIDTH = 6

# From [B, 6] to [B, 6], given the cell for its parameters. All are smooth, but for ties.
UNARY = [
    lambda _, x: x.tanh(),
    lambda _, x: F.gelu(x),
    lambda _, x: F.softplus(x).log(),
    lambda _, x: x.relu() - x.abs() / 3,
    lambda _, x: (-x.square()).exp(),
    lambda _, x: x.softmax(1),
    lambda _, x: x - x.amax(1, keepdim=True),
    lambda _, x: x.view(-1, 2, 3).cumsum(2).mT.flatten(1),
    lambda _, x: x.roll(1, 1),
    lambda _, x: F.pad(x[:, 1:5], (1, 1)),
    lambda _, x: x.gather(1, (x.argmax(1, keepdim=True) + 1) % WIDTH) + x,
    lambda _, x: (torch.complex(x, x.flip(1)) * (0.3 + 0.4j)).exp().imag,
    lambda cell, x: cell.linear(x),
    lambda cell, x: x @ cell.linear.weight,
    lambda cell, x: x * cell.vector.sigmoid() + cell.vector[0],
    lambda cell, x: F.layer_norm(x + torch.arange(WIDTH), (WIDTH,), cell.vector),
    lambda cell, x: torch.einsum("bhi,hij->bhj", x.view(-1, 2, 3), cell.blocks).flatten(1),
    lambda cell, x: F.conv1d(x.view(-1, 3, 2), cell.blocks.repeat(2, 1, 1)[:3], padding=1).flatten(
        1
    ),
    lambda cell, x: cell.linear.weight[x.argmin(1)] * x,
]
BINARY = [
    torch.add,
    torch.mul,
    torch.maximum,
    lambda x, y: x / (1 + y.square()),
    lambda x, y: torch.where(x > 0.1, x, y),
    lambda x, y: torch.lerp(x, y, y.sigmoid()),
    lambda x, y: torch.cat([x[:, :2], y[:, 2:]], 1),
    lambda x, y: (x.view(-1, 3, 2) @ y[:, :4].reshape(-1, 2, 2)).flatten(1),
]


class RandomCell(nn.Module):
    """Its output and each part of its state are random expressions, of `x` and the state."""

    def __init__(self, seed):
        super().__init__()
        self.first, self.linear = nn.Linear(2, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.vector, self.blocks = map(nn.Parameter, (torch.randn(WIDTH), torch.randn(2, 3, 3) / 2))
        choose = random.Random(seed).choice
        self.parts, self.start = choose([1, 2]), choose(["zeros", "learned", "input"])

        def expression(depth):
            if not depth:
                return choose(range(1 + self.parts))
            if choose([True, False]):
                return choose(BINARY), expression(depth - 1), expression(choose(range(depth)))
            return choose(UNARY), expression(depth - 1)

        self.expressions = [expression(depth) for depth in [2, 3, 2][: 1 + self.parts]]

    def evaluate(self, expression, values):
        if isinstance(expression, int):
            return values[expression]
        operation, *operands = expression
        operands = [self.evaluate(each, values) for each in operands]
        return operation(*[self] * (len(operands) == 1), *operands)

    def forward(self, x, state):
        x = self.first(x)
        if state is None and self.start == "zeros":
            state = [torch.zeros_like(x)] * self.parts
        elif state is None:
            state = [self.vector.expand(len(x), -1) if self.start == "learned" else x] * self.parts
        y, *state = (self.evaluate(each, [x, *state]) + x for each in self.expressions)
        return y + state[0] * self.linear.bias, [part.sin() for part in state]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", range(12))
def test_random_cell(seed, device):
    """Between them, the seeds take every mode."""
    problem = cell_problem(RandomCell(seed), is_ragged=seed % 2 == 1, reverse=seed % 3 == 0)
    for mode in list(MODES)[seed::12]:
        compare(mode, problem)
