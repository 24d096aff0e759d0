"""Cells for the compiler: those of the manual, and one for each thing that a cell may use.

Each takes [B, 2], and is tried against `row_by_row`, a loop that sees one row at a time.
"""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.cells import MANUAL, manual
from tests.models.cells import Averaging


class Cell(nn.Module):
    """`step(self, x, h) -> h`, where `h` is [B, 4], with modules and parameters by keyword."""

    def __init__(self, step, **members):
        super().__init__()
        self.step, self.linear = step, nn.Linear(2 + 4, 4)
        for name, each in members.items():
            is_shape = isinstance(each, tuple)
            setattr(self, name, nn.Parameter(torch.randn(each) / 2) if is_shape else each)

    def forward(self, x, h):
        h = x.new_zeros(len(x), 4) if h is None else h
        h = self.step(self, self.linear(torch.cat([x, h], 1)).tanh())
        return h.sin(), h


class OnImages(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = manual()["ConvLSTM"](1, 1)

    def forward(self, x, state):
        return self.inner(torch.stack([x, x.sin()], 2)[:, None], state)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


class TwoResults(torch.autograd.Function):
    """It saves an input and an output, and has an operand that is broadcast."""

    @staticmethod
    def forward(ctx, x, shift):
        ctx.save_for_backward(x, grown := (x + shift).exp())
        return grown, x.round()

    @staticmethod
    def backward(ctx, of_grown, of_rounded):
        x, grown = ctx.saved_tensors
        return of_grown * grown + of_rounded * x.cos(), of_grown * grown


def _complex(self, h):
    z = torch.complex(h, h.flip(1)) * torch.view_as_complex(self.factor) + 0.5j
    z = (z.conj() @ torch.view_as_complex(self.matrix).conj()).tanh() / (2 + 1j * z) - z**2
    z = torch.where(h > 0, z.exp(), 1 - z.log()) + torch.polar(h.abs(), h).sum(1, keepdim=True)
    return (z.real + z.imag * z.abs() + z.sigmoid().angle()).tanh()


def _indexed(self, h):
    rows, best, worst = torch.arange(len(h)), h.argmax(1), h.min(1, keepdim=True).indices
    read = h.gather(1, torch.cat([worst, best[:, None]], 1)).repeat(1, 2)
    read = read + h.view(-1, 2, 2)[rows, best % 2 - best // 2 - 1].repeat(1, 2)
    written = h.scatter(1, worst, 0.5).scatter_add(1, worst.expand(-1, 2), read[:, :2])
    written[rows, best] = read[:, 0]
    looked_up = self.table(best) + self.rows[worst[:, 0]] + self.bias.index_select(0, best)[:, None]
    return (written + looked_up).tanh()


def _convolved(self, h):
    line = self.dilated(self.grouped(self.depthwise(h.view(-1, 2, 2).repeat(1, 2, 3))))
    return line.flatten(1).tanh()


def _attending(self, h):
    keys = torch.stack([h, h.sin(), h * self.scale], 1)
    weights = (keys @ self.query(h)[..., None]).softmax(1)
    return F.layer_norm((weights.mT @ keys)[:, 0], (4,), self.scale)


def _blocks(self, h):
    heads = h.view(-1, 2, 2)
    right = torch.einsum("bhi,hij->bhj", heads, self.right)
    return (right + (self.left @ heads.permute(1, 2, 0)).permute(2, 0, 1)).flatten(1).tanh()


def _from_the_manual(name):
    return OnImages if name == "ConvLSTM" else lambda: manual()[name](2, 4)


CELLS = {name: _from_the_manual(name) for name in MANUAL} | {
    "nested": Averaging,
    "custom": lambda: Cell(
        lambda self, h: Reversal.apply(h, 0.5) * h + sum(TwoResults.apply(h, self.shift)).sin(),
        shift=(4,),
    ),
    "complex": lambda: Cell(_complex, factor=(4, 2), matrix=(4, 4, 2)),
    "indexed": lambda: Cell(
        _indexed, table=nn.Embedding(4, 4, padding_idx=1), rows=(4, 4), bias=(4,)
    ),
    "convolved": lambda: Cell(
        _convolved,
        depthwise=nn.Conv1d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"),
        grouped=nn.Conv1d(4, 4, 2, padding=1, groups=2, padding_mode="circular"),
        dilated=nn.Conv1d(4, 2, 2, stride=3, dilation=3, bias=False),
    ),
    "attending": lambda: Cell(_attending, query=nn.Linear(4, 4), scale=(4,)),
    "blocks": lambda: Cell(_blocks, left=(2, 2, 2), right=(2, 2, 2)),
}


def in_float64(cell):
    for parameter in cell.parameters():
        parameter.data = parameter.data.to(
            torch.cdouble if parameter.is_complex() else torch.double
        )
    return cell


def joined(*tensors):
    pairs = (torch.view_as_real(each) if each.is_complex() else each for each in tensors)
    return torch.cat([each.reshape(-1) for each in pairs])
