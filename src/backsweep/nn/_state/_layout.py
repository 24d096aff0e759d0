"""How the state of each kind of layer is laid out."""

from typing import Any

from torch import Tensor, nn

from backsweep.nn._cells import STANDARD_CELLS
from backsweep.nn._inputs._operands import state_widths
from backsweep.nn._recurrence import Recurrence


def batch_axis(layer: nn.Module) -> int:
    return 0 if isinstance(layer, Recurrence) else 1


def row_shapes(layer: Any) -> list[tuple[int, ...]] | None:
    """Return the shapes of one row's state, unless the cell is the user's own."""
    if not isinstance(layer, Recurrence):
        return [(layer.num_layers, width) for width in state_widths(layer)]
    cell = layer.cell
    return [(width,) for width in state_widths(cell)] if isinstance(cell, STANDARD_CELLS) else None


def zero_row(layer: nn.Module) -> Any:
    if (shapes := row_shapes(layer)) is None:
        raise ValueError(
            "learn_initial=True needs the shape of the cell's state. Pass its first value as "
            "initial=, without the batch axis."
        )
    zeros = tuple(next(layer.parameters()).new_zeros(shape) for shape in shapes)
    return zeros if len(zeros) > 1 else zeros[0]


def check_state(layer: nn.Module, name: str, state: Any, rows: list[int]) -> Any:
    """Check a state from the user. `rows` holds its batch size, if it has a batch axis."""
    if (shapes := row_shapes(layer)) is None:
        return state
    axis = batch_axis(layer)
    expected = [[*shape[:axis], *rows, *shape[axis:]] for shape in shapes]
    parts = list(state) if isinstance(state, tuple | list) else [state]
    found = [list(part.shape) if isinstance(part, Tensor) else part for part in parts]
    if found != expected:
        axes = ["layers"] * axis + ["batch"] * len(rows) + ["features"]
        raise ValueError(
            f"{name} is {' and '.join(map(str, found))}, but this layer needs tensors of shape "
            f"{' and '.join(map(str, expected))} ({', '.join(axes)})."
        )
    return tuple(parts) if len(parts) > 1 else parts[0]
