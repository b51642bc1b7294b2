"""Reads runs in any of the documented nestings, validates them, and concatenates them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, product
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.validation import make_shape_error
from .arrays import as_tensor, check_controls_presence, get_elapsed_times, to_widest_float
from .trajectories import Trajectories

RunIndex = tuple[int, ...]  # (), (system,) or (system, run)


class _Rows(NamedTuple):
    """One row for each point of one or more runs. The `dt` and `controls` of each run's last row are 0."""

    states: Tensor
    dt: Tensor
    controls: Any  # None without controls


class _Run(NamedTuple):
    run_index: RunIndex
    row_count: int
    segment_ends: list[int]  # the rows whose `dt` is 0 by design


# Yields the argument's name, a mask of invalid rows, and a message in which {0} is the row and {1} the next one.
RowCheck = Callable[[Trajectories], Iterable[tuple[str, Tensor, str]]]


def read_trajectories(
    states: Any, times: Any, controls: Any, d: int, m: int, device: torch.device, find_faults: RowCheck
) -> Trajectories:
    """`states` is one run `[T, d]`, one for each system, or `[system][run]`. The others match it, or are shared.

    `find_faults` runs once the values are known to be finite and in order.
    """
    check_controls_presence("controls", controls, m)
    levels = _count_axes(states) - 2
    if not 0 <= levels <= 2:
        raise ValueError(f"states must be [T, {d}], [S, T, {d}] or [S, R, T, {d}], got {levels + 2} axes")
    arguments = {
        "states": states,
        "times": _nest_like_states("times", times, 1, levels),
        "controls": None if controls is None else _nest_like_states("controls", controls, 2, levels),
    }
    if levels and _are_stacked(states, times, controls):
        # The first run stands for all in the checks of shapes, which also give it a name.
        first_index, first_values = next(_iterate_runs(arguments, levels))
        _, first_run = _read_run(first_index, d, m, device, **first_values)
        rows = _convert_runs(device, as_tensor("states", states), as_tensor("times", times), controls)
        rows = rows._replace(states=rows.states.clone())  # the caller may reuse its array
        runs = [_Run(index, *first_run[1:]) for index in product(*map(range, states.shape[:levels]))]
    else:
        pairs = [_read_run(index, d, m, device, **values) for index, values in _iterate_runs(arguments, levels)]
        columns = zip(*(run_rows for run_rows, _ in pairs), strict=True)
        rows = _Rows(*(None if parts[0] is None else torch.cat(parts) for parts in columns))  # type: ignore[arg-type]
        runs = [run for _, run in pairs]
    system_sizes = [0] * (len(arguments["states"]) if levels else 1)
    for run in runs:
        system_sizes[run.run_index[0] if levels else 0] += run.row_count
    data = Trajectories(*rows, system_sizes, is_single_run=levels == 0)
    _raise_first_fault(_find_invalid_values(data, runs), runs)
    _raise_first_fault(find_faults(data), runs)
    return data


def _are_stacked(*arguments: Any) -> bool:
    """Whether all are arrays without masks, and so hold runs of one length."""
    return all(
        value is None or isinstance(value, Tensor) or (type(value) is np.ndarray and value.dtype != object)
        for value in arguments
    )


def _count_axes(value: Any) -> int:
    """Each level of nested lists counts as an axis."""
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    if isinstance(value, list | tuple) or is_object_array:
        return 1 + (_count_axes(value[0]) if len(value) else 1)
    return value.ndim if hasattr(value, "ndim") else np.ndim(value)


def _nest_like_states(name: str, value: Any, core_ndim: int, levels: int) -> Any:
    """A value that all runs share is wrapped in `levels` lists of one entry."""
    ndim = _count_axes(value)
    if ndim == core_ndim + levels:
        return value
    if ndim != core_ndim:
        expected = " or ".join(map(str, sorted({core_ndim, core_ndim + levels})))
        raise ValueError(f"{name} must have {expected} axes beside states with {levels + 2}, got {ndim}")
    for _ in range(levels):
        value = [value]
    return value


def _format_name(name: str, index: RunIndex) -> str:
    """As in "states of system 2, run 1"."""
    parts = [f"{kind} {number}" for kind, number in zip(("system", "run"), index, strict=False)]
    return f"{name} of {', '.join(parts)}" if parts else name


def _iterate_runs(
    arguments: dict[str, Any], levels: int, index: RunIndex = ()
) -> Iterator[tuple[RunIndex, dict[str, Any]]]:
    if len(index) == levels:
        yield index, arguments
        return
    kind = ("systems", "runs")[len(index)]
    count = len(arguments["states"])
    if count == 0:
        raise ValueError(f"{_format_name('states', index)} has no {kind}")
    for name, value in arguments.items():
        if value is not None and len(value) not in (1, count):
            raise ValueError(f"{_format_name(name, index)} must have {count} {kind}, like the states, got {len(value)}")
    for number in range(count):
        entries = {name: None if value is None else value[number % len(value)] for name, value in arguments.items()}
        yield from _iterate_runs(entries, levels, (*index, number))


