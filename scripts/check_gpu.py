"""Test and time backsweep on a GPU, offline, in stages that learn the most first."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
GRACE = 5  # seconds that a process gets to end by itself


class Stage(NamedTuple):
    title: str
    share: float  # of the time. What a stage leaves over is shared among the later ones.
    tables: Sequence[str] = ()  # for `python -m benchmarks --only`. Without any it runs tests.


HEADLINES = (
    "accelerator",
    "per_sample.gradients",
    "descent.per_sample_steps",
    "descent.per_task_steps",
    "per_sample.reductions",
    "continual",
)
STAGES = {
    "reported": Stage("the five reported failures", 1, ["failures"]),
    "vendor": Stage("the vendor route, descent and the tape", 2),
    "benchmarks": Stage("the headline benchmarks", 3, HEADLINES),
    "compiled": Stage("compiled solves and cells", 2),
    "compiled_speed": Stage("their speed goals", 2, ["gpu_kernels.speed"]),
    "triton": Stage("the Triton kernels", 2),
    "rest": Stage("the other tests, shuffled", 2),
}

_DESCRIBE = """
import sys, torch
from backsweep.cli._info import describe, versions
device = torch.zeros(1, device=sys.argv[1]).device
print("- Hardware:", describe(device))
print("- Software:", ", ".join(f"{k} {v}" for k, v in versions().items() if v != "not installed"))
"""


def environment(**variables: str) -> dict[str, str]:
    paths = os.pathsep.join([str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**os.environ, "PYTHONPATH": paths, **variables}


def run(
    arguments: Sequence[str],
    deadline: float,
    output: Path,
    log: Path,
    meanwhile: Callable[[], object] = lambda: None,
    **variables: str,
) -> str:
    """Run a Python module, calling `meanwhile` every second, and return how it ended."""
    with output.open("ab") as stdout, log.open("ab") as stderr:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env=environment(**variables),
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return "failed" if process.wait(min(left, 1)) else "passed"
            meanwhile()
        return "ran out of time"
    finally:
        stop(process)


def stop(process: subprocess.Popen[bytes]) -> None:
    """End `process` and its workers."""
    if process.poll() is None:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Page:
    """The results, a section for each stage. Stages that are not run keep what they had."""

    def __init__(self, path: Path) -> None:
        self._path = path
        old = path.read_text("utf-8") if path.exists() else ""
        found = re.finditer(r"(?ms)^## Stage `(\w+)`.*?(?=^## Stage `|\Z)", old)
        self.sections = {match[1]: match[0].strip() for match in found}

    def write(self, name: str, body: str) -> None:
        self.sections[name] = f"## Stage `{name}`: {STAGES[name].title}\n\n{body.strip()}"
        head = (
            f"# Results: {self._path.stem}\n\n"
            "Written by `python scripts/check_gpu.py`. `docs/performance.md` has the method."
        )
        sections = (self.sections[stage] for stage in STAGES if stage in self.sections)
        self._path.write_text("\n\n".join([head, *sections]) + "\n", encoding="utf-8")


def run_stage(name: str, device: str, seconds: float, page: Page, machine: str, log: Path) -> str:
    """Run a stage in a process of its own, keeping its section of `page` up to date."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.md")
        results.touch()

        def report(outcome: str = "did not finish") -> None:
            body = re.sub(r"(?m)^## ", "### ", results.read_text("utf-8", "replace"))
            took = f"- Outcome: {outcome}, after {time.monotonic() - start:.0f} s"
            page.write(name, f"{machine}{took}\n\n{body}")

        if tables := STAGES[name].tables:
            command = ["benchmarks", f"--device={device}", f"--output={folder}", "--only", *tables]
            outcome = run(command, start + seconds, results, log, report)
        else:
            command = ["pytest", "-p", "scripts.stage_plugin", f"--stage={name}"]
            command += [f"--device={device}", f"--summary={results}", f"--basetemp={folder}/tests"]
            command += ["-q", "--tb=short", "--no-summary", "--color=no"]
            command += ["-n", "auto", "--maxprocesses=14", "--maxschedchunk=4"]
            outcome = run(command, start + seconds, log, log, report, OMP_NUM_THREADS="1")
        report(outcome)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    stages = "; ".join(f"{name}: {stage.title}" for name, stage in STAGES.items())
    parser.add_argument("--stage", choices=STAGES, action="append", help=f"default: all. {stages}")
    parser.add_argument("--minutes", type=float, default=9.5, help="in all; default: %(default)s")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "results", help="a folder")
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error(f"--minutes must be positive, not {options.minutes}.")
    end, device = time.monotonic() + 60 * options.minutes, options.device
    probe = [sys.executable, "-c", _DESCRIBE, device]
    machine = subprocess.run(probe, capture_output=True, text=True, env=environment())
    if machine.returncode:
        cause = machine.stderr.strip().rpartition("\n")[2]
        parser.error(
            f"this Python cannot run backsweep on {device} ({cause}). It needs the package's "
            f"dependencies, and a build of torch that can use {device}."
        )
    folder = options.output.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a folder that can be made: {error}")
    path, log = folder / f"{device}.md", folder / f"{device}.log"
    page, passed = Page(path), True
    log.write_bytes(b"")
    print(f"Results, as they come: {path}\nTracebacks: {log}", end="\n\n", flush=True)

    names = [name for name in STAGES if name in (options.stage or STAGES)]
    for done, name in enumerate(names):
        share = STAGES[name].share / sum(STAGES[later].share for later in names[done:])
        seconds = share * (end - time.monotonic())
        passed &= run_stage(name, device, seconds, page, machine.stdout, log) == "passed"
        print(page.sections[name], end="\n\n", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
