"""Results from a vendor's kernel, with our sweeps for the derivatives that it lacks.

The vendor's own graph stays in place, behind a node that looks at each backward pass. An ordinary
one goes through. Any other is done by our sweeps, and the vendor's node is sent no gradient.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from backsweep import _torch
from backsweep.recurrence._autocast import without_autocast
from backsweep.recurrence._operators import Tensors

# Given the inputs and the first result, it returns all the results again, from our sweeps.
Recompute: TypeAlias = Callable[[Sequence[Tensor], Tensor], Sequence[Tensor]]


def is_ordinary(tensors: Tensors) -> bool:
    """Whether no transform, tangent or subclass comes with `tensors`."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not all(map(_torch.is_plain, present)):
        return False
    return not _torch.in_dual_level() or all(
        forward_ad.unpack_dual(tensor).tangent is None for tensor in present
    )


class _VendorBoundary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recompute: Recompute, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        output = tensors[0]
        ctx.recompute, ctx.count = recompute, count
        ctx.gates = len(output) * len(tensors[count + 1])
        ctx.save_for_backward(output, *tensors[count:])
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        output, *inputs = ctx.saved_tensors
        to_vendor, to_inputs = [None] * len(cotangents), [None] * len(inputs)
        if not torch.is_grad_enabled() and is_ordinary(cotangents):
            return None, None, *cotangents, *to_inputs
        return None, None, *to_vendor, *_recomputed_gradients(ctx, output, inputs, cotangents)


class VendorNode(NamedTuple):
    """The node in front of a vendor's graph, for code that plans a batched pass."""

    to_vendor: Sequence[Any]  # the edges that only an ordinary pass sends a gradient along
    to_inputs: Sequence[Any]  # where the vendor's graph ends
    gates: int  # the numbers in one cotangent of a layer's gates, which no node shows

    @classmethod
    def of(cls, node: Any) -> "VendorNode | None":
        if _torch.function_of(node) is not _VendorBoundary:
            return None
        edges = node.next_functions
        return cls(edges[: node.count], edges[node.count :], node.gates)


def _recomputed_gradients(
    ctx: Any, output: Tensor, inputs: Sequence[Tensor], cotangents: Tensors
) -> Tensors:
    """Build the graph that our sweeps would have built in the forward pass, and go through it."""
    edges = ctx.next_functions[len(cotangents) :]
    wanted = [node is not None and _torch.will_execute(node) for node, _ in edges]
    given = {index: value for index, value in enumerate(cotangents) if value is not None}
    if not (given and any(wanted)):
        return [None] * len(inputs)
    with (
        _torch.outside_func_transforms(),
        torch.inference_mode(False),
        torch.enable_grad(),
        without_autocast(output.device),
    ):
        # It ends at aliases, so that it is not followed into earlier uses of the same weights.
        aliases = [tensor.view_as(tensor) for tensor in inputs]
        results = ctx.recompute(aliases, output)
    gradients = torch.autograd.grad(
        [results[index] for index in given],
        list(itertools.compress(aliases, wanted)),
        list(given.values()),
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    remaining = iter(gradients)
    return [next(remaining) if want else None for want in wanted]


def with_all_derivatives(
    results: Sequence[Tensor], inputs: Sequence[Tensor], recompute: Recompute
) -> Sequence[Tensor]:
    """Return `results`, which a vendor computed from `inputs`, differentiable in every mode.

    Args:
        results: the output [N, features], and then the final states.
        inputs: the tokens, `weight_ih` of the first layer, and then the rest.
    """
    if not results[0].requires_grad:
        return results
    arguments = recompute, len(results), *results, *inputs
    # The vendor saves its output, and the caller may change ours in place. Copying here also gives
    # each result a built-in node, as torch's layers do: TorchJD cannot find the edge of any other.
    return [result.clone() for result in _torch.apply_untransformed(_VendorBoundary, *arguments)]
