"""What the recorder writes down. Equal recordings mean equal functions of the inputs, the captures
and the numbers.
"""

import enum
from typing import Any, NamedTuple

import torch


class View(NamedTuple):
    """A tensor that depends on the inputs."""

    storage: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    requires_grad: bool
    is_negated: bool = False  # lazily, or for a complex tensor its imaginary part


class Capture(NamedTuple):
    position: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class DynamicScalar(NamedTuple):
    """A Python number that may change without a new kernel."""

    position: int


class ComplexScalar(NamedTuple):
    real: DynamicScalar
    imag: DynamicScalar


class StaticFloat(NamedTuple):
    """One that may not. As text, NaN equals itself and the two zeros differ."""

    text: str


class StaticIndices(NamedTuple):
    values: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype


DROPOUT = "dropout"


class Draw(NamedTuple):
    """Random numbers for one step: a tensor [B, ...], filled by one of its in-place methods, or
    by `DROPOUT` with what that makes of ones."""

    method: str
    arguments: tuple[Any, ...]
    generator: torch.Generator | None
    shape: tuple[int, ...]
    dtype: torch.dtype


class Marker(enum.Enum):
    """Operations that are not torch's. Each comment has the arguments and the results."""

    DRAW = enum.auto()  # its number -> the numbers drawn
    CUSTOM = enum.auto()  # a Function's name, its inputs, its outputs -> its outputs
    BACKWARD = enum.auto()  # the number of a CUSTOM -> its cotangents
    GRADIENTS = enum.auto()  # that number, the gradients, whether they are differentiable


class RecordedOp(NamedTuple):
    operation: Any  # of ATen, or a Marker
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[View, ...]


class Recording(NamedTuple):
    inputs: tuple[View, ...]
    ops: tuple[RecordedOp, ...]
    outputs: tuple[View | Capture, ...]
    draws: tuple[Draw, ...] = ()
    is_cell: bool = False  # so that it may use what only a scan has
