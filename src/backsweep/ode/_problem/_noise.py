"""`noise=`: its checks, its keys, and the field that a stochastic method steps on."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.kernels import to_device
from backsweep.ode._autodiff._higher_orders import is_varied
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import count_below
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._stops import Stops
from backsweep.ode._problem._time_span import FOREVER, Clock, TimeReader
from backsweep.ode._solvers._brownian import BrownianPath
from backsweep.ode._solvers._explicit import Heun
from backsweep.ode._solvers._stochastic import EulerMaruyama, Milstein

_Function = Callable[[Tensor, Any], Any]


class Noise(NamedTuple):
    """
    Attributes:
        motions: how many each sample has, or None if the noise is diagonal.
        support: for Milstein's method, the multiple of `g` at which `g` is read again.
    """

    g: _Function
    motions: int | None
    support: float | None

    def width(self, layout: StateLayout) -> int:
        """Return how many Brownian motions a row of the solver has."""
        if self.motions is None:
            return sum(map(math.prod, layout.shapes)) // layout.batch
        return self.motions * (layout.samples or 1)

    def term(
        self,
        call: Callable[[_Function, Tensor], Any],
        layout: StateLayout,
        u: Tensor,
        drive: Tensor,
    ) -> Tensor:
        """Return what the noise adds to the slope. `drive` is as from `BrownianPath.drive`."""
        rate, h, sign = drive.split([drive.shape[1] - 2, 1, 1], 1)
        g = self._leaves(call(self.g, u), layout)
        term = self._applied(g, rate, layout)
        if self.support is None:
            return term
        moved = torch.add(u[:, : layout.width], self._applied(g, None, layout), alpha=self.support)
        again = self._leaves(call(self.g, moved), layout)
        changes = [later - earlier for later, earlier in zip(again, g, strict=True)]
        weights = (h * rate.square() - sign) / (2 * self.support)
        return term + self._applied(changes, weights, layout)

    def _leaves(self, result: Any, layout: StateLayout) -> list[Tensor]:
        leaves, motions = _read_shapes(result, layout)
        if motions != self.motions:
            raise ValueError(
                "noise returned another shape than at its first call. It must keep one."
            )
        return leaves

    def _applied(self, g: list[Tensor], rate: Tensor | None, layout: StateLayout) -> Tensor:
        """Return `g rate`, flat. None stands for ones."""
        if rate is not None and self.motions is None:
            parts = rate.split([each.numel() // layout.batch for each in g], 1)
            g = [each * part.reshape(each.shape) for each, part in zip(g, parts, strict=True)]
        elif rate is not None:
            rows = (layout.samples or layout.batch,) * (layout.is_batched or bool(layout.samples))
            g = [x * rate.reshape(*rows, *[1] * (x.ndim - len(rows) - 1), -1) for x in g]
        g = g if self.motions is None else [each.sum(-1) for each in g]
        return layout.flatten(layout.like_state(g), "noise")


def read_noise(
    g: Any, solver: object, layout: StateLayout, span: Any, u: Tensor
) -> tuple[Noise, StateLayout]:
    """Call `g` once, for its shape. Return too a layout with room for the path's columns."""
    if not callable(g):
        raise TypeError(
            f"noise must be a function of (t, u), but is a {type(g).__name__}. For a constant, "
            "write noise=lambda t, u: sigma * torch.ones_like(u)."
        )
    if not isinstance(solver, EulerMaruyama | Milstein | Heun):
        raise ValueError(
            f"noise= needs fixed steps of a stochastic method, and the solver is {solver!r}. Pass "
            "solver=bs.ode.EulerMaruyama(dt) or Milstein(dt) for Itô's equation, or Heun(dt) for "
            "Stratonovich's."
        )
    clock = TimeReader(span, layout).clock
    t = clock.as_given(clock.start.detach()[:, 0].expand(len(u))).clone()
    _, motions = _read_shapes(g(layout.time(t), layout.nest(u.detach().clone())), layout)
    if isinstance(solver, Milstein) and (motions or 1) > 1:
        raise ValueError(
            f"Milstein needs diagonal or scalar noise, but noise has {motions} Brownian motions "
            "for each state. Pass solver=bs.ode.EulerMaruyama(dt)."
        )
    noise = Noise(g, motions, math.sqrt(solver.dt) if isinstance(solver, Milstein) else None)
    return noise, layout.hiding_columns()


