"""GEM's projection, against a search of all the active sets; and its shares of the memory."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from backsweep.continual import GEM
from tests.continual.models import Tagger, flat, gradients, nearest_in_cone
from tests.models.parts import grads
from tests.oracle import assert_matches


def linear_gem(references, device, dtype=torch.float64):
    """Return a GEM whose tasks have these gradients."""
    model = nn.Linear(references.shape[1], 1, bias=False).to(device, dtype)
    gem = GEM(model, likelihood=lambda output, _: output[:, 0])
    for reference in references.to(dtype):
        gem.consolidate([reference[None]])
    return gem


def test_projection_with_sequences_of_several_lengths(device):
    model = Tagger(pooled=True).to(device, torch.float64)
    tasks = [
        [(torch.randint(7, (2, steps)), torch.full((2,), label)) for steps in (2, 3)]
        for label in range(3)
    ]
    gem = GEM(model)
    for task in tasks:
        gem.consolidate(task)
    losses = [
        sum(F.cross_entropy(model(x.to(device), True), y.to(device)) for x, y in task)
        for task in tasks
    ]
    references = torch.stack([flat(gradients(loss, model)[1:]) for loss in losses])
    (model.table.weight.square().sum() - losses[0] - losses[1]).backward()
    expected = nearest_in_cone(flat(grads(model)), references)
    assert gem.project()
    assert_matches(flat(grads(model)).cpu(), expected, 1e-9)  # The program has a ridge of 1e-11.
    assert model.training


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("case", ["random", "repeated", "opposed", "zero", "scaled", "many"])
def test_degenerate_constraints(case, dtype, device):
    references = torch.randn(6 if case == "many" else 3, 4).to(dtype).double()
    first = references[0]
    special = {"repeated": 2 * first, "opposed": -first, "zero": 0 * first}
    references[1] = special.get(case, references[1])
    scales = torch.tensor([[2.0**-80], [1], [2.0**60]]) if case == "scaled" else 1
    gem = linear_gem(references * scales, device, dtype)
    for gradient in torch.randn(5, 4).to(dtype).double():
        gem.model.weight.grad = gradient[None].to(device, dtype, copy=True)
        assert gem.project() == bool((references @ gradient < 0).any())
        found, tolerance = gem.model.weight.grad[0].cpu().double(), 1e-7 + torch.finfo(dtype).eps
        assert (found - nearest_in_cone(gradient, references)).abs().max() < 100 * tolerance


def test_an_empty_memory_and_an_overflow_change_nothing(device):
    for references in torch.zeros(0, 2), torch.eye(2):
        gem = linear_gem(references, device)
        gem.model.weight.grad = torch.tensor([[-torch.inf, -1]]).to(device, torch.float64)
        assert not gem.project()
        assert gem.model.weight.grad.tolist() == [[-torch.inf, -1]]


def test_tasks_have_equal_shares_and_none_is_left_out(device):
    model, used = nn.Linear(1, 2).to(device), []
    gem, sizes = GEM(model, capacity=10, batch_size=3), (100, 2, 50, 7)
    for size, shares in zip(sizes, [[10], [2, 8], [2, 4, 4], [2, 2, 3, 3]], strict=True):
        gem.consolidate([(torch.randn(size, 1), torch.zeros(size).long())])
        assert sorted(Counter(task for task, _ in gem.state_dict()["rows"]).values()) == shares
    model(torch.ones(1, 1, device=device)).sum().backward()
    model.register_forward_pre_hook(lambda _, inputs: used.append(len(inputs[0])))
    gem.batch_size = 2
    gem.project()
    assert used == [2] * 4


def test_more_tasks_than_room(device):
    gem, loader = GEM(nn.Linear(1, 2).to(device), 2), [(torch.ones(3, 1), torch.ones(3).long())]
    for _ in range(2):
        gem.consolidate(loader)
    with pytest.raises(ValueError, match="a sample of each task"):
        gem.consolidate(loader)
    assert len(gem) == 2
