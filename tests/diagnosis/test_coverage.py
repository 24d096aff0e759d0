"""Complex numbers are checked, and whatever is not checked is listed."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from backsweep.diagnosis.modes import _definitions
from tests.diagnosis.test_sound_models import Wrapped


@pytest.fixture
def backward_only(monkeypatch):
    monkeypatch.setattr(_definitions, "MODES", _definitions.MODES[:2])


class Unconjugated(torch.autograd.Function):
    """Its backward pass is right for real numbers only."""

    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def complex_case(where, sin):
    layer, z = nn.Linear(3, 2, dtype=torch.cfloat), torch.randn(4, 3, dtype=torch.cfloat)
    if where == "zeros":
        nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    return {
        "input": (Wrapped(lambda z: sin(z).abs()), z.conj()),
        "parameter": (
            Wrapped(lambda f, x: (x.cfloat() @ sin(f.weight).T + f.bias).real, layer),
            z.real,
        ),
        "output": (Wrapped(lambda f, x: sin(torch.fft.rfft(f(x))), nn.Linear(3, 4)), z.real),
        "zeros": (Wrapped(lambda f, z: sin(f(z)), layer), z),
    }[where]


@pytest.mark.parametrize("where", ["input", "parameter", "output", "zeros"])
def test_a_right_complex_gradient_passes(where):
    report = bs.check(*complex_case(where, torch.sin))
    assert (report.ok, report.skipped) == (True, ()), report
    passed = [each for each in report.results if (each.device, each.status) == ("cpu", "passed")]
    assert len(passed) == 9 - (where == "input"), report
    assert not any(each.cause for each in passed), report  # All ran in double precision.


@pytest.mark.parametrize("where", ["input", "parameter", "output", "zeros"])
def test_a_wrong_complex_gradient_fails(where, backward_only):
    first = bs.check(*complex_case(where, Unconjugated.apply)).failures[0]
    assert (first.mode, "Unconjugated" in first.fix) == ("backward in train mode", True)


def test_a_wrong_gradient_of_a_sparse_output_fails(backward_only):
    model = Wrapped(lambda f, x: (f(x), (f(x) * f(x).detach()).to_sparse()), nn.Linear(3, 2))
    assert not bs.check(model, torch.randn(4, 3)).ok


def hooked(layer):
    layer.bias.register_hook(torch.neg)
    return layer


def with_attribute(layer):
    layer.gain = torch.ones(2, requires_grad=True)
    return Wrapped(lambda f, x: f(x) * f.gain, layer)


def calling(function):
    return lambda layer: Wrapped(function, layer)


OUTSIDE, PARAMETERS = torch.ones(2, requires_grad=True), ["weight", "bias"]
# What makes the model from a layer, what is skipped, and a word of the cause.
SKIPS = {
    "frozen": (lambda f: f.requires_grad_(False), PARAMETERS, "frozen"),
    "unused": (calling(lambda _, x: x.sin()), PARAMETERS, "does not depend"),
    "hook": (hooked, ["bias"], "hooks"),
    "attribute": (with_attribute, ["gain"], "not one of"),
    "closure": (calling(lambda f, x: f(x) * OUTSIDE), ["shape [2]"], "not one of"),
    "data": (calling(lambda f, x: f(x.detach())), ["inputs[0]"], "taken for data"),
    "NumPy": (calling(lambda f, x: f(x.new_tensor(x.cpu().numpy()))), ["inputs[0]"], "raises"),
    "kink": (calling(lambda f, x: f(x.abs())), ["inputs[0]"], "kink"),
    "huge": (calling(lambda f, x: (f(x), 1e30 * f(x).exp())), ["the output"], "8 of its 16"),
    "compiled": (lambda f: torch.compile(f, backend="eager"), ["model"], "eagerly"),
    "padding": (
        calling(lambda f, x: F.embedding(torch.arange(4).to(x.device), f(x), 0)),
        ["padding_idx"],
        "turned off",
    ),
}


@pytest.mark.parametrize("name", SKIPS)
def test_what_is_skipped_is_listed(name, backward_only):
    build, endings, cause = SKIPS[name]
    report = bs.check(build(nn.Linear(3, 2)), torch.eye(4, 3))
    # A closure's tensor stays on the CPU, so that model does fail on a GPU.
    stuck = [r for r in report.failures if r.device == "cuda" and "as buffers" in r.fix]
    assert report.failures == (stuck if name == "closure" else []), report
    names = list(dict.fromkeys(each.module for each in report.skipped))
    assert len(names) == len(endings), report
    assert all(map(str.endswith, names, endings)), report
    assert all(cause in each.cause for each in report.skipped), report
    assert f"skipped: {', '.join(names)}" in str(report)
    listed = json.loads(report.to_json())["skipped"]
    assert tuple(bs.Result(**each) for each in listed) == report.skipped


def test_a_sparse_input_is_listed(backward_only):
    model = Wrapped(lambda f, a, x: a @ f(x), nn.Linear(3, 2))
    report = bs.check(model, torch.eye(4).to_sparse(), torch.randn(4, 3))
    assert [(each.module, each.cause) for each in report.skipped] == [
        ("inputs[0]", "It is sparse.")
    ]


def test_leaves_that_a_call_makes_are_not_listed(backward_only):
    model = Wrapped(lambda f, x: f(x) + x.new_ones(2).requires_grad_(), nn.Linear(3, 2))
    assert bs.check(model, torch.randn(4, 3)).skipped == ()


@pytest.mark.accelerator_only
@pytest.mark.parametrize("is_sound", [False, True])
def test_model_that_cannot_leave_its_gpu_is_checked_there(is_sound, backward_only, device):
    gain = torch.rand(2, device=device)
    model = Wrapped(lambda f, x: gain * f(x) * (1 if is_sound else f(x).detach()), nn.Linear(3, 2))
    report = bs.check(model.to(device), torch.randn(4, 3, device=device))
    assert [each.status for each in report.results if each.device == "cpu"] == ["not applicable"]
    assert report.ok == is_sound, report
