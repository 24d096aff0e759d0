"""`Stateful.step` beside a loop over torch's cell."""

import functools

import torch
from torch import Tensor, nn

import backsweep as bs
from benchmarks.measures import ratio, retained_bytes, seconds
from benchmarks.tables import Table
from benchmarks.workloads import CELLS, assert_agree

INPUTS, HIDDEN, STEPS, LONG = 32, 64, 100, 100_000


def steps(device: torch.device) -> Table:
    caption = (
        f"Microseconds a step, with input {INPUTS} and hidden {HIDDEN}. Training includes the "
        f"backward pass through {STEPS} steps. Memory is the KiB that {LONG:,} more steps add."
    )
    columns = ["layer", "use", "batch", "torch.nn cell", "Stateful.step", "speed-up", "memory"]
    table = Table("Single steps", caption, columns)
    uses = [(kind, "inference", 1) for kind in CELLS]
    for kind, use, batch in [*uses, ("LSTM", "inference", 32), ("LSTM", "training", 32)]:
        cell = getattr(nn, f"{kind}Cell")(INPUTS, HIDDEN, device=device)
        layer = getattr(bs.nn, kind)(INPUTS, HIDDEN, device=device)
        layer.load_state_dict({f"{name}_l0": value for name, value in cell.state_dict().items()})
        rnn = bs.nn.Stateful(layer, detach=False)
        x = list(torch.randn(STEPS, batch, INPUTS, device=device))
        jobs = functools.partial(_loop, cell, x), functools.partial(_stream, rnn, x)
        with torch.set_grad_enabled(use == "training"):
            assert_agree(jobs[1](), jobs[0]())
            times, memory = seconds(device, *jobs), ""
            if (kind, batch) == ("LSTM", 1) and device.type == "cpu":
                long = functools.partial(_stream, rnn, x * (LONG // STEPS))
                memory = str(retained_bytes(long) // 1024)
        each = (f"{1e6 * sorted(of_job)[len(of_job) // 2] / STEPS:.1f}" for of_job in times)
        table.rows.append([kind, use, str(batch), *each, str(ratio(*times)), memory])
    return table


def _loop(cell: nn.Module, x: list[Tensor]) -> Tensor:
    state = None
    for x_t in x:
        state = cell(x_t, state)
    return _finish(state[0] if isinstance(state, tuple) else state)


def _stream(rnn: bs.nn.Stateful, x: list[Tensor]) -> Tensor:
    bs.reset(rnn)
    for x_t in x:
        y = rnn.step(x_t)
    return _finish(y)


def _finish(y: Tensor) -> Tensor:
    if y.requires_grad:
        y.sum().backward()
    return y
