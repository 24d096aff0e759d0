"""Forward mode on programs, sparse Jacobians and sparse solves, each against eager torch."""

import numpy as np
import pytest
import torch

from backsweep import compiler
from backsweep.compiler import Function, KernelSpec, Launcher, Pattern
from backsweep.compiler.ir._elimination import plan_elimination
from tests.compiler.ir.test_operations import BINARY, FINITE_ONLY, SHAPING, UNARY, together

pytestmark = pytest.mark.on_default_device


def launch(body, settings, tensors, traced=None, order=0):
    functions = []
    if traced is not None:
        names = [f"capture {n}" for n in range(len(traced.tensors))]
        tensors = tensors | dict(zip(names, traced.tensors, strict=True))
        count = len(traced.arguments)
        functions = [Function(traced.graph, names[:count], names[count:])]
    batch = len(tensors["x"])
    spec = KernelSpec(
        "a test", body, settings, batch, torch.float64, tensors, {}, functions, order=order
    )
    Launcher(spec)(tensors)


def value_and_gradient(builder, _, buffers, functions):
    x = compiler.leaf(buffers["x"].load())
    [y] = functions[0](x)
    buffers["y"].store(y)
    buffers["gradient"].store(compiler.vjp([(y, buffers["cotangent"].load())], [x])[0])


KINKED = {"square", "abs", "relu", "elu", "selu", "leaky_relu", "hardtanh", "relu6", "softsign"}
KINKED |= {"logsigmoid", "silu", "gelu", "softplus", "clamp", "half_detached", "step", "frac"}
AT_TIES = {name: UNARY[name] for name in sorted(KINKED)}
AT_TIES |= {
    name: lambda x, f=BINARY[name]: f(x, x.flip(1))
    for name in ("maximum", "min", "where", "bounded")
}
AT_TIES |= {name: FINITE_ONLY[name] for name in ("extremes", "softmax", "layer_norm", "prod")}
SMOOTH = {
    name: lambda x, f=f: f(x.sigmoid())
    for name, f in UNARY.items()
    if name not in {*KINKED, "acosh"}
}
ACROSS = SHAPING | {
    name: f for name, f in FINITE_ONLY.items() if name not in (*AT_TIES, "others", "gradient")
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["at ties", "smooth", "across features"])
def test_tangents_of_a_value_and_of_its_gradient(name):
    function = together(group := {"at ties": AT_TIES, "smooth": SMOOTH}.get(name, ACROSS))
    x, cotangent, tangent = torch.randn(3, 9, len(group), 6, dtype=torch.float64)
    x = x.round() if group is AT_TIES else x

    def both(x):
        y = function(x)
        return y, *torch.autograd.grad(y, x, cotangent, create_graph=True)

    found = torch.zeros(2, *x.shape, dtype=x.dtype)
    tensors = {"x": x, "cotangent": cotangent, "y": x, "gradient": x}
    tensors |= {("x", 1): tangent, ("y", 1): found[0], ("gradient", 1): found[1]}
    traced = compiler.trace(lambda x: [function(x)], function, x)
    launch(
        value_and_gradient, None, {key: each.flatten(1) for key, each in tensors.items()}, traced, 1
    )
    expected = torch.autograd.functional.jvp(both, x, tangent)[1]
    for place, operation in enumerate(group):
        pair = found[:, :, place], torch.stack(expected)[:, :, place]
        torch.testing.assert_close(*pair, msg=lambda text, name=operation: f"{name}: {text}")


def jacobian_entries(builder, pattern, buffers, functions):
    jacobian = compiler.jacobian_of(functions[0], pattern)
    buffers["y"].store(jacobian(buffers["t"].load(), buffers["x"].load())[0])


def test_sparse_jacobian():
    stencil = torch.randn(7, 7, dtype=torch.float64).triu(5)

    def function(t, x):
        return torch.cat([x[:, 1:] * x[:, :-1].sin(), x.sum(1, True) * t[:, None]], 1) + x @ stencil

    t, x = torch.randn(3, dtype=torch.float64), torch.randn(3, 7, dtype=torch.float64)
    traced = compiler.trace(lambda *given: [function(*given)], function, t, x)
    pattern = compiler.jacobian_pattern(traced.graph, (t, x), *traced[1:3], traced.weights, None)
    by_t, by_x = (each.sum(2) for each in torch.func.jacrev(function, (0, 1))(t, x))
    assert pattern == Pattern.of(by_x[0].numpy(force=True) != 0)
    found = x.new_zeros(3, 7 + len(pattern.rows))
    launch(jacobian_entries, pattern, {"t": t, "x": x, "y": found}, traced)
    torch.testing.assert_close(found, torch.cat([by_t, by_x[:, pattern.rows, pattern.columns]], 1))


def solves(builder, pattern, buffers, functions):
    factors = compiler.SparseFactors(pattern, buffers["entries"].load())
    b = buffers["x"].load()
    buffers["y"].store(torch.cat([factors.solve(b), factors.solve(b, transposed=True)], 1))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("seed", range(8))
def test_sparse_solves_and_their_tangents(seed):
    """Each matrix has zeros on its diagonal, so that rows must be swapped."""
    random, size = np.random.default_rng(seed), 1 + 3 * seed
    strong = np.eye(size, dtype=bool)[random.permutation(size)]
    mask = strong | (random.random((size, size)) < 2 / size)
    pattern, places = Pattern.of(mask), torch.as_tensor
    matrices, changes = torch.randn(2, 11, size, size, dtype=torch.float64) * places(mask)
    matrices, b = matrices + 9 * places(strong), torch.randn(11, size, dtype=torch.float64)

    def both(matrices):
        return torch.cat([torch.linalg.solve(each, b) for each in (matrices, matrices.mT)], 1)

    found = b.new_zeros(2, 11, 2 * size)
    entries, tangents = (each[:, pattern.rows, pattern.columns] for each in (matrices, changes))
    tensors = {"x": b, "entries": entries, "y": found[0]}
    launch(solves, pattern, tensors)
    launch(solves, pattern, tensors | {("entries", 1): tangents, ("y", 1): found[1]}, order=1)
    torch.testing.assert_close(tuple(found), torch.func.jvp(both, (matrices,), (changes,)))


@pytest.mark.parametrize("shape", ["band", "species apart", "ring", "full column"])
def test_work_of_a_factorisation_grows_with_the_size(shape):
    def work(size):
        distance = np.abs(np.subtract.outer(*[np.arange(size)] * 2))
        masks = {"band": distance <= 2, "species apart": (distance <= 1) | (distance == size // 2)}
        masks |= {
            "ring": np.isin(distance, (1, size - 1)),
            "full column": (distance <= 1) | (np.arange(size) == 0),
        }
        return len(plan_elimination(Pattern.of(masks[shape])).steps)

    assert work(400) < 2.2 * work(200) < 200 * 100
