"""One time step of a stack of layers on a CPU, as one autograd node.

Each layer is a sweep of one step, launched on addresses, as Python would cost more than the step.
A backward pass that is batched, or builds a graph, takes the differentiable sweeps instead.
Tangents, transforms and projections have no rule.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.kernels import CELLS, Schedule, SweepInputs, input_side, thread_count
from backsweep.recurrence._autocast import without_autocast
from backsweep.recurrence._linearization import forward_gradients, primals_of
from backsweep.recurrence._operators import SweepConfig, Tensors
from backsweep.recurrence._rules import AdjointSweep, ForwardSweep

_WEIGHTS = 4  # of a layer


class FusedStep:
    """The step of one kind and size of stack.

    Args:
        cpu: `kernels.cpu`.
        sizes: layers; B, which is not zero; I; and H.
    """

    def __init__(self, cpu: ModuleType, mode: str, dtype: torch.dtype, *sizes: int) -> None:
        self._layers, rows, inputs, units = sizes
        self.config, self.cell = SweepConfig(mode, "auto", dtype, rows, False), CELLS[mode]
        self._cpu, self._inputs = cpu, [inputs] + [units] * (self._layers - 1)
        self._h, self._z = (rows, units), (rows, self.cell.blocks * units)
        self.weight_hh = dtype, (self.cell.gates * units, units)
        self._size = rows * units * dtype.itemsize
        self._kernels: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self, reset: Tensor | None, x: Tensor, *operands: Tensor | None
    ) -> Sequence[Tensor]:
        """Return `y` [B, H], the next `h`, and an LSTM's next `c`. Every tensor is contiguous.

        Args:
            reset: booleans [B], the rows that start from zeros.
            x: [B, I].
            operands: `h` and an LSTM's `c`, [layers, B, H], and then each layer's four weights.
        """
        if not torch.is_grad_enabled():
            return self.forward(None, reset, x, *operands)
        reset = None if reset is None else reset.clone()  # The caller may write to theirs.
        results: Sequence[Tensor] = _torch.apply_untransformed(
            _StepFunction, self, reset, x, *operands
        )
        return results

    def new_record(self, like: Tensor) -> Tensor:
        """Return room for each layer's `y`, entering `h` and `c`, and `z`."""
        return like.new_empty((self._layers, 3 + self.cell.blocks, *self._h))

    def forward(self, record: Tensor | None, *tensors: Any) -> Sequence[Tensor]:
        reset, x, h, c, *weights = _addresses(tensors)
        size, carries, last = self._size, self.cell.carries, self._layers - 1
        y, h_out = tensors[1].new_empty(self._h), torch.empty_like(tensors[2])
        results = (y, h_out, torch.empty_like(h_out)) if c else (y, h_out)
        h_n, c_n = h_out.data_ptr(), c and results[-1].data_ptr()
        at = 0 if record is None else record.data_ptr()
        for depth in range(self._layers):
            own, c_0 = _of_layer(weights, depth), c or h * carries  # A GRU's carry is its h.
            out = y.data_ptr() if depth == last else at
            kept = (at + 3 * size, at + size, carries * (at + 2 * size)) if at else (0, 0, 0)
            self._launch("forward", depth, [0, reset, 0, x, *own, 0, h, c_0, out, h_n, c_n, *kept])
            x, h, h_n, c, c_n = h_n, h + size, h_n + size, c and c + size, c and c_n + size
            at = at and at + (3 + self.cell.blocks) * size
        return results

    def backward(self, saved: Sequence[Any], cotangents: Tensors, wanted: Sequence[bool]) -> Any:
        """Return the gradients of `x`, `h`, the carry and the weights, from contiguous tensors."""
        record, reset, x, _, _, *weights = saved
        size, cell, like = self._size, self.cell, saved[3]
        of_h, of_c = torch.empty_like(like), torch.empty_like(like) if cell.carries else None
        of_z, of_y = x.new_empty(self._z), cotangents[0]
        of_weights: list[Tensor | None] = []
        start, flags, *states = _addresses((record, reset, *cotangents[1:], of_h, of_c))
        for depth in reversed(range(self._layers)):
            own, step = _of_layer(weights, depth), (3 + cell.blocks) * size
            at, (h_n, c_n, h_0, c_0) = (
                start + depth * step,
                [s and s + depth * size for s in states],
            )
            y, z = 0 if of_y is None else of_y.data_ptr(), of_z.data_ptr()
            primals = at + 3 * size, cell.carries * (at + 2 * size), own[1].data_ptr(), 0
            given, results = (y, h_n, c_n, 0, 0, 0), (z, 0, 0, h_0, c_0)
            self._launch("adjoint", depth, [0, flags, 0, *primals, *given, *results])
            new = [None] * _WEIGHTS
            if any(wants := _of_layer(wanted[3:], depth)):
                form = cell, x.itemsize, *self._h, self._inputs[depth], self._h[1]
                below = at - step if depth else x.data_ptr()
                new = self._cpu.weight_sums(*form)(x, z, below, at + size)
            of_weights[:0] = [each if want else None for each, want in zip(new, wants, strict=True)]
            of_y = None
            if depth or wanted[0]:
                with without_autocast(x.device):
                    of_y = input_side(cell, of_z).mm(own[0])
        return of_y, of_h, of_c, *of_weights

    def _launch(self, name: str, depth: int, addresses: list[int]) -> None:
        key = name, depth, thread_count(), *map(bool, addresses)
        if (launch := self._kernels.get(key)) is None:
            h, z, inputs = self._h, self._z, self._inputs[depth]
            gates, trajectory = self.cell.gates * h[1], (h, h, h, z, h, h)
            weights = (gates, inputs), (gates, h[1]), (gates,), (gates,), ()
            if name == "forward":
                shapes = [(h[0], inputs), *weights, h, h, *trajectory]
            else:
                shapes = [z, h, weights[1], (), *trajectory, z, h, h, h, h]
            pairs = zip([h[:1]] * len(Schedule._fields) + shapes, addresses, strict=True)
            present = [shape if address else None for shape, address in pairs]
            launch = self._cpu.launch_for(name, self.cell, self.config.precision.itemsize, present)
            self._kernels[key] = launch
        launch(addresses)


