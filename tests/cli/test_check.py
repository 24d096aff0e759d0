import json
import sys

import pytest

from backsweep.cli import main

pytestmark = pytest.mark.cpu_only

SOURCE = """
import torch
print("importing, café")
class Cut(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).detach()
x = torch.randn(3, 2)
def sound(): return torch.nn.Linear(2, 2), x
def listed(): return torch.nn.Bilinear(2, 2, 1), (x, x + 1)
def named(): return torch.nn.Linear(2, 2), {"input": x}
def both(): return torch.nn.Bilinear(2, 2, 1), (x,), {"input2": x + 1}
def faulty(): return Cut(2, 2), x
def raising(): return 1 / 0
def alone(): return torch.nn.Linear(2, 2)
def swapped(): return x, torch.nn.Linear(2, 2)
def frozen(): return torch.nn.Linear(2, 2).requires_grad_(False), x
def mismatched(): return torch.nn.Linear(5, 2), x
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my models").mkdir()
    (tmp_path / "my models" / "nets.py").write_text(SOURCE, "utf-8-sig", newline="\r\n")
    (tmp_path / "checked_nets.py").write_text(SOURCE, "utf-8")
    (package := tmp_path / "checked_package").mkdir()
    (package / "__init__.py").write_text(SOURCE, "utf-8")
    (package / "inner.py").write_text("import os; os.write(1, b'noise'); from . import both")
    (tmp_path / "broken.py").write_text("def f(:")
    (tmp_path / "exits.py").write_text("raise SystemExit(0)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))


@pytest.mark.parametrize(
    "target", ["my models/nets.py:sound", "checked_nets:listed", "checked_nets.py:named"]
)
def test_sound_model(target, capsys):
    assert main(["check", target]) == 0
    assert " passed, 0 failed" in capsys.readouterr().out


def test_what_was_skipped_is_listed(capsys):
    assert main(["check", "checked_nets.py:frozen"]) == 0
    assert "skipped: model.weight, model.bias" in capsys.readouterr().out


def test_failure_as_json(capsys):
    assert main(["check", "checked_nets.py:faulty", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["failures"][0]["module"] == "model (Cut)"


@pytest.mark.parametrize(("name", "code"), [("both", 0), ("missing", 2)])
def test_output_is_always_json(name, code, capfd):
    assert main(["check", f"checked_package/inner.py:{name}", "--json"]) == code
    assert json.loads(capfd.readouterr().out)["ok"] == (code == 0)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("checked_nets.py", "expected file.py:factory"),
        ("missing.py:sound", "there is no file missing.py"),
        ("missing:sound", "No module named 'missing'"),
        ("broken.py:f", "SyntaxError"),
        ("exits.py:f", "SystemExit"),
        ("checked_nets.py:x", "has no function x"),
        ("checked_nets.py:raising", "ZeroDivisionError at checked_nets.py:13"),
        ("checked_nets.py:alone", "but returned Linear"),
        ("checked_nets.py:swapped", "but returned (Tensor, Linear)"),
        ("checked_nets.py:mismatched", "model(*inputs) raised RuntimeError"),
    ],
)
def test_unusable_target(target, message, capsys):
    assert main(["check", target]) == 2
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err.splitlines()[-1]) == ("", True), printed.err
