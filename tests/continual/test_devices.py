"""Batches, generators and checkpoints from another device, and what a step costs on a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from backsweep.continual import AGEM, EWC, GEM, MAS, SI, LwF, Replay, accuracy, fisher, mas
from tests.continual.models import Tagger, backward
from tests.models.parts import grads
from tests.oracle import assert_matches
from tests.strict_device import counted


@pytest.fixture
def model(device):
    return Tagger(pooled=True).to(device, torch.float64).eval()


@pytest.fixture
def loader():
    return [(torch.randint(7, (4, 5)), torch.randint(3, (4,))) for _ in range(2)]


def moved(loader, device):
    return [tuple(tensor.to(device) for tensor in batch) for batch in loader]


def step(method, batch, weight=1, **options):
    model, (x, y) = method.model, batch
    model.zero_grad()
    backward(method, -F.cross_entropy(model(x), y), batch, weight)  # It opposes the memory.
    torch.optim.SGD(model.parameters(), 0.1).step()
    if isinstance(method, SI):
        method.update(**options)


def der(model):
    return Replay(model, distill=0.5)


def trained(kind, model, loader):
    """Return a method that is one step into its second task."""
    method, (batch, _) = kind(model), moved(loader, model.head.bias.device)
    step(method, batch)
    method.consolidate(loader)
    step(method, batch)
    return method


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12, check_device=False)


@pytest.mark.parametrize(
    "measure",
    [
        lambda *given: fisher(*given, "empirical"),
        lambda *given: fisher(*given, "sampled", generator=torch.Generator().manual_seed(1)),
        fisher,
        mas,
        accuracy,
    ],
    ids=["empirical", "sampled", "exact", "mas", "accuracy"],
)
def test_batches_may_be_on_either_device(measure, model, loader, device):
    twin = copy.deepcopy(model).cpu()
    expected = measure(twin, loader)
    assert_same(measure(model, loader), expected)
    assert_same(measure(twin, moved(loader, device)), expected)


@pytest.mark.parametrize("kind", [EWC, MAS, SI, AGEM, GEM, der, LwF])
@pytest.mark.parametrize("to_cpu", [True, False])
def test_a_checkpoint_resumes_on_another_device(kind, to_cpu, model, loader, device):
    here, there = (device, "cpu") if to_cpu else ("cpu", device)
    first = trained(kind, model.to(here), loader)
    resumed = kind(copy.deepcopy(model).to(there))
    resumed.load_state_dict(first.state_dict())
    for method, place in (first, here), (resumed, there):
        step(method, moved(loader, place)[1])
        method.consolidate(moved(loader, device))
        step(method, moved(loader, place)[0])
    assert_same(grads(resumed.model), grads(model))


def test_a_generator_on_the_models_device_resumes(model, loader, device):
    first = EWC(model, kind="sampled", generator=torch.Generator(device).manual_seed(3))
    first.consolidate(loader)
    resumed = EWC(model)
    resumed.load_state_dict(first.state_dict())
    for method in first, resumed:
        method.consolidate(loader)
    assert_same(resumed.importance, first.importance)


def test_a_generator_whose_device_is_missing_must_be_given_again(model, loader):
    state = EWC(model, kind="sampled", generator=torch.Generator()).state_dict()
    state["options"]["generator"]["device"] = "xpu"
    without = EWC(model)
    without.load_state_dict(state)
    with pytest.raises(ValueError, match="generator= to the constructor"):
        without.consolidate(loader)
    expected = fisher(model, loader, "sampled", generator=torch.Generator().manual_seed(5))
    for checkpoint in state, without.state_dict():
        given = EWC(model, generator=torch.Generator().manual_seed(5))
        given.load_state_dict(checkpoint)
        given.consolidate(loader)
        assert_same(given.importance, expected)


def test_si_notices_a_loss_scale_that_begins_inside_a_task(model, loader, device):
    si, batch = trained(SI, model, loader), moved(loader, device)[0]
    before = copy.deepcopy(si.path)
    with pytest.raises(ValueError, match="loss_scale="):  # noqa: PT012
        step(si, batch, weight=1024)
        si.consolidate()  # On a GPU the step does not wait to learn the weight.
    assert_matches(si.path, before, 0)
    si.consolidate()
    assert si.tasks == 2


@pytest.mark.strict_only
@pytest.mark.parametrize(
    ("kind", "options", "waits"),
    [
        *[(EWC, {}, 0), (MAS, {}, 0), (SI, {}, 0), (SI, {"loss_scale": 1}, 0)],
        *[(AGEM, {}, 7), (GEM, {}, 7), (Replay, {}, 5), (der, {}, 7), (LwF, {}, 3)],
    ],
)
def test_waits_of_a_training_step(kind, options, waits, model, loader, device):
    method, batch = trained(kind, model, loader), moved(loader, device)[0]
    step(method, batch, **options)
    with counted() as counts:
        step(method, batch, **options)
    assert counts.waits.total() <= waits, counts.waits


@pytest.mark.strict_only
def test_si_does_not_wait_when_grad_is_clipped(device):
    model = nn.Linear(2, 2, device=device)
    si, x = SI(model), torch.ones(2, device=device)
    for number in range(4):
        with counted() as counts:
            model.zero_grad()
            (model(x).sum() + si.penalty()).backward()
            si.observe()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            si.update()
        assert counts.waits.total() == (number % 2 == 0)  # in each task's first step
        if number == 1:
            si.consolidate()


@pytest.mark.accelerator_only
def test_checkpoint_remembers_the_steps_that_si_left_out(device):
    model = torch.nn.Linear(2, 1).to(device)
    si, optimiser = SI(model), torch.optim.SGD(model.parameters(), 0.01)

    def step(weight):
        optimiser.zero_grad()
        (model(torch.ones(2, device=device)).square().sum() + weight * si.penalty()).backward()
        optimiser.step()
        si.update()

    step(1)
    si.consolidate()
    step(1)
    assert "left_out" not in si.state_dict()
    step(1000)
    resumed = SI(model)
    resumed.load_state_dict(si.state_dict())
    with pytest.raises(ValueError, match="In 1 steps"):
        resumed.consolidate()
