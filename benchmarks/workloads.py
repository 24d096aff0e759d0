"""One job, for `torch.nn` and for backsweep, on the same weights and input."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import backsweep as bs
from benchmarks.measures import Job

CELLS = "LSTM", "GRU", "RNN"


class Shape(NamedTuple):
    batch: int
    steps: int
    inputs: int
    hidden: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


SHAPES = [
    Shape(16, 200, 16, 32),
    Shape(32, 100, 32, 64),
    Shape(64, 100, 64, 128),
    Shape(64, 100, 128, 256),
]


class Workload(NamedTuple):
    layer: nn.RNNBase
    x: Tensor
    theirs: Job
    ours: Job


def workload(
    cell: str, shape: Shape, device: torch.device, use: str = "training", **options: Any
) -> Workload:
    """`use` is "training", "inference", "packed", or "last step" for a loss on that alone."""
    layer = getattr(nn, cell)(shape.inputs, shape.hidden, device=device, **options)
    x = torch.randn(shape.steps, shape.batch, shape.inputs).to(layer.weight_ih_l0)
    lengths = torch.randint(1, shape.steps + 1, (shape.batch,))
    given = pack_padded_sequence(x, lengths, enforce_sorted=False) if use == "packed" else x

    def job(model: nn.Module) -> Job:
        def run() -> object:
            with torch.set_grad_enabled(use != "inference"):
                output = model(given)[0]
            if use == "inference":
                return output
            output = (
                output.data if use == "packed" else output[-1] if use == "last step" else output
            )
            model.zero_grad()
            output.square().sum().backward()
            return model.get_parameter("weight_hh_l0").grad

        return run

    theirs, ours = job(layer), job(bs.convert(copy.deepcopy(layer)))
    assert_agree(ours(), theirs())
    return Workload(layer, x, theirs, ours)


def assert_agree(actual: Any, expected: Any) -> None:
    """Refuse to time two jobs that compute different things."""
    tolerance = max(1e-2, 16 * torch.finfo(expected.dtype).eps) * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def training_operations(work: Workload) -> int:
    """Return the arithmetic of the matrix products in a training step of one layer."""
    weight_ih, weight_hh, *_ = work.layer.parameters()
    # Each weight is used forward and has a gradient; weight_hh also carries the cotangent back.
    return 2 * work.x.shape[:2].numel() * (2 * weight_ih.numel() + 3 * weight_hh.numel())
