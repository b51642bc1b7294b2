"""The result of reading a log."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

MAX_LISTED_DROPOUTS = 10


class Dropout(NamedTuple):
    """An interval of the log's clock, in seconds, in which `source` has no samples."""

    source: str
    start: float
    end: float


class Segment(NamedTuple):
    """A part of a trajectory without a dropout, as plain arrays."""

    states: np.ndarray
    times: np.ndarray
    controls: np.ndarray | None


@dataclass(frozen=True, repr=False)
class LogReport:
    """What was kept, repaired and dropped. Printing it gives a summary."""

    dt: float
    row_count: int  # without masked rows
    segment_count: int
    start_time: float  # the first stamp of any state
    recorded_duration: float  # from the first stamp of any state to the last
    dropouts: tuple[Dropout, ...]
    repair_counts: dict[str, dict[str, int]]  # by file or topic, then by the kind of repair
    unwrapped_columns: tuple[str, ...]

    @property
    def kept_duration(self) -> float:
        return (self.row_count - self.segment_count) * self.dt

    def __repr__(self) -> str:
        lines = [
            f"Kept {self.kept_duration:.6g} s of {self.recorded_duration:.6g} s: {self.row_count} rows "
            f"at dt = {self.dt:.6g} s, in {self.segment_count} segment{'s' * (self.segment_count > 1)}"
        ]
        for source, start, end in self.dropouts[:MAX_LISTED_DROPOUTS]:
            lines.append(f"{source}: no samples for {end - start:.4g} s, {start - self.start_time:.6g} s into the run")
        if len(self.dropouts) > MAX_LISTED_DROPOUTS:
            lines.append(f"and {len(self.dropouts) - MAX_LISTED_DROPOUTS} more dropouts")
        for source, counts in self.repair_counts.items():
            lines.append(f"{source}: " + "; ".join(f"{kind}: {count}" for kind, count in counts.items()))
        if self.unwrapped_columns:
            lines.append(f"Unwrapped angles: {', '.join(self.unwrapped_columns)}")
        return "\n  ".join(lines)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One run on a uniform grid. It unpacks as `(states, times, controls)`, so `model.adapt(*run)` works.

    A dropout is one row of `states` that is fully masked, and `times` jumps after it.
    """

    states: np.ma.MaskedArray  # [T, d], float64
    times: np.ndarray  # [T], in seconds on the log's clock
    controls: np.ndarray | None  # [T, m]; row i holds from times[i] to times[i + 1]
    state_names: tuple[str, ...]
    control_names: tuple[str, ...]
    angles: tuple[int, ...]  # the indices of the states that are named or detected angles in radians
    dt: float
    report: LogReport

    def __iter__(self) -> Iterator[Any]:
        return iter((self.states, self.times, self.controls))

    def split_segments(self) -> list[Segment]:
        """Returns views of the parts between dropouts."""
        is_masked = np.ma.getmaskarray(self.states).all(axis=1)
        return [
            Segment(self.states.data[rows], self.times[rows], None if self.controls is None else self.controls[rows])
            for rows in np.ma.clump_unmasked(np.ma.masked_array(self.times, is_masked))
        ]
