"""Solves with a thread for each row: across blocks, by their cost, and when something refuses."""

import copy
import logging

import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep import _devices, compiler, ode
from backsweep.compiler.backends import _cache
from backsweep.compiler.backends.gpu import _assembler, _driver, _runtime
from backsweep.diagnosis.modes import _definitions
from backsweep.ode._compiled import _launch, _setup_cache
from tests.strict_device import counted, driver

pytestmark = [pytest.mark.accelerator_only, pytest.mark.generates_kernels]

ROWS = 70  # two whole blocks, and a short one


class Model(nn.Module):
    """Its rows share weights, biases and a table, which each reads at its own times."""

    def __init__(self, width=3):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))
        self.table = nn.Parameter(torch.randn(4, 2))
        self.double()

    def forward(self, u0, compile=True, end=1):
        def dose(t, u):
            return u + self.table[(u[:, 0] > 0).long() + 2 * (u[:, 1] > 0).long()]

        options = {"callbacks": ode.PresetTimeCallback([0.5], dose), "rtol": 1e-8, "atol": 1e-10}
        self.sol = ode.solve(lambda t, u: self.network(u), u0, (0, end), **options, compile=compile)
        return self.sol.u_final


def results(model, u0, **options):
    u = model(u0, **options)
    return [u, *torch.autograd.grad(u.sin().sum(), [u0, *model.parameters()])]


def assert_right(found, model, u0):
    """Compare with the eager path, on the CPU."""
    vars(model).pop("sol", None)
    expected = results(
        copy.deepcopy(model).cpu(), u0.detach().cpu().requires_grad_(), compile=False
    )
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-6, atol=1e-7)


@pytest.fixture
def model(device):
    return Model().to(device)


@pytest.fixture
def u0(device):
    return torch.randn(ROWS, 2, dtype=torch.float64, device=device, requires_grad=True)


@pytest.fixture
def new_process(monkeypatch):
    """Return what forgets every kernel that is loaded."""

    def forget():
        monkeypatch.setattr(_cache, "_kernels", {})
        _driver.driver_of.cache_clear()
        _setup_cache._cached_problem.cache_clear()

    forget()
    yield forget
    forget()


@pytest.mark.parametrize("width", [3, 70])  # in registers; in loops, and in two tiles
def test_gradients_are_summed_over_blocks(width, u0, device):
    model = Model(width).to(device)
    assert_right(results(model, u0), model, u0)


def test_a_block_takes_several_groups_if_memory_is_short(model, u0, monkeypatch):
    monkeypatch.setattr(_runtime, "_TASK_BYTES", 1)
    assert_right(results(model, u0), model, u0)


def test_gradients_repeat_exactly(model, u0):
    torch.use_deterministic_algorithms(True)
    try:
        first, second = results(model, u0), results(model, u0)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


def test_a_tape_that_is_guessed_too_short(model, u0, monkeypatch):
    monkeypatch.setattr(_launch, "_FIRST_TAPE_BYTES", 1)
    _launch._capacities.cache_clear()
    assert_right(results(model, u0), model, u0)


@pytest.mark.strict_only
def test_one_kernel_and_one_wait_each_way(model, u0):
    def costs(end):
        results(model, u0, end=end)
        driver.launches.clear()
        with counted() as forward:
            loss = model(u0, end=end).sum()
        with counted() as backward:
            torch.autograd.grad(loss, list(model.parameters()))
        assert driver.launches == [3, 3]  # blocks
        assert forward.waits.total() == backward.waits.total() == 1
        return forward.launches, backward.launches

    assert costs(1) == costs(8)
    assert max(costs(1)) < 45  # The others fill and copy.


def test_a_zero_parameter_gets_the_steps_that_it_does_on_a_cpu(model, u0):
    """The host learns of it only with the status."""
    for scale in 1, 0, 0, 1:
        with torch.no_grad():
            model.network[2].weight.fill_(scale)
        model(u0)
        steps, on_host = vars(model).pop("sol").stats.accepted, copy.deepcopy(model).cpu()
        on_host(u0.cpu())
        assert (steps.cpu() - on_host.sol.stats.accepted).abs().sum() <= 2


def test_another_batch_or_process_compiles_nothing(model, u0, new_process, caplog):
    results(model, u0)
    new_process()
    with caplog.at_level(logging.INFO, "backsweep"):
        caplog.clear()
        for rows in 1, 2, 32, 33:
            few = u0.detach()[:rows].requires_grad_()
            found = results(model, few)
            assert rows == 1 or not caplog.records  # One row shares nothing.
            assert_right(found, model, few)
            caplog.clear()


