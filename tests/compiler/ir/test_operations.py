"""Kernels against eager torch: each operation, and random functions made of them."""

import math
import random

import pytest
import torch
from torch.nn import functional as F

pytestmark = pytest.mark.on_default_device

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 30.0, -30.0]

IN_TORCH = """neg abs square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan
    asin acos atan sinh cosh tanh asinh acosh atanh erf erfc sigmoid relu sign floor ceil round
    trunc frac nan_to_num"""
IN_FUNCTIONAL = "softplus silu gelu elu selu leaky_relu hardtanh relu6 softsign logsigmoid"
UNARY = {name: getattr(torch, name) for name in IN_TORCH.split()}
UNARY |= {name: getattr(F, name) for name in IN_FUNCTIONAL.split()}
UNARY |= {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "sharp_softplus": lambda x: F.softplus(x, 3, 5),
    "numbers": lambda x: 2 - x / 3 * 0.5 + 1 / x,
    "powers": lambda x: x**3 + x**-2 + x**0 + 2**x,
    "root": lambda x: x**0.5,
    "real_power": lambda x: x**1.7,
    "clamp": lambda x: x.clamp(-0.5, 1) + x.clamp(min=0) + x.clamp_max(0.3),
    "step": lambda x: (x > 0) * x + (x <= 0.5).to(x.dtype) - 2.5 * ((x != 1) & ~(x < -1)),
    "masked": lambda x: x.masked_fill(x.isnan() | (x == 0), 3.0),
    "modulo": lambda x: x % 0.7 + torch.fmod(x, -0.3),
    "half_detached": lambda x: x * x.detach(),
}
BINARY = {
    "add": lambda x, y: torch.add(x, y, alpha=2),
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "pow": torch.pow,
    "atan2": torch.atan2,
    "maximum": torch.maximum,
    "min": torch.min,
    "where": lambda x, y: torch.where(x >= y, x, y.square()),
    "bounded": lambda x, y: x.clamp(y, y + 1),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
}
# From [B, 6] to [B, 6].
SHAPING = {
    "index": lambda x: x[:, [5, 0, 0, 2, 4, 1]],
    "slices": lambda x: torch.cat([x[:, 1::2], x[:, :3].flip(1)], 1),
    "stack": lambda x: torch.stack(x.unbind(1)[::-1]).T,
    "split": lambda x: torch.cat(
        [part * (n + 1) for n, part in enumerate(x.split([1, 3, 2], 1))], 1
    ),
    "reshape": lambda x: x.reshape(-1, 2, 3).transpose(1, 2).flatten(1),
    "merged": lambda x: x.reshape(-1, 3).roll(1, 1).reshape(-1, 6),
    "pad": lambda x: F.pad(x[:, 1:5], (1, 1)),
    "sum": lambda x: x + x.sum(1, keepdim=True),
    "mean": lambda x: x.view(-1, 2, 3).mean(2).repeat(1, 3),
    "outer": lambda x: (x[:, :2, None] * x[:, None, 3:]).flatten(1),
    "cumsum": lambda x: x.cumsum(1),
}


def _write_in_place(x):
    y = torch.zeros_like(x)
    y[:, 0], y[:, 2:4] = x[:, 1], 1.5
    y[:, 3:] += x[:, :3]
    return y.mul_(2).tanh_()


def _ramp(x):
    return torch.linspace(1, 2, 6, dtype=x.dtype, device=x.device)


FINITE_ONLY = {
    "in_place": _write_in_place,
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1) + x.logsumexp(1, keepdim=True),
    "norms": lambda x: x / x.norm(dim=1, keepdim=True) + F.normalize(x, p=1),
    "other_norms": lambda x: x * sum(x.norm(p, 1, keepdim=True) for p in (0, 3, -math.inf)),
    "moments": lambda x: x * x.var(1, keepdim=True) + x.std(1, keepdim=True, correction=0),
    "extremes": lambda x: x * x.amax(1, keepdim=True) + x.min(1, keepdim=True).values,
    "cumprod": lambda x: x.cumprod(1),
    "argmax": lambda x: x * x.argmax(1, keepdim=True) + x.argmin(1, keepdim=True),
    "glu": lambda x: F.glu(x).repeat(1, 2),
    "cross": lambda x: torch.linalg.cross(x[:, :3], x[:, 3:]).repeat(1, 2),
    "group_norm": lambda x: F.group_norm(x, 2, _ramp(x), -_ramp(x)),
    "batch_norm": lambda x: F.batch_norm(x, -_ramp(x), _ramp(x), _ramp(x), _ramp(x) / 2),
    "prod": lambda x: x + x.prod(1, keepdim=True),
    "layer_norm": lambda x: F.layer_norm(x.view(-1, 2, 3), (3,)).flatten(1),
    "any": lambda x: x * (x > 1).any(1, keepdim=True),
    "matrices": lambda x: (x.view(-1, 2, 3) @ x.view(-1, 3, 2)).flatten(1).repeat(1, 2)[:, :6],
    "casts": lambda x: x.float().double().to(x.dtype) + x.long(),
    "others": lambda x: (
        F.mish(x) + F.hardswish(x) + torch.lerp(x, x.sin(), 0.3) + x.div(0.7, rounding_mode="floor")
    ),
    "gradient": lambda x: torch.autograd.grad(
        x[:, 1:].sin().sum(1).tanh().sum(), x, create_graph=True
    )[0],
}


