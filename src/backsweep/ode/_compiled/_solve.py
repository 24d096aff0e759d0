"""Trace the user's functions, and solve in kernels."""

import contextlib
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from backsweep import _torch, compiler
from backsweep._tape_context import is_recording
from backsweep.compiler import Function, KernelSpec, Pattern, TracedFunction, Unsupported
from backsweep.ode._adjoints._selection import checkpoint_limit
from backsweep.ode._autodiff._higher_orders import is_varied
from backsweep.ode._autodiff._linearisation import transform_order
from backsweep.ode._autodiff._perturbation import has_tangent
from backsweep.ode._compiled._directions import Directions
from backsweep.ode._compiled._kernels import Plan, SolveKernels
from backsweep.ode._compiled._launch import Form
from backsweep.ode._compiled._result import status_of, to_solution
from backsweep.ode._compiled._rules import solve_with_rules
from backsweep.ode._compiled._solve_again import SolveAgain
from backsweep.ode._compiled._tracing import Traced, trace_problem
from backsweep.ode._compiled.bodies._forward import forward_kernel
from backsweep.ode._compiled.bodies._problem import KernelSettings, to_buffers, value_tables
from backsweep.ode._eager_solve import eager_outputs
from backsweep.ode._host_sync import is_mapped
from backsweep.ode._problem._definition import Problem
from backsweep.ode._sensitivities import (
    SENSITIVITIES,
    Backprop,
    BacksolveAdjoint,
    DiscreteAdjoint,
    InterpolatingAdjoint,
    Sensitivity,
)
from backsweep.ode._solution import Solution
from backsweep.ode._stepping._outputs import Outputs

_DEFAULT = DiscreteAdjoint()
_LARGEST_STATE = 4096
_LARGEST_GPU_STATE, _MOST_GPU_PRODUCTS = 256, 256**2
_MOST_FORMS = 32  # that one problem keeps


def integrate_compiled(
    f: object, problem: Problem, u0: Tensor, sensitivity: Sensitivity
) -> Solution:
    """Raises `Unsupported` and `NewKnots` before it has done anything that shows."""
    compiler.backend_for(compiler.check_device([u0]))
    if not isinstance(sensitivity, SENSITIVITIES):
        raise Unsupported("of its sensitivity")  # The eager path has the error for it.
    if _torch.is_intercepted() and sensitivity not in (_DEFAULT, Backprop()):
        raise Unsupported(f"{sensitivity} has no kernel under a transform")
    if u0.shape[1] > _LARGEST_STATE:
        raise Unsupported(f"a sample has more than {_LARGEST_STATE:,} states")
    return to_solution(problem, *_solve(f, problem, u0, sensitivity))


def _solve_again(problem: Problem, u0: Tensor, compile: bool) -> dict[str, Tensor]:
    if compile:
        found = _solve(None, problem, u0, _DEFAULT)[0]
        return {name: found[name] for name in Outputs._fields}
    outputs = eager_outputs(problem, u0)._asdict().items()
    return {name: x if name in ("t", "u") else x.transpose(0, 1) for name, x in outputs}


