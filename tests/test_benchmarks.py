"""The benchmarks and the GPU's driver work, shown at sizes that any device can take."""

import re
import subprocess
import sys
import time

import pytest
import torch

from benchmarks import accelerator, compiled, continual, descent, ode, per_sample, streaming
from benchmarks.failures import reported_failures
from benchmarks.workloads import Shape
from scripts import check_gpu


@pytest.mark.filterwarnings("ignore")  # the peers' own
@pytest.mark.parametrize(
    ("suite", "rows"), [(accelerator.training_by_size, 6), (accelerator.other_modes, 9)]
)
def test_peers_agree_and_fill_the_table(suite, rows, monkeypatch, device):
    sizes = {"BATCH": 2, "STEPS": 3, "HIDDEN": [4], "MODES_HIDDEN": [4]}
    for name, value in sizes.items():
        monkeypatch.setattr(accelerator, name, value)
    monkeypatch.setattr(accelerator, "seconds", lambda _, *jobs, rounds: [[1, 2]] * len(jobs))
    table = suite(device)
    assert [len(row) for row in table.rows] == [len(table.columns)] * rows


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "suite",
    [
        per_sample.gradients,
        descent.per_sample_steps,
        descent.per_task_steps,
        descent.weights,
        descent.growth,
        continual.fisher,
        streaming.steps,
    ],
)
def test_peers_agree_at_a_small_size(suite, monkeypatch, device):
    module = sys.modules[suite.__module__]
    monkeypatch.setattr(module, "SHAPES", [Shape(3, 4, 2, 5)] * 3, raising=False)
    monkeypatch.setattr(module, "peak_bytes", lambda device, job: 1, raising=False)
    monkeypatch.setattr(module, "retained_bytes", lambda job: 1, raising=False)
    monkeypatch.setattr(module, "seconds", lambda _, *jobs, **options: [[1, 2]] * len(jobs))
    monkeypatch.setattr(descent, "TASKS", [2])
    monkeypatch.setattr(descent, "OBJECTIVES", [4])
    monkeypatch.setattr(descent, "GROWTH", [2, 4])
    table = suite(device)
    assert {len(row) for row in table.rows} == {len(table.columns)}


@pytest.mark.parametrize("suite", [ode.neural, ode.balls, ode.memory])
def test_solvers_agree_at_a_small_size(suite, monkeypatch, device):
    if suite is not ode.memory:
        pytest.importorskip("torchdiffeq")
    sizes = {"SIZES": [(1, 3), (2, 3)], "END": 2, "SAVES": 4, "BALLS": 2, "STEPS": (4, 8)}
    for name, value in sizes.items():
        monkeypatch.setattr(ode, name, value)
    monkeypatch.setattr(ode, "seconds", lambda _, *jobs, rounds: [[1, 2]] * len(jobs))
    table = suite(device)
    assert {len(row) for row in table.rows} == {len(table.columns)}


def test_compiled_jobs_agree_at_a_small_size(monkeypatch, device):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(compiled, "CELL_SHAPE", Shape(2, 3, 2, 4))
    monkeypatch.setattr(compiled, "seconds", lambda _, *jobs, rounds: [[1, 2]] * len(jobs))
    table = compiled.against_eager(device)
    assert {len(row) for row in table.rows} == {len(table.columns)}


def test_record_of_reported_failures(device):
    for *_, theirs, ours in reported_failures(device).rows:
        assert theirs.startswith("raises") or float(theirs) < 1e-4
        assert float(ours) < 1e-4


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A checkout with one benchmark, for the driver to run."""
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    (tmp_path / "benchmarks.py").write_text("open('out/cpu.md', 'w').write('a table')")
    monkeypatch.setattr(check_gpu, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--device=cpu", f"--output={tmp_path / 'out'}"])
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
    return tmp_path


@pytest.mark.cpu_only
@pytest.mark.parametrize(("claim", "outcome"), [("True", "passed"), ("False", "failed")])
def test_driver_measures_whatever_the_tests_say(claim, outcome, project):
    (project / "test_it.py").write_text(f"def test_it(): assert {claim}")
    assert check_gpu.main() == (outcome == "failed")
    page = (project / "out" / "cpu.md").read_text()
    assert re.fullmatch(rf"(?s)a table.*tests \| {outcome}: 1 {outcome}.*\| finished \|\n", page)


@pytest.mark.cpu_only
def test_driver_ends_what_outlasts_its_deadline(project, monkeypatch):
    monkeypatch.setattr(check_gpu, "GRACE", 0.1)
    (project / "stuck.py").write_text(
        "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    )
    assert check_gpu.run(["stuck"], time.monotonic() + 0.5, project / "log") == "ran out of time"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_driver_without_a_gpu(tmp_path):
    command = [sys.executable, check_gpu.__file__, "--output", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "no torch that can use cuda" in result.stderr
