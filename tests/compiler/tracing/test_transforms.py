"""Under `torch.func` and forward mode a trace is right, guarded, and never stale."""

import contextlib

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn import functional as F

from backsweep import compiler
from backsweep.compiler.tracing import _trace
from backsweep.ode._problem._inspection._switched_field import SwitchedField
from backsweep.ode._problem._inspection._trace import trace
from tests.oracle import assert_matches

pytestmark = pytest.mark.on_default_device


@pytest.fixture
def point(device):
    return [torch.randn(3, 3, dtype=torch.float64, device=device) for _ in "xwk"]


@pytest.fixture
def recordings(monkeypatch):
    calls, record = [], _trace.record
    monkeypatch.setattr(_trace, "record", lambda *call: calls.append(1) or record(*call))
    _trace._cache_entry.cache_clear()
    return calls


def through_graph(function, is_cell=False):
    def run(x, w, k):
        def call(x):
            return [function(x, w, k)]

        request = compiler.TraceRequest(call, call, [x], is_cell=is_cell)
        return compiler.trace_pure([request])[0](x)[0]

    return run


def dual(f, x):
    with forward_ad.dual_level():
        return list(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))))


def total(f):
    return lambda x: f(x).sin().sum()


def jvp(f, x):
    return list(func.jvp(f, (x,), (x.cos(),)))


def vmap(f, x):
    return func.vmap(f)(torch.stack([x, x.cos()]))


TRANSFORMS = {
    "grad": lambda f, x: func.grad(total(f))(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x.cos())[0],
    "jvp": jvp,
    "jvp_without_grad": torch.no_grad()(jvp),
    "dual": dual,
    "dual_without_grad": torch.no_grad()(dual),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(total(f))(x),
    "vmap": vmap,
    "vmap_without_grad": torch.no_grad()(vmap),
    "vmap_of_grad": lambda f, x: vmap(func.grad(total(f)), x),
    "grad_of_vmap": lambda f, x: func.grad(total(lambda x: vmap(f, x)))(x),
}


def agree(name, function, point, places=(0, 1, 2), is_cell=False):
    """Transform `function` of the arguments at `places`, with the others held."""

    def of(f):
        return lambda z: f(*(z * x if i in places else x for i, x in enumerate(point)))

    found, expected = (
        TRANSFORMS[name](of(f), point[0]) for f in (through_graph(function, is_cell), function)
    )
    assert_matches(found, expected)


def field(x, w, k):
    gate = (x * k[0].exp()).sin() + torch.ones_like(x)
    return F.linear(x, w, k[1]).tanh() * gate * 0.5 + k.new_ones(3)


@pytest.mark.parametrize("is_cell", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_second_trace_is_guarded(name, is_cell, point, recordings):
    for _ in range(3):
        agree(name, field, [torch.randn_like(each) for each in point], is_cell=is_cell)
    assert len(recordings) == 1


VERSIONS = [
    field,
    lambda x, w, k: x * 2 + k,
    lambda x, w, k: x * 3 + k,
    lambda x, w, k: (x > 0) * k + w,
    lambda x, w, k: x * k.detach() + w,
    lambda x, w, k: x * (k[0].expand_as(x) * w),
    lambda x, w, k: x * (k.type_as(x) * w),
    lambda x, w, k: x * (k.float().to(x) * w).float(),
    lambda x, w, k: x * (torch.broadcast_tensors(x, k[0])[1] + w),
    lambda x, w, k: x @ w.T + k,
    lambda x, w, k: k,
]


@pytest.mark.parametrize("name", ["grad", "jvp", "dual_without_grad", "vmap"])
def test_no_change_goes_unseen(name, point):
    """The function changes, and so does which of its tensors are transformed."""
    for function in VERSIONS:
        for places in (0,), (0,), (0, 2), (0, 2), (1, 2), (0, 1, 2), (0,):
            agree(name, lambda x, w, k, f=function: f(x, w, k) + x, point, places)


@pytest.mark.parametrize("name", [each for each in TRANSFORMS if each != "vmap_without_grad"])
def test_derivatives_flow_as_in_plain_autograd(name, point):
    """Under a transform, `requires_grad` does not tell that `k` is differentiated."""
    x, digests = point[0], []

    def run(k):
        traced = compiler.trace(lambda x: [(x.detach() * k).sin() + x], run, x)
        digests.append(traced.graph.digest)
        return traced(x)[0]

    run(x), run(x.clone().requires_grad_())
    TRANSFORMS[name](lambda k: run(x) + run(k), x)
    assert digests[2:] == digests[:2] != digests[1::-1]


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap"])
def test_captured_result_is_the_real_tensor(name, point):
    for _ in "recorded", "guarded":
        agree(name, lambda x, w, k: k, point)


def stopped(x, w, k):
    with torch.no_grad():
        y = x.sin()
    return y * x


def by_mode(x, w, k):
    return x.sin() if torch.is_grad_enabled() else x.cos()


def filled(x, w, k):
    scale = torch.ones(3, dtype=x.dtype)
    return x * scale + scale.copy_(k[0])


@pytest.mark.parametrize(
    ("name", "function", "cause"),
    [
        ("grad", stopped, None),
        ("jvp", stopped, "does not stop forward mode"),
        ("jvp_without_grad", stopped, "does not stop forward mode"),
        ("jvp", by_mode, None),
        ("vmap_without_grad", by_mode, None),
        ("jvp_without_grad", by_mode, "is_grad_enabled"),
        ("dual", filled, "in place"),
        ("vmap", lambda x, w, k: x * k.type_as(x)[0, 0].item(), "item"),
    ],
)
def test_right_or_refused(name, function, cause, point):
    with pytest.raises(compiler.Unsupported, match=cause) if cause else contextlib.nullcontext():
        agree(name, function, point)


@pytest.mark.parametrize("name", ["grad", "jvp", "jvp_without_grad", "dual", "hessian", "vmap"])
def test_field_with_its_switches_held(name, point, recordings):
    x, w, _ = point
    t = x[:, 0]

    def field_of(k):
        return lambda t, u: torch.where(u > k[0], u @ k, t[:, None].floor() * k[1])

    first, modes = trace(field_of(w), t, x)[0], x.new_ones(3, 5)

    def run(k, compiles):
        held, results = SwitchedField(field_of(k), first, 1), []
        for method, more in (held.field, ()), (held.margins, ()), (held.refresh, (modes,)):
            inputs = t, x * k, modes, *more
            if compiles:
                site = field_of, method.__name__
                traced = compiler.trace(lambda *xs, f=method: [f(*xs)], site, *inputs)
                results += traced(*inputs)
            else:
                results.append(method(*inputs))
        return torch.cat([*results[:2], results[2].detach()], 1)

    for _ in "recorded", "guarded":
        assert_matches(*(TRANSFORMS[name](lambda k, c=c: run(k, c), w) for c in (True, False)))
    assert len(recordings) == 3
