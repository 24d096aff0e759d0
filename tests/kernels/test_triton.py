"""The Triton kernels at sizes that cross every tile and program, on a GPU or interpreted."""

import pytest
import torch
from torch import func
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.modes import MODES
from tests.oracle import CELLS, assert_matches, flatten, gradients, loop, make_layer, sequence
from tests.problems import compare, make_problem
from tests.sweeps import assert_sweeps_match

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
]
persistent = pytest.mark.parametrize("kind", ["persistent"], indirect=True)
stepwise = pytest.mark.parametrize("kind", ["stepwise"], indirect=True)


@pytest.mark.parametrize(
    ("dtype", "hidden"),
    [(torch.float64, hidden) for hidden in (3, 16, 17, 48)]
    + [(torch.float32, hidden) for hidden in (3, 32, 33, 64, 65, 128, 131)],
    ids=str,
)
@pytest.mark.parametrize("cell", CELLS)
@persistent
def test_awkward_widths(cell, hidden, dtype, kind, device):
    assert_sweeps_match(make_layer(cell, 5, hidden, dtype=dtype, device=device), 3, 7)


@pytest.mark.parametrize("hidden", [5, 64, 65, 128, 131])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cell", ["tanh", "gru", "lstm", "projected"])
@persistent
def test_awkward_widths_in_16_bits(cell, dtype, hidden, kind, device):
    layer = make_layer(cell, 5, hidden, dtype=dtype, device=device)
    assert_sweeps_match(layer, 3, 7, tolerance=3 * torch.finfo(dtype).eps)  # one for each step


@pytest.mark.parametrize("hidden", [5, 100, 131])
@pytest.mark.parametrize("cell", ["tanh", "gru", "projected"])
@persistent
def test_tf32_only_where_it_is_allowed(cell, hidden, kind, launches, allow_tf32, device):
    layer = make_layer(cell, 5, hidden, dtype=torch.float32, device=device)
    layer(torch.ones(1, 5, device=device))
    allow_tf32(True)
    assert_sweeps_match(layer, 3, 7, tolerance=2**-7)  # three steps, each cut to 10 bits
    first, *others = (options["PRECISION"] for *_, options in launches)
    assert (first, set(others)) == ("ieee", {"tf32"})


@pytest.mark.parametrize(
    ("dtype", "hidden"),
    [(torch.float64, 3), (torch.float32, 131), (torch.bfloat16, 128), (torch.float16, 5)],
    ids=str,
)
@pytest.mark.parametrize("cell", CELLS)
@stepwise
def test_a_launch_for_each_step(cell, dtype, hidden, kind, device):
    layer = make_layer(cell, 5, hidden, dtype=dtype, device=device)
    tolerance = 3 * torch.finfo(dtype).eps if dtype.itemsize == 2 else None
    assert_sweeps_match(layer, 3, 3, ragged=True, tolerance=tolerance)


@pytest.mark.parametrize(("cell", "setting"), [("gru", "stack"), ("projected", "reset")])
@stepwise
def test_second_derivatives_with_a_launch_for_each_step(cell, setting, kind, device):
    compare("double_backward", make_problem(cell, setting, device))


@pytest.mark.many_launches
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("cell", ["tanh", "gru", "projected"])
@stepwise
def test_every_mode_with_a_launch_for_each_step(cell, mode, kind, device):
    compare(mode, make_problem(cell, "reset", device))


@pytest.mark.parametrize(("cell", "dtype"), [("lstm", torch.float32), ("gru", torch.bfloat16)])
def test_wide_rows_are_shared_out(cell, dtype, launches, device):
    layer = make_layer(cell, 5, 512, dtype=dtype, device=device)
    tolerance = 3 * torch.finfo(dtype).eps if dtype.itemsize == 2 else None
    assert_sweeps_match(layer, 2, 2, tolerance=tolerance)
    assert [launch.grid for launch in launches] == [(1, 4, 1)] * 7  # The adjoint has one more.


@pytest.mark.parametrize(
    ("units", "rows", "expected"),
    [(64, 64, False), (64, 10**5, False), (128, 64, False), (128, 8192, True), (256, 64, True)],
)
def test_choice_goes_by_rows_and_width(units, rows, expected):
    from backsweep.kernels._cells import CELLS
    from backsweep.kernels.triton import _variants

    gpu, arithmetic = _variants.Gpu(132, 227 * 1024), _variants.ARITHMETICS["float32"]
    variant = _variants.choose_variant(CELLS["LSTM"], False, arithmetic, units, gpu.shared_bytes)
    programs = rows // arithmetic.rows
    assert _variants.is_stepwise(CELLS["LSTM"], False, variant, units, programs, gpu) == expected


