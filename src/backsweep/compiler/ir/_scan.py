"""A graph as the step of a loop over time. The derivatives of such a loop are such loops again."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from backsweep.compiler.ir._editor import GraphCopy, GraphEditor
from backsweep.compiler.ir._graph import Argument, Input, Node, RowGraph
from backsweep.compiler.ir._operands import Elements, GraphOperand, elements_of

_T = TypeVar("_T")


class ScanInputs(NamedTuple, Generic[_T]):
    """Any of the tensors may have a leading axis of groups, which is how `vmap` runs."""

    xs: Sequence[_T]  # [T, B, n], at least one
    state: Sequence[_T]  # [B or 1, n], before the first step
    arguments: Sequence[_T]  # [B or 1, n]
    weights: Sequence[_T]  # [k, m] or [blocks, k, m]


class ScanResults(NamedTuple, Generic[_T]):
    ys: Sequence[_T]  # [T, B, n]
    state: Sequence[_T]  # [B, n], after the last step
    sums: Sequence[_T]  # [B, n], over the steps


@dataclass(frozen=True)
class Scan:
    """`graph` maps the xs and the state to the ys, the next state, and the terms of the sums.

    Attributes:
        checks_indices: whether the last sum counts the indices that are out of range.
    """

    graph: RowGraph
    n_x: int
    n_state: int
    n_arguments: int
    weight_ranks: tuple[int, ...]
    n_sums: int = 0
    reverse: bool = False
    checks_indices: bool = False

    @functools.cached_property
    def n_y(self) -> int:
        return len(self.graph.outputs) - self.n_state - self.n_sums

    @functools.cached_property
    def ranks(self) -> tuple[int, ...]:
        """Of the input tensors, without groups."""
        return *[3] * self.n_x, *[2] * (self.n_state + self.n_arguments), *self.weight_ranks

    @functools.cached_property
    def offsets(self) -> dict[str, int]:
        """Where each kind of `RowGraph.sources` begins among the input tensors."""
        first = self.n_x + self.n_state
        return {"input": 0, "argument": first, "weight": first + self.n_arguments}

    @functools.cached_property
    def sources(self) -> list[frozenset[int]]:
        """The input tensors that each result's gradient reaches in one step."""
        offsets = self.offsets
        return [frozenset(offsets[kind] + i for kind, i in each) for each in self.graph.sources]

    def inputs(self, tensors: Sequence[_T]) -> ScanInputs[_T]:
        n_x, start, end = self.n_x, self.offsets["argument"], self.offsets["weight"]
        return ScanInputs(tensors[:n_x], tensors[n_x:start], tensors[start:end], tensors[end:])

    def results(self, tensors: Sequence[_T]) -> ScanResults[_T]:
        n_y, end = self.n_y, self.n_y + self.n_state
        return ScanResults(tensors[:n_y], tensors[n_y:end], tensors[end:])


@functools.lru_cache(256)
def with_masks(scan: Scan, has_valid: bool, has_reset: bool) -> Scan:
    """Return `scan` with further xs, [T, B, 1] booleans, for the masks that it has.

    A row that is not valid keeps its state, and its outputs are zero. One that is reset goes on
    from a fresh state, whose parts are further arguments.
    """
    editor, n_x, n_masks = GraphEditor(), scan.n_x, has_valid + has_reset
    masks = [int(editor.add(Input(n_x + i), 1, torch.bool)[0]) for i in range(n_masks)]
    before, read = [], []
    for i, part in enumerate(scan.results(scan.graph.outputs).state):
        layout = part.elements.size, part.dtype
        before.append(value := editor.add(Input(n_x + n_masks + i), *layout))
        if has_reset:
            fresh = editor.add(Argument(scan.n_arguments + i), *layout)
            value = editor.where(masks[-1], part.dtype, fresh, value)
        read.append(value)

    def state_of(_: int, node: Node) -> Elements | None:
        is_state = isinstance(node, Input) and node.position >= n_x
        return read[node.position - n_x] if is_state else None  # type: ignore[union-attr]

    outputs = GraphCopy(editor, scan.graph, state_of).outputs
    if has_valid:
        others = *[None] * scan.n_y, *before, *[None] * scan.n_sums
        outputs = [
            GraphOperand(editor.where(masks[0], each.dtype, each.elements, other), each.dtype)
            for each, other in zip(outputs, others, strict=True)
        ]
    n_arguments = scan.n_arguments + has_reset * scan.n_state
    return replace(scan, graph=editor.finish(outputs), n_x=n_x + n_masks, n_arguments=n_arguments)


@functools.lru_cache(256)
def with_constant_state(scan: Scan) -> tuple[Scan, tuple[int, ...]]:
    """Turn the parts of the state that no step changes, such as a source to attend to, into further
    arguments, which are not saved at each step. Return the new scan, and those parts."""
    graph, n_x = scan.graph, scan.n_x
    outputs = scan.results(graph.outputs)
    constant = [i for i, part in enumerate(outputs.state) if input_of(graph, part) == n_x + i]
    if not constant:
        return scan, ()
    editor, kept = GraphEditor(), [i for i in range(scan.n_state) if i not in constant]
    moved: dict[int, Node] = {n_x + old: Input(n_x + new) for new, old in enumerate(kept)}
    moved |= {n_x + old: Argument(scan.n_arguments + new) for new, old in enumerate(constant)}

    def move(number: int, node: Node) -> Elements | None:
        if not (isinstance(node, Input) and node.position in moved):
            return None
        return editor.add(moved[node.position], graph.widths[number], graph.dtypes[number])

    ys, state, sums = scan.results(GraphCopy(editor, graph, move).outputs)
    graph = editor.finish([*ys, *(state[i] for i in kept), *sums])
    n_arguments = scan.n_arguments + len(constant)
    return replace(scan, graph=graph, n_state=len(kept), n_arguments=n_arguments), tuple(constant)


def input_of(graph: RowGraph | GraphEditor, operand: GraphOperand) -> int | None:
    """Return the position of the input that `operand` is, whole and in order, if it is one."""
    number = operand.nodes[0]
    if not isinstance(node := graph.nodes[number], Input) or operand.dtype != graph.dtypes[number]:
        return None
    is_whole = np.array_equal(operand.elements.ravel(), elements_of(number, graph.widths[number]))
    return node.position if is_whole else None
