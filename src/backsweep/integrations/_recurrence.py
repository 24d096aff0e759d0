"""A prepared `Recurrence`, which hands Opacus the tape's gradients for all that is in its cell.

Opacus looks no further into a module that owns parameters and has no registered rule. So the layer
claims its cell's parameters, and has no rule: its hooks go to the proxy, and the cell gets none.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backsweep import _torch
from backsweep._dynamo import dynamo_disabled
from backsweep.integrations._checked_loop import CheckedLoop, check_batch_is_first
from backsweep.integrations._spread import UNBATCHED, ProxyOwner, RecordedCall, as_leaves
from backsweep.nn import Recurrence
from backsweep.nn._cells import STANDARD_CELLS
from backsweep.nn._inputs._lengths import Lengths
from backsweep.nn._inputs._nested import filled, map_tensors, tensors_of
from backsweep.nn._inputs._padded import PaddedInput
from backsweep.nn._opacus import USE_THE_TAPE, WITHIN_A_WHOLE, in_prepared_cell, refuse_opacus
from backsweep.nn._recurrence import _is_unchanged
from backsweep.per_sample._tape import record

COMPLEX = (
    "Its noise for a complex parameter has half the variance that its accounting assumes. Store "
    f"the real view, and call torch.view_as_complex where it is used, {USE_THE_TAPE}"
)


def why_unfollowable(layer: Recurrence) -> str | None:
    """Return what in the cell of `layer` would void the guarantee, if anything."""
    for name, _ in layer.named_buffers():
        return (
            f"It refuses buffers, which could keep data without noise, and {name} is one. Make a "
            f"constant a parameter with requires_grad=False, {USE_THE_TAPE}"
        )
    for name, module in layer.named_modules():
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if is_table and (module.max_norm is not None or module.scale_grad_by_freq):
            return (
                f"{name} has max_norm or scale_grad_by_freq, by which one sample's ids change "
                "what the others get. Leave those options out."
            )
    return None


class PrivateRecurrence(ProxyOwner, Recurrence):
    _ran_in_python: bool | None = None  # during a call for the proxy

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return super().parameters()

    def forward(
        self, input: Any, hx: Any = None, *, lengths: Lengths | None = None, reset: Any = None
    ) -> tuple[Any, Any]:
        if self._uses_proxy():
            return self._run_with_proxy(input, hx, lengths, reset)
        if not _torch.has_hooks(self._proxy):  # Opacus may hook a module around it.
            refuse_opacus(self, WITHIN_A_WHOLE)
        # A trace would fire Opacus's hooks on a module that the cell calls but does not own.
        is_traced = self.compiles and self.training and torch.is_grad_enabled()
        with _in_cell() if is_traced else contextlib.nullcontext():
            return super().forward(input, hx, lengths=lengths, reset=reset)

    @dynamo_disabled
    def _run_with_proxy(self, input: Any, hx: Any, lengths: Any, reset: Any) -> tuple[Any, Any]:
        self._check(input)
        padded = PaddedInput(input, lengths, reset, self.batch_first)
        inputs = tensors_of((input, hx))
        leaves = as_leaves(inputs)
        input, hx = filled((input, hx), leaves)
        self._ran_in_python = False
        try:
            with _in_cell(), record(self) as tape:
                if padded.batch:
                    run = self._run_back if self.reverse else self._run
                    output, state = run(input, hx, lengths, reset)
                else:
                    output, state = self._run_empty(input, hx)
            may_couple = self._ran_in_python
        finally:
            del self._ran_in_python
        check_batch_is_first(state, padded.batch)
        results = tensors_of((output, state))
        self._check_captures(results, leaves)
        rows = torch.arange(padded.batch, device=padded.device)
        tokens = padded.write(rows.expand(padded.steps, -1))
        samples = [tokens.data if isinstance(tokens, PackedSequence) else tokens]
        samples = samples * len(tensors_of(output)) + [rows] * len(tensors_of(state))
        if places := [place for place, result in enumerate(results) if result.requires_grad]:
            joined, samples = [results[i] for i in places], [samples[i] for i in places]
            call = RecordedCall(tape, padded.batch, leaves, joined, samples, may_couple)
            for place, result in zip(places, self._join(call, inputs), strict=True):
                results[place] = result
        return filled((output, state), results)  # type: ignore[no-any-return]

    def _run(self, input: Any, hx: Any, lengths: Lengths | None, reset: Any) -> tuple[Any, Any]:
        is_built_in = isinstance(self.cell, STANDARD_CELLS) and _is_unchanged(self.cell)
        if self._ran_in_python is None or is_built_in:
            return super()._run(input, hx, lengths, reset)
        padded = PaddedInput(input, lengths, reset, self.batch_first)
        if not padded.steps:
            return super()._run(input, hx, lengths, reset)  # which says why it cannot
        loop = CheckedLoop(self, self._call, padded, None)
        output, state = loop.run(hx)
        self._ran_in_python = loop.ran_in_python
        return padded.write(output), state

    def _run_empty(self, input: Any, hx: Any) -> tuple[Any, Any]:
        """Find the results' shapes from a made-up row, since few cells can take none."""
        axis = 0 if self.batch_first else 1
        input = map_tensors(lambda x: _with_a_row(x, axis), input)
        output, state = self._run(input, map_tensors(lambda h: _with_a_row(h, 0), hx), None, None)
        check_batch_is_first(state, 1)
        output = map_tensors(lambda y: y.narrow(axis, 0, 0), output)
        return output, map_tensors(lambda h: h[:0], state)

    def _check(self, input: Any) -> None:
        if isinstance(self.cell, STANDARD_CELLS) and isinstance(input, Tensor) and input.ndim == 2:
            raise ValueError(UNBATCHED)
        for name, parameter in self.named_parameters():
            if parameter.requires_grad and parameter.is_complex():
                raise ValueError(f"{name} cannot be trained by Opacus. {COMPLEX}")

    def _check_captures(self, results: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
        """Raise if a gradient would go anywhere but to the inputs and the cell's parameters."""
        known = {id(each) for each in (None, *leaves, *self.parameters())}
        roots = (_torch.edge_of(result)[0] for result in results if result.requires_grad)
        if any(id(_torch.leaf_of(node)) not in known for node in _torch.walk(roots)):
            raise ValueError(
                "The cell uses a tensor that requires grad, and is neither its parameter, its "
                "input nor its state, so Opacus would miss that gradient. Register a parameter in "
                f"the cell, and pass an activation as a part of input or hx, {USE_THE_TAPE}"
            )


@contextlib.contextmanager
def _in_cell() -> Iterator[None]:
    token = in_prepared_cell.set(True)
    try:
        yield
    finally:
        in_prepared_cell.reset(token)


def _with_a_row(empty: Tensor, axis: int) -> Tensor:
    row = empty.new_zeros(*empty.shape[:axis], 1, *empty.shape[axis + 1 :])
    return torch.cat([empty, row], axis)
