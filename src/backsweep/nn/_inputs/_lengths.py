"""`lengths=`, turned into a mask of the steps that count."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._devices import is_capturing
from backsweep.kernels import send

Lengths: TypeAlias = Tensor | Sequence[int] | int

# An operator, because only there can values be read under vmap and torch.compile.
_library = torch.library.Library("backsweep", "FRAGMENT")
_library.define("sequence_mask(Tensor lengths, SymInt steps, Device device) -> Tensor")


def _assert_in_range(lengths: Tensor, steps: int) -> None:
    valid = ((lengths >= 0) & (lengths <= steps)).all()
    _torch.assert_on_device(valid, "lengths must be from 0 to the number of steps")


@torch.library.impl(_library, "sequence_mask", "CompositeExplicitAutograd")
def _sequence_mask(lengths: Tensor, steps: int, device: torch.device) -> Tensor:
    if is_capturing(device):
        if lengths.device != device:
            raise ValueError(
                f"lengths is on {lengths.device}, which a CUDA graph cannot read. "
                f"Pass a tensor on {device}, and update it in place between replays."
            )
        _assert_in_range(lengths, steps)
    elif lengths.numel():
        shortest, longest = torch.stack(torch.aminmax(lengths)).tolist()
        if shortest < 0 or longest > steps:
            raise ValueError(
                f"lengths holds {shortest if shortest < 0 else longest}, but the input has {steps} "
                f"steps. Each length must be from 0 to {steps}; check batch_first too."
            )
    valid = (torch.arange(steps, device=lengths.device) < lengths.unsqueeze(-1)).contiguous()
    return send(valid, device)


@torch.library.register_fake("backsweep::sequence_mask", lib=_library)
def _fake(lengths: Tensor, steps: int, device: torch.device) -> Tensor:
    return lengths.new_empty(*lengths.shape, steps, dtype=torch.bool, device=device)


@torch.library.register_vmap("backsweep::sequence_mask", lib=_library)
def _vmap(info: Any, dims: tuple[int, ...], *arguments: Any) -> tuple[Tensor, int]:
    return torch.ops.backsweep.sequence_mask(*arguments), dims[0]


def sequence_mask(lengths: Tensor, steps: int, device: torch.device) -> Tensor:
    """Return a mask [T, B] on `device`."""
    if lengths.is_meta and device.type != "meta":
        raise ValueError(f"lengths is on meta, so it has no values. Create it on {device}.")
    if _torch.is_exported():  # The program must run without our operators.
        lengths = lengths.to(device)
        _assert_in_range(lengths, steps)
        return torch.arange(steps, device=device).unsqueeze(1) < lengths
    valid: Tensor = torch.ops.backsweep.sequence_mask(lengths, steps, device)
    return valid.t()


def read_lengths(lengths: Lengths, batch: int, batched: bool) -> Tensor:
    """Return `lengths` as [B] int64. `sequence_mask` checks the values."""
    if not isinstance(lengths, Tensor):
        if _torch.is_exported():
            raise RuntimeError(
                "lengths is not a tensor, so export would fix its values in the program. "
                "Pass it as a tensor that is an input of the model."
            )
        try:
            lengths = torch.tensor(lengths, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError("lengths must be a tensor or a list of integers.") from error
    not_integer = lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool
    if not_integer and lengths.numel():
        raise ValueError(
            f"lengths has dtype {lengths.dtype}, but must hold integers. "
            "Pass lengths.long(), or for a mask its sum over time."
        )
    if lengths.shape != (batch,) and (batched or lengths.ndim != 0):
        raise ValueError(
            f"lengths has shape {list(lengths.shape)}, but the input has a batch of {batch}. "
            f"Pass one length for each sequence, of shape [{batch}]; check batch_first too."
        )
    return lengths.reshape(batch).long()
