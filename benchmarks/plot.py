"""The figures."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measures import Ratio
from benchmarks.workloads import Shape


def plot_speedups(speedups: dict[str, dict[Shape, Ratio]], path: Path) -> None:
    figure = Figure((9, 2.6), layout="constrained")
    panels = figure.subplots(1, len(speedups), sharey=True)
    for axes, (cell, ratios) in zip(panels, speedups.items(), strict=True):
        medians = [ratio.median for ratio in ratios.values()]
        spread = [[r.median - r.low, r.high - r.median] for r in ratios.values()]
        bars = axes.barh(list(map(str, ratios)), medians, xerr=list(zip(*spread, strict=True)))
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(title=cell, xlim=(0, 1.3 * max(ratio.high for ratio in ratios.values())))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].set_ylabel("batch, steps, input, hidden")
    figure.supxlabel("speed-up over torch.nn, forward and backward", fontsize="medium")
    figure.savefig(path, dpi=110)


def plot_work_precision(
    panels: dict[str, dict[str, list[tuple[float, float]]]], path: Path
) -> None:
    """Each curve is a list of (error, milliseconds)."""
    figure = Figure((9, 3.2), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, points in curves.items():
            axes.loglog(*zip(*points, strict=True), "o-", label=name, markersize=4)
        axes.set(title=title)
        axes.tick_params(which="minor", labelbottom=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(curves))
    figure.supxlabel("relative error of the gradient", fontsize="medium")
    figure.supylabel("ms for a loss and its gradient", fontsize="medium")
    figure.savefig(path, dpi=110)
