"""`Stateful.step` beside a loop over torch's cell."""

import functools
import itertools
import statistics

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
        cell, rnn = _models(kind, device)
        x = list(torch.randn(STEPS, batch, INPUTS, device=device))
        jobs = functools.partial(_loop, cell, x), functools.partial(_stream, rnn, x)
        with torch.set_grad_enabled(use == "training"):
            assert_agree(jobs[1](), jobs[0]())
            times, memory = seconds(device, *jobs), ""
            if (kind, batch) == ("LSTM", 1) and device.type == "cpu":
                long = functools.partial(_stream, rnn, x * (LONG // STEPS))
                memory = str(retained_bytes(long) // 1024)
        table.rows.append([kind, use, str(batch), *map(_a_step, times), str(ratio(*times)), memory])
    return table


def resets(device: torch.device) -> Table:
    caption = (
        f"Microseconds a step, with input {INPUTS} and hidden {HIDDEN}, and a tenth of the rows "
        "reset at each. The peer multiplies its cell's state by a mask. Training includes the "
        f"backward pass through {STEPS} steps."
    )
    columns = ["layer", "use", "batch", "masked torch.nn cell", "step(reset=)", "speed-up"]
    table = Table("Single steps with resets", caption, columns)
    sizes = [("LSTM", 8), ("LSTM", 32), ("LSTM", 64), ("GRU", 32)]
    for use, (kind, batch) in itertools.product(("inference", "training"), sizes):
        cell, rnn = _models(kind, device)
        x = list(torch.randn(STEPS, batch, INPUTS, device=device))
        done = list(torch.rand(STEPS, batch, device=device) < 0.1)
        jobs = functools.partial(_masked, cell, x, done), functools.partial(_resets, rnn, x, done)
        with torch.set_grad_enabled(use == "training"):
            assert_agree(jobs[1](), jobs[0]())
            times = seconds(device, *jobs)
        table.rows.append([kind, use, str(batch), *map(_a_step, times), str(ratio(*times))])
    return table


def _models(kind: str, device: torch.device) -> tuple[nn.Module, bs.nn.Stateful]:
    cell = getattr(nn, f"{kind}Cell")(INPUTS, HIDDEN, device=device)
    layer = getattr(bs.nn, kind)(INPUTS, HIDDEN, device=device)
    layer.load_state_dict({f"{name}_l0": value for name, value in cell.state_dict().items()})
    return cell, bs.nn.Stateful(layer, detach=False)


def _a_step(times: list[float]) -> str:
    return f"{1e6 * statistics.median(times) / STEPS:.1f}"


def _masked(cell: nn.Module, x: list[Tensor], done: list[Tensor]) -> Tensor:
    h = c = x[0].new_zeros(len(x[0]), HIDDEN)
    is_lstm = isinstance(cell, nn.LSTMCell)
    for x_t, rows in zip(x, done, strict=True):
        kept = ~rows[:, None]
        if is_lstm:
            h, c = cell(x_t, (h * kept, c * kept))
        else:
            h = cell(x_t, h * kept)
    return _finish(h)


def _resets(rnn: bs.nn.Stateful, x: list[Tensor], done: list[Tensor]) -> Tensor:
    bs.reset(rnn)
    for x_t, rows in zip(x, done, strict=True):
        y = rnn.step(x_t, reset=rows)
    return _finish(y)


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
