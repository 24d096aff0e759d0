"""One step of each sweep, as instructions."""

from typing import Any

from backsweep.kernels._cells import Cell
from backsweep.kernels._interface import STATES, VECTORS
from backsweep.kernels.cpu._instructions import InstructionList, TableEntry
from backsweep.kernels.cpu._pointwise import Blocks, Pointwise
from backsweep.kernels.cpu._records import DEAD, END, RESET, START
from backsweep.kernels.cpu._target import Target


def _sum(first: Blocks, second: Blocks) -> Blocks:
    return [a + b for a, b in zip(first, second, strict=True)]


def forward_pointwise(cell: Cell) -> Pointwise:
    def step(bias_ih: Blocks, bias_hh: Blocks, from_x: Blocks, from_h: Blocks, c: Blocks) -> Any:
        z = cell.combine(_sum(from_x, bias_ih), _sum(from_h, bias_hh))
        m, *c_out = cell.step([*z, *c])
        return z, c, [m], c_out

    return Pointwise(f"step_{cell.name}", (*[cell.gates] * 4, cell.carries), step)


def _tangent_pointwise(cell: Cell) -> Pointwise:
    def jvp(z: Blocks, c: Blocks, add_z: Blocks, add_c: Blocks, from_h: Blocks, dc: Blocks) -> Any:
        dz = cell.combine(add_z, from_h)
        dm, *dc_out = cell.jvp([*z, *c], [*dz, *dc])
        return dz, dc, [dm], _sum(dc_out, add_c)

    blocks = *(cell.blocks, cell.carries) * 2, cell.gates, cell.carries
    return Pointwise(f"jvp_{cell.name}", blocks, jvp)


def _adjoint_pointwise(cell: Cell) -> Pointwise:
    def vjp(z: Blocks, c: Blocks, add_z: Blocks, add_c: Blocks, dm: Blocks, dc_out: Blocks) -> Any:
        of_inputs = cell.vjp([*z, *c], [*dm, *dc_out])
        dz, dc = _sum(of_inputs[: cell.blocks], add_z), _sum(of_inputs[cell.blocks :], add_c)
        return dz, [dz[block] for block in cell.hidden_blocks], dc_out, dc

    return Pointwise(f"vjp_{cell.name}", (*(cell.blocks, cell.carries) * 2, 1, cell.carries), vjp)


class SweepCode(InstructionList):
    """The instructions of a sweep. A row's state stays in the scratch from first step to last.

    The methods take the records of the kernel interface, with an entry in place of each tensor.

    Args:
        form: "forward", "tangent" or "adjoint"; the cell; H; the types of the kernel's schedule,
            inputs and results; and the widths of their tensors, 0 for an absent one.
    """

    def __init__(self, form: tuple[Any, ...], target: Target, itemsize: int) -> None:
        name, self._cell, self._units, parts, widths = form
        super().__init__(1 + len(widths), target, itemsize)
        self.fields = [field for part in parts for field in part._fields]
        self.streams = sum(
            1 << position
            for position, (field, width) in enumerate(zip(self.fields, widths, strict=True), 1)
            if width and not (field in VECTORS or field in STATES or field.startswith("weight"))
        )
        entries = (TableEntry(i, width) if width else None for i, width in enumerate(widths, 1))
        self._schedule, given, *others = (p._make(next(entries) for _ in p._fields) for p in parts)
        self._weight_hh, self._weight_hr = given.weight_hh, given.weight_hr
        self._h = self.scratch(given.weight_hh.width)
        self._c = self.scratch(self._units) if self._cell.carries else None
        self._m = self._h if given.weight_hr is None else self.scratch(self._units)
        getattr(self, f"_{name}")(given, *others)

    def _forward(self, inputs: Any, out: Any) -> None:
        self._connect((inputs.h_0, inputs.c_0), (out.h_n, out.c_n), [out.y, out.z, out.h, out.c])
        from_x = inputs.x  # without a weight, it has been projected already
        if inputs.weight_ih is not None:
            from_x = self.scratch(self._cell.gates * self._units)
            self.multiply(inputs.x, inputs.weight_ih, from_x, transposed=True)
        self._advance(forward_pointwise(self._cell), [inputs.bias_ih, inputs.bias_hh, from_x], out)
        self.copy(self._h, out.y)

    def _tangent(self, primals: Any, tangents: Any, out: Any) -> None:
        per_token = [out.y, out.z, out.h, out.c]
        self._connect((tangents.h_0, tangents.c_0), (out.h_n, out.c_n), per_token)
        given = [primals.z, primals.c, tangents.z, tangents.c_out]
        self._advance(_tangent_pointwise(self._cell), given, out)
        self.accumulate(self._h, tangents.y, copy=out.y)

    def _adjoint(self, primals: Any, cotangent: Any, out: Any) -> None:
        self._connect((cotangent.h_n, cotangent.c_n), (out.h_0, out.c_0), [out.z, out.y, out.c_out])
        self.accumulate(self._h, cotangent.y, copy=out.y)
        if self._weight_hr is not None:
            self.multiply(self._h, self._weight_hr, self._m, transposed=False)
        to_h, vjp = self.scratch(self._cell.gates * self._units), _adjoint_pointwise(self._cell)
        given = primals.z, primals.c, cotangent.z, cotangent.c, self._m, self._c
        self.apply(vjp, self._units, *given, out.z, to_h, out.c_out, self._c)
        self.multiply(to_h, self._weight_hh, self._h, transposed=False)
        self.accumulate(self._h, cotangent.h)
        self._reset()

    def _advance(self, function: Pointwise, given: list[TableEntry | None], out: Any) -> None:
        """Take the state through the cell, as the forward and tangent sweeps both do."""
        self._reset()
        self.copy(self._h, out.h)
        from_h = self.scratch(self._cell.gates * self._units)
        self.multiply(self._h, self._weight_hh, from_h, transposed=True)
        self.apply(function, self._units, *given, from_h, self._c, out.z, out.c, self._m, self._c)
        if self._weight_hr is not None:
            self.multiply(self._m, self._weight_hr, self._h, transposed=True)

    def _connect(self, first: tuple[Any, Any], last: tuple[Any, Any], per_token: list[Any]) -> None:
        """Name the operands that the state starts from and ends in, and the other results."""
        for state, source, target in zip((self._h, self._c), first, last, strict=True):
            self.copy(source, state, START)
            self.copy(state, target, END)
        if self._schedule.live is not None:
            for result in per_token:
                self.copy(None, result, DEAD)

    def _reset(self) -> None:
        if self._schedule.reset is not None:
            self.copy(None, self._h, RESET)
            self.copy(None, self._c, RESET)
