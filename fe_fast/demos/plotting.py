"""Matplotlib helpers that work without a display."""

from typing import Any

from matplotlib.figure import Figure

GROUND_TRUTH_STYLE: dict[str, Any] = {"color": "0.7", "linewidth": 3.5, "label": "True"}


def create_subplots(
    n_rows: int, n_columns: int, width: float = 3.6, height: float = 3.2, **options: Any
) -> tuple[Figure, Any]:
    """`width` and `height` are the size of one subplot, in inches."""
    figure = Figure(figsize=(width * n_columns, height * n_rows), layout="constrained")
    axes = figure.subplots(n_rows, n_columns, **options)
    for ax in figure.axes:
        ax.grid(alpha=0.3)
    return figure, axes


def add_legend(figure: Figure) -> None:
    """Adds the legend of the first subplot at the top of `figure`."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
