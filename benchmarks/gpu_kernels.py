"""The speed goals of `compile=True` on a GPU, and what its kernels take of a thread."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import backsweep as bs
from benchmarks import ode
from benchmarks.cells import LayerNormGRU, manual
from benchmarks.compiled import FLIGHTS
from benchmarks.measures import Job, milliseconds, ratio, relative_error, seconds
from benchmarks.stiff_problems import FITS
from benchmarks.tables import Table
from benchmarks.workloads import Shape

BATCHES, SETS, WIDTH = (4096, 100_000), 100_000, 16
CELL_SHAPE = Shape(batch=64, steps=100, inputs=256, hidden=256)
_RTOL = 1e-5


class Peer(NamedTuple):
    goal: int  # the speed-up over it
    make: Callable[[], Job]  # called only if it is installed


class Contest(NamedTuple):
    name: str
    ours: Job
    peers: dict[str, Peer]


def _diffrax(name: str, *arguments: object) -> Callable[[], Job]:
    def make() -> Job:
        from benchmarks import diffrax_solves

        return functools.partial(getattr(diffrax_solves, name)(*arguments), _RTOL)

    return make


def neural(batch: int, device: torch.device) -> Contest:
    field, u0 = ode.Field(WIDTH).to(device), torch.randn(batch, 4, device=device)
    times = torch.linspace(0, ode.END, ode.SAVES)
    job = functools.partial(ode.our_neural, field, u0, times)
    peers = {
        "eager": Peer(30, lambda: job),
        "diffrax": Peer(5, _diffrax("neural", field, u0.cpu(), times, ode.END, False)),
    }
    return Contest("neural ODE with jumps", functools.partial(job, compile=True), peers)


def balls(batch: int, device: torch.device) -> Contest:
    heights = torch.linspace(2, 10, batch, device=device, requires_grad=True)
    inputs = heights, torch.tensor(0.8, device=device, requires_grad=True)

    def job(compile: bool = False) -> Tensor:
        return ode.ball_gradient(functools.partial(ode.our_balls, compile=compile), *inputs)

    peers = {
        "eager": Peer(30, lambda: job),
        "diffrax": Peer(5, _diffrax("balls", *inputs, 4.0, FLIGHTS)),
    }
    return Contest("bouncing balls", functools.partial(job, True), peers)


def _robertson(sets: int, device: torch.device) -> Contest:
    fit = FITS["Robertson"]
    factors = 2 ** torch.empty(sets, 3, dtype=torch.float64, device=device).uniform_(-1, 1)
    loss, leaf = fit.loss(bs.ode.Rodas5P(), device), factors.requires_grad_()
    peers = {"diffrax": Peer(10, _diffrax("parameter_sets", fit, factors))}
    return Contest("Robertson", lambda: torch.autograd.grad(loss(leaf, _RTOL), leaf)[0], peers)


def _cells(shape: Shape, device: torch.device) -> Iterator[Contest]:
    x = torch.randn(shape.steps, shape.batch, shape.inputs, device=device)

    def job(cell: nn.Module, compile: bool = False) -> Tensor:
        loss = bs.nn.Recurrence(cell, compile=compile)(x)[0].square().sum()
        return nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(cell.parameters())))

    for name, kind in ("layer-norm GRU", LayerNormGRU), ("minGRU", manual()["MinGRU"]):
        loop = functools.partial(job, kind(shape.inputs, shape.hidden).to(device))
        yield Contest(name, functools.partial(loop, True), {"the loop": Peer(5, lambda j=loop: j)})


def speed(device: torch.device) -> Table:
    caption = (
        f"A loss and its gradient, at rtol {_RTOL}. The network has width {WIDTH}, and the cells "
        f"have shape {CELL_SHAPE}. diffrax is there if it is installed, with JAX on this device."
    )
    columns = ["job", "batch", "compiled, ms", "peer", "its ms", "speed-up", "goal"]
    table = Table("Compiled kernels by their goals", caption, columns)
    contests = [(n, make(n, device)) for make in (neural, balls) for n in BATCHES]
    contests += [(CELL_SHAPE.batch, each) for each in _cells(CELL_SHAPE, device)]
    for batch, (name, ours, peers) in *contests, (SETS, _robertson(SETS, device)):
        jobs = {x: make() for x, (_, make) in peers.items() if x != "diffrax" or _has_jax(device)}
        with warnings.catch_warnings(action="error", category=bs.SlowPathWarning):
            found = ours()
        for job in jobs.values():
            assert relative_error(found, job().to(found)) < 1e-3, name
        own, *others = seconds(device, ours, *jobs.values(), rounds=3)
        beside = [
            [peer, milliseconds(took), str(ratio(took, own)), str(peers[peer].goal)]
            for peer, took in zip(jobs, others, strict=True)
        ]
        table.rows += [[name, f"{batch:,}", milliseconds(own), *x] for x in beside or [[""] * 4]]
    return table


def _has_jax(device: torch.device) -> bool:
    if not importlib.util.find_spec("diffrax"):
        return False
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # It shares the card.
    return (importlib.import_module("jax").default_backend() == "cpu") == (device.type == "cpu")


def registers(device: torch.device) -> Table:
    """The figures are the assembler's, so `device` plays no part."""
    # The strict device stays its process's accelerator for good, so it gets a process of its own.
    command, root = [sys.executable, "-m", __name__], Path(__file__).parent.parent
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"BACKSWEEP_CACHE_DIR": cache}
        rows = json.loads(subprocess.check_output(command, cwd=root, env=environment))
    caption = (
        "What one thread takes, by NVIDIA's assembler in Triton "
        f"{importlib.import_module('triton').__version__}, in [the jobs for a GPU]"
        "(../performance.md#on-a-gpu). A thread has at most 255 registers, and spills the rest to "
        "its stack. A cell's row has the most of any of its kernels. Nothing here ran on a GPU."
    )
    figures = (f"{gpu}: {x}" for gpu in ("sm_80", "sm_90") for x in ("registers", "stack, bytes"))
    return Table("Registers and spills", caption, ["job", "kernel", *figures], rows)


def _usage() -> Iterator[list[str]]:
    from tests.strict_device import DEVICE
    from tests.strict_device.assembly import assembled

    def cells(usage: list[tuple[int, int]]) -> list[str]:
        return [str(figure) for gpu in usage for figure in gpu]

    torch.manual_seed(0)
    warnings.simplefilter("error", bs.SlowPathWarning)
    with assembled() as kernels:
        for contest in (make(2, DEVICE) for make in (neural, balls, _robertson)):
            kernels.clear()
            contest.ours()
            for title, usage in zip(("solve", "gradient"), kernels, strict=True):
                yield [contest.name, title, *cells(usage)]
        for contest in _cells(CELL_SHAPE._replace(batch=2, steps=2), DEVICE):
            kernels.clear()
            contest.ours()
            most = torch.tensor(kernels).amax(0).tolist()
            yield [contest.name, f"all {len(kernels)}", *cells(most)]


if __name__ == "__main__":
    print(json.dumps(list(_usage())))
