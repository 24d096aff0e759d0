"""Every variant of every kernel, compiled for GPUs that need not be here.

The layers make the calls, so Triton specialises exactly as it would for a launch.
"""

import contextlib
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import backsweep as bs
from backsweep.kernels import CELLS as EQUATIONS
from backsweep.kernels import _selection
from backsweep.kernels._interface import LinearScan, Schedule
from tests.oracle import CELLS, as_hx, flatten, make_layer, random_state

pytestmark = [pytest.mark.cpu_only, pytest.mark.compiled]

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
LEAST_SHARED_BYTES = 99 * 1024  # of any GPU from compute capability 8.0 on
ARITHMETICS = ["float64", "float32", "tf32", "bfloat16", "float16"]


@pytest.fixture(params=SHARED_BYTES, ids="sm_{}".format)
def gpu(request, monkeypatch):
    """Turn each launch into a compilation, and collect the results."""
    if request.config.getoption("markexpr") != "compiled":
        pytest.skip("takes a run of its own: make triton-check")
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from backsweep.kernels.triton import _runtime
    from backsweep.kernels.triton._variants import Gpu

    gpu = SimpleNamespace(compiled=[], shared_bytes=SHARED_BYTES[request.param])
    gpu.launch = _runtime.run
    stand_in = SimpleNamespace(
        get_current_device=lambda: request.param,  # Triton keeps a cache for each
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )

    def compile_only(launch):
        kernel, grid, _, arguments, scalars, options = launch
        gpu.compiled.append(kernel.warmup(*arguments, *scalars, grid=grid, **options))

    monkeypatch.setattr(driver, "_active", stand_in)
    monkeypatch.setattr(_runtime, "run", compile_only)
    monkeypatch.setattr(_runtime, "launching_on", contextlib.nullcontext)
    monkeypatch.setattr(_runtime, "gpu_of", lambda _: Gpu(100, gpu.shared_bytes))
    monkeypatch.setattr(_selection, "triton_obstacle", lambda _: None)
    with bs.backend("triton"):
        yield gpu


def three_sweeps(layer, x, **options):
    torch.func.jvp(lambda x: layer(x, **options)[0], (x,), (x,))
    layer(x, **options)[0].sum().backward()


@pytest.mark.parametrize("name", ARITHMETICS)
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("kind", ["persistent"], indirect=True)
def test_every_variant_fits(cell, name, kind, gpu, allow_tf32, tmp_path):
    from backsweep.kernels.triton import _variants

    assert list(_variants.ARITHMETICS) == ARITHMETICS
    allow_tf32(name == "tf32")
    arithmetic, equations = _variants.ARITHMETICS[name], EQUATIONS[make_layer(cell, 1, 3).mode]
    *resident, streamed = _variants.variants(equations, cell == "projected", arithmetic)
    assert streamed.shared_bytes <= LEAST_SHARED_BYTES
    for variant in *(v for v in resident if v.shared_bytes <= gpu.shared_bytes), streamed:
        gpu.compiled.clear()
        layer = make_layer(
            cell, 2, variant.tile if variant.resident else 200, dtype=arithmetic.dtype
        )
        three_sweeps(layer, torch.zeros(2, 2, 2, dtype=arithmetic.dtype))
        assert len(set(gpu.compiled)) == 3
        for kernel in set(gpu.compiled):
            assert spilled_bytes(kernel.asm["cubin"], tmp_path) <= 1024
            assert kernel.metadata.shared <= variant.shared_bytes
            assert_sound(kernel.asm["ptx"], name, variant.resident)


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [("tanh", torch.float16), ("gru", torch.bfloat16), ("projected", torch.float64)],
    ids=str,
)
@pytest.mark.parametrize("kind", ["stepwise"], indirect=True)
def test_single_steps_fit(cell, dtype, kind, gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "mm", lambda *_, out: out)  # The CPU has none for 16 bits.
    three_sweeps(make_layer(cell, 2, 5, dtype=dtype), torch.zeros(2, 2, 2, dtype=dtype))
    assert len(set(gpu.compiled)) == (6 if cell == "projected" else 3)
    for kernel in set(gpu.compiled):
        assert spilled_bytes(kernel.asm["cubin"], tmp_path) == 0
        assert "ld.global.nc" not in kernel.asm["ptx"]


