"""A layer and the oracle, each as a function of the input and one vector of everything else."""

import functools
from typing import NamedTuple

import torch

import backsweep as bs
from tests.models.cells import leaves, row_by_row
from tests.models.own_cells import in_float64, joined
from tests.modes import MODES
from tests.oracle import as_hx, assert_matches, flatten, loop, make_layer, random_state

STEPS, BATCH, INPUTS, HIDDEN = 3, 3, 2, 3
LENGTHS = [2, 0, 3]
RESET = [[False, False, True], [True, True, False], [True, False, True]]

# Between them: train and eval, default and given states, lengths, resets, stacks and directions.
SETTINGS = {
    "plain": {},
    "reset": {"state": True, "lengths": True, "reset": True, "options": {"bias": False}},
    "stack": {
        "state": True,
        "lengths": True,
        "training": False,
        "options": {"num_layers": 2, "bidirectional": True, "dropout": 0.5},
    },
}


class Problem(NamedTuple):
    ours: object
    oracle: object
    x: torch.Tensor
    w: torch.Tensor


def make_problem(cell, setting, device, **options):
    setting = SETTINGS[setting]
    layer = make_layer(cell, INPUTS, HIDDEN, device=device, **setting.get("options", {}), **options)
    layer.train(setting.get("training", True))
    masks = {
        name: torch.tensor(value, device=device)
        for name, value in (("lengths", LENGTHS), ("reset", RESET))
        if setting.get(name)
    }
    names = [name for name, _ in layer.named_parameters()]
    pieces = [*layer.parameters(), *(random_state(layer, BATCH) if setting.get("state") else [])]
    shapes, sizes = [piece.shape for piece in pieces], [piece.numel() for piece in pieces]

    def unpack(w):
        parts = [part.view(shape) for part, shape in zip(w.split(sizes), shapes, strict=True)]
        return dict(zip(names, parts, strict=False)), parts[len(names) :]

    def ours(x, w):
        parameters, states = unpack(w)
        return _join(
            flatten(torch.func.functional_call(layer, parameters, (x, as_hx(states)), masks))
        )

    def oracle(x, w):
        parameters, states = unpack(w)
        return _join(loop(layer, x, states, parameters=parameters, **masks))

    x = torch.randn(STEPS, BATCH, INPUTS, dtype=torch.float64, device=device)
    return Problem(ours, oracle, x, _join(pieces).detach())


def cell_problem(cell, is_ragged, **options):
    """A compiled `Recurrence`, with lengths and resets if `is_ragged`."""
    layer = bs.nn.Recurrence(in_float64(cell), compile=True, **options)
    named = dict(cell.named_parameters())
    masks = {"lengths": LENGTHS, "reset": RESET} if is_ragged else {}
    sizes = [joined(each).numel() for each in named.values()]

    def unpack(w):
        parts = zip(named.items(), w.split(sizes), strict=True)
        return {
            name: (torch.complex(*part.view(-1, 2).T) if like.is_complex() else part).view(
                like.shape
            )
            for (name, like), part in parts
        }

    def ours(x, w):
        parameters = {f"cell.{name}": each for name, each in unpack(w).items()}
        given = {name: torch.tensor(each) for name, each in masks.items()}
        output, state = torch.func.functional_call(layer, parameters, x, given)
        return joined(output, *leaves(state))

    def oracle(x, w):
        call = functools.partial(torch.func.functional_call, cell, unpack(w))
        return joined(*row_by_row(lambda *given: call(given), x, **masks, reverse=layer.reverse))

    x = torch.randn(STEPS, BATCH, INPUTS, dtype=torch.float64)
    return Problem(ours, oracle, x, joined(*named.values()).detach())


def compare(mode, problem, known=None):
    """`known` keeps the oracle's results by mode, for calls with this same problem."""

    def derive(function):
        torch.manual_seed(1)
        return MODES[mode](function, problem.x, problem.w)

    known = {} if known is None else known
    if mode not in known:
        known[mode] = derive(problem.oracle)
    assert_matches(derive(problem.ours), known[mode], tolerance=1e-9)


def _join(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
