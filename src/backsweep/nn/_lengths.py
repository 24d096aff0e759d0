"""`lengths=`, turned into a mask of the steps that count."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

Lengths: TypeAlias = Tensor | Sequence[int] | int

# An operator, because only there can values be read under vmap and torch.compile.
_library = torch.library.Library("backsweep", "FRAGMENT")
_library.define("live_steps(Tensor lengths, SymInt steps) -> Tensor")


@torch.library.impl(_library, "live_steps", "CompositeExplicitAutograd")
def _live_steps(lengths: Tensor, steps: int) -> Tensor:
    lengths = lengths.long()
    if lengths.numel():
        shortest, longest = torch.stack(torch.aminmax(lengths)).tolist()
        if shortest < 0 or longest > steps:
            raise ValueError(
                f"lengths holds {shortest if shortest < 0 else longest}, but the input has {steps} "
                f"steps. Each length must be from 0 to {steps}; check batch_first too."
            )
    return (torch.arange(steps, device=lengths.device) < lengths.unsqueeze(-1)).contiguous()


@torch.library.register_fake("backsweep::live_steps", lib=_library)
def _fake(lengths: Tensor, steps: int) -> Tensor:
    return lengths.new_empty(*lengths.shape, steps, dtype=torch.bool)


@torch.library.register_vmap("backsweep::live_steps", lib=_library)
def _vmap(info: Any, dims: tuple[int, None], lengths: Tensor, steps: int) -> tuple[Tensor, int]:
    return torch.ops.backsweep.live_steps(lengths, steps), dims[0]


def live_steps(lengths: Lengths, steps: int, batch: int, batched: bool) -> Tensor:
    """Return a mask [T, B], on the device of `lengths`."""
    if not isinstance(lengths, Tensor):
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
    live: Tensor = torch.ops.backsweep.live_steps(lengths.reshape(batch), steps)
    return live.t()
