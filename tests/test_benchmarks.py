"""The benchmarks work, shown at sizes that any device can take."""

import sys

import pytest

from benchmarks import accelerator, compiled, continual, counts, descent, ode, per_sample, streaming
from benchmarks.failures import reported_failures
from benchmarks.workloads import Shape


@pytest.mark.filterwarnings("ignore")  # the peers' own
@pytest.mark.parametrize(
    ("suite", "rows"),
    [(accelerator.training_by_size, 6), (accelerator.other_modes, 9), (accelerator.wide_layers, 2)],
)
def test_peers_agree_and_fill_the_table(suite, rows, monkeypatch, device):
    sizes = {"BATCH": 2, "STEPS": 3, "HIDDEN": [4], "MODES_HIDDEN": [4]}
    sizes |= {"WIDE_HIDDEN": [4], "WIDE_BATCHES": [2]}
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
        per_sample.mixed_model,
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


@pytest.mark.cpu_only
def test_compiled_jobs_agree_at_a_small_size(monkeypatch, device):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(compiled, "CELL_SHAPE", Shape(2, 3, 2, 4))
    monkeypatch.setattr(compiled, "seconds", lambda _, *jobs, rounds: [[1, 2]] * len(jobs))
    table = compiled.against_eager(device)
    assert {len(row) for row in table.rows} == {len(table.columns)}


def test_record_of_reported_failures(no_tf32, device):
    table = reported_failures(device)
    assert len({job for job, *_ in table.rows}) == 5
    assert not table.failed
    for job, _, theirs, ours in table.rows:
        cudnn_refuses = device.type != "cpu" and job.endswith(("(TorchJD)", "(Avalanche)"))
        assert theirs.startswith("raises") if cudnn_refuses else float(theirs) < 1e-4
        assert float(ours) < 1e-4


@pytest.mark.strict_only
def test_table_of_counts(monkeypatch, device):
    for name, value in {"DEPTHS": [2], "OBJECTIVES": [2]}.items():
        monkeypatch.setattr(counts, name, value)
    rows = list(counts.rows(device))
    assert {len(row.cells()) for row in rows} == {7}
    assert all(row.ours.launches > 0 for row in rows)
    assert rows[0].ours.waits == rows[0].theirs.waits == 0  # an ordinary step
