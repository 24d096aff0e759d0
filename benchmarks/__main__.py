"""Run every benchmark, and write the tables and the plot."""

import argparse
import importlib.util
from pathlib import Path

import torch

from backsweep.cli._info import describe, versions
from benchmarks import layers
from benchmarks.tables import Table


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--output", type=Path, default=Path("docs/results"), help="a folder")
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

    def add(table: Table) -> None:
        sections.append(table.markdown())
        print(sections[-1], end="\n\n", flush=True)
        page.write_text("\n\n".join(sections) + "\n", encoding="utf-8")

    torch.manual_seed(0)
    table, speedups = layers.training(device)
    if importlib.util.find_spec("matplotlib"):
        from benchmarks.plot import plot_speedups

        plot_speedups(speedups, page.with_suffix(".png"))
        sections.append(f"![Speed-up over torch.nn for each layer and shape]({device.type}.png)")
    add(table)
    for suite in layers.other_uses, layers.memory, layers.scaling:
        add(suite(device))


main()
