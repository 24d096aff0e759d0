"""The examples run as their pages say, and learn."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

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


def test_phenobarbital(tmp_path):
    pytest.importorskip("matplotlib")
    report = run("phenobarbital.py", "--steps=10", folder=tmp_path)
    constants, network = ([*map(float, line.split()[-4:])] for line in report.splitlines()[1:])
    assert constants[:2] == pytest.approx([0.00470, 0.984], rel=0.1)  # NONMEM's
    assert network[2] < constants[2]
    assert (tmp_path / "phenobarbital.png").stat().st_size


def test_bouncing_ball(tmp_path):
    pytest.importorskip("matplotlib")
    report = run("bouncing_ball.py", folder=tmp_path)
    assert last_number("learned", report) == pytest.approx(0.8, abs=2e-3)
    assert (tmp_path / "bouncing_ball.png").stat().st_size


def test_ewc_keeps_the_earlier_digits(tmp_path):
    pytest.importorskip("mlxtend")
    options = "--methods", "plain", "EWC", "--seeds", "1", "--epochs", "8"
    report = run("permuted_mnist.py", *options, folder=tmp_path)
    rows = {line.split()[0]: line.split() for line in report.splitlines()[1:]}
    forgetting = {name: float(row[-3]) for name, row in rows.items()}
    assert forgetting["EWC"] < forgetting["plain"] - 0.15
    assert last_number("EWC", report) > last_number("plain", report)
    assert (tmp_path / "permuted_mnist.png").stat().st_size
