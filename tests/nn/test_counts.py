"""What the layers make a GPU wait for. The values of these calls are compared with the CPU's."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import backsweep as bs
from benchmarks.cells import LayerNormGRU
from tests.oracle import assert_matches
from tests.strict_device import counted

LENGTHS = [3, 5, 2]
RESET = torch.arange(15).view(5, 3) % 4 == 1

LAYERS = {
    "LSTM": lambda: bs.nn.LSTM(2, 4, 2, proj_size=3),
    "GRUCell": lambda: bs.nn.Recurrence(bs.nn.GRUCell(2, 4)),
    "own cell": lambda: bs.nn.Recurrence(LayerNormGRU(2, 4)),
    "Stateful": lambda: bs.nn.Stateful(bs.nn.GRU(2, 4)),
    "Stateful, learned start": lambda: bs.nn.Stateful(bs.nn.LSTM(2, 4), learn_initial=True),
    "Stateful, own cell": lambda: bs.nn.Stateful(bs.nn.Recurrence(LayerNormGRU(2, 4))),
}


def packed(x, lengths, resets=False):
    x = pack_padded_sequence(x, lengths, enforce_sorted=lengths == sorted(lengths, reverse=True))
    if not resets:
        return x, {}
    return x, {"reset": torch.arange(len(x.data)) % 4 == 1}


# Each gives the input and the options. The host knows all masks, unless the name says otherwise.
CALLS = {
    "padded": lambda x: (x, {}),
    "lengths": lambda x: (x, {"lengths": LENGTHS}),
    "reset": lambda x: (x, {"reset": RESET}),
    "both": lambda x: (x, {"lengths": torch.tensor(LENGTHS), "reset": RESET}),
    "packed": lambda x: packed(x, [5, 3, 2]),
    "packed, reset": lambda x: packed(x, [5, 3, 2], resets=True),
    "unsorted": lambda x: packed(x, LENGTHS),
    "unsorted, reset": lambda x: packed(x, LENGTHS, resets=True),
    "lengths on the device": lambda x: (x, {"lengths": torch.tensor(LENGTHS, device=x.device)}),
    "reset on the device": lambda x: (x, {"reset": RESET.to(x.device)}),
}


def train(model, x, options):
    """Return the output and the gradients of a call that follows a reset of one row."""
    for _ in range(2):
        bs.reset(model, [1])
        y = model(x, **options)
    y = y if isinstance(model, bs.nn.Stateful) else y[0]
    y = y.data if isinstance(y, PackedSequence) else y
    return [y, *torch.autograd.grad(y.sin().sum(), model.parameters())]


def most_waits(layer, call):
    """Return the waits that one call cannot avoid: the host has to read a mask on the device."""
    steers = "own cell" in layer or "learned start" in layer  # Its loop follows the resets.
    if call == "lengths on the device":  # A bad length must raise, not end the CUDA context.
        return 1
    return steers and call in ("reset on the device", "unsorted, reset", "unsorted")


@pytest.mark.accelerator_only
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("layer", LAYERS)
def test_values_are_those_of_the_cpu(layer, call, device):
    model, x = LAYERS[layer]().double(), torch.randn(5, 3, 2, dtype=torch.float64)
    found = train(copy.deepcopy(model).to(device), *CALLS[call](x.to(device)))
    with bs.backend("reference"):
        assert_matches([each.cpu() for each in found], train(model, *CALLS[call](x)))


@pytest.mark.strict_only
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("layer", LAYERS)
def test_host_does_not_wait(layer, call, device):
    model, arguments = LAYERS[layer]().to(device), CALLS[call](torch.randn(5, 3, 2, device=device))
    if "own cell" in layer:
        train(model, *arguments)  # Its rows are tested for independence once.
    with counted() as counts:
        train(model, *arguments)
    assert counts.waits.total() <= 2 * most_waits(layer, call), counts.waits


@pytest.mark.strict_only
@pytest.mark.parametrize("layer", [name for name in LAYERS if "Stateful" in name][:2])
def test_streaming_does_not_wait(layer, device):
    model, x = LAYERS[layer]().to(device), torch.randn(3, 2, device=device)
    with counted() as counts, torch.no_grad():
        for _ in range(3):
            y = model.step(x, reset=model.step(x)[:, 0] > 0)
            bs.reset(model, y[:, 0] > 0)
            bs.keep(model, [2, 0, 1])
            bs.detach(model)
    assert not counts.waits


@pytest.mark.strict_only
@pytest.mark.parametrize("change", [bs.keep, bs.reset])
def test_indices_on_the_device_are_read_once(change, device):
    model = torch.nn.Sequential(*(bs.nn.Stateful(bs.nn.GRU(2, 2)) for _ in range(3))).to(device)
    model(torch.randn(5, 3, 2, device=device))
    rows = torch.tensor([2, 0], device=device)
    with counted() as counts:
        change(model, rows)
    assert counts.waits.total() == 1


@pytest.mark.strict_only
@pytest.mark.parametrize("mode", ["double backward", "batched backward", "forward mode"])
def test_other_modes_do_not_wait(mode, device):
    layer, x = LAYERS["LSTM"]().to(device), torch.randn(5, 3, 2, device=device, requires_grad=True)
    with counted() as counts:
        y, _ = layer(x, lengths=LENGTHS)
        if mode == "double backward":
            torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum().backward()
        elif mode == "batched backward":
            torch.autograd.grad(y, x, torch.stack([y, y]).detach(), is_grads_batched=True)
        else:
            torch.func.jvp(lambda x: layer(x, lengths=LENGTHS)[0], (x,), (x,))
    assert not counts.waits
