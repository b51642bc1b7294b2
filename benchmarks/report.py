"""Formats benchmark results as Markdown tables and a plot."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from .cases import CASES, SUITES
from .implementations import FE_FAST
from .timing import Timing

Row = dict[str, Any]
SUITE_TITLES = {"workloads": "Workloads", "published": "Other published shapes", "random": "Random shapes"}
MAX_GPU_GOAL = 2


def _format_table(title: str, header: list[str], body: Iterable[Iterable[Any]]) -> str:
    separator = ["---"] * len(header)
    lines = [f"| {' | '.join(map(str, cells))} |\n" for cells in [header, separator, *body]]
    return f"## {title}\n\n" + "".join(lines)


def _format_ms(seconds: float) -> str:
    return f"{1e3 * seconds:.3g}" if seconds < 1 else f"{1e3 * seconds:.0f}"


def _format_timing(row: Row, prefix: str = "") -> str:
    median, lower_quartile, upper_quartile = (_format_ms(row[prefix + field]) for field in Timing._fields)
    return f"{median} ({lower_quartile} to {upper_quartile})"


def _uses_cuda_graph(row: Row) -> bool:
    return row["implementation"].endswith("graphed")


def _pair_with_fastest_peer(rows: list[Row], is_graphed: bool) -> Iterable[tuple[Row, Row]]:
    """Yields fe_fast's row and the fastest peer's for each case. CUDA graph replays compete only with each other."""
    for _, case_rows in groupby(rows, itemgetter("case")):
        comparable_rows = [row for row in case_rows if _uses_cuda_graph(row) == is_graphed]
        fe_fast_rows = [row for row in comparable_rows if row["implementation"].startswith(FE_FAST)]
        peer_rows = [row for row in comparable_rows if not row["implementation"].startswith(FE_FAST)]
        if peer_rows:
            yield fe_fast_rows[0], min(peer_rows, key=itemgetter("median"))


def _format_suite(name: str, rows: list[Row], sgemm_rate: float, is_graphed: bool) -> str:
    is_gpu = any(map(_uses_cuda_graph, rows))
    body, speedups = [], []
    for row, peer_row in _pair_with_fastest_peer(rows, is_graphed):
        case = CASES[row["case"]]
        speedup = peer_row["median"] / row["median"]
        speedups.append(speedup)
        goal = min(case.goal, MAX_GPU_GOAL) if is_gpu else case.goal
        sgemm_fraction = f"{case.flops / row['median'] / sgemm_rate:.0%}" if case.flops else ""
        timings = [_format_timing(row), peer_row["implementation"], _format_timing(peer_row)]
        body.append([case.name, *timings, f"**{speedup:.1f}x**", f"{goal:g}x", sgemm_fraction])
    if not body:
        return ""
    title = SUITE_TITLES[name]
    if is_graphed:
        title += ", replayed from a CUDA graph"
    header = ["Case", "fe_fast, ms", "Fastest peer", "Its time, ms", "Ratio", "Goal", "Share of SGEMM"]
    return _format_table(title, header, body) + f"\nGeometric mean: {geometric_mean(speedups):.1f}x.\n"


def _format_implementations(rows: list[Row]) -> str:
    body = []
    for row in rows:
        first_call = _format_ms(row["first_call"]) if "first_call" in row else ""
        peak_memory = f"{row['peak_mib']:.0f}" if "peak_mib" in row else ""
        error = f"{row['relative_error']:.0e}"
        body.append([row["case"], row["implementation"], _format_timing(row), first_call, peak_memory, error])
    header = ["Case", "Implementation", "Time, ms", "First call, ms", "Peak memory, MiB", "Relative error"]
    return _format_table("Every implementation of the workloads", header, body)


def format_models(rows: list[Row]) -> str:
    body = []
    for row in rows:
        timings = [_format_timing(row, "fe_fast_"), _format_timing(row, "peer_")]
        speedup = f"**{row['peer_median'] / row['fe_fast_median']:.1f}x**"
        cost = f"{row['fe_fast_median'] / row['baseline_median']:.1f}x {row['baseline']}" if "baseline" in row else ""
        body.append([row["case"], *timings, speedup, f"{row['goal']:g}x", cost, f"{row['relative_error']:.0e}"])
    header = ["Case", "fe_fast, ms", "JAX, ms", "Ratio", "Goal", "Cost against another call", "Relative error"]
    return _format_table("The models' calls", header, body)


def _format_drop_ins(rows: list[Row]) -> str:
    body = []
    for row in rows:
        speedup = row["before"] / row["after"]
        body.append([row["job"], _format_ms(row["before"]), _format_ms(row["after"]), f"**{speedup:.1f}x**"])
    return _format_table("Drop-ins", ["Job", "Before, ms", "After, ms", "Ratio"], body)


def _format_calls(rows: list[Row]) -> str:
    sorted_rows = sorted(rows, key=itemgetter("call"))
    body = []
    for call, call_rows in groupby(sorted_rows, itemgetter("call")):
        medians = [_format_ms(row["median"]) for row in call_rows]
        body.append([call, *medians])
    return _format_table("Calls on runs of 100 points", ["Call", "One system, ms", "256 systems, ms"], body)


def _format_sweep(rows: list[Row]) -> str:
    body = []
    for (task, axis), axis_rows in groupby(rows, itemgetter("task", "axis")):
        speedups = [f"{row['value']}: {row['torch'] / row['auto']:.1f}x" for row in axis_rows]
        body.append([task, axis, ", ".join(speedups)])
    return _format_table("`auto` against the `torch` backend", ["Task", "Size", "Speed-up at each value"], body)


def _format_growth(rows: list[Row]) -> str:
    body = []
    for row in rows:
        time_ratio = f"{row['large'] / row['small']:.1f}x"
        peak_memory = f"{row['small_mib']:.0f} to {row['large_mib']:.0f}"
        times = f"{_format_ms(row['small'])} to {_format_ms(row['large'])}"
        body.append([row["case"], row["axis"], times, time_ratio, peak_memory])
    return _format_table("Ten times the size", ["Case", "Size", "Time, ms", "Ratio", "Peak memory, MiB"], body)


def _format_training(rows: list[Row]) -> str:
    body = [[str(row["steps"]), *(f"{row[name]:.3g}" for name in ("seconds", "inside", "outside"))] for row in rows]
    return _format_table("Training on Van der Pol runs", ["Steps", "Seconds", "Error inside", "Error outside"], body)


def _format_training_growth(rows: list[Row]) -> str:
    body = []
    for row in rows:
        sizes = [row["axis"], f"{row['systems']:,}", f"{row['rows']:,}"]
        body.append([*sizes, f"{row['seconds']:.1f}", _format_ms(row["step"]), f"{row['peak_mib']:.0f}"])
    header = ["Size", "Systems", "Rows", "Seconds", "Step, ms", "Peak memory, MiB"]
    return _format_table("Short training on ten times the data", header, body)


PART_FORMATTERS = {
    "models": format_models,
    "workloads": _format_implementations,
    "training": _format_training,
    "training-growth": _format_training_growth,
    "drop-ins": _format_drop_ins,
    "calls": _format_calls,
    "sweep": _format_sweep,
    "growth": _format_growth,
}


def format_page(results: dict[str, Any]) -> str:
    machine = results["machine"]
    sections = [
        "# Benchmark results\n",
        "Written by `python -m benchmarks`; the [method](../../../docs/benchmarks.md) is in the docs. "
        "Times are medians, with quartiles in brackets.\n",
        f"{machine['hardware']}; SGEMM at {machine['sgemm'] / 1e9:.0f} GFLOP/s. {machine['versions']}.\n",
    ]
    for name in SUITES:
        for is_graphed in (False, True):
            sections.append(_format_suite(name, results.get(name, []), machine["sgemm"], is_graphed))
    for part, format_part in PART_FORMATTERS.items():
        if results.get(part):
            sections.append(format_part(results[part]))
    return "\n".join(section for section in sections if section)


def plot_speedups(results: dict[str, Any], path: Path) -> None:
    case_names, speedups, labels = [], [], []
    for row, peer_row in _pair_with_fastest_peer(results["workloads"], is_graphed=False):
        speedup = peer_row["median"] / row["median"]
        case_names.append(row["case"])
        speedups.append(speedup)
        labels.append(f"{speedup:.1f}x {peer_row['implementation']} ({_format_ms(row['median'])} ms)")

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(case_names, speedups)
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="k", linewidth=1)
    axes.invert_yaxis()
    axes.set(
        xlim=(0, 1.6 * max(speedups)), xlabel="Speed relative to the fastest peer", title=results["machine"]["hardware"]
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
