"""The adjoint and the tangent of a scan, each a scan again, which gives every order.

    primal      adjoint, backwards in time      tangent
    x           y                               x
    state       state                           state
    argument    sum                             argument
    weight      two ys, multiplied outside      weight

Weights' gradients stay outside, as two factors for each token, from which the tape can also form
each sample's. The tangent is the transpose of the adjoint's step.

Tensors are named by their places in a *pool*: the primal's inputs, its results, and then the given
cotangents or tangents, as many as there are results or inputs.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from backsweep.compiler._threads import outside_modes
from backsweep.compiler.autodiff._reverse import ALWAYS, Cotangent, Pullback
from backsweep.compiler.autodiff._saving import SavingScan
from backsweep.compiler.ir import _graph
from backsweep.compiler.ir._editor import GraphCopy, GraphEditor
from backsweep.compiler.ir._graph import Argument, Input, Node
from backsweep.compiler.ir._operands import Elements, GraphOperand
from backsweep.compiler.ir._scan import Scan, input_of


class Factors(NamedTuple):
    """A term of a weight's gradient: the sum over tokens and lines of `outer(left, right)`.

    Both are places in the pool, which the adjoint's results extend.
    """

    weight: int  # among the primal's inputs
    left: int
    right: int
    lines: tuple[int, ...]  # of a token: [groups] or [blocks, groups]
    is_lookup: bool  # so that `left` holds the numbers of rows


class LinearScan(NamedTuple):
    """A scan that is linear in the given cotangents or tangents.

    Attributes:
        inputs: the place in the pool of each input. A part of the state may be None there, for
            zero. If `has_flags`, one more part says which of the others are not.
        results: for a gradient or a tangent of the primal, by position, the result that holds it.
    """

    scan: Scan
    inputs: tuple[int, ...]
    has_flags: bool
    results: Mapping[int, int]
    factors: Sequence[Factors] = ()


@functools.lru_cache(1024)
def reached(scan: Scan, steps: int, used: frozenset[int]) -> frozenset[int]:
    """Return the inputs that get a gradient from the `used` results, in so many steps."""
    parts, to_result = set(range(scan.n_x, scan.n_x + scan.n_state)), scan.n_y - scan.n_x
    every_step = {i for i in used if i - to_result not in parts}
    found, latest = set[int](), set[int]()
    for _ in range(steps):
        latest = set().union(*(scan.sources[i] for i in used))
        found |= latest
        if (before := frozenset(every_step | {i + to_result for i in latest & parts})) == used:
            break
        used = before
    return frozenset((found - parts) | (latest & parts))


def _carried(scan: Scan, given: Iterable[int], wanted: Iterable[int]) -> list[int]:
    """Return the parts of the state that lie between `wanted` inputs and `given` results."""
    varied, behind = set(wanted), set[int]().union(*(scan.sources[i] for i in given))
    parts = range(scan.n_state)
    behind |= {scan.n_x + i for i in parts if scan.n_y + i in given}
    for _ in parts:
        varied |= {scan.n_x + i for i in parts if varied & scan.sources[scan.n_y + i]}
        behind = behind.union(
            *(scan.sources[scan.n_y + i] for i in parts if scan.n_x + i in behind)
        )
    return [i for i in parts if scan.n_x + i in varied & behind]


def _as_sources(scan: Scan, positions: Iterable[int]) -> dict[int, tuple[str, int]]:
    """Name some of a scan's inputs as its graph does."""
    kinds = sorted(scan.offsets.items(), key=lambda pair: pair[1])
    return {p: [(kind, p - first) for kind, first in kinds if p >= first][-1] for p in positions}


