"""Benchmarks that check our values against a peer's before they time anything, at small sizes."""

import sys

import pytest

from benchmarks import (
    accelerator,
    compiled,
    compiled_cells,
    continual,
    descent,
    gpu_kernels,
    layers,
    ode,
    per_sample,
    solve_derivatives,
    streaming,
)
from benchmarks.failures import reported_failures
from benchmarks.tables import Table
from benchmarks.workloads import Shape

SMALL = {
    accelerator: {
        "BATCH": 2,
        "STEPS": 3,
        "HIDDEN": [4],
        "MODES_HIDDEN": [4],
        "WIDE_HIDDEN": [4],
        "WIDE_BATCHES": [2],
    },
    per_sample: {"SHAPES": [Shape(3, 4, 2, 5)]},
    descent: {"SHAPES": [Shape(3, 4, 2, 5)] * 3, "TASKS": [2], "OBJECTIVES": [4]},
    continual: {"SHAPES": [Shape(3, 4, 2, 5)], "peak_bytes": lambda device, job: 1},
    streaming: {"retained_bytes": lambda job: 1},
    layers: {"LONG": [4, 9]},
    ode: {"SIZES": [(2, 3)], "END": 2, "SAVES": 4, "BALLS": 2},
    compiled: {"CELL_SHAPE": Shape(2, 3, 2, 4)},
    solve_derivatives: {"BATCH": 2, "WIDTH": 3, "COTANGENTS": 2},
    gpu_kernels: {"BATCHES": [2], "SETS": 2, "CELL_SHAPE": Shape(2, 3, 2, 4)},
    compiled_cells: {"CELL_SHAPES": [Shape(2, 3, 2, 4)]},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # the peers' own
@pytest.mark.parametrize(
    "suite",
    [
        accelerator.training_by_size,
        accelerator.other_modes,
        accelerator.wide_layers,
        per_sample.gradients,
        descent.per_sample_steps,
        descent.per_task_steps,
        descent.weights,
        continual.fisher,
        streaming.steps,
        streaming.resets,
        layers.checkpoints,
        ode.neural,
        ode.balls,
        pytest.param(gpu_kernels.speed, marks=pytest.mark.generates_kernels),
        pytest.param(compiled.against_eager, marks=pytest.mark.cpu_only),
        pytest.param(compiled_cells.lstm_equations, marks=pytest.mark.cpu_only),
        pytest.param(solve_derivatives.many_gradients, marks=pytest.mark.cpu_only),
    ],
)
def test_peers_agree(suite, monkeypatch, device):
    module = sys.modules[suite.__module__]
    if needed := {ode: "torchdiffeq", compiled: "matplotlib"}.get(module):
        pytest.importorskip(needed)
    for name, value in SMALL[module].items():
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(module, "seconds", lambda _, *jobs, **options: [[1, 2]] * len(jobs))
    assert suite(device).rows  # It raises if a value differs.


def test_record_of_reported_failures(no_tf32, device):
    table = reported_failures(device)
    assert len({job for job, *_ in table.rows}) == 5
    assert not table.failed
    for job, _, theirs, ours in table.rows:
        cudnn_refuses = device.type != "cpu" and job.endswith(("(TorchJD)", "(Avalanche)"))
        assert theirs.startswith("raises") if cudnn_refuses else float(theirs) < 1e-4
        assert float(ours) < 1e-4


def test_a_table_that_is_run_alone_takes_its_place_in_the_page():
    first, second = (Table(title, "Old.", ["a"], [["1"], ["2"]]) for title in ("One", "One more"))
    page = f"- Hardware: usual\n\n{first.markdown()}\n\n{second.markdown()}\n"
    new = Table("One", "New.", ["a"], [["3"]])
    assert new.put_in(page, "usual") == page.replace(first.markdown(), new.markdown())
    added = Table("Two", "New.", ["a"], [["3"]]).put_in(page, "another")
    assert added == f"{page}\n## Two\n\nNew. On another.\n\n| a |\n| --- |\n| 3 |\n"
