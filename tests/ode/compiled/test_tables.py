"""Searching and indexing by data in a compiled solve, against the eager one."""

import logging

import pytest
import torch
from torch.nn import functional

import backsweep as bs
from backsweep import ode

pytestmark = pytest.mark.on_default_device

BATCH = 19
KNOTS = torch.linspace(0.1, 0.9, 6, dtype=torch.float64)
OWN_KNOTS = KNOTS + torch.linspace(0, 0.05, BATCH)[:, None]


@pytest.fixture(autouse=True)
def knots_on(device, monkeypatch):
    for name in "KNOTS", "OWN_KNOTS":
        monkeypatch.setitem(globals(), name, globals()[name].to(device))


def slot(t):
    return torch.searchsorted(KNOTS, t, right=True)


# Each reads [B, 2] from a table [7, B, 2].
READS = {
    "shared rows": lambda table, t, u: table[:, 0][slot(t)],
    "own rows": lambda table, t, u: table[slot(t) - 1, torch.arange(BATCH)],
    "gather": lambda table, t, u: table.permute(1, 2, 0).gather(
        2, torch.searchsorted(OWN_KNOTS, torch.stack([t, t / 2], 1))[..., None]
    )[..., 0],
    "index_select": lambda table, t, u: table[:, 0].T.index_select(1, (5 * t).long()).T,
    "embedding": lambda table, t, u: functional.embedding(
        torch.bucketize(t, KNOTS), table[:, 1], 2
    ),
    "by the state": lambda table, t, u: table[:, 0, 0][torch.searchsorted(KNOTS, u)].abs(),
    "integers": lambda table, t, u: table[:, 0][
        torch.tensor([3, 1, 4, 1, 5, 2, 6]).to(t.device)[slot(t)]
    ],
    "the state": lambda table, t, u: u.gather(1, slot(t)[:, None] % 2) * table[0],
    "its own knots": lambda table, t, u: table[0] * torch.searchsorted(u.exp().cumsum(1), 3 * u),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", READS)
def test_values_and_gradients(name, threads):
    threads(2)
    table = torch.randn(7, BATCH, 2, dtype=torch.float64, requires_grad=True)
    u0 = torch.rand(BATCH, 2, dtype=torch.float64, requires_grad=True)
    solver = ode.Tsit5() if name in ("shared rows", "own rows") else ode.Heun(0.0313)

    def results(compile):
        def field(t, u):
            return READS[name](table, t, u) * u.cos()

        sol = ode.solve(field, u0, (0, 1), solver=solver, rtol=1e-9, atol=1e-11, compile=compile)
        assert sol.stats.compiled == compile
        return sol.u_final, *torch.autograd.grad(sol.u_final.sin().sum(), (table, u0))

    torch.testing.assert_close(results(True), results(False))


def changed_after_the_read(table, i):
    read = (copy := table * i)[i]
    copy.mul_(2)
    return read[0]


# Each reads [2] from a table [7, 3, 2], by an index without axes. The last two do not compile.
SINGLE_READS = {
    "first axis": lambda table, i: table[i][0],
    "last axis": lambda table, i: table.permute(2, 1, 0)[..., 1, None, i][:, 0],
    "a computed table": lambda table, i: (table * i)[i, :2, 1],
    "beside a list": lambda table, i: table[i, :, [0, 1]][1],
    "changed in place": changed_after_the_read,
}


@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("ignore::backsweep.SlowPathWarning")
@pytest.mark.parametrize("name", SINGLE_READS)
def test_an_unbatched_solve_reads_by_one_index(name):
    widths = torch.diff(KNOTS, prepend=KNOTS.new_zeros(1), append=KNOTS.new_ones(1))

    def field(t, u):
        return SINGLE_READS[name](table, slot(t))

    for _ in range(2):  # The second time under guards.
        table = torch.randn(7, 3, 2, dtype=torch.float64, requires_grad=True)
        sol = ode.solve(field, KNOTS.new_zeros(2), (0, 1), batched=False, compile=True)
        assert sol.stats.compiled == (name in list(SINGLE_READS)[:3])
        exact = sum(width * SINGLE_READS[name](table, i) for i, width in enumerate(widths))
        found, expected = (
            (x, *torch.autograd.grad(x.sin().sum(), table)) for x in (sol.u_final, exact)
        )
        torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_another_length_compiles_nothing(caplog):
    def final(count):
        x = ode.Interpolation(torch.linspace(0, 1, count), torch.ones(count, requires_grad=True))
        sol = ode.solve(lambda t, u: x(t), torch.zeros(2), (0, 1), compile=True)
        sol.u_final.sum().backward()
        return sol.u_final

    final(5)
    with caplog.at_level(logging.INFO, "backsweep"):
        caplog.clear()
        torch.testing.assert_close(final(500), torch.ones(2), rtol=1e-4, atol=0)
    assert not caplog.records


@pytest.mark.slow
def test_an_index_out_of_range_fails_the_sample():
    table, options = torch.ones(3), {"solver": ode.Euler(0.5), "compile": True}
    with pytest.raises(ode.SolveError, match=r"Sample 1 failed at t = 3.*range of each index"):
        ode.solve(lambda t, u: table[t.long()], torch.zeros(2), (0, [2, 5]), **options)

    tested = ode.DiscreteCallback(lambda t, u: table[t.long()] > 0, lambda t, u: u, [1])
    with pytest.warns(bs.SlowPathWarning, match="out of range"):
        ode.solve(lambda t, u: u, torch.zeros(2), (0, 2), callbacks=tested, **options)
