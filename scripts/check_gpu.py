"""Run every test and then every benchmark on a GPU, offline and within ten minutes."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Seconds from the start. The benchmarks get the time that the tests leave.
TESTS_END, BENCHMARKS_END, GRACE = 330, 570, 10


def run(arguments: list[str], deadline: float, log: Path, **variables: str) -> str | None:
    """Run a Python module, appending its output to `log`. Return how it failed, if it did."""
    paths = os.pathsep.join([str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": paths, **variables}
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(max(0, deadline - time.monotonic())) else None
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        stop(process)


def stop(process: subprocess.Popen[bytes]) -> None:
    """End `process` and its workers, first letting pytest report what it has found."""
    if process.poll() is not None:
        return
    process.send_signal(signal.SIGINT)
    try:
        process.wait(GRACE)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "results", help="a folder")
    options, start = parser.parse_args(), time.monotonic()
    device, folder = options.device, options.output.resolve()
    probe = f"import torch; torch.zeros(1, device={device!r})"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        parser.error(f"this Python has no torch that can use {device}. Install a build that can.")
    folder.mkdir(parents=True, exist_ok=True)
    page, log = folder / f"{device}.md", folder / f"{device}.log"
    for old in page, log:
        old.write_bytes(b"")
    print(f"Testing, then measuring. Progress: {log}", flush=True)

    pytest = ["pytest", "-q", "--tb=short", "--color=no", "-n", "auto", "--maxprocesses=12"]
    tests = run([*pytest, f"--device={device}"], start + TESTS_END, log, OMP_NUM_THREADS="1")
    summary = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
    benchmarks = ["benchmarks", f"--device={device}", f"--output={folder}"]
    measuring = run(benchmarks, start + BENCHMARKS_END, log)

    with page.open("a", encoding="utf-8") as file:
        file.write(
            "\n## This run\n\n| part | outcome |\n| --- | --- |\n"
            f"| tests | {tests or 'passed'}: {summary} |\n"
            f"| benchmarks | {measuring or 'finished'} |\n"
        )
    print(page.read_text("utf-8"))
    return 1 if tests or measuring else 0


if __name__ == "__main__":
    sys.exit(main())
