"""A finished solve as one autograd node, whose backward pass is an adjoint."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._adjoints._backward_pass import BackwardPass, ForwardRecord
from backsweep.ode._adjoints._checkpoints import CHANGED
from backsweep.ode._adjoints._replay import IdlePoint
from backsweep.ode._adjoints._thread_state import in_present_state
from backsweep.ode._autodiff._captures import CaptureVjp
from backsweep.ode._host_sync import joined, largest
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solution import SolveError
from backsweep.ode._stepping._outputs import Outputs

Adjoint: TypeAlias = Callable[[BackwardPass], list[Tensor]]
_Vjp: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]

FIRST_ORDER = (
    "Adjoints give first derivatives in reverse mode only. For {}, pass "
    "sensitivity=bs.ode.Backprop()."
)
_NAN = (
    "The solve's gradient is NaN, though its values are finite. A fractional power, a sqrt or a "
    "log in f or a callback has no derivative at zero, even on the side of a torch.where that is "
    "not taken. Keep its argument off zero, as in (x + 1e-12) ** 0.7."
)


def attach(adjoint: Adjoint, record: ForwardRecord, u0: Tensor) -> Outputs:
    """Return the record's outputs, with `adjoint` as their backward pass."""
    problem = record.problem
    t0 = problem.clock.start[:, 0].expand(len(u0))
    tables = [table for table in problem.tables.values() if table.requires_grad]
    expected = _fingerprint(record)

    def pullback(cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.enable_grad():
            if not expected.matches(_fingerprint(record)):
                raise SolveError(CHANGED)
            return adjoint(BackwardPass(record, Outputs(*cotangents)))

    outputs = Outputs(*(output.clone() for output in record.outputs))
    inputs = [t0, u0, *tables, *record.captured]
    checked = refusing_nan(problem, in_present_state(u0.device, pullback), inputs)
    return as_node(outputs, checked, inputs, record.captured)


def refusing_nan(problem: Problem, pullback: _Vjp, inputs: Sequence[Tensor]) -> _Vjp:
    """Raise if the solve itself makes a gradient NaN. A loss scaler needs to see its overflows."""
    device, wanted = problem.layout.device, [each.requires_grad for each in inputs]
    if not problem.throw or torch.is_autocast_enabled(device.type):
        return pullback

    def checked(cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        gradients = pullback(cotangents)
        is_nan = largest(joined(itertools.compress(gradients, wanted), device).isnan().any(1))[0]
        if is_nan and largest(joined(cotangents, device).isfinite().all(1))[0]:
            raise SolveError(_NAN)
        return gradients

    return checked


def as_node(
    outputs: Outputs, pullback: _Vjp, inputs: Sequence[Tensor], reread: Sequence[Tensor]
) -> Outputs:
    """Make `outputs` depend on `inputs`.

    Args:
        pullback: gets and gives a last axis more, if the cotangents come in a batch.
        reread: what must not change before it runs.
    """

    def of_any_batch(cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        if _torch.is_intercepted() or not all(map(_torch.is_plain, cotangents)):
            return _torch.without_legacy_vmap(_batched(pullback), cotangents, _fold)
        return pullback(cotangents)

    refusal = FIRST_ORDER.format("create_graph=True and second derivatives")
    return Outputs(*FirstOrderNode.apply((outputs, of_any_batch, refusal, reread), *inputs))


class FirstOrderNode(torch.autograd.Function):
    """Finished outputs with a given pullback, which it frees with the graph."""

    @staticmethod
    def forward(ctx: Any, parts: Any, *inputs: Tensor) -> Any:
        outputs, ctx.pullback, ctx.refusal, reread = parts
        ctx.save_for_backward(inputs[0].new_empty(0), *reread)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(ctx.refusal)
        _ = ctx.saved_tensors  # It raises if they were changed in place, or freed.
        gradients = ctx.pullback(cotangents)
        if not _torch.keeps_graph():
            del ctx.pullback
        return None, *gradients


class _BatchedBackward(torch.autograd.Function):
    """Takes any batch of cotangents out of `vmap`, so that they share one backward pass."""

    @staticmethod
    def forward(pullback: _Vjp, *cotangents: Tensor) -> Any:
        return tuple(each.detach() for each in pullback([each.detach() for each in cotangents]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        raise RuntimeError(FIRST_ORDER.format("forward mode"))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], pullback: Any, *cotangents: Tensor) -> Any:
        results = _fold(_batched(pullback), cotangents, in_dims[1:], info.batch_size)
        return results, (0,) * len(results)


def _batched(pullback: _Vjp) -> _Vjp:
    return lambda cotangents: _BatchedBackward.apply(pullback, *cotangents)


def _fold(
    backward: _Vjp, cotangents: Sequence[Tensor], dims: Sequence[int | None], size: int
) -> tuple[Tensor, ...]:
    """Run `backward` once for all `size` slices along `dims`. The results have that axis first."""
    mapped = [
        each.unsqueeze(-1).expand(*each.shape, size) if dim is None else each.movedim(dim, -1)
        for each, dim in zip(cotangents, dims, strict=True)
    ]
    tail = Outputs(*mapped).t.shape[1:]  # An inner vmap may have added an axis already.
    results = backward([each.flatten(-len(tail)) for each in mapped])
    return tuple(each.unflatten(-1, tail).movedim(-1, 0) for each in results)


class _Fingerprint(NamedTuple):
    """What each function reads, returns and has for a derivative, at the start of the solve.

    The adjoints compare values all along the way, but equal values can hide another derivative.
    """

    reads: list[set[int]]
    sums: Tensor  # [n, 2]: of each tensor's entries, and of their sizes
    eps: float

    def matches(self, other: "_Fingerprint") -> bool:
        if self.reads != other.reads:
            return False
        return not ((self.sums - other.sums).abs() > 256 * self.eps * self.sums[:, 1:]).any()


def probes(problem: Problem, t: Tensor, u: Tensor) -> list[tuple[RowFunction, list[Tensor]]]:
    """Return every function that gradients pass through, and arguments to try it with."""
    calls = [(problem.system.field, [t, u])]
    if problem.system.switches is not None:
        calls.append((problem.system.margins, [t, u]))
    for call in problem.callback_calls(problem.system, t, u):
        if call.role == "affect" or call.priority < problem.system.monitored:
            calls.append((call.function, [t, u, *(each.detach() for each in call.inputs[2:])]))
    return calls


def _fingerprint(record: ForwardRecord) -> _Fingerprint:
    capture_vjp, reads, sums = CaptureVjp(record.captured, ()), [], []
    t, u, modes = IdlePoint.near(record.start)
    for function, arguments in probes(record.problem.holding(modes), t, u.requires_grad_()):
        result = capture_vjp.call(function, *arguments)
        reads.append(capture_vjp.reached_by(result))
        weights = torch.arange(result.numel(), dtype=u.dtype, device=u.device).cos().view_as(result)
        of_u, of_captured = capture_vjp.vjp([(result, weights.to(result))], [u])
        for each in (result.detach() * weights, *of_u, *of_captured):
            sums += [each.sum().real.to(t), torch.linalg.vector_norm(each, 1).to(t)]
    eps = max(torch.finfo(each.dtype).eps for each in (u, *record.captured))
    return _Fingerprint(reads, torch.stack(sums).view(-1, 2), min(eps, 1e-6))
