"""`Interpolation`: its arguments, and the look-up."""

import math
from typing import Literal

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._arguments import ArrayLike, as_tensor
from backsweep.ode._host_sync import first_row, largest
from backsweep.ode._inputs._knots import check_once_a_solve, is_in_solve, search
from backsweep.ode._inputs._splines import DEGREES, pieces

_OUTDATED = (
    "The times or values of this Interpolation have changed in place since it was made, as by an "
    "optimiser. Make it again, in each forward pass."
)


class Interpolation:
    """A function of time through measured values: a forcing, a covariate, or a CDE's control.

    Outside its times it holds the nearest value. A solve whose `f` calls it with `t` ends a step at
    each knot. It is differentiable in `t`, the times and the values. Like a distribution, it is
    computed when it is made, so make it again after a step of the optimiser has changed those.

    Example:
        >>> x = bs.ode.Interpolation([0, 1, 2], [0.0, 2.0, 0.0])
        >>> x(torch.tensor([0.25, 1.5, 9])), x.derivative(torch.tensor([0.25]))
        (tensor([0.5000, 1.0000, 0.0000]), tensor([2.]))
        >>> bs.ode.solve(lambda t, u: x(t), torch.zeros(1), (0, 1.5)).u_final
        tensor([1.7500])

    Args:
        times: [K], or [K, B] for each sample's own, increasing. NaN is an unused slot.
        values: [K, B, ...], where B may be 1; or [K]. NaN is a missing value, and each channel is
            interpolated through the values that it has.
        kind: "linear"; "cubic", the natural spline; or "hold", which keeps each value from its time
            until the next. Only there may a time repeat, and the last of its values counts.

    Raises:
        ValueError: if the times are out of order, or a sample has a channel with no value.

    References:
        Kidger, Morrill, Foster and Lyons, Neural controlled differential equations for irregular
        time series, NeurIPS 2020.
    """

    def __init__(
        self,
        times: ArrayLike,
        values: ArrayLike,
        kind: Literal["linear", "cubic", "hold"] = "linear",
    ) -> None:
        if kind not in DEGREES:
            raise ValueError(f"kind must be 'linear', 'cubic' or 'hold', not {kind!r}.")
        trained = [x for x in (times, values) if isinstance(x, Tensor) and x.requires_grad]
        self._trained, self._versions = trained, _torch.versions(trained)
        times, values = _read(times, values)
        self.kind, self._shape, self._is_complex = kind, values.shape[2:], values.is_complex()
        self._batch = max(times.shape[1], values.shape[1])
        values = values.expand(-1, self._batch, *self._shape).reshape(len(times), self._batch, -1)
        is_known = ~(values.isnan() | times.isnan().unsqueeze(2))
        has_gaps = _check(times, values, is_known, may_repeat=kind == "hold")
        if has_gaps:
            times, values, is_known = _unused_last(times, values, is_known)
        if self._is_complex:
            values = torch.view_as_real(values.resolve_conj()).flatten(2)
            is_known = is_known.repeat_interleave(2, 2)

        self._times, origins = times, times.double().nan_to_num(0)
        # A held value also reaches back from the first knot, so nothing happens there.
        self._stops = times[1:] if kind == "hold" and len(times) > 1 else times
        table = pieces(
            origins.unsqueeze(2), values.double(), DEGREES[kind], is_known if has_gaps else None
        )
        self._terms = _by_piece(table.to(values.dtype).flatten(2))
        self._origins = _by_piece(torch.cat([origins[:1], origins]).unsqueeze(2))
        self._knots = {
            dtype: _search_table(times.to(dtype), closes_last=kind != "hold")
            for dtype in (torch.float32, torch.float64)
        }
        self._check: _ValueCheck | None = None
        if trained and not _torch.in_func_transform():
            self._check = _ValueCheck(trained, values.device)
            for each in self._terms, self._origins, times:
                if each.requires_grad:
                    each.register_hook(self._check)

    def __call__(self, t: Tensor | float) -> Tensor:
        """Return the values at `t`, [B, ...], or [T, B, ...] for T times.

        Args:
            t: a number, [B] or [T, B]. Where the values have B = 1, any shape takes that place.
        """
        offset, terms = self._piece(t, jumps=self.kind == "hold")
        return self._polynomial(offset, terms)

    def derivative(self, t: Tensor | float) -> Tensor:
        """Return the derivative in `t`. At a knot but the last, it is that of the next piece.

        Args:
            t: as for a call.
        """
        offset, terms = self._piece(t, jumps=self.kind == "linear")
        slopes = [power * term if power > 1 else term for power, term in enumerate(terms)][1:]
        return self._polynomial(offset, slopes or [torch.zeros_like(terms[0])])

    def __repr__(self) -> str:
        shape = [len(self._times), self._batch, *self._shape]
        return f"Interpolation(kind={self.kind!r}, shape={shape})"

    def _piece(self, given: Tensor | float, jumps: bool) -> tuple[Tensor | None, list[Tensor]]:
        """Return the time since the last knot, [..., 1], and each power's coefficients there."""
        t = self._time(given)
        if (knots := self._knots[t.dtype]).ndim == 1:
            index = search(self._stops, given, knots, t, jumps)
        else:
            t = t.expand(*t.shape[:-1], self._batch)
            index = search(self._stops, given, knots, t.reshape(-1, self._batch).T, jumps)
            index = index.T.reshape(t.shape)
        terms = list(_entries(self._terms, index).chunk(1 + DEGREES[self.kind], -1))
        if len(terms) == 1:
            return None, terms
        offset = t.double().unsqueeze(-1) - _entries(self._origins, index)
        offset = offset.to(terms[0].dtype)
        return offset if is_in_solve() else offset.nan_to_num(math.nan), terms  # t may be infinite.

    def _polynomial(self, offset: Tensor | None, terms: list[Tensor]) -> Tensor:
        *lower, value = terms
        for term in reversed(lower):
            value = term + offset * value  # type: ignore[operator]
        if self._is_complex:
            value = torch.complex(value[..., ::2], value[..., 1::2])
        return value.reshape((*value.shape[:-1], *self._shape))

    def _time(self, given: Tensor | float) -> Tensor:
        with _torch.without_function_modes():
            if _torch.versions(self._trained) != self._versions:
                raise RuntimeError(_OUTDATED)
            if self._check is not None:
                check_once_a_solve(self._check)
        device, t = self._terms.device, given
        if not isinstance(t, Tensor):  # It must equal a knot that was typed as the same number.
            t = as_tensor(t, "t").to(device, self._times.dtype)
        if t.ndim and self._batch > 1 and t.shape[-1] not in (1, self._batch):
            raise ValueError(
                f"This Interpolation has {self._batch} samples on the second axis of its values, "
                f"but t has shape {list(t.shape)}. To read all of them at each time, pass "
                "t[:, None]. For channels that the samples share, give values as [K, 1, ...]."
            )
        if not t.is_cpu and t.device != device:
            raise ValueError(
                f"t is on {t.device}, but this Interpolation is on {device}. Move its values there."
            )
        t = t if t.device == device else t.to(device)
        return t if t.dtype in self._knots else t.double()


