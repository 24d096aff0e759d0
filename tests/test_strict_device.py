"""The strict device keeps CUDA's rules, and counts what it should."""

import copy
import threading

import pytest
import torch
from torch import nn

import backsweep as bs
from tests.oracle import assert_matches, flatten, gradients
from tests.strict_device import counted

pytestmark = pytest.mark.strict_only


def assign(x, index, value):
    x.clone()[index] = value


WAITS = {
    "item": lambda x: x[0, 0].item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "tensor": lambda x: torch.tensor([1.0], device=x.device),
    "index on the host": lambda x: x[torch.tensor([0])],
    "mask": lambda x: x[x > 0],
    "assignment through a mask": lambda x: assign(x, x > 0, x[0]),
    "nonzero": torch.nonzero,
    "unique": torch.unique,
    "inv": torch.linalg.inv,
    "solve": lambda x: torch.linalg.solve(x, x),
    "cholesky": torch.linalg.cholesky,
    "eigh": torch.linalg.eigh,
    "svd": torch.linalg.svdvals,
    "synchronize": lambda x: torch.accelerator.synchronize(),
}
NO_WAITS = {
    "product": lambda x: x @ x * torch.tensor(2.0),
    "non-blocking copy": lambda x: torch.ones(2).to(x.device, non_blocking=True),
    "masked fill": lambda x: assign(x, x > 0, 0.0),
    "inv_ex": torch.linalg.inv_ex,
    "solve_ex": lambda x: torch.linalg.solve_ex(x, x),
    "cholesky_ex": torch.linalg.cholesky_ex,
}


@pytest.mark.parametrize("name", [*WAITS, *NO_WAITS])
def test_waits(name, device):
    x = torch.eye(2, device=device)
    with counted() as counts:
        (WAITS | NO_WAITS)[name](x)
    assert counts.waits.total() == (name in WAITS), counts.waits
    assert all(line.startswith("test_strict_device.py:") for line in counts.waits)


def test_views_and_allocations_are_not_launches(device):
    x = torch.ones(2, 3, device=device)
    with counted() as counts:
        torch.empty_like(x.t().unsqueeze(0)[..., 1:].sin().cos())
    assert counts.launches == 2


def test_devices_do_not_mix(device):
    x = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="device type for generator"):
        x.normal_(generator=torch.Generator())
    generator = torch.Generator(device).manual_seed(1)
    drawn = [x.normal_(generator=generator).tolist() for _ in range(2)]
    assert drawn[0] == x.normal_(generator=generator.manual_seed(1)).tolist() != drawn[1]


def test_backward_runs_on_another_thread(device):
    x, threads = torch.ones(2, device=device, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads != [threading.get_ident()]


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_stock_layers_have_the_values_of_the_cpu(kind, enabled, monkeypatch, device):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", enabled)
    layer = kind(2, 3, 2, batch_first=True, bidirectional=True, dropout=1.0).double()
    x = torch.randn(3, 4, 2).double()

    def run(device):
        twin = copy.deepcopy(layer).to(device)
        results = flatten(twin(x.to(device)))
        loss = sum(result.sin().sum() for result in results)
        return [t.cpu() for t in (*results, *torch.autograd.grad(loss, twin.parameters()))]

    assert_matches(run(device), run("cpu"))


def test_stock_layers_have_the_gaps_of_cudnn(device):
    y, _ = nn.LSTM(2, 3, device=device).eval()(torch.randn(4, 3, 2, device=device))
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["auto", "triton"])
def test_launches_of_a_layer_do_not_depend_on_its_steps(name, device):
    layer, launches = bs.nn.LSTM(2, 3, device=device), set()
    for steps in 3, 9:
        with bs.backend(name), counted() as counts:
            gradients(flatten(layer(torch.ones(steps, 3, 2, device=device))), layer.parameters())
        launches.add(counts.launches)
    assert len(launches) == 1
