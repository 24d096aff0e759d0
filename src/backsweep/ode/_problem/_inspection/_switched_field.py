"""A field whose switches are held in given modes, [B, M] in float64, and its margins."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep._dynamo import force_eager
from backsweep.ode._arguments import common_device
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._inspection import _trace
from backsweep.ode._problem._inspection._dataflow import dataflow
from backsweep.ode._problem._inspection._discontinuities import RULES, apply_rule
from backsweep.ode._problem._inspection._switches import Switch, find_switches
from backsweep.ode._problem._inspection._trace import CallSite, CallTrace
from backsweep.ode._problem._system import ON_SURFACE
from backsweep.ode._solution import SolveError

MOST_MODES = 2**20  # for each sample


class TooFewModes(Exception):
    """A new branch of the field has more modes than the solve has room for. Begin it again."""


class SwitchedField:
    """`field`, `margins` and `refresh`, as `System` describes them.

    Args:
        first: a trace of `field`. Other branches are traced when they are first taken.
    """

    def __init__(
        self, field: RowFunction, first: CallTrace, order: int, holds_kinks: bool = False
    ) -> None:
        self._field, self._order, self._holds_kinks = field, order, holds_kinks
        self._batch = first.tensors[0].shape[0]
        self._has_branches = self._batch == 1 and bool(dataflow(first).branches)
        self._switches: dict[CallSite, Switch | None] = {}
        self._branches: set[tuple[int, ...]] = set()
        self.width = max(self._add_branch(first), self._has_branches)

    def timed_columns(self) -> list[bool]:
        """Return for each mode whether the time of its change needs a derivative."""
        if self._has_branches:
            return [True] * self.width
        switches = filter(None, self._switches.values())
        return [each.is_timed for each in switches for _ in range(self._count([each]))]

    def trained_columns(self) -> list[bool]:
        """Return for each mode at the start whether it is of a time that needs a gradient."""
        switches = filter(None, self._switches.values())
        found = [each.is_trained for each in switches for _ in range(self._count([each]))]
        return (found + [False] * self.width)[: self.width]

    def _count(self, switches: Iterable[Switch]) -> int:
        return sum(math.prod(shape) for each in switches for shape in each.shapes) // self._batch

    def _add_branch(self, traced: CallTrace) -> int:
        """Note the switches of one branch, and return how many modes a row has there."""
        found = find_switches(traced, self._order, self._holds_kinks)
        if found.obstacle:
            raise ValueError(f"{found.obstacle}.")
        # Stored modes were laid out by what was known of the calls before this branch began.
        self._switches = found.by_site | self._switches
        self._branches.add(traced.branch)
        width = self._count(filter(None, map(self._switches.get, found.by_site)))
        if width > MOST_MODES:
            raise ValueError(
                f"f has {width:,} switches for each sample, and the limit is {MOST_MODES:,}. Make "
                "it continuous, or use a solver with fixed steps."
            )
        return width

    def field(self, t: Tensor, u: Tensor, modes: Tensor) -> Tensor:
        return self._run(t, u, modes, None, False)[0]

    def margins(self, t: Tensor, u: Tensor, modes: Tensor) -> Tensor:
        columns = self._run(t, u, modes, None, True)[1].margins
        return _joined(columns, torch.ones_like(modes))

    def refresh(self, t: Tensor, u: Tensor, modes: Tensor, spared: Tensor) -> Tensor:
        return _joined(self._run(t, u, modes, spared, True)[1].modes, modes).detach()

    def _run(self, t: Tensor, u: Tensor, *held: Any) -> tuple[Tensor, "_Holding"]:
        while True:
            with force_eager(), _Holding(self._switches, *held) as holding:
                slope = self._field(t, u)
            if not self._has_branches or holding.sites.branch in self._branches:
                return slope, holding
            with _Holding(self._switches, *held):
                traced = _trace.trace(self._field, t.detach().clone(), u.detach().clone())[0]
            width = self._add_branch(traced)
            self._branches.add(holding.sites.branch)
            if width > self.width:
                self.width = max(width, 2 * self.width)
                raise TooFewModes


def _joined(columns: list[Tensor], unused: Tensor) -> Tensor:
    return torch.cat([*columns, unused[:, sum(each.shape[1] for each in columns) :]], 1)


class _Holding(TorchFunctionMode):
    """One call. Each switch takes the next columns of the modes."""

    def __init__(
        self,
        switches: dict[CallSite, Switch | None],
        modes: Tensor,
        spared: Tensor | None,
        finds_margins: bool,
    ) -> None:
        super().__init__()
        self.sites = _trace.SiteCounter()
        self.modes, self.margins = list[Tensor](), list[Tensor]()
        self._switches, self._given = switches, modes
        self._spared, self._finds_margins = spared, finds_margins
        self._changed: dict[tuple[int, int], Tensor] = {}  # by surface
        self._column, self._has_grad = 0, torch.is_grad_enabled()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _trace.name_of(function)
        if not (name in RULES or name in _trace.READS) or _torch.is_operator(function):
            return function(*args, **kwargs)
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if (switch := self._switches.get(self.sites.enter(name))) is None:
            result = function(*args, **kwargs)
        elif tuple(each.shape for each in tensors) == switch.operands:
            places = iter(range(len(switch.shapes)))
            hold = functools.partial(self._hold, switch, common_device(tensors), places)
            result = apply_rule(hold, function, name, args, kwargs)
        else:
            raise SolveError(
                f"f gives {name} a tensor whose shape changes, as after indexing by a mask, so "
                "the solver cannot follow its jumps. Write torch.where in place of the indexing."
            )
        self.sites.leave(name, result)
        return result

    def _hold(
        self,
        switch: Switch,
        device: torch.device,
        places: Iterator[int],
        true_mode: Callable[[], Tensor],
        margins: Callable[[Tensor], Tensor],
    ) -> Tensor:
        place, outer, batch = next(places), switch.outer, len(self._given)
        shape = switch.shapes[place]
        columns = slice(self._column, self._column + math.prod(shape) // batch)
        self._column = columns.stop

        def shaped(table: Tensor) -> Tensor:
            own = table[:, columns].to(device)
            return own.reshape(batch, outer, -1).transpose(0, 1).reshape(shape)

        def by_row(value: Tensor) -> Tensor:
            rows = value.reshape(outer, batch, -1).transpose(0, 1).reshape(batch, -1)
            return rows.to(self._given.device)

        mode = shaped(self._given)
        if not self._finds_margins:
            return mode
        # A mask made under no_grad still moves with its operands.
        with torch.set_grad_enabled(self._has_grad):
            own = true_mode().double()
            # Right on the surface, torch decides: the operand may have come to stay there.
            is_own = (own == mode).all(-1, keepdim=True)
            margin = margins(mode).double() + (2 * is_own.double() - 1) * ON_SURFACE
            margin = torch.where(margin < math.inf, margin, 1)
            self.margins.append(by_row(margin))
        if self._spared is not None:
            spared = shaped(self._spared)
            is_stale = ((margin <= 0) & (margin != spared)) | (spared != spared)
            is_stale = is_stale.any(-1, keepdim=True)
            is_stale = is_stale | self._changed.setdefault((switch.surface, place), is_stale)
            mode = torch.where(is_stale, own, mode).detach()
            self.modes.append(by_row(mode))
        return mode
