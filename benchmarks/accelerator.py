"""The speed goals for a GPU: ordinary training beside cuDNN, and the modes that it lacks."""

import copy
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor, func, nn
from torch.autograd import grad

import backsweep as bs
from backsweep.kernels import triton_obstacle
from benchmarks.measures import Job, milliseconds, ratio, seconds
from benchmarks.tables import Table
from benchmarks.workloads import CELLS, Shape, Workload, assert_agree, workload

BATCH, STEPS = 64, 100
HIDDEN = 32, 64, 128, 256, 512, 1024
MODES_HIDDEN = 32, 64, 128, 256
COTANGENTS = 16
WIDE_HIDDEN, WIDE_BATCHES = (128, 256, 512, 1024), (64, 1024)

Contest = Callable[[nn.Module, nn.Module, Tensor], tuple[Job, dict[str, Job]]]


def training_by_size(device: torch.device) -> Table:
    caption = (
        f"Batch {BATCH}, {STEPS} steps, as many inputs as hidden units. Speed-up over torch.nn on "
        "the default back end, whose goal is 0.9, and with Triton forced."
    )
    columns = ["layer", "dtype", "hidden", "torch.nn, ms", "default", "triton"]
    table = Table("Forward and backward by size", caption, columns)
    for cell in CELLS:
        for dtype in torch.float32, torch.bfloat16:
            for hidden in HIDDEN:
                work = workload(cell, Shape(BATCH, STEPS, hidden, hidden), device, dtype=dtype)
                jobs = [work.theirs, work.ours]
                if not triton_obstacle(device):
                    jobs.append(bs.backend("triton")(work.ours))
                    assert_agree(jobs[-1](), work.theirs())
                theirs, *ours = seconds(device, *jobs, rounds=5)
                speedups = [str(ratio(theirs, times)) for times in ours] + ["cannot run"]
                name = str(dtype).removeprefix("torch.")
                table.rows.append([cell, name, str(hidden), milliseconds(theirs), *speedups[:2]])
    return table


def wide_layers(device: torch.device) -> Table:
    caption = (
        f"An LSTM, {STEPS} steps, forward and backward. Times over that of an ordinary torch.nn "
        "step: with `reset=`, which cuDNN lacks; the same with each kind of kernel forced; and "
        "with per-sample norms from the tape."
    )
    columns = ["dtype", "hidden", "batch", "torch.nn, ms", "`reset=`", "persistent", "stepwise"]
    table = Table("Wide layers off the vendor route", caption, [*columns, "tape"])
    dtypes = torch.float32, torch.bfloat16
    for dtype, hidden, batch in itertools.product(dtypes, WIDE_HIDDEN, WIDE_BATCHES):
        work = workload("LSTM", Shape(batch, STEPS, hidden, hidden), device, dtype=dtype)
        theirs, *ours = seconds(device, work.theirs, *_wide_jobs(work), rounds=3)
        ratios = (f"{ratio(times, theirs).median:.2f}" for times in ours)
        name = str(dtype).removeprefix("torch.")
        table.rows.append([name, str(hidden), str(batch), milliseconds(theirs), *ratios])
    return table


def _wide_jobs(work: Workload) -> list[Job]:
    layer, x = bs.convert(copy.deepcopy(work.layer)), work.x
    never = x.new_zeros(x.shape[:2], dtype=torch.bool)

    def with_reset() -> Tensor:
        return _weight_hh(layer, layer(x, reset=never)[0].square().sum())

    def forced(stepwise: bool) -> Job:
        if not importlib.util.find_spec("triton"):
            return with_reset
        choice = "backsweep.kernels.triton._launch.is_stepwise"
        return mock.patch(choice, new=mock.Mock(return_value=stepwise))(with_reset)

    def norms() -> Tensor:
        with bs.record(layer) as tape:
            losses = layer(x)[0].square().sum((0, 2))
        return tape.norms(losses)

    jobs = [with_reset, forced(False), forced(True)]
    for job in jobs:
        assert_agree(job(), work.theirs())
    return [*jobs, norms]