def _read_shapes(result: Any, layout: StateLayout) -> tuple[list[Tensor], int | None]:
    leaves, kinds = layout.leaves(result, "noise"), set[int | None]()
    for leaf, shape in zip(leaves, layout.shapes, strict=True):
        found = leaf.shape if isinstance(leaf, Tensor) else None
        if found is None or not (found == shape or (found[:-1] == shape and found[-1])):
            what = f"a {type(leaf).__name__}" if found is None else f"shape {list(found)}"
            raise ValueError(
                f"noise returned {what} for a state of shape {list(shape)}. It must have that "
                "shape for diagonal noise, or one more axis, last, with an entry for each Brownian "
                "motion. To broadcast it, multiply by torch.ones_like(u)."
            )
        kinds.add(None if found == shape else found[-1])
    if len(kinds) > 1:
        raise ValueError(
            f"noise returned shapes {[list(each.shape) for each in leaves]}. Either each is its "
            "state's, or all have one more axis of the same length."
        )
    return leaves, kinds.pop()


def draw_keys(generator: Any, layout: StateLayout) -> Tensor:
    """Return a key for each row. By default they are the CPU's, and so the same on any device."""
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(
            f"generator must be a torch.Generator, not {generator!r}. For a seed, pass "
            "torch.Generator().manual_seed(seed)."
        )

    def draw() -> Tensor:
        device = "cpu" if generator is None else generator.device
        keys = torch.randint(
            -(2**63), 2**63 - 1, [layout.batch], generator=generator, device=device
        )
        return to_device(keys, layout.device)

    # `jacfwd` and `hessian` map over tangents alone, which must all see one path.
    pairs = itertools.pairwise([*_torch.func_transforms(), None])
    if any(outer == "Vmap" and inner != "Jvp" for outer, inner in pairs):
        return draw()
    with _torch.outside_func_transforms():
        return draw()


def brownian_path(
    width: int, dt: float, clock: Clock, schedules: Mapping[int, Tensor], stops: Stops
) -> BrownianPath:
    """Return it without keys, which are drawn once all else is known to be in order."""
    start = clock.start.detach()[:, 0]
    path = BrownianPath(stops.last, width, True, start, dt, clock.direction, clock.eps)
    _refuse_singular_times(path, clock, schedules, stops)
    is_off_grid = ~path.is_on_grid(stops.at.T) & (stops.at.T < FOREVER)
    return path._replace(is_refined=largest(is_off_grid.any(0))[0])


def _refuse_singular_times(
    path: BrownianPath, clock: Clock, schedules: Mapping[int, Tensor], stops: Stops
) -> None:
    """Beside a point that is fixed, the path moves as the square root of the time."""
    trained = [each for each in (*schedules.values(), clock.end) if is_varied(each)]
    if is_varied(clock.start):
        raise ValueError(
            "With noise=, t0 has no derivative, as the Brownian path begins there. Detach it."
        )
    for times in (each.detach().expand(len(stops.at), -1) for each in trained):
        is_on_grid, tie = path.is_on_grid(times.T).T, path.tie(times.T).T
        earlier, until = (count_below(stops.at.contiguous(), times + each) for each in (-tie, tie))
        is_tied = until.minimum(stops.last.unsqueeze(1) + 1) - earlier > 1
        if largest((clock.covers(times) & (is_on_grid | is_tied)).any(1))[0]:
            raise ValueError(
                "With noise=, a time that needs a gradient must not be a multiple of dt from t0, "
                "nor tie with another stop: the Brownian path has no derivative there. Move it "
                "inside a step, or detach it."
            )
