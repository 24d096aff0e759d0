import io
import json
import re
import subprocess
import sys

import pytest
import torch
from rich.console import Console

import backsweep as bs
from backsweep.cli import _demo, _verified, main
from backsweep.cli._comparison import compare
from backsweep.cli._modes import MODES
from backsweep.cli._vowels import Utterances, load_vowels
from tests.manual import ROOT

ON_STRICT_DEVICE = f"""
import runpy, sys
sys.path.append({str(ROOT)!r})
from tests.strict_device import DEVICE
runpy.run_module("backsweep", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.unsampled
def test_demo_learns_and_every_mode_is_right(device, tmp_path):
    program = ["-c", ON_STRICT_DEVICE] if device.type == "strict" else ["-m", "backsweep"]
    command = [sys.executable, *program, "demo", "--device", str(device), "--plot"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    assert float(re.search(r"Test accuracy: (\S+)", result.stdout)[1]) >= 0.95
    assert "a last one of 14" in result.stdout
    for name in MODES:
        assert re.search(rf"{re.escape(name)} +(raises|\S+ ms) +\S+ ms", result.stdout)

    def numbers(pattern):
        return [float(each) for each in re.findall(pattern, result.stdout)]

    mean, upgrad = numbers(r"raises the loss of (\d+)")
    assert mean > upgrad == 0
    plain, kept = numbers(r"(\S+) on the first task")
    assert kept > plain + 0.15
    assert min(numbers(r"(\S+) on the second")) > 0.8
    assert numbers(r"fell from (\S+)")[0] > 3 * numbers(r"fell from \S+ to (\S+)")[0]
    figures = sorted(path.name for path in (tmp_path / "backsweep-demo").iterdir())
    assert figures == ["cell.png", "descent.png", "doses.png", "ewc.png", "stiff.png"]
    assert numbers(r"epochs: test accuracy (\S+)")[0] > 0.9
    differences = numbers(r"by (\de[-+]\d+)")
    assert len(differences) == 4
    assert max(differences) < 1e-4
    stiff, explicit = (int(n.replace(",", "")) for n in re.findall(r"took ([\d,]+)", result.stdout))
    assert explicit > 100 * stiff
    published = json.loads((ROOT / "tests/ode/published_values.json").read_text("utf-8"))
    row = next(row for row in published["sensitivities"]["robertson"]["rows"] if row["t"] == 40)
    assert numbers(r"A\(40\) = ([\d.]+)") == pytest.approx(row["y"][:1], rel=1e-4)
    slopes = re.search(r"log rates is (.*)", result.stdout)[1].split(", ")
    # SUNDIALS lists the two fast reactions in the other order.
    expected = [k * row["dy/dp"][i][0] for i, k in [(0, 0.04), (2, 3e7), (1, 1e4)]]
    assert list(map(float, slopes)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.cpu_only
def test_a_part_with_wrong_gradients_fails_and_says_so(device, monkeypatch):
    def with_half_the_gradient(self, frames, lengths):
        logits = self.by_loop(frames, lengths)
        return (logits + logits.detach()) / 2

    monkeypatch.setattr(_verified._CellModel, "forward", with_half_the_gradient)
    few = Utterances(*(each[:2] for each in load_vowels(device)[0]))
    console = Console(file=io.StringIO())
    assert not _demo._show(console, "cell", lambda: _verified.own_cell(few, few, few), None)
    assert "gradients by 5e-01\nWrong values" in console.file.getvalue()


def test_plot_says_at_once_what_it_lacks(capsys, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--plot", str(tmp_path / "file")])
    assert "Name another folder" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--plot", str(tmp_path)])
    assert "pip install matplotlib" in capsys.readouterr().err


def test_comparison_tells_wrong_values_from_right_ones(device):
    def wrong_in_torch(layer, x):
        return lambda: layer(x)[0] + (type(layer) is torch.nn.GRU)

    x = torch.randn(4, 2, device=device)
    theirs, ours = compare(wrong_in_torch, bs.nn.GRU(2, 3, device=device), x)
    assert theirs == "wrong values"
    assert ours > 0


def test_comparison_checks_without_tf32_and_times_with_it(tf32, device):
    seen = []

    def mode(layer, x):
        return lambda: seen.append(torch.backends.cudnn.allow_tf32) or layer(x)[0]

    compare(mode, bs.nn.GRU(2, 3, device=device), torch.randn(4, 2, device=device))
    assert seen[1:3] == [False, False]  # after the reference
    assert all(seen[3:])


def test_data_is_whole(device):
    train, test = load_vowels(device)
    assert (train.frames.shape, test.frames.shape) == ((270, 26, 12), (370, 29, 12))
    assert (train.lengths.sum(), test.lengths.sum()) == (4274, 5687)
    assert train.speakers.bincount().tolist() == [30] * 9


def test_info(capsys, device, monkeypatch):
    monkeypatch.setenv("BACKSWEEP_CACHE_DIR", "elsewhere")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert torch.__version__ in output
    assert re.search(rf"{device} .*back end: \w+", output)
    assert re.search(r"kernel cache +elsewhere", output)


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta", ""])
def test_device_that_does_not_work(name, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--device", name])
    assert f"{name!r} is not a device" in capsys.readouterr().err


def test_no_command_shows_help(capsys):
    assert main([]) == 0
    assert "demo" in capsys.readouterr().out
