"""`set_up`, remembered for constant times: it takes longer than a small compiled solve."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._setup import list_callbacks, set_up
from backsweep.ode._problem._stops import read_values
from backsweep.ode._problem._system import System, build_system
from backsweep.ode._solvers._interface import Solver

# Past these, the solve itself outlasts its set-up, and the tables are too large to keep.
_MOST_NUMBERS, _MOST_ENTRIES = 2**14, 2**18
_TIMES = torch.float32, torch.float64, torch.int64
_SCHEDULING = "times", "period", "direction", "terminal"


class _Varies(Exception):
    pass


def cached_set_up(
    f: Callable[..., Any], layout: StateLayout, span: Any, *, callbacks: Any, **options: Any
) -> Problem:
    callbacks = list_callbacks(callbacks)
    scheduling = [[getattr(each, name, None) for name in _SCHEDULING] for each in callbacks]
    try:
        if _torch.is_intercepted() or not callable(f) or layout.device.type != "cpu":
            raise _Varies
        cached = _cached_problem(
            _by_value([span, scheduling, *options.items()]),
            tuple(map(type, callbacks)),
            layout.signature(),
            torch.is_inference_mode_enabled(),
        )
    except _Varies:
        cached = []
    if cached:
        given = build_system(f, callbacks, layout)
        values = read_values(given.callbacks, cached[0].schedules, layout)
        return dataclasses.replace(cached[0], layout=layout, values=values).with_functions(given)

    problem = set_up(f, layout, span, callbacks=callbacks, **options)
    tables = problem.stops.at, problem.saves.at, problem.tolerance.rtol
    if max(map(Tensor.numel, tables)) <= _MOST_ENTRIES:
        blank = System(torch.add, [], 0)  # The user's model must not be kept alive.
        cached.append(dataclasses.replace(problem, values={}).with_functions(blank))
    return problem


@functools.lru_cache(16)
def _cached_problem(*key: Hashable) -> list[Problem]:
    return []


def _by_value(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple) and len(value) <= _MOST_NUMBERS:
        return kind, *map(_by_value, value)
    if value is None or kind in (bool, int, str, range, torch.dtype) or isinstance(value, Solver):
        return kind, value
    if kind is float:
        return value.hex()
    is_known = kind is Tensor and value.is_cpu and not value.requires_grad
    if is_known and value.numel() <= _MOST_NUMBERS and value.dtype in _TIMES:
        return value.dtype, value.shape, value.numpy(force=True).tobytes()
    raise _Varies
