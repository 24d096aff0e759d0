"""Kernels on disk, and on other processors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import backsweep as bs
from backsweep.compiler.backends import _cache
from backsweep.compiler.backends.cpu import _jit
from backsweep.compiler.backends.rows import _pointwise
from backsweep.kernels import cache_folder, source_digest

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def run(compiled, tmp_path, monkeypatch, caplog):
    """Run a function as a new process would, and return whether that had to compile."""
    monkeypatch.setenv("BACKSWEEP_CACHE_DIR", str(tmp_path / "cache"))

    def run_afresh():
        monkeypatch.setattr(_cache, "_kernels", {})
        caplog.clear()
        x = torch.randn(3, 2)
        torch.testing.assert_close(compiled(torch.sin, x), x.sin())
        return "is compiling" in caplog.text

    return run_afresh


def test_only_the_first_run_compiles_and_says_so(run, tmp_path):
    assert [run(), run()] == [True, False]
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".kernel"]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b[100:]])
def test_damaged_file_is_replaced(damage, run, tmp_path):
    run()
    [path] = (tmp_path / "cache").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [run(), run()] == [True, False]


def test_key_covers_all_of_the_package():
    """A kernel's body may run code from anywhere in it, such as a solver's step."""
    assert source_digest(Path(bs.__file__).parent) in _cache._environment_key()


def test_full_folder_stays_within_its_limit(run, tmp_path, monkeypatch):
    monkeypatch.setenv("BACKSWEEP_CACHE_MB", "0")
    assert run()
    assert not list((tmp_path / "cache").iterdir())


def test_least_recently_used_kernel_is_unloaded(compiled, monkeypatch):
    monkeypatch.setattr(_cache, "_kernels", {})
    monkeypatch.setattr(_cache, "_LOADED_KERNELS", 2)
    loads, load = [], _jit._load
    monkeypatch.setattr(_jit, "_load", lambda *call: loads.append(name) or load(*call))
    x = torch.randn(3, 2)
    for name in "sin", "cos", "sin", "exp", "sin", "cos":
        function = getattr(torch, name)
        torch.testing.assert_close(compiled(function, x), function(x))
    assert (loads, len(_cache._kernels)) == (["sin", "cos", "exp", "cos"], 2)


def test_folder_that_cannot_be_written(run, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="BACKSWEEP_CACHE_DIR"):
        assert run()


@pytest.mark.skipif(sys.platform != "linux", reason="Each system has its own place.")
def test_default_folder_is_the_users_own(monkeypatch, tmp_path):
    monkeypatch.delenv("BACKSWEEP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "backsweep"


def test_without_vectorised_functions(run, monkeypatch):
    monkeypatch.setattr(_pointwise, "sleef_functions", dict)
    assert run()


PROGRAM = """
import torch, backsweep as bs
torch.manual_seed(0)
layer, u0 = torch.nn.Linear(21, 21), torch.randn(19, 21)
def gradient(compile):
    sol = bs.ode.solve(lambda t, u: layer(u).sin(), u0, (0, 1), compile=compile)
    assert sol.stats.compiled == compile
    return torch.autograd.grad(sol.u_final.sum(), layer.weight)
torch.testing.assert_close(gradient(True), gradient(False), rtol=1e-3, atol=1e-3)
"""


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"], ids=["128-bit", "AVX2"])
def test_narrower_vectors_in_two_processes(features):
    if features and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", PROGRAM]
    runs = [subprocess.run(command, env=environment, capture_output=True, text=True) for _ in "12"]
    assert [(run.returncode, "is compiling" in run.stderr) for run in runs] == [
        (0, True),
        (0, False),
    ], runs