@pytest.mark.parametrize(("hidden", "projection"), [(20, 16), (40, 17), (40, 39)])
def test_projection_of_several_tiles(hidden, projection, kind, device):
    layer = make_layer("projected", 5, hidden, proj_size=projection, device=device)
    assert_sweeps_match(layer, 3, 2, ragged=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("batch", [1, 15, 16, 17, 35])
def test_awkward_batches(batch, dtype, device):
    assert_sweeps_match(make_layer("lstm", 5, 7, dtype=dtype, device=device), 4, batch, ragged=True)


@pytest.mark.parametrize(
    ("kind", "hidden", "batch"),
    [("persistent", 5, 19), ("persistent", 20, 19), ("stepwise", 5, 3)],
    indirect=["kind"],
)
@pytest.mark.parametrize("mapped", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0", "weight_hr_l0"])
def test_groups_that_straddle_programs(mapped, kind, hidden, batch, device):
    layer, x = make_layer("projected", 2, hidden, device=device), sequence(device, 3, batch)
    parameters, lengths = dict(layer.named_parameters()), torch.randint(4, (batch,), device=device)
    stack = torch.stack([parameters[mapped] * scale for scale in (1, -1, 0.5)])

    def ours(w):
        return func.functional_call(layer, {mapped: w}, x, {"lengths": lengths})[0].sin().sum()

    def oracle(w):
        return loop(layer, x, lengths=lengths, parameters=parameters | {mapped: w})[0].sin().sum()

    assert_matches(*(func.vmap(func.grad_and_value(f))(stack) for f in (ours, oracle)))


def test_packed_rows_across_programs(kind, device):
    layer = make_layer("gru", 2, 20, bidirectional=True, device=device)
    batch = 37 if kind == "persistent" else 5
    x, lengths = sequence(device, 5, batch), torch.randint(1, 6, (batch,))
    lengths[0] = 5
    output, h = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
    results = [pad_packed_sequence(output)[0], h], loop(layer, x, lengths=lengths.to(device))
    assert_matches(*results)
    assert_matches(*(gradients(result, [x, *layer.parameters()]) for result in results))


def test_one_launch_for_each_sweep(launches, device):
    layer, x = make_layer("lstm", 2, 20, device=device), sequence(device, 6, 2)
    y = layer(x)[0]
    torch.autograd.grad(y, x, torch.randn(5, *y.shape).to(y), is_grads_batched=True)
    assert [(kernel.__name__, grid) for kernel, grid, *_ in launches] == [
        ("forward", (1, 1, 1)),
        ("adjoint", (1, 1, 1)),  # ten rows: five cotangents of two
    ]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_scan(scaled, reverse, device):
    from backsweep.kernels._interface import LinearScan, Schedule
    from backsweep.kernels.triton._launch import TritonKernels

    sizes = [6, 6, 5, 1]
    scale, shift, entering = torch.randn(3, sum(sizes), 40, dtype=torch.float64, device=device)
    initial, final = torch.randn(2, 6, 40, dtype=torch.float64, device=device)
    scan = LinearScan(scale if scaled else None, shift, initial, entering, final)
    TritonKernels(torch.float64).scan(reverse, Schedule(None, None, torch.tensor(sizes)), scan)

    steps = list(zip(*(t.split(sizes) for t in (scale * scaled, shift, entering)), strict=True))
    for a, b, actual in reversed(steps) if reverse else steps:
        assert_matches(actual, initial[: len(a)])
        initial[: len(a)] = a * initial[: len(a)] + b
    assert_matches(final, initial)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tanh_keeps_its_relative_accuracy(dtype, device):
    layer = make_layer("tanh", 1, 1, bias=False, dtype=dtype, device=device)
    torch.nn.init.ones_(layer.weight_ih_l0)
    x = torch.cat([torch.logspace(-30, 30, 61), torch.linspace(0.1, 0.3, 21)]).to(device, dtype)
    x = torch.cat([x, -x, x.new_tensor([0, float("inf"), -float("inf"), float("nan")])])
    actual, bound = layer(x.view(1, -1, 1))[0].flatten(), 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual, x.tanh(), rtol=bound, atol=0, equal_nan=True)


def test_infinity_does_not_turn_to_nan_in_the_padding(kind, device):
    layer = make_layer("relu", 1, 1, bias=False, device=device)
    for weight in layer.parameters():
        torch.nn.init.ones_(weight)
    x = torch.tensor([[float("inf")], [1], [1]], dtype=torch.float64, device=device)
    assert layer(x)[0].isposinf().all()


def test_misaligned_views(kind, device):
    layer = make_layer("gru", 2, 3, dtype=torch.float32, device=device)
    x, h = torch.randn(4, 2, 2, device=device), torch.randn(7, device=device)[1:].view(1, 2, 3)
    assert_matches(flatten(layer(x, h)), loop(layer, x, [h]), 1e-5)
