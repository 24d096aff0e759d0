"""The casts and views of a weight that its block can cross in the form that it has."""

import ctypes
from typing import NamedTuple

from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from backsweep._torch import Edge, UnsupportedTorchError, saved
from backsweep.per_sample._graph import kind_of, output_of
from backsweep.per_sample.jacobian._blocks import DenseBlock, JacobianBlock
from backsweep.per_sample.jacobian._complex import ComplexBlock


class Crossing(NamedTuple):
    passed: list[Edge]  # whose hooks would not run
    source: Edge
    block: JacobianBlock  # at `source`


def cross_view(edge: Edge, block: JacobianBlock) -> Crossing | None:
    """Move `block` past the cast, view, transpose or complex part that made `edge`, if it can."""
    kind = _built_in_kind(node := edge[0])
    if kind not in ("ToCopy", "T", "Permute", "Select", "View"):
        return None
    source = _source_of(node)
    output = output_of(source)
    if kind == "View":
        if type(block) is not DenseBlock or output.dtype.is_complex or output.is_nested_tensor:
            return None
        return Crossing(
            [edge], source, DenseBlock(block.values.reshape(block.count, *output.shape))
        )
    if kind == "ToCopy":
        is_alike = output.dtype.is_complex == output_of(edge).dtype.is_complex
        is_plain = is_alike and output.device == block.device and not output.is_nested_tensor
        return Crossing([edge], source, block) if is_plain else None
    try:
        if kind == "Select":
            axes = len(output.shape) if _built_in_kind(source[0]) == "ViewAsReal" else 0
            if axes < 2 or _signed(saved(node, "dim")) % axes != axes - 1:
                return None
            parts = {_signed(saved(node, "index")) % 2: block}
            return Crossing([edge, source], _source_of(source[0]), ComplexBlock(parts))
        if kind == "Permute" and [_signed(axis) % 2 for axis in saved(node, "dims")] != [1, 0]:
            return None
    except (AttributeError, UnsupportedTorchError):  # It has other names for what is saved.
        return None
    transposed = block.transposed()
    return None if transposed is None else Crossing([edge], source, transposed)


def _built_in_kind(node: Node) -> str | None:
    return None if isinstance(node, BackwardCFunction) else kind_of(node)


def _source_of(node: Node) -> Edge:
    return node.next_functions[0]  # type: ignore[return-value]


def _signed(number: int) -> int:
    """A node shows a negative axis or index without its sign."""
    return ctypes.c_int64(number).value
