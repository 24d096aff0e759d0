"""Whether a function's rows are independent.

The trace is run with NaN in some rows of its inputs. NaN passes through a weight of zero, and here
through both sides of a `where` too, so coupling shows even where it vanishes today. The rows are
chosen so that each is once NaN while any other is not, which takes about log2(B) runs.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep._devices import fork_rng
from backsweep.ode._host_sync import largest
from backsweep.ode._problem._inspection._dataflow import dataflow, sources
from backsweep.ode._problem._inspection._discontinuities import JUMPS, ORDERINGS, RULES, apply_rule
from backsweep.ode._problem._inspection._trace import READS, CallTrace, TorchCall

# Elementwise functions that would lose a NaN.
_ELEMENTWISE = {*JUMPS, "eq", "ne", "isclose", "isnan", "isinf", "isfinite", "nan_to_num", "fmax"}
_ELEMENTWISE |= {"fmin", "where", "masked_fill", "bool", "float", "double", "invert", "and", "or"}
_ELEMENTWISE |= {"xor", "iand", "ior", "ixor", "to_copy"}
_ELEMENTWISE |= {f"{a}_{b}" for a in ("logical", "bitwise") for b in ("and", "or", "xor", "not")}
_ELEMENTWISE -= {*ORDERINGS, "argmax", "argmin", "argsort", "searchsorted", "bucketize"}
_INDEXING = {"getitem", "setitem", "gather", "index_select", "take", "take_along_dim", "scatter"}

# What stands in for the functions along an axis whose results are not floats.
_ALONG_AXIS: dict[str, Callable[..., Tensor]] = {
    "argsort": lambda *args, **kwargs: torch.sort(*args, **kwargs)[0],
    "searchsorted": lambda knots, x, **_: x + knots.sum(-1, keepdim=knots.ndim > 1),
    "bucketize": lambda x, knots, **_: x + knots.sum(),
    "isin": lambda x, others, **_: x + torch.as_tensor(others).sum(),
}
_REDUCTIONS = "any", "all", "is_all_true", "count_nonzero", "argmax", "argmin"
_ALONG_AXIS.update((name, torch.sum) for name in _REDUCTIONS)


class NanReach(NamedTuple):
    """Where the NaN of `rows` got to."""

    rows: Tensor
    result: Tensor  # [B]
    margins: dict[int, Tensor]  # of the calls that jump or have kinks


def _row_sets(batch: int, device: torch.device) -> Tensor:
    """Return booleans [k, B], in which no row's column covers another's (Sperner, 1928)."""
    count = next(k for k in itertools.count(2) if math.comb(k, k // 2) >= batch)
    codes = itertools.islice(itertools.combinations(range(count), count // 2), batch)
    sets = torch.zeros(batch, count, dtype=torch.bool, device="cpu")
    return sets.scatter_(1, torch.tensor(list(codes), device="cpu"), True).T.to(device)


@functools.lru_cache(4)
def nan_reaches(trace: CallTrace) -> list[NanReach] | None:
    """Return None if the trace does not tell."""
    flow, (batch, *_) = dataflow(trace), trace.tensors[0].shape
    if flow.escapes or not trace.is_replayable:
        return None
    with trace.replaying():
        sets = _row_sets(batch, trace.tensors[0].device)
        try:
            clean, *others = (_nan_reach(trace, rows) for rows in (sets[0] & False, *sets))
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None
        return None if clean.result.any() else others


def _nan_reach(trace: CallTrace, rows: Tensor) -> NanReach:
    """Booleans and integers that depend on the inputs are floats here, so that they can be NaN."""
    flow, values, margins = dataflow(trace), trace.made_up(), {}
    for number in 0, 1:
        values[number][rows] = math.nan
    for index, call in enumerate(trace.calls):
        is_dependent = bool(flow.operands[index].inputs)
        if call.name in RULES and (index in flow.jumps or index in flow.kinks):
            margins[index] = margins_of(call, values)[0].isnan().any(-1)
        if call.name in READS:
            continue
        if is_dependent:
            _propagate(trace, call, values)
        else:
            call.run(values)
        # Keep all else finite and in the domain of the usual functions.
        for number in call.results:
            value = values[number]
            if trace.tensors[number].storage == number and value.dtype.to_real().is_floating_point:
                value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
                if is_dependent:
                    value.nan_to_num_(math.nan, 1, 1).abs_().fmod_(0.5).add_(0.5)
                else:
                    value.nan_to_num_(1, 1, 1)
    return NanReach(rows, values[trace.result].isnan().reshape(len(rows), -1).any(1), margins)


def margins_of(call: TorchCall, values: dict[int, Tensor]) -> list[Tensor]:
    """Return the margins of each mode that the call has."""
    found = []

    def hold(true_mode: Callable[[], Tensor], margins: Callable[[Tensor], Tensor]) -> Tensor:
        found.append(margins(mode := true_mode().double().nan_to_num(0)))
        return mode

    args, kwargs = call.arguments(lambda number: values[number].clone())
    apply_rule(hold, call.function, call.name, args, kwargs)
    return found


def _propagate(trace: CallTrace, call: TorchCall, values: dict[int, Tensor]) -> None:
    entries = trace.tensors

    def index(number: int) -> Tensor:
        shape, dtype, device, *_ = entries[number]
        if dtype == values[number].dtype or number == call.operands[0]:
            return values[number]
        return torch.full(shape, dtype == torch.bool, dtype=dtype, device=device)

    args, kwargs = call.arguments(index if call.name in _INDEXING else values.__getitem__)
    if call.name in _ELEMENTWISE:
        shape, dtype, device, *_ = entries[number := call.results[0]]
        read = (values[each] for each in sources(call))
        floats = (x.real for x in read if x.dtype.to_real().is_floating_point)
        total = sum(floats, torch.ones(shape, device=device))
        total = total.to(dtype if dtype.to_real().is_floating_point else entries[1].dtype)
        is_in_place = number in values and values[number].is_floating_point()
        values[number] = values[number].copy_(total) if is_in_place else total
    elif call.name in _ALONG_AXIS:
        values[call.results[0]] = _ALONG_AXIS[call.name](*args, **kwargs)
    elif call.name in ("embedding", "one_hot"):
        shape, dtype, *_ = entries[number := call.results[0]]
        taint = values[call.operands[0]].unsqueeze(-1).expand(shape).clone()
        values[number] = taint.to(dtype) if dtype.is_floating_point else taint
    elif call.name == "setitem" and any(entries[n].dtype == torch.bool for n in call.operands[1:]):
        args[0][args[1]] += args[2]  # Under a mask, the old values may stay.
    elif call.name in _INDEXING:
        result = call.function(*args, **kwargs)
        values[call.results[0]] = args[0] if result is None else result
    else:
        call.run(values)
        if call.name in ORDERINGS and len(call.results) == 2:
            values[call.results[1]] = values[call.results[0]].clone()


def mixes_rows(trace: CallTrace, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether any row of the result depends on another row of `t` or `u`."""
    if len(inputs[0]) == 1:
        return False
    known = _mixes_rows(trace)
    return _differs_by_others(function, *inputs) if known is None else known


