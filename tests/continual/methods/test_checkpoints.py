"""A resumed run equals an unbroken one, from today's checkpoints and from each stored format."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep.continual import AGEM, EWC, GEM, MAS, SI, LwF, Replay
from tests.continual.models import backward, gradients, grown
from tests.oracle import assert_matches

SINCE_FORMAT_1 = {
    "separate": lambda model: EWC(model, 5.0),
    "online": lambda model: EWC(model, 5.0, decay=0.5),
    "MAS": lambda model: MAS(model, 0.5),
    "SI": lambda model: SI(model, 2.0, damping=0.01),
    "AGEM": lambda model: AGEM(model, capacity=6, batch_size=3),
}
SINCE_FORMAT_2 = {
    "GEM": lambda model: GEM(model, capacity=6, batch_size=2),
    "Replay": lambda model: Replay(model, capacity=6, batch_size=3, strength=0.5),
    "DER++": lambda model: Replay(model, capacity=6, batch_size=3, distill=0.3),
    "LwF": lambda model: LwF(model, 2.0, temperature=3.0),
}
METHODS = SINCE_FORMAT_1 | SINCE_FORMAT_2
STORED = [(name, file) for name in SINCE_FORMAT_1 for file in ("format_1.pt", "format_2.pt")]
STORED += [(name, "format_2_more.pt") for name in SINCE_FORMAT_2]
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
        backward(method, nn.functional.cross_entropy(model(x), y), x)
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
    assert saved["method"]["format"] == 2
    for _ in range(2):  # The first must not change the checkpoint.
        torch.testing.assert_close(
            resume(saved, device), saved["end"], rtol=0, atol=0, check_device=False
        )


@pytest.mark.parametrize(("name", "file"), STORED)
def test_stored_formats(name, file, device):
    """A file holds what `broken_run` gave when its format was made. Never write one again."""
    saved = torch.load(Path(__file__).parents[1] / file, device, weights_only=True)[name]
    assert_matches(resume(saved, device), saved["end"])


def test_numpy_numbers(device):
    ewc, file = EWC(make_model(device), max_samples=np.int64(3), class_dim=np.int8(1)), io.BytesIO()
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
        (state | {"format": 3}, "Upgrade"),
        (state | {"method": "other"}, "is of other"),
        (METHODS["GEM" if name == "AGEM" else "AGEM"](model).state_dict(), "GEM. Load it there"),
        (dict(list(state.items())[:-1]), "lacks"),
    ]:
        with pytest.raises(ValueError, match=message):
            method.load_state_dict(bad)
    assert_matches(run(model, method, range(STEPS)), run(twin, other, range(STEPS)), 0)


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_a_teacher_that_is_smaller_than_the_model(device):
    model, x = make_model(device), torch.randn(4, 2).to(device, torch.float64)
    first = LwF(model)
    run(model, first, range(4))
    model[1] = grown(model[1], 2, 4)
    resumed = LwF(model)
    resumed.load_state_dict(reloaded(first.state_dict()))
    assert_matches(gradients(resumed.penalty(x), model), gradients(first.penalty(x), model), 0)
    assert first.penalty(x) > 0


@pytest.mark.parametrize("name", SINCE_FORMAT_2)
def test_pickled_whole(name, device):
    model = make_model(device)
    run(model, method := METHODS[name](model), range(BREAK))
    torch.save(method, file := io.BytesIO())
    file.seek(0)
    twin, rest = torch.load(file, weights_only=False), range(BREAK, STEPS)
    assert_matches(run(twin.model, twin, rest), run(model, method, rest), 0)


def doubled(model, batch):
    return 2 * model(batch[0].to(model.weight)), batch[1]


def squares(output, target):
    return (output - target.to(output)).square().sum((1, 2))


def effect(method, loader):
    """Return what another task leaves: the importance, a penalty or a projected gradient."""
    method.consolidate(loader)
    if isinstance(method, Replay):
        return method.penalty()
    if not isinstance(method, AGEM | GEM):
        return method.importance
    results = []
    for sign in 1, -1:
        for parameter in method.model.parameters():
            parameter.grad = torch.full_like(parameter, sign).cumsum(0)
        method.project()
        results.append(method.model.weight.grad)
    return results


@pytest.fixture
def square(device):
    """A model and a loader that every layout and likelihood fits."""
    target = torch.eye(3).expand(3, 3, 3)
    return nn.Linear(3, 3).to(device, torch.float64), [(torch.randn(3, 3, 3).double(), target)]


@pytest.mark.parametrize(
    ("kind", "options", "other"),
    [
        (EWC, {"likelihood": "gaussian"}, {}),
        (EWC, {"kind": "empirical", "class_dim": 1}, {"kind": "exact", "class_dim": -1}),
        (EWC, {"class_dim": -1}, {"likelihood": squares, "max_samples": 1}),
        (EWC, {"kind": "sampled", "class_dim": 1, "generator": torch.Generator()}, {}),
        (MAS, {"batch_dim": 1, "max_samples": 2}, {}),
        (AGEM, {"likelihood": "bernoulli"}, {}),
        (AGEM, {"class_dim": 1}, {"class_dim": 2}),
        (GEM, {"likelihood": "gaussian"}, {}),
        (Replay, {"class_dim": 1, "strength": 2}, {"likelihood": "gaussian", "distill": 1}),
    ],
)
def test_options_are_restored(kind, options, other, square):
    (model, loader), options = square, copy.deepcopy(options)
    first, resumed = kind(model, **options), kind(model, **other)
    first.consolidate(loader)
    resumed.load_state_dict(reloaded(first.state_dict()))
    assert_matches(effect(resumed, loader), effect(first, loader), 0)


@pytest.mark.parametrize("kind", [EWC, AGEM, Replay])
@pytest.mark.parametrize("function", [{"likelihood": squares}, {"forward": doubled}])
def test_functions_must_be_given_again(kind, function, square):
    model, loader = square
    first, resumed = kind(model, class_dim=1, **function), kind(model, **function)
    first.consolidate(loader)
    state, forgetful = reloaded(first.state_dict()), kind(model)
    resumed.load_state_dict(state)
    expected, refusal = effect(first, loader), f"same {next(iter(function))}= to the constructor"
    assert_matches(effect(resumed, loader), expected, 0)
    if kind is not EWC:
        with pytest.raises(ValueError, match=refusal):
            forgetful.load_state_dict(state)
        assert len(forgetful) == 0
        return
    forgetful.load_state_dict(state)  # The penalty needs no function.
    forgetful.load_state_dict(reloaded(forgetful.state_dict()))
    with pytest.raises(ValueError, match=refusal):
        forgetful.consolidate(loader)
    forgetful.consolidate(loader, **function)
    assert_matches(forgetful.importance, expected, 0)


@pytest.mark.parametrize("kind", [EWC, AGEM])
def test_what_a_checkpoint_leaves_open_is_the_constructors(kind, square):
    model, loader = square
    first, resumed = (kind(model, class_dim=1, forward=doubled) for _ in range(2))
    resumed.load_state_dict(kind(model).state_dict())
    assert_matches(effect(resumed, loader), effect(first, loader))


@pytest.mark.parametrize("kind", [EWC, AGEM])
def test_format_1_keeps_the_constructors_options_and_classes_last(kind, square):
    model, loader = square
    first, resumed = kind(model, class_dim=-1), kind(model, class_dim=-1)
    first.consolidate(loader)
    state = {k: v for k, v in first.state_dict().items() if k not in ("options", "class_dims")}
    resumed.load_state_dict(state | {"format": 1})
    assert_matches(effect(resumed, loader), effect(first, loader), 0)


@pytest.mark.parametrize("kind", [EWC, AGEM])
def test_damaged_options_change_nothing(kind, square):
    first, resumed = kind(square[0], class_dim=1), kind(square[0])
    first.consolidate(square[1])
    state = first.state_dict()
    state["options"]["likelihood"] = "poisson"
    with pytest.raises(ValueError, match="must be one of"):
        resumed.load_state_dict(state)
    assert (resumed.state_dict()["tasks"], resumed.state_dict()["options"]["class_dim"]) == (
        0,
        None,
    )
