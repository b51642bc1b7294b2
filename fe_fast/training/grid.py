"""Subdivides windows into RK4 steps before a training step, because a CUDA graph cannot read their lengths."""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.step_limit import STEP_TOLERANCE


class Grid(NamedTuple):
    """The steps that `max_step` would take. A window that needs fewer than others begins with steps of length 0."""

    dt: Tensor  # [B, steps]
    controls: Tensor | None  # [B, steps, m]
    ends: Tensor | None  # [B, T]: the number of steps before each of the window's points; None if no step is divided


def subdivide_windows(dt: Tensor, controls: Tensor | None, max_step: float) -> Grid:
    """`dt` is `[B, T - 1]`, and `controls` is `[B, T - 1, m]`."""
    counts = (dt / max_step - STEP_TOLERANCE).ceil().clamp(min=1).long()
    max_count = int(counts.max())
    if max_count == 1:
        return Grid(dt, controls, None)
    ends = torch.nn.functional.pad(counts.cumsum(1), (1, 0))
    mean_count = ceil(int(ends.max()) / dt.shape[1])
    step_count = dt.shape[1] * min(_round_step_count(mean_count), max_count)
    ends = ends + (step_count - ends[:, -1:])
    steps = torch.arange(step_count, device=dt.device).repeat(len(dt), 1)
    intervals = torch.searchsorted(ends, steps, right=True) - 1
    is_padding, intervals = intervals < 0, intervals.clamp(min=0)
    if controls is not None:
        controls = controls.take_along_dim(intervals[..., None], dim=1)
    return Grid(torch.where(is_padding, 0, (dt / counts).gather(1, intervals)), controls, ends)


def select_points(states: Tensor, ends: Tensor | None) -> Tensor:
    """The windows' points `[B, T, d]`, from the states at all steps of a grid."""
    return states if ends is None else states.gather(1, ends[..., None].expand(-1, -1, states.shape[-1]))


def _round_step_count(count: int) -> int:
    """Up to 1, 2, 3, 4, 6, 8, 12 and so on. Each size needs a graph, so uneven times must lead to few sizes."""
    unit = 2 ** max(count.bit_length() - 2, 0)
    return ceil(count / unit) * unit
