"""What a GPU pays for: launches and waits, counted exactly on the tests' strict device."""

import copy
import functools
import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import backsweep as bs
from benchmarks import gpu_kernels
from benchmarks.measures import Job
from benchmarks.per_sample import Problem, problem
from benchmarks.tables import Table
from benchmarks.workloads import Shape
from tests.strict_device import counted

SHAPE = Shape(batch=16, steps=10, inputs=8, hidden=16)
DEPTHS = 2, 6, 18
OBJECTIVES = 2, 16, 256
WEIGHTINGS = "UPGrad", "DualProj", "MGDA", "CAGrad", "PCGrad", "IMTLG"
SPANS = 2, 6  # A step's cost is the difference of two solves, which leaves out their set-up.


class Cost(NamedTuple):
    launches: float
    waits: float


class Row(NamedTuple):
    job: str
    ours: Cost
    peer: str = ""
    theirs: Cost | None = None

    def cells(self) -> list[str]:
        ours = [f"{self.ours.launches:.0f}", f"{round(self.ours.waits, 1):g}"]
        if self.theirs is None:
            return [self.job, *ours, "", "", "", ""]
        theirs = [f"{self.theirs.launches:.0f}", f"{round(self.theirs.waits, 1):g}"]
        ratio = self.ours.launches / self.theirs.launches
        return [self.job, *ours, self.peer, *theirs, f"{ratio:.{1 if ratio >= 0.1 else 3}f}"]


def launches_and_waits(device: torch.device) -> Table:
    """The counts are the same on every machine, so `device` plays no part."""
    caption = (
        "Kernel launches, and waits of the host for the device, on the strict device of the tests, "
        "which takes the CUDA branches. A cuDNN call or a sweep is one launch. These are counts of "
        f"operators, not times on a GPU. The recurrent models have shape {SHAPE}, and the field is "
        "a two-layer network. An adaptive step also integrates the tangent that controls the "
        "gradient's error. The ratio is of launches."
    )
    columns = ["job", "launches", "waits", "peer", "its launches", "its waits", "ratio"]
    # The device stays its process's accelerator for good, so it gets a process of its own.
    command, root = [sys.executable, "-m", __name__], Path(__file__).parent.parent
    rows = json.loads(subprocess.check_output(command, cwd=root))
    return Table("Launches and waits", caption, columns, rows)


def rows(device: torch.device) -> Iterator[Row]:
    for section in _layers, _tape, _descent, _weightings, _solves, _compiled_solves:
        torch.manual_seed(0)
        yield from section(device)


def _cost(job: Job) -> Cost:
    job()  # It may fill a cache.
    with counted() as counts:
        job()
    return Cost(counts.launches, counts.waits.total())


def _layers(device: torch.device) -> Iterator[Row]:
    case = problem("LSTM", SHAPE, device)
    stock = _cost(case._replace(ours=case.theirs).plain_step)
    lengths = [SHAPE.steps - row % 3 for row in range(SHAPE.batch)]
    calls = {"": {}, ", `lengths=`": {"lengths": lengths}}
    for name, options in (calls | {", `reset=`": {"reset": case.x[..., 0] > 1}}).items():
        step = case._replace(losses=lambda m, x, o=options: m(x, **o)[0].square().sum((0, 2)))
        yield Row(f"LSTM: an ordinary step{name}", _cost(step.plain_step), "torch.nn", stock)


def _perceptron(depth: int, device: torch.device) -> Problem:
    layers = (layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.Tanh()))
    model, x = nn.Sequential(*layers).to(device), torch.randn(SHAPE.batch, 8, device=device)
    return Problem(model, copy.deepcopy(model), x, lambda model, x: model(x).square().sum(1))


def _tape(device: torch.device) -> Iterator[Row]:
    calls = ("gradients",), ("norms",), ("gramian",), ("clipped_sum", 1.0)
    cases = [("embedding, LSTM and head", problem("tagger", SHAPE, device), calls)]
    cases += [(f"{n}-layer network", _perceptron(n, device), calls[1::2]) for n in DEPTHS]
    for name, case, calls in cases:
        step = _cost(case.plain_step)
        for call in calls:
            yield Row(f"{name}: `{call[0]}`", _cost(case.taped(*call)), "an ordinary step", step)


