"""Cells as users write them, and a loop that takes one row through one at a time."""

import dataclasses

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


@dataclasses.dataclass(frozen=True)
class Memory:
    total: torch.Tensor
    weight: torch.Tensor


class Averaging(nn.Module):
    """Its state is nested and does not start at zero. A zero input or state would give NaN."""

    def __init__(self):
        super().__init__()
        self.gate, self.first = nn.Linear(2 + 3, 6), nn.Parameter(torch.rand(3))

    def forward(self, x, state):
        if state is None:
            ones = x.new_ones(len(x), 1, 3)
            state = {"h": self.first.expand(len(x), 3), "more": (Memory(ones, ones), None, "text")}
        memory = state["more"][0]
        x = x / x.square().sum(1, keepdim=True).sqrt()
        value, keep = self.gate(torch.cat([x, state["h"]], 1)).unsqueeze(1).chunk(2, -1)
        memory = Memory(memory.total + keep.sigmoid() * value, memory.weight.sqrt() * keep.exp())
        h = (memory.total / memory.weight).tanh().squeeze(1)
        return h.sin(), {"h": h, "more": (memory, None, "text")}


def leaves(state):
    found = []
    for leaf in tree_leaves(state):
        found += vars(leaf).values() if isinstance(leaf, Memory) else [leaf]
    return [leaf for leaf in found if isinstance(leaf, torch.Tensor)]


def row_by_row(cell, x, lengths=None, reset=None, reverse=False, start=None):
    """Return the output and the leaves of the final state, for a time-first `x`."""
    (blank_y, blank_state), outputs, finals = cell(torch.ones_like(x[0, :1]), None), [], []
    for row in range(x.shape[1]):
        state, ys = start, [torch.zeros_like(blank_y)] * len(x)
        for t in range(len(x) if lengths is None else lengths[row])[:: -1 if reverse else 1]:
            ys[t], state = cell(x[t, row][None], start if reset and reset[t][row] else state)
        outputs.append(torch.cat(ys))
        finals.append(leaves(state) or [torch.zeros_like(leaf) for leaf in leaves(blank_state)])
    return [torch.stack(outputs, 1), *(torch.cat(parts) for parts in zip(*finals, strict=True))]


def as_layer(cell):
    """Return a `torch.nn` layer with the attributes that the oracle reads, and its parameters."""
    options = {"nonlinearity": cell.nonlinearity} if hasattr(cell, "nonlinearity") else {}
    kind = getattr(nn, type(cell).__name__.removesuffix("Cell"))
    layer = kind(cell.input_size, cell.hidden_size, device="meta", **options)
    return layer, {f"{name}_l0": parameter for name, parameter in cell.named_parameters()}
