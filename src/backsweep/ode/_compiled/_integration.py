"""Record the user's functions, run the two drivers on them, and join those as one autograd node."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep import fusion
from backsweep._recording import is_recording
from backsweep.fusion import Job, Unsupported
from backsweep.ode._adjoint import as_node, own_saved_tensors
from backsweep.ode._compiled._adjoint import sweep
from backsweep.ode._compiled._march import Counts, march
from backsweep.ode._compiled._problem import Form, Step, flat_entries, take_apart
from backsweep.ode._problem import Problem
from backsweep.ode._replay import SAVES, STOPS, tables_of
from backsweep.ode._result import judge, present
from backsweep.ode._sensitivities import DiscreteAdjoint, Sensitivity
from backsweep.ode._solution import Solution, Stats
from backsweep.ode._system import Function
from backsweep.ode._trajectory import Ending, Outputs

_DEFAULT = DiscreteAdjoint()
_LARGEST_STATE = 4096


def integrate_compiled(f: object, problem: Problem, u0: Tensor, sensitivity: Any) -> Solution:
    """Raises `Unsupported` before it has done anything that shows."""
    _check_options(problem, u0, sensitivity)
    layout, t0 = problem.clock.layout, problem.clock.start[:, 0].expand(len(u0))
    with own_saved_tensors():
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
    outputs, end, counts, tape = _solve(problem, job, u0.detach(), has_gradients)
    end = judge(problem, end, outputs, has_gradients)
    if has_gradients:
        # The copies keep the gradient right, whatever happens to the weights before it is taken.
        backward = job._replace(
            title="a solve's gradient",
            driver=sweep,
            rows={**job.rows, "taped": counts.taped},
            tables={**job.tables, **tape},
            functions=[f.reading([each.detach().clone() for each in f.tensors]) for f in functions],
            wanted=[[each.requires_grad for each in f.tensors] for f in functions],
        )
        shapes = {key: table.shape for key, table in given.items()}
        fusion.prepare(_with_cotangents(backward, outputs, shapes)[0])
        with own_saved_tensors():
            outputs = as_node(outputs, functools.partial(_pull_back, backward, shapes), inputs, ())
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
    t, functions, rules = (
        (t if problem.clock.direction is None else t * problem.clock.direction).to(u.dtype),
        [],
        [],
    )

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
            trace(
                f"the condition of {rule.name}",
                getattr(rule.callback, "condition", None),
                rule.condition,
            )
        if affect is not None:
            trace(
                f"the affect of {rule.name}",
                rule.callback.affect,
                affect,
                *(table[:, 0] for table in values),
            )
        rules.append((rule.condition is not None, affect is not None))
    return functions, tuple(rules)


@functools.lru_cache(256)
def _room(field: str, batch: int) -> list[int]:
    """Return how many steps and events such a solve needed last time, to be updated in place."""
    return [64, 8]


def _solve(
    problem: Problem, job: Job, u0: Tensor, keeps_tape: bool
) -> tuple[Outputs, Ending, Counts, dict[str, Tensor]]:
    """Guess the sizes of the tape and the event log. If they were too small, solve again."""
    (batch, size), times = u0.shape, job.rows["start"]
    room, stops = _room(job.functions[0].graph.digest, batch), job.tables["at"].shape[1]
    steps, events = room[0] + room[0] // 2 + stops, room[1] + room[1] // 2 + stops

    def table(like: Tensor, slots: int, width: int) -> Tensor:
        return like.new_empty_strided((batch, slots, width), (width, batch * width, 1))

    while True:
        steps *= keeps_tape
        tape = {"steps": table(times, steps, len(Step._fields)), "states": table(u0, steps, size)}
        ys = table(u0, job.tables["saves"].shape[1], size).zero_()
        log = {
            name: table(like, events, width).zero_()
            for name, like, width in (
                ("notes", times, 4),
                ("u_before", u0, size),
                ("u_after", u0, size),
            )
        }
        t, u = times.new_zeros(batch), u0.new_zeros(batch, size)
        numbers = job.rows["last"].new_zeros(len(Counts._fields), batch)
        rows = {**job.rows, "u0": u0, "t": t, "u": u, "counts": numbers.T}
        fusion.launch(job._replace(rows=rows, tables={**job.tables, **tape, **log, "ys": ys}))
        most = Counts(*numbers.amax(1).tolist())
        room[:] = most.taped, most.events  # type: ignore[assignment]
        if room[0] * keeps_tape <= steps and room[1] <= events:
            break
        steps, events = room

    counts = Counts(*numbers.unbind())
    notes, before, after = (each[:, : room[1]].detach() for each in log.values())
    when, rate, rank, is_flat = notes.unbind(2)
    end = Ending(t, *counts[:4], rank.long(), is_flat.long(), rate)
    return Outputs(ys, t, u, when.detach(), before, after), end, counts, tape


def _with_cotangents(
    job: Job, given: Outputs, shapes: Mapping[int, torch.Size]
) -> tuple[Job, list[Tensor]]:
    """Return the backward job, and where it puts the gradients of t0, u0 and the tables."""
    names = {STOPS: ("at", "of_stops"), SAVES: ("saves", "of_saves")}
    names |= {int(n[6:]): (n, f"of_{n}") for n in job.tables if n.startswith("values")}
    tables = {"of_ys": given.ys, "of_times": given.times}
    tables |= {"of_before": given.before, "of_after": given.after}
    gradients = [given.t.new_empty(given.t.shape), given.u.new_empty(given.u.shape)]
    rows = {"of_t": given.t, "of_u": given.u, "of_t0": gradients[0], "of_u0": gradients[1]}
    for key, (source, name) in names.items():
        like = job.tables[source]
        if key in shapes:
            gradients.append(like.new_zeros(shapes[key]))
        tables[name] = flat_entries(gradients[-1]) if key in shapes else like[:, :0]
    return job._replace(rows={**job.rows, **rows}, tables={**job.tables, **tables}), gradients


def _pull_back(
    job: Job, shapes: Mapping[int, torch.Size], cotangents: Sequence[Tensor]
) -> Sequence[Tensor]:
    if Outputs(*cotangents).t.ndim > 1:
        slices = zip(*(each.unbind(-1) for each in cotangents), strict=True)
        found = [_pull_back(job, shapes, each) for each in slices]
        return [torch.stack(each, -1) for each in zip(*found, strict=True)]
    job, gradients = _with_cotangents(job, Outputs(*cotangents), shapes)
    return [*gradients, *fusion.launch(job)]
