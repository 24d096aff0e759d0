"""Complex parameters and activations. A complex number counts as its two real parts."""

import pytest
import torch
from torch.nn import functional as F

import backsweep as bs
from backsweep.per_sample.jacobian import _blocks
from backsweep.per_sample.jacobian._factored import OuterBlock
from tests.models.complex import LRU, assert_as_twin, with_real_pairs
from tests.models.parts import parts, per_row
from tests.oracle import assert_matches
from tests.per_sample.quantities import check_clipping, check_tape

may_be_slow = pytest.mark.filterwarnings("ignore:.*by a batched backward pass")


def setting(device, dtype=torch.float64, count=5):
    def draw(*shape, dtype=dtype):
        return torch.randn(shape, dtype=dtype).to(device) / 2

    shapes = {"W": (3, 3), "v": (3,), "s": ()}
    members = {name: draw(*shape, dtype=dtype.to_complex()) for name, shape in shapes.items()}
    return parts(nu=draw(3), theta=draw(3), R=draw(3, 3), **members), draw(count, 4, 3)


def both(x, first, second):
    return (x @ first).tanh() @ second


def selected(m, x):
    pairs = torch.view_as_real(m.W.t())
    return both(x, pairs.select(-1, 0), pairs.select(-1, -1))


def decayed(m, x):
    decay = torch.exp(-torch.exp(m.nu) + 1j * m.theta)
    return (x * decay.real).tanh() * decay.imag


FACTORED = {
    "selected": selected,
    "parts": lambda m, x: both(x, m.W.real, m.W.imag),
    "transposed parts": lambda m, x: both(x, m.W.real.T, m.W.T.imag),
    "one part": lambda m, x: F.linear(x, m.W.imag, m.v.real),
    "tied": lambda m, x: both(both(x, m.W.real, m.W.imag), m.W.real.T, m.R),
}
ONE_SWEEP = FACTORED | {
    "decay": decayed,
    "scalar": lambda m, x: x * m.s.real + m.s.imag,
    "conjugate": lambda m, x: both(x, m.W.conj().imag, m.W.mH.real),
    "part and modulus": lambda m, x: both(x, m.W.real, m.W.abs()),
    "product": lambda m, x: both(x, (m.W * m.v).real, (m.W * m.v).imag.T),
    "made complex": lambda m, x: both(x, m.R.to(m.W.dtype).real, m.R.to(m.W.dtype).imag + 1),
    "a row of pairs": lambda m, x: x @ torch.view_as_real(m.W).select(0, 1),
    "a column": lambda m, x: x * m.R.select(-1, 1),
    "table": lambda m, x: F.embedding((x > 0).sum(2) % 3, m.W.imag),
    "convolution": lambda m, x: F.conv1d(x.mT, m.W[..., None].real),
}


@pytest.mark.parametrize("case", ONE_SWEEP)
def test_real_weights_from_complex_values_take_one_sweep(case, device):
    model, x = setting(device)
    check_tape(model, lambda: per_row(ONE_SWEEP[case](model, x)))


@pytest.mark.parametrize("case", FACTORED)
def test_parts_stay_factored(case, device):
    model, x = setting(device)
    with bs.record(model) as tape:
        losses = per_row(FACTORED[case](model, x))
    with tape._jacobian(losses) as (names, jacobian):
        assert not jacobian.pullbacks
        block = jacobian.blocks[list(names).index("W")]
        assert all(isinstance(part, OuterBlock) for part in block.parts.values())


@pytest.mark.parametrize("case", ["tied", "one part", "product"])
def test_in_small_tiles_and_single_precision(case, device, monkeypatch):
    monkeypatch.setattr(_blocks, "tile_size", lambda _: 20)
    monkeypatch.setattr(_blocks, "_FEWEST_ROWS", 1)
    monkeypatch.setattr("backsweep.per_sample.jacobian._jacobian.tile_size", lambda _: 20)
    model, x = setting(device, torch.float32)
    check_tape(model, lambda: per_row(ONE_SWEEP[case](model, x)), 1e-5)


def test_parts_as_the_weights_of_a_recurrent_layer(device):
    layer = bs.nn.RNN(3, 3, bias=False, batch_first=True).to(device, torch.float64)
    model, x = setting(device)

    def forward():
        weights = {"weight_ih_l0": model.W.real, "weight_hh_l0": model.W.imag}
        return per_row(torch.func.functional_call(layer, weights, x)[0])

    check_tape(model, forward)


@pytest.mark.parametrize("distance", [1, 1e-5])
def test_factored_norms_with_tokens_that_may_cancel(distance, device):
    model = parts(W=torch.randn(20, 30, dtype=torch.cdouble).to(device))
    x = torch.randn(4, 1, 20, dtype=torch.float64, device=device)
    x = torch.cat([x, x + distance * torch.randn_like(x)], 1)
    check_tape(model, lambda: per_row((x @ model.W.real + 2 * (x @ model.W.imag)).diff(dim=1)))


