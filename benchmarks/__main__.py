"""Run every benchmark, and write the tables and the plot."""

import argparse
import importlib.util
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from backsweep.cli._info import describe, versions
from benchmarks import (
    accelerator,
    compiled,
    compiled_cells,
    continual,
    counts,
    descent,
    driven,
    gpu_kernels,
    layers,
    ode,
    per_sample,
    solve_derivatives,
    stiff,
    streaming,
)
from benchmarks.failures import reported_failures
from benchmarks.tables import Table

Suite = Callable[[torch.device], Table]


def names(suite: Suite) -> tuple[str, str]:
    """Return what `--only` takes for a table: its module, or the module and the function."""
    module = suite.__module__.removeprefix("benchmarks.")
    return module, f"{module}.{suite.__name__}"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--output", type=Path, default=Path("docs/results"), help="a folder")
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", help="just print these, such as ode or ode.balls"
    )
    parser.add_argument("--update", action="store_true", help="put those in the page as well")
    options = parser.parse_args()
    device, folder = options.device, options.output
    folder.mkdir(parents=True, exist_ok=True)
    page = folder / f"{device.type}.md"

    software = ", ".join(f"{k} {v}" for k, v in versions().items() if v != "not installed")
    sections = [
        f"# Benchmark results: {device.type}",
        f"Written by `python -m benchmarks --device {device}`; [method](../performance.md).",
        f"- Hardware: {describe(device)}\n- Software: {software}",
    ]

    def training(device: torch.device) -> Table:
        table, speedups = layers.training(device)
        if importlib.util.find_spec("matplotlib"):
            from benchmarks.plot import plot_speedups

            plot_speedups(speedups, page.with_suffix(".png"))
            sections.append(
                f"![Speed-up over torch.nn for each layer and shape]({device.type}.png)"
            )
        return table

    def work_precision(device: torch.device) -> Table:
        return compiled.work_precision(device, folder / "work_precision.png")

    def one_system(device: torch.device) -> Table:
        return stiff.one_system(device, folder / "stiff_work_precision.png")

    one_system.__module__ = stiff.__name__
    training.__module__, work_precision.__module__ = layers.__name__, compiled.__name__
    suites: list[Suite] = [training, layers.other_uses, layers.memory, layers.scaling]
    suites += [layers.checkpoints]
    suites += [per_sample.gradients, per_sample.reductions, per_sample.mixed_model]
    suites += [descent.per_sample_steps, descent.per_task_steps, descent.weights, descent.growth]
    suites += [continual.fisher, continual.steps, streaming.steps, streaming.resets]
    if importlib.util.find_spec("torchdiffeq"):
        suites += [ode.neural, ode.fixed_steps, ode.balls]
    suites += [ode.memory]
    if device.type == "cpu":  # Most of their peers run on it alone.
        if importlib.util.find_spec("diffrax"):
            suites += [compiled.against_diffrax, work_precision]
        if all(map(importlib.util.find_spec, ("casadi", "diffrax", "pydiffsol", "scipy"))):
            suites += [one_system, stiff.parameter_sets, stiff.brusselator]
        if all(map(importlib.util.find_spec, ("diffrax", "torchcde", "torchsde"))):
            suites += [driven.neural_cde, driven.neural_sde]
        suites += [driven.more_knots, driven.sde_memory, driven.many_conditions]
        suites += [solve_derivatives.few_parameters, solve_derivatives.many_gradients]
        suites += [solve_derivatives.interpolating_adjoint]
        if importlib.util.find_spec("matplotlib"):  # The example imports it.
            suites += [compiled.against_eager]
        suites += [compiled_cells.lstm_equations, compiled_cells.gradient_modes]
        if importlib.util.find_spec("jax"):
            suites += [compiled_cells.manual_cells]
        if all(map(importlib.util.find_spec, ("mambapy", "snntorch"))):
            suites += [compiled_cells.specialists]
        suites += [compiled.scaling, counts.launches_and_waits]
        if importlib.util.find_spec("triton"):
            suites += [gpu_kernels.registers]
    on_request = [reported_failures, accelerator.training_by_size, accelerator.other_modes]
    on_request += [accelerator.wide_layers, gpu_kernels.speed]
    if options.only:
        suites = [*on_request, *suites]
        if unknown := set(options.only) - {name for suite in suites for name in names(suite)}:
            known = ", ".join(names(suite)[1] for suite in suites)
            parser.error(f"--only: there is no {', '.join(sorted(unknown))}. Choose from {known}.")
        suites = [suite for name in options.only for suite in suites if name in names(suite)]
    elif device.type != "cpu":
        suites = [*on_request, *suites]
    failed = False
    for suite in suites:
        torch.manual_seed(0)
        try:
            table = suite(device)
        except Exception:  # The other suites still count.
            sections.append(f"## {suite.__name__} failed\n\n```\n{traceback.format_exc()}```")
            failed = True
        else:
            sections.append(table.markdown())
            failed |= table.failed
        print(sections[-1], end="\n\n", flush=True)
        if not options.only:
            page.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        elif options.update and not failed:
            text = page.read_text(encoding="utf-8")
            page.write_text(table.put_in(text, describe(device)), encoding="utf-8")
    return int(failed)


with tempfile.TemporaryDirectory() as cache:
    os.environ["BACKSWEEP_CACHE_DIR"] = cache  # so that first calls do compile
    sys.exit(main())
