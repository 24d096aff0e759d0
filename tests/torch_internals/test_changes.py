"""Whatever becomes of a private PyTorch API, a call is right or raises one clear error."""

import contextlib
import math
import re
import subprocess
import sys
import textwrap
import types
import warnings
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad, grad
from torch.autograd.function import BackwardCFunction, FunctionMeta
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from backsweep import _torch as private
from backsweep._torch import UnsupportedTorchError, _checks
from backsweep.compiler.ir._operators import traits_of
from backsweep.compiler.tracing import _trace

pytestmark = pytest.mark.cpu_only
MODULES = [each for name, each in sys.modules.items() if name.startswith(private.__name__ + "._")]
SOURCE = "".join(path.read_text() for path in Path(private.__file__).parent.glob("_*.py"))
APIS = sorted({*re.findall(r'"(torch\.[\w.:]+)"', SOURCE), *_checks._PROBES})


def forget():
    for cache in _checks.fault, _checks.check_shortcut, _trace._cache_entry, traits_of:
        cache.cache_clear()


@pytest.fixture(autouse=True)
def first_use():
    forget()
    yield
    forget()


class Without:
    """A module of torch, less one API. Torch's own code needs the real one."""

    def __init__(self, module, path, api):
        self._parts = module, path, api

    def __getattr__(self, name):
        module, path, api = self._parts
        if f"{path}.{name}" == api:
            raise AttributeError(api)
        value = getattr(module, name)
        return Without(value, f"{path}.{name}", api) if type(value) is types.ModuleType else value


@contextlib.contextmanager
def removed(api):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(_checks._PROBES, api, lambda: False)
        for module in MODULES:
            for name, value in list(vars(module).items()):
                if value is torch or value is forward_ad:
                    patch.setattr(module, name, Without(value, value.__name__, api))
        forget()
        yield
    forget()


def layers():
    """Return one of our layers, a loop with its weights, and an input."""
    cell, x = torch.nn.GRUCell(2, 3).double(), torch.randn(4, 2, 2).double()
    layer = bs.nn.GRU(2, 3).double()
    layer.load_state_dict({f"{name}_l0": value for name, value in cell.state_dict().items()})

    def loop(x, h=None):
        return torch.stack([h := cell(step, h) for step in x])

    return layer, loop, cell, x


def training():
    layer, loop, cell, x = layers()
    loss = checkpoint(lambda x: layer(x)[0].sum(), x, use_reentrant=False)
    assert_close(grad(loss, layer.parameters()), grad(loop(x).sum(), cell.parameters()))


def forward_mode():
    layer, loop, _, x = layers()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        assert_close(*(forward_ad.unpack_dual(y).tangent for y in (layer(dual)[0], loop(dual))))


def jacobians():
    layer, loop, _, x = layers()
    expected = torch.autograd.functional.jacobian(lambda x: loop(x)[-1], x)
    assert_close(torch.func.jacrev(lambda x: layer(x)[1][0])(x), expected)
    batched = torch.autograd.functional.jacobian(lambda x: layer(x)[1][0], x, vectorize=True)
    assert_close(batched, expected)


@torch.no_grad()
def stepping():
    layer, loop, _, x = layers()
    stream, calls = bs.nn.Stateful(layer), []
    first = [stream.step(step) for step in x[:2]]
    layer.register_forward_hook(lambda *_: calls.append(None))
    assert_close(torch.stack([*first, *map(stream.step, x[2:])]), loop(x))
    assert len(calls) == 2


def per_sample():
    layer, loop, cell, x = layers()
    with bs.record(layer) as tape:
        losses = layer(x)[0].sum((0, 2))
    expected = [grad(loop(x)[:, row].sum(), cell.weight_hh)[0] for row in range(2)]
    assert_close(tape.gradients(losses)["weight_hh_l0"], torch.stack(expected))


def decay(rate, f=torch.mul, **options):
    u0 = torch.ones(1, 1, dtype=torch.float64)
    return bs.ode.solve(lambda t, u: f(u, -rate), u0, (0, 0.25), rtol=1e-6, **options)


RATE, SLOPE = torch.tensor(1.0, dtype=torch.float64, requires_grad=True), -math.exp(-0.25) / 4


def solve(**options):
    assert grad(decay(RATE, **options).u_final, RATE)[0].item() == pytest.approx(SLOPE, 1e-4)


def compiled_solve():
    solve(compile=True)


def transformed_solve():
    slope = torch.func.grad(lambda rate: decay(rate).u_final.sum())(RATE.detach())
    assert slope.item() == pytest.approx(SLOPE, 1e-4)


def odeint():
    u0, times = torch.ones(1).double(), torch.tensor([0, 0.25]).double()
    end = bs.ode.odeint(lambda t, u: -RATE * u, u0, times, rtol=1e-6)[-1]
    assert grad(end, RATE)[0].item() == pytest.approx(SLOPE, 1e-4)


CALLS = [training, forward_mode, jacobians, stepping, per_sample]
CALLS += [solve, compiled_solve, transformed_solve, odeint]
# Losing one of these costs time, and nothing else.
SHORTCUTS = {
    "Module._*_hooks",
    "Node._raw_saved_*",
    "torch._C._FunctionBase.apply",
    "torch._C._are_functorch_transforms_active",
    "torch._C._autograd._get_current_graph_task_keep_graph",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._disabled_torch_function_impl",
    "torch._C._functions",
    "torch._C._functorch.is_functorch_wrapped_tensor",
    "torch._C._is_any_autocast_enabled",
    "torch._C._is_tracing",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._will_engine_execute_node",
    "torch._functorch.utils.unwrap_dead_wrappers",
    "torch._make_dual",
    "torch._unpack_dual",
    "torch.Tensor._make_wrapper_subclass",
}


