"""Event location: where the continuous callbacks' conditions cross zero inside a step.

The conditions are sampled along the dense output, and the first change of sign is bracketed and
refined. The state is never nudged. Each condition has a logical side instead. One that is at zero,
to within a band of rounding error, has the side that it is heading for, until it leaves that band.

References:
    Shampine and Thompson, Event location for ordinary differential equations, Computers and
    Mathematics with Applications 39, 2000.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from backsweep.ode._autodiff._directions import direction
from backsweep.ode._autodiff._row_derivatives import row_gradients
from backsweep.ode._events._root_finding import Bracket, tighten
from backsweep.ode._indexing import RowFunction, least_column, select, take_column, take_one
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._system import System
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._solvers._interface import Interval

Path: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]  # offsets in time [B] to t and u
_Conditions: TypeAlias = Callable[[Tensor], list[Tensor]]  # offsets [B, n] to n values, [B, C]

_SAMPLES = 8  # in each step, and one more where a condition comes nearest to zero
_REACHED = -1e-300  # for a sample of zero: the condition may have been zero for a while
_RADIANS = 0.7  # how far an oscillating condition may turn between samples


class Sides(NamedTuple):
    """The conditions at one point, each [B, C] in float64."""

    value: Tensor
    side: Tensor  # 1, -1, or 0 if it is not known yet
    band: Tensor  # positive while the condition is at zero

    def where(self, rows: Tensor, others: "Sides") -> "Sides":
        return Sides(*(select(rows, *pair) for pair in zip(self, others, strict=True)))


class Crossings(NamedTuple):
    armed: Tensor  # [B, C]: the conditions that fire within the bracket
    bracket: Bracket  # the first interval in which any does
    near: Sides
    end: Sides
    growth: Tensor  # [B]: how much longer a step could be and still be sampled well
    undefined: Tensor  # [B, C]: the conditions that were NaN


def _conditions_along(problem: Problem, dense: DenseOutput, reach: Interval) -> _Conditions:
    def conditions(offsets: Tensor) -> list[Tensor]:
        times = dense.t.unsqueeze(1) + offsets
        # Like the field, its switches are not read past a stop.
        t_margins: Sequence[Tensor | None] = [None] * offsets.shape[1]
        if problem.system.switches is not None:
            t_margins = torch.minimum(times, reach.last.unsqueeze(1)).unbind(1)
        points = zip(times.unbind(1), dense.along(problem.method, offsets), t_margins, strict=True)
        return [problem.frozen.conditions(*point) for point in points]

    return conditions


def find_crossings(
    problem: Problem, dense: DenseOutput, reach: Interval, start: Sides, length: Tensor
) -> Crossings:
    """Sample a step up to `length`, [B]."""
    conditions, directions = _conditions_along(problem, dense, reach), problem.directions
    grid = torch.linspace(0, 1, _SAMPLES + 1, dtype=length.dtype, device=length.device)
    offsets = length.unsqueeze(1) * grid
    values = torch.stack([start.value, *conditions(offsets[:, 1:])], 1)
    roughness = values.diff(3, 1).abs().amax(1) / (values.abs().amax(1) + 1e3 * start.band)
    growth = _RADIANS / roughness.nan_to_num(0, 0).amax(1) ** (1 / 3)

    dip = length * _likeliest_dip(values)
    place = (offsets <= dip.unsqueeze(1)).sum(1, keepdim=True)
    [at_dip] = conditions(dip.unsqueeze(1))
    offsets, values = _insert(offsets, place, dip), _insert(values, place, at_dip)

    side, band = start.side.unsqueeze(1), start.band.unsqueeze(1)
    has_left = ((values[:, 1:].abs() > band) | (band == 0)).cumsum(1) > 0
    sides = torch.cat([side, torch.where(has_left, values[:, 1:].sign(), side)], 1)
    bands = torch.cat([band, torch.where(has_left, 0, band)], 1)
    before = sides[:, :-1]
    fires = (before != 0) & (sides[:, 1:] != before) & (before != directions)
    first = fires.any(2).int().argmax(1)

    armed = take_one(fires, first) & (length > 0).unsqueeze(1)
    near = Sides(*(take_one(each, first) for each in (values, sides, bands)))
    at_zero = (armed & (near.band > 0)).any(1)
    far_value = _margin(take_one(values, first + 1), near, armed, at_zero)
    near_value = _margin(near.value, near, armed, at_zero).clamp(min=1e-300)
    near_value = torch.where(at_zero, torch.nan, near_value)
    far_value = torch.where(far_value == 0, _REACHED, far_value)
    bracket = Bracket(take_one(offsets, first), take_one(offsets, first + 1), near_value, far_value)
    end = Sides(values[:, -1], sides[:, -1], bands[:, -1])
    return Crossings(armed, bracket, near, end, growth, values.isnan().any(1))


def _insert(samples: Tensor, place: Tensor, new: Tensor) -> Tensor:
    """Return `samples` [B, n, ...] with `new` at each row's `place`, [B, 1]."""
    slots, new = torch.arange(samples.shape[1] + 1, device=place.device), new.unsqueeze(1)
    later = select(slots > place, torch.cat([new, samples], 1), new)
    return select(slots < place, torch.cat([samples, new], 1), later)


