"""Turns a table's rows into streams: finite samples with strictly increasing stamps."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from .tables import LogError, Table
from .timing import estimate_timing

BURST_STEP = 0.1  # in mean periods; samples that are closer belong to one burst
MAX_REORDER_DISTANCE = 16  # rows; a logger's queues reorder no further

UNTIMED_ROWS = "rows without a time dropped"  # a key of `repair_counts`


@dataclass
class Stream:
    """Columns that share their stamps. `states` and `controls` are keyed by their index in the result."""

    label: str
    times: np.ndarray
    states: dict[int, np.ndarray]
    controls: dict[int, np.ndarray]
    repair_counts: Counter[str] = field(default_factory=Counter)
    burst_interval: float = 0.0  # the arrival interval before bursts were spread out, if they were

    def get_columns(self) -> list[np.ndarray]:
        return [*self.states.values(), *self.controls.values()]

    def select_rows(self, rows: np.ndarray) -> None:
        self.times = self.times[rows]
        self.states = {index: values[rows] for index, values in self.states.items()}
        self.controls = {index: values[rows] for index, values in self.controls.items()}


def build_streams(
    table: Table, times: np.ndarray, states: Mapping[int, np.ndarray], controls: Mapping[int, np.ndarray]
) -> list[Stream]:
    """Returns sorted streams without duplicate rows. Columns with the same empty cells form one stream."""
    has_time = np.isfinite(times)
    groups: dict[bytes, tuple[np.ndarray, Stream]] = {}
    for is_state, columns in ((True, states), (False, controls)):
        for index, values in columns.items():
            is_finite = np.isfinite(values)
            key = np.packbits(is_finite).tobytes()
            _, stream = groups.setdefault(key, (is_finite, Stream(table.label, times, {}, {})))
            (stream.states if is_state else stream.controls)[index] = values

    for is_finite, stream in groups.values():
        is_valid = has_time & is_finite
        if not is_valid.all():
            empty_cell_count = np.count_nonzero(has_time & ~is_finite) * len(stream.get_columns())
            stream.repair_counts["empty or non-finite cells skipped"] = int(empty_cell_count)
            stream.repair_counts[UNTIMED_ROWS] = int(np.count_nonzero(is_finite & ~has_time))
            stream.select_rows(is_valid)
        if not (stream.times[1:] > stream.times[:-1]).all():
            _sort_rows(stream, table, np.flatnonzero(is_valid))
    return [stream for _, stream in groups.values()]


def _sort_rows(stream: Stream, table: Table, row_indices: np.ndarray) -> None:
    """Sorts by time and drops duplicates. Raises if that would interleave two recordings."""
    steps = np.diff(stream.times)
    descent_count = int(np.count_nonzero(steps < 0))
    order = np.argsort(stream.times, kind="stable") if descent_count else np.arange(len(stream.times))
    if descent_count:
        stream.select_rows(order)
        stream.repair_counts["unordered stamps sorted"] = descent_count

    repeats = np.flatnonzero(stream.times[1:] == stream.times[:-1]) + 1
    for values in stream.get_columns():
        repeats = repeats[values[repeats] == values[repeats - 1]]
    if len(repeats):
        is_kept = np.ones(len(order), dtype=bool)
        is_kept[repeats] = False
        order = order[is_kept]
        stream.select_rows(is_kept)
        stream.repair_counts["duplicate rows dropped"] = len(repeats)

    # A misplaced row or block gives at most 3 jumps in `order`. After a clock reset, every overlapping row gives one.
    min_distance = min(MAX_REORDER_DISTANCE, len(order) // 4)
    if descent_count and np.count_nonzero(abs(np.diff(order)) > min_distance) > 4 * descent_count:
        location = table.locate_row(int(row_indices[steps.argmin() + 1]))
        raise LogError(
            f"{location}: the time goes back by {-steps.min():.6g} s, and the following rows overlap earlier ones; "
            "if the clock was reset, split the file there into two runs"
        )


def retime_bursts(stream: Stream) -> None:
    """Spreads each burst over the time before it, if its states show that it was stamped on arrival."""
    times = stream.times
    steps = np.diff(times)
    arrival_interval, period = estimate_timing(steps)
    is_burst_step = steps < BURST_STEP * period
    if not stream.states or not is_burst_step.any():
        return
    last_rows = np.append(np.flatnonzero(~is_burst_step), len(times) - 1)
    sizes = np.diff(last_rows, prepend=-1)
    bursts = np.flatnonzero(sizes > 1)
    # A longer group is a range with a higher sample rate.
    bursts = bursts[times[last_rows[bursts]] - times[last_rows[bursts] - sizes[bursts] + 1] < period]
    ends = last_rows[bursts]
    counts = sizes[bursts]
    previous_ends = last_rows[np.maximum(bursts - 1, 0)]
    next_ends = last_rows[np.minimum(bursts + 1, len(last_rows) - 1)]
    if len(last_rows) < 2 or not len(bursts):
        return
    spacings = (times[ends] - times[previous_ends]) / counts
    spacings[(bursts == 0) | (spacings > 2 * period)] = period  # at the start, and after a dropout

    # If the stamps are arrival times, a state changes within a burst as its slope predicts. Otherwise it does not.
    fractions = spacings * (counts - 1) / (times[next_ends] - times[previous_ends])
    gains = []
    for values in stream.states.values():
        predicted = fractions * (values[next_ends] - values[previous_ends])
        observed = values[ends] - values[ends - counts + 1]
        if predicted.any():
            gains.append(observed @ predicted / (predicted @ predicted))
    if not gains or np.median(gains) < 0.5:
        return

    offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)  # rows before the burst's end
    end_rows = np.repeat(ends, counts)
    stream.burst_interval = arrival_interval
    stream.times = times.copy()
    stream.times[end_rows - offsets] = times[end_rows] - offsets * np.repeat(spacings, counts)
    stream.repair_counts["stamps in bursts spread out"] = int(np.count_nonzero(offsets))


def merge_repeated_stamps(stream: Stream) -> None:
    """Averages the states that share a stamp, and keeps the last of the controls."""
    is_last = np.append(stream.times[1:] > stream.times[:-1], True)
    if is_last.all():
        return
    sizes = np.diff(np.flatnonzero(is_last), prepend=-1)
    first_rows = sizes.cumsum() - sizes
    means = {index: np.add.reduceat(values, first_rows) / sizes for index, values in stream.states.items()}
    stream.select_rows(is_last)
    stream.states = means
    stream.repair_counts["repeated stamps merged"] = len(is_last) - len(sizes)
