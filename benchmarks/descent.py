"""Jacobian descent with UPGrad, beside TorchJD if it is installed."""

import functools
import importlib.util
import statistics
import warnings

import torch
from torch import Tensor, nn

import backsweep as bs
from benchmarks.measures import Job, milliseconds, ratio, seconds
from benchmarks.per_sample import Problem, problem
from benchmarks.tables import Table
from benchmarks.workloads import SHAPES, assert_agree

TASKS = 2, 4, 8, 16
OBJECTIVES = 8, 32, 128
GROWTH = 128, 512
COLUMNS = ["TorchJD", "backsweep", "speed-up"]

if HAS_TORCHJD := bool(importlib.util.find_spec("torchjd")):
    from torchjd import aggregation, autojac, linalg

    # Its default, 1e-4, moves the weights of 128 objectives by 3%, and the results must agree.
    _PROJECTOR = linalg.QuadprogProjector(reg_eps=1e-7)
    THEIR_UPGRAD = aggregation.UPGrad(projector=_PROJECTOR)
    THEIR_WEIGHTING = aggregation.UPGradWeighting(projector=_PROJECTOR)


def per_sample_steps(device: torch.device) -> Table:
    caption = (
        "Milliseconds for the forward pass and UPGrad's update, with an objective for each sample. "
        "TorchJD has torch.nn, and the faster of its batched and its looped backward pass."
    )
    table = Table("Jacobian descent per sample", caption, ["model", "shape", *COLUMNS, "cost"])
    for kind in "LSTM", "GRU", "tagger":
        speedups = []
        for shape in SHAPES[2:3] if kind == "tagger" else SHAPES:
            case = problem(kind, shape, device)
            ours = functools.partial(_our_sample_step, case)
            theirs = functools.partial(_their_sample_step, case)
            cells, speedup = _contest(device, ours, _chunkings(theirs, device), case.plain_step)
            table.rows.append([kind, str(shape), *cells])
            speedups.append(speedup)
        if len(speedups) > 1 and HAS_TORCHJD:
            mean = f"**{statistics.geometric_mean(speedups):.2f}**"
            table.rows.append([f"**{kind}**", "geometric mean", "", "", mean, ""])
    return table


def per_task_steps(device: torch.device) -> Table:
    shape = SHAPES[1]
    caption = f"As above, with a linear head for each task on the last state. Shape {shape}."
    table = Table("Jacobian descent per task", caption, ["layer", "tasks", *COLUMNS, "cost"])
    for kind in "LSTM", "GRU":
        for count in TASKS:
            cells, _ = _contest(device, *_task_steps(problem(kind, shape, device), count))
            table.rows.append([kind, str(count), *cells])
    return table


def weights(device: torch.device) -> Table:
    caption = (
        "Milliseconds from the Gramian to the weights. The gradients are an LSTM's, one for each "
        "sample, or random in twice as many dimensions as there are objectives."
    )
    table = Table("UPGrad's weights", caption, ["gradients", "objectives", *COLUMNS])
    for count in OBJECTIVES:
        rows = torch.randn(count, 2 * count, device=device)
        case = problem("LSTM", SHAPES[1]._replace(batch=count), device)
        with bs.record(case.ours) as tape:
            output = case.ours(case.x)[0]
            losses = (output - torch.randn_like(output)).square().sum((0, 2))
        for name, gramian in ("LSTM", tape.gramian(losses)), ("random", rows @ rows.T):
            ours = functools.partial(bs.descent.UPGrad(), gramian)
            theirs = [functools.partial(THEIR_WEIGHTING, gramian)] if HAS_TORCHJD else []
            table.rows.append([name, str(count), *_contest(device, ours, theirs)[0]])
    return table


