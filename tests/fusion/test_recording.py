"""A kernel is never stale, and what it cannot do is refused by name."""

import numpy as np
import pytest
import torch

from backsweep import fusion
from backsweep.fusion import _function


@pytest.fixture
def x(device):
    return torch.randn(3, 3, dtype=torch.float64, device=device, requires_grad=True)


def traced(function, x):
    return fusion.trace(lambda x: [function(x)], function, x)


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
    (y := x.clone())[x > 0] = 0
    return y


OBSTACLES = {
    "mixes the rows": lambda x: x - x.mean(0),
    "its result mixes the rows": lambda x: x.flip(0),
    "mul, which mixes": lambda x: x * x[:, 0],
    "mixes the rows of": lambda x: x.T,
    "mm, which mixes": lambda x: torch.ones_like(x) @ x,
    "sort, which has no kernel": lambda x: x.sort(1).values,
    "lgamma": torch.lgamma,
    "random numbers": lambda x: torch.nn.functional.dropout(x),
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
    "float16": lambda x: x.half().sin().double(),
    "sparse": lambda x: (torch.eye(3).to(x).to_sparse() @ x.T).T,
    "indices": lambda x: x * x.max(1, keepdim=True).indices,
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_obstacle_is_named(cause, compiled, x):
    if cause == "lgamma" and x.is_cuda:
        pytest.skip("CUDA graphs replay any pointwise operation.")
    with pytest.raises(fusion.Unsupported, match=cause):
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


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_no_change_goes_unseen(x, monkeypatch):
    """Each version of one function follows each other, and itself."""
    weight, other = (torch.randn_like(x, requires_grad=True) for _ in range(2))
    scale, index = x.new_tensor(2.0), torch.tensor([0, 1, 2], device=x.device)
    squared = torch.jit.script(scripted)

    def without_grad(x):
        with torch.no_grad():
            y = x.sin()
        return y * x

    versions = [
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


def test_unchanged_function_is_not_recorded_again(x, monkeypatch):
    layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()).to(x)
    traced(layers, x)
    monkeypatch.setattr(_function, "Recorder", None)
    layers[0].weight = torch.nn.Parameter(torch.randn_like(x))
    torch.testing.assert_close(traced(layers, x)(x)[0], layers(x))