def _descent(device: torch.device) -> Iterator[Row]:
    case = problem("LSTM", SHAPE, device)
    model, step = case.ours, _cost(case.plain_step)

    def plain() -> None:
        model.zero_grad()
        bs.descent.backward(case.losses(model, case.x), model.parameters(), bs.descent.UPGrad())

    def taped() -> None:
        model.zero_grad()
        with bs.record(model) as tape:
            losses = case.losses(model, case.x)
        bs.descent.backward(losses, model.parameters(), bs.descent.UPGrad(), tape=tape)

    name = f"converted LSTM: descent on {SHAPE.batch} losses"
    yield Row(name, _cost(plain), "an ordinary step", step)
    yield Row(f"{name}, with a tape", _cost(taped), "an ordinary step", step)


def _weightings(device: torch.device) -> Iterator[Row]:
    for name in WEIGHTINGS:
        for count in OBJECTIVES:
            jacobian = torch.randn(count, 2 * count, device=device)
            job = functools.partial(getattr(bs.descent, name)(), jacobian @ jacobian.T)
            yield Row(f"{name}, {count} losses", _cost(job))


# A solve from 0 to its argument. It returns the last state, and the steps that it tried.
Solve = Callable[[float], tuple[Tensor, Callable[[], int]]]


def _step_costs(solve: Solve) -> tuple[Cost, Cost]:
    """Return what one more step costs, forward and backward."""
    solve(SPANS[0])[0].sum().backward()
    totals = []
    for span in SPANS:
        with counted() as forward:
            final, steps = solve(span)
        with counted() as backward:
            final.sum().backward()
        counts = [x for each in (forward, backward) for x in (each.launches, each.waits.total())]
        totals.append([steps(), *counts])
    more_steps, *more = (long - short for short, long in zip(*totals, strict=True))
    each = [count / more_steps for count in more]
    return Cost(*each[:2]), Cost(*each[2:])


def _solves(device: torch.device) -> Iterator[Row]:
    network = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)).to(device)
    u0, tolerances = torch.randn(SHAPE.batch, 4, device=device), {"rtol": 1e-6, "atol": 1e-6}

    def ours(span: float, **options: object) -> tuple[Tensor, Callable[[], int]]:
        sol = bs.ode.solve(lambda t, u: network(u), u0, (0, span), **tolerances, **options)
        return sol.u_final, lambda: int((sol.stats.accepted + sol.stats.rejected).max())

    def theirs(span: float, stages: int, **options: object) -> tuple[Tensor, Callable[[], int]]:
        from torchdiffeq import odeint

        calls, times = [], torch.tensor([0.0, span], device=device)
        ys = odeint(lambda t, u: calls.append(t) or network(u), u0, times, **tolerances, **options)
        return ys[-1], lambda: len(calls) // stages

    idle = bs.ode.ContinuousCallback(lambda t, u: u[:, 0] - 100, lambda t, u: -u)
    rk4 = functools.partial(theirs, stages=4, method="rk4", options={"step_size": 0.25})
    dopri5 = functools.partial(theirs, stages=6, method="dopri5")
    for name, options, peer in (
        ("RK4 step", {"solver": bs.ode.RK4(0.25)}, rk4),
        ("Tsit5 step", {}, dopri5),
        ("Tsit5 step with an idle continuous callback", {"callbacks": idle}, None),
    ):
        costs = _step_costs(functools.partial(ours, **options))
        has_peer = peer is not None and importlib.util.find_spec("torchdiffeq")
        peers = _step_costs(peer) if has_peer else (None, None)
        label = f"torchdiffeq's {peer.keywords['method']}" if has_peer else ""
        for direction, cost, other in zip(("forward", "backward"), costs, peers, strict=True):
            yield Row(f"{name}, {direction}", cost, label, other)


def _compiled_solves(device: torch.device) -> Iterator[Row]:
    for contest in gpu_kernels.neural(SHAPE.batch, device), gpu_kernels.balls(SHAPE.batch, device):
        name, eager = f"{contest.name}, compiled: a loss and its gradient", contest.peers["eager"]
        yield Row(name, _cost(contest.ours), "eager", _cost(eager.make()))


if __name__ == "__main__":
    from tests.strict_device import DEVICE

    print(json.dumps([row.cells() for row in rows(DEVICE)]))
