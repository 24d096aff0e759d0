"""The examples run as their pages say, and learn."""

import importlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.ranks import LOOPBACK, needs_gloo

EXAMPLES = Path(__file__).parent.parent / "examples"

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]


def run(name, *arguments, folder, launcher=()):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    if "PYTHONPATH" in environment:
        paths = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in paths)
    command = [sys.executable, *launcher, EXAMPLES / name, *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def last_number(label, report):
    return float(re.search(rf"^{label}.* (\S+)$", report, re.MULTILINE)[1])


def test_multi_target(tmp_path):
    pytest.importorskip("matplotlib")
    report = run("multi_target.py", "--steps=80", "--seeds=1", folder=tmp_path)
    assert last_number("training, last, UPGrad", report) < 0.85  # A constant has 1.
    assert last_number("series opposes, UPGrad", report) > 0
    assert last_number("update opposes, UPGrad", report) == 0
    assert (tmp_path / "multi_target.png").stat().st_size


@needs_gloo
def test_several_processes_give_the_result_of_one(tmp_path):
    def error(processes):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torchrun = f"-m torch.distributed.run --nproc-per-node={processes} --master-port={port}"
        report = run("several_processes.py", folder=tmp_path, launcher=torchrun.split())
        return last_number("mean squared error", report)

    assert error(2) == pytest.approx(error(1), abs=2e-4)  # It prints four decimals.


def test_streaming(tmp_path):
    report = run("streaming.py", folder=tmp_path)
    assert last_number("GRU", report) < last_number("last quarter", report)


def test_japanese_vowels(tmp_path):
    strict = "-W", "error::UserWarning"  # which a SlowPathWarning is
    report = run("japanese_vowels.py", "--steps=30", folder=tmp_path, launcher=strict)
    assert min(last_number("minGRU", report), last_number("LRU", report)) > 0.5  # Chance has 0.11.
    assert "no epsilon is claimed" in report or 0 < last_number("epsilon", report) < 5


def test_neural_cde(tmp_path):
    strict = "-W", "error::UserWarning"  # which a SlowPathWarning is
    report = run("neural_cde.py", "--epochs=5", folder=tmp_path, launcher=strict)
    assert last_number("test accuracy", report) > 0.75  # The commonest speaker has 0.24.


def test_spiking_network(tmp_path):
    pytest.importorskip("matplotlib")
    strict = "-W", "error::UserWarning"  # which a SlowPathWarning is
    report = run("spiking_network.py", "--steps=70", folder=tmp_path, launcher=strict)
    assert last_number("before training", report) < 0.5  # Chance has 0.33.
    assert last_number("after training", report) > 0.6
    assert (tmp_path / "spiking_network.png").stat().st_size


def test_phenobarbital(tmp_path):
    pytest.importorskip("matplotlib")
    report = run("phenobarbital.py", "--steps=10", folder=tmp_path)
    constants, network = ([*map(float, line.split()[-4:])] for line in report.splitlines()[1:])
    assert constants[:2] == pytest.approx([0.00470, 0.984], rel=0.1)  # NONMEM's
    assert network[2] < constants[2]
    assert (tmp_path / "phenobarbital.png").stat().st_size


def test_mixed_effects_reproduces_nonmem(tmp_path):
    pytest.importorskip("matplotlib")
    strict = "-W", "error::UserWarning"  # which a SlowPathWarning is
    report = run("mixed_effects.py", folder=tmp_path, launcher=strict)
    assert last_number("Laplace", report) == pytest.approx(585.992, abs=2e-3)
    assert last_number("FOCE-I", report) == pytest.approx(last_number("NONMEM", report), abs=2e-3)
    for label in "estimate", "sandwich SE":
        rows = re.findall(rf"^  {label}(.*)", report, re.MULTILINE)
        laplace, foce, nonmem = ([*map(float, row.split())] for row in rows)
        assert foce == pytest.approx(nonmem, rel=3e-3)
        assert laplace == pytest.approx(nonmem, rel=0.02 if label == "estimate" else 0.08)


def closed_form_laplace(infants, p):
    """Each infant's objective, from a sum of exponentials and its derivatives written out."""
    hours, dose, weight, apgar, measured = (column.T.nan_to_num() for column in infants)
    lag = hours[:, :, None] - hours[:, None]
    volume = p[1] * weight[:, :1] * (1 + p[2] * (apgar[:, :1] < 5))
    rate, omega, sigma = p[0] * weight[:, :1] / volume, p[3:5], p[5]
    seen, eta = measured > 0, p.new_zeros(len(hours), 2)
    of_rate, of_volume = p.new_tensor([1, -1]), p.new_tensor([0, 1])  # d log / dη
    for iteration in range(30):
        decay = (rate * (eta @ of_rate).exp()[:, None])[..., None] * lag.clamp(min=0)
        left = dose[:, None] * (lag > 0) * (-decay).exp()
        amount = left.sum(2).where(seen, 1)
        first = -(left * decay).sum(2) / amount  # derivatives of log amount in log rate
        second = (left * decay**2).sum(2) / amount + first - first**2
        level = amount / volume / eta[:, 1:].exp()
        ratio, slopes = measured / level, first[..., None] * of_rate - of_volume
        joint = (seen * ((sigma * level**2).log() + (ratio - 1) ** 2 / sigma)).sum(1)
        joint += (omega.log() + eta**2 / omega).sum(1)
        # Half the first and second derivatives of a row's term, in log level.
        d1, d2 = seen * (1 - ratio * (ratio - 1) / sigma), seen * ratio * (2 * ratio - 1) / sigma
        if iteration < 15:  # Fisher scoring at first, as the Hessian is indefinite far from a mode.
            d2, second = seen * (1 / sigma + 2), 0
        gradient = (d1[..., None] * slopes).sum(1) + eta / omega
        hessian = slopes.mT @ (d2[..., None] * slopes) + (1 / omega).diag()
        hessian += (d1 * second).sum(1)[:, None, None] * of_rate.outer(of_rate)
        step = torch.linalg.solve(hessian, gradient)
        eta -= step.clamp(-0.1, 0.1)
    assert step.abs().max() < 1e-12
    return joint + hessian.logdet()


def test_mixed_effects_has_the_derivatives_of_the_closed_form(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("mixed_effects")
    infants = example.Infants(*(column.double() for column in example.read_infants()))
    point = torch.tensor(example.NONMEM_ESTIMATES, dtype=torch.float64)  # off Laplace's minimum

    def differences(f, p):
        return torch.stack([(f(p + h) - f(p - h)) / (2 * h.sum()) for h in 1e-4 * point.diag()], -1)

    def gradients(p):
        return differences(lambda p: closed_form_laplace(infants, p), p)

    values, scores = closed_form_laplace(infants, point), gradients(point) / 2
    covariance = differences(lambda p: gradients(p).sum(0) / 2, point).inverse()
    sandwich = covariance @ scores.T @ scores @ covariance

    p = point.repeat(len(values), 1).requires_grad_()
    found = example.objective(infants, p)
    torch.testing.assert_close(found, values, rtol=0, atol=1e-6)
    (gradient,) = torch.autograd.grad(found.sum(), p)
    torch.testing.assert_close(gradient * point, 2 * scores * point, rtol=0, atol=1e-5)
    expected = values.sum(), sandwich.diag().sqrt(), covariance.diag().sqrt()
    torch.testing.assert_close(example.summarise(infants, point), expected, rtol=1e-5, atol=0)


def test_bouncing_ball(tmp_path):
    pytest.importorskip("matplotlib")
    report = run("bouncing_ball.py", folder=tmp_path)
    assert last_number("learned", report) == pytest.approx(0.8, abs=2e-3)
    assert (tmp_path / "bouncing_ball.png").stat().st_size


def test_replay_keeps_the_earlier_classes(tmp_path):
    pytest.importorskip("mlxtend")
    options = "--methods", "Replay", "--seeds", "1", "--epochs", "3"
    report = run("split_mnist.py", *options, folder=tmp_path)
    assert last_number("Replay", report) > 0.75  # The last two digits alone have 0.2.
    assert (tmp_path / "split_mnist.png").stat().st_size


def test_ewc_keeps_the_earlier_digits(tmp_path):
    pytest.importorskip("mlxtend")
    options = "--methods", "plain", "EWC", "--seeds", "1", "--epochs", "8"
    report = run("permuted_mnist.py", *options, folder=tmp_path)
    rows = {line.split()[0]: line.split() for line in report.splitlines()[1:]}
    forgetting = {name: float(row[-3]) for name, row in rows.items()}
    assert forgetting["EWC"] < forgetting["plain"] - 0.15
    assert last_number("EWC", report) > last_number("plain", report)
    assert (tmp_path / "permuted_mnist.png").stat().st_size
