"""Batched, unbatched and packed input, flattened to the tokens that the kernels take, and back."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from backsweep._torch import is_exporting, unrelated_view
from backsweep.kernels import Schedule, to_device, to_host
from backsweep.nn._inputs._checks import check_tensor
from backsweep.nn._inputs._lengths import Lengths, read_lengths, sequence_mask

Resets: TypeAlias = Tensor | PackedSequence

MAX_TOKENS = 2**31 - 1


class Restart(NamedTuple):
    """A `reset=` that puts rows back to `state`, not to zeros. `Stateful` makes it."""

    flags: Any  # as `reset=`; in a `TokenInput` they are [N], on any device
    state: list[Tensor]  # each [layers, B, width]; for a user's cell, the tensors of its state


class TokenInput(NamedTuple):
    """A batch as the kernels take it, and what it takes to answer in the caller's layout.

    In an exported program time and batch stay two axes, as merging them would constrain them.
    """

    tokens: Tensor  # [N, I], time-major
    schedule: Schedule
    steps: int
    batch: int
    batched: bool = True
    batch_first: bool = False
    packed: PackedSequence | None = None
    lengths: Tensor | None = None  # [B] int64, on any device
    restart: Restart | None = None

    def write_output(self, tokens: Tensor) -> Tensor | PackedSequence:
        if self.packed is not None:
            return PackedSequence(tokens, *self.packed[1:])
        if not self.batched:
            return tokens.squeeze(1) if tokens.ndim == 3 else tokens
        if tokens.ndim == 3:  # A later view of transposed strides would fix a batch of 1.
            dense = torch.contiguous_format
            return tokens.transpose(0, 1).clone(memory_format=dense) if self.batch_first else tokens
        shape = self.steps, self.batch, tokens.shape[1]
        if not self.batch_first:
            return unrelated_view(tokens, shape)
        output = tokens.view(shape).transpose(0, 1)
        return unrelated_view(output, output.shape)

    def sort_rows(self, state: list[Tensor]) -> list[Tensor]:
        """Return the parts of a state, each [layers, B, width], with rows in the kernels' order."""
        if self.packed is None or self.packed.sorted_indices is None:
            return state
        return [part.index_select(1, self.packed.sorted_indices) for part in state]

    def write_state(self, state: Tensor) -> Tensor:
        if self.packed is not None and self.packed.unsorted_indices is not None:
            return state.index_select(1, self.packed.unsorted_indices)
        return state if self.batched else state.squeeze(1)


def read_tokens(
    input: Tensor | PackedSequence,
    lengths: Lengths | None,
    reset: Resets | Restart | None,
    input_size: int,
    batch_first: bool,
    exported: bool = False,
) -> TokenInput:
    if isinstance(reset, Restart):
        layout = read_tokens(input, lengths, None, input_size, batch_first)
        return layout._replace(restart=reset._replace(flags=_token_flags(input, reset, layout)))
    if isinstance(input, PackedSequence):
        return _read_packed(input, lengths, reset, input_size)
    if check_tensor("input", input).ndim not in (2, 3):
        axes = "batch, steps" if batch_first else "steps, batch"
        raise ValueError(
            f"input has shape {list(input.shape)}, but must have 3 dimensions, [{axes}, features], "
            "or 2 for a single sequence, [steps, features]."
        )
    check_size(input, input_size)
    batched = input.ndim == 3
    x = (input.transpose(0, 1) if batch_first else input) if batched else input.unsqueeze(1)
    (steps, batch, _), tokens = x.shape, x if exported else x.flatten(0, 1)
    counts = valid = flags = None
    if lengths is not None:
        counts = to_host(read_lengths(lengths, batch, batched))  # Their check needs them there.
        valid = sequence_mask(counts, steps, input.device)
        valid = valid if exported else valid.flatten()
        # The kernels skip padding, but weight gradients multiply it by zero, and NaN survives that.
        tokens = torch.where(valid.unsqueeze(-1), tokens, 0)
    if reset is not None:
        flags = to_device(read_reset(reset, input.shape[:-1]), input.device)
        flags = (flags.t() if batch_first else flags).flatten()
    schedule = Schedule(valid, flags, None)
    return TokenInput(tokens, schedule, steps, batch, batched, batch_first, lengths=counts)


def _token_flags(input: Any, restart: Restart, layout: TokenInput) -> Tensor | None:
    if layout.packed is None:
        flags = read_reset(restart.flags, input.shape[:-1])
        return (flags.t() if layout.batch_first else flags).flatten()
    return read_packed_reset(input, None, restart.flags)


def _read_packed(
    input: PackedSequence, lengths: Lengths | None, reset: Resets | None, input_size: int
) -> TokenInput:
    data, batch_sizes, order, _ = input
    if data.ndim != 2 or batch_sizes.ndim != 1 or not len(batch_sizes):
        raise ValueError(
            f"The PackedSequence has data of shape {list(data.shape)} and batch_sizes of shape "
            f"{list(batch_sizes.shape)}, but they must have 2 dimensions and 1. "
            "Pack sequences of shape [steps, features]."
        )
    check_size(data, input_size)
    flags = read_packed_reset(input, lengths, reset)
    flags = None if flags is None else to_device(flags, data.device)
    batch = int(batch_sizes[0]) if order is None else len(order)
    schedule = Schedule(None, flags, batch_sizes.long())
    return TokenInput(data, schedule, len(batch_sizes), batch, packed=input)


def read_packed_reset(
    input: PackedSequence, lengths: Lengths | None, reset: Resets | None
) -> Tensor | None:
    """Check the options that come with packed input, and return a flag for each token."""
    if lengths is not None:
        raise ValueError(
            "A PackedSequence has its own lengths. Leave lengths= out, or pad the input."
        )
    if isinstance(reset, PackedSequence):
        if not _packed_alike(input, reset):
            raise ValueError("reset is packed differently from input. Pack both with one lengths.")
        reset = reset.data
    return None if reset is None else read_reset(reset, input.data.shape[:1])


def _packed_alike(first: PackedSequence, second: PackedSequence) -> bool:
    def order(packed: PackedSequence) -> list[int]:
        indices = packed.sorted_indices
        return list(range(packed.batch_sizes[0])) if indices is None else indices.tolist()

    return torch.equal(first.batch_sizes, second.batch_sizes) and (
        first.sorted_indices is second.sorted_indices or order(first) == order(second)
    )


def check_size(input: Tensor, input_size: int) -> None:
    if input.shape[-1] != input_size:
        raise ValueError(
            f"input has {input.shape[-1]} features (shape {list(input.shape)}), but the layer has "
            f"input_size={input_size}. Put the features on the last axis, or change input_size."
        )
    # The limit is the kernels', and would bound the dynamic sizes of an exported program.
    if not is_exporting() and input.numel() // input_size > MAX_TOKENS:
        raise ValueError(
            f"input has shape {list(input.shape)}, but steps times batch may be at most "
            f"{MAX_TOKENS}. Split it, and pass the state from one call to the next."
        )


def read_reset(reset: object, shape: torch.Size) -> Tensor:
    flags = check_tensor("reset", reset)
    if flags.dtype != torch.bool:
        raise ValueError(
            f"reset has dtype {flags.dtype}, but must hold booleans. Pass reset.bool()."
        )
    if flags.shape != shape:
        raise ValueError(
            f"reset has shape {list(flags.shape)}, but must be laid out like the input without its "
            f"feature axis: {list(shape)}."
        )
    return flags
