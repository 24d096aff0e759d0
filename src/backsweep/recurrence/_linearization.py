"""The terms of the derivative rules that involve one token at a time, for all tokens at once.

They are plain torch, so autograd differentiates and batches them. None stands for zero.
Only operations that the legacy vmap can batch appear here: no einsum, flatten or `.mT`.
The one exception is the weight gradients of an ordinary backward pass on a CPU, which are a kernel.
"""

from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.kernels import Cell, thread_count, try_cpu
from backsweep.kernels._dual import Dual
from backsweep.kernels._gate_layout import combine_sides, hidden_parts, hidden_side, input_side
from backsweep.kernels._interface import InputTangents, Primals, SweepInputs, Trajectory


def sum_present(*terms: Tensor | None) -> Tensor | None:
    """Add the terms that are not None, and return None if all are."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _times(rows: Tensor | None, matrix: Tensor | None) -> Tensor | None:
    return None if rows is None or matrix is None else rows @ matrix


def _linear(rows: Tensor | None, weight: Tensor | None) -> Tensor | None:
    return None if weight is None else _times(rows, weight.transpose(-2, -1))


def weight_gradient(cotangents: Tensor | None, rows: Tensor | None, weight: Tensor) -> Tensor:
    """Return the gradient of `weight` in `_linear(rows, weight)`."""
    assert cotangents is not None
    assert rows is not None
    if weight.ndim == 2 and cotangents.ndim == 3:  # The groups share it.
        if rows.ndim == 2:
            cotangents = cotangents.sum(0)
        else:
            tokens = rows.shape[0] * rows.shape[1]
            cotangents, rows = (t.reshape(tokens, t.shape[2]) for t in (cotangents, rows))
    if cotangents.ndim == rows.ndim == 2 and (parts := _token_parts(rows)) > 1:
        cotangents, rows = (t.reshape(parts, -1, t.shape[1]) for t in (cotangents, rows))
        return (cotangents.transpose(1, 2) @ rows).sum(0)
    return cotangents.transpose(-2, -1) @ rows


def _token_parts(rows: Tensor) -> int:
    """Return how many threads should each sum their own tokens of a weight gradient.

    BLAS shares out the result instead, which is up to a third slower when that is small.
    """
    (tokens, width), threads = rows.shape, thread_count()
    if not (rows.is_cpu and isinstance(tokens, int)):  # a symbolic size must not be tested
        return 1
    return threads if tokens % threads == 0 and tokens >= threads * max(16 * width, 1024) else 1


def _weight_hh_gradient(cell: Cell, z: Tensor, h: Tensor | None, weight: Tensor) -> Tensor:
    parts = [weight_gradient(part, h, weight) for part in hidden_parts(cell, z)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -2)


def _in_z(cell: Cell, from_x: Tensor | None, from_h: Tensor | None) -> Tensor | None:
    """Add the terms from the input and from the state at their places in `z`."""
    either = from_x if from_h is None else from_h
    if either is None or cell.gates == cell.blocks:
        return sum_present(from_x, from_h)
    zero = torch.zeros_like(either)
    return combine_sides(cell, *(zero if term is None else term for term in (from_x, from_h)))


def _as_row(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.unsqueeze(-2)


def _dual_inputs(cell: Cell, primals: Primals, dz: Tensor | None, dc: Tensor | None) -> list[Dual]:
    """Return the cell's inputs at `primals`, with the derivatives `dz` and `dc`."""
    blocks = [None] * cell.blocks if dz is None else cell.split(dz, None)
    inputs = cell.split(primals.z, primals.c)
    return [Dual(*pair) for pair in zip(inputs, [*blocks, dc], strict=False)]


def hidden_value(cell: Cell, primals: Primals) -> Tensor:
    """Return what the cell gives out, before any projection."""
    return cell.step(cell.split(primals.z, primals.c))[0]  # type: ignore[no-any-return]