@functools.lru_cache(256)
def _mixes_rows(trace: CallTrace) -> bool | None:
    flow = dataflow(trace)
    if any(flow.operands[index].calls for index in flow.branches):
        return True  # One comparison's answer then decides for every row.
    if (found := nan_reaches(trace)) is None:
        return None
    with trace.replaying():
        return any(bool((each.result & ~each.rows).any()) for each in found)


def _differs_by_others(function: Callable[..., Tensor], t: Tensor, u: Tensor, *rest: Any) -> bool:
    """For a function that leaves torch: change some rows, and see whether the others notice."""
    sets = _row_sets(len(u), u.device)
    steps = torch.arange(u.numel(), device=u.device).view_as(u).cos()
    u = u + (0.1 + 0.05 * steps) * (u.abs() + 1e-2)
    other_t, other_u = t + 1e-3 * (t.abs() + 1e-3), 1.3 * u + 0.1

    def call(t: Tensor, u: Tensor) -> Tensor:
        with fork_rng([u.device]):
            return function(t, u.clone(), *rest).detach().reshape(len(u), -1).double().nan_to_num()

    base, noticed = call(t, u), []
    for rows in sets:
        result = call(torch.where(rows, other_t, t), torch.where(rows[:, None], other_u, u))
        noticed.append((result != base).any(1) & ~rows)
    return any(largest(*noticed))
