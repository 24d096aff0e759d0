"""The API reference's examples run, among the names that they take for granted."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from tests.manual import examples_in

pytestmark = pytest.mark.cpu_only

PUBLIC = {
    name: getattr(module, name)
    for module in (bs, bs.nn, bs.descent, bs.continual, bs.ode)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


def for_sequences():
    return {
        "x": torch.randn(5, 2, 12),
        "lengths": [5, 3],
        "episode_starts": torch.rand(5, 2) < 0.5,
        "layer": bs.nn.LSTM(12, 4),
        "MyCell": lambda: bs.nn.GRUCell(12, 4),
        "sequence": torch.randn(40, 2, 16),
    }


def for_a_stream():
    model = bs.nn.Stateful(bs.nn.GRU(2, 3))
    model(torch.randn(5, 4, 2))
    return {"model": model, "short_batch": torch.randn(3, 5, 2)}


def for_training():
    model, x, y = nn.Linear(2, 3), torch.randn(4, 2), torch.randint(3, (4,))
    agem, loader = bs.continual.AGEM(model), [(x, y)]
    agem.consolidate(loader)
    losses = {n: F.cross_entropy(model(x), y) for n in ("loss", "task_loss", "loss_a", "loss_b")}
    methods = {"agem": agem, "si": bs.continual.SI(model)}
    data = {"x": x, "y": y, "loader": loader, "tests": [loader]}
    return (
        {"model": model, "optimiser": torch.optim.SGD(model.parameters())} | losses | methods | data
    )


@pytest.mark.parametrize("name", PUBLIC)
def test_public_name_is_documented_and_its_example_runs(name):
    text = inspect.getdoc(PUBLIC[name])
    assert text
    given = for_sequences if name in (*bs.nn.__all__, "backend") else for_training
    for example in examples_in(text):
        names = for_a_stream() if name == "keep" else given()
        exec(example, names | {"torch": torch, "nn": nn, "F": F, "bs": bs})