class _Derivation:
    """Builds a `LinearScan`. Until `finish`, an input's position is its place in the pool."""

    def __init__(self, primal: SavingScan) -> None:
        self.primal, self.scan, self.editor = primal, primal.scan, GraphEditor()
        self.n_inputs = len(self.scan.ranks)
        self.first_given = self.n_inputs + len(self.scan.graph.outputs)
        self.flags_place = self.first_given + max(self.n_inputs, len(self.scan.graph.outputs))
        self.arguments = list(range(self.scan.offsets["argument"], self.scan.offsets["weight"]))
        self.weights = list(range(self.scan.offsets["weight"], self.n_inputs))
        self.weight_ranks = list(self.scan.weight_ranks)
        self.ys: dict[str, GraphOperand] = {}
        self.sums: dict[str, GraphOperand] = {}

    def saved_value(self, editor: GraphEditor, number: int, _: Node) -> Elements | None:
        if number not in self.primal.nodes:
            return None
        graph, place = self.scan.graph, self.primal.saved[self.primal.nodes.index(number)]
        return editor.add(Input(self.n_inputs + place), graph.widths[number], graph.dtypes[number])

    def given(self, position: int, width: int, dtype: torch.dtype, is_argument: bool) -> Elements:
        if not is_argument:
            return self.editor.add(Input(self.first_given + position), width, dtype)
        self.arguments.append(self.first_given + position)
        return self.editor.add(Argument(len(self.arguments) - 1), width, dtype)

    def flags(self, count: int) -> list[int]:
        return self.editor.add(Input(self.flags_place), count, torch.bool).tolist() if count else []

    def finish(
        self, state: Mapping[int, tuple[Cotangent | None, GraphOperand]], reverse: bool
    ) -> tuple[Scan, tuple[int, ...], bool]:
        """`state` has the next value of each part, and its layout, by its place in the pool."""
        editor = self.editor
        parts = [_or_zero(value, like) for value, like in state.values()]
        outputs = [*self.ys.values(), *parts, *self.sums.values()]
        used = _inputs_used(editor, outputs)
        if has_flags := self.flags_place in used:
            true = int(editor.pointwise("bitwise_not", torch.bool, np.zeros(1, np.int64))[0])
            flags = np.array([0 if value is None else value.flag for value, _ in state.values()])
            flags[flags == ALWAYS] = true
            outputs.insert(len(self.ys) + len(parts), GraphOperand(flags, torch.bool))
            used = _inputs_used(editor, outputs)
        xs = sorted(used - {*state, self.flags_place}) or [0]
        assert all(x < self.scan.n_x or x >= self.n_inputs for x in xs), "A state was not saved."
        places = [*xs, *state, *[self.flags_place] * has_flags]
        for number, node in enumerate(editor.nodes):
            if isinstance(node, Input) and node.position in places:
                editor.nodes[number] = Input(places.index(node.position))
        counts = len(xs), len(places) - len(xs), len(self.arguments)
        scan = Scan(editor.finish(outputs), *counts, (*self.weight_ranks,), len(self.sums), reverse)
        return scan, (*xs, *state, *self.arguments, *self.weights), has_flags


def _or_zero(value: Cotangent | None, like: GraphOperand) -> GraphOperand:
    return like.holding(np.zeros_like(like.elements) if value is None else value.elements)


def _inputs_used(editor: GraphEditor, outputs: Sequence[GraphOperand]) -> set[int]:
    nodes = (editor.nodes[number] for number in editor.used_by(outputs))
    return {node.position for node in nodes if isinstance(node, Input)}


def _place_in(outputs: dict[str, GraphOperand], operand: GraphOperand) -> int:
    """Add `operand`, unless an equal output is there: two biases often have one gradient."""
    flat = GraphOperand(operand.elements.ravel(), operand.dtype)
    outputs.setdefault(repr(flat), flat)
    return list(outputs).index(repr(flat))


def _layouts(scan: Scan) -> dict[tuple[str, int], GraphOperand]:
    """Return zeros like each input and argument that the graph reads."""
    graph = scan.graph
    return {
        (type(node).__name__.lower(), node.position): GraphOperand(np.zeros(n, np.int64), dtype)
        for node, n, dtype in zip(graph.nodes, graph.widths, graph.dtypes, strict=True)
        if isinstance(node, Input | Argument)
    }


@functools.lru_cache(256)
def adjoint_of(primal: SavingScan, given: frozenset[int], wanted: frozenset[int]) -> LinearScan:
    """Return the scan from the cotangents of the `given` results to `wanted` inputs' gradients."""
    return outside_modes(_adjoint, primal, given, wanted)


def _adjoint(primal: SavingScan, given: frozenset[int], wanted: frozenset[int]) -> LinearScan:
    new, scan = _Derivation(primal), primal.scan
    editor, outputs, n_x, n_y = new.editor, scan.graph.outputs, scan.n_x, scan.n_y
    parts, layouts = _carried(scan, given, wanted), _layouts(scan)
    flags = {n_y + i: flag for i, flag in zip(parts, new.flags(len(parts)), strict=True)}
    seeds = []
    for i, output in enumerate(outputs):
        is_sum = i >= n_y + scan.n_state
        if i in flags or (i in given and (i < n_y or is_sum)):
            elements = new.given(i, output.elements.size, output.dtype, is_sum)
            seeds.append((output, Cotangent(elements, flags.get(i, ALWAYS))))
    sources = _as_sources(scan, wanted | {n_x + i for i in parts})
    copy = GraphCopy(editor, scan.graph, functools.partial(new.saved_value, editor))
    pullback = Pullback(copy, seeds, set(sources.values()))

    gradients = {
        position: _or_zero(pullback.found[source], layouts[source])
        for position, source in sorted(sources.items())
        if source in pullback.found
    }
    results = {p: _place_in(new.ys, each) for p, each in gradients.items() if p < n_x}
    first_result = new.first_given + len(outputs)

    def place_of(factor: GraphOperand) -> int:
        known = input_of(editor, factor)
        is_at_hand = known is not None and known not in (new.first_given + i for i in flags)
        return known if is_at_hand else first_result + _place_in(new.ys, factor)  # type: ignore[return-value]

    factors = []
    for node, cotangent, flag in pullback.uses:
        operand, is_lookup = node.operand, isinstance(node, _graph.Lookup)
        if flag != ALWAYS and not is_lookup:  # It may be infinite where it has no cotangent.
            operand = operand.holding(editor.where(flag, operand.dtype, operand.elements))
        pair = place_of(operand), place_of(cotangent)
        pair = pair[::-1] if getattr(node, "is_transposed", False) else pair
        weight = scan.offsets["weight"] + node.position
        factors.append(Factors(weight, *pair, cotangent.shape[:-1], is_lookup))
    sums = {p: _place_in(new.sums, x) for p, x in gradients.items() if p >= n_x + scan.n_state}
    state = {
        new.first_given + n_y + i: (pullback.found.get(("input", n_x + i)), outputs[n_y + i])
        for i in parts
    }
    adjoint, inputs, has_flags = new.finish(state, not scan.reverse)
    results |= {n_x + part: adjoint.n_y + i for i, part in enumerate(parts)}
    results |= {position: adjoint.n_y + adjoint.n_state + i for position, i in sums.items()}
    return LinearScan(adjoint, inputs, has_flags, results, factors)


