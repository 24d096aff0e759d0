"""The layers beside `torch.nn`, in ordinary use."""

import importlib.util
import itertools
import math
import statistics
from typing import Any

import torch

import backsweep as bs
from benchmarks.cells import LSTMEquations
from benchmarks.measures import Job, Ratio, large_matmul, milliseconds, peak_bytes, ratio, seconds
from benchmarks.tables import Table
from benchmarks.workloads import CELLS, SHAPES, Shape, assert_agree, training_operations, workload

OTHER_USES: list[tuple[str, Shape, dict[str, Any]]] = [
    ("hidden 512", Shape(64, 100, 128, 512), {}),
    ("batch 1", Shape(1, 100, 32, 64), {}),
    ("batch 1", Shape(1, 100, 128, 512), {}),
    ("inference", SHAPES[1], {"use": "inference"}),
    ("inference", SHAPES[3], {"use": "inference"}),
    ("inference, batch 1", Shape(1, 100, 128, 256), {"use": "inference"}),
    ("packed, lengths 1 to 100", SHAPES[2], {"use": "packed"}),
    ("2 bidirectional layers", SHAPES[2], {"num_layers": 2, "bidirectional": True}),
    ("loss on the last step only", Shape(32, 1000, 32, 64), {"use": "last step"}),
    ("one step a call, inference", Shape(1, 1, 32, 64), {"use": "inference"}),
]
LONG = [1_000, 100_000]  # steps


def training(device: torch.device) -> tuple[Table, dict[str, dict[Shape, Ratio]]]:
    with_jax = device.type == "cpu" and importlib.util.find_spec("jax")
    table = Table(
        "Forward and backward",
        "Milliseconds a step, in float32. A shape is batch, steps, input, hidden.",
        ["layer", "shape", "torch.nn", "JAX scan", "backsweep", "speed-up", "of matmul peak"],
    )
    matmul, matmul_operations = large_matmul(device)
    speedups: dict[str, dict[Shape, Ratio]] = {cell: {} for cell in CELLS}
    for cell in CELLS:
        for shape in SHAPES:
            work = workload(cell, shape, device)
            jobs = [work.theirs, work.ours, matmul]
            if with_jax:
                from benchmarks.jax_scan import training_job

                jobs.append(training_job(work))
            theirs, ours, peak, *scan = seconds(device, *jobs)
            speedups[cell][shape] = speedup = ratio(theirs, ours)
            share = ratio(peak, ours).median * training_operations(work) / matmul_operations
            times = milliseconds(theirs), milliseconds(*scan) if scan else "", milliseconds(ours)
            table.rows.append([cell, str(shape), *times, str(speedup), f"{share:.0%}"])
        mean = statistics.geometric_mean(speedup.median for speedup in speedups[cell].values())
        table.rows.append([f"**{cell}**", "geometric mean", "", "", "", f"**{mean:.2f}**", ""])
    return table, speedups


def other_uses(device: torch.device) -> Table:
    caption = "Speed-up over torch.nn; forward and backward unless it says inference."
    table = Table("Other uses", caption, ["use", "shape", *CELLS])
    for name, shape, options in OTHER_USES:
        works = (workload(cell, shape, device, **options) for cell in CELLS)
        speedups = (ratio(*seconds(device, work.theirs, work.ours, rounds=9)) for work in works)
        table.rows.append([name, str(shape), *map(str, speedups)])
    return table


def memory(device: torch.device) -> Table:
    caption = "MiB that a training step adds: backsweep / torch.nn = ratio."
    table = Table("Peak memory", caption, ["shape", *CELLS])
    for shape in SHAPES:
        row = [str(shape)]
        for cell in CELLS:
            work = workload(cell, shape, device)
            ours, theirs = (peak_bytes(device, job) / 2**20 for job in (work.ours, work.theirs))
            row.append(f"{ours:.1f} / {theirs:.1f} = {ours / theirs:.2f}")
        table.rows.append(row)
    return table


def scaling(device: torch.device) -> Table:
    base = SHAPES[2]
    caption = f"Growth of a training step from shape {base}; 10 is linear. torch.nn in brackets."
    table = Table("Ten times the work", caption, ["layer", "ten times the", "time", "memory"])
    for cell in CELLS:
        small = workload(cell, base, device)
        for axis in "steps", "batch":
            large = workload(cell, base._replace(**{axis: 10 * getattr(base, axis)}), device)
            jobs = large.ours, small.ours, large.theirs, small.theirs
            times = [statistics.median(rounds) for rounds in seconds(device, *jobs, rounds=5)]
            sizes = [float(peak_bytes(device, job)) for job in jobs]
            growth = (f"{a / b:.1f} ({c / d:.1f})" for a, b, c, d in (times, sizes))
            table.rows.append([cell, axis, *growth])
    return table


def checkpoints(device: torch.device) -> Table:
    caption = (
        "A training step with `checkpoint=` at the square root of the steps, beside one without. "
        "Saved is the MiB that the graph keeps, other than the input and the weights."
    )
    columns = ["layer", "shape", "saved without", "saved with", "ms without", "time with / without"]
    table = Table("Checkpoints", caption, columns)
    sizes, kinds = [(1, 32, 64), (8, 32, 64)], {cell: getattr(bs.nn, cell) for cell in CELLS}
    if device.type == "cpu":
        kinds["compiled LSTM"] = lambda *n: bs.nn.Recurrence(LSTMEquations(*n), compile=True)
    for cell, (batch, inputs, hidden), steps in itertools.product(kinds, sizes, LONG):
        layer = kinds[cell](inputs, hidden).to(device)
        x = torch.randn(steps, batch, inputs, device=device)
        jobs = [_long_job(layer, x, every) for every in (None, math.isqrt(steps))]
        assert_agree(jobs[1](), jobs[0]())
        saved = (f"{_saved_bytes(layer, x, e) / 2**20:.3g}" for e in (None, math.isqrt(steps)))
        without, with_them = seconds(device, *jobs, rounds=5)
        times = milliseconds(without), str(ratio(with_them, without))
        table.rows.append([cell, str(Shape(batch, steps, inputs, hidden)), *saved, *times])
    return table


def _long_job(layer: Any, x: torch.Tensor, every: int | None) -> Job:
    def run() -> object:
        layer.checkpoint = every
        return torch.autograd.grad(layer(x)[0].square().sum(), list(layer.parameters()))[1]

    return run


def _saved_bytes(layer: Any, x: torch.Tensor, every: int | None) -> int:
    layer.checkpoint, sizes = every, {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    for given in x, *layer.parameters():
        sizes.pop(given.untyped_storage().data_ptr(), None)
    return sum(sizes.values())
