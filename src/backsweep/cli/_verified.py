"""The demo's parts that check their own numbers: a user's cell, and a stiff solve."""

import copy

import torch
from torch import Tensor, nn

from backsweep import ode
from backsweep.cli._showcases import Showcase
from backsweep.cli._vowels import FEATURES, SPEAKERS, Utterances, train
from backsweep.nn import Recurrence

_TOLERANCE = 1e-3  # relative, for a check to pass
_HIDDEN, _EPOCHS = 64, 20
_RATES, _SECONDS, _NUDGE = (0.04, 3e7, 1e4), 40, 1e-4  # Robertson's; the span; of log k


class MinGRU(nn.Module):
    """The cell of Feng et al., "Were RNNs All We Needed?", 2024, as a user would write it."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(FEATURES, 2 * _HIDDEN)

    def forward(self, x: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor]:
        gate, candidate = self.linear(x).chunk(2, 1)
        h = x.new_zeros(gate.shape) if h is None else h
        h = h + gate.sigmoid() * (candidate - h)
        return h, h


class _CellModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = MinGRU(), nn.Linear(_HIDDEN, SPEAKERS)
        self.rnn = Recurrence(self.cell, batch_first=True, compile=True)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        logits: Tensor = self.head(self.rnn(frames, lengths=lengths)[1])
        return logits

    def by_loop(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """The same in plain PyTorch, an utterance at a time and with no padding."""
        logits = []
        for utterance, length in zip(frames, lengths.tolist(), strict=True):
            h = None
            for frame in utterance[:length]:
                _, h = self.cell(frame[None], h)
            logits.append(self.head(h))
        return torch.cat(logits)


def own_cell(data: Utterances, test: Utterances, sample: Utterances) -> Showcase:
    """Train a compiled cell, and compare it on `sample` with its Python loop in float64."""
    model = _CellModel().to(data.frames.device)
    losses = list(train(model, data, _EPOCHS))
    accuracy = (model(test.frames, test.lengths).argmax(1) == test.speakers).float().mean()

    twin = copy.deepcopy(model).cpu().double()
    ours = model(sample.frames, sample.lengths)
    theirs = twin.by_loop(sample.frames.cpu().double(), sample.lengths)
    gradients = _gradient(model, ours, sample.speakers), _gradient(twin, theirs, sample.speakers)
    errors = _error(ours, theirs), _error(*gradients)
    lines = [
        f"A minGRU in three lines of PyTorch, trained for {_EPOCHS} epochs: "
        f"test accuracy {accuracy:.3f}",
        f"Against its Python loop in float64: outputs differ by {errors[0]:.0e}, "
        f"gradients by {errors[1]:.0e}",
    ]
    title = "Your own cell, in bs.nn.Recurrence(cell, compile=True)"
    curves = {"minGRU": (range(1, _EPOCHS + 1), losses)}
    is_right = all(error < _TOLERANCE for error in errors)
    return Showcase(title, lines, ("epoch", "training loss"), curves, is_right=is_right)


def stiff_ode() -> Showcase:
    """Robertson's three reactions, whose rate constants span nine orders of magnitude.

    It runs on the CPU, since one system would leave a GPU idle.
    """
    rates = torch.tensor(_RATES, dtype=torch.float64, device="cpu")
    times = torch.linspace(0, _SECONDS, 81, dtype=rates.dtype, device=rates.device)

    def solve(log_k: Tensor, solver: ode.Solver, rtol: float) -> ode.Solution:
        k = log_k.exp()  # [systems, 3]

        def field(t: Tensor, u: Tensor) -> Tensor:
            a, b, c = u.unbind(1)
            slow, fast = k[:, 0] * a - k[:, 2] * b * c, k[:, 1] * b**2
            return torch.stack([-slow, slow - fast, fast], 1)

        start, span = k.new_tensor([1, 0, 0]).expand_as(k), (0, _SECONDS)
        return ode.solve(
            field,
            start,
            span,
            solver=solver,
            saveat=times,
            rtol=rtol,
            atol=1e-4 * rtol,
            max_steps=1_000_000,
            compile=True,
        )

    log_k = rates.log()[None].requires_grad_()
    stiff = solve(log_k, ode.Rodas5P(), 1e-6)
    (gradient,) = torch.autograd.grad(left := stiff.u_final[0, 0], log_k)
    # The check shares neither the solver nor the derivative: each rate is nudged up and down.
    nudges = _NUDGE * torch.eye(3, dtype=rates.dtype, device=rates.device)
    explicit = solve(rates.log() + torch.cat([0 * nudges[:1], nudges, -nudges]), ode.Tsit5(), 1e-6)
    plain, up, down = explicit.u_final[:, 0].split([1, 3, 3])
    errors = _error(left, plain), _error(gradient[0], (up - down) / (2 * _NUDGE))
    steps = [int(each.stats.accepted[0]) for each in (stiff, explicit)]
    slopes = ", ".join(f"{slope:.4f}" for slope in gradient[0].tolist())
    lines = [
        f"Rodas5P took {steps[0]:,} steps, where the explicit Tsit5 took {steps[1]:,}",
        f"A({_SECONDS}) = {left:.6f}, and its gradient in the log rates is {slopes}",
        f"Against Tsit5 and finite differences: A differs by {errors[0]:.0e}, "
        f"the gradient by {errors[1]:.0e}",
    ]
    amounts = (stiff.ys[:, 0] * rates.new_tensor([1, 1e4, 1])).T.tolist()
    names = "A", "B, times 10,000", "C"
    curves = {name: (times.tolist(), each) for name, each in zip(names, amounts, strict=True)}
    title = "A stiff ODE: Robertson's reactions, compiled for the CPU"
    is_right = all(error < _TOLERANCE for error in errors)
    return Showcase(title, lines, ("seconds", "concentration"), curves, is_right=is_right)


def _gradient(model: nn.Module, logits: Tensor, speakers: Tensor) -> Tensor:
    loss = nn.functional.cross_entropy(logits, speakers.to(logits.device))
    return nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def _error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest difference, relative to the largest value."""
    return ((actual.cpu() - expected).abs().max() / expected.abs().max()).item()
