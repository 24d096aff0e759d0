"""What a back end is given: a kernel's body, with the tensors and functions that it runs on."""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep.compiler.autodiff._bound_function import BoundFunction
from backsweep.compiler.autodiff._forward_mode import differentiate
from backsweep.compiler.autodiff._tables import KernelTable
from backsweep.compiler.ir._builder import Buffer, KernelBuilder, Matrix
from backsweep.compiler.ir._dead_code import eliminate_dead_code
from backsweep.compiler.ir._graph import RowGraph
from backsweep.compiler.ir._program import ScalarProgram

Body: TypeAlias = Callable[
    [KernelBuilder, Any, Mapping[str, Buffer], Sequence[BoundFunction]], None
]
Key: TypeAlias = str | tuple[str, int]  # a tensor's name; or that and a bit for each direction


class Function(NamedTuple):
    """A graph, and the names of the tensors that it captures."""

    graph: RowGraph
    arguments: Sequence[str]
    weights: Sequence[str]

    @property
    def captures(self) -> list[str]:
        return [*self.arguments, *self.weights]


class Binding(NamedTuple):
    """One buffer of a kernel, or the three of a matrix that the rows share.

    Attributes:
        shape: of one row's entry, or of a weight.
        rank: of the tensor, without any axis of groups.
    """

    key: Key
    role: Literal["value", "gradient", "matrix", "trained matrix"]
    dtype: torch.dtype
    shape: tuple[int, ...]
    rank: int
    index_axis: int | None
    is_weight: bool


class KernelSpec(NamedTuple):
    """`body(builder, settings, buffers by name, functions)` must depend on nothing else.

    A kernel runs on `groups` times `batch` rows, and serves any number of either.

    Attributes:
        settings: with a `repr` that is the same in every process.
        tensors: [B or 1] or [B or 1, n]. A weight is [k, m], or [B or 1, k, m] to have a gradient
            for each row. Under a pair is a derivative of the tensor of that name, to be read or
            written. A tensor that has any is not written itself.
        indexed: the names of those that have an axis of any length, before the rows (0) or after.
            A function's tables are among them.
        grouped: the keys of those that have an axis of groups in front.
        wanted: the captured tensors whose gradients a launch returns, with any axis of groups.
        order: in how many directions the kernel is differentiated, in forward mode. The gradients
            are then derivatives in all of those.
    """

    title: str
    body: Body
    settings: Hashable
    batch: int
    dtype: torch.dtype  # of most of the work
    tensors: Mapping[Any, Tensor]
    indexed: Mapping[str, int]
    functions: Sequence[Function]
    groups: int | None = None
    grouped: Container[Key] = ()
    wanted: Container[str] = ()
    order: int = 0

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    def bindings(self) -> Iterator[Binding]:
        weights = {name for each in self.functions for name in each.weights}
        differentiated = {key[0] for key in self.tensors if isinstance(key, tuple)}
        for key, tensor in self.tensors.items():
            name, has_groups = key if isinstance(key, str) else key[0], key in self.grouped
            rank, axis = tensor.ndim - has_groups, self.indexed.get(name)
            is_weight = name in weights
            shape = tensor.shape[-2 if is_weight else has_groups + 1 + (axis is not None) :]
            binding = Binding(key, "value", tensor.dtype, tuple(shape), rank, axis, is_weight)
            is_wanted = key in self.wanted
            if is_weight and key == name and not has_groups:
                # Unless each row needs a gradient of its own, they are summed as they are made.
                is_summed = rank == 2 and self.groups is None and not self.order
                yield binding._replace(
                    role="trained matrix" if is_wanted and is_summed else "matrix"
                )
                if is_summed or not (is_wanted or name in differentiated):
                    continue
            yield binding
            if is_wanted:
                yield binding._replace(role="gradient")

    def signature(self) -> Hashable:
        """Return all that decides the code."""
        graphs = (function.graph.digest for function in self.functions)
        buffers = (each[:4] for each in self.bindings())
        body = self.body.__module__, self.body.__qualname__
        return *body, self.settings, self.dtype, self.order, *graphs, *buffers

    def lower(self) -> ScalarProgram:
        """Run the body on symbolic tensors. Buffers are numbered in the order of `bindings`."""
        builder = KernelBuilder(is_differentiable=self.order > 0)
        buffers, gradients, matrices = dict[Any, Buffer](), dict[Any, Buffer](), dict[Any, Matrix]()
        for key, role, dtype, shape, _, _, is_weight in self.bindings():
            row = (shape[0] * shape[1],) if is_weight else shape
            if role == "value":
                buffers[key] = builder.buffer(row, dtype)
            elif role == "gradient":
                gradients[key] = builder.buffer(row, torch.float64)
            else:
                matrices[key] = builder.matrix(torch.Size(shape), key in self.wanted)

        def matrix(name: str) -> Matrix:
            shape, is_trained = self.tensors[name].shape[-2:], name in self.wanted
            found = matrices.get(name, Matrix(builder.program, [None] * 3, shape, is_trained))
            return found._replace(own=buffers[name].load()) if name in buffers else found

        def bound(function: Function) -> BoundFunction:
            totals = {n: gradients[x] for n, x in enumerate(function.captures) if x in gradients}
            arguments = [
                KernelTable(buffers[x], totals.pop(n, None))
                if x in self.indexed
                else buffers[x].load()
                for n, x in enumerate(function.arguments)
            ]
            weights = map(matrix, function.weights)
            return BoundFunction(builder, function.graph, arguments, list(weights), totals)

        with torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
            functions = list(map(bound, self.functions))
            named = {key: each for key, each in buffers.items() if isinstance(key, str)}
            self.body(builder, self.settings, named, functions)
            for function in functions:
                function.store_gradients()
            tangents = {(x.number, 2**self.order - 1): x.number for x in gradients.values()}
            for key in buffers.keys() - named.keys():
                tangents[buffers[key[0]].number, key[1]] = buffers[key].number
            differentiate(builder.program, self.order, tangents)
        builder.program.finish()
        eliminate_dead_code(builder.program)
        return builder.program
