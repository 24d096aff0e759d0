"""A kernel is never stale, and what it cannot do is refused by name."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from backsweep import compiler
from backsweep.compiler.tracing import _trace
from tests.torchscript import HAS_TORCHSCRIPT, needs_torchscript

pytestmark = pytest.mark.on_default_device


@pytest.fixture
def x(device):
    return torch.randn(3, 3, dtype=torch.float64, device=device, requires_grad=True)


def traced(function, x):
    return compiler.trace(lambda x: [function(x)], function, x)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def hooked(x):
    (y := x.clone()).register_hook(lambda gradient: 2 * gradient)
    return y


def hidden_write(x):
    (y := x.clone()).detach().mul_(2)
    return y


def write_without_grad(x):
    y = x.clone()
    with torch.no_grad():
        return y.mul_(2)


def write_after_use(x):
    scale = torch.ones(3, device=x.device)
    return x + scale + scale.add_(1)


def swallowed(x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


def masked_write(x):
    y = x.clone()
    y[x > 0] = x[x > 0]
    return y


OBSTACLES = {
    "mixes the rows": lambda x: x - x.mean(0),
    "its result mixes the rows": lambda x: x.flip(0),
    "mul, which mixes": lambda x: x * x[:, 0],
    "mixes the rows of": lambda x: x.T,
    "mm, which mixes": lambda x: torch.ones_like(x) @ x,
    "sort, which has no kernel": lambda x: x.sort(1).values,
    "lgamma": torch.lgamma,
    "random numbers": lambda x: F.dropout(x),
    "__bool__": lambda x: x if x.sum() > 0 else -x,
    "item": swallowed,
    "tolist": lambda x: x * x.tolist()[0][0],
    "numpy|__array__": lambda x: x * np.asarray(x.detach().cpu())[0, 0],
    "calls tensor": lambda x: x * torch.tensor([x.detach()[0, 0]], device=x.device),
    "equal": lambda x: x * torch.equal(x, x),
    "Doubled": Doubled.apply,
    "register_hook": hooked,
    "behind autograd's back": hidden_write,
    "behind autograd's back, by mul_": write_without_grad,
    "captured tensor in place": write_after_use,
    "requires_grad_": lambda x: x.detach().requires_grad_() * x,
    "write torch.where": masked_write,
    "native_batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "float16": lambda x: x.half().sin().double(),
    "sparse": lambda x: (torch.eye(3).to(x).to_sparse() @ x.T).T,
    "cummax": lambda x: x * x.cummax(1).indices,
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_obstacle_is_named(cause, compiled, x):
    with pytest.raises(compiler.Unsupported, match=cause):
        compiled(OBSTACLES[cause], x)


def test_graph_does_not_depend_on_batch_weights_or_numbers(device):
    digests = set()
    for batch, number in (1, 0.5), (4, 2), (5, -1.0), (33, float("inf")):
        layer, own = torch.nn.Linear(4, 4, device=device), torch.rand(batch, 1, device=device)

        def function(x, layer=layer, own=own, number=number):
            return torch.where(x > number, layer(x) * own, number / 2).clamp(max=number) * number

        digests.add(traced(function, torch.randn(batch, 4, device=device)).graph.digest)
    assert len(digests) == 1


def scripted(x: torch.Tensor) -> torch.Tensor:
    return x * x


def test_no_change_goes_unseen(x, monkeypatch):
    """Each version of one function follows each other, and itself."""
    weight, other = (torch.randn_like(x, requires_grad=True) for _ in range(2))
    scale, index = x.new_tensor(2.0), torch.tensor([0, 1, 2], device=x.device)
    squared = torch.jit.script(scripted) if HAS_TORCHSCRIPT else scripted

    def without_grad(x):
        with torch.no_grad():
            y = x.sin()
        return y * x

    def built_in_place(x):
        matrix = x.new_zeros(3, 3, 3)
        matrix[:, 0, 1] = scale * weight[0, 0]
        return (matrix @ x.unsqueeze(2)).squeeze(2)

    def built_apart(x):
        matrix = torch.zeros(3, 3, dtype=x.dtype, device=x.device)
        matrix[0, 1] = scale * weight[0, 0]
        return torch.einsum("ij,bj->bi", matrix, x)

    def full(number):
        return torch.full((3,), number, dtype=x.dtype, device=x.device)

    versions = [
        built_in_place,
        built_apart,
        lambda x: x * full(2.0).expand_as(x),
        lambda x: x * full(3.0).expand_as(x),
        lambda x: x * full(scale.item()).expand_as(x),
        lambda x: torch.einsum("bi,i->bi", x, full(scale.item())),
        lambda x: torch.cat(x.tensor_split(index[:1].cpu(), 1)[::-1], 1),
        lambda x: x @ weight,
        lambda x: x @ other,
        lambda x: x @ weight.T,
        lambda x: x @ weight.detach(),
        lambda x: torch.nn.functional.linear(x, weight),
        lambda x: torch.nn.functional.linear(x, other),
        lambda x: x * weight,
        lambda x: x * x,
        lambda x: x * squared(x),
        lambda x: x * 0.0,
        lambda x: x * 2,
        lambda x: x * scale.item(),
        lambda x: x * scale.type_as(x).item(),
        lambda x: x * (scale.type_as(x) + 1),
        lambda x: x * torch.full_like(x, scale),
        lambda x: x * torch.full_like(x, 3),
        lambda x: torch.add(x, x, alpha=scale),
        lambda x: x**2,
        lambda x: x**3,
        lambda x: x[:, index],
        lambda x: x.sin() * x,
        without_grad,
        lambda x: x.sin() if scale > 0 else x.cos(),
        lambda x: weight,
        lambda x: x,
    ]

    def function(x):
        return current(x)

    for first in versions:
        for second in versions:
            for current in first, second:  # noqa: B007
                scale.neg_(), index.copy_(index.roll(1))
                results = traced(function, x)(x)[0], function(x)
                torch.testing.assert_close(*results)
                wrt = x, weight, other
                gradients = (
                    torch.autograd.grad(each.sum() + 0 * x.sum(), wrt, materialize_grads=True)
                    for each in results
                )
                torch.testing.assert_close(*gradients)


def test_effect_that_is_switched_on_is_refused(x):
    count, norm = x.new_zeros(()), torch.nn.BatchNorm1d(3).to(x)
    effects = {
        "random numbers": lambda: torch.rand(3, device=x.device),
        "outlives the call": lambda: count.add_(1),
        "outlives the call, by add_": lambda: norm(x.detach()),
    }
    for cause, effect in effects.items():
        is_on = False

        def function(x, effect=effect):
            if is_on:  # noqa: B023
                effect()
            return x * 2

        traced(function, x)  # so that the change must show in the guard check
        is_on = True
        with pytest.raises(compiler.Unsupported, match=cause):
            traced(function, x)


def test_refusal_leaves_no_lazy_module_half_built(x):
    layer, twin = (torch.nn.LazyLinear(3).to(x) for _ in range(2))
    torch.manual_seed(1)
    with pytest.raises(compiler.Uninitialised):
        traced(layer, x)
    found = layer(x)
    torch.manual_seed(1)
    torch.testing.assert_close(twin(x), found)


def test_constant_that_a_function_keeps_is_real(x):
    class Caching(torch.nn.Module):
        weight = None

        def forward(self, x):
            self.weight = x.new_full((3, 3), 0.5) if self.weight is None else self.weight
            return x @ self.weight

    first, second = Caching(), Caching()
    for module in first, second, second:
        torch.testing.assert_close(traced(module, x)(x)[0], x @ x.new_full((3, 3), 0.5))
    assert second.weight.device == x.device


def test_symmetric_view_is_not_taken_for_a_transpose(x):
    for weight in x.new_tensor(2.0).expand(3, 3), torch.randn_like(x):

        def function(x, weight=weight):
            return torch.tensordot(x, weight, 1)

        torch.testing.assert_close(traced(function, x)(x)[0], function(x))


@needs_torchscript
def test_torchscript_with_its_own_backward_pass_is_refused(x):
    layers = torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 3)
    network = torch.jit.script(torch.nn.Sequential(*layers).to(x))
    for _ in range(3):  # It optimises itself after a few calls.
        network(x)
    with pytest.raises(compiler.Unsupported, match="TorchScript"):
        traced(network, x)


class Scaled(torch.autograd.Function):
    """Its second result has the history of `x`, and none of its values."""

    @staticmethod
    def forward(ctx, x, weight):
        scale = weight.exp()
        return x * scale, scale

    @staticmethod
    def backward(ctx, _, grad):
        return None, 5 * grad


@pytest.mark.parametrize(
    "use",
    [
        lambda x, y, scale: y,
        lambda x, y, scale: y * scale,
        lambda x, y, scale: y.view(-1, 3).sin(),
        lambda x, y, scale: y.mul_(2),
        lambda x, y, scale: x * scale.sin(),
    ],
)
def test_custom_function_of_the_inputs_is_refused_however_it_is_used(use, x):
    weight = x.new_ones(3, requires_grad=True)
    with pytest.raises(compiler.Unsupported, match="custom autograd function Scaled"):
        traced(lambda x: use(x, *Scaled.apply(x, weight)), x)


def test_custom_function_of_weights_alone_keeps_its_backward_pass(x):
    weight = x.new_ones(3, requires_grad=True)
    function = traced(lambda x: x * Scaled.apply(weight, weight)[1], x)
    (gradient,) = torch.autograd.grad(function(x)[0].sum(), weight)
    torch.testing.assert_close(gradient, 5 * x.sum(0))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_mode_is_the_callers_and_needs_no_other_kernel(mode, x):
    def function(x):
        return x.sigmoid() if torch.is_grad_enabled() else x.sign()

    for current in torch.enable_grad, mode, torch.enable_grad, mode:
        with current():
            torch.testing.assert_close(traced(function, x)(x)[0], function(x))
    layer = torch.nn.Linear(3, 3).to(x)
    with mode():
        without = traced(layer, x)
    assert without.graph.digest == traced(layer, x).graph.digest


def test_unchanged_function_is_not_recorded_again(x, monkeypatch):
    layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()).to(x)
    traced(layers, x)
    monkeypatch.setattr(_trace, "Recorder", None)
    layers[0].weight = torch.nn.Parameter(torch.randn_like(x))
    torch.testing.assert_close(traced(layers, x)(x)[0], layers(x))
