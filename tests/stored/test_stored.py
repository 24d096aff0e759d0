"""What users have stored still opens, and goes on to the same values.

Commit 527fe99 wrote these files with `torch.save`, each with its inputs and with what that commit
went on to compute. Never write them again. `state_*` are state dicts, `pickle_*` whole models, and
`object_*` other public objects, whose pickles name private modules.
"""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs

pytestmark = pytest.mark.cpu_only

METHODS = "AGEM", "EWC", "MAS", "SI"
MODELS = "gru", "grucell", "lstm", "lstmcell", "recurrence", "rnn", "rnncell", "stateful_live"


def load(kind, name):
    return torch.load(Path(__file__).with_name(f"{kind}_{name}.pt"), weights_only=kind == "state")


def step(method, x, y):
    model, projects = method.model, isinstance(method, bs.continual.AGEM)
    model.zero_grad()
    (F.cross_entropy(model(x), y) + (0 if projects else method.penalty())).backward()
    if projects:
        method.project()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    if isinstance(method, bs.continual.SI):
        method.update()


def go_on(method, batch):
    step(method, *batch)
    method.consolidate([batch])
    step(method, *batch)
    return nn.utils.parameters_to_vector(method.model.parameters())


@pytest.mark.parametrize("name", METHODS)
def test_state_of_a_method(name):
    saved, model = load("state", name), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    method = getattr(bs.continual, name)(model)
    model.load_state_dict(saved["model"])
    method.load_state_dict(saved["method"])
    torch.testing.assert_close(go_on(method, saved["batch"]), saved["expected"])


def test_state_of_a_stateful():
    saved, model = load("state", "Stateful"), bs.nn.Stateful(bs.nn.LSTM(3, 4), learn_initial=True)
    model.load_state_dict(saved["model"])
    torch.testing.assert_close(model(saved["x"]), saved["expected"])


@pytest.mark.parametrize("name", MODELS)
def test_pickled_model(name):
    saved = load("pickle", name)
    output = saved["model"](saved["x"][0] if name.endswith("cell") else saved["x"])
    output = output[0] if isinstance(output, tuple) else output
    torch.testing.assert_close(output, saved["expected"])


@pytest.mark.parametrize("name", METHODS)
def test_pickled_method(name):
    """It goes on as a new one does that is given its state."""
    method, batch = load("object", name), load("state", name)["batch"]
    twin = type(method)(load("object", name).model)
    twin.load_state_dict(method.state_dict())
    assert len(method) if name == "AGEM" else method.tasks
    torch.testing.assert_close(go_on(method, batch), go_on(twin, batch))


def test_other_pickled_objects():
    *weightings, tsit5, rk4, adjoint, matrix, solution = load("object", "others")
    assert [type(each).__name__ for each in weightings] == ["UPGrad", "MGDA", "CAGrad"]
    assert all(each(torch.eye(2)).isfinite().all() for each in weightings)
    assert matrix.average_accuracy() == 0.5
    for solver in tsit5, rk4:
        options = {"solver": solver, "sensitivity": adjoint}
        again = bs.ode.solve(lambda t, u: -u, torch.ones(2), (0, 1), **options)
        torch.testing.assert_close(again.ys, solution.ys)