def _likeliest_dip(values: Tensor) -> Tensor:
    """Return the fraction of the step, [B], at which a parabola through three samples first passes
    zero unseen, or else comes nearest to it."""
    left, middle, right = values[:, :-2], values[:, 1:-1], values[:, 2:]
    bend = left - 2 * middle + right
    shift = (left - right) / (2 * bend)
    depth = 1 - (left - right) * shift / (4 * middle)
    number = torch.arange(1, _SAMPLES, device=values.device).unsqueeze(1)
    is_dip = (shift.abs() < 1) & (middle * bend > 0)
    score = torch.where(is_dip, torch.where(depth > 0, depth, number - _SAMPLES), torch.inf)
    places = torch.where(is_dip, number + shift, 0.5).flatten(1)
    return take_column(places, least_column(score.flatten(1))) / _SAMPLES


def _margin(values: Tensor, near: Sides, armed: Tensor, at_zero: Tensor) -> Tensor:
    """Return how far the first of the armed conditions is from firing, [B]."""
    margins = near.side * values - near.band * at_zero.unsqueeze(1)
    return torch.where(armed, margins, torch.inf).amin(1)


def refine_root(
    problem: Problem, dense: DenseOutput, reach: Interval, found: Crossings, bracket: Bracket
) -> tuple[Bracket, Tensor, Tensor]:
    """Return a tighter bracket, the rows where that is enough, and the conditions that tie."""
    conditions, has_switches = _conditions_along(problem, dense, reach), problem.system.switches
    tolerance = problem.root_slack(found.bracket.far) / 4 + 1e-16 * dense.t.abs()
    if has_switches:  # A margin of zero is not yet across.
        tolerance = tolerance + 3e-16 * (dense.t + found.bracket.far).abs()

    def margin(offset: Tensor, at_zero: Tensor) -> Tensor:
        value = _margin(conditions(offset.unsqueeze(1))[0], found.near, found.armed, at_zero)
        return torch.where((value == 0) & (found.bracket.far_value == _REACHED), _REACHED, value)

    bracket = tighten(margin, bracket, tolerance)
    if has_switches:  # One secant step more, since a pulse may be far shorter than a step.
        near, far, near_value, far_value = bracket
        x = torch.lerp(
            near, far, (near_value / (near_value - far_value) + 1e-4).nan_to_num(1).clamp(0, 1)
        )
        is_past = (margin(x, near_value.isnan()) <= 0) & bracket.is_tight(tolerance)
        bracket = bracket._replace(far=torch.where(is_past, x, far))
    offsets = torch.stack([bracket.far, bracket.far + 4 * tolerance], 1)
    here, beyond = (found.near.side * each <= found.near.band for each in conditions(offsets))
    return bracket, bracket.is_tight(tolerance), found.armed & (here | beyond)


def has_jumped(problem: Problem, t: Tensor, first: Bracket, last: Bracket, rate: Tensor) -> Tensor:
    """Return the rows whose condition did not come to zero as the bracket closed."""
    gap, length = last.near_value - last.far_value, last.far - last.near
    is_steep = gap > 100 * rate.abs() * (length + problem.clock.resolution(t))
    has_stayed = gap > 1e-3 * (first.near_value - first.far_value)
    return is_steep & has_stayed & (last.far_value < _REACHED)


def sides_at_root(found: Crossings, values: Tensor) -> Sides:
    """Return the sides at the root, but with the armed conditions still on their old ones."""
    has_left = (values.abs() > found.near.band) | (found.near.band == 0)
    side = torch.where(has_left & ~found.armed, values.sign(), found.near.side)
    return Sides(values, side, torch.where(has_left, 0, found.near.band))


def first_sides(problem: Problem, t: Tensor, u: Tensor, slope: Tensor) -> Sides:
    blank = t.new_zeros(len(t), len(problem.directions))
    unknown = Sides(blank + torch.nan, blank, blank)
    return read_sides(problem, t, u, slope, unknown, blank > 0)


