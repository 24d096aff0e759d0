"""Models to export, with inputs of any size and the results that they must give."""

import copy
from typing import NamedTuple

import torch
from torch import nn
from torch.export import Dim

import backsweep as bs
from tests.oracle import as_hx, flatten, loop, make_layer, random_state

STEPS, BATCH = Dim("steps"), Dim("batch")
EXAMPLE = 4, 2  # steps and batch
# The last has a batch as large as the hidden size.
SIZES = (7, 5), (7, 1), (1, 3)


class Flat(nn.Module):
    """A layer with tensors for its inputs and outputs."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, states=(), lengths=None):
        return tuple(flatten(self.layer(x, as_hx(states), lengths=lengths)))


class Calls(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return flatten(self.call(self.layer, x))[0]


class Case(NamedTuple):
    cell: str
    state: str | None = None  # "rows", "one row" or "no axis"
    lengths: bool = False
    batched: bool = True
    num_layers: int = 1
    bidirectional: bool = False
    batch_first: bool = False
    bias: bool = True

    def __str__(self):
        changed = (k for k, v in self._field_defaults.items() if getattr(self, k) != v)
        return "-".join([self.cell, *(self.state if k == "state" else k for k in changed)])

    def model(self, device, dtype):
        options = {name: getattr(self, name) for name in self._fields[4:]}
        return Flat(make_layer(self.cell, 2, 3, device=device, dtype=dtype, **options)).eval()

    def inputs(self, model, steps, batch):
        like, batch = next(model.parameters()), batch if self.batched else 1
        x, lengths = torch.randn(steps, batch, 2).to(like), []
        if self.lengths:
            lengths = [torch.tensor([steps - 1, 0, steps, 1, steps // 2])[:batch]]
            x[torch.arange(steps).unsqueeze(1) >= lengths[0]] = torch.nan
        rows = {"rows": [batch], "one row": [1], "no axis": []}
        states = random_state(model.layer, *rows[self.state]) if self.state else []
        if not self.batched:
            return x[:, 0], states, *(counts[0] for counts in lengths)
        return x.transpose(0, 1).contiguous() if self.batch_first else x, states, *lengths

    def dynamic_shapes(self, steps=STEPS):
        batch = BATCH if self.batched else None
        x = {0: batch, 1: steps} if self.batch_first else {0: steps, 1: batch}
        states = bool(self.state) * (1 + (self.cell in ("lstm", "projected")))
        state = {1: batch} if self.state == "rows" else None
        return x, [state] * states, *[{0: batch} if self.batched else None] * self.lengths

    def expected(self, model, x, states, lengths=None):
        x = x.transpose(0, 1) if self.batch_first else x if self.batched else x.unsqueeze(1)
        states = [s.reshape(len(s), -1, s.shape[-1]).expand(-1, x.shape[1], -1) for s in states]
        lengths = None if lengths is None else lengths.reshape(-1).to(x.device)
        y, *finals = loop(model.layer, x.nan_to_num(), states, lengths)
        if not self.batched:
            return [result.squeeze(1) for result in (y, *finals)]
        return [y.transpose(0, 1) if self.batch_first else y, *finals]


def cell_case(cell, rows):
    """Return a function from a batch size to inputs and their result, and the dynamic shapes.

    Args:
        rows: the state's axes before its features; None for the batch.
    """
    peer, like = bs.revert(copy.deepcopy(cell)), cell.weight_ih
    count = 1 + isinstance(cell, bs.nn.LSTMCell)

    def problem(batch):
        x = torch.randn(batch, 2).to(like)
        states = [torch.randn(*[batch] if rows is None else rows, 3).to(like) for _ in range(count)]
        return (x, as_hx(states)), peer(x, as_hx([state.expand(batch, 3) for state in states]))

    shapes = {0: BATCH} if rows is None else None
    return problem, ({0: BATCH}, (shapes, shapes) if count == 2 else shapes)
