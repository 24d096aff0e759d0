"""No false alarms, and no traces."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence

import backsweep as bs
from backsweep.diagnosis.modes import _definitions
from tests.torchscript import HAS_TORCHSCRIPT


class Wrapped(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs, **keywords):
        return self.function(*self.parts, *inputs, **keywords)


class NeuralODE(nn.Module):
    """Its field is a closure over the model, which a copy would leave behind."""

    def __init__(self, **options):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))
        self.field, self.options = lambda t, u: self.net(u), options

    def forward(self, u0):
        jump = bs.ode.PresetTimeCallback([0.5], lambda t, u: u / 2)
        return bs.ode.solve(self.field, u0, (0, 1), callbacks=jump, **self.options)


def nested(layer, batch):
    h = layer(batch["x"] * batch["mask"][..., None])
    return {
        "h": (h, None, "text"),
        "class": h.argmax(-1),
        "normal": torch.distributions.Normal(h, 1),
    }


def narrow(layer, x):
    return layer(x.float() + torch.ones(3, device=x.device)).float().sin()


class RoughODE(nn.Module):
    """Its step sizes change sharply with its weights."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, u0):
        return bs.ode.solve(lambda t, u: self.net(u), u0, (0, 3), compile=True).u_final


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Ball(nn.Module):
    """Its network's small gradient is known only as well as the whole solution."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, u0):
        def field(t, u):
            return torch.cat([u[:, 1:], self.net(u) / 10 - 10], 1)

        signs = u0.new_tensor([1, -0.8])
        floor = bs.ode.ContinuousCallback(lambda t, u: u[:, 0], lambda t, u: u * signs, -1)
        return bs.ode.solve(
            field, u0.sin() / 2 + 3, (0, 1.3), callbacks=floor, compile=True
        ).u_final


def with_attributes():
    model = Wrapped(lambda f, batch: f(batch.x), nn.Linear(3, 2))
    model.config = Attributes(width=3)
    return model, [Attributes(x=randn(4, 3))], []


def sampling(encoder, decoder, x):
    mean, spread = encoder(x).chunk(2, 1)
    return decoder(F.gumbel_softmax(mean + spread.exp() * torch.randn_like(mean)))


def masked_encoder():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    model = Wrapped(lambda f, x, mask: f(x, src_key_padding_mask=mask), encoder)
    return model, [randn(3, 4, 4), torch.arange(4) >= torch.tensor([[4], [2], [3]])], []


def randn(*shape):
    return torch.randn(shape)


# The model, its inputs, and the modes that do not apply besides the reset.
SOUND = {
    "dropout and batch norm": lambda: (
        nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 2)
        ),
        [randn(4, 3)],
        [],
    ),
    "convolution": lambda: (
        nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2)),
        [randn(3, 1, 6, 6)],
        [],
    ),
    "flat input": lambda: (
        nn.Sequential(nn.Linear(3, 8, bias=False), nn.ReLU(), nn.Linear(8, 2)),
        [torch.zeros(4, 3)],
        [],
    ),
    "embedding": lambda: (
        nn.Sequential(nn.Embedding(9, 4, padding_idx=0), bs.nn.GRU(4, 4, 2, dropout=0.5)),
        [torch.randint(1, 9, (4, 4))],
        [],
    ),
    "padding": lambda: (
        nn.Sequential(nn.Embedding(3, 4, padding_idx=0), nn.Linear(4, 2)),
        [torch.tensor([[1, 2, 0], [2, 0, 0], [1, 1, 2]])],
        [],
    ),
    "nested": lambda: (
        Wrapped(nested, nn.Linear(3, 2)),
        [{"x": randn(3, 5, 3), "mask": randn(3, 5) > 0}],
        [],
    ),
    "lengths and state": lambda: (
        Wrapped(lambda rnn, x, h, n: rnn(x, h, lengths=n), bs.nn.GRU(2, 3, 3)),
        [randn(3, 3, 2), torch.zeros(3, 3, 3), torch.tensor([3, 1, 2])],
        [],
    ),
    "packed": lambda: (
        bs.nn.LSTM(2, 3),
        [pack_sequence([randn(3, 2), randn(2, 2)])],
        ["per-sample", "shorter"],
    ),
    "transformer": lambda: (
        nn.TransformerEncoderLayer(8, 2, 8),
        [randn(5, 3, 8), nn.Transformer.generate_square_subsequent_mask(5)],
        [],
    ),
    "neural ODE": lambda: (NeuralODE(), [randn(3, 2)], []),
    "loose neural ODE": lambda: (
        NeuralODE(sensitivity=bs.ode.InterpolatingAdjoint(), rtol=1e-3, atol=1e-3),
        [randn(3, 2)],
        ["double", "forward", "per-sample"],
    ),
    "masked transformer": masked_encoder,
    "16 bits": lambda: (
        nn.TransformerEncoderLayer(8, 2, 8).bfloat16(),
        [randn(5, 3, 8).bfloat16()],
        ["against float64"],
    ),
    "sampling": lambda: (
        Wrapped(sampling, nn.Linear(3, 4), nn.Linear(2, 3)),
        [randn(4, 3)],
        ["against float64"],
    ),
    "attributes": with_attributes,
    "script": lambda: (
        nn.Sequential(nn.Linear(3, 3), torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.Tanh()))),
        [randn(4, 3)],
        ["forward", "per-sample"],
    ),
    "functional padding": lambda: (
        Wrapped(lambda f, i: F.embedding(i, f.weight, 0).sin(), nn.Linear(3, 4)),
        [torch.tensor([[1, 0], [2, 0], [3, 1]])],
        [],
    ),
    "root of data": lambda: (
        Wrapped(lambda f, x: f(x.sqrt()), nn.Linear(3, 2)),
        [torch.eye(3)],
        ["double"],
    ),
    "additive mask": lambda: (
        Wrapped(lambda f, x, mask: (f(x) - 1e9 * (1 - mask)).softmax(1), nn.Linear(3, 4)),
        [randn(3, 3), torch.ones(3, 4).tril(1)],
        [],
    ),
    "casts": lambda: (Wrapped(narrow, nn.Linear(3, 2)), [randn(4, 3)], []),
    "own loss": lambda: (
        Wrapped(lambda f, x: f(x).square().mean(), nn.Linear(3, 2)),
        [randn(4, 3)],
        [],
    ),
    "unbatched": lambda: (nn.Linear(3, 3), [randn(3)], ["per-sample", "shorter"]),
    "one sample": lambda: (nn.Linear(3, 2), [randn(1, 3)], []),
}
if not HAS_TORCHSCRIPT:
    del SOUND["script"]


@pytest.mark.quick_cases(10)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow) if "ODE" in name else name for name in SOUND],
)
def test_no_false_alarm(name):
    model, inputs, skipped = SOUND[name]()
    report = bs.check(model, *inputs)
    assert report.ok, report
    assert not report.predicted
    others = [r.mode for r in report.results if r.status != "passed" and r.device == "cpu"]
    others.remove("backward after a reset")
    assert len(others) == len(skipped), report
    assert all(map(str.startswith, others, skipped)), report


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [RoughODE, Ball])
@pytest.mark.unsampled
def test_adaptive_steps_raise_no_alarm(kind, seed, monkeypatch):
    # The other modes take long, run eagerly.
    monkeypatch.setattr(_definitions, "MODES", _definitions.MODES[:2])
    torch.manual_seed(seed)
    report = bs.check(kind(), randn(4, 2))
    assert (report.ok, report.results[0].status) == (True, "passed"), report


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_fails_only_where_pytorch_raises(norm):
    failures = bs.check(norm(nn.Linear(3, 2)), randn(4, 3)).failures
    assert [(r.mode, "Error: " in r.cause) for r in failures] == [("forward mode", True)] * len(
        failures
    )


def test_gamma_samples_are_not_judged():
    model = Wrapped(
        lambda f, x: torch.distributions.Gamma(f(x).exp(), 1).rsample(), nn.Linear(3, 2)
    )
    first = bs.check(model, randn(4, 3)).results[0]
    assert (first.status, "gamma" in first.cause) == ("not applicable", True)


def test_nothing_is_left_changed(device):
    stream = bs.nn.Stateful(bs.nn.LSTM(3, 4), learn_initial=True, detach=False)
    model = nn.Sequential(stream, nn.Flatten(0, 1), nn.BatchNorm1d(4), nn.Dropout()).to(device)
    model[3].eval()
    model.lock, x = threading.Lock(), torch.randn(5, 3, 3, device=device, requires_grad=True)
    model(x[:, :2]).sum().backward()
    tensors = [*model.parameters(), *model.buffers(), *stream.state, x]

    def snapshot():
        return (
            [
                (id(t), t.tolist(), t.is_leaf and t.grad is not None and t.grad.tolist())
                for t in tensors
            ],
            [id(t) for t in (*model.parameters(), *model.buffers(), *stream.state)],
            [(m.training, len(m._forward_pre_hooks)) for m in model.modules()],
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),  # noqa: NPY002
            torch.get_default_dtype(),
        )

    before = copy.deepcopy(snapshot())
    with torch.no_grad():
        report = bs.check(model, x)
    assert snapshot() == before
    assert {r.status for r in report.results if r.device == "cpu"} == {"passed"}, report


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (torch.sin, [], "torch.nn.Module"),
        (nn.Linear(2, 2), [torch.ones(3)], "raised RuntimeError: .*Pass inputs"),
        (nn.Identity(), [torch.arange(3)], "no floating-point"),
        (nn.Linear(2, 2), [torch.ones(0, 2)], "not empty"),
        (nn.LazyLinear(2), [torch.ones(3)], "lazy"),
        (nn.Linear(2, 2, device="meta"), [torch.ones(2)], "meta"),
    ],
)
def test_bad_input(model, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bs.check(model, *inputs)