@pytest.mark.parametrize("kind", ["stepwise"], indirect=True)
def test_repeated_launches_pass_what_triton_would(kind, gpu, monkeypatch):
    from triton.compiler import CompiledKernel

    from backsweep.kernels.triton import _runtime

    calls = []
    monkeypatch.setattr(_runtime, "run", gpu.launch)
    monkeypatch.setattr(CompiledKernel, "_init_handles", lambda _: None)
    monkeypatch.setattr(CompiledKernel, "run", lambda _, *arguments: calls.append(arguments))
    make_layer("gru", 2, 5, dtype=torch.float32)(torch.zeros(3, 2, 2))

    first, *others = (
        [leaf.data_ptr() if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(call[9:])]
        for call in calls  # The first nine are the launcher's own.
    )
    assert [call[:3] for call in calls] == [(1, 1, 1)] * 3
    assert others == [[*first[:-5], done, *first[-4:]] for done in (1, 2)]


@pytest.mark.parametrize("kind", ["stepwise"], indirect=True)
def test_other_equations_under_one_name_compile_again(kind, gpu, monkeypatch):
    layer, x = make_layer("tanh", 2, 5, dtype=torch.float32), torch.zeros(1, 2, 2)
    layer(x)
    changed = type(EQUATIONS["RNN_RELU"])()
    changed.name = layer.mode
    monkeypatch.setitem(EQUATIONS, layer.mode, changed)
    layer(x)
    first, second = gpu.compiled
    assert first.hash != second.hash  # the key on disk
    assert ["ex2" in kernel.asm["ptx"] for kernel in gpu.compiled] == [True, False]


def spilled_bytes(cubin, folder):
    """Return how much each thread keeps in memory for want of registers."""
    from triton import knobs

    (folder / "kernel.cubin").write_bytes(cubin)
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def assert_sound(ptx, arithmetic, resident):
    operands = set(re.findall(r"mma\.sync\.aligned\.\w+\.row\.col\.(\w+)\.(\w+)\.", ptx))
    expected = {
        "float64": {("f64", "f64")},
        "float32": set(),  # IEEE: not on the tensor cores
        "tf32": {("f32", "tf32")},
        "bfloat16": {("f32", "bf16")},
        "float16": {("f32", "f16")},
    }
    assert operands == expected[arithmetic]
    assert ("cp.async" in ptx) != resident
    # No program waits for another, and none reads its scratch through the read-only cache.
    assert not re.search(r"\batom\.|\bred\.|ld\.global\.nc", ptx)


@pytest.mark.parametrize(
    ("kind", "hidden"),
    [("persistent", (1, 16, 31)), ("persistent", (129, 256, 1000)), ("stepwise", (1, 16, 129))],
    ids=["resident", "streamed", "stepwise"],
    indirect=["kind"],
)
def test_no_size_or_option_compiles_again(kind, hidden, gpu):
    for units, (steps, batch) in zip(hidden, [(1, 1), (16, 32), (7, 3)], strict=True):
        layer = make_layer("gru", 3, units, num_layers=2, bidirectional=True, dtype=torch.float32)
        x, lengths = torch.zeros(steps, batch, 3), [steps] * batch
        three_sweeps(layer, x, hx=as_hx(random_state(layer, batch)), lengths=lengths)
        flatten(layer(pack_padded_sequence(x, lengths)))[1].sum().backward()
        layer = make_layer("gru", 3, units, bias=False, dtype=torch.float32)
        three_sweeps(layer, x, reset=x[..., 0] > 0)
        torch.func.jacrev(lambda x, layer=layer: layer(x)[0][..., 0].sum(0))(x)
        with torch.no_grad():
            layer(x)
    assert len(set(gpu.compiled)) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_scan(dtype, gpu):
    from backsweep.kernels.triton._launch import TritonKernels

    for steps, batch, width in (1, 1, 1), (16, 32, 64), (7, 3, 5):
        tokens, state = (torch.zeros(rows, width, dtype=dtype) for rows in (steps * batch, batch))
        scan = LinearScan(tokens if steps > 1 else None, tokens, state, tokens, state)
        TritonKernels(dtype).scan(batch == 3, Schedule(None, None, None), scan)
    (kernel,) = set(gpu.compiled)
    assert kernel.metadata.shared <= LEAST_SHARED_BYTES
