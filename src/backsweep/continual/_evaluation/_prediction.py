"""A batch's output, target and mask, checked and brought to one layout."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

IGNORED = -100  # the label of padding, as in torch's losses


class Prediction(NamedTuple):
    """P positions for each of B samples, each with C classes, or with C = 1 for other outputs."""

    output: Tensor  # [B, P, C], in at least float32, and zero where masked
    target: Tensor | None  # like the output, or labels [B, P]
    mask: Tensor  # [B, P], true where a position counts


def read_prediction(
    output: Any,
    target: Any,
    mask: Any,
    batch_dim: int,
    has_classes: bool,
    class_dim: int | None = None,
) -> Prediction:
    """Without classes, `class_dim` only names an axis that the mask may lack."""
    if isinstance(output, PackedSequence):
        output, target, mask = padded(output, target, mask)
        batch_dim, class_dim = 0, padded_axis(class_dim)
    if has_classes and class_dim is None:
        class_dim = -1
    _check_output(output, batch_dim, has_classes, class_dim)
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    axis = output.ndim if class_dim is None else class_dim % output.ndim
    if not has_classes and isinstance(mask, Tensor) and axis < mask.ndim < output.ndim:
        mask = read_mask(mask, without(output.shape, axis), output.device)
        mask = mask.unsqueeze(axis).expand(output.shape)
    positions = without(output.shape, axis) if has_classes else output.shape
    mask = read_mask(mask, positions, output.device)
    target = None if target is None else _read_target(target, output, axis if has_classes else None)
    if has_classes and axis < output.ndim - 1:
        output, batch_dim = output.movedim(axis, -1), batch_dim - (axis < batch_dim)
        if target is not None and target.ndim == output.ndim:
            target = target.movedim(axis, -1)
    if has_classes and target is not None and target.shape == positions:
        mask = mask & (target != IGNORED)
    has_padding = not mask.all()

    def rows(tensor: Tensor, *width: int) -> Tensor:
        if has_padding:
            live = mask.view(*mask.shape, *[1] * (tensor.ndim - mask.ndim))
            tensor = torch.where(live, tensor, tensor.new_zeros(()))
        moved = tensor.movedim(batch_dim, 0) if batch_dim else tensor
        return moved.reshape(len(moved), moved.shape[1 : len(positions)].numel(), *width)

    width = output.shape[-1] if has_classes else 1
    if target is not None:
        target = rows(target, width) if target.shape == output.shape else rows(target)
    return Prediction(rows(output, width), target, rows(mask))


def without(shape: torch.Size, axis: int) -> torch.Size:
    return torch.Size(size for place, size in enumerate(shape) if place != axis % len(shape))


def sums_to_one(target: Tensor, axis: int) -> Tensor:
    """Within what probabilities lose in 16 bits, or when written with two decimals."""
    return (target.sum(axis, dtype=torch.float32) - 1).abs() <= 0.025


def padded(output: PackedSequence, target: Any, mask: Any) -> tuple[Tensor, Any, Tensor]:
    if mask is not None or not (target is None or isinstance(target, PackedSequence)):
        raise ValueError("The output is packed. Pack the target alike, and return no mask.")
    values, lengths = pad_packed_sequence(output, batch_first=True)
    target = target and pad_packed_sequence(target, batch_first=True)[0]
    return values, target, torch.arange(values.shape[1], device="cpu") < lengths.unsqueeze(1)


def padded_axis(axis: int | None) -> int | None:
    """Return where an axis of packed data lies once that is padded."""
    return axis and axis + (axis > 0)


def masked_mean(*terms: tuple[Tensor, Tensor]) -> Tensor:
    """Return the mean of the values where their masks are true, or zero if that is nowhere."""
    totals = (values.masked_fill(~mask, 0).sum() for values, mask in terms)
    counts = (mask.sum() for _, mask in terms)
    return functools.reduce(torch.add, totals) / functools.reduce(torch.add, counts).clamp(min=1)


def _check_output(output: Any, batch_dim: int, has_classes: bool, class_dim: int | None) -> None:
    if isinstance(output, Tensor) and output.is_complex():
        raise TypeError(
            f"The model's output, or its loss, has dtype {output.dtype}, but must be real. Return "
            "its .real, its .abs(), or torch.view_as_real of it."
        )
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        found = f"{output.dtype} tensor" if isinstance(output, Tensor) else type(output).__name__
        raise TypeError(
            f"The model's output is a {found}, but must be one floating-point tensor. Pass "
            "forward=, a function from (model, batch) to (output, target)."
        )
    shape = list(output.shape)
    if output.ndim <= batch_dim:
        raise ValueError(
            f"The output has shape {shape}, with no batch on axis {batch_dim}. "
            "Return the predictions, not a reduced loss, and check batch_dim. In place of "
            "squeeze(), which drops a batch of one, write squeeze(-1)."
        )
    if class_dim is None:
        return
    is_axis = -output.ndim <= class_dim < output.ndim and class_dim % output.ndim != batch_dim
    if not is_axis and (class_dim != -1 or not has_classes):
        raise ValueError(
            f"class_dim is {class_dim}, but must be an axis of the output, of shape {shape}, other "
            f"than that of the batch, {batch_dim}."
        )
    if has_classes and not (is_axis and shape[class_dim] > 1):
        raise ValueError(
            f"The output has shape {shape}, but a categorical likelihood needs the batch on axis "
            f"{batch_dim} and two or more classes on axis {class_dim}. For one logit pass "
            "likelihood='bernoulli', and for regression likelihood='gaussian'."
        )


def read_mask(mask: Any, positions: torch.Size, device: torch.device) -> Tensor:
    if mask is None:
        return torch.ones(positions, dtype=torch.bool, device=device)
    if not (isinstance(mask, Tensor) and mask.dtype == torch.bool):
        raise TypeError("mask must be a tensor of booleans, true where the output counts.")
    if mask.shape != positions[: mask.ndim]:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but must have the first axes of {list(positions)}."
            " If it lacks an axis of the output other than the last, name that with class_dim=."
        )
    trailing = [1] * (len(positions) - mask.ndim)
    return mask.to(device).reshape(*mask.shape, *trailing).expand(positions).contiguous()


def _read_target(target: object, output: Tensor, class_axis: int | None) -> Tensor:
    if not isinstance(target, Tensor):
        raise TypeError(f"The target is a {type(target).__name__}, but must be a tensor or None.")
    target = target.detach().to(output.device)
    if target.shape == output.shape:
        return target.to(output.dtype)
    needed, remedy = f"of shape {list(output.shape)}", "Check likelihood=."
    if class_axis is None:
        if output.shape == (*target.shape, 1):
            return target.to(output.dtype).unsqueeze(-1)
    else:
        positions = without(output.shape, class_axis)
        if target.shape == positions and not target.is_floating_point():
            return target.long()
        needed = f"integer labels of shape {list(positions)}, or probabilities {needed}"
        remedy = f"Check likelihood=, and pass class_dim= if classes are not on axis {class_axis}."
    raise ValueError(
        f"The target is {target.dtype} of shape {list(target.shape)}, but for this output and "
        f"likelihood it must be {needed}. {remedy}"
    )