@pytest.mark.parametrize("call", CALLS)
def test_right_or_raises_without_each_api(call, monkeypatch):
    call()  # Kernels are built once, whatever the order of the tests.
    forget()
    used, fault = set(), _checks.fault
    with monkeypatch.context() as patch:
        patch.setattr(_checks, "fault", lambda api: used.add(api) or fault(api))
        call()
    assert used
    for api in sorted(used):
        with removed(api), warnings.catch_warnings(record=True, action="always") as caught:
            try:
                call()
                message = "".join(
                    str(x.message) for x in caught if x.category is bs.SlowPathWarning
                )
            except UnsupportedTorchError as error:
                message = None if api in SHORTCUTS else str(error)
        assert message, api
        assert all(part in message for part in (api, torch.__version__, "Upgrade backsweep"))


def in_backward_pass(function):
    y = torch.ones((), requires_grad=True).clone()
    y.register_hook(lambda _: function())
    y.backward()


PLACES = {
    "no_grad": lambda f: torch.no_grad()(f)(),
    "inference": lambda f: torch.inference_mode()(f)(),
    "autocast": lambda f: torch.autocast("cpu")(f)(),
    "transforms": lambda f: torch.vmap(torch.func.jacfwd(lambda x: f() or x))(torch.ones(1)),
    "fake tensors": lambda f: make_fx(f, tracing_mode="fake")(),
    "checkpoint": lambda f: checkpoint(f, use_reentrant=False),
    "backward": in_backward_pass,
}


@pytest.mark.parametrize("place", PLACES)
def test_every_check_passes_anywhere_and_draws_nothing(place):
    faults, state = [], torch.get_rng_state()
    PLACES[place](lambda: faults.extend(map(_checks.fault, APIS)))
    assert faults == [""] * len(APIS)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("api", "imitation"),
    [
        ("torch._C._is_fwd_grad_enabled", lambda: True),
        ("torch._C._current_graph_task_id", lambda: None),
        ("torch._C._will_engine_execute_node", lambda node: False),
        ("torch._C._autograd._get_current_graph_task_keep_graph", lambda: False),
        ("torch._C._autograd._top_saved_tensors_default_hooks", lambda _: None),
        ("torch.utils.checkpoint._checkpoint_hook", lambda *_: contextlib.nullcontext()),
    ],
)
def test_a_change_that_raises_nothing_is_found(api, imitation, monkeypatch):
    monkeypatch.setattr(api, imitation)
    with pytest.raises(UnsupportedTorchError, match=api):
        _checks.require(api)


def test_first_use_in_a_compiled_function():
    def function(x):
        _checks.require("Tensor._version")
        return x + _checks.has("torch._make_dual") + 2 * _checks.has("torch._gone")

    compiled, x = torch.compile(function, backend="eager", fullgraph=True), torch.zeros(())
    with pytest.warns(bs.SlowPathWarning, match="torch._gone"):
        assert compiled(x) == 1
    with torch.compiler.set_stance("fail_on_recompile"):
        assert function(x) == compiled(x) == 1
    with pytest.raises(UnsupportedTorchError, match=r"torch\._gone"):
        torch.compile(lambda x: _checks.require("torch._gone") or x + 1, backend="eager")(x)


def test_compiled_solve_with_forward_cls_renamed(monkeypatch):
    def rename(node_class):
        monkeypatch.setattr(node_class, "_function", node_class._forward_cls, raising=False)
        monkeypatch.delattr(node_class, "_forward_cls")

    class Doubled(torch.autograd.Function):
        """A product whose backward pass is not its derivative."""

        @staticmethod
        def forward(ctx, u, factor):
            ctx.save_for_backward(u, factor)
            return u * factor

        @staticmethod
        def backward(ctx, cotangent):
            u, factor = ctx.saved_tensors
            return cotangent * factor, 2 * (cotangent * u).sum()

    def backward(node, *cotangents):
        return node._function.backward(node, *cotangents)

    for node_class in BackwardCFunction.__subclasses__():
        if "_forward_cls" in vars(node_class):
            rename(node_class)
    create = FunctionMeta.__init__
    monkeypatch.setattr(
        FunctionMeta, "__init__", lambda c, *a: create(c, *a) or rename(c._backward_cls)
    )
    monkeypatch.setattr(BackwardCFunction, "apply", backward)

    with pytest.warns(bs.SlowPathWarning, match="_forward_cls"):
        solution = decay(RATE, Doubled.apply, compile=True)
    assert grad(solution.u_final, RATE)[0].item() == pytest.approx(2 * SLOPE, 1e-4)
    assert decay(RATE, compile=True).stats.compiled
    compiled_solve()


@pytest.mark.slow
def test_import_needs_no_private_api():
    script = f"""
        import pkgutil, torch
        undo = []
        for api in {[api for api in APIS if api.startswith("torch.") and ":" not in api]}:
            path, _, name = api.rpartition(".")
            undo.append((pkgutil.resolve_name(path), name, pkgutil.resolve_name(api)))
        undo = [each for each in undo if type(each[0]) is type(pkgutil)]
        for owner, name, _ in undo:
            delattr(owner, name)
        import backsweep as bs

        for owner, name, value in undo:
            setattr(owner, name, value)
        assert bs.nn.GRUCell(1, 2)(torch.ones(1)).shape == (2,)
        try:
            bs.ode.solve(lambda t, u: -u, torch.ones(1, 1), (0, 1))
        except Exception as error:
            print(error)
    """
    run = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True)
    assert b"TorchDispatchMode is missing" in run.stdout, run.stderr.decode()


def test_no_two_modules_define_one_name():
    for module in MODULES:
        for name, value in vars(module).items():
            assert name.startswith("_") or getattr(private, name, value) is value, name