def _solve(
    f: object, problem: Problem, u0: Tensor, sensitivity: Sensitivity
) -> tuple[dict[str, Tensor], Tensor]:
    is_transformed, order = _torch.is_intercepted(), 0
    is_trained = _is_trained_under_transforms if is_transformed else _is_trained
    given = u0, problem.clock.start, *problem.tables.values()

    def order_for(functions: Sequence[TracedFunction]) -> int:
        nonlocal order
        if any(map(is_trained, (*given, *(x for each in functions for x in each.tensors)))):
            order = max(1, transform_order() if is_transformed else 0)
        return order

    traced = trace_problem(f, problem, u0, order_for)
    if not u0.is_cpu:
        _check_width(traced.functions[0], u0)
    if order and isinstance(sensitivity, BacksolveAdjoint):
        raise Unsupported("BacksolveAdjoint() has no kernel; InterpolatingAdjoint() has")
    tensors = {"u0": u0, **value_tables(traced.problem)}
    if problem.path is not None:
        tensors["keys"] = problem.path.keys
    own = functions = [_named(n, each, tensors) for n, each in enumerate(traced.functions)]
    if traced.own is not traced.functions:
        own = [_named(-1, traced.own[0], tensors), *functions[1 : len(traced.own)]]
    weights = {name for each in (*functions, own[0]) for name in each.weights}
    pattern, is_recorded = _pattern(traced), is_recording.get() and order > 0
    layouts = [
        (x.shape, x.dtype, is_trained(x), is_transformed and is_mapped(x)) for x in tensors.values()
    ]
    graphs = [each.graph.digest for each in (*functions, own[0])]
    options = sensitivity, order, is_recorded, traced.problem.max_step, problem.step_times is None
    key = *options, traced.problem.condition_jumps, pattern, traced.roles, *graphs, *layouts
    if (plan := problem.plans.get(key) if problem.plans else None) is None:
        per_row = weights if is_recorded else ()
        plan, times = _plan(
            traced, functions, tensors, per_row, pattern, sensitivity, order, is_trained
        )
        tensors |= times
        if problem.plans is not None and not times:
            if len(problem.plans) >= _MOST_FORMS:
                problem.plans.clear()
            problem.plans[key] = plan
    if is_recorded:
        problem.given.field(*traced.inputs[:2])  # A tape must see whether `f` reads data.
        # An input without a gradient shows it that there may be data in the rest.
        tensors = _for_each_row(tensors, weights, u0.shape[0])
        inputs = tensors = tensors | {"rtol": problem.tolerance.rtol}
    else:
        is_input = _is_input_under_transforms if is_transformed else _is_trained
        inputs = {name: each for name, each in tensors.items() if is_input(each)}
    kernels = SolveKernels(plan, tensors, SolveAgain(problem, own, traced.roles, _solve_again))
    found = solve_with_rules(kernels, inputs)

    return found, status_of(traced.problem, found, kernels.most.status > 0)


def _check_width(field: TracedFunction, u0: Tensor) -> None:
    """A thread multiplies alone, so a wide field is quicker in the library's products."""
    sizes = {
        "states in a sample": (u0.shape[1], _LARGEST_GPU_STATE),
        "weights in the products of f": (
            field.graph.multiplications(field.weights),
            _MOST_GPU_PRODUCTS,
        ),
    }
    for what, (size, limit) in sizes.items():
        if size > limit:
            raise Unsupported(
                f"it is too wide for a GPU's thread, with {size:,} {what}, of at most {limit:,} "
                "(pass compile=False, or compile it on the CPU)"
            )


