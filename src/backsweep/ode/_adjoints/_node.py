"""A finished solve as one autograd node, whose backward pass is an adjoint."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._adjoints._backward_pass import BackwardPass, ForwardRecord
from backsweep.ode._adjoints._checkpoints import CHANGED
from backsweep.ode._adjoints._replay import IdlePoint
from backsweep.ode._adjoints._second_order import inputs_of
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
    "Checkpoints and the continuous adjoints give first derivatives in reverse mode only. For {}, "
    "leave sensitivity= out, or pass sensitivity=bs.ode.Backprop()."
)
_NAN = (
    "The solve's gradient is NaN, though its values are finite. A fractional power, a sqrt or a "
    "log in f or a callback has no derivative at zero, even on the side of a torch.where that is "
    "not taken. Keep its argument off zero, as in (x + 1e-12) ** 0.7."
)


def attach(
    adjoint: Adjoint,
    record: ForwardRecord,
    u0: Tensor,
    for_graphs: Callable[..., Sequence[Tensor | None]] | None,
) -> Outputs:
    """Return the record's outputs, with `adjoint` as their backward pass.

    Args:
        for_graphs: from the inputs and the cotangents to the gradients under `create_graph=True`.
    """
    problem, expected = record.problem, _fingerprint(record)
    inputs = inputs_of(problem, u0, record.captured)
    # A loss scaler needs to see its overflows.
    refuses_nan = problem.throw and not torch.is_autocast_enabled(u0.device.type)

    def refuse_changes() -> None:
        if not expected.matches(_fingerprint(record)):
            raise SolveError(CHANGED)

    def pullback(cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.enable_grad():
            refuse_changes()
            gradients = adjoint(BackwardPass(record, Outputs(*cotangents)))
        if refuses_nan:
            refuse_nan(itertools.compress(gradients, wanted), cotangents)
        return gradients

    def of_any_batch(cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        if _torch.is_intercepted() or not all(map(_torch.is_plain, cotangents)):
            return _torch.without_legacy_vmap(_batched(in_this_state), cotangents, _fold)
        return in_this_state(cotangents)

    def with_graph(cotangents: Sequence[Tensor]) -> Sequence[Tensor | None]:
        if for_graphs is None:
            raise RuntimeError(FIRST_ORDER.format("create_graph=True and second derivatives"))
        with _torch.outside_func_transforms():
            refuse_changes()
        return for_graphs(inputs, Outputs(*cotangents))

    in_this_state, wanted = in_present_state(u0.device, pullback), [x.requires_grad for x in inputs]
    outputs = [output.clone() for output in record.outputs]
    parts = outputs, of_any_batch, in_present_state(u0.device, with_graph), record.captured
    return Outputs(*AdjointNode.apply(parts, *inputs))


def refuse_nan(gradients: Iterable[Tensor], cotangents: Iterable[Tensor]) -> None:
    """Raise if the solve itself has made a gradient NaN."""
    device = (cotangents := list(cotangents))[0].device
    is_nan = largest(joined(gradients, device).isnan().any(1))[0]
    if is_nan and largest(joined(cotangents, device).isfinite().all(1))[0]:
        raise SolveError(_NAN)


class AdjointNode(torch.autograd.Function):
    """Finished outputs with given pullbacks, which it frees with the graph.

    `parts` has the outputs; the pullback, with a last axis more if the cotangents come in a batch;
    that for `create_graph=True`; and what must not change before they run.
    """

    @staticmethod
    def forward(ctx: Any, parts: Any, *inputs: Tensor) -> Any:
        outputs, *ctx.pullbacks, reread = parts
        ctx.save_for_backward(inputs[0].new_empty(0), *reread)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        _ = ctx.saved_tensors  # It raises if they were changed in place, or freed.
        gradients = ctx.pullbacks[torch.is_grad_enabled()](cotangents)
        if not _torch.keeps_graph():
            del ctx.pullbacks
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
