"""The weights and the state of a built-in layer or cell: their shapes, and reading them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backsweep._torch import weights_in_use
from backsweep.kernels import CELLS
from backsweep.nn._inputs._checks import DTYPES, check_like_weight, check_tensor


class Weights(NamedTuple):
    """The parameters of a cell, or of one layer in one direction, as `torch.nn` has them."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


def mode_of(cell: nn.RNNCellBase) -> str:
    """Return the kind of one of our cells or of torch's, as a layer's `mode`."""
    if isinstance(cell, nn.RNNCell):
        return f"RNN_{cell.nonlinearity.upper()}"
    return "LSTM" if isinstance(cell, nn.LSTMCell) else "GRU"


def state_widths(module: nn.RNNBase | nn.RNNCellBase) -> tuple[int, ...]:
    """Return the width of `h`, and that of `c` for an LSTM."""
    units = module.hidden_size
    if isinstance(module, nn.RNNBase) and module.mode == "LSTM":
        return module.proj_size or units, units
    return (units, units) if isinstance(module, nn.LSTMCell) else (units,)


def weight_shapes(
    mode: str, inputs: int, units: int, bias: bool = True, projection: int = 0
) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of the `Weights` that a layer has."""
    gates = CELLS[mode].gates * units
    shapes: dict[str, tuple[int, ...]]
    shapes = {"weight_ih": (gates, inputs), "weight_hh": (gates, projection or units)}
    if bias:
        shapes.update(bias_ih=(gates,), bias_hh=(gates,))
    if projection:
        shapes.update(weight_hr=(projection, units))
    return shapes


def read_layer_weights(layer: nn.RNNBase) -> list[Weights]:
    """Read each weight once, since a parametrisation computes it anew every time."""
    flat = weights_in_use(layer)
    first = check_tensor("weight_ih_l0", flat[0])
    if first.dtype not in DTYPES:
        raise ValueError(
            f"The layer has dtype {first.dtype}, but must have one of {DTYPES}. "
            "Convert it with .to(), or use torch.nn for other types."
        )
    directions, units, weights = 2 if layer.bidirectional else 1, layer.hidden_size, []
    for index, names in enumerate(layer._all_weights):
        inputs = layer.input_size if index < directions else directions * (layer.proj_size or units)
        shapes = weight_shapes(layer.mode, inputs, units, layer.bias, layer.proj_size)
        tensors = flat[index * len(names) : (index + 1) * len(names)]
        for name, weight, shape in zip(names, tensors, shapes.values(), strict=True):
            _check_weight(name, weight, shape, first)
        weights.append(Weights(**dict(zip(shapes, tensors, strict=True))))
    return weights


def read_cell_weights(cell: nn.RNNCellBase) -> Weights:
    weights = Weights(cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    for name, shape in weight_shapes(mode_of(cell), cell.input_size, cell.hidden_size).items():
        if (weight := getattr(weights, name)) is not None:
            _check_weight(name, weight, shape, weights.weight_ih)
    return weights


def _check_weight(name: str, weight: Tensor, shape: tuple[int, ...], first: Tensor) -> None:
    check_like_weight(name, check_tensor(name, weight), first)
    if weight.shape != shape:
        raise ValueError(
            f"{name} has shape {list(weight.shape)}, but this layer needs {list(shape)}. "
            "To change a size, build a new layer."
        )


def read_state(
    hx: Any, widths: tuple[int, ...], rows: tuple[int, ...], batched: bool, weight: Tensor
) -> list[Tensor]:
    """Return `h`, with `c` for an LSTM, each expanded to [*rows, width]; nothing if `hx` is None.

    Args:
        rows: (B,) for a cell, and (layers * directions, B) for a layer.
        weight: the first one, whose device and dtype the state must share.
    """
    if hx is None:
        return []
    if len(widths) == 1:
        return [_expand("hx", hx, (*rows, widths[0]), batched, weight)]
    if not (isinstance(hx, tuple | list) and len(hx) == 2):
        raise TypeError("An LSTM has two states. Pass hx=(h_0, c_0), or None for zeros.")
    h = _expand("h_0 in hx", hx[0], (*rows, widths[0]), batched, weight)
    return [h, _expand("c_0 in hx", hx[1], (*rows, widths[1]), batched, weight)]


def _expand(name: str, part: Any, shape: tuple[int, ...], batched: bool, weight: Tensor) -> Tensor:
    check_like_weight(name, state := check_tensor(name, part), weight)
    *layers, batch, width = shape
    # Ranks come first. A dynamic batch is compared only with itself, or export would constrain it.
    if batched and state.ndim == len(shape):
        found = state.shape
        if not isinstance(found[-2], torch.SymInt) and found == (*layers, 1, width):
            return state if isinstance(batch, int) and batch == 1 else state.expand(shape)
        if found == shape:
            return state
    elif state.ndim == len(shape) - 1 and state.shape == (*layers, width):
        return state.unsqueeze(-2).expand(shape)
    needed = f"{[*layers, width]}"
    if batched:
        axes = "layers * directions, batch, features" if layers else "batch, features"
        needed = f"{list(shape)} ({axes}), or {needed} for one state that every row starts from"
    raise ValueError(
        f"{name} has shape {list(state.shape)}, but this layer and input need {needed}. "
        f"{'The state is never batch-first. ' if layers else ''}Pass hx=None to start from zeros."
    )
