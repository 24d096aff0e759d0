"""`Problem`: all that a solve is given, in the form that the solver works on."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from backsweep.ode._autodiff._directions import direction
from backsweep.ode._autodiff._row_derivatives import row_jacobians
from backsweep.ode._host_sync import repeat
from backsweep.ode._indexing import RowFunction
from backsweep.ode._inputs._knots import Knots
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._step_options import AdjointOptions, StepOptions
from backsweep.ode._problem._stops import Saves, Stops
from backsweep.ode._problem._system import FlatCallback, Jumps, System, detached_call, hold
from backsweep.ode._problem._tangent_control import TangentControl
from backsweep.ode._problem._time_span import Clock
from backsweep.ode._problem._tolerance import Tolerance
from backsweep.ode._solvers._brownian import BrownianPath
from backsweep.ode._solvers._interface import Interval, Method, StepResult, VectorField
from backsweep.ode._solvers._jacobians import DenseJacobian, Jacobian, TangentJacobian
from backsweep.ode._solvers._mass_matrix import MassMatrix

# The keys of `Problem.tables`. A callback's values have its priority.
STOPS, SAVES = -2, -1


class UserCall(NamedTuple):
    priority: int
    role: str  # "condition" or "affect"
    callback: FlatCallback
    function: RowFunction
    inputs: list[Tensor]

    @property
    def name(self) -> str:
        return f"the {self.role} of {self.callback.name}"


@dataclass(frozen=True)
class Problem:
    given: System  # in the user's time
    system: System
    frozen: System  # the same, returning no graph
    layout: StateLayout
    method: Method
    tolerance: Tolerance
    clock: Clock
    stops: Stops
    saves: Saves
    schedules: dict[int, Tensor]  # [B or 1, K], by priority
    values: dict[int, Tensor]  # [B, K, ...], by priority
    directions: Tensor  # [C], of the continuous callbacks and then the margins
    terminal: Tensor  # booleans by priority, and one for no callback
    follows_steps: Tensor | None  # booleans by priority, if any callback can wait for its turn
    first_step: float | None
    max_step: float  # the very step of a solver without error control
    least_steps: int | None  # in the span, unless the user has set the longest
    max_steps: int
    max_events: int
    throw: bool
    timed: Tensor | None = None  # [M]: the switches whose times have derivatives
    trained: Tensor | None = None  # [M]: those that count as inside the span, if they are at t0
    uses_time: bool = False  # whether the field does
    hides_time: bool = False  # whether it does so in Python, where autograd cannot see
    hides_state: bool = False  # the same of the state, if no derivative is wanted
    condition_jumps: Jumps = Jumps.NONE
    tangent: TangentControl | None = None
    mass: MassMatrix | None = None
    path: BrownianPath | None = None
    knots: Knots | None = None
    step_times: list[Tensor] | None = None  # is given those at which the steps begin, [B, N]
    options: StepOptions = StepOptions()  # noqa: RUF009
    adjoint_options: AdjointOptions = AdjointOptions()  # noqa: RUF009
    # A kernel has its own: from the problem, t, u and whether a graph is needed; and `repeat`.
    linearise: "Callable[[Problem, Tensor, Tensor, bool], Jacobian] | None" = None
    repeat: Callable[..., Any] = repeat
    plans: dict[Hashable, Any] | None = None  # of compiled solves, if its set-up is cached

    @property
    def is_adaptive(self) -> bool:
        return self.method.is_adaptive

    @property
    def has_free_steps(self) -> bool:
        """Whether a step ends at a time of its own. If not, it keeps its length."""
        return self.method.is_adaptive or self.path is not None

    @property
    def needs_general_loop(self) -> bool:
        return self.step_times is not None or not self.saves.has_ties

    @property
    def has_constraints(self) -> bool:
        return self.mass is not None and self.mass.is_singular

    @property
    def needs_exact_jacobian(self) -> bool:
        return self.method.needs_exact_jacobian or self.mass is not None

    @property
    def tables(self) -> dict[int, Tensor]:
        """The differentiable times and values that steps read, each [B, N, ...]."""
        return {STOPS: self.stops.given, SAVES: self.saves.given, **self.values}

    def requires_grad(self, u0: Tensor, captured: Iterable[Tensor]) -> bool:
        inputs = u0, self.clock.start, *self.tables.values(), *captured
        return torch.is_grad_enabled() and any(each.requires_grad for each in inputs)

    @property
    def longest_step(self) -> Tensor | float:
        if self.least_steps is None or (type(self.least_steps) is int and not self.least_steps):
            return self.max_step
        span = (self.clock.end - self.clock.start).detach()[:, 0]
        return (torch.where(span > 0, span, torch.inf) / self.least_steps).clamp(max=self.max_step)

    def with_functions(self, given: System, **changes: Any) -> "Problem":
        system = given.oriented(self.clock.direction, self.clock.dtype)
        changes |= {"given": given, "system": system, "frozen": system.through(detached_call)}
        vars(problem := object.__new__(Problem)).update(vars(self) | changes)  # `replace` is slow.
        return problem

    def through(self, call: Callable[..., Tensor]) -> "Problem":
        """Return the problem whose functions run as `call(function, *arguments)`."""
        return replace(self, given=self.given.through(call), system=self.system.through(call))

    def without_graph(self, call: Callable[..., Tensor] = detached_call) -> "Problem":
        """`through`, for a `call` that returns values alone."""
        problem = self.through(call)
        return replace(problem, system=replace(problem.system, skips_idle_rows=True))

    def oriented(self, field: RowFunction) -> RowFunction:
        """Take another field from the user's time to solver time."""
        return System(field, [], 0).oriented(self.clock.direction, self.clock.dtype).field

    def holding(self, modes: Tensor | None, column: Tensor | None = None) -> "Problem":
        """As `System.holding`."""
        if modes is None and (column is None or not self.system.widest):
            return self
        system, frozen = (each.holding(modes, column) for each in (self.system, self.frozen))
        if (tangent := self.tangent) is not None and modes is not None:
            tangent = tangent._replace(field=hold(tangent.field, modes))
        return replace(self, system=system, frozen=frozen, tangent=tangent)

    def step(
        self, interval: Interval, u: Tensor, first: Tensor, order: int = 0, end_only: bool = False
    ) -> StepResult:
        """As `Method.step`."""
        return self.method.step(self.vector_field(order), interval, u, first, end_only)

    def vector_field(self, order: int = 0) -> VectorField:
        linearise = functools.partial(self.linearise or Problem._dense_jacobian, self)
        return VectorField(
            self.system.field, self.frozen.field, order, linearise, self.mass, self.path
        )

    def slope(self, t: Tensor, u: Tensor, value: Tensor | None = None) -> Tensor:
        """As `VectorField.slope`, without a graph."""
        if self.mass is None:
            return self.frozen.field(t, u) if value is None else value
        return self.vector_field().slope(t, u, value)

    def spread(self, t: Tensor, u: Tensor) -> Tensor | None:
        """Return what some noise would add to the slope, if the problem has any."""
        if self.path is None:
            return None
        rate = direction([self.path.width], 0, u).expand(len(u), -1)
        return self.frozen.field(t, u, pad(rate, (0, 2))) - self.frozen.field(t, u)

    @property
    def differentiable_slope(self) -> RowFunction:
        return self.system.field if self.mass is None else self.vector_field(1).slope

    def tangent_field(self) -> VectorField:
        """Return the equation of the state and its tangents, side by side. It has no graph."""
        tangent, modes = self.tangent, self.system.modes
        assert tangent is not None

        def linearise(t: Tensor, both: Tensor, _: bool) -> Jacobian:
            if tangent.linearise is not None:
                return tangent.linearise(t, both, *([] if modes is None else [modes]))
            own = self.vector_field().jacobian(t, both.chunk(2**tangent.order, 1)[0])
            return TangentJacobian([own], 2**tangent.order, tangent.is_transposed)

        return VectorField(tangent.field, tangent.field, 0, linearise, self.mass)

    def jacobian_entries(
        self, field: RowFunction, t: Tensor, u: Tensor, keeps_graph: bool = False
    ) -> Tensor:
        """Return them as `DenseJacobian` takes them."""
        if self.needs_exact_jacobian and not (self.hides_time or self.hides_state):
            return row_jacobians(field, t, u, keeps_graph=keeps_graph)
        t = t.detach()
        if self.hides_state:
            entries = self._differences(functools.partial(field, t), u)
        else:
            entries = row_jacobians(functools.partial(field, t), u, keeps_graph=keeps_graph)
        if not self.needs_exact_jacobian:
            return entries
        span = (self.clock.end - self.clock.start).detach()[:, 0].clamp(max=1)
        later = t + torch.finfo(u.dtype).eps ** 0.5 * span + 64 * self.clock.resolution(t)
        by_time = (field(later, u) - field(t, u)) / (later - t).to(u.dtype).unsqueeze(1)
        return torch.cat([(by_time if keeps_graph else by_time.detach())[..., None], entries], 2)

    def _differences(self, field: RowFunction, u: Tensor) -> Tensor:
        """Return the Jacobian by finite differences, [B, D, D]."""
        value, share = field(u), torch.finfo(u.dtype).eps ** 0.5
        moved = u + torch.maximum(share * u.abs(), self.tolerance.atol.clamp(min=share**4))
        columns = torch.eye(u.shape[1], dtype=torch.bool, device=u.device)
        changes = [field(torch.where(column, moved, u)) - value for column in columns]
        return torch.stack(changes, 2) / (moved - u).unsqueeze(1)

    def _dense_jacobian(self, t: Tensor, u: Tensor, keeps_graph: bool) -> Jacobian:
        return DenseJacobian(self.jacobian_entries(self.system.field, t, u, keeps_graph))

    def callback_calls(self, system: System, t: Tensor, u: Tensor) -> Iterator[UserCall]:
        """Yield the conditions and affects of `system` that can run, with arguments to try."""
        for priority, callback in enumerate(system.callbacks):
            if callback.condition is not None:
                yield UserCall(priority, "condition", callback, callback.condition, [t, u])
            values = [self.values[priority]] if priority in self.values else []
            if callback.affect is not None and all(table.shape[1] for table in values):
                inputs = [t, u, *(table[:, 0] for table in values)]
                if callback.width:
                    inputs.append(u.new_ones(len(u), callback.width, dtype=torch.bool))
                yield UserCall(priority, "affect", callback, callback.affect, inputs)

    def slack(self, t: Tensor) -> Tensor:
        return self.clock.slack(t.unsqueeze(1)).squeeze(1)

    def root_slack(self, h: Tensor) -> Tensor:
        """Return how much rounding may move a root that lies in a step of `h`."""
        return h * (4 * torch.finfo(self.layout.dtype).eps)