class _ValueCheck:
    """Fused optimisers and `.data` leave a tensor's version as it was, so compare the values."""

    def __init__(self, sources: list[Tensor], device: torch.device) -> None:
        self._pairs, self._device = [(x.detach(), x.detach().clone()) for x in sources], device

    def __call__(self, _: Tensor | None = None) -> None:
        changes = [((now != then) & ~then.isnan()).any() for now, then in self._pairs]
        if largest(torch.stack([each.to(self._device) for each in changes]))[0]:
            raise RuntimeError(_OUTDATED)


def _read(given_times: ArrayLike, given_values: ArrayLike) -> tuple[Tensor, Tensor]:
    """Return times [K, B or 1] and values [K, B or 1, ...], on one device."""
    times, values = as_tensor(given_times, "times"), as_tensor(given_values, "values")
    if times.is_complex() or (times.is_floating_point() and times.itemsize < 4):
        raise TypeError(f"times is {times.dtype}, but must be float32 or float64.")
    is_listed = isinstance(given_values, list | tuple) and not any(
        hasattr(each, "dtype") for each in _torch.tree_leaves(given_values)
    )
    if is_listed or not values.dtype.to_real().is_floating_point:
        dtype = torch.get_default_dtype()
        values = values.to(dtype.to_complex() if values.is_complex() else dtype)
    batches = {*times.shape[1:], *values.shape[1:2]} - {1}
    if not (times.ndim in (1, 2) and times.shape[:1] == values.shape[:1]) or len(batches) > 1:
        raise ValueError(
            f"times must be [K] or [K, B], and values [K, B, ...] or [K, 1, ...], but they are "
            f"{list(times.shape)} and {list(values.shape)}. Time comes first: for values "
            "[B, K, ...], pass values.transpose(0, 1)."
        )
    if not (times.numel() and values.numel()):
        raise ValueError(f"values has shape {list(values.shape)}, but needs at least one value.")
    times = times.to(values.device, times.dtype if times.is_floating_point() else torch.float64)
    return times.reshape(len(times), -1).clone(), values if values.ndim > 1 else values[:, None]


