"""`run_checkpointed`, against the same loop in one piece."""

import copy

import pytest
import torch
from torch import nn

from backsweep.nn._dispatch._checkpoint import run_checkpointed
from tests.modes import MODES
from tests.oracle import assert_matches
from tests.problems import Problem, compare


class Looped(nn.Module):
    def __init__(self, cell, every):
        super().__init__()
        self.cell, self.every = cell, every

    def forward(self, x):
        chunks = x.split(self.every or len(x))

        def run(start, stop, state):
            outputs = []
            for x_t in chunks[start // (self.every or len(x))]:
                state = {"h": self.cell(x_t if state is None else x_t + state["h"]).tanh()}
                outputs.append(state["h"])
            return torch.stack(outputs), state

        if self.every is None:
            return run(0, len(x), None)[0]
        return run_checkpointed(run, len(x), self.every, None, [x], self.cell)[0]


def pair(device, *modules):
    cell = nn.Sequential(*modules).to(device, torch.float64)
    x = torch.randn(5, 3, 2, dtype=torch.float64, device=device)
    return Looped(cell, 2), Looped(copy.deepcopy(cell), None), x


def problem(device, *modules):
    *models, x = pair(device, nn.Linear(2, 2), *modules)
    ours, oracle = (
        lambda x, w, model=model: torch.func.functional_call(model, {"cell.0.weight": w}, x)
        for model in models
    )
    return Problem(ours, oracle, x, models[0].cell[0].weight.detach() + 1)


@pytest.mark.parametrize("mode", MODES)
def test_mode_with_parameters_that_are_gone_by_the_backward_pass(mode, device):
    compare(mode, problem(device))


@pytest.mark.parametrize("mode", ["double_backward", "is_grads_batched", "vmap_autograd_grad"])
def test_random_draws_are_repeated(mode, device):
    compare(mode, problem(device, nn.Dropout(0.3)))


def test_the_second_run_sees_the_module_as_it_was_and_leaves_it_alone(device):
    linear = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))
    *models, x = pair(device, linear, nn.BatchNorm1d(2))
    for model in models:
        loss = model(x).sin().sum()
        model.eval()
        loss.backward()
        assert not model.cell.training
    assert_matches(*(model.state_dict() for model in models))
    assert_matches(*([p.grad for p in model.parameters()] for model in models))


@pytest.mark.parametrize("changed", ["input", "parameter"])
def test_a_change_in_place_raises(changed, device):
    model, _, x = pair(device, nn.Linear(2, 2))
    loss = model(x).sum()
    (x if changed == "input" else model.cell[0].bias.detach()).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert model.cell[0].bias.grad is None


def test_only_states_are_saved(device):
    model, _, x = pair(device, nn.Linear(2, 2))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), print):
        model(x)
    assert sum(sizes) == 2 * x[0].numel()
