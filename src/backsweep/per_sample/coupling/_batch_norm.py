"""The uses of batch statistics in a forward pass.

A batch norm that is frozen, or runs without gradients, leaves nothing in the graph, and module
hooks would miss functional calls. So the calls are read as they are made.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn import functional

from backsweep import _torch

_FUNCTIONAL = "input", "running_mean", "running_var", "weight", "bias", "training"
BATCH_NORMS = {  # and their arguments
    "batch_norm": ("input", "weight", "bias", "running_mean", "running_var", "training"),
    "native_batch_norm": ("input", "weight", "bias", "running_mean", "running_var", "training"),
    "batch_norm_stats": ("input",),  # a SyncBatchNorm's
}
_MARK = "backsweep.batch_norm"


@dataclasses.dataclass(frozen=True, eq=False)
class BatchNormCall:
    """One use of batch statistics."""

    shape: tuple[int, ...]  # of the input: [N, C, ...]
    layer: int | None  # the same for the calls of one layer, if it has weights or buffers
    copies: int  # that `vmap` makes of the call


def call_of(node: Node) -> BatchNormCall | None:
    """Return the call that made `node`, if one did."""
    return node.metadata.get(_MARK)  # type: ignore[attr-defined, no-any-return]


def may_be_within_samples(calls: Sequence[BatchNormCall], count: int) -> bool:
    """Whether the shapes of one layer's calls give each of `count` samples its own statistics."""
    total, rows = sum(call.copies for call in calls), [call.shape[0] for call in calls]
    if total % count == 0 and max(rows) == 1:
        return True
    if total == count and max(rows) != count and math.gcd(*rows) % count:
        return True  # a call for each sample, whose rows are its own tokens
    # The samples may be folded into the channels.
    return max(rows) == 1 and all(
        call.layer is None and call.shape[1] % count == 0 and math.prod(call.shape[2:]) != count
        for call in calls
    )


def read_call(
    function: Any, name: str, args: Any, kwargs: Any, result: Any
) -> BatchNormCall | None:
    """Return a call of one of `BATCH_NORMS`, if it may have used the samples' statistics."""
    names = _FUNCTIONAL if function is functional.batch_norm else BATCH_NORMS[name]
    given = dict(zip(names, args, strict=False)) | kwargs
    x = given["input"]
    if not given.get("training", True) or not x.numel():
        return None
    # A checkpoint repeats its calls, and a weight's statistics are not the samples'.
    if _torch.in_backward() or _torch.views_parameter(x):
        return None
    weight = given.get("weight")
    own = given.get("running_mean"), weight if isinstance(weight, nn.Parameter) else None
    layer = next((id(tensor) for tensor in own if tensor is not None), None)
    call = BatchNormCall(tuple(x.shape), layer, _torch.untransformed(x).numel() // x.numel())
    output = result if isinstance(result, Tensor) else result[0]
    if output.grad_fn is not None:  # Nested tapes share one call.
        return output.grad_fn.metadata.setdefault(_MARK, call)  # type: ignore[union-attr, no-any-return]
    return call
