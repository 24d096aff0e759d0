"""One system without a batch axis, and rows that are not independent."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from backsweep import ode
from tests.ode.test_faults import approx, grad

KICK = ode.PeriodicCallback(0.5, lambda t, u: u)


@pytest.mark.parametrize("batched", [True, False])
def test_two_compartments_as_scipy_has_them(batched, sensitivity, either_path, device):
    k = torch.tensor(1.5, device=device, requires_grad=True)
    field = lambda t, u: torch.stack([-k * u[0], k * u[0] - 0.1 * u[1]])  # noqa: E731
    options = {"saveat": [0.5, 1], "batched": batched, "sensitivity": sensitivity}
    sol = ode.solve(field, k.new_tensor([100, 0]), (0, 1), **options)
    exact = 100 * k / (k - 0.1) * (math.exp(-0.1) - (-k).exp())
    assert [sol.ys[1, 1].item(), *grad(sol.u_final[1], k)] == approx(
        [exact.item(), *grad(exact, k)], 1e-3
    )
    assert sol.ys.shape == (2, 2)
    assert sol.status.shape == sol.t_final.shape == sol.stats.steps.shape == (2,) * batched


def test_nothing_has_a_batch_axis(either_path, tensor):
    amounts, seen = tensor([[1.0, 2.0], [3.0, 4.0]]), set()

    def dose(t, u, amount):
        seen.add((t.shape, amount.shape))
        return {"x": u["x"] + amount, "clock": u["clock"]}

    callbacks = [
        ode.PresetTimeCallback([1, 2], dose, amounts),
        ode.ContinuousCallback(lambda t, u: u["clock"] - 2.5, terminal=True),
        ode.DiscreteCallback(lambda t, u: u["clock"] > 9, lambda t, u: u, [1.5]),
    ]
    u0 = {"x": tensor([0.0, 0.0]), "clock": tensor(0.0)}
    field = lambda t, u: {"x": -u["x"], "clock": 1 + 0 * t}  # noqa: E731
    sol = ode.solve(field, u0, (0, 9), saveat=[0.5, 3], callbacks=callbacks, batched=False)
    exact = amounts[0] * math.exp(-1.5) + amounts[1] * math.exp(-0.5)
    torch.testing.assert_close(sol.u_final["x"], exact, rtol=1e-4, atol=0)
    assert seen == {((), (2,))}
    assert (sol.valid.tolist(), sol.events.callback.tolist()) == ([True, False], [0, 0, 1])
    assert (sol.ys["clock"].shape, sol.events.after["x"].shape) == ((2,), (3, 2))


def test_coupling_that_is_zero_for_now(either_path, tensor):
    weight = tensor(0.0)
    field = lambda t, u: weight * u.flip(0) - u * rates  # noqa: E731
    rates = tensor([20.0, 0.5], False)
    end = ode.solve(field, tensor([1.0, 0.0], False), (0, 2)).u_final
    assert grad(end[1], weight) == approx([(math.exp(-1) - math.exp(-40)) / 19.5], 1e-3)


def test_time_broadcast_along_the_features(tensor):
    rate = tensor([[1.0], [5.0]], False)
    end = ode.solve(lambda t, u: -t * u * rate, torch.ones(2, 2).to(rate), (0, 1)).u_final
    torch.testing.assert_close(end, (-rate / 2).exp().expand(2, 2), rtol=1e-4, atol=0)


def test_coupled_rows_with_their_own_saves_and_a_stiff_solver(tensor):
    times = tensor([[0.5, 0.1], [math.nan, 0.7]], False)
    options = {"saveat": times, "solver": ode.Kvaerno5()}
    sol = ode.solve(lambda t, u: u.mean() - u, tensor([2.0, 0.0]), (0, 1), **options)
    exact = (1 + times.new_tensor([1, -1]) * (-times).exp()).nan_to_num()
    torch.testing.assert_close(sol.ys, exact, rtol=1e-4, atol=0)
    assert torch.equal(sol.valid, ~times.isnan())


def one_pair(t, u):
    slope = -u
    slope[5] += u[2]
    return slope


def decided_for_all(t, u):
    return u if (t < 0.5).all() else -u


MIXING = {
    "one pair": one_pair,
    "behind a where": lambda t, u: torch.where(t[:, None] > 9, u.mean(0), u),
    "behind a relu": lambda t, u: (u.roll(1, 0) - 9).relu(),
    "through a mask": lambda t, u: (u > 9).double().mean(0) * u,
    "through a sign": lambda t, u: u.sign().flip(0),
    "the first time": lambda t, u: u * t[0],
    "one switch for all": lambda t, u: u * (u.max() > 9),
    "an if": decided_for_all,
    "batch norm": lambda t, u: nn.functional.batch_norm(u, None, None, training=True),
    "numpy": lambda t, u: torch.as_tensor(np.roll(u.numpy(force=True), 1, 0)).to(u),
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_mix_and_have_callbacks_are_refused(name, device):
    u0 = torch.zeros(7, 2, dtype=torch.float64, device=device)
    with pytest.raises(ValueError, match=r"7 independent samples.*f mixes them.*batched=False"):
        ode.solve(MIXING[name], u0, (0, 1), callbacks=KICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"span": (0, [1.0, 2.0])}, "own span.*f mixes"),
        (
            {"f": lambda t, u: u, "callbacks": ode.PeriodicCallback(0.5, lambda t, u: u.flip(0))},
            "affect",
        ),
        ({"callbacks": ode.ContinuousCallback(lambda t, u: u[0])}, "batched=False"),
    ],
)
def test_other_refusals(options, message, tensor):
    arguments = {"f": lambda t, u: u.flip(0), "u0": tensor([1.0, 2.0]), "span": (0, 1)}
    with pytest.raises(ValueError, match=message):
        ode.solve(**arguments | options)


def masked(t, u):
    slope = torch.zeros_like(u)
    slope[u > 0.3] = -u[u > 0.3]
    return slope


def independent(device):
    ids, w = torch.arange(4, device=device), torch.rand(4, 4, 4, device=device)
    table, norm = nn.Embedding(4, 4, device=device), nn.LayerNorm(4, device=device)
    conv = nn.Conv1d(1, 1, 3, padding=1, device=device)
    return [
        lambda t, u: table(ids) * u,
        lambda t, u: torch.einsum("bij,bj->bi", w, u),
        lambda t, u: (w[0] @ u.T).T,
        lambda t, u: norm(u).softmax(1),
        lambda t, u: conv(u[:, None])[:, 0],
        lambda t, u: u.gather(1, ids[:, None]) - u,
        lambda t, u: w[ids, (3 * t).long()],
        lambda t, u: u.sort(1).values.cumsum(1) / 9,
        lambda t, u: -u if u.isfinite().all() else u,
        lambda t, u: torch.as_tensor(np.sin(u.numpy(force=True))).to(u),
        lambda t, u: torch.stack([u[:, i] * (t > 0.1 * i) for i in range(4)], 1),
        masked,
        lambda t, u: torch.distributions.Normal(u, 1.0).log_prob(t[:, None]).exp(),
    ]


@pytest.mark.parametrize("case", range(13))
def test_independent_rows_are_not_refused(case, device):
    field, u0 = independent(device)[case], torch.rand(4, 4, device=device) + 0.1
    with torch.no_grad():
        found = ode.solve(field, u0, (0, 1), callbacks=KICK).u_final
        u, h = u0, 1e-3
        for step in range(1000):
            u = u + h * field(torch.full_like(u[:, 0], (step + 0.5) * h), u)
    torch.testing.assert_close(found, u, rtol=1e-2, atol=1e-2)
