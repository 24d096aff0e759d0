"""The quadratic programs' solutions, against the conditions of a minimum."""

import functools

import pytest
import torch

from backsweep.descent._quadratic import _gpu, _host


@pytest.mark.cpu_only
@pytest.mark.parametrize("width", [3, 60, 130, 2000])
@pytest.mark.parametrize("pivots", [0, _host._PIVOTS], ids=["interior point", "pivoting"])
def test_many_programs_meet_the_conditions_of_a_minimum(width, pivots, monkeypatch):
    monkeypatch.setattr(_host, "_PIVOTS", pivots)
    monkeypatch.setattr(_host, "_CPU_NUMBERS", 2**16)
    assert_minimises(_host.minimise_nonnegative, 100, width)


@pytest.mark.parametrize(
    ("width", "settings", "host_has_work"),
    [
        (200, {}, False),
        (24, {"_HOST_PROGRAMS": 48}, True),
        (24, {"_HOST_PROGRAMS": 0}, False),
        (24, {"_HOST_PROGRAMS": 0, "_PIVOTS": 2}, False),
        (24, {"_HOST_PROGRAMS": 0, "_PIVOTS": 2, "_INTERIOR_STEPS": 2}, True),
    ],
    ids=["one round", "then the host", "more rounds", "interior point", "all, then the host"],
)
def test_offloaded_programs_meet_them_too(width, settings, host_has_work, monkeypatch, device):
    left, finish = [], _host.minimise_nonnegative
    monkeypatch.setattr(
        _host, "minimise_nonnegative", lambda A, b, x: left.extend(b) or finish(A, b, x)
    )
    monkeypatch.setattr(_host, "_NUMBERS", 2**16)
    if "_PIVOTS" in settings:  # Poor guesses leave work for the last method.
        monkeypatch.setattr(_host, "WINDOWS", (2, 2))
    for name, value in {"_HOST_WORK": 0, "is_cuda": lambda _: True, **settings}.items():
        monkeypatch.setattr(_gpu, name, value)
    assert_minimises(functools.partial(_gpu.minimise_with, device), 48, width)
    assert bool(left) == host_has_work


def assert_minimises(minimise, count, width):
    rows = torch.nn.functional.normalize(torch.randn(count, width, dtype=torch.float64))
    cosines = rows @ rows.T
    matrix = cosines + 1e-9 * torch.eye(count)
    cosines[0].abs_()  # Its solution is zero.
    x = minimise(matrix, cosines)
    slack = x @ matrix + cosines
    assert x.min() >= 0
    assert x.minimum(slack).abs().max() < 1e-9
