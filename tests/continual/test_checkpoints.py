"""A resumed run equals an unbroken one, from today's checkpoints and from each stored format."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep.continual import AGEM, EWC, MAS, SI
from tests.oracle import assert_matches

METHODS = {
    "separate": lambda model: EWC(model, 5.0),
    "online": lambda model: EWC(model, 5.0, decay=0.5),
    "MAS": lambda model: MAS(model, 0.5),
    "SI": lambda model: SI(model, 2.0, damping=0.01),
    "AGEM": lambda model: AGEM(model, capacity=6, batch_size=3),
}
STEPS, BREAK = 12, 7  # A task has three steps, so the break is inside one.


def make_model(device, hidden=3, classes=2):
    model = nn.Sequential(bs.nn.GRUCell(2, hidden), nn.Linear(hidden, classes))
    for parameter in model.double().parameters():
        parameter.data = torch.arange(parameter.numel()).double().sin().view_as(parameter)
    return model.to(device)


def run(model, method, steps):
    optimiser = torch.optim.SGD(model.parameters(), 0.2)
    for step in steps:
        x = (torch.arange(8).view(4, 2) * (1 + step // 3)).to(model[1].weight).cos()
        y = torch.full((4,), step // 3 % 2, device=x.device)
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        if isinstance(method, AGEM):
            loss.backward()
            method.project()
        else:
            (loss + method.penalty()).backward()
        optimiser.step()
        if isinstance(method, SI):
            method.update()
        if step % 3 == 2:
            method.consolidate([(x, y)])
    return model.state_dict()


def resume(saved, device):
    model = make_model(device)
    method = getattr(bs.continual, saved["method"]["method"])(model)
    model.load_state_dict(saved["model"])
    method.load_state_dict(saved["method"])
    return run(model, method, range(BREAK, STEPS))


def broken_run(name, device):
    """Return a checkpoint, and the weights that the run went on to."""
    model, file = make_model(device), io.BytesIO()
    method = METHODS[name](model)
    run(model, method, range(BREAK))
    saved = {
        "model": {k: v.clone() for k, v in model.state_dict().items()},
        "method": method.state_dict(),
    }
    torch.save(saved | {"end": run(model, method, range(BREAK, STEPS))}, file)
    file.seek(0)
    return torch.load(file, "cpu", weights_only=True)


@pytest.mark.parametrize("name", METHODS)
def test_resumed(name, device):
    saved = broken_run(name, device)
    assert saved["method"]["format"] == 1
    for _ in range(2):  # The first must not change the checkpoint.
        torch.testing.assert_close(
            resume(saved, device), saved["end"], rtol=0, atol=0, check_device=False
        )


@pytest.mark.parametrize("name", METHODS)
def test_stored_format_1(name, device):
    """The file holds what `broken_run` gave when the format was made. Never write it again."""
    saved = torch.load(Path(__file__).with_name("format_1.pt"), device, weights_only=True)[name]
    assert_matches(resume(saved, device), saved["end"])


def test_numpy_numbers(device):
    ewc, file = EWC(make_model(device)), io.BytesIO()
    ewc.strength = np.float64(2)
    torch.save(ewc.state_dict(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True)["strength"] == 2


@pytest.mark.parametrize("name", METHODS)
def test_into_a_model_whose_head_has_grown(name, device):
    state, model = broken_run(name, device)["method"], make_model(device, classes=4)
    method = METHODS[name](model)
    method.load_state_dict(state)
    assert all(value.isfinite().all() for value in run(model, method, range(BREAK, STEPS)).values())


@pytest.mark.parametrize("name", METHODS)
def test_a_foreign_checkpoint_changes_nothing(name, device):
    state, model = broken_run(name, device)["method"], make_model(device)
    method, twin = METHODS[name](model), make_model(device)
    other = METHODS[name](twin)
    other.load_state_dict(method.state_dict())
    for bad, message in [
        (METHODS[name](make_model(device, hidden=2)).state_dict(), "another model"),
        (METHODS[name](make_model(device, classes=3)).state_dict(), "another model"),
        (METHODS[name](nn.Linear(2, 2)).state_dict(), "no such parameter"),
        (METHODS[name](nn.Sequential(nn.Identity(), nn.Linear(3, 1))).state_dict(), "another"),
        (model.state_dict(), "not a checkpoint"),
        (state | {"format": 2}, "Upgrade"),
        (state | {"method": "other"}, "is of other"),
        (dict(list(state.items())[:-1]), "lacks"),
    ]:
        with pytest.raises(ValueError, match=message):
            method.load_state_dict(bad)
    assert_matches(run(model, method, range(STEPS)), run(twin, other, range(STEPS)), 0)
