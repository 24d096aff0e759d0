"""The mean over a loader's samples of a power of each sample's gradient."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import rich.console
import rich.progress
import torch
from torch import Tensor, nn

from backsweep._process_group import ProcessGroup
from backsweep.continual._arguments import check_loader, check_not_empty
from backsweep.continual._evaluation._class_axis import ClassAxis
from backsweep.continual._evaluation._forward import isolated_eval, unwrapped
from backsweep.per_sample import Tape
from backsweep.per_sample._graph import LossGraph, differentiating
from backsweep.per_sample._many_cotangents import jacobians_per_cotangent, surrogate_losses
from backsweep.per_sample._planner import SLOW_PATH_ERRORS, CotangentOverflow, StepsAsSamples
from backsweep.per_sample._tape import check_parameters, planner_for, record_unobserved


class Cotangents(NamedTuple):
    """What to differentiate for a batch: `number` cotangents of `output`, which is [B, ...]."""

    output: Tensor
    block: Callable[[slice], Tensor]  # gives [k, B, ...]
    number: int = 1
    mask: Tensor | None = None  # where any of several may be other than zero

    @classmethod
    def single(cls, output: Tensor, cotangent: Tensor) -> "Cotangents":
        return cls(output, lambda _: cotangent.unsqueeze(0))


def gradient_moment(
    model: nn.Module,
    loader: Iterable[Any],
    measure: Callable[[Any, int | None], Cotangents],
    classes: ClassAxis,
    power: int,
    max_samples: int | None,
    progress: bool | None,
    ranks: ProcessGroup,
) -> dict[str, Tensor]:
    """Return, by name, the mean over samples of the sum over cotangents of `|gradient| ** power`.

    Args:
        measure: takes a batch, and how many of its samples are still wanted.
        classes: what `measure` asks for the class axis.
    """
    inner = unwrapped(model)
    named = dict(model.named_parameters())
    with torch.inference_mode(False):
        totals = {
            name: torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32))
            for name, p in named.items()
        }
    parameters = [p for p in named.values() if p.requires_grad]
    sums = [totals[name] for name, p in named.items() if p.requires_grad]
    samples = 0

    def add_batch(batch: Any) -> int:
        with record_unobserved(inner) as tape:
            cotangents = measure(batch, max_samples and max_samples - samples)
        if size := len(cotangents.output):
            _add(sums, tape, cotangents, parameters, power)
        return size

    with ranks:  # An error on one is raised on all.
        check_loader(loader)
        check_parameters(parameters)
        if not parameters:
            raise ValueError("The model has no parameter that requires grad. Unfreeze some.")
        with isolated_eval(inner), _progress_bar(progress if ranks.rank == 0 else False) as bar:
            length = max_samples or operator.length_hint(loader)
            task = bar.add_task("Importance", total=length or None)
            for size in classes.map(add_batch, loader):
                samples += size
                bar.advance(task, size if max_samples else 1)
                if samples == max_samples:
                    break
    check_not_empty(samples := sum(ranks.gather(samples)))
    for total in sums:
        total.div_(samples)
        if ranks.size > 1:
            total.copy_(ranks.all_reduce(total.contiguous()))
    for name, total in totals.items():
        if not total.isfinite().all():
            _refuse(f"The importance of {name}")
    return totals


def _add(
    sums: list[Tensor], tape: Tape, cotangents: Cotangents, parameters: list[Any], power: int
) -> None:
    output, block, count, mask = cotangents
    if not output.requires_grad:
        raise ValueError(
            "The output does not require grad. Compute it from the model's parameters, without "
            "torch.no_grad() or .detach()."
        )
    with differentiating(output.device):
        first = block(slice(1))[0]
        if (output.isnan() | ~first.isfinite()).any():
            _refuse("The output, and so the importance,")
        try:
            if mask is None or count == 1:
                graph = LossGraph(surrogate_losses(output, first), parameters)
                planner = planner_for(tape, graph, raises=SLOW_PATH_ERRORS)
                jacobians = iter([planner.jacobian(parameters)])
            else:
                jacobians = jacobians_per_cotangent(tape, output, mask, count, block, parameters)
            for jacobian in jacobians:
                for index, piece in jacobian.powers(power):
                    sums[index] += piece
        except CotangentOverflow:
            _refuse("A gradient, and so the importance,")
        except StepsAsSamples:
            raise ValueError(
                f"The output has {len(output)} rows on its batch axis, but they are a recurrent "
                "layer's time steps, not its samples. For a time-first output pass batch_dim=1, "
                "and do not flatten the batch and time together."
            ) from None


def _refuse(subject: str) -> NoReturn:
    raise ValueError(
        f"{subject} is not finite. Look for NaN or infinity in the data, its padding and the "
        "parameters."
    ) from None


def _progress_bar(progress: bool | None) -> rich.progress.Progress:
    console = rich.console.Console(stderr=True)
    is_shown = console.is_terminal or console.is_jupyter if progress is None else progress
    return rich.progress.Progress(console=console, transient=not progress, disable=not is_shown)
