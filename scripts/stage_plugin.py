"""The pytest plug-in of `check_gpu.py`: one stage's tests, shuffled, each reported as it ends."""

import os
import random
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest

_VENDOR = (
    "tests/test_reported_failures.py",
    "tests/nn/dispatch/test_vendor.py",
    "tests/nn/test_cuda.py",
    "tests/descent/",
    "tests/per_sample/",
)
_TRITON = "tests/kernels/"


def stage_of(item: pytest.Item) -> str:
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if item.get_closest_marker("generates_kernels"):
        return "compiled"
    if backend == "triton" or item.nodeid.startswith(_TRITON):
        return "triton"
    return "vendor" if backend == "vendor" or item.nodeid.startswith(_VENDOR) else "rest"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--stage", choices=["vendor", "compiled", "triton", "rest"])
    parser.addoption("--summary", type=Path, help="a Markdown file, written after every test")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(config.getoption("--summary")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Order the tests so that a run that is cut short has met as many functions as it could."""
    chosen = [item for item in items if config.getoption("--stage") in (None, stage_of(item))]
    random.Random(0).shuffle(chosen)  # Every worker must arrive at the same order.
    seen: Counter[str] = Counter()

    def turn(item: pytest.Item) -> int:
        function = item.nodeid.partition("[")[0]
        seen[function] += 1
        return seen[function]

    items[:] = sorted(chosen, key=turn)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown() -> Iterator[None]:
    """End a worker whose CUDA context is lost, or all its later tests would fail too."""
    try:
        return (yield)
    finally:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                os._exit(1)


class Summary:
    """Keeps the counts on disk, and prints each failure at once, in case the run is killed."""

    def __init__(self, path: Path) -> None:
        self._path, self._total = path, 0
        self._outcomes: dict[str, str] = {}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._total = len(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._total += 1
            self._note(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def _note(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
        self._outcomes[report.nodeid] = report.outcome
        counts = Counter(self._outcomes.values())
        counts["not reached"] = self._total - len(self._outcomes)
        line = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if count > 0)
        failed = (name for name, outcome in self._outcomes.items() if outcome == "failed")
        listed = "".join(f"\n- `{name}`" for name in sorted(failed))
        self._path.write_text(f"Tests: {line}.\n{listed}", encoding="utf-8")