def read_sides(
    problem: Problem, t: Tensor, u: Tensor, slope: Tensor, old: Sides, tied: Tensor
) -> Sides:
    """Return the sides after a jump from `old`, at which the `tied` conditions had their root."""
    parts, system = [], problem.system
    if count := system.columns:
        own = Sides(*(each[:, :count] for each in old))
        parts.append(_callback_sides(problem, t, u, slope, own, tied[:, :count]))
    if system.switches is not None:  # A mode is its own record of the side.
        margins = system.margins(t.detach(), u.detach()).detach()
        parts.append(Sides(margins, torch.ones_like(margins), torch.zeros_like(margins)))
    return Sides(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))


def by_callback(system: System, columns: Tensor) -> Tensor:
    """Turn booleans for each condition and margin, [B, C], into those for each callback."""
    if not system.widest and system.switches is None:
        return columns
    *parts, margins = columns.split([*system.widths, columns.shape[1] - system.columns], 1)
    parts += [margins] * (system.switches is not None)
    return torch.stack([each.any(1) for each in parts], 1)


def _rates(
    condition: RowFunction, t: Tensor, u: Tensor, slope: Tensor, spread: Tensor | None
) -> Tensor:
    """Return [B, 4]: the value, its rate along `slope` and along `spread`, and its terms' size."""
    value, by_t, by_u = row_gradients(condition, t, u)
    size = (by_u * u).abs().sum(1) + (by_t * t).abs()
    scatter = torch.zeros_like(size) if spread is None else (by_u * spread).sum(1).double()
    return torch.stack([value.double(), by_t + (by_u * slope).sum(1), scatter, size], 1)


def _vector_rates(
    problem: Problem,
    condition: RowFunction,
    point: tuple[Tensor, Tensor, Tensor, Tensor | None],
    was_at_zero: Tensor,
) -> Tensor:
    """Return `_rates` for each condition, [B, K, 4]. One far from zero gets only its value."""
    t, u, *_ = point
    change = torch.finfo(u.dtype).eps ** 0.5
    nudged = torch.addcmul(u, u, direction(u.shape[1:], 0, u), value=change)
    value, beside = (condition(*x).detach().double() for x in ((t, u), (t + change * t, nudged)))
    columns = torch.arange(value.shape[1], device=u.device)

    def read_one(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        left, found = state
        column = least_column((~left).long())
        own = _rates(lambda t, u: take_column(condition(t, u), column), *point)
        is_read = left & (columns == column.unsqueeze(1))
        return left & ~is_read, torch.where(is_read.unsqueeze(2), own.unsqueeze(1), found)

    first = was_at_zero | ~(value.abs() > (beside - value).abs()), pad(value.unsqueeze(2), (0, 3))
    return problem.repeat(lambda state: state[0].any(1), read_one, first)[1]  # type: ignore[no-any-return]


def _callback_sides(
    problem: Problem, t: Tensor, u: Tensor, slope: Tensor, old: Sides, tied: Tensor
) -> Sides:
    system, was_at_zero, parts = problem.system, tied | (old.band > 0), []
    point = t, u, slope, problem.spread(t, u)
    for callback, own in zip(system.callbacks, was_at_zero.split(system.widths, 1), strict=False):
        assert callback.condition is not None
        if callback.width:
            parts.append(_vector_rates(problem, callback.condition, point, own))
        else:
            parts.append(_rates(callback.condition, *point).unsqueeze(1))
    value, rate, scatter, size = torch.cat(parts, 1).unbind(2)
    noise = 4 * torch.finfo(u.dtype).eps * size.nan_to_num(0, 0) + 1e-300
    band = torch.maximum(noise + torch.where(tied, 2 * old.value.abs(), 0), old.band)

    is_at_zero = (value.abs() <= band) & (was_at_zero | (value != old.value))
    heading = torch.where(rate.abs() > 0, rate.sign(), old.side * was_at_zero)
    if problem.path is not None:  # Noise may take it to either side.
        heading = heading * (scatter == 0)
    side = torch.where(value == old.value, old.side, value.sign())
    return Sides(value, torch.where(is_at_zero, heading, side), torch.where(is_at_zero, band, 0))


def crossing_rates(
    system: System, priorities: Iterable[int], priority: Tensor, path: Path, offset: Tensor
) -> Tensor:
    """Return how fast the condition of each row's callback changes along `path`, or 0."""
    rates = torch.zeros_like(offset)
    for each in priorities:
        if each < system.monitored:
            condition = system.crossing(each)
            _, rate = row_gradients(lambda x, g=condition: g(*path(x)), offset)
            rates = torch.where(priority == each, rate, rates)
    return rates.nan_to_num(0, 0, 0)
