"""Matrix products and convolutions.

A product with a captured matrix that the rows share becomes one node, for the product kernels. Any
other, such as attention's, is a pointwise product and a sum.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backsweep.compiler.ir._graph import SharedMatmul, Unsupported
from backsweep.compiler.ir._operands import GraphOperand
from backsweep.compiler.tracing.unbatching._graph_builder import WeightSource
from backsweep.compiler.tracing.unbatching._values import Operations, Value


def multiply(ops: Operations, left: Value, right: Value, has_blocks: bool) -> Value:
    """Return `left @ right`. With `has_blocks`, a weight may be block-diagonal."""
    assert left.dtype is not None
    if left.capture and not right.capture and (left.origins.ndim, right.origins.ndim) == (2, 1):
        product = multiply(ops, left, right.moved(right.origins[:, None]), has_blocks)
        return product.moved(product.origins[:, 0])
    rank = left.origins.ndim if left.origins.ndim == right.origins.ndim else 0
    if rank == 2 or (rank == 3 and has_blocks):
        if right.capture and not left.capture and _is_shared(ops, left.origins):
            return _times_weight(ops, left, right.capture, right.origins.shape[-1])
        if left.capture and not right.capture and _is_shared(ops, right.origins.mT):
            weight, width = left.capture._replace(transposes=True), left.origins.shape[-2]
            product = _times_weight(ops, right.moved(right.origins.mT), weight, width)
            return product.moved(product.origins.mT)
    a, b, axis = left.origins, right.origins, -1
    if b.ndim > 1 and b.shape[-1] > 1 and (b[..., 1] == b[..., 0] + 1).all():
        a, b, axis = a.unsqueeze(-1), b.unsqueeze(-3), -2  # The terms keep the order of `right`.
    elif b.ndim > 1:
        a, b = a.unsqueeze(-2), b.mT.unsqueeze(-3)
    return ops.sum(ops.pointwise("mul", left.dtype, left.moved(a), right.moved(b)), axis)


def _is_shared(ops: Operations, lines: Tensor) -> bool:
    """Whether each block of `lines` [blocks, n, k] has lines of every row."""
    if lines.ndim == 2 or ops.builder.batch == 1:
        return True
    layout = ops.builder.layout(lines.flatten(0, 1))
    return lines.shape[1] % (layout.batch * layout.inner) == 0


def _times_weight(ops: Operations, value: Value, weight: WeightSource, width: int) -> Value:
    if value.dtype is None or not value.dtype.is_floating_point:
        raise Unsupported(f"works in {value.dtype}")
    position, (*blocks, _, depth) = ops.builder.weight(weight), value.origins.shape

    def node(operand: GraphOperand) -> SharedMatmul:
        lines = operand.elements.reshape(*blocks, -1, depth)
        return SharedMatmul(GraphOperand(lines, operand.dtype), position)

    product = ops.along(value, [-1], node, width, value.dtype)
    return product.moved(product.origins.reshape(*blocks, -1, width))


def convolve(ops: Operations, given: dict[str, Any]) -> Value:
    """Multiply the patches of the input by the filters, as im2col does."""
    image, filters, groups = given["input"], given["weight"], given["groups"]
    if given["transposed"]:
        raise Unsupported("has no kernel when it is transposed")
    count, _, *kernel = filters.origins.shape
    stride, padding, dilation = (
        [*given[name]] * (len(kernel) // len(given[name]))
        for name in ("stride", "padding", "dilation")
    )
    patches = functional.pad(image.origins, [side for n in padding[::-1] for side in (n, n)])
    for axis, (size, step, spacing) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        patches = patches.unfold(axis, (size - 1) * spacing + 1, step)[..., ::spacing]
    places = patches.shape[:1] + patches.shape[2 : 2 + len(kernel)]
    patches = patches.movedim(1, 1 + len(kernel)).reshape(places.numel(), groups, -1)
    shape = groups, count // groups, patches.shape[-1]
    if filters.capture and not image.capture and groups == 1:
        weight = filters.capture._replace(shape=shape[1:], transposes=True)
        result = _times_weight(ops, image.moved(patches[:, 0]), weight, count)
    elif filters.capture and not image.capture and groups < image.origins.shape[1]:
        weight = filters.capture._replace(shape=shape, transposes=True)
        result = _times_weight(ops, image.moved(patches.transpose(0, 1)), weight, shape[1])
        result = result.moved(result.origins.transpose(0, 1))
    else:  # depthwise, or with filters that the inputs decide
        factors = image.moved(patches.unsqueeze(2)), filters.moved(filters.origins.reshape(shape))
        result = ops.sum(ops.pointwise("mul", image.dtype, *factors), -1)
    result = result.moved(result.origins.reshape(*places, count))
    if given["bias"] is not None:
        result = ops.pointwise("add", image.dtype, result, given["bias"])
    return result.moved(torch.movedim(result.origins, -1, 1))