def _plan(
    traced: Traced,
    functions: Sequence[Function],
    tensors: dict[str, Tensor],
    per_row: Collection[str],
    pattern: Pattern | None,
    sensitivity: Sensitivity,
    order: int,
    is_trained: Callable[[Tensor], bool],
) -> tuple[Plan, dict[str, Tensor]]:
    """Return too the problem's tensors that are no constants, as only a new problem's can be."""
    problem, u0, field = traced.problem, tensors["u0"], functions[0]
    is_plain = problem.plans is not None and not problem.system.switches
    with _torch.outside_func_transforms() if is_plain else contextlib.nullcontext():
        buffers, indexed = to_buffers(problem, is_trained, order > 0, is_trained(u0))
    times = {name: x for name, x in buffers.items() if _is_input_under_transforms(x)}
    constants = {name: x for name, x in buffers.items() if name not in times}
    ranks = {name: each.ndim for name, each in (buffers | tensors).items()}
    ranks |= {name: 3 for name in per_row if tensors[name].requires_grad}
    indexed |= {name for name in tensors if name.startswith("values")}
    indexed |= {x for each in functions for x in each.arguments if tensors[x].ndim == 3}
    axes = dict.fromkeys(indexed, 1)
    settings = _settings(traced, pattern, order > 0)
    spec = KernelSpec(
        "", forward_kernel, settings, u0.shape[0], u0.dtype, constants, axes, functions
    )
    trained = {name: tensors[name] for name in field.captures if is_trained(tensors[name])}
    is_continuous = isinstance(sensitivity, InterpolatingAdjoint) and problem.is_adaptive
    plan = Plan(
        Form(spec, ranks),
        Directions(field, trained, traced.uses_time, u0.device),
        is_wanted=order > 0,
        is_mapped=any(map(is_mapped, (*tensors.values(), *times.values()))),
        is_interpolating=is_continuous and problem.mass is None,
        checkpoints=checkpoint_limit(sensitivity) if order and problem.step_times is None else None,
        passes_kinks=traced.has_kinks and problem.is_adaptive and order < 2,
        refuses_nan=problem.throw,
        keeps_step_times=problem.step_times is not None,
    )
    return plan, times


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _is_trained_under_transforms(tensor: Tensor) -> bool:
    """They wrap constants too, which then only make the steps a little more careful."""
    if not tensor.is_floating_point():
        return False
    if _torch.is_transformed(tensor) and transform_order():
        return True
    plain = _torch.untransformed(tensor)
    with _torch.outside_func_transforms():
        return _is_trained(plain) or (_torch.in_dual_level() and has_tangent(plain))


def _is_input_under_transforms(tensor: Tensor) -> bool:
    return _torch.is_transformed(tensor) or _is_trained_under_transforms(tensor)


def _named(number: int, function: TracedFunction, tensors: dict[str, Tensor]) -> Function:
    """Add the function's captures to `tensors`."""
    names = [f"capture {number} {place}" for place in range(len(function.tensors))]
    tensors.update(zip(names, function.tensors, strict=True))
    count = len(function.arguments)
    return Function(function.graph, names[:count], names[count:])


def _for_each_row(
    tensors: dict[str, Tensor], weights: Collection[str], batch: int
) -> dict[str, Tensor]:
    """Show a tape what the rows share, as broadcasts. Each row then has a gradient of its own."""
    return tensors | {
        name: each.expand(batch, *each.shape[name not in weights :])
        for name, each in tensors.items()
        if each.requires_grad
    }


def _pattern(traced: Traced) -> Pattern | None:
    field, mass = traced.functions[0], traced.problem.mass
    if traced.problem.method.is_explicit:
        return None
    constants = [
        None if is_varied(x) or is_mapped(x) else _torch.untransformed(x) for x in field.weights
    ]
    with _torch.outside_func_transforms():
        return compiler.jacobian_pattern(
            field.graph,
            traced.inputs,
            field.arguments,
            field.weights,
            constants,
            mass and mass.columns,
        )


def _settings(traced: Traced, pattern: Pattern | None, is_wanted: bool) -> KernelSettings:
    problem = traced.problem
    switches, mass = problem.system.switches, problem.mass
    has_tangent = is_wanted and problem.is_adaptive
    return KernelSettings(
        problem.method, tuple(problem.tolerance.sizes), traced.callbacks, problem.system.monitored,
        problem.saves.right, problem.clock.dtype, switches.width if switches else 0,
        switches.dtype if switches else problem.clock.dtype, pattern,
        mass and (tuple(map(tuple, _on_host(mass.columns))), mass.is_singular),
        problem.path and (problem.path.width, problem.path.is_refined),
        problem.first_step is not None, int(has_tangent), traced.has_kinks and has_tangent,
        traced.uses_time and problem.least_steps is not None, problem.condition_jumps,
    )  # fmt: skip


def _on_host(tensor: Tensor) -> list[list[int]]:
    with _torch.outside_func_transforms():
        return tensor.tolist()
