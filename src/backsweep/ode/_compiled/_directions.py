"""The directions of the tangent that chooses a compiled solve's steps, and their scales."""

import functools
from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor

from backsweep.compiler import Function, KernelSpec, TracedFunction
from backsweep.ode._autodiff._directions import POINTS, direction, factors, scale_for
from backsweep.ode._autodiff._row_derivatives import row_gradients
from backsweep.ode._compiled.bodies._problem import KernelSettings, TapeEntry
from backsweep.ode._indexing import select, take

_Shapes = Mapping[str, torch.Size]


class Directions:
    """In those of the field's captures that are `trained`.

    Attributes:
        expects_zeros: whether to look for zeros before a solve. On a GPU that is a wait, so there
            the solve reports them with its status, and is repeated if that comes as a surprise.
    """

    def __init__(
        self, field: Function, trained: Mapping[str, Tensor], uses_time: bool, device: torch.device
    ):
        self._field, self._uses_time, self._device = field, uses_time, device
        self._trained = {name: each.shape for name, each in trained.items()}
        self._dtypes = {name: each.dtype for name, each in trained.items()}
        self._is_single = sum(each.numel() for each in trained.values()) < 2
        self.expects_zeros = device.type == "cpu"
        self._unscaled = functools.cache(lambda order: self._rows(order, {}))

    def has_zeros(self, tensors: Mapping[str, Tensor]) -> bool:
        if self._device.type != "cpu":
            return bool(self._trained) and bool(self._any_zero(tensors))
        arrays = (tensors[name].numpy() for name in self._trained)
        return any(np.count_nonzero(each) < each.size for each in arrays)

    def zeros_to_report(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the buffer that the forward kernel is to pass on, if there is one."""
        if self._device.type == "cpu" or self._is_single or self._uses_time:
            return {}
        return {"has_zeros": self._any_zero(tensors)}

    def _any_zero(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return ~torch.cat([tensors[name].flatten() for name in self._trained]).all(0, True)

    def may_hide(self, tensors: Mapping[str, Tensor]) -> bool:
        """As `_autodiff/_directions.py` has it."""
        if self._is_single or self._uses_time:
            return not self._is_single
        return self.expects_zeros and self.has_zeros(tensors)

    def rows(self, order: int, scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return what `direction_in` reads. A weight has a scale for each of its inputs."""
        return self._rows(order, scales) if scales else self._unscaled(order)

    def _rows(self, order: int, scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rows: dict[str, Tensor] = {}
        for kind, names in ("argument", self._field.arguments), ("weight", self._field.weights):
            wanted = [(place, name) for place, name in enumerate(names) if name in self._trained]
            for level in range(order):
                for seed, (place, name) in enumerate(wanted, 1 + 1000 * level):
                    form = self._trained[name], seed, self._dtypes[name]
                    parts = _direction(kind, *form, self._device)
                    if name in scales:
                        parts = [*parts[:-1], parts[-1] * scales[name]]
                    rows |= {f"along {level} {kind} {place} {n}": x for n, x in enumerate(parts)}
        return rows

    def scales(self, spec: KernelSpec, tape: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scaled = {name: x for name, x in self._trained.items() if name not in spec.indexed}
        return _scales_from_tape(spec, scaled, tape) if scaled else {}


@functools.lru_cache(64)
def _direction(
    kind: str, shape: torch.Size, seed: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    like = torch.empty(0, dtype=dtype, device=device)
    if kind == "argument":
        return [direction((shape[0], shape[-1]), seed, like)]
    return [each[None] for each in factors(shape[1], shape[0], seed, like)]


def _scales_from_tape(
    spec: KernelSpec, trained: _Shapes, tape: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """All the points go through the field as one batch, in which groups are more rows."""
    groups, count, settings = spec.groups or 1, POINTS + 1, cast(KernelSettings, spec.settings)
    graph, argument_names, weight_names = spec.functions[0]

    def for_each_row(name: str) -> Tensor:
        tensor = spec.tensors[name] if name in spec.grouped else spec.tensors[name][None]
        return tensor.expand(groups, spec.batch, *tensor.shape[2:]).flatten(0, 1)

    def for_each_point(name: str) -> Tensor:
        if name not in spec.indexed:
            return for_each_row(name).repeat(count, 1)
        table = spec.tensors[name][0] if name in spec.grouped else spec.tensors[name]
        return table if len(table) == 1 else table.repeat(count * groups, 1, 1)

    read = (tape[name] for name in ("steps", "states", "modes", "taped") if name in tape)
    *tables, taped = (each[None] if spec.groups is None else each for each in read)
    tables, taped = [each.transpose(1, 2).flatten(0, 1) for each in tables], taped.flatten()
    slots = torch.arange(count, device=taped.device) * (taped[:, None] - 1).clamp(min=0) // POINTS
    steps, *rest = (select(taped > 0, take(each, slots), 0.0) for each in tables)
    t = steps[..., TapeEntry._fields.index("t_first")] * for_each_row("direction")[:, None]
    t, u, *modes = (x.transpose(0, 1).flatten(0, 1) for x in (t.to(settings.time_dtype), *rest))
    tensors = {name: for_each_point(name) for name in argument_names}
    # Where rows have weights of their own, or groups have tables, the first stands for all.
    tensors |= {name: (x := spec.tensors[name])[(0,) * (x.ndim - 2)] for name in weight_names}

    def projected(*copies: Tensor) -> Tensor:
        given = tensors | dict(zip(trained, copies, strict=True))
        field = TracedFunction(
            graph, [given[x] for x in argument_names], [given[x] for x in weight_names]
        )
        return field(t, u, *modes)[0] * direction(u.shape, 0, u)

    _, *gradients = row_gradients(projected, *(tensors[name] for name in trained))
    scales = {}
    for (name, shape), gradient in zip(trained.items(), gradients, strict=True):
        size = gradient.abs().nan_to_num(0, 0, 0)
        if name in weight_names:
            size, numbers = size.amax(1).unsqueeze(0) / len(u) ** 0.5, shape.numel()
        else:
            size, numbers = size.view(count, groups, -1, *shape).amax((0, 2)), shape[1]
            size = size[0] if spec.groups is None else size
        scales[name] = scale_for(size, u, numbers)
    return scales
