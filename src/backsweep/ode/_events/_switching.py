"""What the switches of a field do at an event: change their modes, or slide.

Switches that tie change one at a time, so that each gives its own time a derivative. But one whose
margin jumps with an event, or whose rate does, changes with it and at its time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._row_derivatives import row_gradients
from backsweep.ode._events._location import Crossings
from backsweep.ode._indexing import take_column
from backsweep.ode._problem._consistency import Consistent, make_consistent
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._system import ON_SURFACE

# A field leads back if it does so at this share of its rate of arrival. Less may be rounding.
_TURNS_BACK = 1e-4


class Switched(NamedTuple):
    modes: Tensor
    slides: Tensor  # [B]: the rows in which both sides of the switch lead into it
    jump: Tensor  # [B, D], of the slope
    consistent: Consistent | None  # the state in the new modes, if there are algebraic equations


def switch(
    problem: Problem,
    t: Tensor,
    t_slope: Tensor,
    h: Tensor,
    before: Tensor,
    u: Tensor,
    margins: Tensor,
    chosen: Tensor,
    fired: Tensor,
) -> Switched:
    """Return the modes after an event. `problem` holds those before it.

    Args:
        t_slope, h: when the field is read, and the next step.
        before, margins: the state and the margins, [B, M], before any affect.
        chosen: [B, M], the switch that the event is, in the rows where it is one.
        fired: the rows that have an event.
    """
    frozen = problem.frozen
    assert frozen.switches is not None
    assert frozen.modes is not None
    refresh, old = frozen.switches.refresh, frozen.modes
    modes = refresh(t, u, old, torch.where(chosen, torch.nan, margins))
    arriving = problem.slope(t_slope, before).nan_to_num(0, 0, 0)
    jump = problem.holding(modes).slope(t_slope, u) - arriving

    # `(u < 1) * a + (u >= 1) * b` has two switches on one surface, and no field between them.
    is_switch = chosen.any(1, keepdim=True)
    nudged = frozen.margins(t, torch.addcmul(u, h.to(u.dtype).unsqueeze(1), jump))
    follows = is_switch & (margins <= 0) & (nudged != margins)
    modes = refresh(t, u, old, torch.where(chosen | follows, torch.nan, margins))
    found = None
    if problem.has_constraints:  # Algebraic states jump with a mode, and may change others.
        held, first = frozen.holding(modes), modes
        spared = held.margins(t, u)

        def modes_at(u: Tensor) -> Tensor:
            return refresh(t, u, first, torch.where(chosen, held.margins(t, u), spared))

        u = (found := make_consistent(problem, t_slope, u, fired, modes_at)).u
        modes = modes_at(u)
    leaving = problem.holding(modes).slope(t_slope, u)

    def margin(t: Tensor, u: Tensor) -> Tensor:
        return torch.where(chosen, problem.system.margins(t, u), 0).sum(1)

    _, by_t, by_u = row_gradients(margin, t, before)
    rate, new_rate = (by_t + (by_u * each).sum(1) for each in (arriving, leaving))
    slides = (rate < 0) & (new_rate > -_TURNS_BACK * rate)
    return Switched(modes, slides, leaving - arriving, found)


def leaves_rest(found: Crossings, column: Tensor, rate: Tensor) -> Tensor:
    """Return the rows that were at rest right on a switch, and have only just begun to leave it.

    There the time of the crossing has no derivative. They count as having begun on the far side.
    """
    near, far, _, far_value = found.bracket
    was_on_it = take_column(found.near.value, column) == ON_SURFACE
    return was_on_it & (rate.abs() * (far - near) < 0.1 * far_value.abs())
