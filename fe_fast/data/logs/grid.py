"""Finds the intervals in which every stream has samples, and fills a uniform grid on each."""

from collections.abc import Sequence

import numpy as np

from .resampling import average_controls, compute_positions, resample_states
from .streams import Stream
from .tables import LogError, check_value_count
from .timing import DROPOUT_FACTOR, estimate_timing, get_time_tolerance
from .trajectory import Dropout

MIN_DROPOUT_STEPS = 1.5  # a gap that is shorter than this many output steps is never a dropout by default


def find_coverage(stream: Stream, dt: float, max_gap: float | None, max_hold: float | None) -> np.ndarray:
    """Returns the sorted, disjoint intervals `[n, 2]` in which the stream's columns are known."""
    times = stream.times
    steps = np.diff(times)
    interval = max(estimate_timing(steps).arrival_interval, stream.burst_interval)
    default_limit = max(DROPOUT_FACTOR * interval, MIN_DROPOUT_STEPS * dt)
    limits = []
    if stream.states:
        limits.append(max_gap or default_limit)
    if stream.controls:
        limits.append(max_hold or default_limit)
    gap_rows = np.flatnonzero(steps > min(limits) + get_time_tolerance(times, dt))
    hold_duration = 0.0 if stream.states else max_hold or interval
    return np.column_stack([times[np.append(0, gap_rows + 1)], times[np.append(gap_rows, -1)] + hold_duration])


def list_dropouts(source: str, coverage: np.ndarray, start: float, end: float, dt: float) -> list[Dropout]:
    """Returns the parts of `[start, end]` outside `coverage`. At either end, it ignores less than one step."""
    gaps = np.concatenate([[start], coverage.ravel(), [end]]).clip(start, end).reshape(-1, 2)
    min_durations = np.zeros(len(gaps))
    min_durations[[0, -1]] = dt
    return [Dropout(source, *gap) for gap in gaps[gaps[:, 1] - gaps[:, 0] > min_durations].tolist()]


def intersect_intervals(coverages: Sequence[np.ndarray]) -> np.ndarray:
    bounds = np.concatenate(coverages).ravel()
    order = np.argsort(bounds, kind="stable")
    depths = np.where(order % 2 == 0, 1, -1).cumsum()
    starts = np.flatnonzero(depths == len(coverages))
    return np.column_stack([bounds[order[starts]], bounds[order[starts + 1]]])


def plan_segments(
    streams: Sequence[Stream], intervals: np.ndarray, anchor: Stream, dt: float
) -> list[tuple[float, int]]:
    """Returns the start and point count of each grid. It starts at a sample of `anchor`, which keeps that exact."""
    tolerance = get_time_tolerance(anchor.times, dt)
    first_rows = np.searchsorted(anchor.times, intervals[:, 0] - tolerance)
    starts = anchor.times[first_rows.clip(max=len(anchor.times) - 1)]
    point_counts = np.floor((intervals[:, 1] - starts + tolerance) / dt) + 1
    is_kept = point_counts >= 2
    if not is_kept.any():
        spans = dict.fromkeys(f"{s.label} spans {s.times[0]:.3f} to {s.times[-1]:.3f} s" for s in streams)
        raise LogError(f"no step of dt={dt:g} s has samples of every column: {'; '.join(spans)}")
    column_count = 1 + sum(len(stream.get_columns()) for stream in streams)
    check_value_count(f"{anchor.label} at dt={dt:g}", point_counts[is_kept].sum(), column_count, "pass a larger dt")
    return list(zip(starts[is_kept].tolist(), point_counts[is_kept].astype(int).tolist(), strict=True))


def fill_grid(
    streams: Sequence[Stream], segments: Sequence[tuple[float, int]], dt: float
) -> tuple[np.ma.MaskedArray, np.ndarray, np.ndarray]:
    """Returns states, times and controls, with one masked row between consecutive segments."""
    row_count = sum(point_count + 1 for _, point_count in segments) - 1
    states = np.empty((row_count, sum(len(stream.states) for stream in streams)))
    controls = np.empty((row_count, sum(len(stream.controls) for stream in streams)))
    times = np.empty(row_count)
    mask = np.zeros(states.shape, dtype=bool)
    first_row = 0
    for start, point_count in segments:
        rows = slice(first_row, first_row + point_count)
        times[rows] = start + dt * np.arange(point_count)
        for stream in streams:
            _resample_stream(stream, start, dt, states[rows], controls[rows])
        if first_row:
            masked_row = first_row - 1
            previous_time = times[masked_row - 1]
            times[masked_row] = min(previous_time + dt, (previous_time + start) / 2)
            controls[masked_row] = controls[masked_row - 1]
            states[masked_row] = np.nan
            mask[masked_row] = True
        first_row += point_count + 1
    return np.ma.masked_array(states, mask), times, controls


def _resample_stream(stream: Stream, start: float, dt: float, states: np.ndarray, controls: np.ndarray) -> None:
    """Writes the stream's columns of one segment into `states` and `controls`."""
    point_count = len(states)
    end = start + dt * (point_count - 1)
    tolerance = get_time_tolerance(stream.times, dt)
    first = max(int(np.searchsorted(stream.times, start + tolerance, "right")) - 1, 0)
    control_stop = max(int(np.searchsorted(stream.times, end + dt - tolerance)), first + 1)
    state_stop = int(np.searchsorted(stream.times, end - tolerance)) + 1
    positions = compute_positions(stream.times[first : max(state_stop, control_stop)], start, dt, tolerance)
    for columns, stop, resample, output in (
        (stream.states, state_stop, resample_states, states),
        (stream.controls, control_stop, average_controls, controls),
    ):
        if columns:
            samples = [values[first:stop] for values in columns.values()]
            resample(positions[: stop - first], samples, [output[:, index] for index in columns])
