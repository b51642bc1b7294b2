"""Draws a report, with one row for each state."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..models.storage import FilePath, write_atomically
from .predictors import INTERVAL_PROBABILITY
from .scores import METHOD_LABELS, ExamplePaths
from .text import escape_text

if TYPE_CHECKING:
    from .report import Report

METHOD_STYLES: dict[str, dict[str, Any]] = {
    "model": {"color": "C0", "linewidth": 2, "zorder": 3},
    "forecaster": {"color": "C4", "zorder": 4},
    "unadapted": {"color": "C2", "linestyle": "-."},
    "arx": {"color": "C1", "linestyle": "--"},
    "no_change": {"color": "0.5", "linestyle": ":"},
}
MAX_ERROR_RATIO = 3  # to no change; the axes cut off larger errors, so that a divergence leaves the rest readable
MAX_LABEL_LENGTH = 28
# A user's name is neither mathtext nor TeX.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def draw_report(report: "Report", path: FilePath | None) -> Figure:
    by_error = sorted(report.systems, key=lambda system: report.combine_errors(system.errors)["model"])
    shown_systems = [by_error[0], by_error[-1]][: len(by_error)]
    widths = [2.8, 2.2, *[3.6] * len(shown_systems)]
    figure = _create_figure((sum(widths), 0.9 + 1.7 * len(report.state_names)), uses_pyplot=path is None)
    axes = figure.subplots(len(report.state_names), len(widths), squeeze=False, sharex="col", width_ratios=widths)
    times, errors, coverage = report.times, report.errors, report.coverage
    for index, (error_axes, coverage_axes, *path_axes) in enumerate(axes):
        error_axes.set_ylabel(_format_label(report.state_names[index]), **PLAIN_TEXT)
        _draw_errors(error_axes, times, {method: values[:, index] for method, values in errors.items()})
        _draw_coverage(coverage_axes, times, coverage[:, index])
        for ax, system in zip(path_axes, shown_systems, strict=True):
            _draw_paths(ax, system.examples, index)

    ranks = ["Lowest error", "Highest error"] if len(shown_systems) > 1 else ["System"]
    titles = [f"{rank}: {_format_label(system.name)}" for rank, system in zip(ranks, shown_systems, strict=True)]
    for column, title in enumerate(["RMS error", "Coverage of 95% intervals", *titles]):
        axes[0, column].set_title(title, fontsize="medium", **PLAIN_TEXT)
        axes[-1, column].set_xlabel("Time ahead" if column < 2 else "Time")
    for ax in figure.axes:
        ax.grid(alpha=0.3)
    handles = [handle for ax in (axes[0, 0], axes[0, 2]) for handle in ax.get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    if path is not None:
        content = io.BytesIO()
        figure.savefig(content, format=Path(path).suffix[1:] or "png")
        write_atomically(path, content.getvalue())
    return figure


def _create_figure(size: tuple[float, float], uses_pyplot: bool) -> Figure:
    if not uses_pyplot:
        return Figure(figsize=size, layout="constrained")
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained")


def _format_label(name: str) -> str:
    """The end of a long name is kept, since that is where the fields of one topic differ."""
    name = escape_text(name)
    return name if len(name) <= MAX_LABEL_LENGTH else "…" + name[1 - MAX_LABEL_LENGTH :]


def _draw_errors(ax: Axes, times: np.ndarray, errors: dict[str, np.ndarray]) -> None:
    marker = "o" if len(times) == 1 else ""
    limit = MAX_ERROR_RATIO * errors["no_change"].max() or np.inf
    for method, values in errors.items():
        ax.plot(times, values.clip(max=2 * limit), marker=marker, label=METHOD_LABELS[method], **METHOD_STYLES[method])
    ax.set_xlim(left=0)
    ax.set_ylim(0, min(ax.get_ylim()[1], limit))


def _draw_coverage(ax: Axes, times: np.ndarray, coverage: np.ndarray) -> None:
    ax.axhline(INTERVAL_PROBABILITY, color="0.3", linewidth=0.8)
    ax.plot(times, coverage, marker="o" if len(times) == 1 else "", **METHOD_STYLES["model"])
    ax.set_xlim(left=0)
    ax.set_ylim(np.fmin(coverage.min(), 0.8) - 0.02, 1.01)
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_paths(ax: Axes, examples: ExamplePaths, index: int) -> None:
    measured, predicted, half_widths = (values[..., index] for values in examples[1:])
    margin = np.ptp(measured) or 1.0
    lower, upper = measured.min() - margin, measured.max() + margin
    ax.plot(examples.times.ravel(), measured.ravel(), color="0.2", linewidth=1, label="Measured")
    for window, (times, path, half_width) in enumerate(zip(examples.times, predicted, half_widths, strict=True)):
        with np.errstate(invalid="ignore"):
            band = (path - half_width).clip(lower, upper), (path + half_width).clip(lower, upper)
        ax.fill_between(times, *band, color="C0", alpha=0.2, linewidth=0, label=None if window else "95% interval")
        ax.plot(times, path.clip(lower - margin, upper + margin), color="C0", marker=".", markevery=[0])
    bottom, top = ax.get_ylim()
    ax.set_ylim(max(bottom, lower), min(top, upper))
