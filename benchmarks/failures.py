"""The five jobs that failed other libraries' users on a GPU, with torch.nn and with backsweep."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import grad

import backsweep as bs
from benchmarks.tables import Table
from benchmarks.workloads import CELLS

Call = Callable[[nn.Module, Tensor], Sequence[Tensor]]

DOSE_TIMES, END = (1.0, 2.0), 3.0


def _vmapped_backward(layer: nn.Module, x: Tensor) -> Sequence[Tensor]:
    """Jacobian descent, as TorchJD does it: one loss a step, and `vmap` over `autograd.grad`."""
    losses = layer(x)[0].square().mean((1, 2))
    parameters = list(layer.parameters())
    rows = torch.eye(len(losses)).to(losses)
    return torch.vmap(lambda row: grad(losses, parameters, row))(rows)


def _eval_mode_backward(layer: nn.Module, x: Tensor) -> Sequence[Tensor]:
    """EWC's importance pass, as Avalanche does it: a backward pass with dropout off."""
    return grad(layer.eval()(x)[0][-1].square().sum(), list(layer.parameters()))


def _as_state(parts: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _initial_state(layer: nn.Module, x: Tensor) -> list[Tensor]:
    shape = layer.num_layers, layer.hidden_size
    return [x.new_full(shape, 0.5).requires_grad_() for _ in range(1 + (layer.mode == "LSTM"))]


def _reset_by_hand(layer: nn.Module, x: Tensor) -> Sequence[Tensor]:
    initial = _initial_state(layer, x)
    y = layer(x, _as_state([part[:, None].repeat(1, x.shape[1], 1) for part in initial]))[0]
    return grad(y.square().sum(), [*initial, *layer.parameters()])


def _reset(layer: nn.Module, x: Tensor) -> Sequence[Tensor]:
    """The first backward pass after a reset to a learned state, which has no batch axis."""
    initial = _as_state([part.detach() for part in _initial_state(layer, x)])
    rnn = bs.nn.Stateful(layer, learn_initial=True, initial=initial)
    rnn(x)
    bs.reset(rnn)
    return grad(rnn(x).square().sum(), list(rnn.parameters()))


def _short_batch_by_hand(layer: nn.Module, x: Tensor) -> Sequence[Tensor]:
    y, state = layer(x)
    grad(y.sum(), list(layer.parameters()))
    parts = state if isinstance(state, tuple) else (state,)
    y = layer(x[:, :2], _as_state([part.detach()[:, :2].contiguous() for part in parts]))[0]
    return grad(y.square().sum(), list(layer.parameters()))


def _short_batch(layer: nn.Module, x: Tensor) -> Sequence[Tensor]:
    """A full batch, and then a short one that goes on from its state."""
    rnn = bs.nn.Stateful(layer)
    grad(rnn(x).sum(), list(layer.parameters()))
    bs.keep(rnn, [0, 1])
    return grad(rnn(x[:, :2]).square().sum(), list(layer.parameters()))


def _dosed_by_hand(field: nn.Module, u: Tensor, steps: int = 50) -> Sequence[Tensor]:
    for start, end in zip((0, *DOSE_TIMES), (*DOSE_TIMES, END), strict=True):
        u, dt = u + (start > 0), (end - start) / steps
        for _ in range(steps):
            k1 = field(u)
            k2 = field(u + dt / 2 * k1)
            k3 = field(u + dt / 2 * k2)
            u = u + dt / 6 * (k1 + 2 * k2 + 2 * k3 + field(u + dt * k3))
    return grad(u.square().sum(), list(field.parameters()))


def dosed(field: nn.Module, u: Tensor, **options: object) -> Sequence[Tensor]:
    """A neural ODE with a discrete callback, under the checkpointed interpolating adjoint."""
    dose = bs.ode.DiscreteCallback(lambda t, u: t > 0, lambda t, u: u + 1, times=DOSE_TIMES)
    solution = bs.ode.solve(
        lambda t, u: field(u),
        u,
        (0, END),
        callbacks=[dose],
        **{"sensitivity": bs.ode.InterpolatingAdjoint(checkpointing=True)} | options,
    )
    return grad(solution.u_final.square().sum(), list(field.parameters()))


class Failure(NamedTuple):
    theirs: Call
    ours: Call
    models: Sequence[str] = CELLS


FAILURES = {
    "vmapped backward (TorchJD)": Failure(_vmapped_backward, _vmapped_backward),
    "eval-mode backward (Avalanche)": Failure(_eval_mode_backward, _eval_mode_backward),
    "backward after a reset (Flux)": Failure(_reset_by_hand, _reset),
    "short last batch (Aidge)": Failure(_short_batch_by_hand, _short_batch),
    "adjoint through a callback (SciML)": Failure(_dosed_by_hand, dosed, ["neural ODE"]),
}


def example(name: str, device: torch.device) -> tuple[nn.Module, Tensor]:
    if name in CELLS:
        return getattr(nn, name)(10, 20, 2).to(device), torch.randn(5, 3, 10).to(device)
    field = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))
    return field.to(device), torch.randn(3, 2).to(device)


def reported_failures(device: torch.device) -> Table:
    caption = (
        "The largest error of a gradient against torch.nn in float64 on the CPU, relative to its "
        "largest value, with default settings. Flux, Aidge and SciML are not PyTorch libraries, so "
        "there torch.nn's state is carried by hand, and its ODE is solved by a loop."
    )
    table = Table("Reported failures", caption, ["job", "model", "torch.nn", "backsweep"])
    for job, failure in FAILURES.items():
        for name in failure.models:
            model, x = example(name, device)
            with warnings.catch_warnings(action="ignore"):  # torch.nn warns of its slow paths
                expected = failure.theirs(copy.deepcopy(model).cpu().double(), x.cpu().double())
                theirs = _outcome(failure.theirs, model, x, expected)
            ours = _outcome(failure.ours, bs.convert(model), x, expected)
            table.rows.append([job, name, theirs, ours])
            # TF32, which cuDNN uses by default, keeps three digits.
            table.failed |= ours.startswith("raises") or not float(ours) < 5e-3
    return table


def _outcome(call: Call, model: nn.Module, x: Tensor, expected: Sequence[Tensor]) -> str:
    try:
        actual = call(model, x)
    except RuntimeError as error:
        return f"raises `{str(error).splitlines()[0].replace('`', '').replace('|', '/')}`"
    errors = [
        (a.cpu() - e).abs().max() / e.abs().max() for a, e in zip(actual, expected, strict=True)
    ]
    return f"{torch.stack(errors).max():.0e}"
