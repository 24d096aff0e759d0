"""The demo's parts on Jacobian descent, EWC and a dosed ODE, and the figure of any part."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from backsweep import continual, descent, ode
from backsweep.cli._vowels import FEATURES, SpeakerModel, Utterances, batches_of, train
from backsweep.per_sample import record

_EWC_STRENGTH, _EWC_EPOCHS = 5e3, 20
_TARGET, _HOURS, _SETTLED = 10.0, 48, 6  # mg/L; the span; when the level starts to count


class Showcase(NamedTuple):
    title: str
    lines: Sequence[str]
    axes: tuple[str, str]
    curves: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    level: float | None = None  # of a line across the plot
    is_right: bool = True  # False if its numbers failed their check


def jacobian_descent(model: SpeakerModel, data: Utterances) -> Showcase:
    with record(model) as tape:
        logits = model(data.frames, data.lengths)
        losses = functional.cross_entropy(logits, data.speakers, reduction="none")
    gramian, count = tape.gramian(losses).double(), len(losses)
    lines, curves = [], {}
    for name, weighting in ("the mean", descent.Mean()), ("UPGrad", descent.UPGrad()):
        weights = weighting(gramian)
        products = gramian @ weights
        cosines = products / (gramian.diagonal() * (weights @ products)).sqrt()
        opposed = int((cosines < -1e-6).sum())
        lines.append(f"A step along {name} raises the loss of {opposed} of {count} utterances")
        curves[name] = range(1, count + 1), cosines.sort().values.tolist()
    axes = "utterance, in order", "cosine of its gradient with the step"
    return Showcase("Jacobian descent, with a loss for each utterance", lines, axes, curves, 0)


def _predict(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    frames, lengths, speakers = batch
    return model(frames, lengths), speakers


def ewc(trained: SpeakerModel, data: Utterances, test: Utterances) -> Showcase:
    order = torch.randperm(FEATURES)
    new_data, new_test = (each._replace(frames=each.frames[..., order]) for each in (data, test))
    lines, curves = [], {}
    for name, strength in ("Without EWC", 0.0), ("With EWC", _EWC_STRENGTH):
        model = copy.deepcopy(trained)
        method = continual.EWC(model, strength, forward=_predict, progress=False)
        method.consolidate(batches_of(data))
        old = [continual.accuracy(model, [test], forward=_predict)]
        for _ in train(model, new_data, _EWC_EPOCHS, method.penalty):
            old.append(continual.accuracy(model, [test], forward=_predict))
        new = continual.accuracy(model, [new_test], forward=_predict)
        lines.append(f"{name}: accuracy {old[-1]:.2f} on the first task, {new:.2f} on the second")
        curves[name] = range(len(old)), old
    axes = "epoch of the second task", "accuracy on the first"
    return Showcase("EWC, with the features shuffled for a second task", lines, axes, curves)


def dosed_ode() -> Showcase:
    """Three made-up patients, who clear a drug at different, saturable rates.

    It runs on the CPU, since three rows would leave a GPU idle.
    """
    device = torch.device("cpu")
    rates = torch.tensor([0.4, 0.8, 1.6], device=device)
    times = torch.arange(0.0, _HOURS, 8, device=device).unsqueeze(1).expand(-1, len(rates))
    log_doses = torch.full(times.shape, 1.5, device=device, requires_grad=True)
    hours = torch.linspace(0, _HOURS, 4 * _HOURS + 1, device=device)

    def field(t: Tensor, u: Tensor) -> Tensor:
        gut, blood = u.unbind(1)
        return torch.stack([-gut, gut - rates * blood / (5 + blood)], 1)

    def swallow(t: Tensor, u: Tensor, dose: Tensor) -> Tensor:
        return torch.stack([u[:, 0] + dose, u[:, 1]], 1)

    def levels() -> Tensor:
        doses = ode.PresetTimeCallback(times, swallow, values=log_doses.exp())
        start = rates.new_zeros(len(rates), 2)
        solution = ode.solve(field, start, (0, _HOURS), saveat=hours, callbacks=doses, compile=True)
        blood: Tensor = solution.ys[..., 1]
        return blood

    optimiser, misses = torch.optim.Adam([log_doses], 0.1), []
    for _ in range(100):
        miss = (levels()[hours >= _SETTLED] - _TARGET).square().mean().sqrt()
        optimiser.zero_grad()
        miss.backward()
        optimiser.step()
        misses.append(miss.item())
    lines = [
        f"Gradients chose {log_doses.numel()} doses, to hold 3 patients at {_TARGET:.0f} mg/L",
        f"The typical miss fell from {misses[0]:.1f} to {misses[-1]:.1f} mg/L",
    ]
    curves = {
        f"patient {i}": (hours.tolist(), each.tolist()) for i, each in enumerate(levels().T, 1)
    }
    return Showcase("A dosed ODE, compiled for the CPU", lines, ("hours", "mg/L"), curves, _TARGET)


def save_plot(showcase: Showcase, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (x, y) in showcase.curves.items():
        axes.plot(x, y, label=name)
    if showcase.level is not None:
        axes.axhline(showcase.level, color="black", linewidth=0.8, linestyle="--")
    axes.set(title=showcase.title, xlabel=showcase.axes[0], ylabel=showcase.axes[1])
    axes.legend()
    figure.savefig(path, dpi=110)
