"""Two calls that failed other libraries' users on a GPU, and what each layer does with them."""

import copy
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import backsweep as bs
from benchmarks.tables import Table
from benchmarks.workloads import CELLS


def _vmapped_backward(layer: nn.Module, x: Tensor) -> Sequence[Tensor]:
    """Jacobian descent, as TorchJD does it: one loss a step, and `vmap` over `autograd.grad`."""
    losses = layer(x)[0].square().mean((1, 2))
    parameters = list(layer.parameters())
    rows = torch.eye(len(losses)).to(losses)
    return torch.vmap(lambda row: torch.autograd.grad(losses, parameters, row))(rows)


def _eval_mode_backward(layer: nn.Module, x: Tensor) -> Sequence[Tensor]:
    """EWC's importance pass, as Avalanche does it: a backward pass with dropout off."""
    return torch.autograd.grad(layer.eval()(x)[0][-1].square().sum(), list(layer.parameters()))


CALLS: dict[str, Callable[[nn.Module, Tensor], Sequence[Tensor]]] = {
    "vmapped backward (TorchJD)": _vmapped_backward,
    "eval-mode backward (Avalanche)": _eval_mode_backward,
}


def example(cell: str, device: torch.device) -> tuple[nn.Module, Tensor]:
    return getattr(nn, cell)(10, 20, 2, device=device), torch.randn(5, 3, 10, device=device)


def reported_failures(device: torch.device) -> Table:
    caption = (
        "The largest error against torch.nn in float64 on the CPU, relative to the largest value."
    )
    table = Table("Reported failures", caption, ["call", "layer", "torch.nn", "backsweep"])
    for name, call in CALLS.items():
        for cell in CELLS:
            layer, x = example(cell, device)
            with warnings.catch_warnings(action="ignore"):  # torch.nn warns of its slow paths
                expected = call(copy.deepcopy(layer).cpu().double(), x.cpu().double())
                theirs = _outcome(call, layer, x, expected)
            table.rows.append([name, cell, theirs, _outcome(call, bs.convert(layer), x, expected)])
    return table


def _outcome(
    call: Callable[..., Sequence[Tensor]], layer: nn.Module, x: Tensor, expected: Sequence[Tensor]
) -> str:
    try:
        actual = call(layer, x)
    except RuntimeError as error:
        return f"raises `{str(error).splitlines()[0].replace('`', '').replace('|', '/')}`"
    errors = (
        (a.cpu() - e).abs().max() / e.abs().max() for a, e in zip(actual, expected, strict=True)
    )
    return f"{max(errors):.0e}"