def test_a_cast_between_complex_dtypes(device):
    model, x = setting(device, torch.float32)
    check_tape(model, lambda: per_row(x.double() @ model.W.to(torch.cdouble).imag), 1e-6)


def test_double_precision_with_no_real_parameter(device):
    model, x = setting(device)
    model = parts(W=model.W.detach().conj())
    check_tape(model, lambda: per_row(both(x, model.W.real, model.W.imag)))


@may_be_slow
@pytest.mark.parametrize("place", range(3))
def test_a_hook_on_the_way_to_a_part_runs(place, device):
    model, x = setting(device)

    def forward():
        views = [model.W, pairs := torch.view_as_real(model.W), pairs[..., 1]]
        views[place].register_hook(lambda gradient: 2 * gradient)
        return per_row(x @ views[2])

    check_tape(model, forward)


@may_be_slow
@pytest.mark.parametrize(("count", "chunk_size"), [(1, None), (4, None), (4, 1)])
def test_a_complex_recurrence_is_its_twin(count, chunk_size, device):
    model, x = LRU(device), torch.randn(count, 4, 3, dtype=torch.float64, device=device)
    check_tape(model, lambda: per_row(model(x)))
    bounds, results = {name: 0.1 for name, _ in model.named_parameters()}, []
    for each in model, with_real_pairs(model):
        with bs.record(each, chunk_size=chunk_size) as tape:
            losses = per_row(each(x))
        sums, norms = tape.clipped_sum(losses, bounds, return_norms=True)
        results.append((norms, sums, tape.gradients(losses), tape.second_moment(losses)))
    (norms, *tables), (twin_norms, *twin_tables) = results
    assert_matches(norms, twin_norms)
    for table, expected in zip(tables, twin_tables, strict=True):
        assert_as_twin(table, expected)


def test_a_complex_product_warns(device):
    model, x = setting(device)
    with pytest.warns(bs.SlowPathWarning, match="gradients of W"):
        check_tape(model, lambda: per_row(((x + 0j) @ model.W).abs()))


def test_an_empty_batch(device):
    model, x = setting(device, count=0)
    with bs.record(model) as tape:
        losses = selected(model, x).sum((1, 2))
    assert tape.gradients(losses)["W"].shape == (0, 3, 3)
    torch.testing.assert_close(tape.clipped_sum(losses, 1.0)["W"], torch.zeros_like(model.W))


def looped(x, h, advance):
    for step in x.unbind(1):
        h = advance(h) + step
    return h


def spectral(m, x):
    kernel = (m.v * torch.arange(4, device=x.device)[:, None]).exp()
    return torch.fft.ifft(torch.fft.fft(x, dim=1) * torch.fft.fft(kernel, dim=0), dim=1)


MASK = torch.ones(3, 3).tril()  # no buffer, so it may be data
ACTIVATIONS = {
    "matmul": lambda m, x: (x + 0j) @ m.W,
    "multiply": lambda m, x: x * m.v,
    "after a layer": lambda m, x: (x @ m.R) * m.v.conj(),
    "parts": lambda m, x: torch.complex(x @ m.W.real, x @ m.W.imag),
    "initial state": lambda m, x: looped(x, m.v.expand(len(x), 3), torch.sin),
    "real initial state": lambda m, x: looped(x, m.nu.expand(len(x), 3), lambda h: h * 1j),
    "decay": lambda m, x: looped(x, m.v.new_zeros(len(x), 3), lambda h: m.v * h),
    "transition": lambda m, x: looped(x, m.v.new_zeros(len(x), 3), lambda h: h @ m.W),
    "masked": lambda m, x: (x + 0j) @ (m.W * m.v * MASK.to(x.device)),
    "spectral": spectral,
    "literal": lambda m, x: x + m.W @ torch.tensor([1j, 2, -1j]).to(m.W),
    "narrowed": lambda m, x: (x * m.v).to(torch.cfloat).exp().to(m.v.dtype),
}
MIXINGS = {
    "mean": lambda h: h - h.mean(0),
    "imaginary mean": lambda h: h + 1j * h.imag.mean(0),
    "swapped parts": lambda h: torch.complex(h.real, h.imag.roll(1, 0)),
}


def scores(model, h):
    return per_row((h * (1 + 2j)).real.tanh() @ model.R)


@may_be_slow
@pytest.mark.parametrize("case", ACTIVATIONS)
def test_complex_activations_are_no_coupling(case, device):
    model, x = setting(device)
    tolerance = 1e-5 if case == "narrowed" else 1e-10
    check_clipping(model, lambda: scores(model, ACTIVATIONS[case](model, x)), tolerance)


@may_be_slow
@pytest.mark.parametrize("mixing", MIXINGS)
@pytest.mark.parametrize("case", ACTIVATIONS)
def test_coupling_of_complex_activations_is_found(case, mixing, device):
    model, x = setting(device)

    def forward():
        return scores(model, MIXINGS[mixing](ACTIVATIONS[case](model, x)))

    check_tape(model, forward, 1e-5 if case == "narrowed" else 1e-10, coupled=True)
