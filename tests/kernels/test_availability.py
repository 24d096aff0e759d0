"""Without native kernels, "auto" gives the same numbers and warns, and "cpu" raises."""

import ctypes
import sys

import numba
import pytest
import torch
from numba.core.ccallback import CFunc

import backsweep as bs
from backsweep.cli import _info
from backsweep.compiler.backends import _cache
from backsweep.compiler.backends.cpu import _jit
from backsweep.compiler.backends.cpu.wide import _launch as wide
from backsweep.kernels import _availability, cpu
from backsweep.nn._state import _single_step
from tests.models.parts import as_matrix, jacobian_by_loop, per_row
from tests.oracle import assert_matches, loop, make_layer, sequence

pytestmark = pytest.mark.cpu_only


def fail(*arguments):
    raise RuntimeError("no registers left")


def break_compilers(patch):
    patch.setattr(CFunc, "compile", fail)
    patch.setattr(_jit, "_compile", fail)


FAULTS = {
    "import of numba": lambda patch: patch.setitem(sys.modules, "numba", None),
    "import of llvmlite": lambda patch: patch.setitem(sys.modules, "llvmlite", None),
    "NUMBA_DISABLE_JIT": lambda patch: patch.setattr(numba.config, "DISABLE_JIT", 1),
    "torch_parallel_for": lambda patch: patch.setattr(ctypes, "CDLL", lambda path: object()),
    "no registers left": break_compilers,
}


@pytest.fixture(params=FAULTS)
def cause(request, tmp_path):
    """Start as a new process would, with a fault. Return what its messages must contain."""
    caches = _availability._load, _single_step._kernel, wide._kernel_or_reason
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bs.kernels, "cpu", cpu)  # A new import replaces it.
        for name in [name for name in sys.modules if name.startswith(cpu.__name__)]:
            patch.delitem(sys.modules, name)
        patch.setattr(_cache, "_kernels", {})
        patch.setenv("BACKSWEEP_CACHE_DIR", str(tmp_path))
        FAULTS[request.param](patch)
        for cache in caches:
            cache.cache_clear()
        yield request.param
    for cache in caches:
        cache.cache_clear()


def layer_in_three_sweeps(device):
    layer, x = make_layer("lstm", 2, 3), sequence(device, 4, 2)

    def second_derivative(y):
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y, slope, torch.autograd.grad(slope.square().sum(), layer.weight_hh_l0)

    assert_matches(second_derivative(layer(x)[0]), second_derivative(loop(layer, x)[0]))


@torch.no_grad()
def steps(device):
    layer, x = make_layer("gru", 2, 3), sequence(device, 3, 2)
    stateful = bs.nn.Stateful(layer)
    assert_matches(torch.stack([stateful.step(each) for each in x]), loop(layer, x)[0])


def tape(device):
    layer, x = make_layer("gru", 2, 3), sequence(device, 8, 2)
    rows = as_matrix(jacobian_by_loop(per_row(loop(layer, x)[0], 1), list(layer.parameters())))
    with bs.record(layer) as recording:
        losses = per_row(layer(x)[0], 1)
    assert_matches(recording.norms(losses), rows.norm(dim=1))
    assert_matches(recording.gramian(losses), rows @ rows.T)


def compiled_cell(device):
    def cell(x, h):
        h = x if h is None else h + x
        return h, h

    x = sequence(device, 4, 2)
    assert_matches(bs.nn.Recurrence(cell, compile=True)(x)[0], x.cumsum(0))


def compiled_solve(device):
    u0, solver = torch.ones(2, 1, dtype=torch.float64), bs.ode.Euler(0.5)
    solution = bs.ode.solve(lambda t, u: -u, u0, (0, 1), solver=solver, compile=True)
    assert_matches(solution.u_final, u0 / 4)


@pytest.mark.parametrize("use", [layer_in_three_sweeps, steps, tape, compiled_cell, compiled_solve])
def test_auto_warns_and_cpu_raises(use, cause, device):
    with pytest.warns(bs.SlowPathWarning, match=cause):
        use(device)
    with bs.backend("cpu"), pytest.raises(RuntimeError, match=cause):
        use(device)


def test_reference_is_silent(cause, device):
    with bs.backend("reference"):
        for use in layer_in_three_sweeps, steps, tape:
            use(device)


@pytest.mark.parametrize("cause", list(FAULTS)[:-1], indirect=True)
def test_info_says_why(cause, device):
    assert cause in _info.describe(device)
