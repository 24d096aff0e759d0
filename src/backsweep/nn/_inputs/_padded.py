"""Nested input of any shape, brought to the padded, time-first layout of a loop, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from backsweep import _torch
from backsweep.kernels import is_readable, to_device, to_host
from backsweep.nn._inputs._checks import check_not_packed, is_dynamic
from backsweep.nn._inputs._lengths import Lengths, read_lengths, sequence_mask
from backsweep.nn._inputs._nested import map_tensors, tensors_of
from backsweep.nn._inputs._tokens import Resets, read_packed_reset, read_reset


def sizes_of(input: Any, batch_first: bool) -> tuple[int, int]:
    """Return the steps and the batch of `input`."""
    if isinstance(input, PackedSequence):
        return len(input.batch_sizes), int(input.batch_sizes[0])
    shapes = [t.shape for t in ([input] if isinstance(input, Tensor) else tensors_of(input))]
    if not shapes or any(len(shape) < 2 or shape[:2] != shapes[0][:2] for shape in shapes):
        axes = "batch, steps" if batch_first else "steps, batch"
        found = ", ".join(str(list(shape)) for shape in shapes)
        raise ValueError(
            f"input has {f'shape {found}' if shapes else 'no tensor'}, but must be [{axes}, ...], "
            "or several such tensors with the same steps and batch."
        )
    first, second = shapes[0][:2]
    return (second, first) if batch_first else (first, second)


def swap_axes(structure: Any, batch_first: bool) -> Any:
    """Go from time-first to the layout that `batch_first` names, or back."""
    return map_tensors(lambda t: t.transpose(0, 1), structure) if batch_first else structure


def steps_with_any(flags: Tensor | None, steps: int) -> list[bool]:
    """Return which steps may have a flag set. That is all of them if values cannot be read."""
    if flags is None or not _torch.runs_plainly() or not is_readable(flags.device):
        return [True] * steps
    return flags.any(1).tolist()


class PaddedInput:
    """`x` [T, B, ...], with `valid` and `reset`, which are booleans [T, B] or None.

    Masks that the host knows stay there, since reading them from a GPU would wait for it.
    """

    def __init__(
        self, input: Any, lengths: Lengths | None, reset: Resets | None, batch_first: bool
    ) -> None:
        if _torch.is_exported():
            check_not_packed(input)
        self.steps, self.batch = sizes_of(input, batch_first)
        if _torch.is_exporting() and is_dynamic(self.steps):
            raise RuntimeError(
                "A Recurrence is exported as an unrolled loop, so its steps cannot be dynamic. "
                "Make that axis static, export the cell alone, or use an RNN, GRU or LSTM."
            )
        self._batch_first = batch_first
        self._packed: PackedSequence | None = None
        self.valid: Tensor | None = None
        self.reset: Tensor | None = None
        if isinstance(input, PackedSequence):
            self._unpack(input, read_packed_reset(input, lengths, reset))
            return
        first = tensors_of(input)[0]
        self.x, self.device = swap_axes(input, batch_first), first.device
        if lengths is not None:
            counts = to_host(read_lengths(lengths, self.batch, True))
            stays = counts.is_cpu and is_readable(self.device)
            self.valid = sequence_mask(counts, self.steps, counts.device if stays else self.device)
        if reset is not None:
            self.reset = swap_axes(read_reset(reset, first.shape[:2]), batch_first)

    def masks_on(self, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        """Return `valid` and `reset`."""
        valid, reset = self.valid, self.reset
        if valid is not None and reset is not None and valid.device == reset.device != device:
            valid, reset = to_device(torch.stack([valid, reset]), device)  # in one copy
        valid, reset = (m if m is None else to_device(m, device) for m in (valid, reset))
        return valid, reset

    def has_extra_rows(self, has_state: bool, runs_twice: bool) -> bool:
        """Whether a loop may run its cell on padding, or twice at a step."""
        padding = None if self.valid is None else ~self.valid
        resets = self.reset if self.reset is None or has_state else self.reset[1:]
        flags = padding, resets if runs_twice else None
        return any(any(steps_with_any(f, len(f))) for f in flags if f is not None)

    def flipped(self, structure: Any) -> Any:
        """Reverse each row of some tensors [T, B, ...] in time, within its length."""
        if self.valid is None:
            return map_tensors(lambda tensor: tensor.flip(0), structure)
        times = torch.arange(self.steps, device=self.valid.device).unsqueeze(1)
        times = torch.where(self.valid, self.valid.sum(0) - 1 - times, times)
        tokens = (times * self.batch + torch.arange(self.batch, device=times.device)).flatten()

        def flip(tensor: Tensor) -> Tensor:
            index = to_device(tokens, tensor.device)
            return tensor.flatten(0, 1).index_select(0, index).view(tensor.shape)

        return map_tensors(flip, structure)

    def write(self, output: Any) -> Any:
        """Return `output`, [T, B, ...], in the layout of the input."""
        if self._packed is None:
            return swap_axes(output, self._batch_first)
        layout, places = self._packed[1:], self._places
        return map_tensors(lambda t: PackedSequence(t.flatten(0, 1)[places], *layout), output)

    def _unpack(self, input: PackedSequence, reset: Tensor | None) -> None:
        self._packed, self.device = input, input.data.device
        order, ranks, home = input.sorted_indices, input.unsorted_indices, input.batch_sizes.device
        sizes = input.batch_sizes.unsqueeze(1)
        valid = torch.arange(self.batch, device=home) < sizes  # with the rows in packed order
        tokens = torch.where(valid, valid.flatten().cumsum(0).view(valid.shape) - 1, 0)
        if reset is not None:
            reset = reset[to_device(tokens, reset.device)]
        steps, rows = to_device(valid.nonzero(), self.device).unbind(1)
        tokens = to_device(tokens, self.device)
        if order is not None and ranks is not None:
            rows, tokens = order[rows], tokens[:, ranks]
            valid = to_device(valid, self.device)[:, ranks]
            reset = None if reset is None else to_device(reset, self.device)[:, ranks]
        self.x, self.valid, self.reset = input.data[tokens], valid, reset
        self._places = steps * self.batch + rows