class _StepFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: FusedStep, *tensors: Any) -> Tensors:
        ctx.step, record = step, step.new_record(tensors[1])
        ctx.save_for_backward(record, *tensors)
        ctx.set_materialize_grads(False)
        return step.forward(record, *tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        step, saved, wanted = ctx.step, ctx.saved_tensors, ctx.needs_input_grad[2:]
        cotangents, (x, _, c, *weights) = (*cotangents, None)[:3], saved[2:]
        matrices = weights[1::_WEIGHTS]  # The model may have been converted since the step.
        if (
            not torch.is_grad_enabled()
            and _torch.are_bare((*cotangents, *matrices))
            and all((w.dtype, w.shape) == step.weight_hh and w.is_contiguous() for w in matrices)
        ):
            given = [each if each is None else each.contiguous() for each in cotangents]
            of_x, of_h, of_c, *of_weights = step.backward(saved, given, wanted)
        else:
            with without_autocast(x.device):
                of_x, of_h, of_c, *of_weights = _in_sweeps(step, saved, cotangents, wanted)
        if c is None and of_c is not None:
            of_h, of_c = of_h + of_c, None
        return None, None, of_x, of_h, of_c, *of_weights


def _in_sweeps(
    step: FusedStep, saved: Sequence[Any], cotangents: Tensors, wanted: Sequence[bool]
) -> Any:
    """Do what `FusedStep.backward` does, in operations that have every derivative."""
    (_, reset, x, h, c, *weights), cell = saved, step.cell
    schedule, sweeps = Schedule(None, reset, None), []
    carry = h if c is None and cell.carries else c
    for depth in range(len(h)):
        state = h[depth], None if carry is None else carry[depth]
        inputs = SweepInputs._make([x, *_of_layer(weights, depth), None, *state])
        sweeps.append((inputs, ForwardSweep.run(step.config.recording(), schedule, inputs)))
        x = sweeps[-1][1].y
    of_y = cotangents[0]
    layers: list[Any] = []
    for depth, (inputs, result) in reversed(list(enumerate(sweeps))):
        given = of_y, *(t if t is None else t[depth] for t in cotangents[1:]), None, None, None
        adjoint = AdjointSweep.run(step.config, schedule, primals_of(inputs, result), given)
        wants = depth or wanted[0], *_of_layer(wanted[3:], depth), False, True, True
        of_y, *others = forward_gradients(cell, inputs, result, adjoint, SweepInputs._make(wants))
        layers.insert(0, others)
    *_, of_h, of_c = zip(*layers, strict=True)
    of_weights = (each for layer in layers for each in layer[:_WEIGHTS])
    return of_y, torch.stack(of_h), torch.stack(of_c) if cell.carries else None, *of_weights


def _of_layer(values: Sequence[Any], depth: int) -> Sequence[Any]:
    return values[_WEIGHTS * depth : _WEIGHTS * (depth + 1)]


def _addresses(tensors: Tensors) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
