"""Each fault is found in its mode, and traced to its module."""

import json

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

import backsweep as bs
from backsweep import _devices


def applying(backward, forward=torch.sin):
    """Return a module around a custom function that is sound but for `backward`."""

    class Custom(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs), ctx.save_for_forward(*inputs)

        @staticmethod
        def forward(x):
            return forward(x)

        @staticmethod
        def jvp(ctx, tangent):
            return tangent * ctx.saved_tensors[0].cos()

    Custom.backward = staticmethod(backward)
    return Part(lambda self, x: Custom.apply(x))


def slope(ctx):
    return ctx.saved_tensors[0].cos()


class Part(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def counting(ctx, gradient):
    ctx.passes = getattr(ctx, "passes", 0) + 1
    return gradient * slope(ctx) * ctx.passes


def remembering(self, x):
    self.buffer = getattr(self, "buffer", torch.zeros_like(x.detach()))
    return x + self.buffer


def carrying(self, x):
    self.total = x.sin() + (self.total.mean(0) if hasattr(self, "total") else 0)
    return self.total


class BrokenByReset(nn.Module):
    was_reset = False

    def reset(self):
        self.was_reset = True

    def forward(self, x):
        return x.detach() / 2 + x / 2 if self.was_reset else x


# The faulty part, the first mode that shows it, and a word of the fix.
FAULTS = {
    "half detached": (Part(lambda _, x: 0.9 * x + 0.1 * x.detach()), "backward in train", "detach"),
    "detached": (Part(lambda _, x: x.detach()), "backward in train", "detach"),
    "in eval only": (Part(lambda m, x: x if m.training else x.data), "backward in eval", "detach"),
    "wrong backward": (applying(lambda c, g: 1.01 * g * slope(c)), "backward in train", "Custom"),
    "NaN": (applying(lambda c, g: g * torch.nan), "backward in train", "Custom"),
    "root": (Part(lambda _, x: torch.where(x > 0, x.sqrt(), 0)), "backward in train", "Clamp"),
    "NaN output": (Part(lambda _, x: x.log()), "backward in train", "domain"),
    "in place": (Part(lambda _, x: x.exp().mul_(2)), "backward in train", "in-place"),
    "second pass": (applying(counting), "repeated", "saved tensors"),
    "kept graph": (Part(carrying), "repeated", "Stateful"),
    "numpy": (
        applying(lambda c, g: g.new_tensor(g.detach().cpu().numpy()) * slope(c)),
        "batched",
        "torch operations",
    ),
    "once": (applying(once_differentiable(lambda c, g: g * slope(c))), "double", "differentiable"),
    "flat backward": (applying(lambda c, g: g * slope(c).detach()), "double", "differentiable"),
    "wrong jvp": (applying(lambda c, g: 2 * g, lambda x: 2 * x), "forward", "jvp"),
    "fixed batch": (Part(lambda _, x: x.view(4, -1)), "shorter", "batch size"),
    "fixed noise": (Part(lambda _, x: x + torch.randn(4, 5).to(x)), "shorter", "batch size"),
    "kept buffer": (Part(remembering), "shorter", "batch size"),
}


def around(part):
    inner = nn.Sequential(nn.Tanh(), part)
    return nn.Sequential(nn.Linear(3, 5), inner, nn.Linear(5, 2))


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_and_placed(name):
    part, mode, advice = FAULTS[name]
    report = bs.check(around(part), torch.randn(4, 3))
    assert not report.ok
    first = report.failures[0]
    assert first.mode.startswith(mode), report
    assert first.module == "model.1.1 (Part)", report
    assert first.cause
    assert advice in first.fix, report
    assert "convert" not in str(report)


@pytest.mark.parametrize("rows", [lambda *_: 4, lambda m, x: vars(m).setdefault("rows", len(x))])
def test_rows_that_are_silently_reshaped(rows):
    model = nn.Sequential(nn.Linear(3, 12), Part(lambda m, x: x.view(rows(m, x), -1)))
    [failure] = [r for r in bs.check(model, torch.randn(4, 3)).failures if r.device == "cpu"]
    assert (failure.module, "[4, 9]" in failure.cause) == ("model.1 (Part)", True), failure


def test_fault_behind_a_gate_that_starts_at_zero():
    model = around(Part(lambda _, x: x * x.detach()))
    nn.init.zeros_(model[2].weight)
    first = bs.check(model, torch.randn(4, 3)).failures[0]
    assert (first.mode, first.module) == ("backward in train mode", "model.1.1 (Part)")


@pytest.mark.slow
@pytest.mark.unsampled
def test_fault_inside_a_field():
    net = nn.Sequential(nn.Linear(5, 5), nn.Tanh())
    part = Part(lambda m, x: bs.ode.solve(lambda t, u: m.net(u.detach()), x, (0, 1)).u_final)
    part.net = net
    assert bs.check(around(part), torch.randn(4, 3)).failures[0].module == "model.1.1 (Part)"


def test_gap_in_pytorch_is_not_blamed_on_a_custom_function():
    failures = bs.check(nn.EmbeddingBag(5, 3), torch.randint(5, (4, 2))).failures
    assert "one of PyTorch's own" in failures[0].fix


def test_fault_after_a_reset():
    failures = bs.check(around(BrokenByReset()), torch.randn(4, 3)).failures
    assert ("backward after a reset", "model.1.1 (BrokenByReset)") in [
        (each.mode, each.module) for each in failures
    ]
    assert not any(each.mode.startswith("backward in") for each in failures)


def test_model_that_runs_only_in_float32():
    def strict(x):
        assert x.dtype == torch.float32
        return x.sin()

    x = torch.randn(4, 3)
    sound = bs.check(around(applying(lambda c, g: g * slope(c), strict)), x)
    assert (sound.ok, "float64" in sound.results[0].cause) == (True, True), sound
    assert not bs.check(around(applying(lambda c, g: g, strict)), x).ok


class Tagger(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn, self.head = rnn, nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class OwnGRU(nn.GRU):
    def permute_hidden(self, hx, permutation):  # so that `convert` leaves it alone
        return hx


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_stock_layer_is_told_to_convert(kind):
    model, x = Tagger(kind(3, 4)), torch.randn(5, 3, 3)
    report = bs.check(model, x)
    assert report.failures
    for each in *report.failures, *report.predicted:
        assert (each.module, "bs.convert" in each.fix) == (f"model.rnn ({kind.__name__})", True)
    expected = ["backward in eval mode", "batched backward", "double backward", "forward mode"]
    on_cuda = [r.mode for r in (*report.failures, *report.predicted) if r.device == "cuda"]
    assert on_cuda[:4] == expected
    assert bool(report.predicted) != bool(_devices.cuda_devices())
    assert type(model.rnn) is kind

    after = bs.check(bs.convert(model), x)
    assert (after.ok, after.predicted) == (True, [])


def test_conversion_is_not_advised_where_it_would_not_help():
    report = bs.check(Tagger(OwnGRU(3, 4)), torch.randn(5, 3, 3))
    fixes = {each.fix for each in (*report.failures, *report.predicted)}
    assert fixes == {"Use bs.nn.GRU in its place, or derive it from that, and check again."}


def test_report_as_text_and_json():
    def fail(ctx, gradient):
        raise RuntimeError("[bold]kept as typed[/bold]")

    report = bs.check(around(applying(fail)), torch.randn(4, 3))
    assert not report
    assert "[bold]kept as typed[/bold]" in str(report)
    data = json.loads(report.to_json())
    assert data["ok"] is False
    assert [bs.Result(**each) for each in data["results"]] == list(report.results)
    assert [bs.Result(**each) for each in data["failures"]] == report.failures
