"""What Dynamo takes as one call, and does not look into."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.recurrence._dropped_terms import call_with_rules, refuse_dropped_terms
from backsweep.recurrence._operators import Tensors, library, split_config
from backsweep.recurrence._rules import ForwardSweep


@torch.compiler.allow_in_graph  # Dynamo refuses a Function with a jvp; AOTAutograd does not.
def traced_sweep(*arguments: Any) -> Tensors:
    config, tensors = split_config(arguments)
    # Always through the Function: a compiled graph does not say whether tangents are about.
    y, h_n, c_n, *_ = ForwardSweep.apply(config.recording(torch.is_grad_enabled()), *tensors)
    return y, h_n, c_n


def _checked_copy(tensor: Tensor, sweep: str) -> Tensor:
    refuse_dropped_terms(sweep)
    return tensor.clone()


library.define("checked_copy(Tensor tensor, str sweep) -> Tensor")
library.impl("checked_copy", _checked_copy, "CompositeExplicitAutograd")
torch.library.register_fake("backsweep::checked_copy", lambda x, _: x.clone(), lib=library)


class _CheckedCopy(torch.autograd.Function):
    """The identity. In a compiled graph it refuses the modes that the sweeps' operators refuse."""

    @staticmethod
    def forward(tensor: Tensor, sweep: str) -> Tensor:
        copy: Tensor = call_with_rules(torch.ops.backsweep.checked_copy.default, tensor, sweep)
        return copy

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _CheckedCopy.apply(cotangent, "adjoint"), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        with _torch.forward_ad_enabled():  # for an outer tangent
            return _CheckedCopy.apply(tangent, "tangent")

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], tensor: Tensor, sweep: str) -> Any:
        return _CheckedCopy.apply(tensor, sweep), dims[0]


@torch.compiler.allow_in_graph
def checked_copy(tensor: Tensor) -> Tensor:
    """Return a result of a loop that Dynamo has unrolled, and so has no sweep to refuse for it."""
    copy: Tensor = _CheckedCopy.apply(tensor, "forward")
    return copy
