"""Whether an edge of a graph has a gradient hook.

A hook on a computed tensor outlives the tensor, and nothing lists it. So the edge is sent a probe,
in a pass that runs no node, and has a hook if the probe is looked at or replaced.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from backsweep import _torch
from backsweep._torch import Edge
from backsweep.per_sample._graph import output_of


def has_tensor_hook(edge: Edge) -> bool:
    uses = []

    class Probe(Tensor):
        @classmethod
        def __torch_function__(
            cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if _torch.in_backward():
                uses.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    output, ends = output_of(edge), [GradientEdge(*edge)]
    if not output.dtype.is_floating_point:
        return False
    probe = torch.zeros(output.shape, dtype=output.dtype, device=output.device).as_subclass(Probe)
    (result,) = torch.autograd.grad(ends, ends, [probe], retain_graph=True)
    return bool(uses) or result is not probe
