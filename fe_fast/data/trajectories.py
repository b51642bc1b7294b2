"""The containers that hold validated recordings."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.pure_torch import get_widest_float


class Segments(NamedTuple):
    """A batch of consecutive points. A step of length 0 is padding."""

    states: Tensor  # [..., T, d]
    dt: Tensor  # [..., T - 1]
    controls: Tensor | None  # [..., T - 1, m]


class Runs(NamedTuple):
    """One entry for each segment of one system."""

    states: list[Tensor]
    times: list[Tensor]
    controls: list[Tensor] | None


class Trajectories(NamedTuple):
    """All runs concatenated, with one row for each point. `dt` and `controls` are those of the step after it.

    A segment is a maximal range of rows without a gap or the end of a run.
    """

    states: Tensor  # [rows, d]
    dt: Tensor  # [rows]; 0 at the end of a segment
    controls: Tensor | None  # [rows, m]
    system_sizes: list[int]  # the number of rows of each system
    is_single_run: bool

    def get_segment_lengths(self) -> Tensor:
        """On the CPU."""
        ends = (self.dt == 0).nonzero()[:, 0].cpu() + 1
        return ends.diff(prepend=ends.new_zeros(1))

    def get_segment_bounds(self) -> tuple[Tensor, Tensor]:
        """For each row, the first and the last row of its segment."""
        lengths = self.get_segment_lengths().to(self.dt.device)
        ends = lengths.cumsum(0)
        return (ends - lengths).repeat_interleave(lengths), (ends - 1).repeat_interleave(lengths)

    def get_system_indices(self) -> Tensor:
        """For each row."""
        return torch.repeat_interleave(torch.tensor(self.system_sizes, device=self.dt.device))

    def get_row_indices(self, is_counted: Tensor | None = None) -> Tensor:
        """Each row's index within its system, or else the number of earlier rows there that `is_counted` marks."""
        sizes = torch.tensor(self.system_sizes, device=self.dt.device)
        increments = torch.ones_like(self.dt, dtype=torch.int64) if is_counted is None else is_counted.long()
        counts = increments.cumsum(0) - increments
        return counts - counts[sizes.cumsum(0) - sizes].repeat_interleave(sizes)

    def split_systems(self) -> list["Trajectories"]:
        sizes = self.system_sizes
        controls = [None] * len(sizes) if self.controls is None else self.controls.split(sizes)
        parts = zip(self.states.split(sizes), self.dt.split(sizes), controls, sizes, strict=True)
        return [Trajectories(states, dt, controls, [size], self.is_single_run) for states, dt, controls, size in parts]

    def keep_steps(self, is_kept: Tensor) -> "Trajectories":
        """Each other step becomes a gap."""
        return self._replace(dt=torch.where(is_kept, self.dt, 0))

    def gather_windows(self, starts: Tensor, ends: Tensor) -> Segments:
        """The rows from each of `starts` to each of `ends`, inclusive. Shorter windows repeat their last point."""
        offsets = torch.arange(int((ends - starts).max()) + 1, device=starts.device)
        return self.gather_rows(torch.minimum(starts[:, None] + offsets, ends[:, None]))

    def gather_rows(self, rows: Tensor) -> Segments:
        """`rows` is `[..., T]`. A repeated row makes a step of length 0."""
        step_rows = rows[..., :-1]
        controls = None if self.controls is None else self.controls[step_rows]
        return Segments(self.states[rows], self.dt[step_rows] * (rows[..., 1:] != step_rows), controls)


def accumulate_times(dt: Tensor) -> Tensor:
    """The sum of `dt` `[..., N]` before each row and after the last, `[..., N + 1]`, in the widest float dtype."""
    return torch.nn.functional.pad(dt.cumsum(-1, dtype=get_widest_float(dt.device)), (1, 0))


def list_runs(system: Trajectories) -> Runs:
    """Returns the segments that have a step."""
    lengths = system.get_segment_lengths().tolist()

    def split_rows(values: Tensor) -> list[Tensor]:
        return [segment for segment in values.split(lengths) if len(segment) > 1]

    times = [accumulate_times(dt[:-1]) for dt in split_rows(system.dt)]
    return Runs(split_rows(system.states), times, None if system.controls is None else split_rows(system.controls))


def nest_runs(systems: list[Trajectories]) -> tuple[list, list, list | None]:
    """Returns states, times and controls as `[system][run]`, for `train` and `adapt`."""
    states, times, controls = map(list, zip(*map(list_runs, systems), strict=True))
    return states, times, None if controls[0] is None else controls