def _read_run(
    index: RunIndex, d: int, m: int, device: torch.device, states: Any, times: Any, controls: Any
) -> tuple[_Rows, _Run]:
    states_name, times_name = _format_name("states", index), _format_name("times", index)
    mask = states.mask if isinstance(states, np.ma.MaskedArray) else np.ma.nomask
    states, times = as_tensor(states_name, states), as_tensor(times_name, times)
    if states.ndim != 2 or states.shape[1] != d or len(states) < 2:
        raise make_shape_error(states_name, f"[T, {d}] with T at least 2", states)
    point_count = len(states)
    if times.shape != (point_count,):
        raise make_shape_error(times_name, f"[{point_count}]", times)
    if controls is not None:
        controls_name = _format_name("controls", index)
        controls = as_tensor(controls_name, controls)
        if controls.shape not in ((point_count - 1, m), (point_count, m)):
            raise make_shape_error(controls_name, f"[{point_count - 1} or {point_count}, {m}]", controls)
    rows = _convert_runs(device, states, times, controls)
    if not mask.ndim or mask.all():
        return rows, _Run(index, point_count, [point_count - 1])
    rows, segment_ends = _cut_at_dropouts(rows, mask.all(-1))
    return rows, _Run(index, point_count, segment_ends)


def _convert_runs(device: torch.device, states: Tensor, times: Tensor, controls: Any) -> _Rows:
    """`states` is `[..., T, d]`, and the leading axes of the others broadcast to its own."""
    *batch, point_count, _ = states.shape
    times = get_elapsed_times(times)
    dt = to_widest_float(times.diff(append=times[..., -1:]), device).expand(*batch, -1)
    if controls is not None:
        controls = to_widest_float(as_tensor("controls", controls)[..., : point_count - 1, :], device)
        controls = torch.nn.functional.pad(controls, (0, 0, 0, 1)).expand(*batch, -1, -1).flatten(0, -2)
    return _Rows(to_widest_float(states, device).flatten(0, -2), dt.flatten(), controls)


def _cut_at_dropouts(rows: _Rows, is_masked: Any) -> tuple[_Rows, list[int]]:
    """A fully masked row marks a dropout. It becomes a copy of the first present row, with a gap on each side.

    Also returns the rows that end a segment.
    """
    ends_segment = is_masked | np.append(is_masked[1:], True)
    device = rows.dt.device
    is_gap = torch.as_tensor(ends_segment, device=device)
    states = torch.where(
        torch.as_tensor(is_masked, device=device)[:, None], rows.states[is_masked.argmin()], rows.states
    )
    controls = None if rows.controls is None else torch.where(is_gap[:, None], 0, rows.controls)
    return _Rows(states, torch.where(is_gap, 0, rows.dt), controls), np.flatnonzero(ends_segment).tolist()


def _find_invalid_values(data: Trajectories, runs: Sequence[_Run]) -> Iterator[tuple[str, Tensor, str]]:
    states, dt, controls, *_ = data
    total = states.sum() + dt.sum() + (0 if controls is None else controls.sum())
    step_count = len(dt) - sum(len(run.segment_ends) for run in runs)
    if isfinite(total.item()) and (dt > 0).sum().item() == step_count:
        return
    run_starts = accumulate((run.row_count for run in runs), initial=0)
    ends_segment = torch.zeros_like(dt, dtype=torch.bool)
    ends_segment[[start + row for start, run in zip(run_starts, runs, strict=False) for row in run.segment_ends]] = True
    remedy = "drop that row, or cut the run in two there"
    yield "states", ~states.isfinite().all(-1), "row {0} is NaN or infinite; " + remedy
    yield "times", ~dt.isfinite(), "row {0} or {1} is NaN or infinite; " + remedy
    yield "times", dt < 0, "row {1} is earlier than row {0}; sort the rows, or cut the run in two there"
    yield "times", (dt == 0) & ~ends_segment, "row {1} repeats row {0}; drop it, and keep Unix times out of float32"
    if controls is not None:
        yield "controls", ~controls.isfinite().all(-1), "row {0} is NaN or infinite; " + remedy


def _raise_first_fault(faults: Iterable[tuple[str, Tensor, str]], runs: Sequence[_Run]) -> None:
    """Names the first invalid row within its run."""
    for name, is_invalid, message in faults:
        if not is_invalid.any():
            continue
        row = int(is_invalid.nonzero()[0])
        for run in runs:
            if row < run.row_count:
                raise ValueError(f"{_format_name(name, run.run_index)}: {message.format(row, row + 1)}")
            row -= run.row_count
