"""Covers a recording with windows of a given duration, so that a fit does not depend on the sampling rate."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .trajectories import Segments, Trajectories, accumulate_times

# Errors within a window are correlated, so it counts as at most this many independent points.
POINTS_PER_WINDOW = 4
MAX_BATCH_STEPS, MAX_PADDING_STEPS = 2**16, 256
BOUNDARY_TOLERANCE = 1e-4  # keeps round step sizes off the boundaries between windows


class WindowSize(NamedTuple):
    duration: float
    overlap: int  # the number of windows that start within one duration
    min_steps: int

    def scale_duration(self, factor: float) -> "WindowSize":
        return self._replace(duration=self.duration * factor)


class WindowBatch(NamedTuple):
    starts: Tensor  # [B]
    first_rows: Tensor  # [B], of each window's segment
    systems: Tensor  # [B]
    windows: Segments
    weights: Tensor  # [B, T - 1], of each predicted point; 0 in the padding

    def select_windows(self, indices: Tensor) -> "WindowBatch":
        starts, first_rows, systems, windows, weights = self
        windows = Segments._make(part if part is None else part[indices] for part in windows)
        return WindowBatch(starts[indices], first_rows[indices], systems[indices], windows, weights[indices])


def cover_with_windows(data: Trajectories, size: WindowSize, overlap_factors: Tensor | int = 1) -> list[WindowBatch]:
    """Every step is in a window. Windows of similar length share a batch, which bounds the padding.

    `overlap_factors` multiplies the overlap, for all rows or for each.
    """
    first_rows, last_rows = data.get_segment_bounds()
    times = accumulate_times(data.dt.detach())[:-1]
    rows = torch.arange(len(times), device=times.device)
    slots = (
        (times - times[first_rows]) * (overlap_factors * size.overlap) / size.duration + BOUNDARY_TOLERANCE
    ).floor()
    starts = rows[(data.dt > 0) & ((rows == first_rows) | (slots != slots.roll(1)))]
    ends = torch.searchsorted(times, times[starts] + size.duration * (1 + BOUNDARY_TOLERANCE)) - 1
    next_starts = torch.cat([starts[1:], last_rows[-1:]])
    ends = ends.maximum(starts + size.min_steps).maximum(next_starts).minimum(last_rows[starts])

    # For each step, the number of windows that hold it.
    coverage = (starts.bincount(minlength=len(rows)) - ends.bincount(minlength=len(rows))).cumsum(0)
    lengths, order = (ends - starts).sort(descending=True, stable=True)
    systems, batches = data.get_system_indices(), []
    for batch in _split_by_length(lengths):
        batch_starts, batch_lengths = starts[order[batch]], lengths[batch, None]
        windows = data.gather_windows(batch_starts, ends[order[batch]])
        step_rows = (batch_starts[:, None] + torch.arange(windows.dt.shape[1], device=rows.device)).clamp(max=rows[-1])
        point_weights = (POINTS_PER_WINDOW / batch_lengths.to(times.dtype)).clamp(max=1) / coverage[step_rows]
        weights = torch.where(windows.dt > 0, point_weights, 0)
        trapezoid_weights = (weights + torch.nn.functional.pad(weights[:, 1:], (0, 1))) / 2
        weights = torch.where(batch_lengths > POINTS_PER_WINDOW, trapezoid_weights, weights)
        batches.append(WindowBatch(batch_starts, first_rows[batch_starts], systems[batch_starts], windows, weights))
    return batches


def _split_by_length(lengths: Tensor) -> Iterator[slice]:
    """`lengths` is in descending order."""
    lengths, begin = lengths.cpu(), 0
    while begin < len(lengths):
        candidates = lengths[begin : begin + max(MAX_BATCH_STEPS // int(lengths[begin]), 1)]
        padding = (candidates[0] - candidates).cumsum(0)
        end = begin + int((padding <= candidates.cumsum(0) // 8 + MAX_PADDING_STEPS).cumprod(0).sum())
        yield slice(begin, end)
        begin = end