def other_modes(device: torch.device) -> Table:
    caption = f"float32, batch {BATCH}, {STEPS} steps. The speed-up is over the fastest peer."
    columns = ["job", "layer", "hidden", "peers, ms", "backsweep, ms", "speed-up", "goal"]
    table = Table("Modes that cuDNN lacks", caption, columns)
    for name, contest, goal in _CONTESTS:
        for cell, hidden, layer, x in _layers(device):
            job, peers = contest(bs.convert(copy.deepcopy(layer)), layer, x)
            for peer in peers.values():
                assert_agree(job(), peer())
            ours, *theirs = seconds(device, job, *peers.values(), rounds=5)
            listed = ", ".join(f"{n} {milliseconds(t)}" for n, t in zip(peers, theirs, strict=True))
            speedup = min((ratio(times, ours) for times in theirs), key=lambda r: r.median)
            table.rows.append([name, cell, hidden, listed, milliseconds(ours), str(speedup), goal])
    return table


def _layers(device: torch.device) -> Iterator[tuple[str, str, nn.Module, Tensor]]:
    for cell in CELLS:
        for hidden in MODES_HIDDEN:
            x = torch.randn(STEPS, BATCH, hidden, device=device)
            yield cell, str(hidden), getattr(nn, cell)(hidden, hidden, device=device), x


def _weight_hh(layer: nn.Module, output: Tensor, *cotangent: Tensor, **options: bool) -> Tensor:
    """Take every parameter's gradient, and return one of them to compare."""
    return grad(output, list(layer.parameters()), *cotangent, **options)[1]


def _cotangents(ours: nn.Module, theirs: nn.Module, x: Tensor) -> tuple[Job, dict[str, Job]]:
    our_y, their_y = ours(x)[0], theirs(x)[0]
    rows = torch.randn(COTANGENTS, *our_y.shape, device=x.device)

    def loop() -> Tensor:
        return torch.stack([_weight_hh(theirs, their_y, row, retain_graph=True) for row in rows])

    options = {"retain_graph": True, "is_grads_batched": True}
    return lambda: _weight_hh(ours, our_y, rows, **options), {"loop": loop}


def _per_sample(ours: nn.Module, theirs: nn.Module, x: Tensor) -> tuple[Job, dict[str, Job]]:
    weights = {name: parameter.detach() for name, parameter in ours.named_parameters()}
    loss = func.grad(lambda w, row: func.functional_call(ours, w, row)[0].square().sum())

    def loop() -> Tensor:
        return torch.stack([_weight_hh(theirs, theirs(r)[0].square().sum()) for r in x.unbind(1)])

    peers: dict[str, Job] = {"loop": loop}
    if importlib.util.find_spec("opacus"):
        from benchmarks.opacus_layers import per_sample_job

        peers["Opacus"] = per_sample_job(theirs, x, lambda layer, x: layer(x)[0].square())
    return lambda: func.vmap(loss, (None, 1))(weights, x)["weight_hh_l0"], peers


def _double_backward(ours: nn.Module, theirs: nn.Module, x: Tensor) -> tuple[Job, dict[str, Job]]:
    def penalty(layer: nn.Module) -> Tensor:
        (slope,) = grad(layer(x.requires_grad_())[0].sum(), x, create_graph=True)
        return _weight_hh(layer, slope.square().sum())

    def without_cudnn() -> Tensor:
        with torch.backends.cudnn.flags(enabled=False):
            return penalty(theirs)

    return lambda: penalty(ours), {"cuDNN off": without_cudnn}


_CONTESTS: list[tuple[str, Contest, str]] = [
    (f"backward of {COTANGENTS} cotangents", _cotangents, "5"),
    ("vmap(grad)", _per_sample, "10"),
    ("double backward", _double_backward, "5"),
]
