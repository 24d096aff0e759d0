"""`scripts/check_gpu.py`, on a checkout with a few tests and one benchmark."""

import re
import shutil
import subprocess
import sys

import pytest
import torch

from scripts import check_gpu, stage_plugin

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="The script needs process groups."),
]

TESTS = """
import pytest

@pytest.mark.parametrize("backend", ["vendor", "triton", "reference"])
def test_it(backend):
    assert backend != "vendor"

@pytest.mark.generates_kernels
def test_compiled():
    pass
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Return a function that runs the script there, and returns its status and its page."""
    (tmp_path / "scripts").mkdir()
    shutil.copy(check_gpu.ROOT / "scripts" / "stage_plugin.py", tmp_path / "scripts")
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "benchmarks.py").write_text("import sys; print('## Table of', sys.argv[4])")
    monkeypatch.setattr(check_gpu, "ROOT", tmp_path)
    monkeypatch.setattr(check_gpu, "_DESCRIBE", "print('- Hardware: any')")
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")

    def check(*options):
        arguments = ["", "--device=cpu", f"--output={tmp_path / 'out'}", *options]
        monkeypatch.setattr(sys, "argv", arguments)
        return check_gpu.main(), (tmp_path / "out" / "cpu.md").read_text()

    return check


def test_stages_run_in_order_whatever_earlier_ones_say(check, tmp_path):
    status, page = check()
    assert status == 1
    assert re.findall(r"(?s)## Stage `(\w+)`.*?Outcome: (\w+).*?\n\n(.*?)\n", page) == [
        ("reported", "passed", "### Table of failures"),
        ("vendor", "failed", "Tests: 1 failed."),
        ("benchmarks", "passed", "### Table of accelerator"),
        ("compiled", "passed", "Tests: 1 passed."),
        ("compiled_speed", "passed", "### Table of gpu_kernels.speed"),
        ("triton", "passed", "Tests: 1 passed."),
        ("rest", "passed", "Tests: 1 passed."),
    ]
    assert "- `test_it.py::test_it[vendor]`" in page
    assert "assert 'vendor' != 'vendor'" in (tmp_path / "out" / "cpu.log").read_text()


def test_paths_of_the_stages_exist():
    paths = *stage_plugin._VENDOR, stage_plugin._TRITON
    assert [path for path in paths if not (check_gpu.ROOT / path).exists()] == []


def test_one_stage_leaves_the_results_of_the_others(check):
    assert re.findall("Stage `(.*)`", check("--stage=benchmarks")[1]) == ["benchmarks"]
    for _ in range(2):
        status, page = check("--stage=reported")
        assert (status, re.findall("Stage `(.*)`", page)) == (0, ["reported", "benchmarks"])


def test_results_are_on_the_page_before_a_stage_ends(check, tmp_path):
    (tmp_path / "benchmarks.py").write_text(
        "import pathlib, time\n"
        "print('first table', flush=True)\n"
        "page = pathlib.Path('out/cpu.md')\n"
        "while not (page.exists() and 'first table' in page.read_text()): time.sleep(0.05)\n"
    )
    assert check("--stage=reported", "--minutes=1")[0] == 0


def test_stage_that_outlasts_its_time_is_ended(check, tmp_path, monkeypatch):
    monkeypatch.setattr(check_gpu, "GRACE", 0.1)
    (tmp_path / "benchmarks.py").write_text(
        "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    )
    status, page = check("--stage=reported", "--stage=benchmarks", "--minutes=0.02")
    assert (status, page.count("Outcome: ran out of time")) == (1, 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu(tmp_path):
    command = [sys.executable, check_gpu.__file__, "--output", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "a build of torch that can use cuda" in " ".join(result.stderr.split())
