"""The compiled kernels at sizes that cross every tile, block and thread boundary."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func
from torch.nn.utils.rnn import pack_padded_sequence

import backsweep as bs
from backsweep.kernels.cpu import _launch, _native, _partition, _target
from tests.oracle import (
    CELLS,
    assert_matches,
    flatten,
    gradients,
    loop,
    make_layer,
)
from tests.sweeps import TOLERANCE, assert_sweeps_match

pytestmark = pytest.mark.cpu_only
DTYPES = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def check(cell, batch, steps, inputs, hidden, dtype=torch.float64, ragged=False):
    assert_sweeps_match(make_layer(cell, inputs, hidden, dtype=dtype), steps, batch, ragged)


@DTYPES
@pytest.mark.parametrize("hidden", [3, 15, 16, 17, 33, 63, 64, 65, 131])
@pytest.mark.parametrize("cell", ["tanh", "gru", "projected"])
def test_awkward_widths(cell, hidden, dtype):
    check(cell, 7, 3, hidden + 2, hidden, dtype)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("batch", [1, 2, 3, 4, 5, 6, 13, 96, 97, 401])
@pytest.mark.parametrize("ragged", [False, True])
def test_awkward_batches(batch, ragged, count, threads):
    threads(count)
    check("lstm", batch, 6, 5, 40, ragged=ragged)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("batch", [1, 2, 9])
@pytest.mark.parametrize("cell", ["gru", "projected"])
def test_few_rows_and_large_weights(cell, batch, count, threads):
    threads(count)
    assert _partition.waits_for_weights(batch, 8 * 900 * 301, count)
    check(cell, batch, 4, 301, 300, ragged=batch > 2)


@pytest.mark.parametrize("count", [2, 3])
def test_weight_gradient_summed_in_parts(count, threads):
    threads(count)
    check("gru", 60, 60, 3, 4)


@pytest.mark.parametrize("hidden", [40, 300])
@pytest.mark.parametrize("mapped", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0"])
def test_groups_that_straddle_threads(mapped, hidden, threads):
    threads(2)
    layer, x = make_layer("lstm", 5, hidden), torch.randn(6, 5, 5, dtype=torch.float64)
    parameters, lengths = dict(layer.named_parameters()), torch.tensor([6, 0, 3, 1, 5])
    stack = torch.stack([parameters[mapped] * scale for scale in (1, -1, 0.5)])

    def ours(w):
        return func.functional_call(layer, {mapped: w}, x, {"lengths": lengths})[0].sin().sum()

    def oracle(w):
        return loop(layer, x, lengths=lengths, parameters=parameters | {mapped: w})[0].sin().sum()

    assert_matches(*(func.vmap(func.grad_and_value(f))(stack) for f in (ours, oracle)))


def test_packed_rows_across_blocks_and_threads(threads):
    threads(2)
    layer = make_layer("gru", 5, 40, bidirectional=True)
    x, lengths = torch.randn(9, 250, 5, dtype=torch.float64), torch.randint(1, 10, (250,))
    actual = flatten(layer(pack_padded_sequence(x, lengths, enforce_sorted=False)))[1:]
    expected = loop(layer, x, lengths=lengths)[1:]
    assert_matches(gradients(actual, layer.parameters()), gradients(expected, layer.parameters()))


@pytest.mark.quick_cases(1)
@DTYPES
@pytest.mark.parametrize("target", [_target.AVX512, _target.AVX, _target.NEON, _target.BASELINE])
def test_tile_shape_of_every_target(target, dtype, monkeypatch):
    """LLVM splits or widens the vectors to suit this host, so any shape runs here."""
    monkeypatch.setattr(_launch, "host_target", lambda: target)
    for batch in 1, 2, 11:
        check("lstm", batch, 3, 19, 37, dtype)


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,+avx512f", _target.AVX512),
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,-avx512f", _target.AVX),
        ("x86_64-pc-windows-msvc", "", _target.BASELINE),
        ("arm64-apple-darwin23.0.0", "", _target.NEON),
        ("aarch64-unknown-linux-gnu", "+neon", _target.NEON),
    ],
)
def test_target_follows_the_host(triple, features, expected):
    assert _target.target_for(triple, features) == expected


def activation(name, x):
    """Apply one of the kernels' activations, through a layer that does nothing else."""
    if name == "tanh":
        layer, weight, h = bs.nn.RNN(1, 1, bias=False), [[1.0]], None
    else:  # With a candidate of 0 and a state of 1, a GRU gives its update gate.
        layer, weight, h = bs.nn.GRU(1, 1, bias=False), [[0.0], [1.0], [0.0]], x.new_ones(1, 1)
    weight = x.new_tensor(weight)
    parameters = {"weight_ih_l0": weight, "weight_hh_l0": torch.zeros_like(weight)}
    return func.functional_call(layer, parameters, (x.view(1, -1, 1), h))[0].flatten()


@DTYPES
@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_activation_is_within_a_few_ulp(name, dtype):
    limits = torch.finfo(dtype)
    small = torch.logspace(math.log10(limits.tiny) + 1, 0, 20_000, dtype=dtype)
    wide = torch.linspace(0, -math.log(limits.tiny) - 1, 100_000, dtype=dtype)
    x = torch.cat([small, wide, 10 * torch.rand(100_000, dtype=dtype)])
    x = torch.cat([x, -x])
    exact = getattr(torch, name)(x.double())
    assert ((activation(name, x) - exact).abs() <= 3 * limits.eps * exact.abs()).all()


@DTYPES
def test_activations_saturate(dtype):
    x = torch.tensor([1e3, 1e30, torch.finfo(dtype).max, math.inf], dtype=dtype)
    assert activation("tanh", torch.cat([x, -x])).tolist() == [1] * 4 + [-1] * 4
    assert activation("sigmoid", torch.cat([x[:3], -x[:3]])).tolist() == [1] * 3 + [0] * 3


@DTYPES
@pytest.mark.parametrize("cell", CELLS)
def test_nan_stays_in_its_row(cell, dtype, backend):
    layer, x = make_layer(cell, 3, 21, dtype=dtype), torch.randn(4, 7, 3, dtype=dtype)
    others, runs = torch.arange(7) != 2, []
    for value in 0, math.nan:
        x = x.detach().clone()
        x[1, 2, 0] = value
        output = layer(x.requires_grad_())[0]
        runs.append([t[:, others] for t in (output, *gradients([output], [x]))])
    assert output[1:, 2].isnan().all()
    assert not output[0].isnan().any()
    assert_matches(*runs, 0)


def test_floating_point_mode_is_restored(threads):
    threads(2)
    bs.nn.LSTM(8, 64)(torch.randn(50, 16, 8))[0].sum().backward()
    assert (torch.full((1 << 18,), 1e-30) * 1e-10).all()


def test_python_threads_share_a_layer():
    layer = make_layer("lstm", 5, 40)
    inputs = [torch.randn(20, batch, 5, dtype=torch.float64) for batch in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: gradients(flatten(layer(x)), layer.parameters()), inputs))
    assert_matches(actual, [gradients(loop(layer, x), layer.parameters()) for x in inputs])


def test_new_sizes_compile_nothing():
    check("lstm", 4, 5, 2, 3)
    compiled = len(_native._routines)
    check("lstm", 31, 1, 17, 70, ragged=True)
    assert len(_native._routines) == compiled
