"""EWC, MAS and SI, against their formulas."""

import copy

import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep.continual import EWC, MAS, SI
from tests.continual.models import fisher_by_loop, mean_by_loop
from tests.oracle import assert_matches, gradients


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device, torch.float64)


def task(model):
    x = torch.randn(6, 3).to(model[0].weight)
    return [(x, torch.randint(2, (6,), device=x.device))]


@torch.no_grad()
def wander(model):
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 4


def grow(model):
    old, model[2] = model[2], nn.Linear(4, 4).to(model[2].weight)
    with torch.no_grad():
        model[2].weight[:2], model[2].bias[:2] = old.weight, old.bias


def train(model, method, loader, steps=5, rate=0.1):
    optimiser = torch.optim.SGD(model.parameters(), rate)
    for x, y in loader * steps:
        optimiser.zero_grad()
        (nn.functional.cross_entropy(model(x), y) + method.penalty()).backward()
        optimiser.step()
        if isinstance(method, SI):
            method.update()


@pytest.mark.parametrize("decay", [None, 0.0, 0.5, 1.0])
@pytest.mark.parametrize("kind", [EWC, MAS])
def test_penalty_is_the_sum_over_tasks_as_heads_grow(kind, decay, model):
    method, stored = kind(model, strength=3.0, decay=decay), []
    assert method.penalty() == 0
    for number in range(4):
        ((x, _),) = loader = task(model)
        squares = ((row.square().sum(), 1) for row in model(x))
        importance = (
            fisher_by_loop(model, model(x)) if kind is EWC else mean_by_loop(model, squares, 6, 1)
        )
        stored.append((importance, copy.deepcopy(model.state_dict())))
        method.consolidate(loader)
        if number == 1:
            grow(model)
            model[1].spare = nn.Parameter(x[0].clone())
        wander(model)
        expected = 0
        for age, (importance, anchor) in enumerate(reversed(stored)):
            factor, anchor = (1, anchor) if decay is None else (decay**age, stored[-1][1])
            for name, value in importance.items():
                change = model.get_parameter(name)[: len(value)] - anchor[name][: len(value)]
                expected += 3 / 2 * factor * (value * change.square()).sum()
        results = method.penalty(), expected
        assert_matches(*results)
        assert_matches(*(gradients([result], model.parameters()) for result in results))
    assert method.tasks == 4
    assert len(method.importance) == len(list(model.parameters()))  # however many tasks


@pytest.mark.parametrize("kind", [EWC, MAS, SI])
def test_the_penalty_holds_the_weights(kind, model):
    first, second, distances = task(model), task(model), []
    for stiffness in 0, 10:
        twin = copy.deepcopy(model)
        method = kind(twin)
        train(twin, method, first, 20)
        method.consolidate(first)
        method.strength = stiffness / max(
            value.max().item() for value in method.importance.values()
        )
        train(twin, method, second, 50, 0.05)
        method.strength = 1
        distances.append(method.penalty())
    assert distances[1] < distances[0] / 3


@pytest.mark.parametrize("kind", [EWC, MAS, SI])
def test_it_follows_the_model(kind, model, device):
    method = kind(model.cpu())
    train(model, method, loader := task(model))
    method.consolidate(loader)
    wander(model)
    expected = method.penalty().item()
    model.to(device, torch.float32)
    assert method.penalty().item() == pytest.approx(expected, rel=1e-4)
    train(model, method, task(model))
    assert method.penalty().device == device
    model.to("meta")
    assert method.penalty().is_meta


def test_names_do_not_depend_on_compilation(model):
    ewc = EWC(torch.compile(model, backend="eager"))
    ewc.consolidate(task(model))
    wander(model)
    expected, model[0] = ewc.penalty(), torch.compile(model[0], backend="eager")
    assert list(ewc.importance) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert ewc.penalty() == expected > 0


@pytest.mark.parametrize("head", [nn.Linear(4, 1), nn.Identity()], ids=["smaller", "gone"])
def test_a_lost_parameter_is_an_error_until_forgotten(head, model):
    ewc = EWC(model)
    ewc.consolidate(task(model))
    model[2] = head.to(model[0].weight)
    with pytest.raises(ValueError, match=r"forget\('2.weight'\)"):
        ewc.penalty()
    ewc.forget("2")
    assert (ewc.penalty(), list(ewc.importance)) == (0, ["0.weight", "0.bias"])


