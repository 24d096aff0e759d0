"""What takes a process of its own: the disk cache, other processors, threads and forks."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import backsweep as bs

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux")

CHECK = """
import torch, backsweep as bs
layer, x = bs.nn.LSTM(5, 37), torch.randn(6, 7, 5, requires_grad=True)
results = [layer(x)[0], bs.revert(layer)(x)[0]]
torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), x)] for y in results))
"""
COUNT_COMPILED = """
from backsweep.kernels.cpu import _native
print(sum(not routine.cache_hits for routine in _native._routines))
"""


def run(script, **environment):
    root = str(Path(bs.__file__).parent.parent)
    inherited = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    variables = {**inherited, "PYTHONPATH": root, **environment}
    return subprocess.run(
        [sys.executable, "-c", script],
        env={name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )


def output_of(script, **environment):
    result = run(script, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@linux_only
def test_default_folder_serves_every_copy_of_the_package(kernel_folder, tmp_path):
    output_of(CHECK)
    copy = tmp_path / "site" / "backsweep"
    shutil.copytree(Path(bs.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "backsweep").symlink_to(kernel_folder)
    environment = {"PYTHONPATH": copy.parent, "XDG_CACHE_HOME": tmp_path, "BACKSWEEP_CACHE_DIR": ""}
    assert output_of(CHECK + COUNT_COMPILED, **environment) == "0"


@linux_only
def test_nowhere_to_cache_is_said_once():
    result = run(CHECK, XDG_CACHE_HOME=os.devnull, BACKSWEEP_CACHE_DIR="")
    assert result.returncode == 0
    assert result.stderr.count("Set BACKSWEEP_CACHE_DIR") == 1


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 processors")
@pytest.mark.parametrize(
    ("name", "features", "target"), [("generic", "", "128-bit"), ("haswell", "+avx,+avx2", "AVX")]
)
def test_narrower_processor(name, features, target):
    if target == "AVX" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("this host is narrower still")
    script = CHECK + "from backsweep.kernels import cpu; print(cpu.host_target().name)"
    assert output_of(script, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features) == target


def test_numba_turned_off_falls_to_the_reference():
    result = run(CHECK, NUMBA_DISABLE_JIT=1)
    assert result.returncode == 0, result.stderr
    assert "SlowPathWarning" in result.stderr


def test_import_loads_no_compiler():
    script = "import sys, backsweep; print({'numba', 'torch._dynamo', 'triton'} & set(sys.modules))"
    assert output_of(script) == "set()"


@linux_only
def test_thread_count_is_obeyed():
    script = """
import os, torch, backsweep as bs
layer, x = bs.nn.LSTM(5, 64).requires_grad_(False), torch.zeros(20, 32, 5)
for count in 1, 3:
    torch.set_num_threads(count)
    layer(x[:1, :1])
    before = len(os.listdir("/proc/self/task"))
    layer(x)
    print(len(os.listdir("/proc/self/task")) - before + 1)
"""
    assert output_of(script, OMP_NUM_THREADS=1, MKL_DYNAMIC="false").split() == ["1", "3"]


@linux_only
def test_forked_workers_run_the_kernels_after_their_parent_did():
    script = """
import multiprocessing, torch, backsweep as bs
torch.set_num_threads(2)
layer, x = bs.nn.GRU(5, 64).requires_grad_(False), torch.randn(12, 40, 5)
expected = layer(x)[0]
loader = torch.utils.data.DataLoader(
    [x] * 4, batch_size=None, collate_fn=lambda x: layer(x)[0], num_workers=2,
    multiprocessing_context="fork", timeout=60,
)
print(sum(torch.allclose(y, expected, atol=1e-6) for y in loader))
child = multiprocessing.get_context("fork").Process(target=layer, args=(x,), daemon=True)
child.start()
child.join(60)
print(child.exitcode)
"""
    assert output_of(script).split() == ["4", "0"]
