"""Record the user's functions, run the two drivers on them, and join those as one autograd node."""

from typing import Any

import torch
from torch import Tensor

from backsweep import fusion
from backsweep._recording import is_recording
from backsweep._torch_private import own_saved_tensors
from backsweep.fusion import Job, Unsupported
from backsweep.ode._adjoint import as_node
from backsweep.ode._compiled._march import march
from backsweep.ode._compiled._passes import Pullback, run_forward
from backsweep.ode._compiled._problem import Form, take_apart
from backsweep.ode._problem import Problem
from backsweep.ode._replay import tables_of
from backsweep.ode._result import judge, present
from backsweep.ode._sensitivities import DiscreteAdjoint, Sensitivity
from backsweep.ode._solution import Solution, Stats
from backsweep.ode._system import Function

_DEFAULT = DiscreteAdjoint()
_LARGEST_STATE = 4096


def integrate_compiled(f: object, problem: Problem, u0: Tensor, sensitivity: Any) -> Solution:
    """Raises `Unsupported` before it has done anything that shows."""
    _check_options(problem, u0, sensitivity)
    layout, t0 = problem.clock.layout, problem.clock.start[:, 0].expand(len(u0))
    functions, rules = _trace_all(f, problem, t0, u0)
    given = {key: table for key, table in tables_of(problem).items() if table.requires_grad}
    captured = [tensor for function in functions for tensor in function.tensors]
    inputs = [t0, u0, *given.values(), *(each for each in captured if each.requires_grad)]
    has_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    if has_gradients and sensitivity != _DEFAULT:
        raise Unsupported(f"only DiscreteAdjoint() has a kernel, not sensitivity={sensitivity}")

    form = Form(
        problem.method.tableau, layout.dtype, tuple(layout.sizes), rules, problem.system.watched,
        problem.saves.right, problem.first_step is not None,
    )  # fmt: skip
    job = Job("a solve", march, form, len(u0), u0.dtype, *take_apart(problem), functions)
    job = job._replace(key=job.signature())
    outputs, end, counts, tape = run_forward(job, u0, has_gradients)
    end = judge(problem, end, outputs, has_gradients)
    if has_gradients:
        pullback = Pullback(job, counts.taped, tape, {k: each.shape for k, each in given.items()})
        pullback.prepare(outputs)
        with own_saved_tensors():
            outputs = as_node(outputs, pullback, inputs, ())
    return present(problem, end, outputs, Stats(counts.accepted, counts.rejected, True))


def _check_options(problem: Problem, u0: Tensor, sensitivity: Any) -> None:
    if not isinstance(sensitivity, Sensitivity):
        raise Unsupported("of its sensitivity")  # The eager path has the error for it.
    if problem.method.tableau.diagonal:
        raise Unsupported("only explicit solvers have kernels, not solver=Kvaerno5()")
    if is_recording.get() and torch.is_grad_enabled():
        raise Unsupported("bs.record needs its graph")
    if u0.shape[1] > _LARGEST_STATE:
        raise Unsupported(f"a sample has more than {_LARGEST_STATE:,} states")


def _trace_all(
    f: object, problem: Problem, t: Tensor, u: Tensor
) -> tuple[list[fusion.Function], tuple[tuple[bool, bool], ...]]:
    """Return the field and each rule's condition and affect, and which of those the rules have."""
    direction, functions, rules = problem.clock.direction, [], []
    t = (t if direction is None else t * direction).to(u.dtype)

    def trace(name: str, site: object, function: Function, *values: Tensor) -> None:
        try:
            functions.append(fusion.trace(lambda *inputs: [function(*inputs)], site, t, u, *values))
        except Unsupported as obstacle:
            raise Unsupported(f"{name} cannot be compiled: {obstacle}") from None

    trace("f", f, problem.given.field)
    for rank, rule in enumerate(problem.given.rules):
        values = [problem.values[rank]] if rank in problem.values else []
        affect = rule.affect if all(table.shape[1] for table in values) else None
        if rule.condition is not None:
            site = getattr(rule.callback, "condition", None)
            # The solver itself differentiates a continuous condition.
            with torch.set_grad_enabled(torch.is_grad_enabled() or rank < problem.given.watched):
                trace(f"the condition of {rule.name}", site, rule.condition)
        if affect is not None:
            firsts = (table[:, 0] for table in values)
            trace(f"the affect of {rule.name}", rule.callback.affect, affect, *firsts)
        rules.append((rule.condition is not None, affect is not None))
    return functions, tuple(rules)
