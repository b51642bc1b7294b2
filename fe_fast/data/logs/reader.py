"""Reads runs: finds their columns, repairs their stamps and resamples them."""

import math
import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from . import grid
from .angles import RADIANS_PERIOD, detect_wrap_period, infer_angle_period, unwrap_angle
from .columns import DEFAULT_TIME_NAME, Column, Names, as_names, resolve_column, resolve_time_columns
from .formats import Paths, expand_paths, open_tables
from .parsing import TICKS_PER_SECOND, read_columns
from .streams import UNTIMED_ROWS, Stream, build_streams, merge_repeated_stamps, retime_bursts
from .tables import LogError
from .timing import estimate_nominal_period
from .trajectory import LogReport, Trajectory

MAX_UPSAMPLING_FACTOR = 100


@dataclass(frozen=True)
class _Options:
    state_names: tuple[str, ...]
    control_names: tuple[str, ...]
    time_names: tuple[str, ...]
    angle_indices: frozenset[int]
    detect_angles: bool
    time_unit: str | None
    max_gap: float | None
    max_hold: float | None


@dataclass(frozen=True)
class _Recording:
    """One run before resampling."""

    streams: list[Stream]
    slowest_stream: Stream  # among those with states
    period: float  # of `slowest_stream`
    angle_periods: dict[int, float]  # by state index


def read_log(
    paths: Paths,
    states: Names,
    controls: Names | None = (),
    time: Names = DEFAULT_TIME_NAME,
    dt: float | None = None,
    *,
    angles: Iterable[str | int] | str = (),
    detect_angles: bool = True,
    time_unit: str | None = None,
    max_gap: float | None = None,
    max_hold: float | None = None,
) -> Trajectory:
    """Reads one run from CSV, TSV, Parquet or ROS bag files, and resamples it to a uniform step.

    Args:
        paths: A file, a directory, or a list of them. Together they hold the columns of one run.
        states: Column names. `"odom.csv:vx"` selects the file if several have that column.
        controls: Column names. Each value holds until the next, and a step gets the mean over its duration.
        time: The time column. Given several names, each file uses the first that it has.
        dt: The step in seconds. The default is the sample period of the slowest state.
        angles: The states to unwrap, by name or index.
        detect_angles: Whether to unwrap other states too if they jump by a full turn.
        time_unit: "s", "ms", "us" or "ns". The default is inferred, and an ambiguous unit is an error.
        max_gap: The longest time in seconds across which states are interpolated.
        max_hold: The longest time in seconds for which a control holds. Use `math.inf` if only changes are logged.

    Raises:
        LogError: A file is invalid, lacks a column, or exceeds a size limit.
    """
    (trajectory,) = read_logs(
        [paths],
        states,
        controls,
        time,
        dt,
        angles=angles,
        detect_angles=detect_angles,
        time_unit=time_unit,
        max_gap=max_gap,
        max_hold=max_hold,
    )
    return trajectory


def read_logs(
    runs: Iterable[Paths],
    states: Names,
    controls: Names | None = (),
    time: Names = DEFAULT_TIME_NAME,
    dt: float | None = None,
    *,
    angles: Iterable[str | int] | str = (),
    detect_angles: bool = True,
    time_unit: str | None = None,
    max_gap: float | None = None,
    max_hold: float | None = None,
) -> list[Trajectory]:
    """Reads each of `runs` as `read_log` does, at one common step. The default `dt` is that of the slowest run."""
    if isinstance(runs, str) or not isinstance(runs, Iterable):
        raise TypeError(f"runs must be a list with the paths of each run, got {runs!r}; read_log reads one run")
    state_names = as_names("states", states)
    time_names = as_names("time", time)
    if not state_names or not time_names:
        raise ValueError(f"states and time must each name a column, got states={states!r} and time={time!r}")
    if time_unit is not None and time_unit not in TICKS_PER_SECOND:
        raise ValueError(f"time_unit must be one of {list(TICKS_PER_SECOND)}, got {time_unit!r}")
    dt = _validate_duration("dt", dt)
    if dt == math.inf:
        raise ValueError("dt must be finite, got inf")
    options = _Options(
        state_names=state_names,
        control_names=as_names("controls", () if controls is None else controls),
        time_names=time_names,
        angle_indices=_resolve_angles(angles, state_names),
        detect_angles=detect_angles,
        time_unit=time_unit,
        max_gap=_validate_duration("max_gap", max_gap),
        max_hold=_validate_duration("max_hold", max_hold),
    )
    recordings: Iterable[_Recording] = (_load_recording(paths, options) for paths in runs)
    if dt is None:
        recordings = list(recordings)
        dt = max((recording.period for recording in recordings), default=0.0)
    return [_resample_recording(recording, dt, options) for recording in recordings]