def growth(device: torch.device) -> Table:
    caption = (
        "Milliseconds from the Gramian to the weights, with a loss for each sample of a small "
        "network. Where it has fewer parameters than there are samples, the Gramian is singular."
    )
    columns = ["weighting", "parameters", *map(str, GROWTH), "ratio"]
    table = Table("Weights for many losses", caption, columns)
    for name in "UPGrad", "DualProj", "MGDA", "CAGrad":
        for width in 4, 16, 64:
            model = nn.Sequential(nn.Linear(10, width), nn.Tanh(), nn.Linear(width, 1)).to(device)
            jobs = []
            for count in GROWTH:
                x, y = torch.randn(count, 11, device=device).split(10, 1)
                with bs.record(model) as tape:
                    losses = (model(x) - y).square().sum(1)
                jobs.append(functools.partial(getattr(bs.descent, name)(), tape.gramian(losses)))
            few, many = seconds(device, *jobs, rounds=3)
            size = sum(parameter.numel() for parameter in model.parameters())
            cells = milliseconds(few), milliseconds(many), f"{ratio(many, few).median:.0f}"
            table.rows.append([name, str(size), *cells])
    return table


def _contest(
    device: torch.device, ours: Job, rivals: list[Job], *plain: Job
) -> tuple[list[str], float]:
    """Return the cells of a row, and the speed-up over the fastest of `rivals`."""
    with warnings.catch_warnings(action="ignore"):  # vmap's, where it loops over oneDNN
        for rival in rivals:
            assert_agree(ours(), rival())
        mine, *others = seconds(device, ours, *plain, *rivals, rounds=5)
    cost = [f"{ratio(mine, others.pop(0)).median:.2f}" for _ in plain]
    if not rivals:
        return ["not installed", milliseconds(mine), "", *cost], 0
    best = min(others, key=statistics.median)
    speedup = ratio(best, mine)
    return [milliseconds(best), milliseconds(mine), str(speedup), *cost], speedup.median


def _chunkings(step: functools.partial[Tensor], device: torch.device) -> list[Job]:
    sizes = [1, None] if device.type == "cpu" else [1]  # cuDNN cannot be batched.
    return [functools.partial(step, size) for size in sizes if HAS_TORCHJD]


def _update(model: nn.Module) -> Tensor:
    return next(p.grad for name, p in model.named_parameters() if "weight_hh" in name)


def _our_sample_step(case: Problem) -> Tensor:
    case.ours.zero_grad()
    with bs.record(case.ours) as tape:
        losses = case.losses(case.ours, case.x)
    bs.descent.backward(losses, case.ours.parameters(), bs.descent.UPGrad(), tape=tape)
    return _update(case.ours)


def _their_sample_step(case: Problem, chunk_size: int | None) -> Tensor:
    case.theirs.zero_grad()
    autojac.backward(case.losses(case.theirs, case.x), parallel_chunk_size=chunk_size)
    autojac.jac_to_grad(list(case.theirs.parameters()), THEIR_UPGRAD)
    return _update(case.theirs)


def _task_steps(case: Problem, count: int) -> tuple[Job, list[Job], Job]:
    device = case.x.device
    heads = nn.ModuleList(nn.Linear(case.theirs.hidden_size, 1) for _ in range(count)).to(device)
    targets = torch.randn(count, case.x.shape[1], 1, device=device)

    def forward(layer: nn.Module) -> tuple[list[Tensor], Tensor]:
        layer.zero_grad()
        heads.zero_grad()
        features = layer(case.x)[0][-1]
        pairs = zip(heads, targets, strict=True)
        return [nn.functional.mse_loss(head(features), y) for head, y in pairs], features

    def ours() -> Tensor:
        losses, features = forward(case.ours)
        bs.descent.backward(losses, case.ours.parameters(), bs.descent.UPGrad(), features=features)
        return _update(case.ours)

    def theirs(chunk_size: int | None) -> Tensor:
        autojac.mtl_backward(*forward(case.theirs), parallel_chunk_size=chunk_size)
        autojac.jac_to_grad(list(case.theirs.parameters()), THEIR_UPGRAD)
        return _update(case.theirs)

    def plain() -> None:
        torch.stack(forward(case.ours)[0]).sum().backward()

    return ours, _chunkings(functools.partial(theirs), device), plain
