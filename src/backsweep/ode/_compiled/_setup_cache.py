"""`set_up`, remembered for constant times: it takes longer than a small compiled solve."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from backsweep import _devices, _torch
from backsweep.ode._autodiff._perturbation import is_differentiated
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._functions import Drivers, build_system
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._setup import list_callbacks, set_up
from backsweep.ode._problem._stops import read_values
from backsweep.ode._problem._system import System
from backsweep.ode._solvers._interface import Solver

# Past these, the solve itself outlasts its set-up, and the tables are too large to keep.
_MOST_NUMBERS, _MOST_ENTRIES = 2**14, 2**18
_TIMES = torch.float32, torch.float64, torch.int64
_PLAIN = {type(None), int, str, range, torch.dtype}
_SCHEDULING = "times", "period", "direction", "terminal"


class _Varies(Exception):
    pass


def cached_set_up(
    f: Callable[..., Any],
    layout: StateLayout,
    span: Any,
    *,
    callbacks: Any,
    drivers: Drivers,
    **options: Any,
) -> Problem:
    callbacks = list_callbacks(callbacks)
    scheduling = [getattr(each, name, None) for each in callbacks for name in _SCHEDULING]
    try:
        if not (_torch.is_only_transformed() and callable(f) and _is_known(layout.device)):
            raise _Varies
        cached = _cached_problem(
            _by_value([span, *scheduling, *options.values()]),
            (*options, *map(type, callbacks)),
            layout.signature(),
            torch.is_inference_mode_enabled(),
        )
    except _Varies:
        return set_up(f, layout, span, callbacks=callbacks, drivers=drivers, **options)
    if cached:
        [problem] = cached
    else:  # The values are read at each call, and the user's model must not be kept alive.
        blank = [
            dataclasses.replace(x, values=None) if hasattr(x, "values") else x for x in callbacks
        ]
        with _torch.outside_func_transforms():
            problem = set_up(f, layout, span, callbacks=blank, drivers=drivers, **options)
        tables = problem.stops.at, problem.saves.at, problem.tolerance.rtol
        if max(map(Tensor.numel, tables)) <= _MOST_ENTRIES:
            cached[:] = [
                problem := problem.with_functions(System(torch.add, [], 0), plans={}, knots=None)
            ]
    given = build_system(f, callbacks, layout, problem.mass, drivers, options.get("widths", ()))
    values = read_values(given.callbacks, problem.schedules, layout)
    return problem.with_functions(given, layout=layout, values=values, knots=drivers.knots)


@functools.lru_cache(16)
def _cached_problem(*key: Hashable) -> list[Problem]:
    return []


def _is_known(device: torch.device) -> bool:
    return device.type == "cpu" or (_devices.is_cuda(device) and not _devices.is_capturing(device))


def _by_value(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple) and len(value) <= _MOST_NUMBERS:
        return kind, *[each if type(each) in _PLAIN else _by_value(each) for each in value]
    if kind in (bool, float):  # 1.0, 1 and True are equal, and so are the two zeros.
        return kind, repr(value)
    if isinstance(value, Solver):
        return value
    if (
        kind is Tensor
        and _is_known(value.device)
        and value.dtype in _TIMES
        and value.layout == torch.strided
    ):
        is_known = not (_torch.is_transformed(value) or is_differentiated(value))
        if is_known and value.numel() <= _MOST_NUMBERS:
            with _torch.outside_func_transforms():
                return value.dtype, value.shape, value.device, value.numpy(force=True).tobytes()
    raise _Varies
