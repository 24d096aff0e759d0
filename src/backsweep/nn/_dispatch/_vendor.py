"""The vendor route: torch's own layers, which are cuDNN's on a GPU, for the calls they serve."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._devices import is_capturing
from backsweep.kernels import Schedule, cudnn_serves, send
from backsweep.nn._dispatch._sweeps import Job, Weights, cast, sweep_layers
from backsweep.nn._inputs._tokens import TokenInput
from backsweep.recurrence import check_batch_sizes, is_ordinary, with_all_derivatives

Layers: TypeAlias = Callable[[Job, Tensor, Sequence[Weights], Sequence[Tensor]], Sequence[Tensor]]

_FUNCTIONS: dict[str, Callable[..., Sequence[Tensor]]] = {
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
    "GRU": torch.gru,
    "LSTM": torch.lstm,
}

# cuDNN's limits
_MAX_STEPS = 2**16 - 1
_MAX_ELEMENTS = 2**31 - 1


def vendor_layers(
    layout: TokenInput, weights: Sequence[Weights], initial: Sequence[Tensor]
) -> Layers | None:
    """Return a stand-in for `sweep_layers`, or None if torch's layers cannot do this call."""
    x, (_, reset, batch_sizes), lengths = layout.tokens, layout.schedule, layout.lengths
    operands = x, batch_sizes, lengths, *initial, *(w for ws in weights for w in ws)
    if reset is not None or not is_ordinary(operands):
        return None
    widest = max(x.shape[1], 2 * weights[0].weight_hh.shape[1])
    if layout.steps > _MAX_STEPS or not 0 < len(x) * widest <= _MAX_ELEMENTS:
        return None
    if batch_sizes is not None:
        check_batch_sizes(batch_sizes, layout.batch, len(x))
        return _run if batch_sizes[-1] else None
    if lengths is None:
        return _run
    if is_capturing(x.device):  # Packing depends on the lengths, which a replay may change.
        return None
    lengths = lengths.cpu()
    if not lengths.any():
        return None
    return _run if lengths.min() == layout.steps else _packing(lengths, x.device)


def _packing(lengths: Tensor, device: torch.device) -> Layers:
    """Return `_run` for padded input. Rows of length zero, which torch refuses, are left out."""
    ordered, rows = (part[: lengths.count_nonzero()] for part in lengths.sort(descending=True))
    steps = torch.arange(int(ordered[0]), device="cpu").unsqueeze(1)
    valid = steps < ordered
    batch_sizes = valid.sum(1)
    tokens, rows = send((steps * len(lengths) + rows)[valid], device), send(rows, device)

    def run(
        job: Job, x: Tensor, weights: Sequence[Weights], initial: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        packed = job._replace(batch=len(rows), schedule=Schedule(None, None, batch_sizes))
        states = [cast(state, job.dtype) for state in initial] or _zeros(job, weights)
        chosen = [state.index_select(1, rows) for state in initial]
        y, *finals = _run(packed, x.index_select(0, tokens), weights, chosen)
        return y.new_zeros(len(x), y.shape[1]).index_copy(0, tokens, y), *(
            state.index_copy(1, rows, final) for state, final in zip(states, finals, strict=True)
        )

    return run


def _run(
    job: Job, x: Tensor, weights: Sequence[Weights], initial: Sequence[Tensor]
) -> Sequence[Tensor]:
    job = job._replace(schedule=Schedule(None, None, job.schedule.batch_sizes))
    flat = [weight for of_layer in weights for weight in of_layer if weight is not None]
    present = [name for name, weight in weights[0]._asdict().items() if weight is not None]
    inputs = [x, *flat, *initial]
    # cuDNN has a backward pass only after a forward one in training mode.
    train = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    layers, batch_sizes = len(weights) // job.directions, job.schedule.batch_sizes
    options = "bias_ih" in present, layers, 0.0, train, job.directions == 2
    function = _FUNCTIONS[job.mode]

    with _torch.outside_func_transforms():
        given = [cast(weight, job.dtype) for weight in flat]
        if cudnn_serves(x.device, job.dtype):
            given = _torch.flatten_for_cudnn(given, job.mode, layers, job.directions)
        states = [cast(s, job.dtype).contiguous() for s in initial] or _zeros(job, weights)
        hx, x = states if job.mode == "LSTM" else states[0], cast(x, job.dtype)
        if batch_sizes is None:
            y, *finals = function(x.unflatten(0, (-1, job.batch)), hx, given, *options, False)
        else:
            y, *finals = function(x, batch_sizes.contiguous(), hx, given, *options)
        replay = functools.partial(_replay, job, present, len(weights))
        return with_all_derivatives([y.flatten(0, -2), *finals], inputs, replay)


def _replay(
    job: Job, names: list[str], count: int, inputs: Sequence[Tensor], output: Tensor
) -> list[Tensor]:
    rest = iter(inputs[1:])
    weights = [Weights(**{name: next(rest) for name in names}) for _ in range(count)]
    results = sweep_layers(job, inputs[0], weights, list(rest), output)
    return [cast(result, job.dtype) for result in results]


def _zeros(job: Job, weights: Sequence[Weights]) -> list[Tensor]:
    weight = weights[0].weight_hh
    widths = [weight.shape[1], len(weight) // 4] if job.mode == "LSTM" else [weight.shape[1]]
    return [weight.new_zeros(len(weights), job.batch, width, dtype=job.dtype) for width in widths]
