"""Cells that no library ships, written as their users write them."""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

MANUAL = "MinGRU", "LRU", "SelectiveScan", "SLSTM", "LIF", "ConvLSTM"


@functools.cache
def manual() -> dict[str, Any]:
    """Return the names that the manual's page of cells defines, from its own text."""
    page = (Path(__file__).parents[1] / "docs" / "cells.md").read_text(encoding="utf-8")
    names: dict[str, Any] = {"__name__": "cells"}
    for block in re.findall(r"```python\n(.*?)```", page.partition("## Using one")[0], re.DOTALL):
        exec(compile(block, "cells.md", "exec"), names)
    return names


class LSTMEquations(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.from_x, self.from_h = nn.Linear(inputs, 4 * hidden), nn.Linear(hidden, 4 * hidden)

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        h, c = state or [x.new_zeros(len(x), self.from_h.in_features)] * 2
        i, f, g, o = (self.from_x(x) + self.from_h(h)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)


class LayerNormGRU(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.from_x = nn.Sequential(nn.Linear(inputs, 3 * hidden), nn.LayerNorm(3 * hidden))
        self.from_h = nn.Sequential(nn.Linear(hidden, 3 * hidden), nn.LayerNorm(3 * hidden))
        self.hidden = hidden

    def forward(self, x: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor]:
        h = x.new_zeros(len(x), self.hidden) if h is None else h
        (xr, xz, xn), (hr, hz, hn) = self.from_x(x).chunk(3, 1), self.from_h(h).chunk(3, 1)
        keep, new = torch.sigmoid(xz + hz), torch.tanh(xn + torch.sigmoid(xr + hr) * hn)
        h = keep * h + (1 - keep) * new
        return h, h


class PeepholeLSTM(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.gates = nn.Linear(inputs + hidden, 4 * hidden)
        self.peepholes = nn.Parameter(0.1 * torch.randn(3, hidden))

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        h, c = state or [x.new_zeros(len(x), self.peepholes.shape[1])] * 2
        i, f, g, o = self.gates(torch.cat([x, h], 1)).chunk(4, 1)
        i, f = torch.sigmoid(i + self.peepholes[0] * c), torch.sigmoid(f + self.peepholes[1] * c)
        c = f * c + i * torch.tanh(g)
        h = torch.sigmoid(o + self.peepholes[2] * c) * torch.tanh(c)
        return h, (h, c)
