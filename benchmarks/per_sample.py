"""Per-sample gradients beside every other way to get them, and the memory of their reductions."""

import copy
import importlib.util
import math
import statistics
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, func, nn
from torch.nn import functional as F

import backsweep as bs
from benchmarks.measures import Job, milliseconds, peak_bytes, ratio, seconds
from benchmarks.tables import Table
from benchmarks.workloads import SHAPES, Shape, assert_agree

WORDS, CLASSES = 2000, 10
REDUCTIONS = {"norms": (), "second_moment": (), "gramian": (), "clipped_sum": (1.0,)}


class Tagger(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.table = nn.Embedding(WORDS, shape.inputs)
        self.rnn, self.head = nn.LSTM(shape.inputs, shape.hidden), nn.Linear(shape.hidden, CLASSES)

    def forward(self, words: Tensor) -> Tensor:
        logits = self.head(self.rnn(self.table(words))[0])
        losses = F.cross_entropy(logits.flatten(0, 1), words.flatten() % CLASSES, reduction="none")
        return losses.view(words.shape).sum(0)


class Classifier(nn.Module):
    """A convolution, an LSTM and self-attention, with one label for each sequence."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.hidden
        self.conv, self.rnn = nn.Conv1d(shape.inputs, width, 5, padding=2), nn.LSTM(width, width)
        self.attention = nn.MultiheadAttention(width, math.gcd(width, 4))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        h = self.rnn(self.conv(x.permute(1, 2, 0)).relu().permute(2, 0, 1))[0]
        h = self.norm(h + self.attention(h, h, h, need_weights=False)[0])
        return F.cross_entropy(self.head(h.mean(0)), x[0].argmax(1) % CLASSES, reduction="none")


class Problem(NamedTuple):
    """One model twice, a time-first batch, and the function that gives each sample's loss."""

    theirs: nn.Module
    ours: nn.Module
    x: Tensor
    losses: Callable[[nn.Module, Tensor], Tensor]

    def plain_step(self) -> None:
        self.ours.zero_grad()
        self.losses(self.ours, self.x).sum().backward()

    def taped(self, quantity: str, *arguments: float) -> Job:
        def run() -> object:
            with bs.record(self.ours) as tape:
                losses = self.losses(self.ours, self.x)
            return getattr(tape, quantity)(losses, *arguments)

        return run


def problem(kind: str, shape: Shape, device: torch.device) -> Problem:
    """`kind` is a layer's name, "classifier", or "tagger" for an embedding, an LSTM and a head."""
    if kind == "tagger":
        model: nn.Module = Tagger(shape).to(device)
        x = torch.randint(WORDS, (shape.steps, shape.batch), device=device)
        return Problem(model, bs.convert(copy.deepcopy(model)), x, lambda model, x: model(x))
    x = torch.randn(shape.steps, shape.batch, shape.inputs, device=device)
    if kind == "classifier":
        model = Classifier(shape).to(device)
        return Problem(model, bs.convert(copy.deepcopy(model)), x, lambda model, x: model(x))
    model = getattr(nn, kind)(shape.inputs, shape.hidden, device=device)
    ours = bs.convert(copy.deepcopy(model))
    return Problem(model, ours, x, lambda model, x: model(x)[0].square().sum((0, 2)))


def gradients(device: torch.device) -> Table:
    caption = (
        "Milliseconds for the forward pass and every sample's gradient. The speed-up is over the "
        "fastest of the first three; the cost is against backsweep's own ordinary step."
    )
    peers = ["loop", "vmap(grad)", "Opacus", "JAX"]
    columns = ["model", "shape", *peers, "backsweep", "speed-up", "over JAX", "cost"]
    table = Table("Per-sample gradients", caption, columns)
    for kind in "LSTM", "GRU", "tagger":
        medians = []
        for shape in SHAPES:
            case = problem(kind, shape, device)
            job, rivals = case.taped("gradients"), _rivals(case)
            result = next(g for name, g in job().items() if "weight_hh" in name)  # type: ignore[attr-defined]
            for rival in rivals.values():
                assert_agree(result, rival())
            ours, plain, *rest = seconds(device, job, case.plain_step, *rivals.values(), rounds=5)
            times = dict(zip(rivals, rest, strict=True))
            speedups = {name: ratio(theirs, ours).median for name, theirs in times.items()}
            over_jax = speedups.pop("JAX", None)
            medians.append([min(speedups.values()), over_jax, ratio(ours, plain).median])
            listed = [milliseconds(times[name]) if name in times else "" for name in peers]
            ratios = [f"{value:.2f}" if value else "" for value in medians[-1]]
            table.rows.append([kind, str(shape), *listed, milliseconds(ours), *ratios])
        means = [
            f"**{statistics.geometric_mean(column):.2f}**" if all(column) else ""
            for column in zip(*medians, strict=True)
        ]
        table.rows.append([f"**{kind}**", "geometric mean", *[""] * 5, *means])
    return table


def reductions(device: torch.device) -> Table:
    caption = "Time, then peak memory, as multiples of an ordinary step's."
    table = Table("Per-sample reductions", caption, ["model", "shape", "step, MiB", *REDUCTIONS])
    larger = [shape._replace(batch=10 * shape.batch) for shape in SHAPES]
    for kind, shapes in ("LSTM", SHAPES + larger), ("tagger", [SHAPES[2], larger[2]]):
        for shape in shapes:
            case = problem(kind, shape, device)
            jobs = [case.taped(name, *arguments) for name, arguments in REDUCTIONS.items()]
            plain, *times = seconds(device, case.plain_step, *jobs, rounds=3)
            size = max(peak_bytes(device, case.plain_step), 1)
            cells = (
                f"{ratio(time, plain).median:.2f}, {peak_bytes(device, job) / size:.2f}"
                for job, time in zip(jobs, times, strict=True)
            )
            table.rows.append([kind, str(shape), f"{size / 2**20:.1f}", *cells])
    return table


def mixed_model(device: torch.device) -> Table:
    quantities = {"gradients": (), **REDUCTIONS}
    caption = (
        "A convolution, an LSTM and self-attention. The time of the forward pass and one call of "
        "the tape, as a multiple of an ordinary step's."
    )
    table = Table("Per-sample classifier", caption, ["shape", "step, ms", *quantities])
    for shape in Shape(32, 50, 8, 32), *SHAPES[:2]:
        case = problem("classifier", shape, device)
        jobs = [case.taped(name, *arguments) for name, arguments in quantities.items()]
        plain, *times = seconds(device, case.plain_step, *jobs, rounds=5)
        cells = (f"{ratio(time, plain).median:.2f}" for time in times)
        table.rows.append([str(shape), milliseconds(plain), *cells])
    return table


def _rivals(case: Problem) -> dict[str, Job]:
    """Return jobs that take all the per-sample gradients, and return those of `weight_hh`."""
    model, x = case.theirs, case.x
    named = dict(model.named_parameters())
    place = next(index for index, name in enumerate(named) if "weight_hh" in name)

    def loop() -> Tensor:
        losses = (case.losses(model, row) for row in x.split(1, 1))
        rows = [torch.autograd.grad(loss, list(named.values())) for loss in losses]
        return [torch.stack(column) for column in zip(*rows, strict=True)][place]

    rivals: dict[str, Job] = {"loop": loop}
    if importlib.util.find_spec("opacus"):
        from benchmarks.opacus_layers import per_sample_job

        rivals["Opacus"] = per_sample_job(model, x, case.losses)
    if isinstance(model, nn.RNNBase) and x.is_cpu:
        rivals["vmap(grad)"] = _vmap_grad(model, x)
        if importlib.util.find_spec("jax"):
            from benchmarks import jax_scan

            rivals["JAX"] = jax_scan.per_sample_job(model, x)
    return rivals


def _vmap_grad(layer: nn.RNNBase, x: Tensor) -> Job:
    """`torch.nn` can be batched with oneDNN off and an initial state that is batched too."""
    weights = {name: parameter.detach() for name, parameter in layer.named_parameters()}

    def loss(weights: dict[str, Tensor], row: Tensor) -> Tensor:
        zeros = row.new_zeros(1, layer.hidden_size)
        state = (zeros, zeros) if layer.mode == "LSTM" else zeros
        return func.functional_call(layer, weights, (row, state))[0].square().sum()

    def run() -> Tensor:
        with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
            return func.vmap(func.grad(loss), (None, 1))(weights, x)["weight_hh_l0"]

    return run
