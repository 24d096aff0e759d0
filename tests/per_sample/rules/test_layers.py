"""The tape on every cell and back end, against the float64 loop."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import backsweep as bs
from tests.models.parts import as_matrix, jacobian_by_loop, parts, per_row
from tests.oracle import CELLS, assert_matches, flatten, loop, make_layer
from tests.per_sample.quantities import check_tape


def losses_of(results):
    return sum(per_row(result, 1) for result in results)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("setting", ["plain", "stacked", "lengths", "reset", "no bias", "eval"])
def test_cells(cell, setting, backend, device):
    options = {
        "stacked": {"num_layers": 2, "bidirectional": True},
        "lengths": {"bidirectional": True},
        "no bias": {"bias": False},
        "eval": {"num_layers": 2, "dropout": 0.5},
    }
    layer = make_layer(cell, 2, 3, device=device, **options.get(setting, {})).eval()
    x = torch.randn(3, 3, 2, dtype=torch.float64, device=device)
    schedule = {
        "lengths": {"lengths": torch.tensor([2, 0, 3], device=device)},
        "reset": {"reset": torch.eye(3, dtype=torch.bool, device=device)},
    }.get(setting, {})
    check_tape(
        layer,
        lambda: losses_of(flatten(layer(x, **schedule))),
        oracle=lambda: losses_of(loop(layer, x, **schedule)),
    )


def test_packed_rows_come_in_the_order_of_the_losses(backend, device):
    model = parts(rnn=bs.nn.LSTM(2, 3), head=nn.Linear(3, 1)).to(device, torch.float64)
    x, lengths = torch.randn(4, 2, 2, dtype=torch.float64, device=device), [2, 4]

    def packed():
        _, (h, _) = model.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return per_row(model.head(h[0]))

    def alone():
        finals = (loop(model.rnn, x[:n, i : i + 1])[1][0] for i, n in enumerate(lengths))
        return torch.cat([per_row(model.head(h)) for h in finals])

    check_tape(model, packed, oracle=alone)


def test_gramian_of_an_lstm(backend, device):
    layer = make_layer("lstm", 2, 3, device=device)
    x = torch.randn(4, 2, 2, dtype=torch.float64, device=device)
    with bs.record(layer) as tape:
        losses = per_row(layer(x)[0], 1)
    rows = as_matrix(jacobian_by_loop(per_row(loop(layer, x)[0], 1), list(layer.parameters())))
    assert_matches(tape.gramian(losses), rows @ rows.T)


@pytest.mark.cpu_only
@pytest.mark.parametrize("spread", [0, 6], ids=["equal samples", "unequal samples"])
def test_sweeps_and_attention_run_backward_once(spread):
    model = parts(first=nn.Linear(2, 4), rnn=bs.nn.GRU(4, 4), attention=nn.MultiheadAttention(4, 2))
    calls = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            calls.append((operator.overloadpacket, args))
            return operator(*args, **(kwargs or {}))

    with bs.record(model) as tape:
        h = model.rnn(model.first(torch.randn(3, 5, 2)))[0]
        losses = per_row(model.attention(h, h, h, need_weights=False)[0], 1)
    with Counting():
        tape.norms(losses * torch.logspace(0, spread, 5))
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    assert sum(operator is torch.ops.backsweep.adjoint for operator, _ in calls) == 1
    assert sum(operator is attention and args[0] is not None for operator, args in calls) == 1


def test_batch_size_and_length_change_at_each_call(device):
    layer = make_layer("gru", 2, 3, device=device)
    for batch, steps in (8, 5), (8, 8), (5, 8), (1, 2), (8, 1):
        x = torch.randn(steps, batch, 2, dtype=torch.float64, device=device)
        check_tape(
            layer,
            lambda x=x: losses_of(flatten(layer(x))),
            oracle=lambda x=x: losses_of(loop(layer, x)),
        )


def test_padding_never_reaches_a_result(device):
    layer = make_layer("lstm", 2, 3, bidirectional=True, device=device)
    x, lengths = torch.randn(3, 3, 2, dtype=torch.float64, device=device), torch.tensor([2, 1, 3])
    dirty = x.masked_fill(
        (torch.arange(3).unsqueeze(1) >= lengths).to(device)[..., None], torch.nan
    )
    check_tape(
        layer,
        lambda: losses_of(flatten(layer(dirty, lengths=lengths))),
        oracle=lambda: losses_of(loop(layer, x, lengths=lengths.to(device))),
    )


def test_cotangents_that_vanish_through_time_stay_on_the_fast_path(device):
    model = parts(first=nn.Linear(2, 2), rnn=bs.nn.LSTM(2, 3, num_layers=2)).to(device)
    x = torch.randn(400, 5, 2, device=device)
    check_tape(
        model,
        lambda: per_row(model.rnn(model.first(x))[0][-1]),
        tolerance=2e-5,
        oracle=lambda: per_row(loop(model.rnn, model.first(x))[0][-1]),
    )
