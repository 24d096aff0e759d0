"""A stand-in for cuDNN on the CPU, behind PyTorch's real operators and their real autograd node.

So it has cuDNN's gaps: no backward pass in eval mode, and none that is batched or differentiable.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import torch

from backsweep.nn._dispatch import _vendor

MODES = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"]  # as cuDNN numbers them


def flatten(weights, count, inputs, mode, hidden, projection, layers, batch_first, bidirectional):
    assert len(weights) == count * layers * (1 + bidirectional)
    assert weights[0].shape == ([1, 1, 4, 3][mode] * hidden, inputs)
    assert weights[1].shape[1] == (projection or hidden)
    buffer = torch.cat([weight.view(-1) for weight in weights])
    for weight, part in zip(weights, buffer.split([w.numel() for w in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return buffer


def _native(x, weights, count, states, mode, layers, bidirectional, sizes):
    hx = states if len(states) == 2 else states[0]
    options = weights, count >= 4, layers, 0.0, True, bidirectional
    run = getattr(torch, MODES[mode].lower())
    return run(x, torch.tensor(sizes), hx, *options) if sizes else run(x, hx, *options, False)


def forward(x, weights, count, _, h, c, mode, _h, _p, layers, _f, dropout, train, both, sizes, _s):
    assert dropout == 0
    states = [h] if c is None else [h, c]
    assert all(state.is_contiguous() for state in states)
    y, h_n, *c_n = _native(x, weights, count, states, mode, layers, both, sizes)
    return y, h_n, *(c_n or [h.new_empty(0)]), h.new_empty(int(train)), h.new_empty(0)


def backward(x, weights, count, _, h, c, _y, dy, dh, dc, mode, _h, _p, layers, *rest):
    _, _, train, both, sizes, *_ = rest
    if dy is dh is dc is None:
        return None, None, None, [torch.full_like(weight, torch.nan) for weight in weights]
    if not train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def gradients():
        given = [x, *weights, h, *([] if c is None else [c])]
        leaves = [tensor.detach().requires_grad_() for tensor in given]
        own, states = leaves[1 : 1 + len(weights)], leaves[1 + len(weights) :]
        results = _native(leaves[0], own, count, states, mode, layers, both, sizes)
        pairs = zip(results, (dy, dh, dc), strict=False)
        loss = sum((result * d.detach()).sum() for result, d in pairs if d is not None)
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    with ThreadPoolExecutor(1) as pool:  # Autograd is off inside an operator, for this thread.
        dx, *others = pool.submit(gradients).result()
    dh, dc, *_ = *others[len(weights) :], None
    return dx, dh, dc, others[: len(weights)]


def layers(mode, x, *arguments):
    """Do what `torch.lstm` and its like do where they have cuDNN."""
    sizes = []
    if x.ndim == 2:
        sizes, arguments = arguments[0].tolist(), (*arguments[1:], False)
    hx, weights, _, depth, dropout, train, both, batch_first = arguments
    states = hx if mode == "LSTM" else [hx]
    x, finals = x.transpose(0, 1) if batch_first else x, []
    calls = depth if dropout and train else 1  # The operator's stand-in has no dropout.
    share = len(weights) // calls
    for call in range(calls):
        x = torch.dropout(x, dropout, train) if call else x
        own = weights[call * share : (call + 1) * share]
        initial = [state.chunk(calls)[call] for state in states] if calls > 1 else states
        x, *final = _call(mode, x, own, initial, depth // calls, train, both, sizes)
        finals.append(final)
    finals = finals[0] if calls == 1 else map(torch.cat, zip(*finals, strict=True))
    return x.transpose(0, 1) if batch_first else x, *finals


def _call(mode, x, weights, states, depth, train, both, sizes):
    h, c, *_ = *states, None
    count = len(weights) // (depth * (1 + both))
    options = MODES.index(mode), 0, 0, depth, False, 0.0, train, both, sizes, None
    results = torch._cudnn_rnn(x, weights, count, None, h, c, *options)
    if results[0].grad_fn:
        results[0].grad_fn.register_hook(_nothing_from_nothing)
    return results[: 1 + len(states)]


def _nothing_from_nothing(gradients, cotangents):
    """Finish what `backward` cannot: an operator in Python has no way to put None in a list."""
    return (None,) * len(gradients) if all(c is None for c in cotangents) else gradients


def _forward_on_flat_weights(x, weights, *rest):
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1
    return forward(x, weights, *rest)


@contextlib.contextmanager
def stand_in_for_cudnn(monkeypatch):
    """Send the vendor route on the CPU through the stand-in."""
    monkeypatch.setattr(_vendor, "cudnn_serves", lambda *_: True)
    monkeypatch.setattr("torch.backends.cudnn.rnn.get_cudnn_mode", MODES.index)
    for mode in MODES:
        monkeypatch.setitem(_vendor._FUNCTIONS, mode, functools.partial(layers, mode))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_rnn_flatten_weight", flatten, "CPU")
        library.impl("_cudnn_rnn", _forward_on_flat_weights, "CPU")
        library.impl("_cudnn_rnn_backward", backward, "CPU")
        yield