def _jvp_of_vjp(
    cell: Cell,
    primals: Primals,
    inputs: list[Dual],
    adjoint: InputTangents,
    d_weight_hr: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the derivative of the cell's vjp of `adjoint`, along the tangents of `inputs`."""
    dm = adjoint.y if primals.weight_hr is None else _times(adjoint.y, primals.weight_hr)
    cotangents = [Dual(dm, _times(adjoint.y, d_weight_hr)), Dual(adjoint.c_out)]
    changes = [each.tangent for each in cell.vjp(inputs, cotangents[: 1 + cell.carries])]
    present = [d for d in changes if d is not None]
    if not present:
        return None, None
    zero = primals.z.new_zeros(()).expand(max((d.shape for d in present), key=len))
    return cell.join([zero if d is None else d.expand(zero.shape) for d in changes])


def forward_jvp_inputs(
    cell: Cell, inputs: SweepInputs, at: Trajectory, d_given: SweepInputs
) -> InputTangents:
    """Return the inputs of the tangent sweep that is a forward sweep's jvp along `d_given`."""
    from_x = sum_present(_linear(d_given.x, inputs.weight_ih), _linear(inputs.x, d_given.weight_ih))
    from_h = _linear(at.h, d_given.weight_hh)
    z = _in_z(
        cell,
        sum_present(from_x, _as_row(d_given.bias_ih)),
        sum_present(from_h, _as_row(d_given.bias_hh)),
    )
    if z is not None:  # The biases alone make one row.
        z = z.expand(*z.shape[:-2], inputs.x.shape[-2], z.shape[-1])
    y = None
    if d_given.weight_hr is not None:
        y = _linear(hidden_value(cell, primals_of(inputs, at)), d_given.weight_hr)
    return InputTangents(z, y, None, d_given.h_0, d_given.c_0)


def forward_gradients(
    cell: Cell,
    inputs: SweepInputs,
    at: Trajectory,
    adjoint: InputTangents,
    wanted: SweepInputs,
    backend: str = "reference",
) -> list[Tensor | None]:
    """Return the gradients of `inputs`, given the adjoint sweep of a forward sweep."""
    assert adjoint.z is not None
    z, weight_hr = adjoint.z, None
    weight_ih, weight_hh, bias_ih, bias_hh = (
        wanted.weight_ih and wanted.weight_hh and _in_one_kernel(backend, cell, z, inputs.x, at.h)
    ) or _in_products(cell, z, inputs, at, wanted)
    if wanted.weight_hr and inputs.weight_hr is not None:
        m = hidden_value(cell, primals_of(inputs, at))
        weight_hr = weight_gradient(adjoint.y, m, inputs.weight_hr)
    return [
        _times(input_side(cell, z), inputs.weight_ih) if wanted.x else None,
        weight_ih,
        weight_hh,
        bias_ih if wanted.bias_ih else None,
        bias_hh if wanted.bias_hh else None,
        weight_hr,
        adjoint.h_0 if wanted.h_0 else None,
        adjoint.c_0 if wanted.c_0 else None,
    ]


def _in_one_kernel(backend: str, cell: Cell, z: Tensor, x: Tensor, h: Tensor | None) -> Any:
    """Return what `_in_products` does, if no graph is built and the CPU has a kernel for it."""
    if backend in ("reference", "triton") or torch.is_grad_enabled():
        return None
    if not (_torch.are_bare((z, x, h)) and z.ndim == 2 and z.shape[0]):
        return None
    return try_cpu(backend, lambda cpu: cpu.weight_gradients(cell, z, x, h))


def _in_products(
    cell: Cell, z: Tensor, inputs: SweepInputs, at: Trajectory, wanted: SweepInputs
) -> list[Tensor | None]:
    """Return the gradients of `weight_ih`, `weight_hh` and the biases, given that of `z`."""
    weight_ih = weight_hh = bias_ih = bias_hh = None
    if wanted.bias_ih or wanted.bias_hh:
        total = z.sum(-2)
        # A copy, because two `.grad` tensors must not share memory.
        bias_ih, bias_hh = input_side(cell, total).clone(), hidden_side(cell, total)
    if wanted.weight_ih:
        weight_ih = weight_gradient(input_side(cell, z), inputs.x, inputs.weight_ih)
    if wanted.weight_hh:
        weight_hh = _weight_hh_gradient(cell, z, at.h, inputs.weight_hh)
    return [weight_ih, weight_hh, bias_ih, bias_hh]


def primals_of(inputs: SweepInputs, at: Trajectory) -> Primals:
    assert at.z is not None
    return Primals(at.z, at.c, inputs.weight_hh, inputs.weight_hr)


def tangent_jvp_inputs(
    cell: Cell, primals: Primals, tangent: Trajectory, d_primals: Primals, d_given: InputTangents
) -> InputTangents:
    """Return the inputs of the tangent sweep that is a tangent sweep's jvp."""
    assert tangent.z is not None
    directions = [Dual(each) for each in cell.split(tangent.z, tangent.c)]
    m, *carry = cell.jvp(_dual_inputs(cell, primals, d_primals.z, d_primals.c), directions)
    y = m.tangent
    if primals.weight_hr is not None:
        y = sum_present(_linear(y, primals.weight_hr), _linear(m.value, d_primals.weight_hr))
    return d_given._replace(
        z=sum_present(d_given.z, _in_z(cell, None, _linear(tangent.h, d_primals.weight_hh))),
        y=sum_present(d_given.y, y),
        c_out=sum_present(d_given.c_out, *(c.tangent for c in carry)),
    )


def adjoint_jvp_inputs(
    cell: Cell, primals: Primals, adjoint: InputTangents, d_primals: Primals, d_given: Trajectory
) -> Trajectory:
    """Return the inputs of the adjoint sweep that is an adjoint sweep's jvp."""
    assert adjoint.z is not None
    inputs = _dual_inputs(cell, primals, d_primals.z, d_primals.c)
    z, c = _jvp_of_vjp(cell, primals, inputs, adjoint, d_primals.weight_hr)
    h = _times(hidden_side(cell, adjoint.z), d_primals.weight_hh)
    return d_given._replace(
        z=sum_present(d_given.z, z), h=sum_present(d_given.h, h), c=sum_present(d_given.c, c)
    )


def primal_gradients(
    cell: Cell, primals: Primals, tangent: Trajectory, adjoint: InputTangents, wanted: Primals
) -> list[Tensor | None]:
    """Return the gradients of `primals` in the pairing of a tangent sweep with an adjoint sweep.

    Both linear sweeps have this as their gradient. The cell's Hessian is symmetric, so the jvp of
    its vjp along the tangent gives it in one pass.
    """
    assert adjoint.z is not None
    inputs = _dual_inputs(cell, primals, tangent.z, tangent.c)
    z = c = weight_hh = weight_hr = None
    if wanted.z or wanted.c:
        z, c = _jvp_of_vjp(cell, primals, inputs, adjoint)
    if wanted.weight_hh:
        weight_hh = _weight_hh_gradient(cell, adjoint.z, tangent.h, primals.weight_hh)
    if wanted.weight_hr and primals.weight_hr is not None:
        weight_hr = weight_gradient(adjoint.y, cell.step(inputs)[0].tangent, primals.weight_hr)
    return [z, c, weight_hh, weight_hr]
