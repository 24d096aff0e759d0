"""The Fisher, and the steps of replay and distillation, beside what one would write by hand."""

import copy
import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import backsweep as bs
from benchmarks.measures import milliseconds, peak_bytes, ratio, seconds
from benchmarks.tables import Table
from benchmarks.workloads import SHAPES, Shape, assert_agree

CLASSES, BATCHES, TASKS = 10, 4, 4

Loader = list[tuple[Tensor, Tensor]]


class Classifier(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.rnn = nn.LSTM(shape.inputs, shape.hidden, batch_first=True)
        self.head = nn.Linear(shape.hidden, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0][:, -1])


def fisher(device: torch.device) -> Table:
    caption = (
        f"Milliseconds for {BATCHES} batches through an LSTM with {CLASSES} classes. The loop "
        "takes torch.nn a sample at a time. A cost is against an ordinary pass of ours over "
        "the same data. Memory is the peak with ten times the batches, over the peak with these."
    )
    columns = ["shape", "loop", "empirical", "speed-up", "cost", "exact, cost", "memory"]
    table, medians = Table("The Fisher", caption, columns), []
    for shape in SHAPES:
        theirs = Classifier(shape).to(device)
        ours = bs.convert(copy.deepcopy(theirs))
        x = torch.randn(BATCHES, shape.batch, shape.steps, shape.inputs, device=device)
        loader = list(zip(x, torch.randint(CLASSES, x.shape[:2], device=device), strict=True))
        measure = functools.partial(bs.continual.fisher, ours, progress=False)
        empirical, exact = (functools.partial(measure, loader, k) for k in ("empirical", "exact"))
        loop, plain = (
            functools.partial(_loop, theirs, loader),
            functools.partial(_pass, ours, loader),
        )
        assert_agree(empirical()["rnn.weight_hh_l0"], loop()["rnn.weight_hh_l0"])
        times = seconds(device, loop, empirical, plain, exact, rounds=5)
        pairs = (0, 1), (1, 2), (3, 2)
        medians.append([ratio(times[a], times[b]).median for a, b in pairs])
        longer = functools.partial(measure, loader * 10, "empirical")
        growth = peak_bytes(device, longer) / max(peak_bytes(device, empirical), 1)
        ratios = (f"{value:.2f}" for value in (*medians[-1], growth))
        table.rows.append([str(shape), *map(milliseconds, times[:2]), *ratios])
    means = (f"**{statistics.geometric_mean(c):.2f}**" for c in zip(*medians, strict=True))
    table.rows.append(["geometric mean", "", "", *means, ""])
    return table


def steps(device: torch.device) -> Table:
    caption = (
        f"Milliseconds for a loss and its gradient, after {TASKS} tasks of one batch each. A cost "
        "is against a plain step of ours. Replay draws one batch, and GEM one for each task. By "
        "hand, replay indexes two tensors and LwF runs a deep copy, both on torch.nn."
    )
    columns = ["shape", "plain", "Replay, cost", "DER++", "LwF", "GEM"]
    table = Table("Steps that remember", caption, [*columns, "Replay, speed-up", "LwF, speed-up"])
    for shape in SHAPES:
        times = seconds(device, *_remembering_steps(shape, device), rounds=5)
        pairs = (1, 0), (2, 0), (3, 0), (4, 0), (5, 1), (6, 3)
        ratios = (f"{ratio(times[a], times[b]).median:.2f}" for a, b in pairs)
        table.rows.append([str(shape), milliseconds(times[0]), *ratios])
    return table


def _remembering_steps(shape: Shape, device: torch.device) -> list[Callable[[], object]]:
    theirs, size = Classifier(shape).to(device), shape.batch
    ours, teacher = bs.convert(copy.deepcopy(theirs)), copy.deepcopy(theirs).requires_grad_(False)
    xs = torch.randn(TASKS + 1, size, shape.steps, shape.inputs, device=device)
    ys = torch.randint(CLASSES, xs.shape[:2], device=device)
    replay, der = (bs.continual.Replay(ours, TASKS * size, size, distill=d) for d in (0, 1))
    lwf, gem = bs.continual.LwF(ours), bs.continual.GEM(ours, TASKS * size, size)
    for batch in zip(xs[1:], ys[1:], strict=True):
        for method in replay, der, lwf, gem:
            method.consolidate([batch])
    for model in ours, theirs:
        model.head.weight.data *= 2

    def step(model: nn.Module, penalty: Callable[[Tensor], Tensor | int] = lambda _: 0) -> None:
        model.zero_grad()
        output = model(xs[0])
        (F.cross_entropy(output, ys[0]) + penalty(output)).backward()

    def replay_by_hand(_: Tensor) -> Tensor:
        rows = size + torch.randperm(TASKS * size, device=device)[:size]
        return F.cross_entropy(theirs(xs.flatten(0, 1)[rows]), ys.flatten()[rows])

    def lwf_by_hand(output: Tensor) -> Tensor:
        new, old = ((logits / 2).log_softmax(1) for logits in (output, teacher(xs[0])))
        return 4 * (old.exp() * (old - new)).sum(1).mean()

    return [
        lambda: step(ours),
        lambda: step(ours, lambda _: replay.penalty()),
        lambda: step(ours, lambda _: der.penalty()),
        lambda: step(ours, lambda _: lwf.penalty(xs[0])),
        lambda: (step(ours), gem.project()),
        lambda: step(theirs, replay_by_hand),
        lambda: step(theirs, lwf_by_hand),
    ]


def _pass(model: nn.Module, loader: Loader) -> None:
    for x, y in loader:
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()


def _loop(model: nn.Module, loader: Loader) -> dict[str, Tensor]:
    named, samples = dict(model.named_parameters()), sum(len(x) for x, _ in loader)
    totals = {name: torch.zeros_like(parameter) for name, parameter in named.items()}
    for x, y in loader:
        for row, label in zip(x.split(1), y.split(1), strict=True):
            found = torch.autograd.grad(F.cross_entropy(model(row), label), list(named.values()))
            for total, gradient in zip(totals.values(), found, strict=True):
                total.addcmul_(gradient, gradient, value=1 / samples)
    return totals