def _check(times: Tensor, values: Tensor, is_known: Tensor, may_repeat: bool) -> bool:
    """Return whether anything is missing."""
    times = times.detach().expand(is_known.shape[:2])
    latest = times.nan_to_num(-math.inf).cummax(0).values[:-1]
    is_unsorted = times[1:] < latest if may_repeat else times[1:] <= latest
    is_infinite = times.isinf().any(0) | (values.detach().isinf() & is_known).any(2).any(0)
    is_empty = ~is_known.any(0)
    has_infinite, has_unsorted, has_empty, has_gaps = largest(
        is_infinite, is_unsorted.any(0), is_empty.any(1), ~is_known.all(2).all(0)
    )
    if has_infinite:
        raise ValueError("times and values must be finite. Mark what is missing with NaN.")
    if has_unsorted:
        slot = is_unsorted.int().argmax(0, keepdim=True)
        row, index, time, before = first_row(
            is_unsorted.any(0), slot[0], times[1:].gather(0, slot)[0], latest.gather(0, slot)[0]
        )
        remedy = "Sort the times, and the values with them, and mark unused slots with NaN"
        if time == before:
            remedy = "Merge the values of a repeated time, or use kind='hold'"
        raise ValueError(
            f"times must increase, but times[{index + 1:.0f}] = {time:.9g} comes after "
            f"{before:.9g} for sample {row}. {remedy}."
        )
    if has_empty:
        row, channel = first_row(is_empty.any(1), is_empty.int().argmax(1))
        raise ValueError(
            f"Channel {channel:.0f} of sample {row} has no value: each is NaN, or has a time that "
            "is. Give it one at any of its times, such as 0 or the channel's mean."
        )
    return bool(has_gaps)


def _unused_last(times: Tensor, values: Tensor, is_known: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Move the knots that have no value to the end, with NaN for their times."""
    is_used = is_known.any(2)
    is_used = is_used.any(1, keepdim=True) if times.shape[1] == 1 else is_used
    order = (~is_used).int().argsort(dim=0, stable=True)
    values, is_known = (x.gather(0, order.unsqueeze(2).expand_as(x)) for x in (values, is_known))
    return torch.where(is_used, times, math.nan).gather(0, order), values, is_known


def _search_table(times: Tensor, closes_last: bool) -> Tensor:
    """Return [K] or [B, K], with infinity in the unused slots."""
    if closes_last:  # The last knot belongs to the piece that ends there.
        used, plain = ~times.isnan(), times.detach()
        nudge = torch.finfo(times.dtype).eps * plain.abs() / 1.9 + torch.finfo(times.dtype).tiny
        times = torch.where(used.cumsum(0) == used.sum(0), times + nudge, times)
    return torch.where(times.isnan(), math.inf, times).T.squeeze(0).contiguous()


def _by_piece(table: Tensor) -> Tensor:
    """[N, 1, m] becomes [N, m], so that the rows can share it."""
    return table.squeeze(1).contiguous()


def _entries(table: Tensor, index: Tensor) -> Tensor:
    """Return [..., m] from [N, m], or [..., B, m] from [N, B, m] for `index` [..., B or 1]."""
    if table.ndim == 2:
        return table.index_select(0, index.reshape(-1)).view(*index.shape, -1)
    if index.shape[-1:] != table.shape[1:2]:
        return table.index_select(0, index.reshape(-1)).view(*index.shape[:-1], *table.shape[1:])
    places = index.reshape(-1, table.shape[1], 1).expand(-1, -1, table.shape[2])
    return table.gather(0, places).view(*index.shape, -1)