@pytest.mark.parametrize("fault", ["empty", "label", "nan", "overflow"])
def test_a_failed_consolidation_keeps_the_earlier_ones(fault, model):
    ewc = EWC(model, kind="empirical")
    ewc.consolidate(task(model))
    wander(model)
    before, ((x, y),) = ewc.penalty(), task(model)
    huge = {"likelihood": lambda output, _: output[:, 0] * 1e200} if fault == "overflow" else {}
    bad = {"empty": [], "label": [(x, y), (x, y + 2)], "nan": [(x * torch.nan, y)]}
    with pytest.raises(ValueError, match=r"empty|out of range|not finite"):
        ewc.consolidate(bad.get(fault, [(x, y)]), **huge)
    assert (ewc.penalty(), ewc.tasks) == (before, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strength": -1}, "strength"),
        ({"strength": float("nan")}, "strength"),
        ({"decay": 1.5}, "from 0 to 1"),
        ({"kind": "true"}, "kind"),
        ({"max_sample": 3}, "max_sample"),
    ],
)
def test_bad_options_fail_at_once(options, message, model):
    with pytest.raises((TypeError, ValueError), match=message):
        EWC(model, **options)


def test_si_leaves_the_penalty_out_of_the_path(device):
    model = nn.ParameterDict({"w": torch.zeros((), dtype=torch.float64, device=device)})
    si, optimiser = SI(model, strength=1.0, damping=0.25), torch.optim.SGD(model.parameters(), 0.5)

    def step(slope):
        optimiser.zero_grad()
        (slope * model["w"] + si.penalty()).backward()
        optimiser.step()
        si.update()

    step(-1)
    si.consolidate()
    assert (si.importance["w"], si.anchor["w"]) == (1, 0.5)  # 0.5 / (0.5 ** 2 + 0.25)
    step(-1)
    before = si.path["w"].item()
    step(-1)  # The penalty's gradient is now 0.5, so the step is 0.25.
    assert si.path["w"] - before == 0.25
    si.consolidate()
    before = si.importance["w"].item()
    model["w"].grad.fill_(1)
    model["w"].data += 1  # uphill
    si.update()
    si.consolidate()
    assert si.importance["w"] == before


LOOPS = (
    "plain",
    "weighted",
    "logged",
    "accumulated",
    "apart",
    "clipped",
    "scaled",
    "grown",
    "retried",
    "loaded",
)


@pytest.mark.parametrize("style", LOOPS)
def test_si_path_in_any_training_loop(style, model, device):
    si = SI(model, strength=20.0)
    train(model, si, task(model))
    si.consolidate()
    if style == "grown":
        grow(model)
    if style == "loaded":
        wander(model)
    ((x, y),), optimiser = task(model), torch.optim.Adam(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler(device.type, enabled=style == "scaled")
    expected = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for step in range(4):
        loss = nn.functional.cross_entropy(model(x), y)
        slopes = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        before = [parameter.detach().clone() for parameter in model.parameters()]
        if style == "retried":
            si.penalty().backward()
        optimiser.zero_grad()
        penalty = si.penalty()
        if style in ("accumulated", "apart"):
            si.penalty().backward()
        if style not in ("logged", "apart"):
            loss = loss + penalty * (0.3 if style == "weighted" else 1)
        scaler.scale(loss * (torch.inf if (style, step) == ("scaled", 2) else 1)).backward()
        if style == "clipped":
            si.observe()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimiser)
        if style == "scaled":
            with pytest.raises(ValueError, match="loss_scale"):
                si.update()
        si.update(scaler.get_scale() if style == "scaled" else None)
        scaler.update()
        for total, slope, old, new in zip(
            expected, slopes, before, model.parameters(), strict=True
        ):
            total -= slope * (new.detach() - old)
    assert_matches(list(si.path.values()), expected)


@pytest.mark.parametrize("cause", ["nesterov", "clipping", "scaled clipping", "later clipping"])
def test_si_raises_when_grad_has_been_changed(cause, model, device):
    si, ((x, _),), nesterov = SI(model), task(model), cause == "nesterov"
    optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=nesterov, foreach=nesterov)
    scaler = torch.amp.GradScaler(device.type, enabled="scaled" in cause)
    scaler.scale(model(x).sum() + si.penalty()).backward()
    if "later" in cause:
        model(x).sum().backward()
    scaler.unscale_(optimiser)
    if not nesterov:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    scaler.step(optimiser)
    with pytest.raises(RuntimeError, match=r"si\.observe"):
        si.update(scaler.get_scale() if "scaled" in cause else None)
    assert not any(path.any() for path in si.path.values())


def test_si_keeps_what_is_frozen_at_the_end_of_a_task(model):
    si = SI(model)
    train(model, si, task(model))
    model[0].requires_grad_(False)
    si.consolidate()
    assert si.importance["0.weight"].any()


def test_si_refuses_what_it_would_get_wrong(model):
    si, ((x, _),) = SI(model), task(model)
    with pytest.raises(RuntimeError, match="seen no step"):
        si.consolidate()
    with pytest.raises(RuntimeError, match="before zero_grad"):
        si.update()
    train(model, si, task(model))
    si.consolidate()
    bs.descent.backward([model(x).sum(), si.penalty()], model.parameters(), bs.descent.Mean())
    with pytest.raises(RuntimeError, match="ordinary backward pass"):
        si.update()