@pytest.mark.strict_only
@pytest.mark.parametrize("call", ["cuDevicePrimaryCtxRetain", "cuModuleLoadData", "cuLaunchKernel"])
def test_a_refusal_by_the_driver_runs_eagerly(call, model, u0, new_process, monkeypatch):
    monkeypatch.setitem(driver.failures, call, 701)
    with pytest.warns(bs.SlowPathWarning, match=f"eagerly, because .*{call}: too many resources"):
        found = results(model, u0)
    assert not model.sol.stats.compiled
    assert_right(found, model, u0)


@pytest.mark.strict_only
def test_a_refusal_in_the_backward_pass(model, u0, monkeypatch):
    u = model(u0)
    monkeypatch.setitem(driver.failures, "cuLaunchKernel", 701)
    with pytest.warns(bs.SlowPathWarning, match="derivative .* eagerly, because .* too many"):
        gradients = torch.autograd.grad(u.sin().sum(), [u0, *model.parameters()])
    assert_right([u, *gradients], model, u0)


def test_a_refusal_by_the_assembler(model, u0, new_process, monkeypatch, tmp_path, device):
    monkeypatch.setenv("BACKSWEEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_devices, "capability", lambda _: (8, 4))  # There is no such GPU.
    if emulation := _devices.emulation_of(device):
        real = emulation._replace(machine_code=_assembler.machine_code)
        monkeypatch.setitem(_devices._emulations, device.type, real)
    with pytest.warns(bs.SlowPathWarning, match="eagerly, because ptxas .*sm_84"):
        assert_right(results(model, u0), model, u0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("states", "width", "cause"), [(257, 1, "257 states"), (128, 257, "65,792 weights")]
)
def test_a_wide_field_runs_eagerly_and_says_so(states, width, cause, device):
    down, up = nn.Linear(states, width, False), nn.Linear(width, states, False)
    field, u0 = nn.Sequential(down, up).to(device, torch.float64), torch.randn(2, states).double()
    with pytest.warns(bs.SlowPathWarning, match=f"too wide .* {cause}"):
        sol = ode.solve(
            lambda t, u: field(u), u0.to(device), (0, 1), rtol=1e-9, atol=1e-9, compile=True
        )
    exact = u0 @ torch.linalg.matrix_exp(up.weight.cpu() @ down.weight.cpu()).T
    torch.testing.assert_close(sol.u_final.cpu(), exact)


@pytest.mark.parametrize("cause", ["CUDA graph", "NVIDIA"])
def test_no_kernel_is_tried_where_none_can_run(cause, device, monkeypatch):
    name, answer = ("is_capturing", True) if "graph" in cause else ("is_nvidia", False)
    monkeypatch.setattr(_devices, name, lambda _: answer)
    with pytest.raises(compiler.Unsupported, match=cause):
        compiler.check_device([torch.ones(1, device=device)])


def exchange(builder, settings, buffers, functions):
    index = buffers["index"].load()
    buffers["read"].store(buffers["table"].load(index))
    buffers["table"].store(index == index, index)


def launch_exchange(table, index):
    read = torch.ones(len(index), dtype=torch.bool, device=table.device)
    tensors = {"table": table, "index": torch.tensor(index, device=table.device), "read": read}
    spec = compiler.KernelSpec(
        "", exchange, None, len(index), torch.float32, tensors, {"table": 1}, []
    )
    compiler.Launcher(spec)(tensors)
    return read.tolist()


def test_no_access_outside_a_buffer(device):
    """Neither by an index out of range, nor by the threads that have no row."""
    for fill in False, True:
        around = torch.full((40, 9), fill, device=device)
        assert launch_exchange(around[1:6, 3:6], [-1, 3, 2**32, -(2**63), 2]) == [False] * 4 + [
            fill
        ]
        assert around[5, 5]
        assert around.sum() == (around.numel() if fill else 1)


def test_offsets_past_32_bits(device):
    table = torch.empty_strided((2, 2), (2**31, 1), dtype=torch.bool, device=device)
    table[0], table[1, 0], table[1, 1] = False, False, True
    assert launch_exchange(table, [0, 1]) == [False, True]


def test_check_compares_the_kernels_with_the_cpu(device, monkeypatch):
    model, u0 = Model(), torch.randn(3, 2, dtype=torch.float64)
    monkeypatch.setattr(_definitions, "MODES", [_definitions.EVAL])

    def with_gradients_doubled(*arguments, launch=_runtime.Launcher.__call__):
        return {name: 2 * each for name, each in launch(*arguments).items()}

    def statuses():
        return {(x.device, x.mode): x.status for x in bs.check(model, u0).results}

    assert statuses()["cuda", "CUDA against CPU"] == "passed"
    monkeypatch.setattr(_runtime.Launcher, "__call__", with_gradients_doubled)
    assert {device for (device, _), x in statuses().items() if x == "failed"} == {"cuda"}