@functools.lru_cache(256)
def tangent_of(primal: SavingScan, given: frozenset[int]) -> LinearScan:
    """Return the scan from the tangents of the `given` inputs to those of the results."""
    return outside_modes(_tangent, primal, given)


def _tangent(primal: SavingScan, given: frozenset[int]) -> LinearScan:
    new, scan = _Derivation(primal), primal.scan
    editor, outputs, n_x, n_y = new.editor, scan.graph.outputs, scan.n_x, scan.n_y
    parts = _carried(scan, range(len(outputs)), given)
    sources = _as_sources(scan, given | {n_x + i for i in parts})

    # One step's vjp, of cotangents that are never computed.
    step, first_seed = GraphEditor(), new.flags_place + 1
    seeds = [
        (each, Cotangent(step.add(Input(first_seed + i), each.elements.size, each.dtype)))
        for i, each in enumerate(outputs)
        if scan.sources[i]
    ]
    copy = GraphCopy(step, scan.graph, functools.partial(new.saved_value, step))
    vjp, layouts = Pullback(copy, seeds, set(sources.values())), _layouts(scan)
    varied = {p: source for p, source in sorted(sources.items()) if source in vjp.found}
    gradients = [_or_zero(vjp.found[source], layouts[source]) for source in varied.values()]
    factors = [each for use in vjp.uses for each in (use.node.operand, use.cotangent)]
    copy = GraphCopy(editor, graph := step.finish([*gradients, *factors]), lambda *_: None)

    flags = {n_x + i: flag for i, flag in zip(parts, new.flags(len(parts)), strict=True)}
    seeds = []
    for p, output in zip(varied, graph.outputs, strict=False):
        elements = new.given(p, output.elements.size, output.dtype, p >= n_x + scan.n_state)
        seeds.append((output, Cotangent(elements, flags.get(p, ALWAYS))))
    for i, use in zip(range(len(gradients), len(graph.outputs), 2), vjp.uses, strict=True):
        new.weights.append(new.first_given + scan.offsets["weight"] + use.node.position)
        new.weight_ranks.append(scan.weight_ranks[use.node.position])
        product = use.node._replace(operand=copy.outputs[i], position=len(new.weights) - 1)
        change = editor.add(product, use.cotangent.elements.size, use.cotangent.dtype)
        seeds.append((graph.outputs[i + 1], Cotangent(change)))
    found = Pullback(copy, seeds, {("input", first_seed + i) for i in range(len(outputs))}).found

    tangents = {position - first_seed: value for (_, position), value in sorted(found.items())}
    operands = {i: _or_zero(value, outputs[i]) for i, value in tangents.items()}
    if any(position >= first_seed for position in _inputs_used(editor, [*operands.values()])):
        raise RuntimeError(
            "Forward mode cannot follow this cell: the backward pass of an autograd.Function in it "
            "is not linear in its gradient, as when it clips that. Use reverse mode."
        )
    # A result may be changed in place, so none shares its tangent with another.
    for i in sorted(operands):
        if not n_y <= i < n_y + scan.n_state:
            (new.ys if i < n_y else new.sums)[str(i)] = operands[i]
    state = {new.first_given + n_x + i: (tangents.get(n_y + i), outputs[n_y + i]) for i in parts}
    tangent, inputs, has_flags = new.finish(state, scan.reverse)
    results = {int(i): place for place, i in enumerate(new.ys)}
    results |= {n_y + part: tangent.n_y + i for i, part in enumerate(parts)}
    results |= {int(i): tangent.n_y + tangent.n_state + place for place, i in enumerate(new.sums)}
    return LinearScan(tangent, inputs, has_flags, results)