def together(functions):
    """One kernel for many operations, each with an input and so a gradient of its own."""
    return lambda *inputs: torch.stack(
        [f(*(each[:, place] for each in inputs)) for place, f in enumerate(functions.values())], 1
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pointwise_operations_everywhere(dtype, agree, device):
    points = torch.cat([torch.tensor(SPECIAL), 2 * torch.randn(12)]).to(device, dtype)
    agree(together(UNARY), [points[:, None].repeat(1, len(UNARY)).requires_grad_()])
    pairs = torch.cartesian_prod(points, points).T
    agree(together(BINARY), [x[:, None].repeat(1, len(BINARY)).requires_grad_() for x in pairs])


def test_floor_division_and_clamp_at_zeros_and_infinities(agree, device):
    """A reciprocal shows the sign of a zero."""
    points = torch.tensor([*SPECIAL, 0.7], dtype=torch.float64, device=device)
    x, y = torch.cartesian_prod(points, points).T[..., None]
    agree(lambda x, y: torch.cat([x // y, x % y, 1 / x.clamp(min=0)], 1), [x, y])


@pytest.mark.parametrize("batch", [1, 6, 19])
def test_operations_across_features(batch, agree, device):
    functions = SHAPING | FINITE_ONLY
    x = torch.randn(batch, len(functions), 6, dtype=torch.float64, device=device)
    agree(together(functions), [x.requires_grad_()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 70), (70, 13), (33, 33)])
def test_linear_layers_of_awkward_sizes(inputs, outputs, dtype, agree, device, threads):
    threads(2)
    layer = torch.nn.Linear(inputs, outputs, device=device, dtype=dtype)
    x = torch.randn(37, 2, inputs, device=device, dtype=dtype, requires_grad=True)
    tolerances = {"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {}
    agree(lambda x: layer(x).tanh(), [x], layer.parameters(), **tolerances)


@pytest.mark.parametrize("batch", [1, 3, 20])
def test_captured_tensors(batch, agree, device):
    """At batch 3, only the way in which a tensor is used can tell whose it is."""

    def new(*shape):
        return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)

    captured = scale, shared, own, table, matrix, matrices = (
        new(), new(3), new(batch), new(4, batch), new(3, 3), new(batch, 3, 3)
    )  # fmt: skip

    def function(x):
        filled = scale * torch.ones(batch, 3, dtype=x.dtype, device=device)
        filled[:, 1] = x[:, 0] * table[2]
        mixed = torch.stack([own, x[:, 2], scale.exp().expand(batch)], 1) - 1
        products = x @ matrix + (matrix @ x.T).T + torch.einsum("bij,bj->bi", matrices, x)
        return filled * shared + mixed * own[:, None] + products + (x @ shared)[:, None]

    agree(function, [new(batch, 3)], captured)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("seed", range(12))
def test_random_functions(seed, agree, device):
    """Each is a stack of eight random expressions. A third of the rows hold special values."""
    choose = random.Random(seed).choice
    weight, bias, own = captured = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in ((6, 6), (6,), (21, 1))
    ]
    layers = [lambda x: F.linear(x, weight, bias), lambda x: x * own, lambda x: x - bias]
    # Torch's own slope of these two at NaN varies with the memory layout and the release.
    guarded = {f: lambda x, f=f: f(x.masked_fill(x.isnan(), 0)) for f in (F.elu, F.selu)}
    pointwise = [guarded.get(f, f) for f in UNARY.values()]
    unary = [pointwise, pointwise, list(SHAPING.values()), layers]

    def expression(depth):
        if not depth:
            return lambda x: x
        left = expression(depth - 1)
        if choose([True, False, False]):
            combine, right = choose(list(BINARY.values())), expression(choose(range(depth)))
            return lambda x: combine(left(x), right(x))
        apply = choose(choose(unary))
        return lambda x: apply(left(x))

    x = torch.randn(21, 8, 6, dtype=torch.float64, device=device)
    function = together({place: expression(4) for place in range(8)})
    agree(function, [x.clone().requires_grad_()], captured)
    for row in range(0, 21, 3):
        x[row, :, choose(range(6))] = choose(SPECIAL)
    agree(function, [x.requires_grad_()], captured)