def read_controls(
    paths: Paths, controls: Sequence[str], time: Sequence[str], dt: float, time_unit: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns times `[T]` and controls `[T, m]` from a plan without states. Each value holds until the next."""
    options = _Options((), tuple(controls), tuple(time), frozenset(), False, time_unit, None, None)
    streams = _read_streams(paths, options)
    for stream in streams:
        _check_sample_count(stream, options)
        if stream.repair_counts[UNTIMED_ROWS]:  # unlike a lost sample, a lost command changes the plan
            raise LogError(f"{stream.label}: {stream.repair_counts[UNTIMED_ROWS]} rows have controls but no time")
        merge_repeated_stamps(stream)
    anchor = max(streams, key=lambda stream: stream.times[0])
    interval = np.array([[anchor.times[0], max(stream.times[-1] for stream in streams)]])
    _, times, values = grid.fill_grid(streams, grid.plan_segments(streams, interval, anchor, dt), dt)
    return times, values


def _validate_duration(parameter: str, value: float | None) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not value > 0:
        raise ValueError(f"{parameter} must be a positive number of seconds, got {value!r}")
    return float(value)


def _resolve_angles(angles: Iterable[str | int] | str, state_names: Sequence[str]) -> frozenset[int]:
    indices = set()
    for angle in [angles] if isinstance(angles, str) else angles:
        if isinstance(angle, str) and angle in state_names:
            indices.add(state_names.index(angle))
        elif angle in range(len(state_names)):
            indices.add(int(angle))
        else:
            raise ValueError(f"angles must hold names or indices of states={list(state_names)}, got {angle!r}")
    return frozenset(indices)


def _load_recording(paths: Paths, options: _Options) -> _Recording:
    streams = _read_streams(paths, options)
    angle_periods = {}
    for stream in streams:
        _check_sample_count(stream, options)
        for index, values in stream.states.items():
            if index in options.angle_indices:
                period: float | None = infer_angle_period(values)
            else:
                period = detect_wrap_period(values) if options.detect_angles else None
            if period is not None:
                stream.states[index] = unwrap_angle(values, period)
                angle_periods[index] = period
        retime_bursts(stream)
        merge_repeated_stamps(stream)
    state_streams = [stream for stream in streams if stream.states]
    periods = [estimate_nominal_period(stream.times) for stream in state_streams]
    return _Recording(streams, state_streams[np.argmax(periods)], max(periods), angle_periods)


def _read_streams(paths: Paths, options: _Options) -> list[Stream]:
    files = expand_paths(paths)
    tables = [table for path in files for table in open_tables(path, options.time_names)]
    if not tables:
        raise LogError(f"{', '.join(map(str, files))}: the bag holds no messages of a known type")
    state_columns = [resolve_column(tables, name) for name in options.state_names]
    control_columns = [resolve_column(tables, name) for name in options.control_names]
    columns = state_columns + control_columns
    _check_distinct(columns)
    time_indices = {column.table: resolve_time_columns(column.table, options.time_names) for column in columns}

    streams = []
    for table in time_indices:
        column_indices = [column.column_index for column in columns if column.table is table]
        times, values = read_columns(table, time_indices[table], column_indices, options.time_unit)
        states, controls = (
            {index: values.pop(column.column_index) for index, column in enumerate(group) if column.table is table}
            for group in (state_columns, control_columns)
        )
        streams += build_streams(table, times, states, controls)
    return streams


def _check_distinct(columns: Sequence[Column]) -> None:
    for column, count in Counter(columns).items():
        if count > 1:
            raise LogError(f"states and controls select {column.qualified_name} {count} times; expected once")


def _check_sample_count(stream: Stream, options: _Options) -> None:
    names = [options.state_names[index] for index in stream.states]
    names += [options.control_names[index] for index in stream.controls]
    listed = ", ".join(map(repr, names))
    if len(stream.times) == 0:
        raise LogError(f"{stream.label}: no row has both a time and a value of {listed}")
    if stream.states and stream.times[0] == stream.times[-1]:
        raise LogError(f"{stream.label}: {listed} has values at only one time, {stream.times[0]}; expected 2 or more")


def _resample_recording(recording: _Recording, dt: float, options: _Options) -> Trajectory:
    streams = recording.streams
    if dt * MAX_UPSAMPLING_FACTOR < recording.period:
        raise LogError(
            f"{recording.slowest_stream.label}: dt={dt:g} s is below the limit of 1/{MAX_UPSAMPLING_FACTOR} of the "
            f"sample period, {recording.period:g} s; pass a larger dt"
        )
    coverages = [grid.find_coverage(stream, dt, options.max_gap, options.max_hold) for stream in streams]
    segments = grid.plan_segments(streams, grid.intersect_intervals(coverages), recording.slowest_stream, dt)
    states, times, controls = grid.fill_grid(streams, segments, dt)

    start = min(float(stream.times[0]) for stream in streams if stream.states)
    end = max(float(stream.times[-1]) for stream in streams if stream.states)
    dropouts = set()
    repair_counts: dict[str, Counter[str]] = {}
    for stream, coverage in zip(streams, coverages, strict=True):
        dropouts.update(grid.list_dropouts(stream.label, coverage, start, end, dt))
        repair_counts.setdefault(stream.label, Counter()).update(+stream.repair_counts)
    angle_indices = sorted(recording.angle_periods)
    report = LogReport(
        dt=dt,
        row_count=sum(point_count for _, point_count in segments),
        segment_count=len(segments),
        start_time=start,
        recorded_duration=end - start,
        dropouts=tuple(sorted(dropouts, key=lambda dropout: (dropout.start, dropout))),
        repair_counts={label: dict(counts) for label, counts in repair_counts.items() if counts},
        unwrapped_columns=tuple(options.state_names[index] for index in angle_indices),
    )
    return Trajectory(
        states=states,
        times=times,
        controls=controls if options.control_names else None,
        state_names=options.state_names,
        control_names=options.control_names,
        angles=tuple(index for index in angle_indices if recording.angle_periods[index] == RADIANS_PERIOD),
        dt=dt,
        report=report,
    )
